"""Transfers that go on while their caller does something else, and cancelling them."""

import asyncio
import errno
import random
from array import array

import pytest

import rdmacm_core as rdma
from rdmacm_core import aio
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.checks.asynchronous import async_pair, run_async
from rdmacm_core.testing.checks.messages import passes, readable
from rdmacm_core.testing.checks.promises import hold_gil_until_readable
from rdmacm_core.testing.checks.regions import EACH_WAY
from rdmacm_core.testing.processes import Peer
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import pattern, same

_BLOCK = 512
_End = rdma.Connection | aio.Connection


class _Ends:
    """A source and a sink of one size. The client has the sink if it reads, else the source."""

    def __init__(self, client: _End, server: _End, way: str, size: int, seed: int = 0) -> None:
        self.source, self.sink = bytearray(pattern(size, seed)), bytearray(size)
        ours, theirs = (self.sink, self.source) if way == "read" else (self.source, self.sink)
        self.local = client.register(ours)
        self.remote = server.export(server.register(theirs, "rw"))

    @property
    def arrived(self) -> bool:
        return same(self.sink, self.source)


def _passes_over(size: int, times: int) -> memoryview:
    """Spans that cover a region again and again, for a transfer that outlasts what is posted."""
    step = size // 16
    once = array("q", [number for at in range(0, 16 * step, step) for number in (at, at, step)])
    return memoryview(once * times)


def _start(conn: rdma.Connection, way: str, *arguments: object, **options: object) -> rdma.Transfer:
    transfer: rdma.Transfer = getattr(conn, f"start_{way}")(*arguments, **options)
    return transfer


class BackgroundChecks:
    @needs("read", "write")
    @EACH_WAY
    def test_transfer_applies_its_spans_to_each_pair_and_then_notifies(
        self, rig: Rig, way: str
    ) -> None:
        client, server = rig.connections()
        count = rig.target.many
        layers = [_Ends(client, server, way, count * _BLOCK, seed) for seed in range(3)]
        spans = [(n * _BLOCK, n * _BLOCK, _BLOCK) for n in reversed(range(count))]
        regions = [layer.local for layer in layers], [layer.remote for layer in layers]
        transfer = _start(client, way, *regions, spans, notify=b"done")
        assert same(server.recv(timeout=rig.patience), b"done")
        assert all(layer.arrived for layer in layers)
        transfer.wait(rig.patience)
        transfer.cancel()
        assert transfer.done() and not transfer.cancelled
        passes(rig, client, server)

    @needs("read")
    def test_span_of_four_numbers_names_its_pair(self, rig: Rig) -> None:
        client, server = rig.connections()
        one, other = (_Ends(client, server, "read", 8, seed) for seed in (1, 2))
        regions = [one.local, other.local], [one.remote, other.remote]
        client.read_many(*regions, [(1, 0, 6, 2), (0, 5, 0, 3)], timeout=rig.patience)
        assert same(one.sink + other.sink, bytes(5) + one.source[:3] + other.source[6:] + bytes(6))
        client.read(*regions, timeout=rig.patience)
        assert one.arrived and other.arrived

    @needs("read", "write")
    def test_finished_gives_each_held_transfer_once(self, rig: Rig) -> None:
        client, server = rig.connections()
        ends = [_Ends(client, server, "write", 5000, seed) for seed in range(4)]
        assert not readable(client, 0)
        client.start_write(ends[0].local, ends[0].remote, notify=b"dropped")
        seen, *held = (client.start_write(end.local, end.remote) for end in ends[1:])
        seen.wait(rig.patience)
        found: list[rdma.Transfer] = []
        while len(found) < 2:
            assert readable(client, rig.patience), "the descriptor stayed quiet"
            found += client.finished()
        assert found == held and all(end.arrived for end in ends)
        assert not readable(client, 0) and not client.finished()
        assert same(server.recv(timeout=rig.patience), b"dropped")

    @needs("autonomous", "read", "write")
    @EACH_WAY
    def test_transfer_goes_on_while_its_caller_holds_the_gil(self, rig: Rig, way: str) -> None:
        size = rig.target.large

        def share(connection: rdma.Connection, parent: Peer) -> None:
            parent.tell(connection.export(connection.register(bytearray(size), "rw")).to_bytes())
            parent.tell(bytes(connection.recv(timeout=rig.patience)))
            parent.hear()

        server, peer = rig.remote(share)
        remote, local = rdma.RemoteRegion.from_bytes(peer.hear()), server.register(bytearray(size))
        _start(server, way, local, remote, _passes_over(size, 4), notify=b"done")
        assert hold_gil_until_readable(peer.fileno(), rig.patience), "it needed the GIL"
        assert peer.hear() == b"done"

    @needs("read", "write")
    @EACH_WAY
    def test_cancelled_transfer_touches_no_more_memory_and_spares_the_rest(
        self, rig: Rig, way: str
    ) -> None:
        client, server = rig.connections()
        size, chance = rig.target.large // 4, random.Random(way)
        doomed, other = (_Ends(client, server, way, size, seed) for seed in (1, 2))
        for _ in range(max(rig.target.many // 25, 3)):
            other.sink[:] = bytes(size)
            transfer = _start(
                client, way, doomed.local, doomed.remote, _passes_over(size, 4000), notify=b"late"
            )
            spared = _start(client, way, other.local, other.remote, notify=b"spared")
            with pytest.raises(rdma.Timeout):
                transfer.wait(chance.choice([0, chance.random() * rig.quiet / 10]))
            transfer.cancel(rig.patience)
            doomed.sink[:] = refill = pattern(size, chance.randrange(100))
            doomed.source[:] = source = pattern(size, 100 + chance.randrange(100))
            spared.wait(rig.patience)
            assert same(server.recv(timeout=rig.patience), b"spared") and other.arrived
            assert same(doomed.sink, refill) and same(doomed.source, source)
            assert transfer.cancelled
        with pytest.raises(rdma.RdmaOSError) as caught:
            transfer.wait()
        assert caught.value.errno == errno.ECANCELED
        passes(rig, client, server)

    @needs("read", "write")
    @EACH_WAY
    def test_message_passes_a_long_transfer(self, rig: Rig, way: str) -> None:
        client, server = rig.connections()
        ends = _Ends(client, server, way, size := rig.target.large // 4)
        transfer = _start(client, way, ends.local, ends.remote, _passes_over(size, 4000))
        client.send(b"first", timeout=0)
        assert same(server.recv(timeout=rig.patience), b"first")
        passes(rig, server, client)
        assert not transfer.done()

    @needs("read", "write")
    @EACH_WAY
    def test_stop_returns_at_once_and_done_tells_when_the_memory_is_safe(
        self, rig: Rig, way: str
    ) -> None:
        client, server = rig.connections()
        ends = _Ends(client, server, way, size := rig.target.large // 4)
        transfer = _start(client, way, ends.local, ends.remote, _passes_over(size, 4000))
        assert rig.eventually(lambda: any(ends.sink[:64]))
        transfer.stop()
        assert rig.eventually(transfer.done) and transfer.cancelled
        ends.sink[:] = bytes(size)
        passes(rig, client, server)
        assert same(ends.sink, bytes(size))

    @needs("read", "write")
    @EACH_WAY
    @pytest.mark.parametrize("how", ["region", "abort", "close"])
    def test_ending_under_a_transfer_fails_it(self, rig: Rig, way: str, how: str) -> None:
        client, server = rig.connections()
        ends = _Ends(client, server, way, size := rig.target.large // 4)
        transfer = _start(
            client, way, ends.local, ends.remote, _passes_over(size, 4000), notify=b""
        )
        if how == "close":
            with pytest.raises(rdma.Timeout, match="had not confirmed"):
                client.close(rig.quiet)
        else:
            ends.local.close() if how == "region" else client.abort()
        (ends.sink if way == "read" else ends.source).clear()  # This raises if it is still held.
        assert transfer.done() and not transfer.cancelled
        with pytest.raises(rdma.InvalidState if how == "region" else rdma.ConnectionClosed):
            transfer.wait()
        if how == "region":
            passes(rig, client, server)
        else:
            with pytest.raises(rdma.ConnectionClosed) as caught:
                server.recv(timeout=rig.patience)
            assert not isinstance(caught.value, rdma.PeerClosed)

    @needs("read", "write")
    @EACH_WAY
    def test_close_lets_open_transfers_finish_and_notify(self, rig: Rig, way: str) -> None:
        client, server = rig.connections()
        ends = _Ends(client, server, way, size := rig.target.large)
        with client:
            _start(client, way, ends.local, ends.remote, _passes_over(size, 3), notify=b"there")
        assert ends.arrived and same(server.recv(timeout=rig.patience), b"there")
        with pytest.raises(rdma.PeerClosed):
            server.recv(timeout=rig.patience)

    @needs("read", "write")
    @EACH_WAY
    def test_cancelling_an_awaited_transfer_spares_the_others(self, rig: Rig, way: str) -> None:
        async def check() -> None:
            client, server = await async_pair(rig)
            size = rig.target.large // 4
            doomed, *others = (_Ends(client, server, way, size, seed) for seed in range(4))
            call = getattr(client, f"{way}_many")
            task = asyncio.ensure_future(
                call(doomed.local, doomed.remote, _passes_over(size, 4000))
            )
            await asyncio.sleep(rig.quiet / 10)
            started = [getattr(client, f"start_{way}")(end.local, end.remote) for end in others]
            task.cancel()
            await asyncio.wait([task])
            doomed.sink[:] = bytes(size)
            await asyncio.gather(*started)
            assert task.cancelled() and all(end.arrived for end in others)
            assert same(doomed.sink, bytes(size))
            held = client.start_read(doomed.local, doomed.remote, _passes_over(size, 4000))
            await held.cancel()
            assert held.cancelled and not client.closed

        run_async(rig, check())
