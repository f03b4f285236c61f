"""Raw framing, for foreign peers: one `send` is one SEND, and there is no flow control."""

from collections import deque

from rdmacm_core.endpoint.protocol import Layout, Protocol
from rdmacm_core.endpoint.sending import Outgoing
from rdmacm_core.endpoint.workqueue import Operation
from rdmacm_core.errors import RdmaError, RdmaOSError
from rdmacm_core.verbs import Access, Opcode, QueuePair


class RawSend(Outgoing):
    def __init__(self, raw: "Raw", parts: list[memoryview]) -> None:
        super().__init__()
        self._raw = raw
        self._data = parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def post(self) -> None:
        raw, data, self._data = self._raw, self._data, memoryview(b"")
        if self.error:
            return
        if len(data) <= raw.layout.inline_size:
            raw.work.send(bytes(data))
            self.done = True
        else:
            try:
                self._regions.append(region := raw.pd.register_view(data, Access.NONE))
            except RdmaOSError as error:
                return self.cancel(error)
            raw.work.post(Opcode.SEND, region[:], self._region_done)
        self.posted = True
        raw.messages_sent += 1
        raw.bytes_sent += len(data)

    def cancel(self, error: RdmaError) -> None:
        if not self.posted:
            self.error, self._data = error, memoryview(b"")
        self._let_go_of_buffers()


class Raw(Protocol):
    __slots__ = ("_sends",)

    def __init__(self, qp: QueuePair, layout: Layout, confirms_by_read: bool) -> None:
        super().__init__(qp, layout, confirms_by_read)
        self._sends: deque[RawSend] = deque()

    @property
    def can_start_send(self) -> bool:
        return not self._sends and self.work.room > 0

    def send_at_once(self, data: bytes | bytearray) -> bool:
        if not self.can_start_send:
            return False
        self.work.send(bytes(data))
        self.messages_sent += 1
        self.bytes_sent += len(data)
        return True

    def start_send(self, parts: list[memoryview]) -> Operation:
        limit = self.pd.device.capabilities.max_transfer_size
        self.check_size(sum(map(len, parts)), limit, "the device's")
        send = RawSend(self, parts)
        self._sends.append(send)
        self.pending.add(send)
        self.advance()
        return send

    def advance(self) -> None:
        while self._sends and self.work.room > 0:
            self._sends.popleft().post()
        super().advance()

    def begin_close(self, error: RdmaOSError) -> Operation:
        self.cancel_waited(error)
        flush = self.new_flush()
        flush.done = not self.messages_sent and self.work.idle
        return self.start_transfer(flush)

    def on_message(self, start: int, length: int) -> None:
        self.deliver(self._arena[start : start + length])
        self.on_inbox_room()

    def on_inbox_room(self) -> None:
        self.held_back = self.inbox_size >= self.receive_limit
        if not self.held_back:
            self.repost()

    def release(self, error: RdmaError) -> None:
        self._sends.clear()
        super().release(error)
