"""The least that a transport can be: the example's sockets, offering nothing but SEND."""

from rdmacm_core.transport import (
    Address,
    BackendSpec,
    Capabilities,
    Plugin,
    hookimpl,
)
from tests.support.example import load_example

unix = load_example()


class SendOnlyTransport(unix.UnixTransport):
    capabilities = Capabilities(max_transfer_size=unix.MAX_TRANSFER)


@hookimpl
def rdmacm_plugin():
    return Plugin(
        name="sendonly",
        contract_version=1,
        settings=unix.UnixSettings,
        backends=[BackendSpec("soft", SendOnlyTransport)],
        parse_address=lambda text: Address(text, opaque=True),
    )
