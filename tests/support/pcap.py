"""Reads classic pcap files."""

import struct
from pathlib import Path

CAPTURES = Path(__file__).parents[1] / "fixtures" / "captures"

_MAGICS = (0xA1B2C3D4, 0xA1B23C4D)  # Timestamps in microseconds, and in nanoseconds.


def read_frames(path):
    """Every frame in the file, from its link-layer header on."""
    data = Path(path).read_bytes()
    order = "<" if int.from_bytes(data[:4], "little") in _MAGICS else ">"
    assert struct.unpack_from(order + "I", data)[0] in _MAGICS, f"{path} is not a pcap file"
    frames, offset = [], 24
    while offset < len(data):
        (length,) = struct.unpack_from(order + "I", data, offset + 8)
        frames.append(data[offset + 16 : offset + 16 + length])
        offset += 16 + length
    return frames


def udp_payload(frame):
    """What an Ethernet frame carries in UDP, over IPv4 or IPv6."""
    udp = 14 + (40 if frame[12:14] == b"\x86\xdd" else (frame[14] & 0xF) * 4)
    (length,) = struct.unpack_from("!H", frame, udp + 4)
    return frame[udp + 8 : udp + length]
