"""One end of a conversation that runs on the release and on today's code alike.

`peer.py listen URL` prints its address, and `peer.py connect ADDRESS` joins it. Each then plays
the scenes that are named on its input, one a line, and prints the name of each that has passed.
"""

import random
import sys
from contextlib import contextmanager

import rdmacm_core as rdma

PATIENCE = 30
KIB, MIB = 1 << 10, 1 << 20
# Around one slot, the longest run of fragments, a window granted ahead, and the largest window.
EDGES = [4 * KIB + 48, 32 * KIB, 2 * MIB, 4 * MIB]
SIZES = [0, 1, 100_000, *(edge + step for edge in EDGES for step in (-1, 0, 1)), 9 * MIB, 1]
CLOSED_IN_GOOD_ORDER = (
    rdma.PeerClosed if hasattr(rdma.Connection, "close_reason") else rdma.ConnectionClosed
)


def pattern(size):
    return random.Random(size).randbytes(size)


@contextmanager
def raises(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"no {kind.__name__}")


def messages(conn, leads):
    for size in SIZES:
        if leads:
            conn.send(pattern(size), PATIENCE)
        assert conn.recv(PATIENCE) == pattern(size), size
        if not leads:
            conn.send(pattern(size), PATIENCE)


def lists_into_buffers(conn, leads):
    for size in SIZES:
        data = pattern(size)
        if leads:
            conn.send([data[:7], data[7:]], PATIENCE)
        else:
            head, rest = bytearray(3), bytearray(size)
            assert conn.recv_into([head, rest], PATIENCE) == size
            assert (head + rest)[:size] == data, size


def back_pressure(conn, leads):
    """Far more messages than credits, with some that take a window among them."""
    for number in range(2000):
        data = pattern(70_000 + number if number % 100 == 0 else number)
        if leads:
            conn.send(data, PATIENCE)
        else:
            assert conn.recv(PATIENCE) == data, number


def read_and_write(conn, leads):
    memory = bytearray(MIB) if leads else bytearray(pattern(MIB))
    with conn.register(memory, "rw") as region:
        if leads:
            remote = rdma.RemoteRegion.from_bytes(conn.recv(PATIENCE))
            conn.read(region, remote, PATIENCE)
            assert memory == pattern(MIB)
            memory.reverse()
            conn.write(region[:KIB], remote[:KIB], PATIENCE)
            conn.write_many(region, remote, [(KIB, KIB, 1), (KIB + 1, KIB + 1, MIB - KIB - 1)])
            conn.flush(PATIENCE)
            conn.send(b"written")
        else:
            conn.send(conn.export(region).to_bytes())
            assert conn.recv(PATIENCE) == b"written"
            assert memory == pattern(MIB)[::-1]


def close(conn, leads):
    sizes = [10, 10_000, 3 * MIB, 10]
    if leads:
        for size in sizes:
            conn.send(pattern(size), PATIENCE)
        return conn.close()
    assert [conn.recv(PATIENCE) for _ in sizes] == [pattern(size) for size in sizes]
    with raises(CLOSED_IN_GOOD_ORDER):
        conn.recv(PATIENCE)


def abort(conn, leads):
    if leads:
        conn.recv(PATIENCE)
        return conn.abort()
    conn.send(b"now")
    try:
        conn.recv(PATIENCE)
    except rdma.ConnectionClosed as error:
        assert type(error) is rdma.ConnectionClosed
    else:
        raise AssertionError("a message came")


SCENES = [messages, lists_into_buffers, back_pressure, read_and_write, close, abort]


def play(connection):
    for line in sys.stdin:
        name, role = line.split()
        with connection() as conn:
            globals()[name](conn, role == "leads")
        print(name, flush=True)


def listen(url):
    with rdma.listen(url) as listener:
        print(listener.addresses[0], flush=True)

        def accept():
            listener.get_request(PATIENCE).reject(b"not yet")
            request = listener.get_request(PATIENCE)
            return request.accept(request.private_data.upper())

        play(accept)


def connect(address):
    def connection():
        try:
            rdma.connect(address, timeout=PATIENCE)
        except rdma.Rejected as rejected:
            assert rejected.private_data == b"not yet"
        conn = rdma.connect(address, private_data=b"hello", timeout=PATIENCE)
        assert conn.private_data == b"HELLO"
        return conn

    play(connection)


if __name__ == "__main__":
    {"listen": listen, "connect": connect}[sys.argv[1]](sys.argv[2])
