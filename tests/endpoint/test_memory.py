"""Buffers, regions and spans."""

import mmap
import random

import numpy
import pytest

import rdmacm_core as rdma
from tests.endpoint.scripted import PATIENCE


class Tensor:
    """Offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture
def reader(ends):
    client, server = ends.pair()
    source, copy = random.Random(0).randbytes(1 << 16), bytearray(1 << 16)
    return client, client.register(copy), server.export(server.register(source, "r")), source, copy


@pytest.mark.parametrize("size", [24, 24 << 14])
def test_any_contiguous_buffer_is_sent_and_filled(ends, size):
    client, server = ends.pair()
    data = random.Random(size).randbytes(size)
    mapped = mmap.mmap(-1, size)
    mapped[:] = data
    array = numpy.frombuffer(data, "f4").copy()
    rows, records = array.reshape(2, -1), array.view([("a", "i4"), ("b", "f8")])
    for buffer in (mapped, numpy.frombuffer(data, "u2"), rows, records, Tensor(array)):
        sent = ends.submit(client.send, buffer)
        target = numpy.zeros(size // 8)
        assert server.recv_into(Tensor(target), PATIENCE) == size
        assert target.tobytes() == data
        sent.result()


def test_many_small_and_large_parts_cross_in_any_arrangement(ends):
    client, server = ends.pair()
    draw = random.Random(3)
    for _ in range(10):
        sizes = [
            draw.choice([0, 1, 100, 5000, 20_000, 300_000]) for _ in range(draw.choice([5, 200]))
        ]
        parts = [draw.randbytes(size) for size in sizes]
        draw.shuffle(sizes)
        targets = [bytearray(size) for size in sizes]
        received = ends.submit(server.recv_into, targets, PATIENCE)
        client.send(parts, PATIENCE)
        assert received.result() == sum(sizes)
        assert b"".join(targets) == b"".join(parts)


def test_unfit_buffers_get_clear_errors(ends):
    client, _ = ends.pair()
    with pytest.raises(ValueError, match="strided"):
        client.send(numpy.arange(10)[::2])
    with pytest.raises(TypeError, match="not str"):
        client.send("text")
    with pytest.raises(ValueError, match="read-only"):
        client.recv_into(b"fixed")
    with pytest.raises(ValueError, match="read-only"):
        client.register(b"fixed", "w")
    with pytest.raises(ValueError, match="'rw'"):
        client.register(b"", "x")
    with pytest.raises(ValueError, match="outside a region of 4"):
        client.register(bytearray(4))[:5]
    assert not client.closed


@pytest.mark.parametrize("kind", [list, iter, "i8", "u8", "i4", "u2", "strided"])
def test_spans_come_as_a_list_or_any_integer_array(reader, kind):
    conn, local, remote, source, copy = reader
    spans = [(16 * index, 65_000 - 20 * index, 10) for index in range(3000)]
    if kind == "strided":
        given = numpy.array([*zip(*spans, strict=True)]).T
    else:
        given = numpy.array(spans, kind) if isinstance(kind, str) else kind(spans)
    conn.read_many(local, remote, given, PATIENCE)
    assert all(copy[to : to + 16] == source[at : at + 10] + bytes(6) for to, at, _ in spans)
    assert conn.stats.bytes_read == 30_000


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        ([(0, 0, 1), (65_536, 0, 1)], "span 1 ends at byte 65537 of a local"),
        ([(0, 2**62, 2**30)], "span 0 ends"),
        ([(0, 0, 1), (0, -1, 1)], "span 1 has a negative"),
        ([(0, 0), (0, 0, 0, 0)], "three numbers"),
        ([(0, 0, 1.5)], "integers"),
        (numpy.ones((2, 3)), "format 'd'"),
        (numpy.ones((3, 2), "i8"), "shape"),
        (numpy.ones((1, 3), ">i8"), "format"),
        (numpy.full((1, 3), 2**63, "u8"), "integers"),
    ],
)
def test_bad_spans_move_nothing(reader, spans, cause):
    conn, local, remote, _, copy = reader
    with pytest.raises(rdma.InvalidArgument, match=cause):
        conn.read_many(local, remote, spans)
    conn.flush(PATIENCE)
    assert not any(copy)


def test_a_region_serves_only_its_own_connection(ends, reader):
    _, local, remote, _, _ = reader
    with pytest.raises(rdma.InvalidArgument, match="Domain"):
        ends.pair()[0].read(local, remote)


@pytest.mark.parametrize("side", [{"client": {"initiator_depth": 0}}, {"responder_resources": 0}])
def test_a_depth_of_zero_turns_reads_off_and_nothing_else(ends, side):
    client, server = ends.pair(**side)
    with pytest.raises(rdma.Unsupported, match="allows no READ"):
        client.read(client.register(bytearray(1)), server.export(server.register(b"x", "r")))
    client.send(b"x")
    client.close()
    assert server.recv(PATIENCE) == b"x"


def test_recv_size_and_depth_shape_the_flow(ends):
    client, server = ends.pair(recv_size=256, recv_depth=2, receive_limit=1)
    sent = 0
    with pytest.raises(TimeoutError):
        while sent < 10:
            client.send(bytes(240), 0.2)
            sent += 1
    assert (sent, client.stats.credit_waits) == (2, 1)
    assert [len(server.recv(PATIENCE)) for _ in range(2)] == [240, 240]
    ends.submit(client.send, bytes(20_000))
    assert len(server.recv(PATIENCE)) == 20_000


@pytest.mark.parametrize("framing", ["message", "raw"])
@pytest.mark.parametrize("recv_size", [1024, 1 << 20])
def test_a_message_is_a_bytearray_that_outlasts_its_receive_slot(ends, framing, recv_size):
    settings = {"framing": framing, "recv_size": recv_size, "recv_depth": 2}
    client, server = ends.pair(settings, **settings)
    messages = []
    for number in range(30):
        client.send(bytes([number]) * 100)
        messages.append(server.recv(PATIENCE))
    assert {type(message) for message in messages} == {bytearray}
    assert messages == [bytes([number]) * 100 for number in range(30)]
