"""The entry point. Each backend is imported only when it is asked for."""

from rdmacm_core.transport import BackendSpec, Plugin, Transport, hookimpl
from rdmacm_ib.addresses import parse_address
from rdmacm_ib.config import IbConfig


def _kernel() -> Transport:
    from rdmacm_ib.kernel import KernelIb

    return KernelIb()


def _soft() -> Transport:
    from rdmacm_ib.soft import SoftIb

    return SoftIb()


@hookimpl
def rdmacm_plugin() -> Plugin:
    return Plugin(
        name="ib",
        contract_version=1,
        settings=IbConfig,
        parse_address=parse_address,
        backends=[BackendSpec("kernel", _kernel, default_rank=10), BackendSpec("soft", _soft)],
    )
