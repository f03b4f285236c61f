"""Checks of connecting, of messages, and of closing."""

import asyncio
import itertools
import os
import statistics
from functools import partial

import rdmacm_core as rdma
from rdmacm_core import aio
from rdmacm_core.cli import measure
from rdmacm_core.cli.output import format_rate, format_size, format_time
from rdmacm_core.cli.selftest.rig import Check, Rig, failure_of, require, require_same, span_of

_CONNECTIONS = 16
_BURST = 1000
_SPEED_SECONDS = 0.5


def _carry(rig: Rig, sender: rdma.Connection, receiver: rdma.Connection, size: int) -> None:
    data = os.urandom(size)
    sent = rig.aside(lambda: sender.send(data, rig.patience))
    require_same("a message", receiver.recv(rig.patience), data)
    sent()


def handshakes(rig: Rig) -> str:
    listener = rig.listen()

    def decide() -> rdma.Connection:
        listener.get_request(rig.patience).reject(b"not now")
        request = listener.get_request(rig.patience)
        require_same("a request's private data", request.private_data, b"question")
        return request.accept(b"answer")

    accepted = rig.aside(decide)
    error = failure_of(lambda: rig.connect(listener), "a rejected connect")
    require(isinstance(error, rdma.Rejected), f"a rejection came as {error!r}")
    require_same("a rejection's reason", getattr(error, "private_data", b""), b"not now")
    client = rig.connect(listener, private_data=b"question")
    rig.callback(accepted().abort)
    require_same("an acceptance's private data", client.private_data, b"answer")
    return "accepted and rejected, with private data"


def closed_port(rig: Rig) -> str:
    listener = rig.listen()
    address = listener.addresses[0]
    listener.close()
    error = failure_of(
        lambda: rdma.connect(address, config=rig.config, timeout=rig.patience).abort(),
        "a connect to a closed port",
    )
    require(isinstance(error, rdma.Refused), f"a closed port gave {error!r}")
    return "refused"


def many_connections(rig: Rig) -> str:
    listener = rig.listen()
    for client, server in [rig.pair(listener) for _ in range(_CONNECTIONS)]:
        _carry(rig, server, client, 100)
    return f"{_CONNECTIONS} at once, on which the server speaks first"


def messages(rig: Rig) -> str:
    client, server = rig.pair()
    for size in rig.sizes():
        _carry(rig, client, server, size)
        _carry(rig, server, client, size)
    return f"{span_of(rig.sizes())}, both ways"


def lists_of_buffers(rig: Rig) -> str:
    client, server = rig.pair()
    for size in rig.sizes():
        data = os.urandom(size)
        parts = [data[: size // 3], b"", data[size // 3 :]]
        sent = rig.aside(partial(client.send, parts, rig.patience))
        rooms = [bytearray(size // 2), bytearray(size - size // 2 + 8)]
        length = server.recv_into(rooms, rig.patience)
        require(length == size, f"recv_into gave {length} for a message of {size} bytes")
        require_same("a scattered message", b"".join(rooms), data + bytes(8))
        sent()
    return span_of(rig.sizes())


def burst(rig: Rig) -> str:
    ends = rig.pair()
    sizes = itertools.islice(itertools.cycle(rig.sizes(8 << 10)), _BURST)
    sent = [os.urandom(size) for size in sizes]

    def send_all(conn: rdma.Connection) -> None:
        for message in sent:
            conn.send(message, rig.patience)

    senders = [rig.aside(partial(send_all, conn)) for conn in ends]
    for number, message in enumerate(sent):
        for conn in ends:
            require_same(f"message {number}", conn.recv(rig.patience), message)
    for finished in senders:
        finished()
    return f"{_BURST} messages each way at once, in order"


def awaited_messages(rig: Rig) -> str:
    async def run() -> None:
        async with aio.listen(rig.config) as listener:
            client, server = await asyncio.gather(
                aio.connect(listener.addresses[0], config=rig.config, timeout=rig.patience),
                listener.accept(rig.patience),
            )
            async with client, server:
                for size in rig.sizes():
                    data, room = os.urandom(size), bytearray(size)
                    await asyncio.gather(
                        client.send(data, rig.patience), server.recv_into(room, rig.patience)
                    )
                    require_same("an awaited message", room, data)

    asyncio.run(run())
    return span_of(rig.sizes())


def raw_framing(rig: Rig) -> str:
    client, server = rig.pair(
        framing="raw", rails=1, reconnect=False, recv_size=8 << 10, recv_depth=8
    )
    sizes = rig.sizes(8 << 10)
    for size in sizes:
        _carry(rig, client, server, size)
        _carry(rig, server, client, size)
    return f"{span_of(sizes)}, both ways"


def close_under_load(rig: Rig) -> str:
    client, server = rig.pair()
    sent = [os.urandom(size) for size in rig.sizes(1 << 20) * 4]

    def send_and_close() -> None:
        for message in sent:
            client.send(message, rig.patience)
        client.close(rig.patience)

    def keep_sending() -> None:
        while True:
            server.send(b"never read", rig.patience)

    other_way = rig.aside(lambda: failure_of(keep_sending, "sending for ever"))
    closed = rig.aside(send_and_close)
    for number, message in enumerate(sent):
        require_same(f"message {number}", server.recv(rig.patience), message)
    end = failure_of(lambda: server.recv(rig.patience), "a recv after the end")
    require(isinstance(end, rdma.PeerClosed), f"the end came as {end!r}")
    closed()
    other_way()
    return f"all {len(sent)} messages before the close arrived, with the peer sending too"


def abort_under_load(rig: Rig) -> str:
    client, server = rig.pair()
    data = os.urandom(min(rig.largest, 1 << 20))

    def keep_sending() -> None:
        while True:
            client.send(data, rig.patience)

    sending = rig.aside(lambda: failure_of(keep_sending, "sending for ever"))
    for _ in range(4):
        require_same("a message", server.recv(rig.patience), data)
    server.abort()
    end = sending()
    require(type(end) is rdma.ConnectionClosed, f"an abort came as {end!r}")
    return "the sender learnt of it"


def latency(rig: Rig) -> str:
    client, server = rig.pair()
    rig.aside(lambda: measure.serve(server))
    times = measure.round_trips(client, 64, _SPEED_SECONDS)
    return f"{format_time(statistics.median(times))} for a round trip of 64 B"


def bandwidth(rig: Rig) -> str:
    client, server = rig.pair()
    rig.aside(lambda: measure.serve(server))
    size = min(rig.most_to_register(client), 1 << 20)
    rates = [
        f"{name} {format_rate(rate(client, size, _SPEED_SECONDS))}"
        for name, rate in measure.rates_for(client).items()
    ]
    return f"{', '.join(rates)}, {format_size(size)} at a time"


CHECKS = (
    Check("handshakes", handshakes),
    Check("closed port", closed_port),
    Check("connections", many_connections),
    Check("send and recv", messages),
    Check("lists of buffers", lists_of_buffers),
    Check("burst", burst),
    Check("asyncio", awaited_messages),
    Check("raw framing", raw_framing, is_raw=True),
    Check("close under load", close_under_load),
    Check("abort under load", abort_under_load),
)
SPEED = (Check("latency", latency), Check("bandwidth", bandwidth))
