"""Message framing: credits, and the meaning of each kind of SEND.

Each side may have `credits` messages unanswered. Slots are posted again before their credits go
back, and a CREDIT returns at least half of them, so at most two are ever on the way. That bound,
like those on the other control messages, is why they need no credit themselves.
"""

import errno
from collections import deque

from rdmacm_core.endpoint import wire
from rdmacm_core.endpoint.gather import Cursor, Staging
from rdmacm_core.endpoint.greeting import SMALLEST_SLOT, TAKES_WRITES, Greeting
from rdmacm_core.endpoint.protocol import Layout, Protocol
from rdmacm_core.endpoint.receiving import Intake, Landing, Offered
from rdmacm_core.endpoint.sending import Send
from rdmacm_core.endpoint.wire import COMMIT, DATA, HEADER, Violation
from rdmacm_core.endpoint.workqueue import Flush, Operation
from rdmacm_core.errors import ConnectionClosed, RdmaError, RdmaOSError
from rdmacm_core.verbs import QueuePair

_pack_header = HEADER.pack
_unpack_header = HEADER.unpack_from
_HEADER_SIZE = HEADER.size


class Framed(Protocol):
    __slots__ = (
        "_farewell", "_final_flush", "_fragments", "_fragments_size", "_half", "_intake",
        "_largest_message", "_owed", "_peer", "_peer_has", "_quarter", "_sends", "credits",
        "credits_offered", "granted_ahead", "landing", "offered", "offers_sent", "owes_abort",
        "payload_size", "staging", "writes",
    )  # fmt: skip

    def __init__(self, qp: QueuePair, layout: Layout, confirms_by_read: bool) -> None:
        self.credits = 0
        self.payload_size = -1
        self.writes = False
        self.owes_abort = False
        self.offers_sent = 0
        self.granted_ahead: tuple[int, int, int] | None = None
        self.landing: Landing | None = None
        self.offered: Offered | None = None
        super().__init__(qp, layout, confirms_by_read)
        self.credits_offered = layout.slots - wire.SPARE_SLOTS
        self._half = (self.credits_offered + 1) // 2
        self._quarter = (self._half + 1) // 2
        self._largest_message = layout.max_message_size
        self._owed = 0
        self._peer_has = 0
        """How many of our messages the peer has said that it has, in 32 bits."""
        self._peer = Greeting(0)
        self._sends: deque[Send] = deque()
        self.staging = Staging()
        self._farewell: Operation | None = None
        self._final_flush: Flush | None = None
        self._fragments: bytearray | None = None
        self._fragments_size = 0
        self._intake: Intake | None = None
        """Made for the first large message."""

    def meet(self, peer: Greeting) -> None:
        self._peer = peer
        self.probe_target = peer.probe_target
        self.credits = peer.credits
        self.payload_size = min(peer.slot_size, self.layout.inline_size) - HEADER.size
        self.largest_at_once = min(self.payload_size, peer.max_message_size)
        self.writes = self.pd.device.capabilities.write and bool(peer.features & TAKES_WRITES)

    def commit(self) -> None:
        """Tell the listener that this attempt is the one."""
        self.ready = True
        self.send_control(COMMIT)

    # Outward

    @property
    def can_start_send(self) -> bool:
        return not self._sends and self.credits > self.owes_abort and self.work.room > 0

    def send_at_once(self, data: bytes | bytearray) -> bool:
        work = self.work
        if self._sends or self.owes_abort or not self.credits or work.room <= 0:
            return False
        returned = self._release_credits() if self._owed >= self._quarter else 0
        work.send(_pack_header(0, self.messages_received & 0xFFFFFFFF, DATA, returned) + data)
        self.credits -= 1
        self.messages_sent += 1
        self.bytes_sent += len(data)
        return True

    def start_send(self, parts: list[memoryview]) -> Operation:
        size = sum(map(len, parts))
        self.check_size(size, self._peer.max_message_size, "the peer's max_message_size")
        send = Send(self, parts, size)
        self._sends.append(send)
        self.pending.add(send)
        self.advance()
        return send

    def start_flush(self, flush: Flush, *, advance: bool = True) -> Operation:
        if not self._sends:
            return super().start_flush(flush, advance=advance)
        self._sends[-1].flushes.append(flush)
        self.pending.add(flush)
        return flush

    def send_credited(self, kind: int, body: bytes, word: int = 0, size: int = 0) -> None:
        self.credits -= 1
        returned = self._release_credits() if self._owed >= self._quarter else 0
        self.work.send(_pack_header(size, word, kind, returned) + body)

    def send_control(self, kind: int, body: bytes = b"", word: int = 0, credits: int = 0) -> None:
        self.work.send_control(_pack_header(0, word, kind, credits) + body)

    def advance(self) -> None:
        sends = self._sends
        while True:
            if self.owes_abort and self.credits and self.work.room > 0:
                self.owes_abort = False
                self.send_credited(wire.ABORT, b"")
            if not sends or (self.owes_abort and not sends[0].error) or not sends[0].post():
                break
            for flush in sends.popleft().flushes:
                super().start_flush(flush, advance=False)
        if self._transfers or self.unwaited:
            super().advance()
        if self._farewell and not sends and not self._transfers:
            self._say_goodbye(self._farewell)

    def _say_goodbye(self, farewell: Operation) -> None:
        """Confirm first: once the peer has our CLOSE, it may go without answering anything."""
        if not self._final_flush and self.may_have_lost_data:
            self._final_flush = flush = self.new_flush()
            self.start_flush(flush)
        elif not self._final_flush or self._final_flush.done:
            self._farewell = None
            self.work.send_control(_pack_header(0, 0, wire.CLOSE, 0), farewell.finish)

    def begin_close(self, error: RdmaOSError) -> Operation:
        self.cancel_waited(error)
        self._farewell = farewell = Operation()
        self.pending.add(farewell)
        self.advance()
        return farewell

    def announce_abort(self) -> None:
        if self.ready and self.work.room > 0:
            self.send_control(wire.CLOSE, word=1)

    @property
    def may_have_lost_data(self) -> bool:
        # Only its CLOSE shows that a peer has gone: a cut link can look like any other ending.
        confirmed = self.messages_sent & 0xFFFFFFFF == self._peer_has and not self.writes_started
        unsent = any(
            isinstance(send, Send) and not (send.posted or send.cancelled) for send in self.unwaited
        )
        return not self.peer_ended and (unsent or (not confirmed and self.unflushed))

    # Inward

    def on_message(self, start: int, length: int) -> None:
        if (length := length - _HEADER_SIZE) < 0:
            raise Violation("the peer sent a message with no header")
        size, word, kind, credits = _unpack_header(self._arena, start)
        start += _HEADER_SIZE
        body = self._arena[start : start + length]
        if credits:
            self.credits += credits
            if self.credits > self._peer.credits:
                raise Violation("the peer returned more credits than it gave")
        if kind >= COMMIT:
            self.repost()
            return self._on_control(kind, word, body)
        self._owed = owed = self._owed + 1
        if owed > self.credits_offered:
            raise Violation("the peer sent more than its credits allow")
        if kind == DATA and self.ready and self._fragments is None and self.offered is None:
            if length > self._largest_message:
                self._refuse_size(length)
            self._peer_has = word or self._peer_has
            self.inbox.append(body)
            self.messages_received += 1
            self.bytes_received += length
        else:
            self._on_part(kind, word, size, body)
        if owed >= self._half:
            self.on_inbox_room()

    def on_inbox_room(self) -> None:
        if self._owed >= self._half and (credits := self._release_credits()):
            self.send_control(wire.CREDIT, credits=credits)

    def _release_credits(self) -> int:
        self.held_back = self.inbox_size >= self.receive_limit
        if self.held_back:
            return 0
        self.repost()
        owed, self._owed = self._owed, 0
        return owed

    def _on_part(self, kind: int, word: int, size: int, body: bytearray) -> None:
        between_messages = self.ready and self._fragments is None and self.offered is None
        if kind == wire.ABORT:
            self._fragments = None
            if self._intake:
                self._intake.discard()
        elif kind == wire.MORE and self._fragments is not None:
            self._add_fragment(self._fragments, body)
        elif kind not in (wire.BEGIN, wire.OFFER) or not between_messages:
            raise Violation(f"the peer sent a message of kind {kind} that is cut or out of place")
        elif size > self.layout.max_message_size:
            self._refuse_size(size)
        elif kind == wire.BEGIN:
            self._fragments, self._fragments_size = bytearray(), size
            self._add_fragment(self._fragments, body)
        elif not size or word < SMALLEST_SLOT or not self.writes:
            raise Violation("the peer made an offer that cannot be taken")
        else:
            self._intake = self._intake or Intake(self)
            self._intake.on_offer(size, min(word, self.layout.window))

    def _refuse_size(self, size: int) -> None:
        limit = self.layout.max_message_size
        raise Violation(f"the peer began a message of {size} bytes; max_message_size is {limit}")

    def _add_fragment(self, fragments: bytearray, body: bytearray) -> None:
        if len(fragments) + len(body) > self._fragments_size:
            raise Violation("the peer's fragments are longer than their message")
        fragments += body
        if len(fragments) == self._fragments_size:
            self._fragments = None
            self.deliver(fragments)

    def _on_control(self, kind: int, word: int, body: bytearray) -> None:
        if kind == COMMIT and not self.ready:
            self.ready = True
        elif kind == wire.GRANT and len(body) >= wire.WINDOW.size and self.ready:
            self._on_grant(word, wire.WINDOW.unpack_from(body))
        elif kind == wire.WRITTEN and self._intake and self._intake.windows:
            self._intake.on_written(word)
        elif kind == wire.CLOSE:
            self.peer_ended = True
            how, code = ("aborted", errno.ECONNRESET) if word else ("closed", errno.EPIPE)
            self.fail(ConnectionClosed(f"the peer {how} the connection", code))
        elif kind != wire.CREDIT:
            raise Violation(f"the peer sent a message of kind {kind} that is cut or out of place")

    def _on_grant(self, number: int, window: tuple[int, int, int]) -> None:
        send = self._sends[0] if self._sends else None
        if self.granted_ahead or (send and len(send.grants) >= wire.MAX_WINDOWS):
            raise Violation("the peer granted too many windows")
        if number == wire.next_offer(self.offers_sent):
            self.granted_ahead = window
        elif send and number and send.offer_number == number and not (send.error or send.posted):
            send.grants.append(window)
        else:
            self.send_control(wire.WRITTEN)  # For a message that was cancelled meanwhile.

    def on_whole(self, message: Offered) -> None:
        self.offered = None
        if message.landing:
            self.landing = None
            message.landing.size, message.landing.done = message.size, True
            self.messages_received += 1
            self.bytes_received += message.size
            self.bytes_taken += message.size
        elif message.buffer is not None:
            self.deliver(message.buffer)

    def pull(self) -> None:
        if self._intake and not self.error:
            self._intake.pull()

    def rest(self) -> None:
        self.staging.clear()
        if self._intake:
            self._intake.rest()

    def withdraw(self, landing: Landing) -> None:
        """Give a `recv_into` its buffers back. Whatever has come of the message is kept."""
        if landing.size is not None:
            size, landing.size = landing.size, None
            self.inbox.appendleft(bytearray().join(Cursor(landing.parts, size).take(size)))
            self.bytes_taken -= size
        elif self._intake and self.offered and self.offered.landing is landing:
            if not self.pd.device.capabilities.movable_regions:
                return  # It is done when the message has come, or the connection has ended.
            self.offered.leave_landing(self._intake.windows)
        if self.landing is landing:
            self.landing = None
        landing.done = True

    def release(self, error: RdmaError) -> None:
        if self._intake:
            self._intake.release()
        self._intake = self._fragments = None
        self._sends.clear()
        self.staging.clear()
        if self.landing:
            self.landing.done, self.landing = True, None
        super().release(error)
