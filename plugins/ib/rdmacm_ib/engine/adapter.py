"""The adapter: its ports, QP 1, its counters, and how long its link stays open."""

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from rdmacm_core.errors import InvalidArgument, InvalidState, RdmaOSError
from rdmacm_core.soft import SoftAddressHandle, SoftDevice, SoftDomain, api
from rdmacm_core.transport import Timer, service
from rdmacm_core.verbs import (
    GRH_SIZE,
    AddressHandle,
    AhAttr,
    AsyncEvent,
    AsyncEventType,
    BufferLike,
    Capabilities,
    Completion,
    QpInit,
    as_bytes,
)
from rdmacm_ib.engine._native import ffi, lib
from rdmacm_ib.engine.link import Link, Port
from rdmacm_ib.engine.paths import pack_path, unpack_path
from rdmacm_ib.engine.qp_numbers import QpNumbers
from rdmacm_ib.engine.queue_pair import AdapterQueuePair

MAD_SIZE = 256
"""The bytes in a management datagram."""

CAPABILITIES = Capabilities(
    read=True,
    write=True,
    immediate_data=True,
    atomics=True,
    shared_receive_queues=True,
    datagrams=True,
    multicast=True,
    external_qp=True,
    ece=True,
    unreliable_connections=True,
    ipv6=True,
    ack_timeout=True,
    exact_private_data=False,
    rnr_retry=True,
    acknowledged=True,
    two_step_disconnect=True,
    autonomous=True,
    movable_regions=True,
    send_with_invalidate=True,
    memory_windows=True,
    solicited_events=True,
    async_events=True,
    max_connect_data=56,
    max_accept_data=196,
    max_reject_data=148,
    max_datagram_connect_data=180,
    max_datagram_reply_data=136,
    max_read_depth=128,
    max_sge=16,
    max_read_sge=16,
)
"""The engine under the IB CM. A backend whose paths can migrate adds `alternate_paths`."""

_LINGER = 0.05  # Seconds that the link stays open with no user, for the next connection.
_MADS_PER_TURN = 64
_PORT_CHANGES = {
    "gid": AsyncEventType.GID_CHANGE,
    "lid": AsyncEventType.LID_CHANGE,
    "pkeys": AsyncEventType.PKEY_CHANGE,
}


class Mad(NamedTuple):
    """A management datagram that reached QP 1."""

    data: bytes
    """All of its bytes, header included."""
    sender: AhAttr
    """The way back. Its `port_num` is the port that the MAD came in by."""
    pkey: int
    """The sender's P_Key, membership bit included."""
    pkey_index: int
    """The entry of the port's table that it matched."""


class AdapterDomain(SoftDomain):
    device: "Adapter"

    def create_qp(self, init: QpInit) -> AdapterQueuePair:
        return AdapterQueuePair(self, init, self.device)

    def create_ah(self, attr: AhAttr) -> AddressHandle:
        return SoftAddressHandle(attr, pack_path(attr, len(self.device.ports)))

    def create_reply_ah(self, completion: Completion, grh: BufferLike) -> AddressHandle:
        if not completion.has_grh:
            return self.create_ah(AhAttr(dlid=completion.slid, sl=completion.sl))
        header = bytes(as_bytes(grh)[:GRH_SIZE])
        if len(header) < GRH_SIZE:
            raise InvalidArgument(f"a routing header has {GRH_SIZE} bytes, not {len(header)}")
        if header[0] >> 4 == 6:
            first = int.from_bytes(header[:4])
            source, traffic_class, flow_label = header[8:24], first >> 20 & 0xFF, first & 0xFFFFF
        else:  # RoCE puts an IPv4 header in the last 20 bytes.
            source, traffic_class, flow_label = (
                bytes(10) + b"\xff\xff" + header[32:36],
                header[21],
                0,
            )
        gids = [port.gid for port in self.device.ports]
        return self.create_ah(
            AhAttr(
                dgid=source,
                is_global=True,
                flow_label=flow_label,
                hop_limit=255,
                traffic_class=traffic_class,
                dlid=completion.slid,
                sl=completion.sl,
                port_num=gids.index(header[24:]) + 1 if header[24:] in gids else 1,
            )
        )


class Adapter(SoftDevice):
    """One engine, shared by every QP of its domains (`alloc_pd().create_qp(init)`).

    Making one opens nothing. The link is open from the first `hold` until shortly after the last
    `release`, and may open again, so the object and its domains can outlive their connections.
    Each QP holds the adapter by itself. Callbacks run with `service.lock` held.
    """

    pd_class = AdapterDomain

    def __init__(
        self,
        name: str,
        link: Link,
        ports: Sequence[Port],
        capabilities: Capabilities = CAPABILITIES,
    ) -> None:
        super().__init__(name, capabilities)
        if not 1 <= len(ports) <= lib.IB_MAX_PORTS:
            raise InvalidArgument(f"an adapter has 1 to {lib.IB_MAX_PORTS} ports, not {len(ports)}")
        self.on_mad: Callable[[Mad], object] = lambda mad: None
        """Gets each MAD that passed the Q_Key and P_Key checks."""
        self.on_returned: Callable[[Mad], object] = lambda mad: None
        """Gets back a MAD of ours when the link learns that no adapter is at its destination,
        which is then in `sender`."""
        self.link = link
        """What carries its packets."""
        self.ports = list(ports)
        """Port n is `ports[n - 1]`. Change one with `set_port`."""
        self.qp_numbers = QpNumbers()
        """Where its queue pairs get their numbers."""
        self.generation = service.generation
        """The `service.generation` in which it was made."""
        self._active = [True] * len(ports)
        self._groups: Counter[bytes] = Counter()
        self._users = 0
        self._idle_since = 0.0
        self._linger: Timer | None = None
        self._opened: ExitStack | None = None
        self._mad = ffi.new("struct ib_mad *")
        adapter = lib.ib_adapter_new(api(), len(ports))
        if not adapter:
            raise RdmaOSError("cannot make an adapter: no memory, or a core of another version")
        self.native = ffi.gc(adapter, partial(_free, self.generation))
        """The engine's handle, for a link in another extension."""
        for number, port in enumerate(ports, 1):
            self.set_port(number, port)

    @property
    def is_open(self) -> bool:
        """Once this is false, the link has given up its addresses."""
        return self._opened is not None

    @property
    def has_users(self) -> bool:
        """Whether any `hold` has yet to be released."""
        return self._users > 0

    def hold(self) -> None:
        """Count a user, opening the link for the first. Raises what `Link.open` raises."""
        with service.lock:
            self._check()
            if self._opened is None:
                self._open()
            self._users += 1

    def release(self) -> None:
        """Undo one `hold`."""
        with service.lock:
            self._users -= 1
            if not self._users and self.generation == service.generation:
                self._idle_since = time.monotonic()
                self._linger = self._linger or service.call_later(_LINGER, self._close_if_idle)

    def send_mad(self, data: bytes, to: AhAttr, pkey_index: int = 0) -> None:
        """Send 256 bytes from QP 1 to QP 1. Like any datagram, they may be lost."""
        self._check()
        if len(data) != MAD_SIZE:
            raise InvalidArgument(f"a MAD has {MAD_SIZE} bytes, not {len(data)}")
        lib.ib_mad_send(self.native, pack_path(to, len(self.ports)), pkey_index, data)

    def set_port(self, number: int, port: Port) -> None:
        """Change a port's P_Keys, GID or MTU. The link sees a new LID when it next opens."""
        self._check_port(number)
        if len(port.gid) != 16 or not 1 <= len(port.pkeys) <= lib.IB_MAX_PKEYS:
            raise InvalidArgument(
                f"a port has a GID of 16 bytes and 1 to {lib.IB_MAX_PKEYS} P_Keys"
            )
        if port.mtu not in (256, 512, 1024, 2048, 4096):
            raise InvalidArgument(f"an MTU is a power of two from 256 to 4096, not {port.mtu}")
        before, self.ports[number - 1] = self.ports[number - 1], port
        for field, change in _PORT_CHANGES.items():
            if getattr(before, field) != getattr(port, field):
                self.report_event(AsyncEvent(change, port=number))
        lib.ib_port_set(
            self.native, number, port.gid, port.lid, port.mtu, list(port.pkeys), len(port.pkeys)
        )

    def port_active(self, number: int) -> bool:
        """Return whether a port is up. Raises `InvalidArgument` if there is no such port."""
        self._check_port(number)
        return self._active[number - 1]

    def set_port_active(self, number: int, active: bool) -> None:
        """Take a port down or up. While down it drops every packet, in both directions.

        A QP on it that has an alternate path migrates at once, and its peer follows.
        """
        self._check_port(number)
        before, self._active[number - 1] = self._active[number - 1], active
        lib.ib_port_activate(self.native, number, active)
        if active != before:
            change = AsyncEventType.PORT_ACTIVE if active else AsyncEventType.PORT_ERR
            self.report_event(AsyncEvent(change, port=number))

    def counters(self) -> dict[str, int]:
        """Return the counts of packets `sent`, `received` and `retransmitted`, of congestion
        notices (`cnp_sent`, `cnp_received`), and `dropped_...` for each reason."""
        self._check()
        values = ffi.new("uint64_t[]", lib.IB_COUNTERS)
        lib.ib_counters_read(self.native, values)
        names = ffi.typeof("enum ib_counter").elements
        return {names[at].removeprefix("IB_").lower(): value for at, value in enumerate(values)}

    def impair(
        self, *, loss: float = 0, duplication: float = 0, reordering: float = 0, seed: int = 0
    ) -> None:
        """For tests: lose, repeat and delay these shares of the packets that arrive."""
        self._check()
        if not all(0 <= share <= 1 for share in (loss, duplication, reordering)):
            raise InvalidArgument("loss, duplication and reordering are shares from 0 to 1")
        lib.ib_impair(self.native, loss, duplication, reordering, seed % 2**64)

    def join(self, gid: bytes) -> None:
        """Count a QP into a multicast group. The link joins with the first."""
        if not self._groups[gid]:
            self.link.join(gid)
        self._groups[gid] += 1

    def leave(self, gid: bytes) -> None:
        """Undo one `join`."""
        self._groups[gid] -= 1
        if not self._groups[gid]:
            del self._groups[gid]
            self.link.leave(gid)

    def _check(self) -> None:
        if self.generation != service.generation:
            raise InvalidState(f"device {self.name} was inherited through fork; make a new one")

    def _check_port(self, number: int) -> None:
        self._check()
        if not 1 <= number <= len(self.ports):
            raise InvalidArgument(f"device {self.name} has no port {number}")

    def _open(self) -> None:
        with ExitStack() as stack:
            try:
                bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
                stack.callback(os.close, bell)
                service.add_reader(bell, self._collect)
            except OSError as error:
                raise RdmaOSError(
                    f"cannot open {self.name}: {error.strerror}", error.errno
                ) from error
            stack.callback(service.remove_reader, bell)
            link = self.link.open(self.ports)
            stack.callback(self.link.closed)
            stack.callback(lib.ib_adapter_stop, self.native)
            if code := lib.ib_adapter_start(self.native, link, bell):
                raise RdmaOSError(f"cannot open {self.name}: {os.strerror(code)}", code)
            service.add_poller(self._poll)
            stack.callback(service.remove_poller, self._poll)
            self._opened = stack.pop_all()

    def _close_if_idle(self) -> None:
        self._linger = None
        if self._users or self._opened is None:
            return
        if (left := self._idle_since + _LINGER - time.monotonic()) > 0:
            self._linger = service.call_later(left, self._close_if_idle)
            return
        try:
            self._opened.close()
        finally:
            self._opened = None  # Last, because `is_open` is read without the lock.

    def _poll(self, about_to_sleep: bool) -> None:
        if lib.ib_mad_poll(self.native, about_to_sleep):
            self._collect()

    def _collect(self) -> None:
        for _ in range(_MADS_PER_TURN):
            waiting = lib.ib_mad_take(self.native, self._mad)
            if waiting:
                taken = self._mad
                sender = unpack_path(ffi.buffer(ffi.addressof(taken, "sender"))[:])
                mad = Mad(ffi.buffer(taken.data)[:], sender, taken.pkey, taken.pkey_index)
                (self.on_returned if taken.returned else self.on_mad)(mad)
            if waiting < 2:
                return


def _free(generation: int, adapter: Any) -> None:
    if generation == service.generation:
        lib.ib_adapter_put(adapter)
