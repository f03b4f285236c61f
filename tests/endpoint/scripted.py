"""The message protocol written out from docs/internals/protocol.md, spoken through raw framing."""

import os
import struct
import time
from pathlib import Path

import rdmacm_core as rdma

PATIENCE = 30
DATA, BEGIN, MORE, OFFER, ABORT, REVOKED = range(1, 7)
COMMIT, CREDIT, GRANT, WRITTEN, CLOSE, ASK, KEYS, JOINED, RECEIVED, FENCE, FENCED = range(16, 27)


def frame(kind, body=b"", credits=0, word=0, size=0):
    return struct.pack("!QIBxH", size, word, kind, credits) + body


def greeting(nonce=b"12345678", version=2, features=3, credits=32, data=b"", trailer=b""):
    head = b"\xd2\x4d" + struct.pack("!BBBBH", version, 8, features, len(data), credits)
    return head + (4160).to_bytes(3) + (1 << 30).to_bytes(5) + nonce + data + trailer


def dial(ends, listener, **fields):
    address, data = listener.addresses[0], greeting(**fields)
    return ends.keep(rdma.connect(address, framing="raw", private_data=data, timeout=PATIENCE))


def scripted_pair(ends, **settings):
    listener = ends.listen(**settings)
    accepted = ends.submit(listener.accept, PATIENCE)
    peer = dial(ends, listener)
    peer.send(frame(COMMIT))
    return peer, ends.keep(accepted.result())


def next_frame(peer, kind):
    while (message := peer.recv(PATIENCE))[12] != kind:
        pass
    return message


def next_window(peer):
    return rdma.RemoteRegion(*struct.unpack("!QII", next_frame(peer, GRANT)[16:]))


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
