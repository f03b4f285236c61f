"""Seeded random collectives, each checked against plain arithmetic on every rank's inputs.

All of a rank's operands are views of one arena, so they can overlap in any way. Every rank can
rebuild every other's arena from the seed, and so knows what the whole of its own must become.
"""

import functools
import math
import random
import zlib

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
COMPLEX = torch.complex64, torch.complex128
MOVABLE = torch.bool, *INTEGERS, *FLOATS, *COMPLEX, torch.uint16, torch.float8_e4m3fn
OPERATIONS = {
    "SUM": (torch.add, (torch.bool, *INTEGERS, *FLOATS, *COMPLEX)),
    "AVG": (None, FLOATS),
    "PREMUL_SUM": (torch.add, FLOATS),
    "PRODUCT": (torch.mul, (torch.bool, *INTEGERS, *FLOATS)),
    "MIN": (torch.minimum, (torch.bool, *INTEGERS, *FLOATS)),
    "MAX": (torch.maximum, (torch.bool, *INTEGERS, *FLOATS)),
    "BAND": (torch.bitwise_and, (torch.bool, *INTEGERS)),
    "BOR": (torch.bitwise_or, (torch.bool, *INTEGERS)),
    "BXOR": (torch.bitwise_xor, (torch.bool, *INTEGERS)),
}
SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
KINDS = {}


def kind(cls):
    KINDS[cls.__name__] = cls
    return cls


def bits(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


def special_values(dtype, extremes):
    """Without the extremes, no sum or product of four of these is rounded."""
    values = [0.0, -0.0, 0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, math.inf, -math.inf]
    if extremes:
        limits = torch.finfo(dtype)
        values += [limits.max] * 6 + [limits.tiny, limits.tiny * limits.eps, 20000, 0.1]
    nans = torch.tensor([math.nan, -math.nan] * 2, dtype=dtype)
    nans.view(SAME_WIDTH[dtype.itemsize])[2:] ^= 5
    return torch.cat([torch.tensor(values, dtype=dtype), nans])


class Case:
    """One call. `shapes` gives a rank's input and output rows, and `expect` its outputs."""

    reduces = in_place = False

    def __init__(self, seed, size):
        self.seed, self.size = seed, size
        draw = random.Random(seed)
        self.op = draw.choice([*OPERATIONS, "SUM", "AVG", "AVG"]) if self.reduces else None
        self.dtype = draw.choice(OPERATIONS[self.op][1] if self.op else MOVABLE)
        self.columns = draw.choice([1, 1, 3])
        nbytes = draw.choice([0, 16, 16, 100, 100, 700, 700, 40_000, 65536, 65552, 150_000])
        if size == 2 and draw.random() < 0.05:  # Each rank's piece is then more than one segment.
            nbytes = 2_400_000 if self.in_place else 1_200_000
        self.rows = nbytes // self.dtype.itemsize // self.columns
        self.root = draw.randrange(size)
        self.finite = draw.random() < 0.5
        self.expanded = self.in_place and draw.random() < 0.1
        self.async_op = draw.random() < 0.3

    def __repr__(self):
        return f"{type(self).__name__} {vars(self)}"

    def operands(self, rank):
        """A rank's arena, and its inputs and outputs in that."""
        draw = random.Random(f"{self.seed} {rank}")
        inputs, outputs = self.shapes(rank)
        room = 2 * self.columns * max(inputs + outputs) + 1
        placing = draw.choice(["apart", "apart", "anywhere", "aligned", "aligned"])
        if self.in_place and self.op:  # Two results for one place could differ by rounding.
            placing = "apart"
        slots = len(inputs + outputs) if placing == "apart" else 2
        arena = self.values(room * slots, draw.getrandbits(32))

        def view(index, rows):
            start = {
                "apart": index * room,
                "anywhere": draw.randrange(room),
                "aligned": draw.randrange(self.size) * self.rows * self.columns % room,
            }[placing]
            layouts = [(self.columns, 1)] * 5 + [(2 * self.columns, 2), (1, rows)]
            if index < len(inputs) and not self.in_place:
                layouts.append((0, 1))
            strides = (0, 1) if self.expanded else draw.choice(layouts)
            return arena.as_strided((rows, self.columns), strides, start)

        views = [view(index, rows) for index, rows in enumerate(inputs + outputs)]
        return arena, views[: len(inputs)], views if self.in_place else views[len(inputs) :]

    def values(self, count, seed):
        generator = torch.Generator().manual_seed(seed)
        real = self.dtype.to_real()
        if self.op and real.is_floating_point:
            palette = special_values(real, extremes=self.op in ("AVG", "MIN", "MAX"))
            if self.op == "AVG":  # Terms that cancel would leave little but their rounding.
                palette = torch.where(palette.isfinite(), palette.abs(), palette)
            palette = palette[palette.isfinite()] if self.finite else palette
            block = palette[torch.randint(len(palette), (2018,), generator=generator)]
        else:
            top = 2 if self.dtype is torch.bool else 256
            block = torch.randint(top, (1009 * 16,), generator=generator, dtype=torch.uint8)
        block = block.view(self.dtype)
        return bits(block).repeat(count // len(block) + 1).view(self.dtype)[:count]

    def reduce_op(self, rank):
        op = getattr(ReduceOp, self.op)
        return op(rank + 0.5) if self.op == "PREMUL_SUM" else op

    def reduced(self, terms):
        if self.op == "AVG":
            return (sum(term.double() / 8 for term in terms) / self.size * 8).to(self.dtype)
        if self.op == "PREMUL_SUM":
            terms = [term * (rank + 0.5) for rank, term in enumerate(terms)]
        if self.dtype.is_complex:
            return torch.view_as_complex(sum(map(torch.view_as_real, terms)))
        return functools.reduce(OPERATIONS[self.op][0], terms)

    def check(self, rank, group):
        """Returns a checksum of what must have the same bits on all ranks."""
        everyones = [[each.clone() for each in self.operands(r)[1]] for r in range(self.size)]
        expected, _, places = self.operands(rank)
        results = self.expect(rank, everyones)
        written = torch.zeros(len(expected), dtype=torch.bool)
        for place, result in zip(places, results, strict=False):
            rows = slice(1 if self.expanded else None)
            place[rows].copy_(result[rows])
            written.as_strided(place.shape, place.stride(), place.storage_offset()).fill_(True)

        arena, inputs, outputs = self.operands(rank)
        how = {"op": self.reduce_op(rank)} if self.op else {}
        work = self.call(rank, inputs, outputs, group=group, async_op=self.async_op, **how)
        if work:
            work.wait()

        if self.op and self.dtype.to_real().is_floating_point:
            self.assert_equal_numbers(arena[written], expected[written])
            arena, expected = arena[~written], expected[~written]
        assert torch.equal(bits(arena), bits(expected))
        return zlib.crc32(b"".join(bits(each).numpy().tobytes() for each in outputs))

    def assert_equal_numbers(self, ours, expected):
        """Any NaN will do, and either zero. Only a mean is rounded."""
        rtol = atol = 0
        if self.op == "AVG":
            limits = torch.finfo(self.dtype)
            rtol, atol = 2 * limits.eps, self.size * limits.tiny * limits.eps
        ours, expected = ours.view(self.dtype.to_real()), expected.view(self.dtype.to_real())
        torch.testing.assert_close(ours, expected, rtol=rtol, atol=atol, equal_nan=True)


@kind
class all_reduce(Case):
    reduces = in_place = True

    def shapes(self, rank):
        return [self.rows], []

    def expect(self, rank, inputs):
        return [self.reduced(terms) for terms in zip(*inputs, strict=True)]

    def call(self, rank, inputs, outputs, **how):
        return dist.all_reduce(*inputs, **how)


@kind
class all_reduce_coalesced(all_reduce):
    def shapes(self, rank):
        return [self.rows, 3, self.rows // 2], []

    def call(self, rank, inputs, outputs, **how):
        return dist.all_reduce_coalesced(inputs, **how)


@kind
class reduce(all_reduce):
    def expect(self, rank, inputs):
        return super().expect(rank, inputs) if rank == self.root else []

    def call(self, rank, inputs, outputs, **how):
        return dist.reduce(*inputs, self.root, **how)


@kind
class broadcast(Case):
    in_place = True
    shapes = all_reduce.shapes

    def expect(self, rank, inputs):
        return inputs[self.root]

    def call(self, rank, inputs, outputs, **how):
        return dist.broadcast(*inputs, self.root, **how)


@kind
class reduce_scatter(Case):
    reduces = True

    def shapes(self, rank):
        return [self.rows] * self.size, [self.rows]

    def expect(self, rank, inputs):
        return [self.reduced([theirs[rank] for theirs in inputs])]

    def call(self, rank, inputs, outputs, **how):
        return dist.reduce_scatter(*outputs, inputs, **how)


@kind
class reduce_scatter_single(Case):
    reduces = True

    def shapes(self, rank):
        return [self.rows * self.size], [self.rows]

    def expect(self, rank, inputs):
        return [
            self.reduced([whole.tensor_split(self.size)[rank] for whole in wholes])
            for wholes in zip(*inputs, strict=True)
        ]

    def call(self, rank, inputs, outputs, **how):
        return dist.reduce_scatter_single(*outputs, *inputs, **how)


@kind
class reduce_scatter_coalesced(reduce_scatter_single):
    def shapes(self, rank):
        return [self.rows * self.size, 2 * self.size], [self.rows, 2]

    def call(self, rank, inputs, outputs, op, group, async_op):
        options = dist.ReduceScatterOptions()
        options.reduceOp, options.asyncOp = op, async_op
        return group.reduce_scatter_single_coalesced(outputs, inputs, options)


@kind
class all_gather(Case):
    def shapes(self, rank):
        return [self.rows], [self.rows] * self.size

    def expect(self, rank, inputs):
        return [tensor for theirs in inputs for tensor in theirs]

    def call(self, rank, inputs, outputs, **how):
        return dist.all_gather(outputs, *inputs, **how)


@kind
class all_gather_coalesced(all_gather):
    def shapes(self, rank):
        return [self.rows, 2], [self.rows, 2] * self.size

    def call(self, rank, inputs, outputs, **how):
        pairs = [outputs[index : index + 2] for index in range(0, len(outputs), 2)]
        return dist.all_gather_coalesced(pairs, inputs, **how)


@kind
class all_gather_single(Case):
    def shapes(self, rank):
        return [self.rows], [self.rows * self.size]

    def expect(self, rank, inputs):
        return [torch.cat(shares) for shares in zip(*inputs, strict=True)]

    def call(self, rank, inputs, outputs, **how):
        return dist.all_gather_single(*outputs, *inputs, **how)


@kind
class all_gather_single_coalesced(all_gather_single):
    def shapes(self, rank):
        return [self.rows, 2], [self.rows * self.size, 2 * self.size]

    def call(self, rank, inputs, outputs, group, async_op):
        return group.all_gather_single_coalesced(outputs, inputs)


@kind
class gather(all_gather):
    def shapes(self, rank):
        return [self.rows], [self.rows] * self.size * (rank == self.root)

    def call(self, rank, inputs, outputs, **how):
        return dist.gather(*inputs, outputs or None, self.root, **how)


@kind
class scatter(Case):
    def shapes(self, rank):
        return [self.rows] * self.size * (rank == self.root), [self.rows]

    def expect(self, rank, inputs):
        return [inputs[self.root][rank]]

    def call(self, rank, inputs, outputs, **how):
        return dist.scatter(*outputs, inputs or None, self.root, **how)


@kind
class all_to_all(Case):
    def sent(self, source):
        return [self.rows * ((source + 2 * peer + self.root) % 3) for peer in range(self.size)]

    def received(self, rank):
        return [self.sent(source)[rank] for source in range(self.size)]

    def shapes(self, rank):
        return self.sent(rank), self.received(rank)

    def expect(self, rank, inputs):
        return [theirs[rank] for theirs in inputs]

    def call(self, rank, inputs, outputs, **how):
        return dist.all_to_all(outputs, inputs, **how)


@kind
class all_to_all_single(all_to_all):
    def shapes(self, rank):
        return [sum(self.sent(rank))], [sum(self.received(rank))]

    def expect(self, rank, inputs):
        pieces = [whole.split(self.sent(source)) for source, (whole,) in enumerate(inputs)]
        return [torch.cat(super().expect(rank, pieces))]

    def call(self, rank, inputs, outputs, **how):
        return dist.all_to_all_single(
            *outputs, *inputs, self.received(rank), self.sent(rank), **how
        )


def compare(rank, size, name, count, backend=None):
    group = dist.new_group(backend=backend) if backend else dist.group.WORLD
    checksums = []
    for index in range(count):
        case = KINDS[name](f"{name} {size} {index}", size)
        try:
            checksums.append(case.check(rank, group))
        except Exception as error:
            error.add_note(repr(case))
            raise
    if backend:
        dist.destroy_process_group(group)
    return checksums
