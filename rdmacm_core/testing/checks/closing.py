"""The end of a connection: lingering, waking, and one notice with the first cause."""

import gc
import itertools
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.checks.messages import EACH_FRAMING, echo, passes, round_trip, send_each
from rdmacm_core.testing.processes import Peer, stop
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import pattern, same


def _ending(call: Callable[[], object]) -> str:
    with pytest.raises(rdma.ConnectionClosed) as caught:
        call()
    return str(caught.value)


class ClosingChecks:
    def test_what_was_sent_before_close_outlives_the_sending_process(self, rig: Rig) -> None:
        messages = [pattern(size) for size in (1, 4000, 4000, 4000, 0, 7)]

        def send_and_leave(connection: rdma.Connection, parent: Peer) -> None:
            parent.hear()
            for message in messages:
                connection.send(message)
            connection.close()

        server, peer = rig.remote(send_and_leave)
        server.send(b"never read")  # Unread data makes a bare TCP close discard what was sent.
        peer.tell()
        peer.hear()
        peer.kill()
        for message in messages:
            assert same(server.recv(timeout=rig.patience), message)
        _ending(lambda: server.recv(timeout=rig.patience))

    @EACH_FRAMING
    def test_peers_close_is_reported_after_its_messages(self, rig: Rig, framing: str) -> None:
        client, server = rig.connections(framing=framing)
        client.send(b"goodbye")
        with rig.promptly("closing"):
            client.close()
            client.close()
        assert client.closed
        assert same(server.recv(timeout=rig.patience), b"goodbye")
        _ending(lambda: server.recv(timeout=rig.patience))
        _ending(lambda: server.send(b"too late"))
        with pytest.raises(rdma.RdmaError):
            client.send(b"too late")

    def test_end_is_reported_with_the_same_cause_each_time(self, rig: Rig) -> None:
        client, server = rig.connections()
        client.abort()
        first = _ending(lambda: server.recv(timeout=rig.patience))
        rig.pause()  # The flush and the CM's own notice have both come by now.
        assert _ending(lambda: server.recv(timeout=0)) == first
        server.close()
        assert _ending(lambda: server.recv(timeout=0)) == first

    @pytest.mark.parametrize("how", ["close", "exception", "abort"])
    def test_only_a_close_in_good_order_is_peer_closed(self, rig: Rig, how: str) -> None:
        client, server = rig.connections()
        before = server.close_reason
        with suppress(ZeroDivisionError), client:
            client.send(b"last")
            if how == "abort":
                client.flush(timeout=rig.patience)
                client.abort()
            elif how == "exception":
                raise ZeroDivisionError
        assert same(server.recv(timeout=rig.patience), b"last")
        with pytest.raises(rdma.ConnectionClosed) as caught:
            server.recv(timeout=rig.patience)
        assert isinstance(caught.value, rdma.PeerClosed) == (how == "close")
        assert before is None and repr(server.close_reason) == repr(caught.value)
        assert "from this side" in str(client.close_reason)

    def test_both_ends_closing_at_once_return_cleanly(self, rig: Rig) -> None:
        together = threading.Barrier(2)

        def close(connection: rdma.Connection) -> None:
            together.wait()
            connection.close()

        listener = rig.listen()
        for _ in range(3):
            with rig.promptly("closing both ends"):
                for closing in [rig.start(partial(close, end)) for end in rig.connect_to(listener)]:
                    closing.result()

    @pytest.mark.parametrize("how", ["close", "abort"])
    def test_ending_a_connection_wakes_all_its_waiters(self, rig: Rig, how: str) -> None:
        client, server = rig.connections()
        waiters = [rig.start(end.recv) for end in (client, client, server)]
        rig.pause()
        getattr(client, how)()
        for waiter in waiters:
            _ending(waiter.result)

    def test_abort_wakes_a_blocked_sender(self, rig: Rig) -> None:
        client, _ = rig.connections(receive_limit=1 << 15, recv_depth=8)
        sending = rig.start(lambda: send_each(client, itertools.repeat(bytes(1000))))
        rig.pause()
        with rig.promptly("abort"):
            client.abort()
        _ending(sending.result)

    def test_closing_a_listener_wakes_accept_and_spares_its_connections(self, rig: Rig) -> None:
        listener = rig.listen()
        client, server = rig.connect_to(listener)
        accepting = rig.start(listener.accept)
        rig.pause()
        listener.close()
        listener.close()
        with pytest.raises(rdma.RdmaError):
            accepting.result()
        passes(rig, client, server)

    def test_collector_closes_a_connection_after_what_it_sent(self, rig: Rig) -> None:
        listener = rig.listen()
        accepting = rig.start(lambda: rig.accept(listener))
        client = rdma.connect(rig.client_config(listener.addresses[0]))
        server = accepting.result()
        client.send(b"last words")
        with rig.promptly("collecting a connection"):
            del client
            gc.collect(1)
        assert same(server.recv(timeout=rig.patience), b"last words")
        gc.collect()
        _ending(lambda: server.recv(timeout=rig.patience))

    def test_killed_peer_ends_a_waiting_recv(self, rig: Rig) -> None:
        # A killed process says no goodbye on a datagram fabric, so there it takes keepalive.
        server, peer = rig.remote(echo, keepalive=rig.quiet, keepalive_timeout=rig.patience / 20)
        round_trip(rig, server)
        waiting = rig.start(server.recv)
        peer.kill()
        _ending(waiting.result)
        assert not isinstance(server.close_reason, rdma.PeerClosed)

    def test_close_raises_in_time_if_the_peer_never_gets_what_was_sent(self, rig: Rig) -> None:
        if rig.backend != "soft":
            pytest.skip("a device receives for a process that is stopped")

        def echo_then_receive(connection: rdma.Connection, parent: Peer) -> bytes:
            connection.send(connection.recv())
            return bytes(connection.recv())

        server, peer = rig.remote(echo_then_receive, linger=4 * rig.quiet)
        round_trip(rig, server)
        stop(peer)
        server.send(b"unheard")
        in_doubt = True
        with rig.promptly("a short linger"), suppress(rdma.RdmaError):
            server.close()
            in_doubt = False
        assert server.closed
        if not in_doubt:
            # A link such as a pipe keeps the data for the peer, and has no READ to ask with.
            assert not rig.capabilities.read, "close did not wait for the peer to answer"
            os.kill(peer.pid, signal.SIGCONT)
            assert peer.hear() == b"unheard"

    @needs("read")
    def test_read_that_times_out_no_longer_touches_its_buffer(self, rig: Rig) -> None:
        if rig.backend != "soft":
            pytest.skip("a device answers for a process that is stopped")

        def share(connection: rdma.Connection, parent: Peer) -> None:
            region = connection.register(bytearray(pattern(4096)), access="r")
            parent.tell(connection.export(region).to_bytes())
            parent.hear()

        server, peer = rig.remote(share)
        remote = rdma.RemoteRegion.from_bytes(peer.hear())
        local = rig.own(server.register(landing := bytearray(4096), access=""))
        server.read(local[:1], remote[:1], timeout=rig.patience)  # So that it has the key.
        landing[0] = 0
        stop(peer)
        with pytest.raises(rdma.Timeout):
            server.read(local, remote, timeout=rig.quiet)
        os.kill(peer.pid, signal.SIGCONT)
        _ending(lambda: server.recv(timeout=rig.patience))
        rig.pause()
        assert same(landing, bytes(4096))
