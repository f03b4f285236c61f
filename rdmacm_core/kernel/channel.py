"""librdmacm's ids, and the one event channel that they share. All of it needs `service.lock`.

Events are copied and acknowledged at once, because librdmacm makes `rdma_destroy_id` wait for them.
A call that may sleep runs on another thread, and the kernel would make every other call on that id
wait for it. So until it has returned, the id's events and later calls are put off, in their order.
"""

import errno
import functools
import logging
import os
import socket
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from rdmacm_core.errors import RdmaOSError, Unsupported
from rdmacm_core.events import ConnParam, Ece, EventType, Option, PortSpace
from rdmacm_core.kernel._native import ffi, lib
from rdmacm_core.kernel.attributes import read_ah
from rdmacm_core.kernel.library import failure, libraries
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.workers import Pool
from rdmacm_core.verbs import QpState

log = logging.getLogger("rdmacm.kernel")

_EVENT_TYPES = {type.value: type for type in EventType}
_WITH_PARAM = (
    EventType.CONNECT_REQUEST,
    EventType.CONNECT_RESPONSE,
    EventType.ESTABLISHED,
    EventType.REJECTED,
    EventType.UNREACHABLE,
)
_MULTICAST = (EventType.MULTICAST_JOIN, EventType.MULTICAST_ERROR)
_DATAGRAM_SPACES = (PortSpace.UDP, PortSpace.IPOIB)
_OPTIONS = {
    Option.TOS: (lib.RDMA_OPTION_ID_TOS, "uint8_t *"),
    Option.REUSEADDR: (lib.RDMA_OPTION_ID_REUSEADDR, "int *"),
    Option.AFONLY: (lib.RDMA_OPTION_ID_AFONLY, "int *"),
    Option.ACK_TIMEOUT: (lib.RDMA_OPTION_ID_ACK_TIMEOUT, "uint8_t *"),
}
_PRIMARY_PATH = lib.IBV_PATH_FLAG_GMP | lib.IBV_PATH_FLAG_PRIMARY | lib.IBV_PATH_FLAG_BIDIRECTIONAL
_EVENTS_PER_TURN = 32

# Each kind of slow call has threads of its own, so that one kind cannot hold up another.
PEER_CALLS = Pool("rdmacm-kernel", 256)
"""For what lasts as long as a peer likes: iWARP's connect and accept, and ending a connect."""
ROUTE_CALLS = Pool("rdmacm-routes", 4)
"""librdmacm first asks ibacm, if that runs, and waits for its answer."""
FIRMWARE_CALLS = Pool("rdmacm-firmware", 4)
"""Each change of a QP's state is a command to the adapter."""


class CmEvent(NamedTuple):
    type: EventType
    status: int
    param: ConnParam
    child: "RawId | None" = None
    group: int = 0
    """For multicast, the number that `join` was given."""


class _Channel:
    """It is open while it has ids."""

    current: "_Channel | None" = None

    def __init__(self) -> None:
        self.cm = libraries().cm
        self.ids: dict[Any, RawId] = {}
        self.pointer = self.cm.rdma_create_event_channel()
        if not self.pointer:
            raise failure("open the kernel's connection manager")
        self._slot = ffi.new("struct rdma_cm_event **")
        os.set_blocking(self.pointer.fd, False)
        service.add_reader(self.pointer.fd, self._drain)

    def close_if_unused(self) -> None:
        if not self.ids and self.pointer:
            pointer, self.pointer, _Channel.current = self.pointer, None, None
            service.remove_reader(pointer.fd)
            self.cm.rdma_destroy_event_channel(pointer)

    def _drain(self) -> None:
        for _ in range(_EVENTS_PER_TURN):
            if not self.pointer or self.cm.rdma_get_cm_event(self.pointer, self._slot):
                return
            native = self._slot[0]
            try:
                raw = self.ids.get(native.listen_id or native.id)
                event = self._copy(native)
            finally:
                self.cm.rdma_ack_cm_event(native)
            if event and raw and raw.on_event:
                raw.when_idle(functools.partial(raw.deliver, event))
            elif event and event.child:
                event.child.close()

    def _copy(self, native: Any) -> CmEvent | None:
        if (type := _EVENT_TYPES.get(native.event)) is None:
            return None
        if type in _MULTICAST:
            group = int(ffi.cast("uintptr_t", native.param.ud.private_data))
            return CmEvent(type, native.status, _datagram_param(native.param.ud, b""), None, group)
        if type not in _WITH_PARAM:
            return CmEvent(type, native.status, ConnParam())
        conn = native.param.conn
        data = b""
        if conn.private_data:
            data = ffi.buffer(ffi.cast("char *", conn.private_data), conn.private_data_len)[:]
        child = RawId(self, native.id) if type is EventType.CONNECT_REQUEST else None
        if native.id.ps not in _DATAGRAM_SPACES:
            depths = conn.responder_resources, conn.initiator_depth
            retries = conn.retry_count, conn.rnr_retry_count
            flags = bool(conn.flow_control), bool(conn.srq)
            param = ConnParam(
                data, *depths, *retries, *flags, conn.qp_num, ece=self._ece(native.id)
            )
        elif type is EventType.ESTABLISHED:
            param = _datagram_param(native.param.ud, data)
        else:
            param = ConnParam(data)
        return CmEvent(type, native.status, param, child)

    def _ece(self, id: Any) -> Ece | None:
        native = ffi.new("struct ibv_ece *")
        if self.cm.rdma_get_remote_ece:
            self.cm.rdma_get_remote_ece(id, native)
        return Ece(native.vendor_id, native.options) if native.vendor_id else None


os.register_at_fork(after_in_child=lambda: setattr(_Channel, "current", None))


class RawId:
    """An `rdma_cm_id`. It checks no state, and librdmacm crashes in some wrong ones."""

    def __init__(self, channel: _Channel, pointer: Any) -> None:
        self.pointer = pointer
        self.on_event: Callable[[CmEvent], None] | None = None
        self._channel = channel
        self._cm = channel.cm
        self.busy = False
        """A call is under way on another thread."""
        self._put_off: deque[Callable[[], object]] = deque()
        channel.ids[pointer] = self

    @classmethod
    def create(
        cls, port_space: PortSpace, on_event: Callable[[CmEvent], None] | None = None
    ) -> "RawId":
        channel = _Channel.current = _Channel.current or _Channel()
        slot = ffi.new("struct rdma_cm_id **")
        if channel.cm.rdma_create_id(channel.pointer, slot, ffi.NULL, port_space):
            error = failure("create an id")
            channel.close_if_unused()
            raise error
        raw = cls(channel, slot[0])
        raw.on_event = on_event
        return raw

    @property
    def device_name(self) -> str:
        """Empty while the id has no device."""
        verbs = self.pointer.verbs
        return os.fsdecode(ffi.string(verbs.device.name)) if verbs else ""

    @property
    def source(self) -> bytes:
        return bytes(ffi.buffer(self.pointer.route.addr.src_storage))

    @property
    def destination(self) -> bytes:
        return bytes(ffi.buffer(self.pointer.route.addr.dst_storage))

    @property
    def gids(self) -> tuple[bytes, bytes]:
        """Source and destination, once the address is resolved."""
        addresses = self.pointer.route.addr.addr.ibaddr
        return bytes(addresses.sgid.raw), bytes(addresses.dgid.raw)

    @property
    def path_mtu(self) -> int:
        route = self.pointer.route
        return int(route.path_rec.mtu) if route.num_paths else 0

    @property
    def path(self) -> dict[str, Any]:
        """The resolved route, as the fields of a path record."""
        path = self.pointer.route.path_rec
        plain = "mtu", "rate", "sl", "hop_limit", "traffic_class"
        return {
            "dgid": bytes(path.dgid.raw),
            "sgid": bytes(path.sgid.raw),
            "packet_life": path.packet_life_time,
            "flow_label": socket.ntohl(path.flow_label),
            **{name: socket.ntohs(getattr(path, name)) for name in ("dlid", "slid", "pkey")},
            **{name: getattr(path, name) for name in plain},
        }

    def deliver(self, event: CmEvent) -> None:
        if self.on_event:
            self.on_event(event)

    def when_idle(self, call: Callable[[], object]) -> None:
        """Make the call now, or else after the one that is under way and those put off before."""
        if self.busy:
            self._put_off.append(call)
        else:
            call()

    def in_background(
        self, pool: Pool, work: Callable[[], object], done: Callable[[RdmaOSError | None], object]
    ) -> None:
        """Run `work` with no lock held, and then `done`, with the lock and with its error."""

        def job() -> None:
            error = None
            try:
                work()
            except RdmaOSError as caught:
                error = caught
            finally:
                with service.lock:
                    self.busy = False
                    self._put_off.appendleft(lambda: done(error))
                    self._catch_up()

        pool.submit(job)
        self.busy = True

    def _catch_up(self) -> None:
        while self._put_off and not self.busy:
            try:
                self._put_off.popleft()()
            except Exception:
                log.exception("a call that was put off failed")

    def _call(self, step: str, function: Callable[..., int], *arguments: object) -> None:
        if function(self.pointer, *arguments):
            raise failure(step)

    def set_option(self, option: Option, value: int) -> None:
        name, type = _OPTIONS[option]
        native = ffi.new(type, value)
        arguments = lib.RDMA_OPTION_ID, name, native, ffi.sizeof(ffi.typeof(type).item)
        try:
            self._call(f"set {option.name}", self._cm.rdma_set_option, *arguments)
        except Unsupported:
            # Linux has had that one since 5.1. We put it into the QP's attributes ourselves.
            if option is not Option.ACK_TIMEOUT:
                raise

    def set_path(self, record: bytes) -> None:
        """Install a 64-byte path record in place of `resolve_route`."""
        path = ffi.new("struct ibv_path_data *", [_PRIMARY_PATH])
        ffi.buffer(path.path)[:] = record
        arguments = lib.RDMA_OPTION_IB, lib.RDMA_OPTION_IB_PATH, path, ffi.sizeof(path[0])
        self._call("install the path", self._cm.rdma_set_option, *arguments)

    def bind(self, sockaddr: bytes) -> None:
        storage = _storage(sockaddr)
        self._call("bind", self._cm.rdma_bind_addr, ffi.cast("void *", storage))

    def resolve_addr(self, sockaddr: bytes, timeout: float) -> None:
        storage = _storage(sockaddr)
        source = ffi.cast("void *", self.pointer.route.addr.src_storage)
        arguments = source, ffi.cast("void *", storage), _milliseconds(timeout)
        self._call("resolve the address", self._cm.rdma_resolve_addr, *arguments)

    def resolve_route(self, timeout: float) -> None:
        self._call("resolve the route", self._cm.rdma_resolve_route, _milliseconds(timeout))

    def listen(self) -> None:
        # The core keeps the user's backlog. siw corrupts its lists when its own overflows.
        self._call("listen", self._cm.rdma_listen, 0)

    def native_qp_attr(self, state: QpState) -> tuple[Any, int]:
        attr, mask = ffi.new("struct ibv_qp_attr *", [state]), ffi.new("int *")
        if self._cm.rdma_init_qp_attr(self.pointer, attr, mask):
            raise failure(f"get the attributes for {state.name}")
        attr.qp_state = state
        return attr, mask[0]

    def connect(self, param: ConnParam) -> None:
        self._handshake("connect", self._cm.rdma_connect, param)

    def accept(self, param: ConnParam) -> None:
        self._handshake("accept", self._cm.rdma_accept, param)

    def _handshake(self, step: str, function: Callable[..., int], param: ConnParam) -> None:
        data = ffi.from_buffer(param.private_data)
        try:
            native = ffi.new("struct rdma_conn_param *", {
                "private_data": data,
                "private_data_len": len(data),
                "responder_resources": param.responder_resources,
                "initiator_depth": param.initiator_depth,
                "flow_control": param.flow_control,
                "retry_count": param.retry_count,
                "rnr_retry_count": param.rnr_retry_count,
                "srq": param.srq,
                "qp_num": param.qp_num,
            })  # fmt: skip
        except OverflowError:
            raise failure(f"{step} with QP number {param.qp_num}", errno.EINVAL) from None
        if param.ece and self._cm.rdma_set_local_ece:
            ece = ffi.new("struct ibv_ece *", list(param.ece))
            self._call("offer ECE options", self._cm.rdma_set_local_ece, ece)
        self._call(step, function, native)

    def reject(self, data: bytes) -> None:
        self._call("reject", self._cm.rdma_reject, ffi.from_buffer(data), len(data))

    def establish(self) -> None:
        self._call("establish", self._cm.rdma_establish)

    def notify(self, event: int) -> None:
        self._call("notify", self._cm.rdma_notify, event)

    def disconnect(self) -> None:
        """It fails only when there is nothing to end."""
        self._cm.rdma_disconnect(self.pointer)

    def join(self, sockaddr: bytes, send_only: bool, number: int) -> None:
        storage = _storage(sockaddr)
        mask = lib.RDMA_CM_JOIN_MC_ATTR_ADDRESS | lib.RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS
        flags = lib.RDMA_MC_JOIN_FLAG_FULLMEMBER
        if send_only:
            flags = lib.RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER
        fields = [mask, flags, ffi.cast("void *", storage)]
        attr = ffi.new("struct rdma_cm_join_mc_attr_ex *", fields)
        context = ffi.cast("void *", number)
        self._call("join the group", self._cm.rdma_join_multicast_ex, attr, context)

    def leave(self, sockaddr: bytes) -> None:
        storage = _storage(sockaddr)
        self._call("leave the group", self._cm.rdma_leave_multicast, ffi.cast("void *", storage))

    def close(self) -> None:
        self.on_event = None
        self.when_idle(self._destroy)

    def _destroy(self) -> None:
        self._cm.rdma_destroy_id(self.pointer)
        self._forget()

    def close_slowly(self, done: Callable[[], None]) -> None:
        """Destroy an id whose connect has no outcome yet. `done` is called with the lock."""

        def destroyed(_: RdmaOSError | None) -> None:
            self._forget()
            done()

        def start() -> None:
            # Once it is destroyed, a new id may get its address before we have the lock again.
            self._channel.ids[self] = self._channel.ids.pop(self.pointer)
            destroy = functools.partial(self._cm.rdma_destroy_id, self.pointer)
            self.in_background(PEER_CALLS, destroy, destroyed)

        self.on_event = None
        self.when_idle(start)

    def _forget(self) -> None:
        del self._channel.ids[self if self in self._channel.ids else self.pointer]
        self._channel.close_if_unused()


def _datagram_param(ud: Any, data: bytes) -> ConnParam:
    return ConnParam(data, qp_num=ud.qp_num, qkey=ud.qkey, ah_attr=read_ah(ud.ah_attr))


def _storage(sockaddr: bytes) -> Any:
    storage = ffi.new("uint64_t[16]")
    ffi.memmove(storage, sockaddr, len(sockaddr))
    return storage


def _milliseconds(seconds: float | None) -> int:
    return max(int(min(seconds if seconds is not None else 86400, 86400) * 1000), 1)
