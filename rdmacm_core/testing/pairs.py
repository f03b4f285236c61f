"""A connected pair of endpoints for an application's own tests."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import rdmacm_core as rdma
from rdmacm_core.config import resolve


@contextmanager
def connected_pair(
    url: str = "rdma://127.0.0.1:0", **settings: Any
) -> Iterator[tuple[rdma.Connection, rdma.Connection]]:
    """A client's connection and the server's, aborted on exit. The settings apply to both."""
    config = resolve(url, None, settings)
    with ExitStack() as stack:
        with ThreadPoolExecutor(1) as pool, rdma.listen(config) as listener:
            accepting = pool.submit(listener.accept, timeout=config.connect_timeout)
            client = rdma.connect(str(listener.addresses[0]), config=config)
            stack.callback(client.abort)
            server = accepting.result()
            stack.callback(server.abort)
        yield client, server
