"""The demo's second process. It serves the transport that its argument names, for one client.

It prints each address that it listens on as JSON: first a bare CmId's, then an endpoint's.
"""

import json
import os
import random
import sys
import threading
from collections.abc import Iterator

import rdmacm_core as rdma
from rdmacm_core.cli import measure, rping
from rdmacm_core.config import EndpointConfig
from rdmacm_core.transport.registry import registry


def _tell(**news: object) -> None:
    print(json.dumps(news, default=str), flush=True)


def _local_addresses(name: str, folder: str) -> Iterator[rdma.Address | str]:
    """Places to listen that no other host can reach."""
    # Soft RoCE needs an address to itself, and all of 127/8 is loopback.
    host = ".".join(["127", *(str(random.randint(2, 254)) for _ in range(3))])
    yield rdma.Address(host, transport=name)
    yield rdma.Address("127.0.0.1", transport=name)
    if registry.plugin(name).parse_address:
        yield f"{name}://{folder}/{name}"


def _find_place(name: str, folder: str) -> EndpointConfig | None:
    reasons = []
    for address in _local_addresses(name, folder):
        try:
            config = EndpointConfig(address=address)
            rdma.listen(config).close()
        except rdma.RdmaError as error:
            reasons.append(str(error))
        else:
            return config
    _tell(skipped=reasons[0])
    return None


def _serve(name: str, folder: str) -> None:
    if (config := _find_place(name, folder)) is None:
        return
    with rping.answer(config, measure.PATIENCE, lambda address: _tell(address=address)) as link:
        link.await_disconnect(measure.PATIENCE)
    with rdma.listen(config) as listener:
        _tell(address=listener.addresses[0])
        with listener.accept(timeout=measure.PATIENCE) as conn:
            measure.serve(conn)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        _serve(*sys.argv[1:])
    except rdma.RdmaError as error:
        _tell(error=error)
