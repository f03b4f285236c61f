"""The side of a language model that generates from KV caches: python decode.py URL

One loop, with no threads, starts a transfer for each request and goes on with its work. The user of
one request leaves half way through its transfer, and its blocks go straight to the next request.
"""

import json
import select
import sys
from collections import deque

import numpy as np

import rdmacm_core as rdma

LAYERS, BLOCKS, BLOCK_WORDS = 8, 400, 4096
REQUESTS = {1: 8, 2: 384, 3: 384, 4: 8}
"""Each request's number of blocks. Request 3 has to wait for those of request 2."""
ABANDONED = {2}
"""The requests whose users leave, one turn of the loop after the transfer has started."""


class Decoder:
    def __init__(self, connection: rdma.Connection) -> None:
        self.connection = connection
        self.cache = np.zeros((LAYERS, BLOCKS, BLOCK_WORDS), np.int32)
        self.local = [connection.register(layer) for layer in self.cache]
        tokens = json.loads(connection.recv(timeout=10))
        self.remote = [rdma.RemoteRegion.from_bytes(bytes.fromhex(token)) for token in tokens]
        self.free = list(range(BLOCKS))
        self.waiting = deque(REQUESTS)
        self.blocks: dict[int, list[int]] = {}
        self.pulling: dict[rdma.Transfer, int] = {}

    def run(self) -> None:
        while self.waiting or self.blocks:
            while self.waiting and REQUESTS[self.waiting[0]] <= len(self.free):
                self.admit(self.waiting.popleft())
            # It wakes for a message or a finished transfer. A real model would take a step instead.
            select.select([self.connection], [], [], 0.002)
            for transfer, request in list(self.pulling.items()):
                if request in ABANDONED:
                    self.drop(transfer)
            for transfer in self.connection.finished():
                self.decode(transfer)
            while self.connection.poll():
                self.pull(**json.loads(self.connection.recv()))

    def admit(self, request: int) -> None:
        self.blocks[request] = [self.free.pop() for _ in range(REQUESTS[request])]
        self.connection.send(json.dumps({"prefill": request, "blocks": REQUESTS[request]}).encode())

    def pull(self, request: int, blocks: list[int]) -> None:
        """One transfer takes these blocks of every layer, and then releases them by itself."""
        pairs = zip(self.blocks[request], blocks, strict=True)
        spans = np.array([(ours, theirs, 1) for ours, theirs in pairs]) * self.cache[0, 0].nbytes
        transfer = self.connection.start_read(
            self.local, self.remote, spans, notify=release(request)
        )
        self.pulling[transfer] = request

    def decode(self, transfer: rdma.Transfer) -> None:
        transfer.wait()  # It has ended, so this only raises its error.
        request = self.pulling.pop(transfer)
        blocks = self.blocks.pop(request)
        for position, block in enumerate(blocks):
            if (self.cache[:, block] != 1000 * request + position).any():
                raise RuntimeError(f"block {position} of request {request} is corrupt")
        print(f"request {request}: decoded from {len(blocks)} blocks")
        self.free += blocks

    def drop(self, transfer: rdma.Transfer) -> None:
        """Once `cancel` has returned, no late byte can land, so both sides may reuse the blocks."""
        transfer.cancel(timeout=10)
        request = self.pulling.pop(transfer)
        if transfer.cancelled:  # Otherwise it had finished, and has sent its release.
            self.connection.send(release(request))
        blocks = self.blocks.pop(request)
        arrived = np.mean(self.cache[:, blocks, -1] // 1000 == request)
        print(f"request {request}: dropped with {arrived:.0%} of its cache")
        self.free += blocks


def release(request: int) -> bytes:
    return json.dumps({"release": request}).encode()


if __name__ == "__main__":
    with rdma.connect(sys.argv[1]) as connection:
        Decoder(connection).run()
