"""Serves the blocks of one array to any number of clients: python server.py URL

The array is registered once. After a client has its token, the server's Python code plays no part
in a fetch: the device, or the soft backend's native thread, answers each READ.
"""

import json
import sys
import threading
from contextlib import suppress

import numpy as np

import rdmacm_core as rdma


def hold(connection: rdma.Connection, region: rdma.Region, blocks: np.ndarray) -> None:
    """Say what there is to read, and keep the connection until the client leaves."""
    with suppress(rdma.ConnectionClosed), connection:
        connection.send(json.dumps({"shape": blocks.shape, "dtype": blocks.dtype.str}).encode())
        connection.send(connection.export(region).to_bytes())
        connection.recv()


def serve(url: str, blocks: np.ndarray) -> None:
    with (
        rdma.Domain() as domain,
        domain.register(blocks, access="r") as region,
        rdma.listen(url, domain=domain) as listener,
    ):
        print("listening on", listener.addresses[0], flush=True)
        while True:
            arguments = listener.accept(), region, blocks
            threading.Thread(target=hold, args=arguments, daemon=True).start()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        serve(sys.argv[1], np.arange(256 * 16 * 64, dtype=np.float32).reshape(256, 16, 64))
