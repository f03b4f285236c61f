"""What a listener can know to be wrong before its first client comes."""

from collections.abc import Sequence

from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint import wire
from rdmacm_core.endpoint.layout import layout_for, read_depths
from rdmacm_core.events import checked_private_data


def check_listener(config: EndpointConfig, roots: Sequence[CmId], data: bytes) -> None:
    framed = config.framing == "message"
    for root in roots:
        for binding in root._fanout.endpoints.values() if root._fanout else [root._binding]:
            assert binding is not None
            capabilities = binding.fabric.transport.capabilities
            if device := binding.transport_id.device:
                capabilities = device.capabilities
                layout_for(config, device)
                read_depths(config, device)
            limit = capabilities.max_accept_data - wire.overhead("accept", capabilities) * framed
            checked_private_data(data, limit, "accept", binding.fabric)
