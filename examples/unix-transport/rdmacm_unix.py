"""An rdmacm transport over Unix sockets: unix:///path/to/socket, or unix://@abstract-name."""

import errno
import os
import socket
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

from pydantic import Field

from rdmacm_core import Address, ConnParam, EventType, PortSpace, RdmaOSError
from rdmacm_core import transport as contract
from rdmacm_core.pure import FrameStream, PureDevice, PureQueuePair
from rdmacm_core.transport import Duration, IdOwner, Timer, service
from rdmacm_core.verbs import Access, Opcode, ProtectionDomain, QpInit, QpState, WcStatus

# The first byte of a frame is one of these, or the Opcode of a request.
CONNECT, ACCEPT, REJECT, ANSWER = range(16, 20)
GREETING = struct.Struct("!BBB")  # kind, initiator depth, responder resources; then private data
REQUEST = struct.Struct("!BIQI")  # opcode, key, address, length; then what is sent or written
MAX_TRANSFER = 4 << 20


class UnixSettings(contract.TransportSettings):
    """Settings for Unix sockets."""

    mode: int = Field(0o600, ge=0, le=0o777)
    """The permissions of a listener's socket file."""
    handshake_timeout: Duration = Field(30.0, gt=0)
    """How long either side waits for the other's greeting."""


class UnixQueuePair(PureQueuePair):
    """Sends one request at a time and waits for its answer, which keeps order and bounds memory."""

    stream: FrameStream
    asked: int | None = None
    """The number of bytes due in the answer to the request under way."""

    def transmit(self) -> None:
        if self.asked is not None or (request := self.pending()) is None:
            return
        reading = request.opcode is Opcode.READ
        if (payload := b"" if reading else self.gather()) is None:
            return self.complete(WcStatus.LOC_PROT_ERR)
        self.asked = sum(sge.length for sge in request.sges) if reading else 0
        header = REQUEST.pack(request.opcode, request.rkey, request.remote_address, self.asked)
        self.stream.send(header, payload)

    def on_frame(self, frame: bytes) -> None:
        with self.pd.lock:
            if frame[0] == ANSWER:
                return self.on_answer(WcStatus(frame[1]), frame[2:])
            status, data = self.serve(frame)
            self.stream.send(bytes([ANSWER, status]), data)
            if status is not WcStatus.SUCCESS:
                self.fail(f"the peer's request failed with {status.name}")

    def on_answer(self, status: WcStatus, data: bytes) -> None:
        asked, self.asked = self.asked, None
        if self.pending():
            truncated = status is WcStatus.SUCCESS and len(data) != asked
            self.complete(WcStatus.BAD_RESP_ERR if truncated else status, data)
            self.transmit()

    def serve(self, frame: bytes) -> tuple[WcStatus, bytes]:
        opcode, key, at, size = REQUEST.unpack_from(frame)
        data = frame[REQUEST.size :]
        if self.state is not QpState.RTS or size > MAX_TRANSFER:
            return WcStatus.REM_OP_ERR, b""
        if opcode == Opcode.SEND:
            return self.deliver(data), b""
        if opcode == Opcode.READ:
            if (source := self.pd.resolve(key, at, size, Access.REMOTE_READ)) is not None:
                return WcStatus.SUCCESS, bytes(source)
        elif (target := self.pd.resolve(key, at, len(data), Access.REMOTE_WRITE)) is not None:
            target[:] = data
            return WcStatus.SUCCESS, b""
        return WcStatus.REM_ACCESS_ERR, b""


class UnixId(contract.TransportId):
    sock: socket.socket
    stream: FrameStream | None = None
    qp: UnixQueuePair | None = None
    timer: Timer | None = None
    """Runs while a request awaits its reply."""
    connected = False

    def __init__(self, owner: IdOwner, device: PureDevice) -> None:
        super().__init__(owner)
        self.device = self.adapter = device
        self.undo = ExitStack()
        self.strangers: dict[FrameStream, Timer] = {}  # Peers that have yet to greet a listener.

    def bind(self, address: Address) -> None:
        if not address.opaque or self.owner.port_space is not PortSpace.TCP:
            raise contract.NotMine(f"{address} is not the path of a stream socket")
        self.sock = self.undo.enter_context(socket.socket(socket.AF_UNIX))
        self.sock.setblocking(False)
        try:
            self.sock.bind(_to_path(address))
            if address.host[:1] not in ("@", ""):
                self.undo.callback(Path(address.host).absolute().unlink, missing_ok=True)
                os.chmod(address.host, self.owner.settings.mode)
        except OSError as error:
            self.undo.close()
            raise RdmaOSError(f"cannot bind {address}: {error}", error.errno) from error
        self.local_address = _to_address(self.sock.getsockname())

    def resolve_addr(self, destination: Address, timeout: float) -> None:
        if not destination.opaque:
            raise contract.NotMine(f"{destination} is not the path of a socket")
        if self.local_address is None:
            self.bind(Address("", opaque=True))  # Linux makes up an abstract name.
        self.peer_address = destination
        self.owner.report(EventType.ADDR_RESOLVED)

    def listen(self, backlog: int) -> None:
        self.sock.listen(socket.SOMAXCONN)
        service.add_reader(self.sock.fileno(), self.on_stranger)
        self.undo.callback(service.remove_reader, self.sock.fileno())

    def on_stranger(self) -> None:
        with suppress(BlockingIOError):
            sock, name = self.sock.accept()
            stream = FrameStream(
                sock,
                lambda frame: self.on_greeting(stream, _to_address(name), frame),
                lambda reason: self.dismiss(stream),
                GREETING.size + self.adapter.capabilities.max_connect_data,
            )
            patience = self.owner.settings.handshake_timeout
            self.strangers[stream] = service.call_later(patience, lambda: self.dismiss(stream))

    def on_greeting(self, stream: FrameStream, peer: Address, frame: bytes) -> None:
        def make_child(owner: IdOwner) -> UnixId:
            child = type(self)(owner, self.adapter)
            child.local_address, child.peer_address, child.stream = self.local_address, peer, stream
            stream.on_frame, stream.on_end = child.on_frame, child.on_end
            stream.max_frame = REQUEST.size + MAX_TRANSFER
            self.strangers.pop(stream).cancel()
            return child

        valid = len(frame) >= GREETING.size and frame[0] == CONNECT
        if not (valid and self.owner.offer(make_child, _read_greeting(frame))):
            self.dismiss(stream)

    def dismiss(self, stream: FrameStream) -> None:
        self.strangers.pop(stream).cancel()
        stream.close()

    def create_qp(self, pd: ProtectionDomain, init: QpInit) -> UnixQueuePair:
        self.qp = UnixQueuePair(pd, init)
        return self.qp

    def connect(self, param: ConnParam) -> None:
        assert self.peer_address is not None
        try:
            self.sock.connect(_to_path(self.peer_address))
        except OSError as error:
            return self.on_end(str(error), EventType.REJECTED, error.errno or errno.EINVAL)
        self.stream = FrameStream(
            self.sock, self.on_frame, self.on_end, REQUEST.size + MAX_TRANSFER
        )
        self.greet(CONNECT, param)
        self.timer = service.call_later(
            self.owner.settings.handshake_timeout,
            lambda: self.on_end("no answer came", EventType.UNREACHABLE, errno.ETIMEDOUT),
        )

    def accept(self, param: ConnParam) -> None:
        if self.stream is None or self.stream.closed:
            raise RdmaOSError("the peer has given up", errno.ECONNRESET)
        self.greet(ACCEPT, param)
        self.become_connected(ConnParam())

    def reject(self, private_data: bytes) -> None:
        self.greet(REJECT, ConnParam(private_data))
        self.hang_up("the request was rejected")

    def disconnect(self) -> None:
        if self.connected:
            self.on_end("the connection was closed by this side")

    def close(self) -> None:
        self.hang_up("the id was closed")
        for stream in list(self.strangers):
            self.dismiss(stream)
        self.undo.close()

    def greet(self, kind: int, param: ConnParam) -> None:
        if self.stream:
            depths = param.initiator_depth, param.responder_resources
            self.stream.send(GREETING.pack(kind, *depths), param.private_data)

    def become_connected(self, param: ConnParam) -> None:
        assert self.qp is not None and self.stream is not None
        self.connected, self.qp.stream = True, self.stream
        self.qp.start()
        self.owner.report(EventType.ESTABLISHED, param=param)

    def on_frame(self, frame: bytes) -> None:
        try:
            if self.connected and self.qp:
                self.qp.on_frame(frame)
            elif self.timer and frame[0] == ACCEPT:
                self.timer.cancel()
                self.become_connected(_read_greeting(frame))
            else:
                self.hang_up("the peer rejected the request")
                self.owner.report(EventType.REJECTED, -errno.ECONNRESET, _read_greeting(frame))
        except (IndexError, ValueError, struct.error):
            self.on_end("the peer sent a malformed frame")

    def on_end(self, why: str, failure: EventType = EventType.REJECTED, code: int = 0) -> None:
        if self.connected:
            self.owner.report(EventType.DISCONNECTED, detail=why)
        else:
            refused = failure is EventType.REJECTED
            self.owner.report(failure, -(code or errno.ECONNREFUSED), detail=why, refused=refused)
        self.hang_up(why)

    def hang_up(self, why: str) -> None:
        self.connected = False
        if self.timer:
            self.timer.cancel()
        if self.stream:
            self.stream.close()
        if self.qp:
            self.qp.fail(why)


class UnixTransport(contract.Transport):
    capabilities = contract.Capabilities(
        read=True,
        write=True,
        acknowledged=True,
        max_read_depth=16,
        max_sge=8,
        max_read_sge=8,
        max_transfer_size=MAX_TRANSFER,
    )

    def __init__(self) -> None:
        self.device = PureDevice("unix0", self.capabilities)

    def create_id(self, owner: IdOwner) -> UnixId:
        return UnixId(owner, self.device)

    def devices(self, settings: UnixSettings) -> list[contract.DeviceInfo]:
        return [contract.DeviceInfo(name=self.device.name, capabilities=self.capabilities)]


def _read_greeting(frame: bytes) -> ConnParam:
    _, their_depth, their_resources = GREETING.unpack_from(frame)
    data = frame[GREETING.size :]
    return ConnParam(data, responder_resources=their_depth, initiator_depth=their_resources)


def _to_path(address: Address) -> str:
    return "\0" + address.host[1:] if address.host.startswith("@") else address.host


def _to_address(name: str | bytes) -> Address:
    return Address(os.fsdecode(name).replace("\0", "@"), opaque=True)


@contract.hookimpl
def rdmacm_plugin() -> contract.Plugin:
    return contract.Plugin(
        name="unix",
        contract_version=1,
        settings=UnixSettings,
        backends=[contract.BackendSpec("soft", UnixTransport)],
        parse_address=lambda text: Address(text, opaque=True),
    )
