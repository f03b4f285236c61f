"""The entry point. The backend is imported only when it is asked for."""

from rdmacm_core.transport import Address, BackendSpec, Plugin, Transport, hookimpl
from rdmacm_shm.config import ShmConfig


def _soft() -> Transport:
    from rdmacm_shm.transport import SharedMemory

    return SharedMemory()


def _parse_path(text: str) -> Address | None:
    if not text.startswith("/"):
        return None
    if text.rpartition("/")[2] in ("", ".", ".."):
        raise ValueError("it names a folder; add a name for the socket, as in shm:///run/app/rdma")
    return Address(text, opaque=True)


@hookimpl
def rdmacm_plugin() -> Plugin:
    return Plugin(
        name="shm",
        contract_version=1,
        settings=ShmConfig,
        backends=[BackendSpec("soft", _soft, default_rank=80, same_host=True)],
        parse_address=_parse_path,
    )
