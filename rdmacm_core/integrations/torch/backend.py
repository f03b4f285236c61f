"""The backend: torch's calls and their arguments, put in terms of the algorithms.

Arguments are checked on the caller's thread, where a mistake raises and leaves the group usable.
Each call's `steps` run later, in its turn. They take every input apart from the outputs before
they write a byte, so tensors may overlap in any way.

A call's description is what the ranks compare, so it has all that they must agree on.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist

from rdmacm_core.integrations.torch import collectives, internals
from rdmacm_core.integrations.torch.member import Member
from rdmacm_core.integrations.torch.reductions import Reduction, reduction_for
from rdmacm_core.integrations.torch.tensors import (
    Outputs,
    Tensor,
    bytes_of,
    check_dense,
    copy_of,
    describe,
    name_of,
    read,
)
from rdmacm_core.integrations.torch.work import Work

Pieces = dict[int, memoryview]


@internals.untraced
class RdmaBackend(internals.Backend):  # type: ignore[misc]
    supports_splitting = True
    # torch 2.14 recurses for ever on any of these that is left to its default.
    supports_coalescing = supports_time_estimate = supports_shrinking = False
    supports_reconfigure = supports_window = False

    def __init__(self, store: Any, rank: int, world: Sequence[int], timeout: timedelta) -> None:
        """`world` has each rank's number in the default group."""
        super().__init__(rank, len(world))
        self._rank, self._size, self._world = rank, len(world), world
        names = [f"rank {number}" for number in world]
        self._member = Member(store, rank, names, timeout.total_seconds())
        self._peers = self._member.peers

    def barrier(self, opts: Any) -> Work:
        return self._member.run("barrier", lambda: collectives.barrier(self._peers), [], opts)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        """Only rank 0 keeps the time. The others wait to hear from it who is missing."""
        if not opts.timeout:  # For any other call, zero means the group's timeout.
            opts.timeout = timedelta(milliseconds=1)
        steps = functools.partial(collectives.monitored_barrier, self._peers, wait_all_ranks)
        self._member.run("monitored_barrier", steps, [], None if self._rank else opts).wait()

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        tensor, root = _only(tensors), self._checked_rank(opts.rootRank)

        def steps() -> None:
            if root == self._rank:
                return collectives.broadcast(self._peers, read(tensor), root)
            with Outputs(tensors) as written:
                collectives.broadcast(self._peers, written.data[0], root)

        call = f"broadcast of {describe(tensor)} from the group's rank {root}"
        return self._member.run(call, steps, tensors, opts)

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work:
        if len(tensors) == 1 and tensors[0].is_sparse:
            return self.allreduce_sparse(tensors, opts)
        tensor = _only(tensors)
        reduction = reduction_for(opts.reduceOp, tensor.dtype, self._size)

        def steps() -> None:
            with Outputs(tensors, reduced_in_place=True) as written:
                self._reduce(written.data[0], reduction)

        call = f"all_reduce ({reduction.name}) of {describe(tensor)}"
        return self._member.run(call, steps, tensors, opts)

    def allreduce_sparse(self, tensors: list[Tensor], opts: Any) -> Work:
        """Every rank gathers all the entries, and adds them in the same order."""
        tensor = _one(tensors)
        if not tensor.is_cpu or opts.reduceOp.op != dist.ReduceOp.SUM:
            raise ValueError("a sparse all_reduce takes only CPU tensors and ReduceOp.SUM")

        def gathered(ours: Tensor, counts: list[int]) -> list[Tensor]:
            parts = [ours.new_empty((count, *ours.shape[1:])) for count in counts]
            self._all_gather(read(ours), dict(enumerate(map(bytes_of, parts))))
            return parts

        @torch.no_grad()  # type: ignore[untyped-decorator]
        def steps() -> None:
            ours = tensor.coalesce()
            indices, values = ours.indices().t(), ours.values()
            counts = list(map(int, gathered(indices.new_tensor([len(values)]), [1] * self._size)))
            terms = [
                torch.sparse_coo_tensor(where.t(), what, ours.shape, check_invariants=True)
                for where, what in zip(
                    gathered(indices, counts), gathered(values, counts), strict=True
                )
            ]
            total = functools.reduce(torch.add, (term.coalesce() for term in terms)).coalesce()
            if total.values().isnan().any():  # Which NaN it is depends on the processor.
                collectives.broadcast(self._peers, bytes_of(total.values()), 0)
            tensor.copy_(total)

        call = f"all_reduce of a sparse {tuple(tensor.shape)} {name_of(tensor.dtype)}"
        return self._member.run(call, steps, tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work:
        check_dense(*tensors)
        if len({tensor.dtype for tensor in tensors}) != 1:
            raise ValueError("all_reduce_coalesced needs tensors, all of one dtype")
        reduction = reduction_for(opts.reduceOp, tensors[0].dtype, self._size)

        def steps() -> None:
            with Outputs(tensors, reduced_in_place=True) as written:
                joined = memoryview(bytearray().join(written.data))
                self._reduce(joined, reduction)
                for index, total in _cut(joined, map(len, written.data)).items():
                    written.data[index][:] = total

        call = f"all_reduce_coalesced ({reduction.name}) of {', '.join(map(describe, tensors))}"
        return self._member.run(call, steps, tensors, opts)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        tensor, root = _only(tensors), self._checked_rank(opts.rootRank)
        reduction = reduction_for(opts.reduceOp, tensor.dtype, self._size)

        def steps() -> None:
            if root != self._rank:
                return self._reduce(copy_of(tensor), reduction, root)
            with Outputs(tensors, reduced_in_place=True) as written:
                self._reduce(written.data[0], reduction, root)

        call = f"reduce ({reduction.name}) of {describe(tensor)} to the group's rank {root}"
        return self._member.run(call, steps, tensors, opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        return self.allgather_coalesced([[each] for each in _one(outputs)], [_only(inputs)], opts)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work:
        """`outputs` has a list like `inputs` for each rank."""
        for ours, row in zip(inputs, zip(*self._per_rank(outputs), strict=True), strict=True):
            self._check_row(row, ours)
        result, count = [tensor for row in outputs for tensor in row], len(inputs)

        def steps() -> None:
            with Outputs(result) as written:
                rows = [dict(enumerate(written.data[index::count])) for index in range(count)]
                self._all_gather_each(written, inputs, rows)

        return self._member.run(f"all_gather of {_dtypes(inputs)}", steps, result, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        self._check_shares(outputs, inputs)

        def steps() -> None:
            with Outputs(outputs) as written:
                self._all_gather_each(written, inputs, list(map(self._shares, written.data)))

        return self._member.run(f"all_gather of {_dtypes(inputs)}", steps, outputs, opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        ours, root = _only(inputs), self._checked_rank(opts.rootRank)
        row = self._check_row(_one(outputs), ours) if root == self._rank else []
        return self._gather(list(row), ours, root, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        if (root := self._checked_rank(opts.rootRank)) != self._rank:
            return self._gather([], _only([input]), root, opts)
        self._check_shares([output], [input])
        return self._gather([output], input, root, opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        ours, root = _only(outputs), self._checked_rank(opts.rootRank)
        row = self._check_row(_one(inputs), ours) if root == self._rank else []

        def steps() -> None:
            with Outputs(outputs) as written:
                data = written.data[0]
                pieces = self._apart(written, dict(enumerate(map(read, row))), data)
                collectives.scatter(self._peers, pieces, data, root)
                if pieces:
                    data[:] = pieces[root]

        call = f"scatter of {_dtypes(outputs)} from the group's rank {root}"
        return self._member.run(call, steps, outputs, opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        return self._reduce_scatter(outputs, [self._check_row(_one(inputs), _only(outputs))], opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        self._check_shares(inputs, outputs)
        return self._reduce_scatter(outputs, [[whole] for whole in inputs], opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work:
        self._check_row(outputs, self._per_rank(inputs)[self._rank])
        self._check_row(inputs, outputs[self._rank])

        def steps() -> None:
            with Outputs(outputs) as written:
                outgoing = dict(enumerate(map(read, inputs)))
                self._all_to_all(written, outgoing, dict(enumerate(written.data)))

        return self._member.run(f"all_to_all of {_dtypes(inputs[:1])}", steps, outputs, opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], rows: list[int], opts: Any
    ) -> Work:
        check_dense(output, input)
        incoming, outgoing = self._sizes(output, output_rows), self._sizes(input, rows)
        if output.dtype != input.dtype or incoming[self._rank] != outgoing[self._rank]:
            raise ValueError("the input and the output disagree on what this rank sends itself")

        def steps() -> None:
            with Outputs([output]) as written:
                pieces = _cut(written.data[0], incoming)
                self._all_to_all(written, _cut(read(input), outgoing), pieces)

        return self._member.run(f"all_to_all of {_dtypes([input])}", steps, [output], opts)

    def send(self, tensors: list[Tensor], rank: int, tag: int) -> Work:
        return self._member.send(_only(tensors), self._checked_peer(rank), tag)

    def recv(self, tensors: list[Tensor], rank: int, tag: int) -> Work:
        return self._member.receive(_only(tensors), self._checked_peer(rank), tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._member.receive(_only(tensors), None, tag)

    def split(self, store: Any, ranks: list[int], opts: Any) -> "RdmaBackend":
        """The backend of a subgroup. torch splits all the backends of a mixed group together."""
        if self._rank not in ranks:
            # torch asks for None here, but crashes on one that comes from Python.
            raise ValueError("rdmacm cannot leave a rank out of a split: give it a part of its own")
        world = [self._world[self._checked_rank(rank)] for rank in ranks]
        return RdmaBackend(store, ranks.index(self._rank), world, opts._timeout)

    def shutdown(self) -> None:
        self._member.leave()

    def abort(self) -> None:
        self._member.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        self._member.set_timeout(timeout.total_seconds())

    _set_default_timeout = set_timeout

    @property
    def options(self) -> Any:
        return internals.BackendOptions("rdmacm", timedelta(seconds=self._member.timeout))

    def getBackendName(self) -> str:
        return "rdmacm"

    def _reduce(self, data: memoryview, reduction: Reduction, root: int | None = None) -> None:
        reduction.premultiply(data)
        collectives.all_reduce(self._peers, data, reduction.begin, root)

    def _reduce_scatter(
        self, outputs: list[Tensor], rows: Sequence[Sequence[Tensor]], opts: Any
    ) -> Work:
        """Each output has a row of inputs: a tensor for each rank, or one for them all."""
        reductions = [reduction_for(opts.reduceOp, ours.dtype, self._size) for ours in outputs]

        def pieces_of(row: Sequence[Tensor], reduction: Reduction) -> Pieces:
            parts = list(map(read if reduction.factor is None else copy_of, row))
            for part in parts:
                reduction.premultiply(part)
            return self._pieces(parts)

        def steps() -> None:
            with Outputs(outputs) as written:
                tasks = [
                    (self._apart(written, pieces_of(row, reduction), data), data, reduction)
                    for row, data, reduction in zip(rows, written.data, reductions, strict=True)
                ]
                for pieces, data, reduction in tasks:
                    data[:] = pieces[self._rank]
                    collectives.reduce_scatter(self._peers, pieces, data, reduction.begin)

        call = f"reduce_scatter ({opts.reduceOp.op.name.lower()}) of {_dtypes(outputs)}"
        return self._member.run(call, steps, outputs, opts)

    def _gather(self, outputs: list[Tensor], ours: Tensor, root: int, opts: Any) -> Work:
        def steps() -> None:
            if root != self._rank:
                return collectives.gather(self._peers, read(ours), {}, root)
            with Outputs(outputs) as written:
                pieces = self._pieces(written.data)
                pieces[root][:] = read(ours)
                collectives.gather(self._peers, pieces[root], pieces, root)

        call = f"gather of {_dtypes([ours])} to the group's rank {root}"
        return self._member.run(call, steps, outputs, opts)

    def _all_gather_each(self, written: Outputs, inputs: list[Tensor], rows: list[Pieces]) -> None:
        tasks = [
            (written.apart(read(ours), row[self._rank]), row)
            for ours, row in zip(inputs, rows, strict=True)
        ]
        for ours, row in tasks:
            self._all_gather(ours, row)

    def _all_gather(self, ours: memoryview, pieces: Pieces) -> None:
        pieces[self._rank][:] = ours
        collectives.all_gather(self._peers, ours, pieces)

    def _all_to_all(self, written: Outputs, outgoing: Pieces, incoming: Pieces) -> None:
        outgoing = self._apart(written, outgoing, incoming[self._rank])
        incoming[self._rank][:] = outgoing[self._rank]
        collectives.all_to_all(self._peers, outgoing, incoming)

    def _apart(self, written: Outputs, inputs: Pieces, own_output: memoryview) -> Pieces:
        return {
            rank: written.apart(piece, own_output if rank == self._rank else None)
            for rank, piece in inputs.items()
        }

    def _shares(self, whole: memoryview) -> Pieces:
        return _cut(whole, [len(whole) // self._size] * self._size)

    def _pieces(self, parts: list[memoryview]) -> Pieces:
        """A piece for each rank, from one part for each or from a single whole."""
        return self._shares(parts[0]) if len(parts) == 1 else dict(enumerate(parts))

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

    def _check_shares(self, wholes: list[Tensor], shares: list[Tensor]) -> None:
        for whole, share in zip(wholes, shares, strict=True):
            check_dense(whole, share)
            if whole.dtype != share.dtype or whole.numel() != share.numel() * self._size:
                raise ValueError(f"{describe(whole)} are not {self._size} x {describe(share)}")

    def _sizes(self, tensor: Tensor, rows: list[int]) -> list[int]:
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


def _dtypes(tensors: list[Tensor]) -> str:
    return ", ".join(name_of(tensor.dtype) for tensor in tensors)


def _cut(data: memoryview, sizes: Iterable[int]) -> Pieces:
    bounds = pairwise(accumulate(sizes, initial=0))
    return {rank: data[start:end] for rank, (start, end) in enumerate(bounds)}
