"""The port mapper's protocol, with bytes from Debian's iwpmd 44. tests/lab meets iwpmd itself."""

import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rdmacm_core as rdma
from rdmacm_iwarp.soft import connector, port_mapper
from rdmacm_iwarp.soft.port_mapper import Kind, Message, decode
from tests.iwarp.wire import PATIENCE
from tests.support.fuzzing import parser_settings

ONE, TWO = bytes([198, 51, 100, 1]), bytes([198, 51, 100, 2])
PAD = "00" * 12
# iwpmd does not clear what follows an IPv4 address in its requests.
ITS_REQUEST = bytes.fromhex(
    f"0400eb3b1d30eb3b 0000559eac8fcde0 c6336402{PAD} c633640163a79e550000380000000000"
    "c63364020000000000000000000030b9"
)
OUR_ACCEPT = bytes.fromhex(f"140000001d30eb3b 0000559eac8fcde0 c6336402{PAD} c6336401{PAD}")
ITS_ACK = b"\x24" + OUR_ACCEPT[1:]
OUR_REQUEST = bytes.fromhex(
    f"04009c401d2f9c40 68616e646c653738 c6336401{PAD} c6336402{PAD} c6336401{PAD}"
)
ITS_ACCEPT = bytes.fromhex(f"140000001d2f9c40 68616e646c653738 c6336401{PAD} c6336402{PAD}")
ITS_REJECT = bytes.fromhex(f"3400000000079c40 68616e646c653738 c6336401{PAD} c6336402{PAD}")


def test_the_bytes_are_iwpmds():
    request = Message(Kind.REQUEST, b"handle78", ONE, 40000, TWO, 7471)
    assert request.encode() == OUR_REQUEST
    assert decode(ITS_ACCEPT) == request._replace(kind=Kind.ACCEPT)
    assert decode(ITS_REJECT) == request._replace(kind=Kind.REJECT, server_port=7)
    assert decode(ITS_REQUEST)._replace(kind=Kind.ACK).encode() == ITS_ACK


@parser_settings
@given(st.sampled_from([b"", b"\x04", b"\x16", b"\xf4"]), st.binary(min_size=46, max_size=65))
def test_any_datagram_is_dropped_or_survives_a_round_trip(start, rest):
    if message := decode(start + rest):
        assert decode(message.encode()) == message


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def mapper(stack, monkeypatch):
    """A socket on loopback, on the port that now stands for 3935."""
    sock = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    sock.bind(("127.0.0.1", 0))
    sock.settimeout(PATIENCE)
    monkeypatch.setattr(port_mapper, "PORT", sock.getsockname()[1])
    return sock


@pytest.fixture
def far(monkeypatch):
    """Has loopback taken for another host, whose mapper may be slow."""
    monkeypatch.setattr(rdma.Address, "is_loopback", False)
    monkeypatch.setattr(port_mapper, "RETRY_DELAYS", (0.05, PATIENCE))


def listen(stack, **settings):
    return stack.enter_context(rdma.listen("iwarp://127.0.0.1:0", backend="soft", **settings))


def connect(stack, port, **settings):
    pool, url = stack.enter_context(ThreadPoolExecutor()), f"iwarp://127.0.0.1:{port}"
    return pool.submit(rdma.connect, url, backend="soft", timeout=PATIENCE, **settings)


def vacant_port(stack):
    sock = stack.enter_context(socket.socket())
    sock.bind(("127.0.0.1", 0))
    return sock.getsockname()[1]


@pytest.mark.parametrize("source", [None, "127.0.0.2"])
@pytest.mark.parametrize("plain_port", ["closed", "silent"])
def test_a_client_goes_to_the_port_that_it_is_told(stack, mapper, far, plain_port, source):
    listener = listen(stack)
    silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    port = vacant_port(stack) if plain_port == "closed" else silent.getsockname()[1]
    connecting = connect(stack, port, source=source)
    lost, (data, client) = mapper.recv(100), mapper.recvfrom(100)
    assert data == lost and decode(data).server_port == port
    accept = decode(data)._replace(kind=Kind.ACCEPT, server_port=listener.port)
    mapper.sendto(accept._replace(handle=bytes(8), server_port=1).encode(), client)
    mapper.sendto(b"noise", client)
    mapper.sendto(accept.encode(), client)
    assert decode(mapper.recv(100)) == accept._replace(kind=Kind.ACK)
    with listener.accept(PATIENCE) as server, connecting.result() as conn:
        assert (conn.peer_address.port, conn.local_address) == (port, server.peer_address)
        assert conn.local_address.host == (source or "127.0.0.1")


@pytest.mark.parametrize("answer", [Kind.REJECT, Kind.ACCEPT, "silence", "no mapper"])
def test_with_no_other_port_to_try_the_refusal_stands(stack, mapper, far, monkeypatch, answer):
    if answer == "silence":
        monkeypatch.setattr(port_mapper, "RETRY_DELAYS", (0.01, 0.01))
    elif answer == "no mapper":
        mapper.close()
    connecting = connect(stack, vacant_port(stack))
    if isinstance(answer, Kind):
        data, client = mapper.recvfrom(100)
        mapper.sendto(decode(data)._replace(kind=answer).encode(), client)
    with pytest.raises(rdma.Refused, match="nobody listens"):
        connecting.result()


def test_a_listener_that_is_slow_to_accept_keeps_its_client(stack, mapper, far, monkeypatch):
    monkeypatch.setattr(connector, "ASK_MAPPER_AFTER", 0)
    listener = listen(stack)
    connecting = connect(stack, listener.port)
    data, client = mapper.recvfrom(100)
    mapper.sendto(decode(data)._replace(kind=Kind.ACCEPT).encode(), client)
    while decode(mapper.recv(100)).kind is not Kind.ACK:
        pass
    with listener.accept(PATIENCE), connecting.result():
        assert listener.stats.failed == 0


def test_listeners_share_the_port_and_answer_only_requests(stack, mapper, far):
    address = mapper.getsockname()
    mapper.close()
    first, second = listen(stack), listen(stack)
    client = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    client.settimeout(PATIENCE)
    client.connect(address)
    for listener in (second, first):
        for data in (ITS_ACK, ITS_ACCEPT, ITS_REQUEST[:47], b"", ITS_REQUEST):
            client.send(data)
        assert client.recv(100) == OUR_ACCEPT
        listener.close()
    client.send(ITS_REQUEST)
    with pytest.raises(ConnectionRefusedError):
        client.recv(100)


@pytest.mark.parametrize("why", ["loopback", "turned off"])
def test_no_mapper_is_asked_or_offered(stack, mapper, request, why):
    settings = {"iwarp": {"port_mapper": why == "loopback"}}
    if why != "loopback":
        request.getfixturevalue("far")
    with pytest.raises(rdma.Refused):
        connect(stack, vacant_port(stack), **settings).result()
    assert not select.select([mapper], [], [], 0)[0]
    address = mapper.getsockname()
    mapper.close()
    listen(stack, **settings)
    stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(address)


def test_doctor_says_who_answers(mapper):
    assert "another program has UDP" in port_mapper.diagnose(True).message
    mapper.close()
    assert "listeners answer" in port_mapper.diagnose(True).message
    assert port_mapper.diagnose(False).level == "warning"
