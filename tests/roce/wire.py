"""RoCEv2 packets made and checked with struct and zlib alone, to hold the engine against."""

import socket
import struct
import zlib
from typing import NamedTuple

from rdmacm_core.verbs import AhAttr, QpType
from tests.ib.engine.rig import WAIT, loopback_host

SEND_FIRST, SEND_MIDDLE, SEND_LAST, SEND_ONLY = 0x00, 0x01, 0x02, 0x04
WRITE_FIRST, WRITE_LAST, WRITE_ONLY = 0x06, 0x08, 0x0A
READ_REQUEST, READ_FIRST, READ_MIDDLE, READ_LAST, READ_ONLY = range(0x0C, 0x11)
ACK, ATOMIC_ACK, FETCH_ADD = 0x11, 0x12, 0x14
SEND_ONLY_WITH_INVALIDATE, UC, CNP, POLL, REPORT, GONE = 0x17, 0x20, 0x81, 0xDA, 0xDB, 0xDC

ACKED, RNR, SEQUENCE_ERROR, INVALID_REQUEST, ACCESS_ERROR = 0x1F, 0x20, 0x60, 0x61, 0x62
UDP_SEGMENT, UDP_GRO = 103, 104


def icrc(source, destination, packet, ip_id=0, flags=0x4000):
    """Over IPv4, from port 4791 to port 4791."""
    addresses = socket.inet_aton(source) + socket.inet_aton(destination)
    size = 8 + len(packet) + 4
    ip = struct.pack("!BBHHHBBH8s", 0x45, 255, 20 + size, ip_id, flags, 255, 17, 0xFFFF, addresses)
    udp = struct.pack("!4H", 4791, 4791, size, 0xFFFF)
    masked = b"\xff" * 8 + ip + udp + packet[:4] + b"\xff" + packet[5:]
    return zlib.crc32(masked).to_bytes(4, "little")


def aeth(syndrome=ACKED):
    return bytes([syndrome, 0, 0, 0])


def reth(region, length, offset=0):
    return struct.pack("!QII", region.address + offset, region.rkey, length)


def rounds(number, horizon):
    """The header of a POLL or REPORT from the scripted peer."""
    return struct.pack("!III", number, horizon, 0x42)


class Packet(NamedTuple):
    opcode: int
    psn: int
    asks: bool
    rest: bytes


class ScriptedPeer:
    """A bare UDP socket at the other end of one of the engine's connected queue pairs."""

    def __init__(self, fabric, qp_type=QpType.RC, **options):
        self.host = loopback_host()
        self.socket = fabric.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
        self.socket.bind((self.host, 4791))
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        self.socket.settimeout(WAIT)
        self.end = fabric.end(qp_type=qp_type)
        self.engine_host = self.end.adapter.link.address.host
        way = AhAttr(dgid=bytes(10) + b"\xff\xff" + socket.inet_aton(self.host), is_global=True)
        self.end.connect(way, 0x42, **{"mtu": 256, "timeout": 22, **options})

    def send(self, opcode, psn, rest=b"", *, asks=True, **ip):
        pad = -len(rest) % 4
        bth = struct.pack("!BBHII", opcode, pad << 4, 0xFFFF, self.end.qp.qp_num, asks << 31 | psn)
        packet = bth + rest + bytes(pad)
        self.send_raw(packet + icrc(self.host, self.engine_host, packet, **ip))

    def send_raw(self, datagram):
        self.socket.sendto(datagram, (self.engine_host, 4791))

    def receive(self, polls=False):
        """Like any other make, it ignores the engine's polls unless it is told otherwise."""
        while (datagram := self.socket.recv(9000))[0] == POLL and not polls:
            pass
        opcode, flags, _, _, word = struct.unpack_from("!BBHII", datagram)
        rest = datagram[12 : len(datagram) - 4 - (flags >> 4 & 3)]
        return Packet(opcode, word & 0xFFFFFF, bool(word >> 31), rest)

    def receive_until(self, wanted, polls=False):
        """Skip what a probe may have repeated while this thread was not running."""
        while not wanted(packet := self.receive(polls)):
            pass
        return packet

    def answer(self):
        """The PSN and syndrome of the next packet, which must be an ACK or NAK."""
        packet = self.receive()
        assert packet.opcode == ACK
        return packet.psn, packet.rest[0]
