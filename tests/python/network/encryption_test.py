"""What crosses the network between two hosts, as seen by one who can read and change packets."""

import collections
import hashlib
import os
import ssl
import subprocess
import sys

import numpy as np
import pytest

import tensorferry as ferry
from daemons import Daemon, Fleet
from harness import DAEMON, MIB, PATIENCE, Job
from network import Network
from operator_tools import COMMAND, findings
from switch import Switch

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make namespaces")

SECRET = b"the weights say:"
TENSOR = np.frombuffer(SECRET * (MIB // 4), np.uint8)


@pytest.fixture
def network():
    with Network(3) as made:
        made.streams = collections.defaultdict(bytearray)

        def capture(route, packet):
            made.streams[route, packet[20:24]] += packet[20 + 4 * (packet[32] >> 4) :]
            return packet

        made.tap = capture
        yield made


def was_seen(network, text):
    return any(text in stream for stream in list(network.streams.values()))


def run_on(host, *command, **environment):
    """Gives the exit code, and all that it prints."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = host.call(
        subprocess.run, command, env=os.environ | environment, timeout=PATIENCE, **options
    )
    return done.returncode, done.stdout


def certificate_flags(folder):
    subprocess.run(
        "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=own -keyout key -out cert -addext "
        "subjectAltName=IP:10.0.0.1,IP:10.0.0.2,IP:10.0.0.3".split(),
        cwd=folder,
        check=True,
        capture_output=True,
    )
    return [f"--tls_cert={folder}/cert", f"--tls_key={folder}/key"]


def sync_weights(fleet):
    with fleet[0].connect() as trainer:
        trainer.publish("private-name", {"w": TENSOR}, 1, 0, 1).wait(PATIENCE)
    for daemon in fleet[1:]:
        with daemon.connect() as reader, reader.fetch("private-name") as got:
            assert np.array_equal(got.tensors["w"], TENSOR)
    assert fleet[2].status()["weights"]["feeds"][0]["is_from_relay"]


def run_collectives(fleet):
    def work(group):
        for count in len(SECRET) * 4, len(TENSOR):
            gathered, received = np.zeros((3, count), np.uint8), np.zeros(count, np.uint8)
            group.all_gather(gathered, TENSOR[:count])
            sent = group.send(TENSOR[:count], (group.rank + 1) % 3, sync_op=False)
            group.recv(received, (group.rank - 1) % 3)
            sent.wait(PATIENCE)
            assert (gathered == TENSOR[:count]).all() and (received == TENSOR[:count]).all()

    with Job(fleet, [0, 1, 2]) as job:
        job.run(work)


@pytest.mark.parametrize("mode", ["a token", "certificates", "a trusted network"])
def test_only_a_trusted_network_sees_a_tensor_and_none_sees_the_token(network, folder, mode):
    flags = {"a token": [], "a trusted network": ["--trusted_network"]}.get(mode)
    flags = certificate_flags(folder) if flags is None else flags
    with Fleet(3, *flags, hosts=network.fleet_hosts) as fleet:
        for work in sync_weights, run_collectives:
            network.streams.clear()
            work(fleet)
            assert sum(map(len, list(network.streams.values()))) > 2 * len(TENSOR)
            assert was_seen(network, SECRET) == (mode == "a trusted network")
            assert not was_seen(network, b"private-name")
        assert ("encrypted" in findings(fleet[1])["links"][0]) == (mode != "a trusted network")

        network.streams.clear()
        remote = f"""if True:
            import numpy as np, tensorferry as ferry
            with ferry.connect("{fleet[0].tcp_address}", "{fleet.token}") as client:
                print(bytes(np.asarray(client.fetch("private-name").tensors["w"])[:16]))"""
        own = {"FERRY_TLS_CA": f"{folder}/cert"} if mode == "certificates" else {}
        assert run_on(network.hosts[1], sys.executable, "-c", remote, **own) == (0, f"{SECRET}\n")
        assert not was_seen(network, SECRET) and not was_seen(network, b"Bearer")


def test_a_caller_without_the_token_is_told_so_and_an_impostor_gets_none(network, folder):
    (folder / "other").write_text("another-token")
    with Fleet(1, hosts=network.fleet_hosts) as fleet:
        status = COMMAND, "--address", fleet[0].tcp_address, "status"
        code, text = run_on(network.hosts[1], *status, FERRY_TOKEN_FILE=f"{folder}/other")
        assert code == 1 and "needs the token that is in its --token_file" in text
        code, text = run_on(network.hosts[1], *status)
        assert code == 1 and "the same token" in text
        assert "refused a connection without TLS" in fleet[0].log

        flags = [f"--token_file={folder}/other", f"--join={fleet[0].tcp_address}"]
        with pytest.raises(AssertionError, match="same --token_file"):
            Daemon(folder, "joiner", flags, *network.fleet_hosts[1]).start()

    impostor = Daemon(folder, "impostor", ["--insecure"], *network.fleet_hosts[0])
    impostor.start()
    try:
        status = COMMAND, "--address", impostor.tcp_address, "status"
        assert run_on(network.hosts[1], *status, FERRY_TOKEN_FILE=f"{folder}/other")[0] == 1
        assert not was_seen(network, b"Bearer") and not was_seen(network, b"/ferry.v1.")
    finally:
        impostor.kill()


@pytest.mark.parametrize("trusting", [0, 1])
def test_daemons_that_disagree_on_trust_say_so(network, folder, trusting):
    with Fleet(1, *["--trusted_network"] * (trusting == 0), hosts=network.fleet_hosts) as fleet:
        flags = [f"--token_file={fleet.folder}/token", f"--join={fleet[0].tcp_address}"]
        joiner = Daemon(
            folder, "joiner", flags + ["--trusted_network"] * trusting, *network.fleet_hosts[1]
        )
        with pytest.raises(
            AssertionError, match=f"'node0' runs with{'out' * trusting} --trusted_n"
        ):
            joiner.start()
        assert len(fleet[0].status()["members"]) == 1


def change_one_large_packet(network, control_ports):
    """Swaps two words, which TCP's checksum cannot notice. Gives a list that then has an entry."""
    changed = []

    def tap(_, packet):
        ports = {int.from_bytes(packet[at : at + 2]) for at in (20, 22)}
        if changed or len(packet) < 20_000 or ports & control_ports:
            return packet
        changed.append(True)
        return packet[:9000] + packet[9002:9004] + packet[9000:9002] + packet[9004:]

    network.tap = tap
    return changed


def test_a_changed_packet_breaks_only_its_link(network):
    with Fleet(3, hosts=network.fleet_hosts) as fleet:
        control_ports = {int(address.rpartition(":")[2]) for address in fleet.tcp_addresses}
        with Job(fleet, [0, 1]) as job, Job(fleet, [0, 1]) as bystanders:
            change_one_large_packet(network, control_ports)
            tensors = [TENSOR.copy(), np.zeros_like(TENSOR)]
            errors = job.errors(lambda group: group.broadcast(tensors[group.rank], 0))
            assert type(errors[1]) is ferry.PeerLost and "failed authentication" in str(errors[1])
            assert ((tensors[1] == 0) | (tensors[1] == TENSOR)).all()
            bystanders.assert_usable()
            job.run(ferry.Group.recover)
            job.assert_usable()

            job.clients[0].publish("m", {"w": TENSOR}, 1, 0, 1).wait(PATIENCE)
            change_one_large_packet(network, control_ports)
            with pytest.raises(ferry.DataLoss, match="failed authentication"):
                job.clients[1].fetch("m")
            assert np.array_equal(job.clients[1].fetch("m").tensors["w"], TENSOR)

        changed = change_one_large_packet(network, control_ports)
        with fleet[2].connect() as child, child.fetch("m") as got:
            assert changed and np.array_equal(got.tensors["w"], TENSOR)
        assert "leaving relay 'node1'" in fleet[2].log


def test_a_generated_stub_needs_ferry_ca_from_another_host_and_nothing_on_its_own(network, folder):
    script = """if True:
        import sys, grpc
        from wire import Stub
        trust = sys.argv[3:] and grpc.ssl_channel_credentials(sys.argv[3].encode())
        with Stub(sys.argv[1], sys.argv[2], trust) as stub:
            print(stub.call("Node.GetStatus").name)"""
    with Fleet(1, hosts=network.fleet_hosts) as fleet:
        call = sys.executable, "-c", script, fleet[0].tcp_address, fleet.token
        _, authority = run_on(network.hosts[1], COMMAND, "ca", f"--token_file={fleet.folder}/token")
        assert run_on(network.hosts[1], *call, authority) == (0, "node0\n")
        assert run_on(network.hosts[0], *call) == (0, "node0\n")
        assert "UNAVAILABLE" in run_on(network.hosts[1], *call)[1]
        assert not was_seen(network, b"Bearer")


def test_the_authority_is_scrypt_of_the_token(folder):
    """Other releases' clients depend on this. Python and `openssl` redo the derivation."""
    order = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
    seed = hashlib.scrypt(
        b"abc", salt=b"tensorferry token authority 1", n=2**15, r=8, p=3, maxmem=64 * MIB, dklen=40
    )
    secret = (int.from_bytes(seed) % (order - 1) + 1).to_bytes(32)
    private = bytes.fromhex("30310201010420") + secret + bytes.fromhex("a00a06082a8648ce3d030107")
    public = subprocess.check_output(
        "openssl pkey -inform DER -pubout -outform DER".split(), input=private
    )
    (folder / "token").write_text("abc\r\n")
    printed = subprocess.check_output([COMMAND, "ca", f"--token_file={folder}/token"], text=True)
    assert public in ssl.PEM_cert_to_DER_cert(printed)


def test_ucx_is_refused_where_tensors_would_be_encrypted(network, folder):
    (folder / "token").write_text("abc")
    flags = f"--socket={folder}/s", f"--token_file={folder}/token", "--listen=10.0.0.1:0"
    code, text = run_on(network.hosts[0], DAEMON, *flags, "--transport=ucx")
    assert code == 2 and "--trusted_network" in text


def test_ucx_on_a_trusted_network_says_that_it_runs_over_tcp():
    flags = "--transport=ucx", "--trusted_network"
    with Switch(3) as switch, Fleet(3, *flags, hosts=switch.fleet_hosts) as fleet:
        sync_weights(fleet)
        run_collectives(fleet)
        (links,) = findings(fleet[0])["links"]
        assert links.startswith("WARNING UCX") and "over TCP, since no RDMA device" in links
