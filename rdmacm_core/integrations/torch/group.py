"""The process group: torch's calls and their arguments, put in terms of the algorithms.

Arguments are checked on the caller's thread, where a mistake raises and leaves the group usable.
Each call's `steps` run later, in its turn.
"""

import functools
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rdmacm_core.integrations.torch import collectives
from rdmacm_core.integrations.torch.member import Member
from rdmacm_core.integrations.torch.tensors import (
    Reduction,
    Staging,
    Tensor,
    check_dense,
    describe,
    reduction_for,
)
from rdmacm_core.integrations.torch.work import Work

Pieces = dict[int, memoryview]


def _with_options(kind: type) -> Callable[[Callable[..., Work]], Callable[..., Work]]:
    """Leave a method's short forms, such as `group.allreduce(tensor)`, to torch to spell out."""

    def decorate(method: Callable[..., Work]) -> Callable[..., Work]:
        @functools.wraps(method)
        def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
            if isinstance(keywords.get("opts", arguments[-1] if arguments else None), kind):
                return method(self, *arguments, **keywords)
            return getattr(dist.ProcessGroup, method.__name__)(self, *arguments, **keywords)

        return call

    return decorate


class RdmaGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: Any, rank: int, world: Sequence[int], timeout: timedelta) -> None:
        """`world` has each rank's number in the default group."""
        super().__init__(rank, len(world))
        self._rank, self._size = rank, len(world)
        self._store = store
        self._name = self._description = ""
        names = [f"rank {number}" for number in world]
        self._member = Member(store, rank, names, timeout.total_seconds())
        self._peers = self._member.peers

    @_with_options(c10d.BarrierOptions)
    def barrier(self, opts: Any) -> Work:
        return self._member.run("barrier", lambda _: collectives.barrier(self._peers), [], opts)

    @_with_options(c10d.BroadcastOptions)
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        tensor, root = _only(tensors), self._checked_rank(opts.rootRank)

        def steps(staging: Staging) -> None:
            data = staging.input(tensor) if root == self._rank else staging.output(tensor)
            collectives.broadcast(self._peers, data, root)

        call = f"broadcast of {tensor.nbytes} bytes from the group's rank {root}"
        return self._member.run(call, steps, tensors, opts)

    @_with_options(c10d.AllreduceOptions)
    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work:
        if len(tensors) == 1 and tensors[0].is_sparse:
            return self._sparse_allreduce(tensors[0], opts)
        tensor = _only(tensors)
        reduction = reduction_for(opts.reduceOp, tensor.dtype)

        def steps(staging: Staging) -> None:
            self._reduce(staging.output(tensor), reduction)

        call = f"all_reduce ({reduction.name}) of {describe(tensor)}"
        return self._member.run(call, steps, tensors, opts)

    @_with_options(c10d.AllreduceCoalescedOptions)
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work:
        check_dense(*tensors)
        if len({tensor.dtype for tensor in tensors}) != 1:
            raise ValueError("all_reduce_coalesced needs tensors, all of one dtype")
        reduction = reduction_for(opts.reduceOp, tensors[0].dtype)

        def steps(staging: Staging) -> None:
            parts = [staging.output(tensor) for tensor in tensors]
            joined = memoryview(bytearray().join(parts))
            self._reduce(joined, reduction)
            for part, total in zip(parts, _cut(joined, map(len, parts)).values(), strict=True):
                part[:] = total

        size = sum(tensor.numel() for tensor in tensors)
        call = f"all_reduce_coalesced ({reduction.name}) of {size} {reduction.dtype}"
        return self._member.run(call, steps, tensors, opts)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        tensor, root = _only(tensors), self._checked_rank(opts.rootRank)
        reduction = reduction_for(opts.reduceOp, tensor.dtype)

        def steps(staging: Staging) -> None:
            data = staging.output(tensor) if root == self._rank else staging.spare(tensor)
            self._reduce(data, reduction, root)

        call = f"reduce ({reduction.name}) of {describe(tensor)} to the group's rank {root}"
        return self._member.run(call, steps, tensors, opts)

    @_with_options(c10d.AllgatherOptions)
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        return self.allgather_coalesced([[each] for each in _one(outputs)], [_only(inputs)], opts)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work:
        """`outputs` has a list like `inputs` for each rank."""
        pairs = list(zip(inputs, zip(*self._per_rank(outputs), strict=True), strict=True))
        for ours, row in pairs:
            self._check_row(row, ours)

        def steps(staging: Staging) -> None:
            for ours, row in pairs:
                self._all_gather(staging.input(ours), dict(enumerate(map(staging.output, row))))

        result = [tensor for row in outputs for tensor in row]
        return self._member.run("all_gather", steps, result, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = self._wholes_and_shares(outputs, inputs)

        def steps(staging: Staging) -> None:
            for whole, ours in pairs:
                pieces = _cut(staging.output(whole), [ours.nbytes] * self._size)
                self._all_gather(staging.input(ours), pieces)

        return self._member.run("all_gather", steps, outputs, opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        ours, root = _only(inputs), self._checked_rank(opts.rootRank)
        row = self._check_row(_one(outputs), ours) if root == self._rank else []

        def steps(staging: Staging) -> None:
            data, pieces = staging.input(ours), dict(enumerate(map(staging.output, row)))
            if pieces:
                pieces[root][:] = data
            collectives.gather(self._peers, data, pieces, root)

        return self._member.run(f"gather to the group's rank {root}", steps, list(row), opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        ours, root = _only(outputs), self._checked_rank(opts.rootRank)
        row = self._check_row(_one(inputs), ours) if root == self._rank else []

        def steps(staging: Staging) -> None:
            data, pieces = staging.output(ours), dict(enumerate(map(staging.input, row)))
            collectives.scatter(self._peers, pieces, data, root)
            if pieces:
                data[:] = pieces[root]

        return self._member.run(f"scatter from the group's rank {root}", steps, outputs, opts)

    @_with_options(c10d.ReduceScatterOptions)
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        ours = _only(outputs)
        row = self._check_row(_one(inputs), ours)
        reduction = reduction_for(opts.reduceOp, ours.dtype)

        def steps(staging: Staging) -> None:
            read = staging.input if reduction.factor is None else staging.spare
            self._reduce_scatter(dict(enumerate(map(read, row))), staging.output(ours), reduction)

        call = f"reduce_scatter ({reduction.name}) of {ours.dtype}"
        return self._member.run(call, steps, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        opts = opts or c10d.ReduceScatterOptions()
        pairs = self._wholes_and_shares(inputs, outputs)
        reductions = [reduction_for(opts.reduceOp, ours.dtype) for ours in outputs]

        def steps(staging: Staging) -> None:
            for (whole, ours), reduction in zip(pairs, reductions, strict=True):
                data = staging.input(whole) if reduction.factor is None else staging.spare(whole)
                pieces = _cut(data, [ours.nbytes] * self._size)
                self._reduce_scatter(pieces, staging.output(ours), reduction)

        kinds = ", ".join(f"({each.name}) of {each.dtype}" for each in reductions[:2])
        return self._member.run(f"reduce_scatter {kinds}", steps, outputs, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        self._check_row(outputs, self._per_rank(inputs)[self._rank])
        self._check_row(inputs, outputs[self._rank])

        def steps(staging: Staging) -> None:
            outgoing = dict(enumerate(map(staging.input, inputs)))
            self._all_to_all(outgoing, dict(enumerate(map(staging.output, outputs))))

        return self._member.run("all_to_all", steps, outputs, opts)

    @_with_options(c10d.AllToAllOptions)
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], rows: list[int], opts: Any
    ) -> Work:
        check_dense(output, input)
        incoming, outgoing = self._split(output, output_rows), self._split(input, rows)
        if output.dtype != input.dtype or incoming[self._rank] != outgoing[self._rank]:
            raise ValueError("the input and the output disagree on what this rank sends itself")

        def steps(staging: Staging) -> None:
            in_place = output.data_ptr() == input.data_ptr()
            data = staging.spare(input) if in_place else staging.input(input)
            self._all_to_all(_cut(data, outgoing), _cut(staging.output(output), incoming))

        return self._member.run("all_to_all", steps, [output], opts)

    def send(self, tensors: list[Tensor], rank: int, tag: int) -> Work:
        return self._member.send(_only(tensors), self._checked_peer(rank), tag)

    def recv(self, tensors: list[Tensor], rank: int, tag: int) -> Work:
        return self._member.receive(_only(tensors), self._checked_peer(rank), tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._member.receive(_only(tensors), None, tag)

    # The names that these had before, which torch still binds.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single

    def shutdown(self) -> None:
        self._member.leave()

    def abort(self) -> None:
        self._member.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        self._member.set_timeout(timeout.total_seconds())

    def get_group_store(self) -> Any:
        return self._store

    # torch keeps these in a C++ backend, which a group written in Python does not have.

    def getBackendName(self) -> str:
        return "rdmacm"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _reduce(self, data: memoryview, reduction: Reduction, root: int | None = None) -> None:
        reduction.prepare(data)
        collectives.all_reduce(self._peers, data, reduction.combine, root)
        reduction.conclude(data, self._size)

    def _reduce_scatter(self, pieces: Pieces, output: memoryview, reduction: Reduction) -> None:
        for piece in pieces.values():
            reduction.prepare(piece)
        output[:] = pieces[self._rank]
        collectives.reduce_scatter(self._peers, pieces, output, reduction.combine)
        reduction.conclude(output, self._size)

    def _all_gather(self, ours: memoryview, pieces: Pieces) -> None:
        # Sent from its place in the output, since the input may lie anywhere in that.
        pieces[self._rank][:] = ours
        collectives.all_gather(self._peers, pieces[self._rank], pieces)

    def _all_to_all(self, outgoing: Pieces, incoming: Pieces) -> None:
        incoming[self._rank][:] = outgoing[self._rank]
        collectives.all_to_all(self._peers, outgoing, incoming)

    def _sparse_allreduce(self, tensor: Tensor, opts: Any) -> Work:
        """Every rank gathers all the entries, and adds them in the same order."""
        if not tensor.is_cpu or opts.reduceOp.op != dist.ReduceOp.SUM:
            raise ValueError("a sparse all_reduce takes only CPU tensors and ReduceOp.SUM")

        def gathered(staging: Staging, ours: Tensor, counts: list[int]) -> Tensor:
            whole = ours.new_empty((sum(counts), *ours.shape[1:]))
            pieces = dict(enumerate(map(staging.output, whole.split(counts))))
            self._all_gather(staging.input(ours), pieces)
            return whole

        @torch.no_grad()  # type: ignore[untyped-decorator]
        def steps(staging: Staging) -> None:
            ours = tensor.coalesce()
            indices, values = ours.indices().t(), ours.values()
            counts = gathered(staging, indices.new_tensor([len(values)]), [1] * self._size).tolist()
            indices, values = gathered(staging, indices, counts), gathered(staging, values, counts)
            total = torch.sparse_coo_tensor(indices.t(), values, ours.shape, check_invariants=True)
            tensor.copy_(total.coalesce())

        call = f"all_reduce of a sparse {tuple(tensor.shape)} {tensor.dtype}"
        return self._member.run(call, steps, [tensor], opts)

    def _checked_rank(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"there is no rank {rank} in a group of {self._size}")
        return rank

    def _checked_peer(self, rank: int) -> int:
        if rank == self._rank:
            raise ValueError("a rank cannot send to itself or receive from itself")
        return self._checked_rank(rank)

    def _per_rank(self, items: Sequence[Any]) -> Sequence[Any]:
        if len(items) != self._size:
            raise ValueError(f"the list has {len(items)} entries, and the group {self._size} ranks")
        return items

    def _check_row(self, row: Sequence[Tensor], ours: Tensor) -> Sequence[Tensor]:
        """A row has a tensor of our dtype for each rank, and this rank's is as large as `ours`."""
        check_dense(ours, *self._per_rank(row))
        for rank, tensor in enumerate(row):
            if tensor.dtype != ours.dtype or (rank == self._rank and tensor.nbytes != ours.nbytes):
                raise ValueError(
                    f"entry {rank} of the list has {describe(tensor)}, "
                    f"which does not match this rank's {describe(ours)}"
                )
        return row

    def _wholes_and_shares(
        self, wholes: list[Tensor], shares: list[Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        pairs = list(zip(wholes, shares, strict=True))
        for whole, share in pairs:
            check_dense(whole, share)
            if whole.dtype != share.dtype or whole.numel() != share.numel() * self._size:
                raise ValueError(f"{describe(whole)} are not {self._size} x {describe(share)}")
        return pairs

    def _split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """The bytes for each rank, from its number of rows. Without any, the ranks get as many."""
        rows = rows or [len(tensor) // self._size] * self._size
        if sum(self._per_rank(rows)) != len(tensor) or min(rows) < 0:
            raise ValueError(f"a tensor of {len(tensor)} rows cannot be split into {rows}")
        return [count * math.prod(tensor.shape[1:]) * tensor.itemsize for count in rows]


def _one(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"rdmacm takes one tensor, or one list, for each rank, not {len(items)}")
    return items[0]


def _only(tensors: list[Tensor]) -> Tensor:
    check_dense(*tensors)
    return _one(tensors)


def _cut(data: memoryview, sizes: Any) -> Pieces:
    bounds = pairwise(accumulate(sizes, initial=0))
    return {rank: data[start:end] for rank, (start, end) in enumerate(bounds)}
