"""The entry point. Each backend is imported only when it is asked for."""

from rdmacm_core.transport import BackendSpec, Plugin, Transport, hookimpl
from rdmacm_iwarp.config import IwarpConfig


def _kernel() -> Transport:
    from rdmacm_iwarp.kernel import KernelIwarp

    return KernelIwarp()


def _soft() -> Transport:
    from rdmacm_iwarp.soft import SoftIwarp

    return SoftIwarp()


@hookimpl
def rdmacm_plugin() -> Plugin:
    return Plugin(
        name="iwarp",
        contract_version=1,
        settings=IwarpConfig,
        backends=[
            BackendSpec("kernel", _kernel, default_rank=30),
            BackendSpec("soft", _soft, default_rank=90),
        ],
    )
