"""Who gets in, and what a client can do to another's things."""

import contextlib
import ctypes
import mmap
import os
import subprocess

import grpc
import numpy as np
import pytest

import tensorferry as ferry
import wire
from daemons import Fleet
from harness import DAEMON, MIB, PATIENCE, Job, eventually, in_threads, run
from wire import Descriptors, Stub, refusal

NOBODY, GROUP = 65534, 4242


@pytest.fixture(scope="module")
def daemon():
    with Fleet(1, "--memory_limit=64M") as (running,):
        yield running


@pytest.fixture
def stubs(daemon):
    with Stub(daemon.address) as first, Stub(daemon.address) as second:
        yield first.connect(), second.connect()
        for stub in first, second:
            with contextlib.suppress(grpc.RpcError):
                stub.call("Clients.Disconnect")


def as_another_user(daemon, groups):
    return run(f"""
        import os, numpy as np, tensorferry as ferry
        os.setgroups({groups}), os.setgid({NOBODY}), os.setuid({NOBODY})
        try:
            print(ferry.connect({daemon.address!r}).tensor(np.arange(3)).numpy())
        except ferry.PermissionDenied as error:
            print(error)
    """)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_the_sockets_go_by_credentials_even_if_their_modes_are_opened():
    with Fleet(1, f"--socket_group={GROUP}") as fleet:
        (daemon,) = fleet
        fleet.folder.chmod(0o711)
        assert as_another_user(daemon, [1, GROUP]) == "[0 1 2]\n"
        assert "may not open" in as_another_user(daemon, [1])
        for path in daemon.socket, f"{daemon.socket}.fd":
            os.chmod(path, 0o777)
        assert f"does not admit user {NOBODY}" in as_another_user(daemon, [1])
        assert "refused a connection" in daemon.log


def test_every_tcp_call_needs_the_token_which_is_never_logged(daemon):
    services = [s for name in ("clients", "node", "peer", "planner") for s in wire.services(name)]
    paths = {f"/{s.full_name}/{method.name}" for s in services for method in s.methods}
    paths |= {"/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"}
    paths |= {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"}
    assert len(paths) > 50

    def first_answer(stub, path):
        call = stub.channel.stream_stream(path)
        return next(call(iter([b""]), timeout=PATIENCE, metadata=stub.metadata))

    for token in None, Fleet.token[:-1], Fleet.token + "x":
        with Stub(daemon.tcp_address, token) as stub:
            for path in paths:
                assert refusal(first_answer, stub, path).startswith("PERMISSION_DENIED"), path
    with Stub(daemon.tcp_address, Fleet.token) as stub:
        assert first_answer(stub, "/grpc.health.v1.Health/Check") == b"\x08\x01"
        assert Fleet.token[:-1] not in daemon.log + str(stub.call("Node.GetStatus"))


def test_no_client_can_use_anothers_things(daemon, stubs):
    owner, other = stubs
    tensor, own = owner.allocate(8), {"id": other.allocate(8)}
    owner.call("Tensors.Write", tensor={"id": tensor}, data=b"precious")
    pin = owner.call("Tensors.Pin", tensor_id=tensor)
    group = owner.call("Groups.JoinGroup", name="g", size=1).group_id
    task = owner.call("Tensors.Synchronize", task={"sync_op": False}, tensor={"id": tensor}).task_id
    own_group = {"group_id": other.call("Groups.JoinGroup", name="h", size=1).group_id}
    theirs, some = {"id": tensor}, {"bounds": [0, 8]}
    for method, fields in [
        ("Tensors.Read", {"tensor": theirs}),
        ("Tensors.Write", {"tensor": theirs, "data": b"x"}),
        ("Tensors.Free", {"tensor_id": tensor}),
        ("Tensors.Describe", {"tensor_id": tensor}),
        ("Tensors.Pin", {"tensor_id": tensor}),
        ("Tensors.Unpin", {"pin_id": pin.pin_id}),
        ("Tensors.Synchronize", {"tensor": theirs}),
        ("Ops.Move", {"source": theirs, "destination": own}),
        ("Ops.Move", {"source": own, "destination": theirs}),
        ("Ops.MoveToDevice", {"tensor_id": tensor}),
        ("Ops.SliceIntervals", {"source": theirs, "intervals": some}),
        ("Ops.SetIntervals", {"source": own, "destination": theirs, "intervals": some}),
        ("Tasks.WaitTask", {"task_id": task}),
        ("Tasks.CancelTask", {"task_id": task}),
        ("Groups.Barrier", {"collective": {"group_id": group}}),
        ("Groups.LeaveGroup", {"group_id": group}),
        ("Groups.RecoverGroup", {"group_id": group}),
        ("Groups.ShrinkGroup", {"group_id": group}),
        ("Groups.AllGather", {"collective": own_group, "input": theirs}),
        ("Weights.Publish", {"model": "m", "rank_count": 1, "tensor_id": tensor}),
    ]:
        assert refusal(other.call, method, **fields).startswith("NOT_FOUND"), method
    assert Descriptors(daemon, other).open(pin.arena_id) is None
    assert owner.call("Tensors.Read", tensor=theirs).data == b"precious"
    assert owner.call("Tasks.WaitTask", task_id=task).done
    owner.call("Groups.Barrier", collective={"group_id": group})


@pytest.mark.parametrize("size", [1000, 40 * MIB])
def test_fresh_memory_has_no_bytes_of_another_client(daemon, size):
    with daemon.connect() as second:
        with daemon.connect() as first:
            secret = first.empty(size, "uint8")
            secret.numpy()[:] = 0xAB
            secret.free()
            assert not second.empty(size, "uint8").numpy().any()
        assert not second.empty(size, "uint8").numpy().any()


def test_a_reader_cannot_change_a_version(daemon, stubs):
    reader, weights = stubs[0], np.arange(5000)
    with daemon.connect() as trainer:
        trainer.publish("m", {"w": weights}, 1).wait(PATIENCE)
        tensor = reader.call("Weights.Fetch", model="m").tensor.id
        assert "read-only" in refusal(
            reader.call, "Tensors.Write", tensor={"id": tensor}, data=b"x"
        )
        descriptors = Descriptors(daemon, reader)
        given = descriptors.open(reader.call("Tensors.Pin", tensor_id=tensor).arena_id)
        libc = ctypes.CDLL(None)
        for fd in given, os.open(f"/proc/self/fd/{given}", os.O_RDWR):
            for attempt in (
                lambda: os.pwrite(fd, b"x", 0),  # noqa: B023
                lambda: os.ftruncate(fd, 0),  # noqa: B023
                lambda: mmap.mmap(fd, 0),  # noqa: B023
            ):
                with pytest.raises(PermissionError):
                    attempt()
            punch_hole = 3
            assert libc.fallocate(fd, punch_hole, ctypes.c_long(0), ctypes.c_long(MIB)) == -1
            shared = mmap.mmap(fd, 0, prot=mmap.PROT_READ)
            address = ctypes.c_void_p(np.frombuffer(shared, np.uint8).ctypes.data)
            assert libc.mprotect(address, 4096, mmap.PROT_READ | mmap.PROT_WRITE) == -1
            mmap.mmap(fd, 0, flags=mmap.MAP_PRIVATE).write(bytes(8000))
            os.close(fd)
        with trainer.fetch("m") as got:
            assert np.array_equal(got.tensors["w"], weights)
        trainer.drop("m")


def test_a_client_cannot_take_memory_from_under_the_daemon(daemon, stubs):
    stub, descriptors = stubs[0], Descriptors(daemon, stubs[0])
    assert refusal(stub.allocate, 65 * MIB).startswith("RESOURCE_EXHAUSTED")
    tensor = stub.allocate(8 * MIB, zeroed=True)
    fd = descriptors.open(stub.call("Tensors.Pin", tensor_id=tensor).arena_id)
    for size in 0, 1 << 40:
        with pytest.raises(PermissionError):
            os.ftruncate(fd, size)
    os.close(fd)
    assert stub.call("Tensors.Read", tensor={"id": tensor}).data == bytes(8 * MIB)


def test_names_cannot_forge_lines_of_the_log(daemon):
    name = "m\n[2030-01-01] [ferryd] [info] forged\x1b[2J%s%n"
    with daemon.connect(namespace=name) as client, client.group(name, 0, 1):
        with pytest.raises(ferry.Timeout):
            client.publish(name, {"w": np.ones(1)}, 1, 0, 2, run="job", timeout=0).wait(PATIENCE)
        program = os.path.join(os.path.dirname(ferry.__file__), "bin/ferry")
        shown = daemon.log + run([program, "--address", daemon.address, "status"])
    assert shown.count("forged") == 6 and "\x1b" not in shown and "\n[2030" not in shown


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Authorities "ca" and "rogue", and what they have signed."""
    at = tmp_path_factory.mktemp("pem")

    def make(name, *options):
        command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-subj", f"/CN={name}"]
        command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", f"{name}.key", "-out", name]
        subprocess.run([*command, *options], cwd=at, check=True, capture_output=True)

    make("ca"), make("rogue")
    for name, signer, host in [
        ("node", "ca", "127.0.0.1"),
        ("client", "ca", "127.0.0.2"),
        ("intruder", "rogue", "127.0.0.1"),
    ]:
        make(name, "-CA", signer, "-CAkey", f"{signer}.key", "-addext", f"subjectAltName=IP:{host}")
    (at / "chain").write_text((at / "node").read_text() + (at / "ca").read_text())
    return at


def own(pem, name):
    return {"tls_cert": pem / name, "tls_key": pem / f"{name}.key"}


def flags_of(files):
    return [f"--{flag}={path}" for flag, path in files.items()]


def gets_in(cluster, **files):
    try:
        with ferry.connect(cluster.tcp_addresses[1], cluster.token, **files) as client:
            return client.tensor(np.arange(3)).numpy().tolist() == [0, 1, 2]
    except ferry.Unavailable as error:
        assert "TLS" in str(error)
        return False


@pytest.mark.parametrize("mode", ["mutual", "anonymous clients", "no authority"])
def test_tls_between_daemons_and_with_clients(pem, mode):
    files = own(pem, "node") | (
        {"tls_cert": pem / "chain"} if mode == "no authority" else {"tls_ca": pem / "ca"}
    )
    flags = flags_of(files) + ["--tls_anonymous_clients"] * (mode == "anonymous clients")
    with ferry.LocalCluster(2, flags) as cluster:
        with Job(cluster, [0, 1]) as job:
            job.assert_usable()
            job.clients[0].publish("m", {"w": np.arange(9)}, 1).wait(PATIENCE)
            assert job.clients[1].fetch("m").tensors["w"].numpy().sum() == 36
        trusting = {"tls_ca": pem / "ca"}
        assert gets_in(cluster, **trusting, **own(pem, "client"))
        assert gets_in(cluster, **trusting) == (mode != "mutual")
        assert gets_in(cluster, **trusting, **own(pem, "intruder")) == (mode == "no authority")
        assert not gets_in(cluster)
        assert not gets_in(cluster, tls_ca=pem / "rogue", **own(pem, "client"))
        with pytest.raises(ferry.PermissionDenied):
            ferry.connect(cluster.tcp_addresses[0], "wrong", **trusting, **own(pem, "client"))
        if mode == "anonymous clients":
            credentials = grpc.ssl_channel_credentials((pem / "ca").read_bytes())
            with Stub(cluster.tcp_addresses[0], cluster.token, credentials) as stub:
                assert "a daemon needs a certificate" in refusal(stub.call, "Peer.Call")


@pytest.mark.parametrize("name", ["intruder", "client", None])
def test_a_daemon_needs_a_certificate_for_its_own_address_to_join(pem, name):
    here = ("127.0.0.1", subprocess.Popen)
    with Fleet(1, *flags_of(own(pem, "node")), f"--tls_ca={pem}/ca", hosts=[here]) as fleet:
        flags = [*flags_of(own(pem, name)), f"--tls_ca={pem}/ca"] if name else []
        with Fleet(1, *flags, f"--join={fleet[0].tcp_address}", hosts=[here]) as (outsider,):
            eventually(lambda: "not in the cluster yet" in outsider.log)
            assert len(fleet[0].status()["members"]) == 1


def test_the_command_line_and_the_environment_give_a_client_its_files(pem, folder):
    for name, encoding in ("node", "utf-8"), ("node.key", "utf-8-sig"), ("ca", "ascii"):
        (folder / name).write_text((pem / name).read_text(), encoding, newline="\r\n")
    files = own(folder, "node") | {"tls_ca": folder / "ca"}
    with Fleet(1, *flags_of(files), hosts=[("127.0.0.1", subprocess.Popen)]) as fleet:
        status = [os.path.join(os.path.dirname(ferry.__file__), "bin/ferry"), "status"]
        status += ["--address", fleet[0].tcp_address, "--token_file", fleet.folder / "token"]
        variables = {f"FERRY_{flag.upper()}": str(path) for flag, path in files.items()}
        assert "node0" in run([*status, *flags_of(files)]) and "node0" in run(status, **variables)


def test_bad_files_are_refused_with_a_remedy(pem, folder):
    command = ["openssl", "pkey", "-in", pem / "node.key", "-aes128", "-passout", "pass:sesame"]
    subprocess.run([*command, "-out", folder / "locked"], check=True)
    (folder / "cut").write_text((pem / "node").read_text()[:200])
    (folder / "wide").write_text((pem / "node").read_text(), "utf-16")
    good = own(pem, "node")

    def check(case):
        files, complaint = case
        command = [DAEMON, f"--socket={folder}/s", "--listen=127.0.0.1:0", "--insecure"]
        ended = subprocess.run(command + flags_of(files), capture_output=True, timeout=PATIENCE)
        assert ended.returncode > 0 and complaint in ended.stderr.decode(), ended

    in_threads(
        check,
        [
            ({"tls_cert": pem / "node"}, "give both"),
            ({"tls_ca": pem / "ca"}, "needs --tls_cert"),
            (good | {"tls_key": pem / "client.key"}, "is not the key of"),
            (good | {"tls_key": pem / "node"}, "has no private key"),
            (good | {"tls_key": folder / "locked"}, "has a pass phrase"),
            (good | {"tls_cert": folder / "cut"}, "is damaged"),
            (good | {"tls_cert": folder / "wide"}, "it is in UTF-16; save it as UTF-8"),
            (good | {"tls_ca": folder / "none"}, "No such file"),
        ],
    )
