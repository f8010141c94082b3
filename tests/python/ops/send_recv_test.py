import numpy as np
import pytest
import torch

import tensorferry as ferry
from harness import assert_error, random_bits, same_bits


@pytest.mark.parametrize("peer", [0, 1, 2])
@pytest.mark.parametrize("shape", [(), (1, 0, 2), (700, 1001)])
def test_a_tensor_reaches_any_rank_the_sender_included(job, shape, peer):
    x, out = random_bits(shape, "float32", 1), random_bits(shape[::-1], "float32", 2)
    out = out.permute(tuple(reversed(range(out.dim()))))
    sending = job.groups[0].send(x, peer, sync_op=False)
    assert job.groups[peer].recv(out, 0).wait() == 0
    sending.wait()
    assert same_bits(out, x)


def test_order_holds_within_a_tag_and_not_between_tags_or_with_collectives(job):
    sender, receiver, _ = job.groups
    tasks = [sender.send(np.array(i), 1, tag=i % 2, sync_op=False) for i in range(100)]
    job.assert_usable()
    assert not any(task.done() for task in tasks)
    out = np.zeros((2, 50), np.int64)
    for tag in 1, 0:
        for task in [receiver.recv(out[tag, i, ...], 0, tag, sync_op=False) for i in range(50)]:
            task.wait()
    assert out.T.flatten().tolist() == list(range(100))


@pytest.mark.parametrize("sync_op", [True, False])
def test_a_receive_from_any_rank_says_who_sent(job, sync_op):
    for rank in 1, 2:
        job.groups[rank].send(np.array(10 * rank), 0, sync_op=False)
    outputs = np.array(0), np.array(0)
    sources = [job.groups[0].recv(out, None, sync_op=sync_op).wait() for out in outputs]
    assert sorted(sources) == [1, 2] and [10 * source for source in sources] == list(outputs)


def test_a_disagreement_or_a_refusal_fails_both_ends_and_no_more(job):
    sender, receiver, _ = job.groups
    out = torch.ones(3)
    tasks = sender.send(torch.zeros(4), 1, sync_op=False), receiver.recv(out, 0, sync_op=False)
    for task in tasks:
        with pytest.raises(ferry.Mismatch, match=r"send\(float32\[4\].*recv\(float32\[3\]"):
            task.wait()
    with pytest.raises(ferry.InvalidArgument, match="give a tensor"):
        sender.send([0, 0, 0], 1)
    with pytest.raises(ferry.Mismatch, match="rank 0 had a call refused"):
        receiver.recv(out, 0)
    with pytest.raises(ferry.InvalidArgument, match="give a rank from 0 to 2"):
        sender.send(out, 3)
    assert (out == 1).all()

    sender.send(torch.zeros(3), 1, sync_op=False)
    receiver.recv(out, 0)
    assert (out == 0).all()


def test_the_rest_go_on_when_a_rank_leaves(job):
    waiting = job.groups[1].recv(np.zeros(1), 2, sync_op=False)
    abandoned = job.groups[2].recv(np.zeros(1), 0, sync_op=False)
    job.groups[2].close()
    for task in waiting, abandoned:
        with pytest.raises(ferry.PeerLost) as caught:
            task.wait()
        assert caught.value.ranks == [2]

    out = np.zeros(100_000)
    job.groups[0].send(np.ones_like(out), 1, sync_op=False)
    job.groups[1].recv(out, 0)
    assert (out == 1).all()


def test_a_timeout_names_the_peer_and_ends_the_group(job):
    with pytest.raises(ferry.Timeout) as caught:
        job.groups[0].recv(np.zeros(1), 1, tag=5, timeout=0.05)
    assert_error(caught.value, ferry.Timeout, "recv from rank 1 with tag 5", ranks=[1])
    with pytest.raises(ferry.Timeout):
        job.groups[1].send(np.zeros(1), 0, tag=5)
