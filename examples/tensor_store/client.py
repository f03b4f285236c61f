"""Fetches blocks from a tensor store with one batched READ: python client.py URL BLOCK..."""

import json
import sys
from collections.abc import Sequence

import numpy as np

import rdmacm_core as rdma


class TensorStore:
    def __init__(self, connection: rdma.Connection) -> None:
        self._connection = connection
        layout = json.loads(bytes(connection.recv(timeout=10)))
        self._count, *self._block_shape = layout["shape"]
        self._dtype = np.dtype(layout["dtype"])
        if self._dtype.hasobject:
            raise ValueError("the store offers Python objects, which cannot be read as bytes")
        self._remote = rdma.RemoteRegion.from_bytes(connection.recv(timeout=10))

    def fetch(self, indices: Sequence[int]) -> np.ndarray:
        """The blocks, in the order asked for. They land straight in the array that is returned."""
        blocks = np.empty((len(indices), *self._block_shape), self._dtype)
        size = self._remote.length // self._count
        spans = np.empty((len(indices), 3), np.int64)  # Local offset, remote offset, length.
        spans[:, 0] = np.arange(len(indices)) * size
        spans[:, 1] = np.asarray(indices) * size
        spans[:, 2] = size
        with self._connection.register(blocks, access="") as region:
            self._connection.read_many(region, self._remote, spans, timeout=10)
        return blocks


def main(url: str, *wanted: str) -> None:
    indices = [int(index) for index in wanted]
    with rdma.connect(url) as connection:
        for index, block in zip(indices, TensorStore(connection).fetch(indices), strict=True):
            print(f"block {index}: {block.shape} from {block.min():.0f} to {block.max():.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
