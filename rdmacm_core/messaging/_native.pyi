"""The door to the Messenger. native/messenger.h and native/driver.h explain the constants."""

from typing import Any, final

from _typeshed import ReadableBuffer

MESSENGER_CONNECTING: int
MESSENGER_OPEN: int
MESSENGER_CLOSING: int
MESSENGER_ENDED: int
RAIL_UP: int
RAIL_LOST: int
CAUSE_NONE: int
CAUSE_PEER_CLOSED: int
CAUSE_PEER_ABORTED: int
CAUSE_VIOLATION: int
CAUSE_COMPLETION: int
CAUSE_VERB: int
CAUSE_NO_MEMORY: int
CAUSE_FENCED: int
CAUSE_HOST: int
OUTCOME_PENDING: int
OUTCOME_DONE: int
OUTCOME_CANCELLED: int
OUTCOME_ENDED: int
OUTCOME_TOO_LARGE: int
OUTCOME_BUFFER_TOO_SMALL: int
OUTCOME_WOULD_BLOCK: int
OUTCOME_NO_MEMORY: int
OUTCOME_TOO_MANY: int
OUTCOME_STALE: int
OUTCOME_FORBIDDEN: int
OUTCOME_OUTSIDE: int
OUTCOME_UNREACHABLE: int
FAILURE_INHERITED: int
FAILURE_BAD_TIMEOUT: int
FAILURE_BAD_SPAN: int
FAILURE_OTHER_LOOP: int
OPERATION_SEND: int
OPERATION_RECEIVE: int
OPERATION_PEEK: int
OPERATION_FLUSH: int
OPERATION_PROBE: int
OPERATION_CLOSE: int
OPERATION_CLOSE_ABRUPTLY: int
NOTICE_ENDED: int
NOTICE_DONE: int
NOTICE_WANTS_WINDOWS: int
NOTICE_WANTS_STAGING: int
NOTICE_NEEDS_STAGING: int
NOTICE_WANTS_REST: int
NOTICE_WANTS_WATCH: int
NOTICE_RAIL_CHANGED: int
NOTICE_POSTED: int
PATIENCE_NONE: int
PATIENCE_POLL: int
PATIENCE_SPIN: int
MOST_OPEN_TRANSFERS: int
SPARE_SLOTS: int
SPARE_SLOTS_TO_REJOIN: int
TOKEN_OFFSET_BITS: int

_Memory = tuple[int, int, int, int, int]
"""Where it is, its length, the adapter's address for it, its lkey and its rkey."""
_Target = tuple[int, int, int]
"""An address, an rkey and a length."""

class Failure(Exception):
    """Its arguments are an OUTCOME or a FAILURE, and the size, row or pair that it concerns."""

def is_plain(buffer: object, writable: bool, /) -> bool:
    """Whether an operation can take it as it is. If not, `as_bytes` converts it or says why."""

def use_progress(table: int, /) -> None: ...

@final
class Poller:
    def fileno(self) -> int: ...
    def run(self) -> list[int]:
        """Drive the Messengers that are ready, and return the tokens that have news."""

@final
class Operation:
    @property
    def outcome(self) -> int: ...
    @property
    def serial(self) -> int: ...
    def advance(self, patience: int, /) -> bool:
        """Work on it without sleeping. This and the next two return whether it is done."""

    def wait(self, timeout: float | None, /) -> bool: ...
    def cancel(self) -> bool: ...
    def give_back(self) -> None:
        """Cancel a receive, even one that has its message."""

    def watch(self, poller: Poller, token: int, /) -> bool:
        """Have the poller report its next news. False if it has news already."""

    def result(self) -> Any: ...
    def notice_when_done(self) -> None: ...
    def enlist(self) -> None:
        """Have `next_finished` give a transfer that nobody is about to wait for."""

    def unlist(self) -> None: ...
    def close(self) -> None:
        """Let go of it and its buffers. No other thread may be using it."""

@final
class Keys:
    """A `struct region`, from its place, its length and whether it is in host memory."""

    def __new__(cls, place: int, length: int, on_host: bool, /) -> Keys: ...
    def add(
        self, device: int, access: int, address: int, lkey: int, rkey: int, witness: _Target, /
    ) -> None: ...
    def close(self) -> None: ...

@final
class Exports:
    def add(self, id: int, keys: Keys, access: int, /) -> None: ...
    def withdraw(self, id: int, /) -> int:
        """Each call gives the name of one more Messenger whose peer has asked, and at last 0."""

@final
class Messenger:
    def __new__(cls, *, serial: int, raw: bool, max_message_size: int) -> Messenger: ...
    def call(self, kind: int, buffers: Any, timeout: float | None, /) -> Any:
        """A whole operation on unregistered buffers. A send with no time takes a copy."""

    def start(self, kind: int, buffers: Any, patience: int, /) -> Operation: ...
    def start_transfer(
        self,
        reads: bool,
        pairs: list[tuple[Keys, int, int, int, int, int]],
        spans: ReadableBuffer,
        columns: int,
        notify: bytes | None,
        held: bool,
        /,
    ) -> Operation:
        """A pair is an offset and a length in a region, and a token's address, rkey and length."""

    def next_finished(self) -> int: ...
    def serve(self, exports: Exports, name: int, /) -> None: ...
    def revoke(self, id: int, /) -> None: ...
    def expect_question(self) -> None: ...
    def set_receive_limit(self, limit: int, /) -> None: ...
    def catch_up(self) -> None:
        """Handle what has arrived, and leave any work under way to the progress thread."""

    def announce_abort(self) -> None: ...
    def expect_no_rail(self) -> None: ...
    def end(self) -> None: ...
    def unwatch(self) -> bool: ...
    def rest(self) -> bool: ...
    def status(self) -> tuple[Any, ...]: ...
    def has_ended(self) -> bool: ...
    def descriptor(self) -> int: ...
    def close_descriptor(self) -> None: ...

@final
class Rail:
    def __new__(
        cls,
        messenger: Messenger,
        serial: int,
        handles: tuple[int, int, int, int, int],
        sizes: tuple[int, ...],
        memory: tuple[_Memory, _Memory, _Memory],
        device: int,
        relaxed: bool,
        exposes_sinks: bool,
        /,
    ) -> Rail:
        """`handles` are what `give_to_messenger` returns; with four zeros it posts to the rings.

        `sizes` are `Layout.for_messenger`. `memory` is the slots, the send ring and the probe sink.
        """

    def meet(
        self,
        *,
        number: int,
        rank: int,
        credits: int,
        slot_size: int,
        writes: bool,
        reads: bool,
        probe: _Target,
        max_message_size: int,
        rejoins: bool,
    ) -> None: ...
    def commit(self, proof: bytes, /) -> None: ...
    def admit(self) -> None: ...
    def probe(self) -> None: ...
    def provide(self, asked: int, pool: _Memory, /) -> None: ...
    def lose(self) -> None: ...
    def shut(self) -> None: ...
    def status(self) -> tuple[Any, ...]: ...
    def take_posted(
        self,
    ) -> list[tuple[int, int, int, bool, bytes | None, tuple[int, int, int], int, int]]:
        """For each: receives or 0, opcode, id, signalled, inline data, SGE, address and rkey."""

    def push(self, completions: bytes, /) -> None: ...
