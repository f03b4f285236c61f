"""The first half of a kernel id: finding the device of an address, and resolving the peer's."""

import errno
import os
from abc import abstractmethod
from typing import TYPE_CHECKING, Any

from rdmacm_core.address import Address
from rdmacm_core.errors import DeviceRemoved, InvalidState, RdmaOSError
from rdmacm_core.events import EventType, Option, PortSpace
from rdmacm_core.kernel.sysfs import Port
from rdmacm_core.kernel.transport import KernelTransport
from rdmacm_core.transport.contract import IdOwner, NotMine, TransportId
from rdmacm_core.verbs import QpType

if TYPE_CHECKING:
    from rdmacm_core.kernel.channel import CmEvent, RawId
    from rdmacm_core.kernel.device import KernelDevice

_ABOUT_THE_PORT = (errno.EADDRINUSE, errno.EADDRNOTAVAIL, errno.EACCES)


class ClaimingId(TransportId):
    """It touches no library until its transport has a device and the address could be on it."""

    device: "KernelDevice | None" = None
    port: Port | None = None
    _raw: "RawId | None" = None
    _destination: Address | None = None

    def __init__(self, transport: KernelTransport, owner: IdOwner) -> None:
        self.owner = owner
        self.transport = transport

    @property
    def raw(self) -> "RawId":
        if self._raw is not None:
            return self._raw
        if self.device and self.device.removed:
            raise DeviceRemoved(f"device {self.device.name} was removed", errno.ENXIO)
        raise InvalidState("the id's attempt has ended; make a new id")

    def check_source(self, port: Port, address: Address) -> None:
        """Raise `ConfigError` if the settings cannot be honoured from this local address."""

    def option(self, option: Option) -> Any:
        """An option's value: as set on the id, else the setting of the same name, else None."""
        if option is Option.ACK_TIMEOUT and self.owner.qp_type is not QpType.RC:
            return None
        return self.owner.options.get(option, getattr(self.owner.settings, option.value, None))

    def set_option(self, option: Option, value: Any) -> None:
        if option is Option.IB_PATH:
            super().set_option(option, value)
        elif not self.raw.in_connect:
            self.raw.set_option(option, value)

    def bind(self, address: Address) -> None:
        self._rule_out(address)
        self._bind(address)

    def _rule_out(self, address: Address) -> None:
        if not self.transport.ports():
            raise NotMine(f"this host has no {self.transport.title} device")
        if address.is_loopback:
            raise NotMine("a device does not serve loopback addresses")

    def _bind(self, address: Address) -> None:
        try:
            raw, port = self._open(address)
        except NotMine:
            raise
        except RdmaOSError as error:
            if error.errno not in _ABOUT_THE_PORT:
                raise
            # All devices share one port space, so the address may still be another transport's.
            self._open(address.with_port(0))[0].close()
            raise
        try:
            self._adopt(raw, port, self.transport.from_sockaddr(raw.source))
        except BaseException:
            self.close()
            raise

    def _open(self, address: Address) -> tuple["RawId", Port | None]:
        from rdmacm_core.kernel.channel import RawId

        transport, owner = self.transport, self.owner
        sockaddr = transport.to_sockaddr(address, owner.port_space, owner.settings)
        try:
            raw = RawId.create(owner.port_space, self._on_event)
        except RdmaOSError as error:
            raise NotMine(transport.why_unusable() or str(error), error.errno) from None
        try:
            for option in Option.REUSEADDR, Option.AFONLY, Option.TOS, Option.ACK_TIMEOUT:
                if (value := self.option(option)) is not None:
                    raw.set_option(option, value)
            try:
                raw.bind(sockaddr)
            except RdmaOSError as error:
                raise self._bind_failure(address, error.errno or errno.EIO) from None
            if not raw.device_name:  # The wildcard of an opaque address has none.
                return raw, None
            if port := self._port_of(raw):
                return raw, port
            raise NotMine(f"{address.host} is on {raw.device_name}, which is not {transport.title}")
        except BaseException:
            raw.close()
            raise

    def _bind_failure(self, address: Address, code: int) -> RdmaOSError:
        if address.port and code in _ABOUT_THE_PORT:
            return RdmaOSError(f"cannot bind {address}: {os.strerror(code)}", code)
        if code == errno.EADDRNOTAVAIL:
            return NotMine(f"{address.host} is not an address of this host", code)
        if code != errno.ENODEV:
            return NotMine(f"cannot bind {address}: {os.strerror(code)}", code)
        unusable = self.transport.why_unusable()
        why = f" ({unusable})" if unusable else ""
        return NotMine(f"no usable {self.transport.title} device has {address.host}{why}")

    def _port_of(self, raw: "RawId") -> Port | None:
        place = raw.device_name, raw.pointer.port_num
        for fresh in False, True:
            for port in self.transport.ports(fresh):
                if (port.device, port.number) == place:
                    return port
        return None

    def _adopt(self, raw: "RawId", port: Port | None, local: Address) -> None:
        from rdmacm_core.kernel.device import device_of

        transport = self.transport
        self._raw, self.port = raw, port
        raw.on_event = self._on_event
        self.local_address = local
        if port is None:
            return
        self.check_source(port, local)
        device = device_of(raw, transport.capabilities, port.node_type == "RNIC")
        device.add_user(
            self._on_removal,
            lambda: transport.to_sockaddr(local.with_port(0), PortSpace.IB, self.owner.settings),
        )
        self.device = device

    def resolve_addr(self, destination: Address, timeout: float) -> None:
        owner = self.owner
        if self._raw is None:
            self._rule_out(destination)
            self._bind(self.transport.source_for(destination, owner.device_name, owner.settings))
        if destination.is_loopback:
            raise NotMine("a device does not serve loopback addresses")
        if self.port is None:
            raise InvalidState("resolve_addr needs a specific source address, or none")
        if (state := self.port.state) != "ACTIVE":
            raise NotMine(f"{self.port} is down (state {state})", errno.ENETDOWN)
        self._destination = destination
        sockaddr = self.transport.to_sockaddr(destination, owner.port_space, owner.settings)
        self.raw.resolve_addr(sockaddr, timeout)

    def resolve_route(self, timeout: float) -> None:
        self.raw.resolve_route(timeout)

    def _on_resolution(self, event: "CmEvent") -> None:
        assert self._destination and self.local_address and self.port
        detail = ""
        if event.type is EventType.ADDR_RESOLVED:
            self.peer_address = self._destination
        elif event.status:
            what = "reach" if event.type is EventType.ADDR_ERROR else "find a path to"
            detail = (
                f"cannot {what} {self._destination.host} from {self.port.device} "
                f"({self.local_address.host}): {os.strerror(abs(event.status))}{self._detour()}"
            )
        self.owner.report(event.type, event.status, detail=detail)

    def _detour(self) -> str:
        assert self._destination and self.local_address
        try:
            routed = self.transport.source_for(self._destination, None, self.owner.settings)
        except RdmaOSError:
            return ""
        if routed.host == self.local_address.host:
            return ""
        return f"; the route leads through {self.transport.describe_source(routed)}"

    @abstractmethod
    def _on_event(self, event: "CmEvent") -> None: ...

    @abstractmethod
    def _on_removal(self) -> None: ...
