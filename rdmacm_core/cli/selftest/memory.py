"""Checks of one-sided transfers. Each compares whole buffers, so a stray byte shows too."""

import os
import random
from functools import partial
from typing import Any

import rdmacm_core as rdma
from rdmacm_core.cli.selftest.rig import Check, Rig, failure_of, require, require_same, span_of

_MARGIN = 16
_REPEATS = 1000


class _Memories:
    """A buffer at each end of a connection, which the client reads and writes."""

    def __init__(
        self, rig: Rig, most: int | None = None, access: str = "rw", **settings: Any
    ) -> None:
        self.client, self.server = rig.pair(**settings)
        self.size = min(rig.most_to_register(self.client), most or rig.largest)
        self.near, self.far = (bytearray(os.urandom(self.size + _MARGIN)) for _ in range(2))
        self.local = self.client.register(self.near)
        self.far_region = self.server.register(self.far, access=access)
        self.remote = self.server.export(self.far_region)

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


def in_background(verb: str, rig: Rig) -> str:
    pair = _Memories(rig)
    source, destination = pair.ends(verb)
    start = getattr(pair.client, f"start_{verb}")
    sizes = rig.sizes(pair.size)
    for size in sizes:
        due = bytearray(destination)
        source[:size] = due[:size] = os.urandom(size)
        spans = [(0, 0, size // 2), (size // 2, size // 2, size - size // 2)]
        transfer = start(pair.local, pair.remote, spans, notify=b"moved")
        require_same("a notification", pair.server.recv(rig.patience), b"moved")
        require_same(f"a start_{verb} of {size} bytes, when it notified", destination, due)
        transfer.wait(rig.patience)
    return f"{span_of(sizes)}, in place before the notification"


def cancelling(rig: Rig) -> str:
    pair = _Memories(rig, 1 << 20)
    cancelled = 0
    for verb in ("write", "read"):
        source, destination = pair.ends(verb)
        start = getattr(pair.client, f"start_{verb}")
        transfer = start(pair.local, pair.remote, [(0, 0, pair.size)] * _REPEATS, notify=b"all")
        transfer.cancel(rig.patience)
        cancelled += transfer.cancelled
        # A transfer that still ran would now bring new bytes.
        source[:] = os.urandom(len(source))
        before = bytes(destination)
        pair.client.send(b"alive", rig.patience)
        for due in [b"alive"] if transfer.cancelled else [b"all", b"alive"]:
            require_same("a message after a cancel", pair.server.recv(rig.patience), due)
        pair.client.ping(rig.patience)
        require_same(f"memory after a cancelled {verb}", destination, before)
    return f"{cancelled} of 2 stopped part of the way, and the connection lived"


def messages_in_regions(rig: Rig) -> str:
    pair = _Memories(rig)
    sizes = rig.sizes(pair.size)
    for size in sizes:
        due = bytearray(pair.far)
        pair.near[:size] = due[:size] = os.urandom(size)
        sent = rig.aside(partial(pair.client.send, pair.local[:size], rig.patience))
        length = pair.server.recv_into(pair.far_region, rig.patience)
        sent()
        require(length == size, f"recv_into gave {length} for a message of {size} bytes")
        require_same(f"a message of {size} bytes", pair.far, due)
    return span_of(sizes)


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
    # With message framing the write would be refused before the device saw it.
    pair = _Memories(rig, 4096, access="r", framing="raw", rails=1, reconnect=False)
    before = bytes(pair.far)

    def write() -> None:
        pair.client.write(pair.local, pair.remote, rig.patience)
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
    Check("start_write", partial(in_background, "write"), ("write",)),
    Check("start_read", partial(in_background, "read"), ("read",)),
    Check("cancel", cancelling, ("write", "read")),
    Check("region messages", messages_in_regions, ("write",)),
    Check("ordering", write_then_send, ("write",)),
    Check("protection", protection, ("write", "read"), is_raw=True),
)
