"""The side of a language model that computes KV caches: python prefill.py URL

It serves one decode side at a time. For each request it fills some blocks and names them, and the
decode side pulls them with no help from this code. A release says that they may be used again.
"""

import json
import sys
from contextlib import suppress

import numpy as np

import rdmacm_core as rdma

LAYERS, BLOCKS, BLOCK_WORDS = 8, 512, 4096


def serve(connection: rdma.Connection, cache: np.ndarray) -> None:
    regions = [connection.register(layer, access="r") for layer in cache]
    tokens = [connection.export(region).to_bytes().hex() for region in regions]
    connection.send(json.dumps(tokens).encode())
    free, held = list(range(BLOCKS)), {}
    while True:
        message = json.loads(connection.recv())
        if "release" in message:
            free += held.pop(message["release"])
            continue
        request = message["prefill"]
        blocks = held[request] = [free.pop() for _ in range(message["blocks"])]
        for position, block in enumerate(blocks):
            cache[:, block] = 1000 * request + position  # A model would run here.
        connection.send(json.dumps({"request": request, "blocks": blocks}).encode())


def main(url: str) -> None:
    cache = np.zeros((LAYERS, BLOCKS, BLOCK_WORDS), np.int32)
    with rdma.listen(url) as listener:
        print("listening on", listener.addresses[0], flush=True)
        while True:
            with suppress(rdma.ConnectionClosed), listener.accept() as connection:
                serve(connection, cache)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main(sys.argv[1])
