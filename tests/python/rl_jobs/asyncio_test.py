"""Tasks and fetches under asyncio."""

import asyncio
import gc
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorferry as ferry
from daemons import Fleet
from harness import MIB, PATIENCE, Job, eventually


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def until(condition):
    while not condition():
        await asyncio.sleep(0)


def count_of(kind):
    return len(os.listdir(f"/proc/self/{kind}"))


def status(client, field):
    return int(client.status()[field])


def test_tasks_give_their_results_and_errors(job, model):
    async def main():
        arrays = [np.full(3, rank + 1.0) for rank in range(3)]
        pairs = zip(job.groups, arrays, strict=True)
        await asyncio.gather(*(group.all_reduce(array, sync_op=False) for group, array in pairs))
        assert all((array == 6).all() for array in arrays)
        client = job.clients[0]
        assert (await client.publish(model, {"w": arrays[0]}, 5)).version == 5
        with pytest.raises(ferry.NotFound):
            await client.prefetch(model, version=6)
        with pytest.raises(ferry.InvalidArgument, match="no serial"):
            await client.fetch_async(model, newer_than=5)
        assert (await job.clients[1].fetch_async(model)).tensors["w"].numpy().sum() == 18

    run(main())


def test_a_task_goes_on_when_its_wait_is_cancelled(trainer, model):
    async def main():
        coming = trainer.prefetch(model, newer_than=0)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(coming, 0.01)
        trainer.publish(model, {"w": np.ones(3)}, 1)
        assert (await coming).version == (await coming).version == 1

    run(main())


def test_many_fetches_wait_on_no_thread_and_one_descriptor(trainer, reader, model):
    async def main():
        threads, descriptors = count_of("task"), count_of("fd")
        arrays = [np.zeros(4) for _ in range(500)]
        fetches = [
            asyncio.ensure_future(reader.fetch_async(model, newer_than=0, into={"w": array}))
            for array in arrays
        ]
        await until(lambda: status(reader, "open_task_count") >= 500)
        assert count_of("task") <= threads + 2 and count_of("fd") <= descriptors + 2
        await trainer.publish(model, {"w": np.ones(4)}, 1)
        assert {got.version for got in await asyncio.gather(*fetches)} == {1}
        assert all(array.all() for array in arrays)

    run(main())


def test_a_cancelled_fetch_has_finished_or_never_writes(client, reader, model):
    async def main():
        tensor_count, chance, outcomes = status(client, "tensor_count"), random.Random(0), []
        await reader.publish(model, {"w": np.ones(8 * MIB, np.uint8)}, 1)
        for attempt in range(40):
            array = np.zeros(8 * MIB, np.uint8)
            fetch = asyncio.ensure_future(client.fetch_async(model, into={"w": array}))
            if attempt % 2:  # In the middle of the write.
                await until(lambda: array[0] or fetch.done())  # noqa: B023
            for _ in range(chance.randrange(20) * (1 - attempt % 2)):
                await asyncio.sleep(0)
            while not fetch.done():
                fetch.cancel()
                await asyncio.sleep(0)
            outcomes.append((array, bool(array.any())))
            assert array.all() == outcomes[-1][1]
            array[:] = 7
        assert {is_written for _, is_written in outcomes} == {False, True}
        fetch = None
        await client.fetch_async(model, names=["w"])
        await until(lambda: (gc.collect(), status(client, "tensor_count") <= tensor_count)[1])
        assert all((array == 7).all() for array, _ in outcomes)

    run(main())


def test_a_cancellation_does_not_wait_for_a_busy_executor(trainer, model):
    async def main():
        loop, release, array = asyncio.get_running_loop(), threading.Event(), np.zeros(4)
        loop.set_default_executor(ThreadPoolExecutor(1))
        busy = loop.run_in_executor(None, release.wait, PATIENCE)
        await trainer.publish(model, {"w": np.ones(4)}, 1)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(trainer.fetch_async(model, into={"w": array}), 0.2)
        release.set()
        assert await busy
        await loop.run_in_executor(None, int)
        assert not array.any() and trainer.readers(model) == []

    run(main())


def test_a_groups_ranks_fetch_from_one_loop_and_one_can_be_cancelled(cluster, trainer, model):
    async def main(job):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))

        def fetch(rank, **options):
            return job.clients[rank].fetch_async(model, group=job.groups[rank], **options)

        coming = asyncio.gather(*(fetch(rank, newer_than=0) for rank in range(3)))
        await trainer.publish(model, {"w": np.ones(4)}, 1)
        assert [got.version for got in await coming] == [1, 1, 1]
        errors = await asyncio.gather(fetch(0), fetch(1, names=3), fetch(2), return_exceptions=True)
        assert all("names is 3" in str(error) for error in errors)
        array = np.zeros(4)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(fetch(0, into={"w": array}), 0.2)
        assert not array.any()

    with Job(cluster, [0, 1, 1]) as job:
        run(main(job))


def test_a_waiting_fetch_hears_of_its_daemons_death():
    async def main(daemon):
        client = daemon.connect()
        fetch = asyncio.ensure_future(client.fetch_async("m", newer_than=0))
        await until(lambda: status(client, "open_task_count") == 1)
        daemon.kill()
        with pytest.raises(ferry.Unavailable):
            await fetch

    with Fleet(1) as (daemon,):
        run(main(daemon))


def test_loops_that_have_ended_leave_no_descriptor(trainer, model):
    async def main():
        await trainer.publish(model, {"w": np.ones(4)}, 1)

    run(main())
    before = count_of("fd")
    for _ in range(20):
        run(main())
    eventually(lambda: (gc.collect(), count_of("fd") <= before + 2)[1])
