"""Checks of one-sided transfers. Each compares whole buffers, so a stray byte shows too."""

import os
import random
from functools import partial

import rdmacm_core as rdma
from rdmacm_core.cli.selftest.rig import Check, Rig, failure_of, require, require_same, span_of

_MARGIN = 16


class _Memories:
    """A buffer at each end of a connection, which the client reads and writes."""

    def __init__(self, rig: Rig, most: int | None = None, access: str = "rw") -> None:
        self.client, self.server = rig.pair()
        self.size = min(rig.most_to_register(self.client), most or rig.largest)
        self.near, self.far = (bytearray(os.urandom(self.size + _MARGIN)) for _ in range(2))
        self.local = self.client.register(self.near)
        self.remote = self.server.export(self.server.register(self.far, access=access))

    def ends(self, verb: str) -> tuple[bytearray, bytearray]:
        """The source and the destination."""
        return (self.far, self.near) if verb == "read" else (self.near, self.far)


def one_piece(verb: str, rig: Rig) -> str:
    pair = _Memories(rig)
    source, destination = pair.ends(verb)
    sizes = rig.sizes(pair.size)
    for size in sizes:
        part = slice(3, 3 + size)  # Not aligned.
        due = bytearray(destination)
        source[part] = due[part] = os.urandom(size)
        getattr(pair.client, verb)(pair.local[part], pair.remote[part], rig.patience)
        pair.client.flush(rig.patience)
        require_same(f"a {verb} of {size} bytes", destination, due)
    return span_of(sizes)


def many_pieces(verb: str, rig: Rig) -> str:
    pair = _Memories(rig, 1 << 20)
    source, destination = pair.ends(verb)
    starts = range(0, pair.size - 511, 512)
    spans = [
        (near, far, random.randint(1, 512))
        for near, far in zip(starts, random.sample(starts, len(starts)), strict=True)
    ]
    due = bytearray(destination)
    for near, far, length in spans:
        origin, target = (far, near) if verb == "read" else (near, far)
        due[target : target + length] = source[origin : origin + length]
    getattr(pair.client, f"{verb}_many")(pair.local, pair.remote, spans, rig.patience)
    pair.client.flush(rig.patience)
    require_same(f"{verb}_many", destination, due)
    return f"{len(spans)} scattered pieces"


def write_then_send(rig: Rig) -> str:
    pair = _Memories(rig, 256 << 10)
    rounds = 20
    for _ in range(rounds):
        pair.near[:] = os.urandom(len(pair.near))
        pair.client.write(pair.local, pair.remote, rig.patience)
        pair.client.send(b"written", rig.patience)
        pair.server.recv(rig.patience)
        require_same("a write, when the next message came", pair.far, pair.near)
    return f"a message never overtook a write, in {rounds} rounds"


def protection(rig: Rig) -> str:
    pair = _Memories(rig, 4096, access="r")
    before = bytes(pair.far)
    # As a peer would describe it that ignores the token's access.
    remote = rdma.RemoteRegion(pair.remote.address, pair.remote.rkey, pair.remote.length)

    def write() -> None:
        pair.client.write(pair.local, remote, rig.patience)
        pair.client.flush(rig.patience)

    error = failure_of(write, "a write to a read-only region")
    require(isinstance(error, rdma.ConnectionClosed), f"the write gave {error!r}")
    require_same("a read-only region", pair.far, before)
    return "a write to a read-only region failed and changed nothing"


CHECKS = (
    Check("write", partial(one_piece, "write"), ("write",)),
    Check("read", partial(one_piece, "read"), ("read",)),
    Check("write_many", partial(many_pieces, "write"), ("write",)),
    Check("read_many", partial(many_pieces, "read"), ("read",)),
    Check("ordering", write_then_send, ("write",)),
    Check("protection", protection, ("write", "read")),
)
