"""etcd's TLS and logins, and what a daemon says when it is given the wrong ones."""

import subprocess

import numpy as np
import pytest

from daemons import Fleet
from etcd_servers import Etcd
from harness import DAEMON, PATIENCE, eventually

PASSWORD = "correct horse é"


@pytest.fixture(scope="module")
def etcd():
    """User `ferry` may use the cluster's keys, and user `guest` none. A login lasts a second."""
    with Etcd(1, "--auth-token-ttl=1", tls=True) as running:
        running.ctl("role", "add", "rl")
        running.ctl("role", "grant-permission", "rl", "--prefix", "readwrite", "/tensorferry/rl/")
        for user in "root", "ferry", "guest":
            running.ctl("user", "add", f"{user}:{PASSWORD}")
        running.ctl("user", "grant-role", "ferry", "rl")
        running.ctl("auth", "enable")
        running.ctl_flags.append(f"--user=root:{PASSWORD}")
        (running.folder / "password").write_bytes(f"\ufeff{PASSWORD}\r\n".encode())
        (running.folder / "wrong").write_text("not the password")
        yield running


def tls_flags(etcd, name):
    cert, key = etcd.certify(name, "authority")
    return [f"--etcd_ca={etcd.folder}/authority.pem", f"--etcd_cert={cert}", f"--etcd_key={key}"]


def login_flags(etcd, user, file="password"):
    return [f"--etcd_user={user}", f"--etcd_password_file={etcd.folder}/{file}"]


def refusal(folder, *flags):
    (folder / "token").write_text("token")
    command = [DAEMON, f"--socket={folder}/s", "--listen=127.0.0.1:0", "--exit_with_stdin"]
    command += [f"--token_file={folder}/token", *flags]
    done = subprocess.run(command, input="", capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode != 0 and PASSWORD not in done.stderr, done.stderr
    return done.stderr


@pytest.mark.parametrize("login", ["by password", "by certificate"])
def test_a_failover_over_tls(etcd, login):
    by_password = [*tls_flags(etcd, "anyone"), *login_flags(etcd, "ferry")]
    flags = by_password if login == "by password" else tls_flags(etcd, "ferry")
    with Fleet(2, *flags, "--peer_timeout=2s", etcd=etcd.join) as fleet:
        leader = fleet.leader()
        etcd.kill()  # Which ends all logins.
        etcd.start()
        leader.kill()
        with fleet[1 - fleet.index(leader)].connect() as client:
            client.publish("m", {"w": np.ones(3)}, 1).wait(PATIENCE)
            client.drop("m")
        assert '"drop"' in etcd.ctl("get", "--prefix", "/tensorferry/rl/ledger/")
    etcd.ctl("del", "--prefix", "/tensorferry/rl/")


def test_wrong_credentials_are_named_at_the_start(etcd, tmp_path):
    join, tls = f"--join={etcd.join}", tls_flags(etcd, "anyone")
    wrong_password = login_flags(etcd, "ferry", "wrong")
    assert "check --etcd_user" in refusal(tmp_path, join, *tls, *wrong_password)
    for login in [], login_flags(etcd, "guest"):
        assert "readwrite on the prefix /tensorferry/rl/" in refusal(tmp_path, join, *tls, *login)
    stranger = f"--etcd_ca={etcd.certify('stranger')[0]}"
    assert "check --etcd_ca" in refusal(tmp_path, join, stranger, *tls[1:])


def test_a_daemon_without_tls_says_what_to_check(etcd):
    with Fleet(1, etcd=etcd.join) as (daemon,):
        eventually(lambda: "--etcd_ca" in daemon.status()["election"]["etcd_error"])
        assert "no coordinator is known" in daemon.status()["coordinator_error"]


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--join=etcd://127.0.0.1:1"], "names no cluster"),
        (["--join=etcd://127.0.0.1/rl"], "'127.0.0.1', which is no host and port"),
        (["--join=etcd://127.0.0.1:1,/rl"], "which is no host and port"),
        (["--join=etcd://127.0.0.1:1/a/b"], "a cluster name of up to 64"),
        (["--join=http://127.0.0.1:1/rl"], "has another scheme"),
        ([f"--join=etcd://me:{PASSWORD}@127.0.0.1:1/rl"], "give --etcd_user"),
        (["--join=etcd://127.0.0.1:1/rl", "--etcd_user=me"], "go together"),
        (["--join=etcd://127.0.0.1:1/rl", "--etcd_ca=/dev/null"], "etcd_ca: "),
        (["--join=127.0.0.1:1", "--etcd_plaintext"], "need --join etcd://"),
        # Still this host, but only a name server could say so.
        (["--join=etcd://ip6-loopback:1/rl"], "give --etcd_ca for TLS, or --etcd_plaintext"),
    ],
)
def test_bad_flags_are_refused(flags, message, tmp_path):
    assert message in refusal(tmp_path, *flags)


def test_keys_of_another_program_are_left_alone(tmp_path):
    with Etcd() as etcd:
        etcd.ctl("put", "/tensorferry/rl/leader", "mine")
        assert "no ferryd wrote" in refusal(tmp_path, f"--join={etcd.join}")
        assert etcd.ctl("get", "--print-value-only", "/tensorferry/rl/leader") == "mine\n"


def test_a_plain_join_to_an_elected_leader_names_etcd(tmp_path):
    with Etcd() as etcd, Fleet(1, etcd=etcd.join) as fleet:
        (tmp_path / "own").write_text(fleet.token)
        command = [DAEMON, f"--socket={tmp_path}/s", "--listen=127.0.0.1:0"]
        command += [f"--token_file={tmp_path}/own", f"--join={fleet[0].tcp_address}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert f"elects its coordinator; join {etcd.join}" in done.stderr
