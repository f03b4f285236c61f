"""A peer that is written from the manual alone, and does whatever a test tells it to."""

import ctypes
import fcntl
import mmap
import os
import socket
import struct

PATIENCE = 20
CONTROL, RECORDS = 64 << 10, 512 << 10
WRITTEN, CONSUMED, FAULT = 0, 128, 268
SEND, WRITE, READ, RESPONSE = 1, 2, 3, 4
GREETING = struct.Struct("!8sBBBH256p64p64p")
HEADER = struct.Struct("=IIQII8x")
_ADD_SEALS, _SEAL_SHRINK, _ALLOW_SEALING = 1033, 2, 2


def name_of(address):
    return f"\0rdmacm/listener/{address.host}/{address.port}"


def new_ring(size=CONTROL + RECORDS, sealed=True):
    fd = ctypes.CDLL(None).memfd_create(b"test-ring", _ALLOW_SEALING)
    os.ftruncate(fd, size)
    if sealed:
        fcntl.fcntl(fd, _ADD_SEALS, _SEAL_SHRINK)
    return fd


def greeting(kind=1, source="127.0.0.1", destination="127.0.0.1", depth=4):
    hosts = source.encode(), destination.encode()
    return GREETING.pack(b"rdmashm1", kind, depth, depth, 5000, b"", *hosts)


class Peer:
    def __init__(self, stack, address):
        self.stack, self.written = stack, 0
        self.sock = stack.enter_context(socket.socket(socket.AF_UNIX))
        self.sock.settimeout(PATIENCE)
        self.sock.connect(name_of(address))

    def request(self, data=None, rings=None):
        if rings is None:
            rings = [new_ring()]
            self.ring = self.stack.enter_context(mmap.mmap(rings[0], 0))
        socket.send_fds(self.sock, [data or greeting()], rings)
        for fd in rings:
            os.close(fd)

    def take_answer(self):
        _, (self.their_fd,), _, _ = socket.recv_fds(self.sock, GREETING.size, 1)
        self.stack.callback(os.close, self.their_fd)
        self.their_ring = self.stack.enter_context(mmap.mmap(self.their_fd, 0, prot=mmap.PROT_READ))

    def put(self, kind, payload=b"", address=0, key=0, length=0, size=None):
        record = HEADER.pack(kind, len(payload) if size is None else size, address, key, length)
        self.ring.seek(CONTROL + self.written % RECORDS)
        self.ring.write(record + payload)
        self.written += -(-len(record + payload) // 64) * 64

    def publish(self, written=None):
        self.set_count(WRITTEN, self.written if written is None else written)
        self.sock.send(b"\0")

    def set_count(self, which, value):
        with memoryview(self.ring) as view, view.cast("Q") as counts:
            counts[which // 8] = value  # In one store.

    def at_end(self):
        try:
            while self.sock.recv(1024):
                pass
        except ConnectionResetError:
            pass
        return True
