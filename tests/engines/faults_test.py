"""One server at tp=2, through updates that go well and updates that do not. The order matters."""

import contextlib
import os
import signal
import sys
import urllib.error
import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import tensorferry as ferry
from architectures import new_model, randomize
from harness import frozen, output_of, started
from models import reshard
from servers import BACKEND, Server, from_ferry, until
from tensorferry.vllm import Engines, _server


class Job:
    """A trainer on one node, and a server on another."""

    def __init__(self, fleet, folder):
        self.fleet, self.folder, self.name, self.step = fleet, folder, uuid.uuid4().hex, 0
        self.model = new_model("llama")
        self.model.save_pretrained(folder / "checkpoint")
        self.model.config.save_pretrained(folder / "config")
        self.server = Server(folder / "config", fleet[2].address, *from_ferry(self.name), "-tp=2")
        self.engines = Engines([self.server.url], self.name)

    def publish(self, change=dict):
        self.step += 1
        randomize(self.model, self.step)
        state = {n: v for n, v in self.model.state_dict().items() if n != "lm_head.weight"}
        with self.fleet[1].connect() as client:
            client.publish(self.name, change(state), self.step).wait()

    def update(self):
        self.publish()
        served = self.engines.update().served[self.server.url]
        self.assert_at(self.step)
        return served

    def assert_at(self, step, server=None):
        server = server or self.server
        assert server.get("/is_paused") == {"is_paused": False}
        assert server.get("/weight_info") == {"weight_version": str(step)}
        server.assert_serves(new_model("llama", step))


@pytest.fixture(scope="module")
def job(fleet, tmp_path_factory):
    running = Job(fleet, tmp_path_factory.mktemp("job"))
    with running.server as server:
        until(lambda: "Waiting up to 600 s for the weights" in server.log, 600)
        running.publish()
        server.wait().assert_serves(running.model)
        yield running
        print(server.log[-6000:])


def test_an_update_takes_each_byte_once_and_a_second_does_nothing(job, trainer):
    served = job.update()
    assert 0 < served.received_bytes < 1.05 * trainer.versions(job.name)[-1].nbytes
    assert job.engines.update().served[job.server.url].paused_seconds == 0
    assert job.engines.update(job.step - 1).served[job.server.url].version == job.step - 1
    job.assert_at(job.step - 1)


def test_requests_outlive_an_update(job):
    with ThreadPoolExecutor() as threads:
        requests = [threads.submit(job.server.generate, count=60) for _ in range(3)]
        job.update()
        assert [len(request.result()[0]) for request in requests] == [60] * 3


def test_the_server_goes_on_serving_while_it_fetches(job):
    old = job.update().version
    job.publish()
    with ThreadPoolExecutor() as threads:
        with frozen(job.fleet[1].pid):
            update = threads.submit(job.engines.update)
            job.assert_at(old)
            assert not update.done()
        assert update.result().served[job.server.url].version == job.step
    job.assert_at(job.step)


@pytest.mark.parametrize(
    "change, phrase",
    [
        (lambda s: s | {"score.weight": torch.ones(2, 128)}, "score"),
        (lambda s: s | {"lm_head.weight": torch.ones(500, 128)}, "no place for 'lm_head.weight'"),
        (
            lambda s: {n: v for n, v in s.items() if "1.self_attn.k_proj" not in n},
            "layers.1.self_attn.qkv_proj",
        ),
        (lambda s: s | {"model.norm.weight": torch.ones(64)}, "does not load"),
        (
            lambda s: s | {"model.layers.0.mlp.up_proj.weight": torch.ones(512, 128)},
            "up_proj.weight:rest",
        ),
        (lambda s: {"_orig_mod." + n: v for n, v in s.items()}, "_orig_mod"),
    ],
)
def test_a_version_that_does_not_fit_changes_nothing(job, change, phrase):
    old = job.update().version
    job.publish(change)
    with pytest.raises(ferry.InvalidArgument, match=phrase):
        job.engines.update()
    job.assert_at(old)


def test_ignore_leaves_a_head_out(job):
    job.publish(lambda state: state | {"score.weight": torch.ones(2, 128)})
    Engines([job.server.url], job.name, ignore=["score.*"]).update()
    job.assert_at(job.step)


def test_vllms_own_calls_are_enough(job):
    job.publish()
    post = job.server.post
    post("/pause")
    post("/start_weight_update")
    with pytest.raises(urllib.error.HTTPError):
        post("/update_weights", update_info={"version": 10**6})
    post("/start_weight_update")
    post("/update_weights", update_info={"model": job.name})
    post("/finish_weight_update", weight_version=str(job.step))
    post("/resume")
    job.assert_at(job.step)


def test_an_update_finishes_what_vllms_own_calls_have_left_undone(job):
    job.update()
    job.publish()
    job.server.post("/pause")
    job.server.post("/start_weight_update")
    job.server.post("/update_weights", update_info={"model": job.name})
    job.engines.update()
    job.assert_at(job.step)


def test_a_sleeping_server_is_refused_and_then_given_its_weights_again(job):
    job.update()
    job.server.post("/sleep?level=2")
    with pytest.raises(ferry.Unavailable, match="asleep"):
        job.engines.update()
    job.server.post("/wake_up")
    assert job.engines.update().served[job.server.url].paused_seconds > 0
    job.assert_at(job.step)


def test_the_servers_layout_file_reshards_a_checkpoint_as_the_preset_does(job):
    job.update()
    file = job.folder / "layout.json"
    command = [sys.executable, "-m", "tensorferry.vllm", "layout", job.name, job.server.url, file]
    with started(command) as process:
        output_of(process)
    checkpoint = job.folder / "checkpoint"
    shards = (
        reshard(checkpoint, job.folder / "a", file),
        reshard(checkpoint, job.folder / "b", "vllm:tp=2"),
    )
    torch.testing.assert_close(*shards, atol=0, rtol=0)


@contextlib.contextmanager
def before(path, action):
    """Runs an action just before the driver posts to `path`."""
    post = _server.Server._post

    def interrupted(self, to, *arguments):
        if to.startswith(path):
            action()
        return post(self, to, *arguments)

    with mock.patch.object(_server.Server, "_post", interrupted):
        yield


def test_a_trainer_that_is_killed_between_two_ranks_changes_nothing(job):
    old = job.update().version
    source = f"""
        import os, numpy, tensorferry as ferry
        client = ferry.connect()
        state = {{"model.norm.weight": numpy.ones(128)}}
        client.publish("{job.name}", state, 999, 0, 2, run="doomed")
        os.kill(os.getpid(), 9)
    """
    with started(source, FERRY_ADDRESS=job.fleet[1].address) as process:
        assert process.wait(60) == -signal.SIGKILL
    assert job.engines.update().served[job.server.url].version == old
    job.assert_at(old)


@pytest.mark.parametrize("node", [0, 1, 2], ids=["coordinator", "trainer's", "engine's"])
def test_a_daemon_that_is_killed_in_the_pause_does_not_stop_the_update(job, node):
    job.publish()
    with before("/update_weights", job.fleet[node].kill):
        job.engines.update()
    job.assert_at(job.step)
    job.fleet[node].start()
    job.fleet.await_members()
    job.update()


@pytest.mark.parametrize("node", [1, 2], ids=["trainer's", "engine's"])
def test_a_daemon_that_is_killed_in_the_transfer_leaves_the_old_version(job, node):
    old = job.update().version
    job.publish()
    with (
        ThreadPoolExecutor() as threads,
        frozen(job.fleet[1].pid) if node == 2 else contextlib.ExitStack(),
    ):
        os.kill(job.fleet[1].pid, signal.SIGSTOP)
        update = threads.submit(job.engines.update)
        job.assert_at(old)
        job.fleet[node].kill()
        assert (
            isinstance(update.exception(), ferry.Error)
            or update.result().served[job.server.url].version == old
        )
    job.assert_at(old)
    job.fleet[node].start()
    job.fleet.await_members()
    job.update()


@pytest.mark.parametrize("path", ["/update_weights", "/resume"])
def test_the_next_driver_finishes_what_a_dead_one_began(job, path):
    job.publish()
    source = f"""
        import os
        from tensorferry.vllm import Engines, _server
        post = _server.Server._post
        def post_or_die(self, to, *rest):
            return os._exit(9) if to == "{path}" else post(self, to, *rest)
        _server.Server._post = post_or_die
        Engines(["{job.server.url}"], "{job.name}").update()
    """
    with started(source) as process:
        assert process.wait(60) == 9
    assert job.server.get("/is_paused") == {"is_paused": True}
    job.engines.update()
    job.assert_at(job.step)


def test_a_dead_a_frozen_and_a_new_server_hold_up_no_other(job):
    other = Server(job.folder / "checkpoint", job.fleet[0].address, *BACKEND)
    urls = [other.url, job.server.url]
    follow = [sys.executable, "-m", "tensorferry.vllm", "follow", job.name, *urls]

    def reaches(server, step):
        until(lambda: server.get("/weight_info")["weight_version"] == str(step))
        until(lambda: not server.get("/is_paused")["is_paused"])
        job.assert_at(step, server)

    with other:
        job.publish()
        update = Engines(urls, job.name).update()
        assert list(update.served) == [job.server.url]
        assert isinstance(update.failed[other.url], ferry.Unavailable)
        with started(follow, FERRY_ADDRESS=job.fleet[1].address) as follower:
            reaches(other.wait(), job.step)
            other.signal(signal.SIGSTOP)
            for _ in range(2):
                job.publish()
                reaches(job.server, job.step)
            assert Engines(urls, job.name).update(grace=0).late == [other.url]
            other.signal(signal.SIGCONT)
            reaches(other, job.step)
            follower.terminate()
            assert f"serves version {job.step}" in follower.communicate()[1]
            assert follower.returncode == 0


def test_a_killed_worker_ends_the_server_which_comes_back_from_its_own_node(job):
    job.publish()
    with before("/update_weights", job.server.workers()[-1].kill), pytest.raises(ferry.Error):
        job.engines.update(timeout=60)
    with pytest.raises(OSError):
        job.server.generate()
    job.server.kill()
    job.fleet[1].kill()
    earlier = len(job.server.log)
    job.server.start()
    job.server.wait().assert_serves(job.model)
    assert job.server.log[earlier:].count("other nodes sent 0 bytes") == 2


def test_a_server_without_the_flags_never_connects_and_says_what_it_lacks(tmp_path):
    whole = new_model("llama")
    whole.save_pretrained(tmp_path)
    with Server(tmp_path, f"unix:{tmp_path}/nothing") as server:
        server.wait().assert_serves(whole)
        with pytest.raises(ferry.Error, match="--weight-transfer-config"):
            Engines([server.url], "policy").update()
