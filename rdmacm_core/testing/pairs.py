"""A connected pair of endpoints for an application's own tests."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import rdmacm_core as rdma
from rdmacm_core.config import resolve

_GOODBYE = 0.5  # Seconds. Only a pair with a fault, or with a send that is stuck, needs them all.


@contextmanager
def connected_pair(
    url: str = "rdma://127.0.0.1:0", **settings: Any
) -> Iterator[tuple[rdma.Connection, rdma.Connection]]:
    """Yield a client's connection and the server's, and end both on exit without raising.

    The settings apply to both. Entering raises what `listen` or `connect` does.
    """
    config = resolve(url, None, settings)
    with ExitStack() as stack:
        with ThreadPoolExecutor(1) as pool, rdma.listen(config) as listener:
            accepting = pool.submit(listener.accept, timeout=config.connect_timeout)
            client = rdma.connect(str(listener.addresses[0]), config=config)
            stack.callback(client.abort)
            server = accepting.result()
            stack.callback(server.abort)
        yield client, server
        # After an abort alone, the other end might log a warning first.
        with suppress(rdma.RdmaError):
            client.close(_GOODBYE)
