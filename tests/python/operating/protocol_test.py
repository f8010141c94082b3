"""The protocol, as users of other languages meet it."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

import tensorferry as ferry
from harness import run
from operator_tools import COMMAND
from wire_facts import facts

BASELINE = set(Path("proto/baseline.txt").read_text().splitlines())


def protoc(root, *flags):
    sources = sorted(str(path.relative_to(root)) for path in root.glob("proto/*.proto"))
    subprocess.run(["/usr/bin/protoc", "-I.", *flags, *sources], cwd=root, check=True)


def facts_of(root, scratch):
    protoc(root, f"--descriptor_set_out={scratch}/set")
    return facts(FileDescriptorSet.FromString((scratch / "set").read_bytes()))


def facts_after_edit(scratch, file, old, new):
    shutil.copytree("proto", scratch / "proto")
    path = scratch / "proto" / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
    return facts_of(scratch, scratch)


@pytest.mark.parametrize("uses_tls", [False, True])
def test_a_generated_stub_runs_the_five_primitives(cluster, tmp_path, stack, uses_tls):
    plugin = "--plugin=protoc-gen-grpc=/usr/bin/grpc_python_plugin"
    protoc(Path(), plugin, f"--python_out={tmp_path}", f"--grpc_out={tmp_path}")
    (tmp_path / "token").write_text(cluster.token)
    command = [
        sys.executable,
        "examples/generated_stub.py",
        cluster.tcp_addresses[1],
        tmp_path / "token",
    ]
    if uses_tls:  # 127.1 is loopback, but a daemon takes it for a host's name.
        flags = ["--listen=127.1:0", f"--token_file={tmp_path}/token"]
        command[2] = (
            stack.enter_context(ferry.LocalCluster(1, flags))
            .tcp_addresses[0]
            .replace("127.1:", "127.0.0.1:")
        )
        (tmp_path / "ca").write_text(run([COMMAND, "ca", flags[1]]))
        command.append(tmp_path / "ca")
    # With this path, our package cannot be imported.
    assert run(command, PYTHONPATH=str(tmp_path)).splitlines() == [
        "all_gather [[10, 11], [10, 11]]",
        "move [1.0, 2.0, 3.0, 500.0]",
        "slice_intervals [500.0, 1.0]",
        "set_intervals [1.0, 500.0, 1.0, 500.0]",
        "convert_fp8 [126, 56]",
        "plan_reshape [[0, 1], [2, 3]]",
    ]


def test_a_daemon_of_an_older_release_is_refused():
    connect = grpc.unary_unary_rpc_method_handler(lambda *_: b"")  # It gives no revision.
    handler = grpc.method_handlers_generic_handler("ferry.v1.Clients", {"Connect": connect})
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        with pytest.raises(ferry.InvalidArgument, match="older release than this library"):
            ferry.connect(address)
    finally:
        server.stop(None)


def test_the_wire_format_is_frozen(tmp_path):
    today = facts_of(Path(), tmp_path)
    assert not BASELINE - today, "this breaks released clients"
    assert not today - BASELINE, "./dev format adds what is new to proto/baseline.txt"


@pytest.mark.parametrize(
    "file, old, new",
    [
        ("ops.proto", "bool keep_source = 4", "bool keep_source = 5"),
        ("ops.proto", "bool keep_source = 4", "int32 keep_source = 4"),
        ("ops.proto", "bool keep_source = 4", "bool keep = 4"),
        ("ops.proto", "bool keep_source = 4", "repeated bool keep_source = 4"),
        ("ops.proto", "bool keep_source = 4", 'bool keep_source = 4 [json_name = "keep"]'),
        ("ops.proto", "bool keep_source = 4;", "oneof kept { bool keep_source = 4; }"),
        ("ops.proto", "bool keep_source = 4;", ""),
        ("ops.proto", "optional float scale", "float scale"),
        ("ops.proto", "rpc Move(", "rpc Shift("),
        ("ops.proto", "returns (MoveResponse)", "returns (stream MoveResponse)"),
        ("types.proto", "DTYPE_BOOL = 1;", "DTYPE_BOOL = 99;"),
    ],
)
def test_the_baseline_catches_a_break(tmp_path, file, old, new):
    assert len(BASELINE - facts_after_edit(tmp_path, file, old, new)) == 1


def test_a_new_field_breaks_nothing(tmp_path):
    old = "bool keep_source = 4;"
    assert BASELINE < facts_after_edit(tmp_path, "ops.proto", old, old + "bool more = 99;")
