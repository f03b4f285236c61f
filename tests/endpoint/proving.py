"""The secret's proofs, written out from docs/internals/handshake.md and spoken by a bare id."""

import hashlib
import hmac
import os
import struct

ACCEPT, REJECT, UNAVAILABLE, UNAUTHORIZED, CHALLENGE, UNKNOWN = 2, 3, 4, 5, 6, 7
REQUEST, KNOCK, PING, RESPONSE, FOLLOW, JOIN = 8, 9, 10, 11, 12, 13
PROBE_TARGET, PROVEN, PATHS = 8, 32, 64


def mac(key, label, data):
    return hmac.new(key, f"rdmacm 2 {label}\0".encode() + data, hashlib.sha256).digest()


def head(kind, features, length):
    sizes = (4160).to_bytes(3) + (1 << 30).to_bytes(5)
    return b"\xd2\x4d" + struct.pack("!BBBBH", 2, kind, features, length, 32) + sizes


def request(key, data=b"", kind=REQUEST, nonce=None, features=3):
    covered = head(kind, features | PROVEN, len(data)) + (nonce or os.urandom(8)) + data
    return covered + mac(key, "request", covered)[:8]


def masked(next_key, text):
    mask = hashlib.shake_256(b"rdmacm 2 mask\0" + next_key).digest(len(text))
    return bytes(a ^ b for a, b in zip(text, mask, strict=True))


def reply(key, asked, data=b"", kind=ACCEPT):
    nonce = os.urandom(16)
    next_key = mac(key, "exchange", asked + nonce)
    covered = head(kind, 3 | PROVEN, len(data)) + nonce + masked(next_key, data)
    return covered + mac(key, "reply", asked + covered)[:16]


class Opened:
    """A reply that has no paths, once its proof has been checked."""

    def __init__(self, key, asked, answer):
        length = answer[5]
        end = 32 + length + 12 * bool(answer[4] & PROBE_TARGET)
        self.kind = answer[3] & 15
        self.next_key = mac(key, "exchange", asked + answer[16:32])
        proofs = mac(key, "reply", asked + answer[:end])
        assert answer[end : end + 16] == proofs[:16]
        self.proof, self.commit = proofs[:16], proofs[16:]
        self.data = masked(self.next_key, answer[32 : 32 + length])
