"""Numbered, checksummed messages, and the two ends of a conversation made of them."""

import random
import struct
import threading
import time
import zlib
from contextlib import ExitStack, contextmanager, suppress

import rdmacm_core as rdma

HEADER = struct.Struct("!QQBI")  # conversation, number, what is asked, CRC of the body
REPLY, SILENCE, SHARE = range(3)
NOISE = random.Random(0).randbytes(1 << 20)
SHARED = NOISE[: 1 << 18]


class Violation(Exception):
    """A promise was broken."""


class Conversation:
    """One end. `watch` times each of its calls."""

    def __init__(self, connection, identity, rng, options, watch):
        self.connection, self.identity, self.rng, self.options = connection, identity, rng, options
        self.watch = watch
        self.sent = self.received = self.bytes = self.cancelled = 0

    def timeout(self):
        """Mostly ample, and now and then so short that the call is cancelled half-way."""
        short = self.rng.random() < 0.1
        return self.rng.choice([0, 0.0002, 0.002]) if short else self.options.patience

    def send(self, ask):
        """A send that times out is repeated with another body, so one that got through shows."""
        for timeout in self.timeout(), self.options.patience:
            size = min(int(2 ** self.rng.uniform(0, 20)), self.options.largest)
            body = memoryview(NOISE)[(at := self.rng.randrange(len(NOISE) - size + 1)) : at + size]
            try:
                return self.send_body(ask, body, timeout)
            except rdma.Timeout:
                self.cancelled += 1
                if timeout == self.options.patience:
                    raise

    def send_body(self, ask, body, timeout):
        header = HEADER.pack(self.identity, self.sent, ask, zlib.crc32(body))
        with self.watch("send", timeout):
            self.connection.send([header, body], timeout=timeout)
        self.sent += 1

    def receive(self):
        while True:
            timeout = self.timeout()
            try:
                with self.watch("recv", timeout):
                    message = memoryview(self.connection.recv(timeout=timeout))
                break
            except rdma.Timeout:
                self.cancelled += 1
                if timeout == self.options.patience:
                    raise
        if len(message) < HEADER.size:
            raise Violation(f"a message of only {len(message)} bytes came")
        identity, number, ask, checksum = HEADER.unpack_from(message)
        body = message[HEADER.size :]
        if (identity, number) != (self.identity, self.received):
            due = f"message {self.received} of {self.identity:x}"
            raise Violation(f"message {number} of {identity:x} came in place of {due}")
        if checksum != zlib.crc32(body):
            raise Violation(f"message {number} of {identity:x} ({len(body)} bytes) is damaged")
        self.received += 1
        self.bytes += len(message)
        return ask, body

    def answer(self, one_sided):
        """The server's part. It returns when the connection has ended and is drained."""
        with suppress(rdma.ConnectionClosed), ExitStack() as regions:
            while True:
                ask, _ = self.receive()
                with suppress(rdma.ConnectionClosed):  # Messages received are still to be read.
                    if ask == REPLY:
                        self.send(SILENCE)
                    elif ask == SHARE and one_sided:
                        regions.close()
                        region = self.connection.register(bytearray(SHARED), access="rw")
                        token = self.connection.export(regions.enter_context(region))
                        self.send_body(SILENCE, token.to_bytes(), self.options.patience)

    def lead(self, one_sided):
        """The client's part. It ends with messages that only `close` can vouch for."""
        for _ in range(self.rng.randrange(30)):
            if one_sided and self.rng.random() < 0.05:
                self.send(SHARE)
                self.read_and_write(rdma.RemoteRegion.from_bytes(self.receive()[1]))
                continue
            asks = [self.rng.choice([REPLY, SILENCE]) for _ in range(self.rng.randint(1, 8))]
            for ask in asks:
                self.send(ask)
            for _ in range(asks.count(REPLY)):
                self.receive()
        for _ in range(self.rng.randrange(5)):
            self.send(SILENCE)

    def read_and_write(self, remote):
        size = self.rng.randint(1, min(len(SHARED), self.options.largest))
        fresh = NOISE[-size:]
        memory = bytearray(size) + fresh + bytes(size)
        patience = self.options.patience
        with self.connection.register(memory, access="") as local:
            for call, part in enumerate(("read", "write", "read")):
                with self.watch(part, patience):
                    piece = local[call * size : (call + 1) * size]
                    getattr(self.connection, part)(piece, remote[:size], timeout=patience)
        if memory != SHARED[:size] + fresh + fresh:
            raise Violation(f"a READ or WRITE of {size} bytes is damaged")
        self.bytes += 3 * size


class Deadlines:
    """Notices a call that outstays its timeout, even one that never returns."""

    def __init__(self, slack):
        self._slack = slack
        self._calls = {}
        self._late = []

    @contextmanager
    def __call__(self, name, timeout):
        key = threading.get_ident()
        self._calls[key] = call = name, timeout, time.monotonic()
        try:
            yield
        finally:
            del self._calls[key]
            self._late += self._overdue([call])

    def take_late(self):
        late, self._late = self._late, []
        return late + self._overdue(list(self._calls.values()))

    def _overdue(self, calls):
        now = time.monotonic()
        return [
            f"{name} with a timeout of {timeout:g} s took {now - start:.1f} s"
            for name, timeout, start in calls
            if now - start > timeout + self._slack
        ]
