"""The algorithms, on bytes. They know neither torch nor connections.

Large tensors move in the rounds of a round-robin tournament, where every rank meets one other.
Unlike a ring, that has a rank send and receive on the same connection, so its one waiting thread
drives both directions. Small tensors take a logarithmic number of steps.

The size chooses the algorithm, so ranks that disagree on it could wait for each other in vain.
Hence each algorithm for large tensors begins with the steps of the small one, carrying nothing.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Protocol

from rdmacm_core.integrations.torch.peers import SMALL, Combine, Peers

_NOTHING = memoryview(bytearray())
_ALIGNMENT = 64
"""Shares begin at multiples of this, which no element straddles."""


class Total(Protocol):
    """A reduction under way, which began with this rank's values and leaves its result there."""

    partial: memoryview
    """What it has come to so far, which may be wider than the values."""

    def add(self, offset: int, values: memoryview) -> None:
        """Take in a part of another rank's values."""

    def merge(self, offset: int, partial: memoryview) -> None:
        """Take in a part of another rank's `partial`."""

    def conclude(self) -> None: ...

    def is_ambiguous(self) -> bool:
        """Whether ranks that each computed the result may have other bits. All answer alike."""


Begin = Callable[[memoryview], Total]


def barrier(peers: Peers) -> None:
    _recursive_doubling(peers, _NOTHING, None)


def monitored_barrier(peers: Peers, name_all: bool) -> None:
    """All report to rank 0, which so knows who is missing."""
    if peers.rank:
        return peers.exchange(0, _NOTHING, _NOTHING)
    peers.await_all(name_all)
    everyone = dict.fromkeys(range(peers.size), _NOTHING)
    all_to_all(peers, {}, everyone)
    all_to_all(peers, everyone, {})


def all_reduce(peers: Peers, data: memoryview, begin: Begin, root: int | None = None) -> None:
    """Every rank ends with the same bits. Given a `root`, the others may end with any."""
    if len(data) <= SMALL:
        total = begin(data)
        _recursive_doubling(peers, total.partial, total.merge)
        total.conclude()
        if root is None and total.is_ambiguous():
            _down_the_tree(peers, data, 0)
        return
    barrier(peers)
    shares = _shares(data, range(peers.size))
    ours = shares[peers.rank]
    reduce_scatter(peers, shares, ours, begin)
    if root is None:
        all_gather(peers, ours, shares)
    else:
        gather(peers, ours, shares, root)


def broadcast(peers: Peers, data: memoryview, root: int) -> None:
    """The root sends a large tensor once: a share to each rank, who passes it to the rest."""
    if len(data) <= SMALL:
        return _down_the_tree(peers, data, root)
    _down_the_tree(peers, _NOTHING, root)
    receivers = [rank for rank in range(peers.size) if rank != root]
    shares = _shares(data, receivers)
    if peers.rank == root:
        all_to_all(peers, shares, {})
    else:
        peers.exchange(root, None, shares[peers.rank])
        all_to_all(peers, dict.fromkeys(receivers, shares[peers.rank]), shares)


def reduce_scatter(
    peers: Peers, inputs: Mapping[int, memoryview], output: memoryview, begin: Begin
) -> None:
    """`output` must already hold this rank's own input."""
    total = begin(output)
    all_to_all(peers, inputs, dict.fromkeys(inputs, output), total.add)
    total.conclude()


def all_gather(peers: Peers, ours: memoryview, outputs: Mapping[int, memoryview]) -> None:
    """Fills all outputs but this rank's own, as `gather` and `all_to_all` do."""
    all_to_all(peers, dict.fromkeys(outputs, ours), outputs)


def gather(peers: Peers, ours: memoryview, outputs: Mapping[int, memoryview], root: int) -> None:
    if peers.rank == root:
        all_to_all(peers, {}, outputs)
    else:
        peers.exchange(root, ours, None)


def scatter(peers: Peers, inputs: Mapping[int, memoryview], ours: memoryview, root: int) -> None:
    if peers.rank == root:
        all_to_all(peers, inputs, {})
    else:
        peers.exchange(root, None, ours)


def all_to_all(
    peers: Peers,
    outgoing: Mapping[int, memoryview],
    incoming: Mapping[int, memoryview],
    combine: Combine | None = None,
) -> None:
    """Trade pieces with the other ranks that are named. Small ones do not wait for their round."""
    partners = list(_tournament(peers.rank, peers.size))
    early = {peer for peer in partners if peer in outgoing and len(outgoing[peer]) <= SMALL}
    for peer in early:
        peers.exchange(peer, outgoing[peer], None)
    for peer in partners:
        piece = None if peer in early else outgoing.get(peer)
        peers.exchange(peer, piece, incoming.get(peer), combine)


def _tournament(rank: int, size: int) -> Iterator[int]:
    """This rank's partner in each round. With an odd size, each rank sits one round out."""
    rounds = size if size % 2 else size - 1
    for turn in range(rounds):
        # Two ranks meet when they add up to twice the turn. The one left over meets the last.
        if rank == rounds:
            yield turn
        elif rank != turn:
            yield (2 * turn - rank) % rounds
        elif rounds < size:
            yield rounds


def _recursive_doubling(peers: Peers, data: memoryview, combine: Combine | None) -> None:
    """Ranks past the largest power of two hand their data in first, and get the result last."""
    rank, core = peers.rank, 1 << (peers.size.bit_length() - 1)
    if rank >= core:
        peers.exchange(rank - core, data, None)
        return peers.exchange(rank - core, None, data)
    guest = rank + core
    if guest < peers.size:
        peers.exchange(guest, None, data, combine)
    for step in range(core.bit_length() - 1):
        peers.exchange(rank ^ (1 << step), data, data, combine)
    if guest < peers.size:
        peers.exchange(guest, data, None)


def _down_the_tree(peers: Peers, data: memoryview, root: int) -> None:
    """A binomial tree: in each step, the ranks that have the data double in number."""
    place = (peers.rank - root) % peers.size
    if place:
        parent = place - (1 << (place.bit_length() - 1))
        peers.exchange((parent + root) % peers.size, None, data)
    distance = 1 << place.bit_length()
    while place + distance < peers.size:
        peers.exchange((place + distance + root) % peers.size, data, None)
        distance *= 2


def _shares(data: memoryview, ranks: Sequence[int]) -> dict[int, memoryview]:
    blocks = len(data) // _ALIGNMENT
    starts = [blocks * index // len(ranks) * _ALIGNMENT for index in range(len(ranks))]
    bounds = pairwise([*starts, len(data)])
    return {rank: data[start:end] for rank, (start, end) in zip(ranks, bounds, strict=True)}
