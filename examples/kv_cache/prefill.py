"""The side of a language model that computes KV caches. decode.py starts several of these.

For each request on its input it fills some blocks, and answers with their numbers and a handle. The
decode side pulls them with no help from this code, and a notice says that they may be used again.
"""

import json
import sys
import time

import numpy as np

import rdmacm_core as rdma

LAYERS, BLOCKS, BLOCK_WORDS = 8, 256, 4096
LEASE = 30  # Seconds, after which the blocks come back even if the decode side has died.

if __name__ == "__main__":
    with rdma.Agent(sys.argv[1]) as agent:
        cache = np.zeros((LAYERS, BLOCKS, BLOCK_WORDS), np.int32)
        region, free, held = agent.register(cache, "r"), list(range(BLOCKS)), {}
        for request, count in map(json.loads, sys.stdin):
            done = {int(notice.data) for notice in agent.notices()}
            for old, (blocks, handle, expiry) in list(held.items()):
                if old in done or time.monotonic() > expiry:
                    agent.revoke(handle)
                    free += blocks
                    del held[old]
            blocks = [free.pop() for _ in range(count)]
            for position, block in enumerate(blocks):
                cache[:, block] = 1000 * request + position  # A model would run here.
            handle = agent.share(region, ttl=LEASE)
            held[request] = blocks, handle, time.monotonic() + LEASE
            print(json.dumps([blocks, handle.to_bytes().hex()]), flush=True)
