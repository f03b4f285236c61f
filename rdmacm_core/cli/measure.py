"""The measurements behind `perf` and `demo`: a client's half and a server's half of each.

The client sends an order, which is a task and a size. An empty message ends the task.
"""

import os
import struct
import time
import zlib
from array import array
from collections.abc import Callable
from enum import IntEnum

from rdmacm_core import Connection, ConnectionClosed, RdmaError, RemoteRegion

GREETING = b"rdmacm-perf 1"
MAX_SIZE = 256 << 20
PATIENCE = 30.0
"""How long either side waits for the other's next message, beyond a task's own length."""
MAX_DURATION = 86400

_ORDER = struct.Struct(">BId")
"""Task, size, seconds."""
_RECEIPT = struct.Struct(">QI")
"""Bytes received, and the CRC32 of what the server's buffer holds."""


class Task(IntEnum):
    ECHO = 1
    SINK = 2
    EXPORT = 3
    FINISH = 4


class WrongData(RdmaError):
    pass


def serve(conn: Connection) -> bool:
    """Carry out orders until the client leaves. True if it said that its run is over."""
    while True:
        try:
            order = conn.recv(timeout=PATIENCE)
        except ConnectionClosed:
            return False
        task, size, seconds = _ORDER.unpack(order) if len(order) == _ORDER.size else (0, 0, 0)
        if task == Task.FINISH:
            return True
        if task not in _TASKS or not 0 < size <= MAX_SIZE or not 0 <= seconds <= MAX_DURATION:
            raise WrongData(f"{conn.peer_address} sent something that is not an order")
        _TASKS[task](conn, bytearray(size), seconds + PATIENCE)


def _echo(conn: Connection, buffer: bytearray, timeout: float) -> None:
    while conn.recv_into(buffer, timeout=timeout):
        conn.send(buffer, timeout=timeout)


def _sink(conn: Connection, buffer: bytearray, timeout: float) -> None:
    total = 0
    conn.send(b"", timeout=timeout)
    while size := conn.recv_into(buffer, timeout=timeout):
        total += size
    conn.send(_RECEIPT.pack(total, zlib.crc32(buffer)), timeout=timeout)


def _export(conn: Connection, buffer: bytearray, timeout: float) -> None:
    buffer[:] = os.urandom(len(buffer))
    with conn.register(buffer, access="rw") as region:
        conn.send(conn.export(region).to_bytes(), timeout=timeout)
        conn.recv(timeout=timeout)
    conn.send(_RECEIPT.pack(0, zlib.crc32(buffer)), timeout=timeout)


_TASKS = {Task.ECHO: _echo, Task.SINK: _sink, Task.EXPORT: _export}


def round_trips(conn: Connection, size: int, seconds: float) -> "array[float]":
    """The time of each round trip of a message."""
    sent, echoed = os.urandom(size), bytearray(size)
    times = array("d")
    _order(conn, Task.ECHO, size, seconds)
    clock = time.perf_counter
    deadline = clock() + seconds
    # The first trip is left out, since it waits for the server to set up.
    while (started := clock()) < deadline or len(times) < 2:
        conn.send(sent, timeout=PATIENCE)
        conn.recv_into(echoed, timeout=PATIENCE)
        times.append(clock() - started)
        if echoed != sent:
            raise WrongData("an echoed message differs from the one sent")
    conn.send(b"", timeout=PATIENCE)
    return times[1:]


def send_rate(conn: Connection, size: int, seconds: float) -> float:
    """Bytes a second, counted until the server confirms the last."""
    data = os.urandom(size)
    _order(conn, Task.SINK, size, seconds)
    conn.recv(timeout=PATIENCE)
    started = time.perf_counter()
    total = size * repeat(lambda: conn.send(data, timeout=PATIENCE), seconds)
    receipt = _end_task(conn)
    elapsed = time.perf_counter() - started
    _check("SEND", receipt, total, data)
    return total / elapsed


def write_rate(conn: Connection, size: int, seconds: float) -> float:
    return _one_sided_rate("WRITE", conn.write, conn, size, seconds)


def read_rate(conn: Connection, size: int, seconds: float) -> float:
    return _one_sided_rate("READ", conn.read, conn, size, seconds)


def _one_sided_rate(
    name: str, transfer: Callable[..., object], conn: Connection, size: int, seconds: float
) -> float:
    # Both buffers start out random, so they end up equal only if the data moved.
    data = bytearray(os.urandom(size))
    with conn.register(data) as region:
        _order(conn, Task.EXPORT, size, seconds)
        remote = RemoteRegion.from_bytes(bytes(conn.recv(timeout=PATIENCE)))
        started = time.perf_counter()
        total = size * repeat(lambda: transfer(region, remote, timeout=PATIENCE), seconds)
        conn.flush(timeout=PATIENCE)
        elapsed = time.perf_counter() - started
    _check(name, _end_task(conn), 0, data)
    return total / elapsed


def rates_for(conn: Connection) -> dict[str, Callable[[Connection, int, float], float]]:
    """The ways to move data that this connection's device has."""
    able = conn.capabilities
    ways = (
        ("SEND", send_rate, True),
        ("WRITE", write_rate, able.write),
        ("READ", read_rate, able.read),
    )
    return {name: rate for name, rate, present in ways if present}


def finish(conn: Connection) -> None:
    _order(conn, Task.FINISH, 0, 0)


def repeat(action: Callable[[], object], seconds: float) -> int:
    """Do something for a while, and at least once. Returns how often."""
    deadline = time.perf_counter() + seconds
    count = 0
    while not count or time.perf_counter() < deadline:
        action()
        count += 1
    return count


def _order(conn: Connection, task: Task, size: int, seconds: float) -> None:
    conn.send(_ORDER.pack(task, size, seconds), timeout=PATIENCE)


def _end_task(conn: Connection) -> bytes:
    conn.send(b"", timeout=PATIENCE)
    return bytes(conn.recv(timeout=PATIENCE))


def _check(name: str, receipt: bytes, total: int, data: bytes | bytearray) -> None:
    if receipt != _RECEIPT.pack(total, zlib.crc32(data)):
        raise WrongData(f"after {name}, the server's data differs from the client's")
