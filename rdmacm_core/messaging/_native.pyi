"""The door to the Messenger. native/messenger.h and native/driver.h explain the constants."""

from typing import Any, final

from _typeshed import ReadableBuffer

MESSENGER_CONNECTING: int
MESSENGER_OPEN: int
MESSENGER_CLOSING: int
MESSENGER_ENDED: int
CAUSE_NONE: int
CAUSE_PEER_CLOSED: int
CAUSE_PEER_ABORTED: int
CAUSE_VIOLATION: int
CAUSE_COMPLETION: int
CAUSE_VERB: int
CAUSE_NO_MEMORY: int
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
NOTICE_OPEN: int
NOTICE_ENDED: int
NOTICE_WANTS_WINDOWS: int
NOTICE_WANTS_STAGING: int
NOTICE_WANTS_REST: int
NOTICE_POSTED: int
PATIENCE_NONE: int
PATIENCE_POLL: int
PATIENCE_SPIN: int
MOST_OPEN_TRANSFERS: int

_Memory = tuple[int, int, int, int, int]
"""Where it is, its length, the adapter's address for it, its lkey and its rkey."""

class Failure(Exception):
    """Its arguments are an OUTCOME or a FAILURE, and the size or the row that it concerns."""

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
    def watch(self, poller: Poller, descriptor: int, token: int, /) -> bool:
        """Have the poller report its next news. False if it has news already."""

    def result(self) -> Any: ...
    def enlist(self) -> None:
        """Have `next_finished` give a transfer that nobody is about to wait for."""

    def unlist(self) -> None: ...
    def close(self) -> None:
        """Let go of it and its buffers. No other thread may be using it."""

@final
class Messenger:
    def __new__(
        cls,
        *,
        handles: tuple[int, int, int, int],
        serial: int,
        raw: bool,
        slots: _Memory,
        send_ring: _Memory,
        probe_sink: _Memory,
        slot_size: int,
        slot_count: int,
        send_depth: int,
        max_inline: int,
        max_frame: int,
        max_request: int,
        transfer_budget: int,
        max_message_size: int,
    ) -> Messenger:
        """With handles of 0, it posts to the rings."""

    def call(self, kind: int, buffers: Any, timeout: float | None, /) -> Any:
        """A whole operation on unregistered buffers. A send with no time takes a copy."""

    def start(self, kind: int, buffers: Any, patience: int, /) -> Operation: ...
    def start_transfer(
        self,
        reads: bool,
        pairs: bytes,
        spans: ReadableBuffer,
        columns: int,
        notify: bytes | None,
        confirmed: bool,
        /,
    ) -> Operation: ...
    def next_finished(self) -> int: ...
    def meet(
        self,
        *,
        credits: int,
        slot_size: int,
        max_message_size: int,
        writes: bool,
        reads: bool,
        probe: tuple[int, int, int],
    ) -> None: ...
    def open(self, proof: bytes | None, /) -> None: ...
    def set_receive_limit(self, limit: int, /) -> None: ...
    def catch_up(self) -> None:
        """Handle what has arrived, and leave any work under way to the progress thread."""

    def announce_abort(self) -> None: ...
    def lose(self) -> None: ...
    def end(self) -> None: ...
    def provide(self, asked: int, pool: _Memory, /) -> None: ...
    def rest(self) -> bool: ...
    def status(self) -> tuple[Any, ...]: ...
    def descriptor(self) -> int: ...
    def close_descriptor(self) -> None: ...
    def take_posted(
        self,
    ) -> list[tuple[int, int, int, bool, bytes | None, tuple[int, int, int], int, int]]:
        """For each: receives or 0, opcode, id, signalled, inline data, SGE, address and rkey."""

    def push(self, completions: bytes, /) -> None: ...
