"""Checked messages and transfers in both directions, on one end of a connection.

As a program, `python -m tests.rails.traffic listen|connect URL...` answers "status" and "finish".
"""

import itertools
import json
import os
import queue
import random
import struct
import sys
import threading
import traceback

import rdmacm_core as rdma

PATIENCE = 60
BLOCK = 1 << 20
NOISE = random.Random(0).randbytes(3 * BLOCK)
HEAD = struct.Struct("!cQ")
SIZES = [0, 10, 10, 500, 5000, 40_000, 300_000]


def noise(number, size):
    start = number * 7919 % BLOCK
    return NOISE[start : start + size]


def message(number):
    return HEAD.pack(b"m", number) + noise(number, SIZES[number % len(SIZES)])


class Traffic:
    """In each round of transfers we WRITE a block, the peer checks and refills it, and we READ it.

    So a WRITE that lands late spoils what is read, or what the next round has written.
    """

    def __init__(self, conn):
        self.conn = conn
        self.messages = self.rounds = 0
        self.errors = []
        self._stopping = False
        self._replies = queue.SimpleQueue()
        self._shared, self._own = bytearray(BLOCK), bytearray(BLOCK)
        self._local = conn.register(self._own)
        token = conn.export(conn.register(self._shared, "rw")).to_bytes()
        conn.send(HEAD.pack(b"t", 0) + token, PATIENCE)
        self.peer_stopped = False
        self._threads = [self._start(work) for work in (self._receive, self._send, self._transfer)]

    def stop(self):
        """Send no more, and tell the peer how many messages there were."""
        self._stopping = True
        for thread in self._threads[1:]:
            thread.join()
        self.conn.send(HEAD.pack(b"e", self._sent), PATIENCE)

    def finish(self):
        """Wait until the peer has stopped too."""
        self._threads[0].join()
        assert self.peer_stopped and not self.errors, self.errors

    def _start(self, work):
        def run():
            try:
                work()
            except Exception:
                self.errors.append(traceback.format_exc())

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def _send(self):
        self._sent = 0
        while not self._stopping:
            self.conn.send(message(self._sent), PATIENCE)
            self._sent += 1

    def _transfer(self):
        remote = rdma.RemoteRegion.from_bytes(self._replies.get(timeout=PATIENCE))
        for number in itertools.count(step=2):
            self._own[:] = noise(number, BLOCK)
            self.conn.start_write(self._local, remote, notify=HEAD.pack(b"w", number)).wait(
                PATIENCE
            )
            assert self._replies.get(timeout=PATIENCE) == number
            self.conn.read(self._local, remote, PATIENCE)
            assert self._own == noise(number + 1, BLOCK), f"round {number} read wrong bytes"
            self.rounds += 1
            if self._stopping:
                return

    def _receive(self):
        stopped = False
        while not (stopped and self.peer_stopped):
            data = self.conn.recv(PATIENCE)
            kind, number = HEAD.unpack_from(data)
            if kind == b"m":
                assert data == message(self.messages), f"{number} came for {self.messages}"
                self.messages += 1
            elif kind == b"w":
                assert self._shared == noise(number, BLOCK), f"round {number} wrote wrong bytes"
                self._shared[:] = noise(number + 1, BLOCK)
                self._answer(b"r", number)
            elif kind == b"e":
                assert number == self.messages
                self.peer_stopped = True
                self.conn.send(HEAD.pack(b"f", 0), PATIENCE)
            elif kind == b"f":
                stopped = True
            else:
                self._replies.put(number if kind == b"r" else data[HEAD.size :])

    def _answer(self, kind, number):
        """From another thread, since two readers that both wait to send would wait for ever."""
        self._start(lambda: self.conn.send(HEAD.pack(kind, number), PATIENCE))


def status(traffic):
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {
        "up": [
            [rail.local_address.host, rail.peer_address.host]
            for rail in traffic.conn.rails
            if rail.up
        ],
        "messages": traffic.messages,
        "rounds": traffic.rounds,
        "errors": traffic.errors,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "resident": resident,
    }


def main(role, *urls):
    config = rdma.EndpointConfig(address=urls, rails=2, retry_backoff_max=0.1, receive_limit="1MiB")
    if role == "listen":
        listener = rdma.listen(config)
        print("null", flush=True)
        traffic = Traffic(listener.accept(PATIENCE))
    else:
        traffic = Traffic(rdma.connect(config))
    for line in sys.stdin:
        if line.strip() == "finish":
            traffic.stop()
            traffic.finish()
        print(json.dumps(status(traffic)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
