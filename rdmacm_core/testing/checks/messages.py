"""Connections: making them, and sending whole messages in either framing."""

import select
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.checks.addresses import ipv6_url
from rdmacm_core.testing.processes import Peer
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import pattern, same

EACH_FRAMING = pytest.mark.parametrize("framing", ["message", "raw"])


def echo(connection: rdma.Connection, _: object) -> None:
    with suppress(rdma.ConnectionClosed):
        while True:
            connection.send(connection.recv())


def round_trip(rig: Rig, connection: rdma.Connection, data: bytes = b"still works") -> None:
    connection.send(data, timeout=rig.patience)
    assert same(connection.recv(timeout=rig.patience), data)


def passes(rig: Rig, sender: rdma.Connection, receiver: rdma.Connection) -> None:
    sender.send(b"still works", timeout=rig.patience)
    assert same(receiver.recv(timeout=rig.patience), b"still works")


def send_each(connection: rdma.Connection, messages: Iterable[bytes]) -> None:
    for message in messages:
        connection.send(message)


def readable(thing: rdma.Connection | rdma.Listener, timeout: float) -> bool:
    poller = select.poll()
    poller.register(thing.fileno(), select.POLLIN)
    return bool(poller.poll(timeout * 1000))


class ConnectingChecks:
    @EACH_FRAMING
    def test_connection_names_its_fabric_and_addresses(self, rig: Rig, framing: str) -> None:
        listener = rig.listen(framing=framing)
        client, server = rig.connect_to(listener, framing=framing)
        for end in client, server:
            assert (end.transport, end.backend, end.closed) == (rig.transport, rig.backend, False)
        assert client.peer_address == server.local_address == listener.addresses[0]
        assert server.peer_address == client.local_address
        passes(rig, client, server)
        passes(rig, server, client)

    @needs("ipv6")
    def test_connection_works_over_ipv6(self, rig: Rig) -> None:
        passes(rig, *rig.connect_to(rig.listen(ipv6_url(rig))))

    @EACH_FRAMING
    def test_nobody_listening_raises_refused(self, rig: Rig, framing: str) -> None:
        address = rig.vacant_address().on(rig.transport)
        with pytest.raises(rdma.Refused) as caught:
            rig.connect(address, framing=framing)
        assert isinstance(caught.value, ConnectionRefusedError)
        assert caught.value.status != 0
        assert rig.transport in str(caught.value) and address.host in str(caught.value)

    def test_retries_reach_a_listener_that_starts_late(self, rig: Rig) -> None:
        placeholder = rig.bound()
        address = placeholder.address.on(rig.transport)
        retries = {"connect_retries": 1000, "retry_backoff": 0.01, "retry_backoff_max": 0.05}
        connecting = rig.start(lambda: rig.connect(address, **retries))
        rig.pause()
        placeholder.id.close()
        server = rig.accept(rig.own(rdma.listen(str(address), config=rig.config)))
        passes(rig, connecting.result(), server)

    @EACH_FRAMING
    def test_applications_reject_raises_with_its_reason(self, rig: Rig, framing: str) -> None:
        listener = rig.listen(framing=framing)
        connecting = rig.start(lambda: rig.connect(listener.addresses[0], framing=framing))
        listener.get_request(timeout=rig.patience).reject(b"busy\0")
        with pytest.raises(rdma.Rejected) as caught:
            connecting.result()
        assert not isinstance(caught.value, rdma.Refused)
        padded = rig.as_received(b"busy\0", rig.capabilities.max_reject_data)
        assert caught.value.private_data == (padded if framing == "raw" else b"busy\0")

    def test_raw_private_data_passes_at_the_limit_and_raises_past_it(self, rig: Rig) -> None:
        question = pattern(rig.capabilities.max_connect_data)
        answer = pattern(rig.capabilities.max_accept_data, 1)
        listener = rig.listen(framing="raw")
        address = listener.addresses[0]
        with pytest.raises(ValueError, match=str(len(question))):
            rig.connect(address, framing="raw", private_data=question + b"!")
        with pytest.raises(rdma.Timeout):
            listener.get_request(timeout=rig.quiet)
        connecting = rig.start(lambda: rig.connect(address, framing="raw", private_data=question))
        request = listener.get_request(timeout=rig.patience)
        assert request.private_data == question
        with pytest.raises(ValueError, match=str(len(answer))):
            request.accept(private_data=answer + b"!")
        rig.adopt(request.accept(private_data=answer))
        assert connecting.result().private_data == answer

    def test_message_framing_keeps_private_data_at_its_exact_length(self, rig: Rig) -> None:
        listener = rig.listen()
        address = listener.addresses[0]
        with pytest.raises(ValueError):  # The header takes some of the room.
            rig.connect(address, private_data=pattern(rig.capabilities.max_connect_data))
        connecting = rig.start(lambda: rig.connect(address, private_data=b"\0v1\0"))
        request = listener.get_request(timeout=rig.patience)
        server = rig.adopt(request.accept(private_data=b"ok\0\0"))
        assert request.private_data == server.private_data == b"\0v1\0"
        assert connecting.result().private_data == b"ok\0\0"

    def test_unanswered_connect_times_out(self, rig: Rig) -> None:
        address = rig.listening().address.on(rig.transport)
        with rig.promptly("a short connect"), pytest.raises(TimeoutError):
            rig.connect(address, timeout=rig.quiet * 2)

    def test_accept_times_out_and_the_listener_carries_on(self, rig: Rig) -> None:
        listener = rig.listen()
        for timeout in 0, 0.01:
            with rig.promptly("a short accept"), pytest.raises(rdma.Timeout):
                listener.accept(timeout=timeout)
        passes(rig, *rig.connect_to(listener))

    def test_listeners_descriptor_announces_a_client(self, rig: Rig) -> None:
        listener = rig.listen()
        descriptor = listener.fileno()
        connecting = rig.start(lambda: rig.connect(listener.addresses[0]))
        while True:
            assert readable(listener, rig.patience), "the descriptor stayed quiet"
            with suppress(rdma.Timeout):
                server = rig.adopt(listener.accept(timeout=0))
                break
        passes(rig, connecting.result(), server)
        assert listener.fileno() == descriptor


class MessageChecks:
    def test_messages_of_every_size_come_back_from_another_process(self, rig: Rig) -> None:
        server, _ = rig.remote(echo)
        edges = 0, 1, 1023, 1024, 1025, 4095, 4096, 4097, 4161, 65535, 65536, 65537, 300001
        for size in [edge for edge in edges if edge < rig.target.large] + [rig.target.large + 1]:
            round_trip(rig, server, pattern(size, size))

    def test_raw_messages_come_back_from_another_process(self, rig: Rig) -> None:
        def greet_and_echo(connection: rdma.Connection, parent: Peer) -> None:
            connection.send(b"first")
            echo(connection, parent)

        server, _ = rig.remote(greet_and_echo, framing="raw", recv_size=8192)
        assert same(server.recv(timeout=rig.patience), b"first")
        for size in 0, 1, 4096, 4161, 8192:
            round_trip(rig, server, pattern(size, size))

    def test_small_and_large_messages_keep_their_order(self, rig: Rig) -> None:
        sizes = [(3, 70000, 0, 4100, 9)[n % 5] for n in range(rig.target.many)]

        def stream(connection: rdma.Connection, _: Peer) -> None:
            for seed, size in enumerate(sizes):
                connection.send(pattern(size, seed))
            connection.close()

        server, peer = rig.remote(stream)
        for seed, size in enumerate(sizes):
            assert same(server.recv(timeout=rig.patience), pattern(size, seed))
        with pytest.raises(rdma.ConnectionClosed):
            server.recv(timeout=rig.patience)
        peer.hear()

    def test_both_sides_sending_at_once_do_not_deadlock(self, rig: Rig) -> None:
        messages = [pattern(rig.target.large), *(pattern(50, n) for n in range(rig.target.many))]

        def talk_then_listen(connection: rdma.Connection, _: object) -> None:
            for message in messages:
                connection.send(message, timeout=rig.patience)
            for message in messages:
                assert same(connection.recv(timeout=rig.patience), message)
            connection.close()

        server, peer = rig.remote(talk_then_listen)
        talk_then_listen(server, None)
        peer.hear()

    def test_messages_from_several_threads_do_not_mix(self, rig: Rig) -> None:
        client, server = rig.connections()

        def send(mark: int) -> None:
            for _ in range(5):
                client.send(bytes([mark]) * 70000, timeout=rig.patience)

        senders = [rig.start(partial(send, mark)) for mark in range(3)]
        received = sorted(bytes(server.recv(timeout=rig.patience)) for _ in range(15))
        assert same(b"".join(received), b"".join(bytes([mark]) * 350000 for mark in range(3)))
        for sender in senders:
            sender.result()

    def test_server_may_speak_first(self, rig: Rig) -> None:
        passes(rig, *rig.connections()[::-1])

    def test_list_of_buffers_is_one_message_either_way(self, rig: Rig) -> None:
        client, server = rig.connections()
        for size in 10, 200000:
            data = pattern(size)
            parts = [data[:3], b"", bytearray(data[3:])]
            sending = rig.start(partial(client.send, parts))
            front, back = bytearray(7), bytearray(size)
            assert server.recv_into([front, back], timeout=rig.patience) == size
            assert same(front + back, data + bytes(7))
            sending.result()

    def test_buffer_may_be_reused_as_soon_as_send_returns(self, rig: Rig) -> None:
        client, server = rig.connections()
        sizes = 100, 20000, rig.target.large

        def send_and_scribble() -> None:
            for size in sizes:
                client.send(buffer := bytearray(pattern(size)))
                buffer[:] = bytes(size)
                buffer.clear()

        sending = rig.start(send_and_scribble)
        rig.pause()
        for size in sizes:
            assert same(server.recv(timeout=rig.patience), pattern(size))
        sending.result()

    @EACH_FRAMING
    def test_buffer_too_small_raises_and_keeps_the_message(self, rig: Rig, framing: str) -> None:
        client, server = rig.connections(framing=framing)
        client.send(pattern(100))
        with pytest.raises(rdma.BufferTooSmall) as caught:
            server.recv_into(bytearray(99), timeout=rig.patience)
        assert caught.value.size == 100
        assert same(server.recv(timeout=0), pattern(100))

    def test_message_over_the_peers_limit_raises_and_spares_the_connection(self, rig: Rig) -> None:
        client, server = rig.connections(max_message_size=1 << 16)
        with pytest.raises(ValueError):
            client.send(bytes((1 << 16) + 1), timeout=rig.patience)
        passes(rig, client, server)

    @EACH_FRAMING
    def test_recv_times_out_and_the_connection_carries_on(self, rig: Rig, framing: str) -> None:
        client, server = rig.connections(framing=framing)
        for timeout in 0, 0.02:
            start = time.monotonic()
            with rig.promptly("a short recv"), pytest.raises(rdma.Timeout):
                server.recv(timeout=timeout)
            assert time.monotonic() - start >= timeout
        passes(rig, client, server)

    def test_recv_that_keeps_timing_out_loses_nothing(self, rig: Rig) -> None:
        data = pattern(rig.target.large)

        def send_and_stay(connection: rdma.Connection, parent: Peer) -> None:
            connection.send(data)
            parent.hear()

        server, _ = rig.remote(send_and_stay)
        while True:
            buffer = bytearray(len(data))
            with suppress(rdma.Timeout):
                assert server.recv_into(buffer, timeout=0.0005) == len(data)
                break
            buffer.clear()  # This raises if the call still holds the buffer.
        assert same(buffer, data)

    def test_more_messages_than_receives_are_held_back_not_lost(self, rig: Rig) -> None:
        client, server = rig.connections(recv_depth=8)
        messages = [pattern(20, n) for n in range(rig.target.many)]
        sending = rig.start(lambda: send_each(client, messages))
        rig.pause()
        for message in messages:
            assert same(server.recv(timeout=rig.patience), message)
        sending.result()

    @needs("rnr_retry")
    def test_raw_sender_that_outruns_the_receiver_does_not_stall(self, rig: Rig) -> None:
        client, server = rig.connections(framing="raw", recv_depth=2)
        sending = rig.start(lambda: send_each(client, (bytes([n]) for n in range(40))))
        rig.pause()
        with rig.promptly("catching up"):
            assert [server.recv(timeout=rig.patience)[0] for _ in range(40)] == list(range(40))
        sending.result()

    @pytest.mark.parametrize("size", [1000, 100000])
    def test_send_to_a_peer_that_never_reads_times_out_whole(self, rig: Rig, size: int) -> None:
        client, server = rig.connections(receive_limit=1 << 15, recv_depth=8)
        sent = 0
        with pytest.raises(rdma.Timeout):
            while sent < 10000:
                client.send(pattern(size, sent), timeout=2 * rig.quiet)
                sent += 1
        sending = rig.start(lambda: client.send(b"last"))
        for seed in range(sent):
            assert same(server.recv(timeout=rig.patience), pattern(size, seed))
        assert same(server.recv(timeout=rig.patience), b"last")
        sending.result()

    @pytest.mark.parametrize("size", [100, 20000, 300000])
    @pytest.mark.parametrize("access", ["", "w"])
    def test_region_is_sent_and_filled_like_a_buffer(
        self, rig: Rig, size: int, access: str
    ) -> None:
        client, server = rig.connections()
        source = client.register(data := pattern(size + 5))
        sink = server.register(landing := bytearray(size + 9), access)
        sending = rig.start(lambda: client.send([source[:2], b"!", source[5:]]))
        assert server.recv_into(sink[1:], timeout=rig.patience) == size + 3
        assert same(landing, b"\0" + data[:2] + b"!" + data[5:] + bytes(5))
        sending.result()

    def test_poll_and_the_descriptor_tell_only_of_what_recv_would_give(self, rig: Rig) -> None:
        client, server = rig.connections()
        assert not server.poll() and not server.poll(0.01) and not readable(client, 0)
        for size in 5, 100000, 100000:
            client.send(pattern(size), timeout=rig.patience)
            assert server.poll(rig.patience) and readable(server, 0)
            assert same(server.recv(timeout=0), pattern(size))
            assert not readable(client, rig.quiet) and not readable(server, 0)
        client.close()
        assert server.poll(rig.patience) and readable(server, rig.patience)
        assert client.fileno() == -1

    @needs("read")
    def test_ping_is_answered_without_the_peers_program(self, rig: Rig) -> None:
        server, _ = rig.remote(lambda _, parent: parent.hear())
        began = time.perf_counter()
        assert 0 < server.ping(rig.patience) <= time.perf_counter() - began

    @needs("not read")
    def test_ping_without_read_raises_unsupported(self, rig: Rig) -> None:
        with pytest.raises(rdma.Unsupported):
            rig.connections()[0].ping()

    def test_descriptor_drives_a_loop_that_never_waits(self, rig: Rig) -> None:
        messages = [pattern(size) for size in (5, 200000, 0, 9)]

        def stream(connection: rdma.Connection, parent: Peer) -> None:
            for message in messages:
                parent.hear()
                connection.send(message)
            connection.close()

        server, peer = rig.remote(stream)
        descriptor = server.fileno()

        def receive() -> object:
            while True:
                with suppress(rdma.Timeout):
                    return server.recv(timeout=0)
                assert readable(server, rig.patience), "the descriptor stayed quiet"

        for message in messages:
            peer.tell()
            assert same(receive(), message)
            assert server.fileno() == descriptor
        with pytest.raises(rdma.ConnectionClosed):
            receive()
