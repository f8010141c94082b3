"""Times ops on a GPU beside cudaMemcpy and PyTorch, and collectives beside in-process NCCL.

A time is the median from the call until the GPU is idle, with the contenders taking turns. A result
is checked before its row is printed. With --device cpu the peers are memcpy and Gloo, which serves
only to test this program.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from functools import partial

import torch
import torch.distributed as dist
import torch.multiprocessing

import tensorferry as ferry

ON_ONE_GPU = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NET": "Socket"}


def times_of(options, *calls):
    samples = [[] for _ in calls]
    for _ in range(options.repeats + 1):
        for call, seconds in zip(calls, samples, strict=True):
            start = time.perf_counter()
            call()
            if options.device == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds[1:]) for seconds in samples]


def report(name, moved_bytes, goal, ours, baseline, pytorch=None):
    """The baseline moves as many bytes."""
    share = 100 * baseline / ours
    print(
        f"{name:44} {ours * 1e3:9.3f} {moved_bytes / ours / 1e9:8.1f} {share:9.0f} {goal:5}"
        f" {'met' if share >= goal else 'MISSED':>7}",
        "-".rjust(11) if pytorch is None else f"{pytorch * 1e3:11.3f}",
        flush=True,
    )


def copier(size, source_device, destination_device):
    """PyTorch copies a dense tensor by cudaMemcpyAsync."""
    pinned = source_device != destination_device
    source, destination = (
        torch.zeros(size, dtype=torch.uint8, device=device, pin_memory=pinned and device == "cpu")
        for device in (source_device, destination_device)
    )
    return lambda: destination.copy_(source, non_blocking=True)


def weights(client, options, dtype, device=None):
    tensor = client.empty(options.elements, dtype, device or options.device)
    tensor.torch().uniform_(-224, 224)
    return tensor


def bench_call(client, options):
    wide, fp8 = (client.zeros(256, dtype, options.device) for dtype in ("float32", "float8_e4m3fn"))
    for calls in [], [copier(1024, options.device, options.device)]:
        seconds = times_of(options, lambda: client.convert_fp8(wide, fp8), *calls)[0]
        turns = ", by turns with the trainer's own kernels" if calls else ""
        print(f"# a call of 1 KiB takes {seconds * 1e6:.0f} us{turns}")


def bench_intervals(client, options, count):
    whole, stride = weights(client, options, "bfloat16"), options.elements // count
    order = torch.randperm(count, generator=torch.Generator().manual_seed(count))
    intervals = client.tensor(torch.stack([order * stride, order * stride + stride // 2], dim=1))
    packed = client.empty(count * (stride // 2), "bfloat16", options.device)
    halves = whole.torch()[: count * stride].view(count, stride)[:, : stride // 2]
    order, copy = order.to(options.device), copier(packed.nbytes, options.device, options.device)

    times = times_of(
        options,
        lambda: client.slice_intervals(whole, intervals, packed),
        copy,
        lambda: halves[order],
    )
    rows = packed.torch().view(count, -1)
    assert torch.equal(rows, halves[order])
    report(f"slice_intervals, {count} intervals", 2 * packed.nbytes, 85, *times)

    times = times_of(
        options,
        lambda: client.set_intervals(packed, whole, intervals),
        copy,
        lambda: halves.index_copy_(0, order, rows),
    )
    halves.zero_()
    client.set_intervals(packed, whole, intervals)
    assert torch.equal(rows, halves[order])
    report(f"set_intervals, {count} intervals", 2 * packed.nbytes, 85, *times)


def bench_fp8(client, options, dtype):
    wide = weights(client, options, dtype)
    fp8 = client.empty(options.elements, "float8_e4m3fn", options.device)
    moved = wide.nbytes + fp8.nbytes
    copy = copier(moved // 2, options.device, options.device)
    for source, destination in (wide, fp8), (fp8, client.empty(fp8.shape, dtype, options.device)):
        given, expected = source.torch(), torch.empty_like(destination.torch())
        times = times_of(
            options,
            lambda: client.convert_fp8(source, destination),  # noqa: B023
            copy,
            lambda: expected.copy_(given),  # noqa: B023
        )
        assert torch.equal(destination.torch().view(torch.uint8), expected.view(torch.uint8))
        report(f"convert_fp8, {source.dtype} to {destination.dtype}", moved, 85, *times)


def bench_ordinary(client, options):
    """PyTorch's own tensors, whose ops run in this process. They have a tenth of the elements."""
    count, device = options.elements // 10, options.device
    wide = torch.empty(count, dtype=torch.bfloat16, device=device).uniform_(-224, 224)
    fp8, back = torch.empty_like(wide, dtype=torch.float8_e4m3fn), torch.empty_like(wide)
    moved = wide.nbytes + fp8.nbytes
    for name, source, destination in ("encode", wide, fp8), ("decode", fp8, back):
        convert = partial(client.convert_fp8, source, destination)
        times = times_of(options, convert, copier(moved // 2, device, device))
        expected = source.to(destination.dtype)
        assert torch.equal(destination.view(torch.uint8), expected.view(torch.uint8))
        report(f"convert_fp8 of torch tensors, {name}", moved, 85, *times)

    stride = count // 1000
    starts = torch.arange(1000) * stride
    intervals = torch.stack([starts, starts + stride // 2], dim=1).numpy()
    halves = wide[: 1000 * stride].view(1000, stride)[:, : stride // 2]
    expected, packed = halves.flatten().clone(), wide.new_empty(halves.numel())
    for name, call in [
        ("slice_intervals", partial(client.slice_intervals, wide, intervals, packed)),
        ("set_intervals", partial(client.set_intervals, packed, wide, intervals)),
    ]:
        times = times_of(options, call, copier(packed.nbytes, device, device))
        assert torch.equal(packed, expected) and torch.equal(halves.flatten(), expected)
        report(f"{name} of torch tensors, 1000", 2 * packed.nbytes, 85, *times)
        halves.zero_()


def bench_move(client, options, source_device, destination_device):
    source = weights(client, options, "bfloat16", source_device)
    destination = client.empty(source.shape, source.dtype, destination_device)
    given, expected = source.torch(), torch.empty_like(destination.torch())
    times = times_of(
        options,
        lambda: client.move(given.view(-1), destination),  # Empties only that view.
        copier(source.nbytes, source_device, destination_device),
        lambda: expected.copy_(given),
    )
    assert torch.equal(destination.torch(), expected)
    report(f"move, {source_device} to {destination_device}", source.nbytes, 90, *times)


def bench_weight_sync(client, options):
    """PyTorch's own tensors, in 100 pieces, to and from the shard on the host."""
    whole = torch.empty(options.elements, dtype=torch.bfloat16, device=options.device).normal_()
    state = dict(zip(map(str, range(100)), whole.chunk(100), strict=False))
    into = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    steps = itertools.count()

    def publish():
        return client.publish("bench", state, next(steps), keep=1)

    for _ in range(2):  # Registers both of its slots.
        publish().wait()
    # The daemon's checksums, which follow a publish, are left to end outside of its time.
    tasks = []
    ours, _, baseline = times_of(
        options,
        lambda: tasks.append(publish()),
        lambda: tasks.pop().wait(),
        copier(whole.nbytes, options.device, "cpu"),
    )
    report(f"publish, {options.device} to the host", whole.nbytes, 90, ours, baseline)
    times = times_of(
        options,
        lambda: client.fetch("bench", into=into),
        copier(whole.nbytes, "cpu", options.device),
    )
    assert torch.equal(torch.cat(list(into.values())), whole)
    report(f"fetch, the host into {options.device}", whole.nbytes, 90, *times)
    client.drop("bench")


def node_variables(node):
    variables = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    if torch.cuda.device_count() == 1:
        variables |= ON_ONE_GPU | {"NCCL_HOSTID": f"node{node}"}
    return variables


def bench_collectives(rank, options, addresses, folder):
    os.environ.update(node_variables(rank))
    if options.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    backend = "nccl" if options.device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
    with ferry.connect(addresses[rank]) as client, client.group("bench", rank, 2) as group:
        x = client.zeros(options.size // 4, "float32", options.device)
        out = client.zeros(2 * x.numel(), "float32", options.device)
        own, own_out = x.torch().fill_(rank + 1).clone(), out.torch().clone()
        pairs = {
            "all_gather": (
                lambda: group.all_gather(out, x),
                lambda: dist.all_gather_into_tensor(own_out, own),
            ),
            "all_reduce": (lambda: group.all_reduce(x), lambda: dist.all_reduce(own)),
        }
        for name, calls in pairs.items():
            times = times_of(options, *calls)
            assert torch.equal(out.torch(), own_out) and torch.equal(x.torch(), own)
            if rank == 0:
                report(f"{name}, 2 ranks of {x.nbytes} bytes", x.nbytes, 95, *times)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--elements", type=int, default=10**9)
    parser.add_argument("--size", type=int, default=64 << 20, help="bytes of a rank's input")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()

    name = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    print(f"# {name}, PyTorch {torch.__version__}, {options.elements} elements")
    print("# baselines: a device copy of as many bytes; to or from the host a pinned one; NCCL")
    if torch.cuda.device_count() == 1:
        print("# both ranks share one GPU and use sockets, so their times say little")
    print(f"# {'op':42} {'time (ms)':>9} {'GB/s':>8} baseline% goal%          PyTorch (ms)")
    with ferry.LocalCluster(nodes=2, environment=node_variables) as cluster:
        with ferry.connect(cluster.addresses[0]) as client:
            bench_call(client, options)
            for count in 1, 1000, 100_000:
                bench_intervals(client, options, count)
            for dtype in "float32", "float16", "bfloat16":
                bench_fp8(client, options, dtype)
            bench_ordinary(client, options)
            bench_move(client, options, "cpu", options.device)
            bench_move(client, options, options.device, "cpu")
            bench_weight_sync(client, options)
        # With two GPUs, one daemon has both ranks, as it would on a node.
        addresses = [cluster.addresses[rank * (torch.cuda.device_count() == 1)] for rank in (0, 1)]
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(bench_collectives, (options, addresses, folder), nprocs=2)


if __name__ == "__main__":
    main()
