"""What a plugin implements, and what the core gives it in return.

The core checks states, sizes and depths, owns listeners' children, and delivers events. It calls
every `TransportId` method with `service.lock` held, and the service runs a plugin's callbacks under
the same lock, so a plugin's control path needs no lock of its own. Nothing here may block: use
`service.add_reader`, `call_later` and `run_blocking`. Failures are `RdmaOSError`s with an errno.
If `bind` or `resolve_addr` raises EBUSY, the core tries again for up to a second. No signal handler
runs while the lock is held, so no call is cut short by one.
"""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from rdmacm_core.address import Address
from rdmacm_core.errors import RdmaOSError, Unsupported
from rdmacm_core.events import ConnParam, EventType, Notification, Option, PortSpace
from rdmacm_core.transport.reports import DeviceInfo, Finding
from rdmacm_core.transport.settings import TransportSettings
from rdmacm_core.verbs import (
    Capabilities,
    Device,
    ProtectionDomain,
    QpAttr,
    QpInit,
    QpState,
    QpType,
    QueuePair,
)

CONTRACT_VERSION = 1
"""The version of the plugin contract that this rdmacm has."""

Backend = Literal["kernel", "soft"]


class NotMine(RdmaOSError):
    """The address is not this transport's, so the core asks the next. The message says why."""

    default_errno = errno.ENODEV


class IdOwner(Protocol):
    """The core's side of one id. Call it only with `service.lock` held."""

    port_space: PortSpace
    """The id's port space. Raise `NotMine` for one that you do not serve."""
    qp_type: QpType
    """RC, or UD in a port space for datagrams."""
    settings: Any
    """An instance of the plugin's own settings model."""
    options: Mapping[Option, Any]
    """Those that the user has set so far. Read them when they are needed."""
    device_name: str | None
    """The device that the user demands. A transport that has no such device is not asked."""
    under_wildcard: bool
    """Whether the id is bound to one address on behalf of a listener on all of them."""

    def report(
        self,
        type: EventType,
        status: int = 0,
        param: ConnParam = ...,
        *,
        detail: str = "",
        refused: bool = False,
        group: Address | None = None,
    ) -> None:
        """Announce an event, even from inside the call that causes it.

        No user code runs in here, and the core does not call back into the id. Events that no
        longer fit the id's state are dropped.
        """

    def offer(self, make_child: "Callable[[IdOwner], TransportId]", param: ConnParam) -> bool:
        """Announce a connection request to a listener.

        `make_child` gets the new id's owner, and returns an id with its device and both addresses
        set. It is not called, and the result is False, if the backlog is full.
        """


class TransportId(ABC):
    """A transport's half of one CmId. It sets the three attributes as it learns them."""

    device: Device | None = None
    """Needed from ADDR_RESOLVED on, in a child, and after binding an address that names one."""
    local_address: Address | None = None
    """Our address, with its real port, from `bind` or ADDR_RESOLVED on."""
    peer_address: Address | None = None
    """The peer's address, from ADDR_RESOLVED on, and in a child."""
    sleeps_in_create_qp = False
    """`create_qp` waits for hardware. It is then called without the lock, on any thread, and the id
    may be closed meanwhile."""

    def __init__(self, owner: IdOwner) -> None:
        self.owner = owner
        """The core's side of this id, which takes its events."""

    @abstractmethod
    def bind(self, address: Address) -> None:
        """Reserve the address, choosing a port for port 0, or raise `NotMine`.

        It is never a host name, and a wildcard only if the transport `binds_wildcard`.
        """

    @abstractmethod
    def resolve_addr(self, destination: Address, timeout: float) -> None:
        """Raise `NotMine` now, or report ADDR_RESOLVED or ADDR_ERROR now or later.

        An id that is not bound picks its own source, on `owner.device_name` if that is set.
        """

    def resolve_route(self, timeout: float) -> None:
        """Report ROUTE_RESOLVED or ROUTE_ERROR."""
        self.owner.report(EventType.ROUTE_RESOLVED)

    @abstractmethod
    def listen(self, backlog: int) -> None:
        """Start passing requests to `owner.offer`."""

    @abstractmethod
    def create_qp(self, pd: ProtectionDomain, init: QpInit) -> QueuePair:
        """Make the QP that this id takes through its states: RC in INIT, UD in RTS.

        The core closes it just after the id. The user may close it sooner.
        """

    @abstractmethod
    def connect(self, param: ConnParam) -> None:
        """Report ESTABLISHED, REJECTED, UNREACHABLE or CONNECT_ERROR within a bounded time.

        With no QP on the id, `param.qp_num` is the user's, and success is CONNECT_RESPONSE.
        """

    @abstractmethod
    def accept(self, param: ConnParam) -> None:
        """Report ESTABLISHED or a failure within a bounded time; for datagrams, nothing."""

    @abstractmethod
    def reject(self, private_data: bytes) -> None:
        """Refuse a request or response, or abandon our own request. Report nothing."""

    @abstractmethod
    def disconnect(self) -> None:
        """Flush the id's QP and tell the peer. Both sides report DISCONNECTED once.

        It is called at any point after `connect` or `offer`, also repeatedly; when there is
        nothing to end it does nothing.
        """

    @abstractmethod
    def close(self) -> None:
        """Let go of everything, in any state: reject what is unanswered, end what is connected."""

    def explain_silence(self) -> str:
        """Possible causes, for the user whose `connect` times out before we report anything."""
        return ""

    def set_option(self, option: Option, value: Any) -> None:
        """Hear of an option that is set after the id was made. `owner.options` already has it."""
        if option is Option.IB_PATH:
            raise Unsupported("this transport takes no path record")

    def init_qp_attr(self, state: QpState) -> QpAttr:
        """Return the attributes that take the user's own QP to `state`."""
        raise Unsupported("this transport lacks the capability 'external_qp'")

    def establish(self) -> None:
        """Finish the handshake after CONNECT_RESPONSE. Report nothing."""
        raise Unsupported("this transport lacks the capability 'external_qp'")

    def notify(self, what: Notification) -> None:  # noqa: B027 - ignoring it is the default
        """Hear of an event on the user's own QP."""

    def join_multicast(self, group: Address, send_only: bool) -> None:
        """Attach the id's QP unless `send_only`, and report MULTICAST_JOIN or MULTICAST_ERROR."""
        raise Unsupported("this transport lacks the capability 'multicast'", errno.ENOSYS)

    def leave_multicast(self, group: Address) -> None:
        """Undo `join_multicast`. Report nothing."""
        raise Unsupported("this transport lacks the capability 'multicast'", errno.ENOSYS)


class Transport(ABC):
    """One backend of one plugin. It is made on first use, and anew in a forked child."""

    capabilities: Capabilities
    """The most that any of its devices can do."""
    binds_wildcard = False
    """Whether `bind` takes 0.0.0.0 and ::. If not, the core binds each of `local_addresses`."""

    @abstractmethod
    def create_id(self, owner: IdOwner) -> TransportId:
        """This must be cheap: the core makes an id just to ask whether an address is yours."""

    @abstractmethod
    def devices(self, settings: Any) -> Sequence[DeviceInfo]:
        """Describe the usable devices without claiming any."""

    def why_absent(self) -> str:
        """Why the backend has no device at all just now, or "" if it may have one.

        A client asks before each connection and then passes the backend over, so keep it cheap.
        """
        return ""

    def local_addresses(self, settings: Any) -> Sequence[Address]:
        """The addresses that a wildcard stands for. The core asks again to follow changes."""
        return [
            address
            for device in self.devices(settings)
            for port in device.ports
            for address in port.addresses
        ]

    def diagnose(self, settings: Any) -> Sequence[Finding]:
        """What `rdmacm doctor` should say about this backend on this host."""
        return ()


@dataclass(frozen=True, slots=True)
class BackendSpec:
    """One way to run a transport, and how to load it."""

    name: Backend
    """It is "kernel" if it drives a device, and "soft" if it needs none."""
    load: Callable[[], Transport]
    """Imports and builds the transport, so that an unused backend costs nothing."""
    default_rank: int | None = None
    """Its place among those that `rdma://` tries, lowest first. None: only when named."""
    same_host: bool = False
    """It reaches only this host. In the default order it is a shortcut that `listen` and `connect`
    take beside the others, and that a `CmId` passes over."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Plugin:
    """What the `rdmacm_plugin` hook returns."""

    name: str
    """The URL scheme and config table. It must equal the name of the entry point."""
    contract_version: int
    """The version that the plugin was written for. Write the number itself."""
    backends: Sequence[BackendSpec]
    """In order of preference."""
    settings: type[TransportSettings] = TransportSettings
    """The model that checks the transport's table in a config."""
    parse_address: Callable[[str], Address | None] | None = None
    """Reads what follows `name://` into an opaque address; None leaves it to be host:port."""
