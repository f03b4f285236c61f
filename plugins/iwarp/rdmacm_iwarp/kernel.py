"""iWARP on a real adapter, or on Linux's siw."""

import errno
import os
from collections.abc import Collection

from rdmacm_core.kernel import KernelId, KernelTransport, Port
from rdmacm_core.transport import Capabilities, ConnParam, EventType, IdOwner

# MPA carries 255 bytes in Linux, and revision 2 takes four of them for the read depths.
_PRIVATE_DATA = 251


class KernelIwarp(KernelTransport):
    title = "iWARP"
    capabilities = Capabilities(
        read=True,
        needs_probe_target=True,  # siw does, and this keeps the limits alike on every adapter.
        write=True,
        shared_receive_queues=True,
        external_qp=True,
        ipv6=True,
        active_sends_first=True,
        autonomous=True,
        pins_memory=True,
        send_with_invalidate=True,
        memory_windows=True,
        solicited_events=True,
        async_events=True,
        max_connect_data=_PRIVATE_DATA,
        max_accept_data=_PRIVATE_DATA,
        max_reject_data=_PRIVATE_DATA,
        max_read_depth=254,
        max_sge=32,
        max_read_sge=32,
    )

    def create_id(self, owner: IdOwner) -> "KernelIwarpId":
        return KernelIwarpId(self, owner)

    def claims(self, port: Port) -> bool:
        return port.node_type == "RNIC"

    def interfaces_of(self, port: Port, names: Collection[str]) -> Collection[str]:
        # The one GID starts with the MAC address, which the port's VLANs share.
        mac = (port.gid(0) or b"")[:6].hex(":")
        named = port.read("gid_attrs/ndevs/0")
        macs = {name: port.read_interface(name, "address") for name in names}
        # The name counts only with no MAC to go by, since a container has an eth0 of its own.
        return [
            name for name, own in macs.items() if (own == mac if mac and own else name == named)
        ]


class KernelIwarpId(KernelId):
    def explain(self, type: EventType, status: int, param: ConnParam) -> tuple[str, bool]:
        # siw calls a closed TCP port refused and a reject a reset, and adapters do the reverse.
        # erdma calls both a reset, and then only private data tells them apart.
        assert self.device
        closed = errno.ECONNRESET if self.device.provider.resets_closed_port else errno.ECONNREFUSED
        if status == -closed and not param.private_data:
            return "nobody listens there (the TCP connection was refused)", True
        if type is EventType.REJECTED:
            return "the peer rejected the request, or closed the connection", False
        if status == -errno.ETIMEDOUT:
            return "the peer did not answer the MPA request", False
        return os.strerror(abs(status)), False

    def screen(self, param: ConnParam) -> ConnParam:
        assert self.device
        capabilities = self.device.capabilities
        if capabilities.reports_read_depths:
            return param
        # irdma gives our own IRD as `initiator_depth`, and erdma its limit. Neither gives the
        # peer's, so READs are allowed, as deep as the adapter sees fit.
        return param._replace(
            responder_resources=param.initiator_depth, initiator_depth=capabilities.max_read_depth
        )
