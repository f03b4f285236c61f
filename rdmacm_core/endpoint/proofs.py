"""How the two ends prove that they hold one key. docs/internals/handshake.md has the construction.

- The key is the user's secret, or one that an earlier exchange gave: that is how a response, an
  attempt on a suggested path and a further rail are tied to what came before.
- A request's proof can be played again, so it only keeps strangers away. The reply's proof covers
  the client's nonce, and the commit's covers the listener's, so those two cannot.
- Each use of a key has a label of its own, so that nothing can be reflected.
- There is no I/O here, and no key appears in a repr or an error.
"""

import functools
import hashlib
import hmac
import os
from collections.abc import Iterable
from typing import Self

from rdmacm_core.endpoint.greeting import (
    PROOF_SIZE,
    PROVEN,
    REPLY_NONCE_SIZE,
    REQUEST_PROOF_SIZE,
    Greeting,
    Kind,
)

_PROVEN_REPLIES = Kind.ACCEPT, Kind.REJECT, Kind.CHALLENGE


class BadProof(Exception):
    """The peer has not shown that it holds the key."""


@functools.lru_cache(maxsize=32)
def _keyed(key: bytes) -> hmac.HMAC:
    """OpenSSL takes longer to set an HMAC up than a secret may add to connecting."""
    return hmac.new(key, b"rdmacm 2 ", "sha256")


def _mac(key: bytes, label: bytes, data: bytes) -> bytes:
    mac = _keyed(key).copy()
    mac.update(label + b"\0" + data)
    return mac.digest()


class Exchange:
    """One attempt's request, reply and commit, as either end sees them. An empty key is none."""

    reply: Greeting
    """In the clear, once it has been sealed or opened."""
    commit = b""
    """What the client's COMMIT carries, once that is known."""

    def __init__(self, request: Greeting, key: bytes = b"") -> None:
        """A request with a key must have the feature PROVEN."""
        self.request, self.sent, self._key = request, request.encode(), key
        self.proven = bool(key)
        if key:
            covered = self.sent.removesuffix(request.proof)
            self.sent = covered + _mac(key, b"request", covered)[:REQUEST_PROOF_SIZE]

    @functools.cached_property
    def next_key(self) -> bytes:
        """The key of the attempts that carry on from the reply."""
        return _mac(self._key, b"exchange", self.sent + self.reply.nonce)

    # The listener's side

    @classmethod
    def verify(cls, request: Greeting, keys: Iterable[bytes]) -> Self | None:
        """The exchange under the key that proves a request, if one of these does."""
        for key in keys:
            exchange = cls(request, key)
            if hmac.compare_digest(exchange.sent[-REQUEST_PROOF_SIZE:], request.proof):
                return exchange
        return None

    def seal(self, reply: Greeting) -> bytes:
        """The reply as it is sent."""
        proven = self.proven and reply.kind in _PROVEN_REPLIES
        if proven or reply.paths:
            features = reply.features | PROVEN * proven
            reply = reply._replace(features=features, nonce=os.urandom(REPLY_NONCE_SIZE))
        self.reply = reply
        if not proven:
            return reply.encode()
        covered = self._masked(reply).encode()
        return covered + self._prove(covered)

    def take_commit(self, proof: bytes) -> None:
        if not self.proven:
            self.commit = proof
        elif not hmac.compare_digest(proof, self.commit):
            raise BadProof

    # The client's side

    def open(self, reply: Greeting) -> Greeting:
        """The reply in the clear. A refusal has no proof, and is taken at its word."""
        self.reply = reply
        if not self.proven:
            self.commit = os.urandom(PROOF_SIZE)
        elif reply.kind in _PROVEN_REPLIES:
            covered = reply.encode().removesuffix(reply.proof)
            if not hmac.compare_digest(self._prove(covered), reply.proof):
                raise BadProof
            self.reply = self._masked(reply)
        return self.reply

    def _prove(self, reply: bytes) -> bytes:
        proofs = _mac(self._key, b"reply", self.sent + reply)
        self.commit = proofs[PROOF_SIZE:]
        return proofs[:PROOF_SIZE]

    def _masked(self, reply: Greeting) -> Greeting:
        """Whoever plays a recorded request again gets an answer, so it must tell them nothing."""
        if not (text := reply.private_data + reply.paths):
            return reply
        mask = hashlib.shake_256(b"rdmacm 2 mask\0" + self.next_key).digest(len(text))
        text = (int.from_bytes(text) ^ int.from_bytes(mask)).to_bytes(len(text))
        length = len(reply.private_data)
        return reply._replace(private_data=text[:length], paths=text[length:])


class Session:
    """What both ends know of a connection once an attempt has won, for its further rails."""

    def __init__(self, winner: Exchange, rails: int, paths: bytes = b"") -> None:
        self.rails = rails
        """The listener's setting."""
        self.paths = paths
        """The listener's list, as it came to the client."""
        self._winner = winner

    @functools.cached_property
    def key(self) -> bytes:
        """The key under which a rail joins."""
        return _mac(self._winner.next_key, b"join", self._winner.commit)

    @functools.cached_property
    def id(self) -> bytes:
        """What a rail that joins names the connection by."""
        return _mac(self.key, b"id", b"")[:8]
