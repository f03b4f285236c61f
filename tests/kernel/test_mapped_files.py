"""A mapped file that is registered for our own requests alone."""

import mmap

from rdmacm_core.testing.side import pattern, same
from tests.kernel.fakes import on


@on("mlx5-roce", "irdma")
def test_a_mapped_file_that_peers_cannot_reach_is_written_from(adapter, tmp_path):
    (tmp_path / "weights").write_bytes(pattern(5000))
    with open(tmp_path / "weights", "r+b") as file:
        weights = mmap.mmap(file.fileno(), 0)
    client, server = adapter.connections()
    remote = server.export(server.register(landing := bytearray(5000), "w"))
    client.write(client.register(weights), remote)
    client.flush()
    assert same(landing, pattern(5000))
