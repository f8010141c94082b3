"""all_reduce of sparse tensors: every rank gathers all ranks' entries, and adds them up."""

import concurrent.futures
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tensorferry.client import Client
from tensorferry.errors import Mismatch, Timeout
from tensorferry.group import Group
from tensorferry.task import Task
from tensorferry.torch import rendezvous

_DTYPES = sorted({one for one in vars(torch).values() if isinstance(one, torch.dtype)}, key=str)


class SparseSums:
    """The ranks' sizes are gathered in order with the group's other collectives.

    The entries can follow only when those are known. So that the caller need not wait, a thread
    gathers them in a second group.
    """

    def __init__(self, client: Client, group: Group, name: str) -> None:
        self._client: Client | None = client
        self._group = group
        self._name = f"{name}-sparse"
        self._second_group: Group | None = None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "tensorferry-sparse")
        self._last: concurrent.futures.Future[None] | None = None
        self._written_by = WeakIdKeyDictionary()

    def start(self, x: Tensor, timeout: timedelta) -> "_Sum":
        """Replaces `x` with the sum."""
        if x in self._written_by:
            concurrent.futures.wait([self._written_by[x]])
        own = x.detach().coalesce()
        facts = own._nnz(), _DTYPES.index(own.dtype), own.sparse_dim(), *own.shape
        form = torch.tensor(facts, device="cpu")
        forms = form.new_empty(self._group.size, len(form))
        gathering = self._group.all_gather(forms, form, sync_op=False, timeout=timeout)
        stream = torch.cuda.current_stream(x.device) if x.is_cuda else None
        self._last = self._thread.submit(self._add_up, x, own, gathering, forms, stream, timeout)
        self._written_by[x] = self._last
        return _Sum(self._last)

    def finish(self) -> None:
        if self._last is not None:
            concurrent.futures.wait([self._last])

    def close(self) -> None:
        self._client = None
        if self._second_group is not None:
            self._second_group.close()

    def _add_up(
        self,
        x: Tensor,
        own: Tensor,
        gathering: Task[None],
        forms: Tensor,
        stream: torch.cuda.Stream | None,
        timeout: timedelta,
    ) -> None:
        gathering.wait()
        counts = _entry_counts(forms.tolist())
        group = self._join(timeout)
        # A tensor that was made in inference mode can be written only in that mode.
        with torch.cuda.stream(stream), torch.inference_mode(x.is_inference()), torch.no_grad():
            indices = _concatenate(group, own.indices().T, counts, timeout).T
            values = _concatenate(group, own.values(), counts, timeout)
            entries = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
            x.copy_(entries.coalesce())
        if stream is not None:
            stream.synchronize()

    def _join(self, timeout: timedelta) -> Group:
        if self._second_group is None:
            if (client := self._client) is None:
                return self._group  # It is closed, and says so.
            self._second_group = client.group(
                self._name, self._group.rank, self._group.size, rendezvous.transport(), timeout
            )
        return self._second_group


class _Sum:
    """A running sum, as a step of a work."""

    def __init__(self, future: concurrent.futures.Future[None]) -> None:
        self._future = future

    def wait(self, timeout: timedelta | None = None) -> None:
        seconds = None if timeout is None else timeout.total_seconds()
        if concurrent.futures.wait([self._future], seconds).not_done:
            raise Timeout(f"the sparse all_reduce is still running after {seconds} s; wait again")
        self._future.result()

    def synchronize(self) -> None:
        self._future.result()

    def done(self) -> bool:
        return self._future.done()

    def _when_done(self, callback: Callable[[], None]) -> None:
        self._future.add_done_callback(lambda _: callback())


def _entry_counts(forms: list[list[int]]) -> list[int]:
    def describe(rank: int) -> str:
        _, dtype, sparse_axes, *shape = forms[rank]
        return f"rank {rank} has {_DTYPES[dtype]}{shape}, with {sparse_axes} sparse axes"

    for rank, form in enumerate(forms):
        if form[1:] != forms[0][1:]:
            raise Mismatch(
                f"the ranks' sparse tensors differ: {describe(0)}, and {describe(rank)}; give all "
                "the same"
            )
    return [form[0] for form in forms]


def _concatenate(group: Group, rows: Tensor, counts: list[int], timeout: timedelta) -> Tensor:
    """All ranks' rows, in the order of the ranks."""
    everyones = rows.new_empty(sum(counts), *rows.shape[1:])
    group.all_gather(everyones.split(counts), rows, timeout=timeout)
    return everyones
