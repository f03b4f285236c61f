"""iWARP written out again in plain Python, as a peer that shares no code with the engine."""

import socket
import struct

from tests.support.pcap import CAPTURES, read_frames

WRITE, READ_REQUEST, READ_RESPONSE, SEND, SEND_INVALIDATE, TERMINATE = 0, 1, 2, 3, 4, 7
SEND_SOLICITED, SEND_SOLICITED_INVALIDATE = 5, 6
PATIENCE = 20


def _table_entry(value):
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


_TABLE = [_table_entry(byte) for byte in range(256)]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _TABLE[(crc ^ byte) & 0xFF]
    return crc ^ 0xFFFFFFFF


def fpdu(segment):
    framed = struct.pack("!H", len(segment)) + segment
    framed += bytes(-len(framed) % 4)
    return framed + struct.pack("<I", crc32c(framed))


def tagged(opcode, stag, offset, payload=b"", last=True):
    return fpdu(struct.pack("!BBIQ", 0x81 | last << 6, 0x40 | opcode, stag, offset) + payload)


def untagged(opcode, queue, msn, payload=b"", offset=0, last=True, ddp=0x01, rdmap=0x40, stag=0):
    header = struct.pack("!BBIIII", ddp | last << 6, rdmap | opcode, stag, queue, msn, offset)
    return fpdu(header + payload)


def read_request(msn, stag, offset, size):
    return untagged(READ_REQUEST, 1, msn, struct.pack("!IQIIQ", 77, 0, size, stag, offset))


def mpa(kind, flags=0x50, revision=2, ird=8, ord=8, data=b""):
    body = struct.pack("!HH", ird, ord) * bool(flags & 0x10) + data
    return b"MPA ID %s Frame" % kind + struct.pack("!BBH", flags, revision, len(body)) + body


def split_fpdus(stream):
    frames = []
    while stream:
        size = (int.from_bytes(stream[:2]) + 5 & ~3) + 4
        frames.append(stream[:size])
        stream = stream[size:]
    return frames


def captured_streams(name):
    """The bytes that the active and the passive side sent in one of Linux's captures."""
    streams = {2: b"", 3: b""}
    for frame in read_frames(CAPTURES / name):
        tcp = 14 + (frame[14] & 0xF) * 4
        streams[frame[29]] += frame[
            tcp + (frame[tcp + 12] >> 4) * 4 : 14 + int.from_bytes(frame[16:18])
        ]
    return streams[2], streams[3]


def split_mpa(stream):
    size = 20 + int.from_bytes(stream[18:20])
    return stream[:size], stream[size:]


class Peer:
    def __init__(self, sock):
        self.sock = sock
        sock.settimeout(PATIENCE)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send = sock.sendall

    def read(self, size):
        data = b""
        while len(data) < size:
            chunk = self.sock.recv(size - len(data))
            assert chunk, f"the stream ended after {len(data)} of {size} bytes"
            data += chunk
        return data

    def read_mpa(self):
        header = self.read(20)
        return header + self.read(int.from_bytes(header[18:]))

    def read_fpdu(self):
        length = self.read(2)
        return length + self.read((int.from_bytes(length) + 5 & ~3) + 2)

    def read_terminate(self):
        """Its layer, error type and code."""
        while (frame := self.read_fpdu())[3] & 0xF != TERMINATE:
            pass
        assert frame == fpdu(frame[2 : 2 + int.from_bytes(frame[:2])]), "its CRC is wrong"
        return int.from_bytes(frame[20:22])

    def at_end(self):
        try:
            return self.sock.recv(1) == b""
        except ConnectionResetError:
            return True
