"""The soft backend as the core sees it, and what `rdmacm doctor` says about it."""

import errno
import socket
from collections.abc import Iterator, Sequence

from rdmacm_core.transport import Address, DeviceInfo, Finding, IdOwner, Transport, service
from rdmacm_ib.engine import CAPABILITIES
from rdmacm_roce.config import RoceConfig
from rdmacm_roce.soft import interfaces
from rdmacm_roce.soft.adapters import Adapters
from rdmacm_roce.soft.id import RoceId
from rdmacm_roce.soft.link import WANTED_BUFFER, can_segment, new_socket, port_taken_advice
from rdmacm_roce.soft.routes import ROCE_PORT


class SoftRoce(Transport):
    """RoCE v2 over ordinary UDP sockets, with no device."""

    capabilities = CAPABILITIES

    def __init__(self) -> None:
        self._adapters = Adapters()

    def create_id(self, owner: IdOwner) -> RoceId:
        return RoceId(owner, self, self._adapters)

    def devices(self, settings: RoceConfig) -> Sequence[DeviceInfo]:
        return interfaces.devices()

    def local_addresses(self, settings: RoceConfig) -> Sequence[Address]:
        return [
            address
            for device in interfaces.devices()
            if device.ports[0].active
            for index, address in enumerate(device.ports[0].addresses)
            if settings.gid_index in (None, index)
        ]

    def diagnose(self, settings: RoceConfig) -> Sequence[Finding]:
        return [*self._check_port(settings), *_check_socket(), *_check_mtus()]

    def _check_port(self, settings: RoceConfig) -> Iterator[Finding]:
        check = f"port {ROCE_PORT}"
        addresses = self.local_addresses(settings)
        with service.lock:
            taken = [
                each.host
                for each in addresses
                if not self._adapters.is_open(each) and _is_taken(each)
            ]
        if not taken:
            yield Finding("ok", check, f"UDP port {ROCE_PORT} is free on every address")
            return
        owner, remedy = port_taken_advice(taken[0])
        yield Finding(
            "problem" if len(taken) == len(addresses) else "warning",
            check,
            f"UDP port {ROCE_PORT} is taken on {', '.join(taken)}, probably by {owner}",
            remedy,
        )


def _is_taken(address: Address) -> bool:
    try:
        with socket.socket(address.family, socket.SOCK_DGRAM) as probe:
            probe.bind(address.with_port(ROCE_PORT).sockaddr)
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


def _check_socket() -> Iterator[Finding]:
    with new_socket(socket.AF_INET) as sock:
        # The kernel reports twice what it granted.
        granted = (
            min(
                sock.getsockopt(socket.SOL_SOCKET, which)
                for which in (socket.SO_RCVBUF, socket.SO_SNDBUF)
            )
            // 2
        )
        segments = can_segment(sock)
    size = f"socket buffers hold {granted >> 10} KiB"
    if granted >= WANTED_BUFFER // 4:
        yield Finding("ok", "socket buffers", size)
    else:
        remedy = f"sysctl -w net.core.rmem_max={WANTED_BUFFER} net.core.wmem_max={WANTED_BUFFER}"
        yield Finding("warning", "socket buffers", f"{size}, which limits the window", remedy)
    if not segments:
        slow = "the kernel lacks UDP GSO, so each packet costs a system call"
        yield Finding("warning", "gso", slow, "use Linux 5.0 or later")


def _check_mtus() -> Iterator[Finding]:
    ports = [device.ports[0] for device in interfaces.devices()]
    for port in ports:
        if port.mtu is None:
            too_small = f"the MTU of {port.interface} is too small for RoCE"
            yield Finding("warning", "mtu", too_small, "raise it to 352 or more")
    if usable := [f"{port.mtu} on {port.interface}" for port in ports if port.mtu]:
        yield Finding(
            "ok", "mtu", f"the RoCE MTU is {', '.join(usable)}; 4096 needs a link MTU of 4192"
        )
