"""The entry point. Each backend is imported only when it is asked for."""

from rdmacm_core.transport import BackendSpec, Plugin, Transport, hookimpl
from rdmacm_roce.config import RoceConfig


def _kernel() -> Transport:
    from rdmacm_roce.kernel import KernelRoce

    return KernelRoce()


def _soft() -> Transport:
    from rdmacm_roce.soft import SoftRoce

    return SoftRoce()


@hookimpl
def rdmacm_plugin() -> Plugin:
    return Plugin(
        name="roce",
        contract_version=1,
        settings=RoceConfig,
        backends=[BackendSpec("kernel", _kernel, default_rank=20), BackendSpec("soft", _soft)],
    )
