"""The side of a language model that generates from KV caches: python decode.py [URL]

One loop, with no threads, pulls caches from three prefill processes that listen at URL. One of them
is killed. That costs its own request a second try, and the others nothing.
"""

import json
import sys
from collections import deque
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np
from prefill import BLOCK_WORDS, LAYERS

import rdmacm_core as rdma

PREFILLS, REQUESTS, BLOCKS_EACH, DOOMED = 3, 9, 32, 4


def start_prefill(url: str) -> Popen:
    command = [sys.executable, Path(__file__).with_name("prefill.py"), url]
    return Popen(command, stdin=PIPE, stdout=PIPE, text=True)


def main(agent: rdma.Agent, url: str = "rdma://127.0.0.1:0") -> None:
    prefills = [start_prefill(url) for _ in range(PREFILLS)]
    cache = np.zeros((REQUESTS, LAYERS, BLOCKS_EACH, BLOCK_WORDS), np.int32)
    layers = [[agent.register(layer) for layer in request] for request in cache]
    waiting, pulling, doomed = deque(range(REQUESTS)), {}, {DOOMED}
    while waiting or pulling:
        if waiting:
            request = waiting.popleft()
            prefill = prefills[request % PREFILLS]
            print([request, BLOCKS_EACH], file=prefill.stdin, flush=True)  # Or by HTTP.
            blocks, ticket = json.loads(prefill.stdout.readline())
            if request in doomed:
                doomed.remove(request)
                prefill.kill()
                prefill.communicate()
                prefills[request % PREFILLS] = start_prefill(url)
            handle = rdma.Handle.from_bytes(bytes.fromhex(ticket))
            size = len(handle) // LAYERS
            theirs = [handle[layer * size :][:size] for layer in range(LAYERS)]
            spans = np.array([(*pair, 1) for pair in enumerate(blocks)]) * cache[0, 0, 0].nbytes
            transfer = agent.start_read(layers[request], theirs, spans, notify=b"%d" % request)
            pulling[transfer] = request
        agent.poll(0.002)  # A real model would take a step instead.
        for transfer in agent.finished():
            request = pulling.pop(transfer)
            try:
                transfer.wait()  # It has ended, so this only raises its error.
            except rdma.RdmaError as error:
                print(f"request {request}: trying again after {type(error).__name__}")
                waiting.append(request)
                continue
            intact = (cache[request] == 1000 * request + np.arange(BLOCKS_EACH)[:, None]).all()
            print(f"request {request}: {'decoded' if intact else 'CORRUPT'}")
    for prefill in prefills:
        prefill.communicate()


if __name__ == "__main__":
    with rdma.Agent() as agent:
        main(agent, *sys.argv[1:])
