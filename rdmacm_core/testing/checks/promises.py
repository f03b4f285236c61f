"""What holds for the process as a whole: Ctrl-C, the GIL, fork, and leaving nothing behind."""

import ctypes
import itertools
import os
import select
import signal
import struct
import threading
import time
from collections.abc import Callable

import pytest

import rdmacm_core as rdma
from rdmacm_core import EventType
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.checks.messages import passes, send_each
from rdmacm_core.testing.processes import Peer, eventually, holdings
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import pattern, same

_EACH_WAIT = pytest.mark.parametrize("wait", ["event", "poll", "accept", "connect", "recv", "send"])


def _endless(rig: Rig, wait: str) -> Callable[[], object]:
    """A call that has nothing to end it."""
    if wait == "event":
        return rig.listening().inbox.channel.get
    if wait == "poll":
        cq = rig.pair()[0].cq
        return lambda: cq.poll(timeout=None)
    if wait == "accept":
        return rig.listen().accept
    if wait == "connect":
        address = rig.listening().address.on(rig.transport)
        return lambda: rig.connect(address)
    client, _ = rig.connections(receive_limit=1 << 15, recv_depth=8)
    if wait == "recv":
        return client.recv
    return lambda: send_each(client, itertools.repeat(bytes(1000)))


def hold_gil_until_readable(descriptor: int, timeout: float) -> bool:
    entry = ctypes.create_string_buffer(struct.pack("ihh", descriptor, select.POLLIN, 0))
    return bool(ctypes.PyDLL(None).poll(entry, 1, int(timeout * 1000)) == 1)


def _live_and_die(rig: Rig) -> None:
    client, server = rig.pair()
    client.deliver(server)
    client.cq.arm()
    client.id.disconnect()
    server.expect(EventType.DISCONNECTED)
    rig.requested()
    refused = rig.ready(rig.vacant_address())
    refused.id.connect()
    refused.expect(EventType.REJECTED)
    near, far = rig.connections()
    passes(rig, near, far)
    far.fileno()
    near.close()


class PromiseChecks:
    @_EACH_WAIT
    def test_wait_releases_the_gil_and_yields_to_ctrl_c(self, rig: Rig, wait: str) -> None:
        call = _endless(rig, wait)
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        rig.callback(signal.signal, signal.SIGINT, previous)
        # The timer's thread can only send the signal if the wait lets go of the GIL.
        timer = threading.Timer(2 * rig.quiet, os.kill, (os.getpid(), signal.SIGINT))
        with rig.promptly("yielding to Ctrl-C"), pytest.raises(KeyboardInterrupt):
            try:
                timer.start()
                call()
            finally:
                timer.cancel()
                timer.join()
        passes(rig, *rig.connections())

    @needs("autonomous", "read", "write")
    def test_peer_reads_and_writes_while_we_hold_the_gil(self, rig: Rig) -> None:
        size = rig.target.large

        def copy_within(connection: rdma.Connection, parent: Peer) -> None:
            remote = rdma.RemoteRegion.from_bytes(parent.hear())
            rig.pause()
            with connection.register(bytearray(size), access="") as local:
                connection.read(local, remote[:size])
                connection.write(local, remote[size:])
                connection.flush()

        server, peer = rig.remote(copy_within)
        region = rig.own(server.register(memory := bytearray(pattern(size) + bytes(size)), "rw"))
        peer.tell(server.export(region).to_bytes())
        assert hold_gil_until_readable(peer.fileno(), rig.patience), "the peer was kept waiting"
        peer.hear()
        assert same(memory, pattern(size) * 2)

    def test_idle_connection_uses_no_cpu(self, rig: Rig) -> None:
        client, server = rig.connections()
        passes(rig, client, server)

        def waits_cheaply() -> bool:
            before = time.process_time()
            with pytest.raises(rdma.Timeout):
                server.recv(timeout=4 * rig.quiet)
            return time.process_time() - before < rig.quiet / 2

        assert any(waits_cheaply() for _ in range(5)), "something spins while nothing happens"

    def test_no_thread_or_descriptor_outlives_its_last_user(self, rig: Rig) -> None:
        if rig.rails == "two_rails":  # librdmacm keeps two descriptors for each device it has used.
            rig.bound(rig.second_url).id.close()
        eventually(
            lambda: not any(t.name.startswith("rdmacm") for t in threading.enumerate()),
            10 * rig.quiet,
        )
        before = holdings()
        with Rig(rig.target, rig.rails) as inner:
            _live_and_die(inner)
        rig.eventually(lambda: holdings() <= before)
        assert holdings() - before == set()

    def test_forked_child_gets_errors_from_inherited_objects(self, rig: Rig) -> None:
        listener = rig.listen()
        client, _ = rig.connect_to(listener)
        side, _ = rig.pair()
        calls: list[Callable[[], object]] = [
            lambda: client.send(b"x"),
            lambda: client.recv(timeout=0),
            lambda: listener.accept(timeout=0),
            lambda: side.inbox.channel.get(0),
            side.id.disconnect,
            side.cq.poll,
            lambda: side.qp.send_inline(b"x"),
            lambda: side.pd.register(bytearray(1)),
        ]

        def try_each(_: Peer) -> None:
            for call in calls:
                with pytest.raises(rdma.InvalidState, match="fork"):
                    call()

        rig.fork(try_each).hear()

    def test_forked_child_cannot_disturb_the_parent(self, rig: Rig) -> None:
        listener = rig.listen()
        client, server = rig.connect_to(listener)
        near, far = rig.pair()

        def close_everything(_: Peer) -> None:
            client.close()
            rig.close()

        rig.fork(close_everything).hear()
        passes(rig, client, server)
        passes(rig, server, client)
        near.deliver(far)
        passes(rig, *rig.connect_to(listener))

    def test_forked_child_does_not_keep_the_parents_connection_open(self, rig: Rig) -> None:
        client, server = rig.pair()

        def idle(parent: Peer) -> None:
            parent.tell()
            parent.hear()

        rig.fork(idle).hear()
        client.id.close()
        server.expect(EventType.DISCONNECTED)
