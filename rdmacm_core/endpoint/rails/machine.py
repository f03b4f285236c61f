"""Every decision about the rails of one connection, with no I/O and no clock.

The driver reports what happened, calls `advance`, and carries out what `Io` is told. Both ends run
the same machine. It counts on two things from a rail: frames arrive in order until it fails, and
once an end has shut it, it touches no memory at that end.

- A rail has a number that is never used again. A path that returns is a new rail.
- A fragment is on one rail until it is acknowledged there, or that rail is lost. Then it goes again
  on another, and the receiver drops what it has seen.
- A piece of a transfer on a lost rail is in doubt, since its WRITEs may still be in the network. It
  is neither repeated nor given up until the peer says that it has shut its end too: the fence.
- A job is reported only when none of its pieces is under way or in doubt. The one exception is the
  end of the connection, which fails the job.
- What must reach the peer and is not a fragment (FENCE, CLOSE, room in the window) goes on every
  rail, those that join later included, and does no harm twice.
"""

import errno
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from typing import Protocol

from rdmacm_core.endpoint.rails import frames, liveness
from rdmacm_core.endpoint.rails.frames import Frame, Hello, Key, Kind, Violation
from rdmacm_core.endpoint.rails.ordering import SMALLEST_FRAGMENT, Fragment, Outbox, Reassembly
from rdmacm_core.endpoint.rails.striping import Meter, next_piece
from rdmacm_core.errors import ConnectionClosed, InvalidArgument, PeerClosed, RdmaOSError

LARGEST_FRAGMENT = 1 << 20
MAX_UNACKED = 512
"""Fragments on one rail."""
MAX_ASKED = 1024
"""Keys that one rail has been asked for and has not told."""
MAX_CACHED_KEYS = 4096
"""For one rail, beyond those that open transfers need."""
MAX_OFFERED = 1024
"""Keys that one rail is told unasked, before it has carried anything back."""
MAX_FENCES = 1024
"""Lost rails that the peer has yet to shut."""
JOIN_TIMEOUT = 10.0
CLOSED_HERE = ConnectionClosed("it was closed from this side", errno.EPIPE)

_SMALL = 4096  # A fragment below this size is not timed, so its acknowledgement may wait.
_ACK_DELAY = 0.02  # Whoever cannot wait for that sends a probe.


class State(Enum):
    OPEN = auto()
    CLOSING = auto()
    """Our program has closed, and the peer has yet to acknowledge the last message."""
    ENDED = auto()


@dataclass(eq=False)
class Job:
    """A transfer as the machine sees it: bytes from 0 to `size`, in the regions of `handles`."""

    size: int
    writes: bool
    handles: frozenset[int]
    notify: bytes | None = None
    error: RdmaOSError | None = None
    """Why it is stopping or has stopped early."""
    _todo: deque[tuple[int, int]] = field(default_factory=deque)
    _left: int = 0
    _pieces: int = 0

    @property
    def call(self) -> str:
        return "write" if self.writes else "read"


@dataclass(frozen=True, slots=True, eq=False)
class Piece:
    job: Job
    rail: int
    start: int
    size: int


class Io(Protocol):
    """What the machine asks for. No call waits, raises or calls the machine back."""

    def send(self, rail: int, header: bytes, body: bytes | memoryview) -> None: ...

    def post(self, piece: Piece, keys: Mapping[int, Key]) -> None:
        """Start the piece. Report it with `piece_done` or `piece_failed`, or lose its rail."""

    def shut(self, rail: int, cause: RdmaOSError) -> None:
        """When this returns, the rail touches none of our memory."""

    def key(self, rail: int, handle: int) -> Key: ...

    def joined(self, rail: int, hello: Hello) -> None: ...

    def deliver(self, parts: list[memoryview]) -> None: ...

    def finished(self, job: Job) -> None: ...

    def concluded(self, cause: RdmaOSError) -> None:
        """Let go of the rails that are left, and of our memory. Open jobs fail right after."""


class _Rail:
    def __init__(self, number: int, name: str, now: float) -> None:
        self.number, self.name = number, name
        self.greeted = False
        self.added_at = now
        self.pulse = liveness.Pulse(now)
        self.meters = {True: Meter(), False: Meter()}
        """By whether the bytes leave us."""
        self.unacked: deque[Fragment] = deque()
        self.pieces: dict[Piece, None] = {}
        self.busy_since = now
        self.acks_owed = 0
        self.ack_at = math.inf
        self.keys: dict[int, Key] = {}
        self.asked: set[int] = set()
        self.to_ask: dict[int, None] = {}
        self.keys_offered = 0

    @property
    def busy(self) -> bool:
        return bool(self.unacked or self.pieces or self.asked)


@dataclass(slots=True)
class _Flush:
    messages: int
    jobs: list[Job]
    done: Callable[[], object]


class Machine:
    def __init__(
        self,
        io: Io,
        hello: Hello,
        *,
        max_message_size: int,
        peer_max_message_size: int,
        failover_timeout: float,
    ) -> None:
        self.state = State.OPEN
        self.outbox = Outbox()
        self._io = io
        self._inbound = Reassembly(hello.window, max_message_size)
        self._hello = hello._replace(window=self._inbound.window)
        room = max(peer_max_message_size - frames.HEADER.size, SMALLEST_FRAGMENT)
        self._largest_fragment = min(LARGEST_FRAGMENT, room)
        self._failover_timeout = failover_timeout
        self._rails: dict[int, _Rail] = {}
        self._up: list[_Rail] = []
        self._fences: dict[int, list[Piece]] = {}
        self._causes: dict[str, RdmaOSError] = {}
        self._give_up_at = math.inf
        self._watch_at = -math.inf
        """When to look at the rails' timers. Only a fragment's way is short enough to spare it."""
        self._jobs: dict[Job, None] = {}
        self._queues: dict[bool, deque[Job]] = {True: deque(), False: deque()}
        self._messages_first = True
        self._announced = 0
        self._farewell = Kind.CLOSE
        self._flushes: deque[_Flush] = deque()
        self._pings: deque[tuple[float, Callable[[], object]]] = deque()

    # What happens to rails

    def add_rail(self, number: int, name: str, now: float) -> None:
        """The first rail, number 0, is used at once, and others when the peer has said HELLO."""
        rail = self._rails[number] = _Rail(number, name, now)
        self._watch_at = now
        self._send(rail, Kind.HELLO, body=self._hello.encode())
        for lost in self._fences:
            self._send(rail, Kind.FENCE, lost)
        self._probe(rail, now)
        if not number:
            self._up.append(rail)

    def lose_rail(self, number: int, cause: RdmaOSError, now: float) -> None:
        if number in self._rails:
            self._drop(self._rails[number], cause, now)
            self._broadcast(Kind.FENCE, number)
            if len(self._fences) > MAX_FENCES:
                self.abort(ConnectionClosed("the peer does not shut lost rails", errno.EPROTO))

    def receive(self, number: int, data: bytes | bytearray, now: float) -> None:
        if rail := self._rails.get(number):
            self._hear(rail, now)
            try:
                self._on_frame(rail, frames.decode(data), now)
            except Violation as violation:
                cause = f"the peer broke the protocol of rails: {violation}"
                self.abort(ConnectionClosed(cause, errno.EPROTO))

    def piece_done(self, piece: Piece, now: float) -> None:
        if rail := self._rails.get(piece.rail):
            del rail.pieces[piece]
            self._hear(rail, now)
            meter = rail.meters[piece.job.writes]
            if piece.size >= _SMALL:
                meter.finish(piece.size, now)
            else:
                meter.forget(piece.size)
            self._retire(piece)

    def piece_failed(self, piece: Piece, error: RdmaOSError) -> None:
        """It is the job's own fault, and the rail is sound."""
        if rail := self._rails.get(piece.rail):
            del rail.pieces[piece]
            rail.meters[piece.job.writes].forget(piece.size)
            self.stop(piece.job, error)
            self._retire(piece)

    # What the program asks for

    def send(self, message: bytes) -> None:
        self.outbox.add(message)

    def consume(self, total: int) -> None:
        """The program has taken messages of this cost since the start."""
        self._inbound.consumed = total
        if total >= self.announce_at:
            self._announced = total
            self._broadcast(Kind.ACK)

    @property
    def announce_at(self) -> int:
        """The total at which `consume` has news for the peer."""
        return self._announced + self._inbound.window // 4

    def start(self, job: Job) -> None:
        self._jobs[job] = None
        if job.size:
            self._queue(job, 0, job.size)
            for rail in self._rails.values():
                self._want_keys(rail, [job])
        self._settle(job)

    def offer_key(self, handle: int) -> None:
        """Spare the peer the asking, which takes a round trip and needs our program's GIL."""
        for rail in self._rails.values():
            if rail.keys_offered < MAX_OFFERED:
                rail.keys_offered += 1
                self._tell_keys(rail, [handle])

    def stop(self, job: Job, why: RdmaOSError) -> None:
        """Start no more of it. It is reported when what is under way has drained."""
        if job in self._jobs and not job.error:
            job.error, job._left = why, 0
            job._todo.clear()
            self._settle(job)

    def flush(self, done: Callable[[], object]) -> None:
        """Call back when the peer has all messages and WRITEs so far, unless the end is first."""
        writes = [job for job in self._jobs if job.writes]
        self._flushes.append(_Flush(self.outbox.added, writes, done))

    def ping(self, done: Callable[[], object], now: float) -> None:
        self._pings.append((now, done))
        self._watch_at = now

    def close(self, *, abruptly: bool = False) -> None:
        """End once the peer has every message. `abruptly` has it take that for an abort."""
        if self.state is State.OPEN:
            self.state, self._farewell = State.CLOSING, Kind.ABORT if abruptly else Kind.CLOSE
            for job in list(self._jobs):
                self.stop(job, CLOSED_HERE)

    def abort(self, cause: RdmaOSError) -> None:
        self._broadcast(Kind.ABORT)
        self._end(cause)

    def doubts(self) -> dict[int, float]:
        """Since when each rail that is up has owed an answer. Infinity if it owes none."""
        since = {rail.number: rail.pulse.doubted_since for rail in self._up}
        return {number: math.inf if at is None else at for number, at in since.items()}

    def advance(self, now: float) -> float:
        """Do all that is due. Returns when to call again if nothing happens before."""
        if now >= self._watch_at:
            self._judge(now)
        if self.state is State.ENDED:
            return math.inf
        self._dispatch(now)
        if confirming := bool(self._flushes) or self.state is State.CLOSING:
            self._confirm_flushes()
            self._finish_closing()
        if confirming or now >= self._watch_at:
            self._watch_at = self._give_up_at
            for rail in self._rails.values():
                self._ask(rail, now)
                if confirming and rail.unacked and len(rail.unacked[-1].data) < _SMALL:
                    self._probe(rail, now)
                due = self._keep_watch(rail, now)
                if rail.ack_at <= now:
                    self._send(rail, Kind.ACK)
                self._watch_at = min(self._watch_at, due, rail.ack_at)
        return self._watch_at

    # Frames

    def _send(self, rail: _Rail, kind: Kind, word: int = 0, body: bytes | memoryview = b"") -> None:
        header = frames.HEADER.pack(kind, rail.acks_owed, self._inbound.consumed, word)
        rail.acks_owed, rail.ack_at = 0, math.inf
        self._io.send(rail.number, header, body)

    def _broadcast(self, kind: Kind, word: int = 0) -> None:
        for rail in self._rails.values():
            self._send(rail, kind, word)

    def _hear(self, rail: _Rail, now: float) -> None:
        if rail.pulse.doubted_since is not None:
            self._watch_at = now
        rail.pulse.hear(now)
        rail.keys_offered = 0

    def _on_frame(self, rail: _Rail, frame: Frame, now: float) -> None:
        if rail.greeted == (frame.kind is Kind.HELLO):
            raise Violation("HELLO must come first, and once")
        self._on_acks(rail, frame, now)
        if frame.kind in frames.FRAGMENTS:
            return self._on_fragment(rail, frame, now)
        self._watch_at = now
        match frame.kind:
            case Kind.HELLO:
                self._on_hello(rail, frames.decode_hello(frame.body))
            case Kind.PING:
                self._send(rail, Kind.PONG)
            case Kind.PONG:
                self._on_pong(rail, now)
            case Kind.FENCE:
                self._on_fence(rail, frame.word, now)
            case Kind.FENCED:
                self._release(frame.word)
            case Kind.ASK:
                self._tell_keys(rail, frames.decode_handles(frame.body))
            case Kind.KEYS:
                self._on_keys(rail, frames.decode_keys(frame.body))
            case Kind.ABORT:
                self._end(ConnectionClosed("the peer aborted the connection"))
            case Kind.CLOSE:
                self.outbox.acknowledge_below(frame.word)
                self._confirm_flushes()
                self._end(PeerClosed("the peer closed the connection", errno.EPIPE))

    def _on_acks(self, rail: _Rail, frame: Frame, now: float) -> None:
        if frame.acked > len(rail.unacked) or frame.consumed > self.outbox.position:
            raise Violation("it acknowledges more than was sent")
        self.outbox.consumed = max(self.outbox.consumed, frame.consumed)
        for _ in range(frame.acked):
            fragment = rail.unacked.popleft()
            self.outbox.acknowledge(fragment)
            if len(fragment.data) >= _SMALL:
                rail.meters[True].finish(len(fragment.data), now)

    def _on_fragment(self, rail: _Rail, frame: Frame, now: float) -> None:
        rail.acks_owed += 1
        urgent = len(frame.body) >= _SMALL or rail.acks_owed >= MAX_UNACKED // 4
        rail.ack_at = min(rail.ack_at, now if urgent else now + _ACK_DELAY)
        self._watch_at = min(self._watch_at, rail.ack_at)
        for parts in self._inbound.add(frame.word, frame.body, frame.kind is Kind.LAST):
            self._io.deliver(parts)

    def _on_hello(self, rail: _Rail, hello: Hello) -> None:
        rail.greeted = True
        self.outbox.window = max(self.outbox.window, hello.window)
        if rail not in self._up:
            self._up.append(rail)
        self._causes.pop(rail.name, None)
        self._give_up_at = math.inf
        self._want_keys(rail, self._jobs)
        self._io.joined(rail.number, hello)

    def _on_pong(self, rail: _Rail, now: float) -> None:
        rail.pulse.answer(now)
        if rail.pulse.round_trip < math.inf:
            for meter in rail.meters.values():
                meter.latency = rail.pulse.round_trip
        while self._pings and self._pings[0][0] <= rail.pulse.last_answered:
            self._pings.popleft()[1]()

    # Failover

    def _drop(self, rail: _Rail, cause: RdmaOSError, now: float) -> None:
        del self._rails[rail.number]
        self._watch_at = now
        self._io.shut(rail.number, cause)
        self._fences[rail.number] = list(rail.pieces)
        self.outbox.again.extend(rail.unacked)
        if rail not in self._up:
            return
        self._up.remove(rail)
        self._causes[rail.name] = cause
        if len(self._causes) > 4 * self._hello.rails:
            del self._causes[next(iter(self._causes))]
        if not self._up:
            self._give_up_at = now + self._failover_timeout
        # The key of a region that the peer has closed may be what ended it, so trust none.
        for other in self._up:
            other.keys.clear()
            self._want_keys(other, self._jobs)

    def _on_fence(self, rail: _Rail, lost: int, now: float) -> None:
        if lost == rail.number:
            raise Violation("it fences a rail on that same rail")
        if lost in self._rails:
            self._drop(self._rails[lost], ConnectionClosed("the peer gave the rail up"), now)
        self._release(lost)
        self._send(rail, Kind.FENCED, lost)

    def _release(self, lost: int) -> None:
        """Both ends have shut this rail, so nothing of its pieces can land any more."""
        for piece in self._fences.pop(lost, ()):
            if not piece.job.error:
                self._queue(piece.job, piece.start, piece.size)
                for rail in self._up:
                    self._want_keys(rail, [piece.job])
            self._retire(piece)

    def _judge(self, now: float) -> None:
        for rail in list(self._rails.values()):
            if rail.pulse.is_silent(other.pulse for other in self._up if other is not rail):
                cause = f"silent for {now - rail.pulse.heard_at:.1f} s while another rail answered"
                self.lose_rail(rail.number, ConnectionClosed(cause, errno.ETIMEDOUT), now)
            elif rail not in self._up and now >= rail.added_at + JOIN_TIMEOUT:
                cause = "the peer did not take the rail up"
                self.lose_rail(rail.number, ConnectionClosed(cause, errno.ETIMEDOUT), now)
        if now >= self._give_up_at:
            causes = "; ".join(f"{name}: {cause}" for name, cause in self._causes.items())
            waited = f"no rail came back within {self._failover_timeout:g} s"
            self.abort(ConnectionClosed(f"{waited} ({causes})", errno.ETIMEDOUT))

    def _keep_watch(self, rail: _Rail, now: float) -> float:
        """Probe the rail if it is quiet, or is needed as a witness. Returns when to look again."""
        pulse = rail.pulse
        if rail not in self._up:
            return rail.added_at + JOIN_TIMEOUT
        if self._pings and not pulse.is_probing:
            self._probe(rail, now)
        if pulse.doubted_since is not None:
            return math.inf
        if rail.busy or self._fences or self._pings:
            doubt_at = max(pulse.heard_at, rail.busy_since) + liveness.PROBE_BUSY
        else:
            doubt_at = pulse.heard_at + liveness.PROBE_IDLE
        if now >= doubt_at:
            pulse.doubt(now)
            self._probe(rail, now)
            return now + liveness.PROBE_BUSY
        doubts = [since for other in self._up if (since := other.pulse.doubted_since) is not None]
        if not doubts or pulse.is_probing:
            return doubt_at
        testify_at = max(min(doubts), pulse.last_answered) + liveness.PROBE_BUSY
        if now < testify_at:
            return min(doubt_at, testify_at)
        self._probe(rail, now)
        return doubt_at

    def _probe(self, rail: _Rail, now: float) -> None:
        if not rail.pulse.is_probing:
            rail.pulse.probe(now)
            self._send(rail, Kind.PING)

    # Keys

    def _want_keys(self, rail: _Rail, jobs: Iterable[Job]) -> None:
        for job in jobs:
            for handle in job.handles:
                if handle not in rail.keys and handle not in rail.asked:
                    rail.to_ask[handle] = None
                    self._watch_at = -math.inf

    def _tell_keys(self, rail: _Rail, handles: list[int]) -> None:
        keys = [self._io.key(rail.number, handle) for handle in handles]
        self._send(rail, Kind.KEYS, body=frames.encode_keys(keys))

    def _ask(self, rail: _Rail, now: float) -> None:
        while rail.to_ask and len(rail.asked) < MAX_ASKED:
            handles = list(islice(rail.to_ask, frames.MAX_KEYS))
            for handle in handles:
                del rail.to_ask[handle]
            self._occupy(rail, now)
            rail.asked.update(handles)
            self._send(rail, Kind.ASK, body=frames.encode_handles(handles))

    def _on_keys(self, rail: _Rail, keys: list[Key]) -> None:
        if len(rail.keys) > MAX_CACHED_KEYS:
            needed = {handle for job in self._jobs for handle in job.handles}
            rail.keys = {handle: key for handle, key in rail.keys.items() if handle in needed}
        for key in keys:
            rail.asked.discard(key.handle)
            if key.readable or key.writable:
                rail.keys[key.handle] = key
                continue
            cause = f"the region is closed, was never exported, or cannot be reached {rail.name}"
            for job in [job for job in self._jobs if key.handle in job.handles]:
                self.stop(job, InvalidArgument(cause, errno.EACCES))

    # Sharing out the work

    def _dispatch(self, now: float) -> None:
        if not self._up:
            return
        if not (self._queues[False] or self._queues[True]):
            while self._send_fragment(now):
                pass
            return
        while self._post_piece(False, now):
            pass
        while True:  # Messages and WRITEs take turns at the room that there is.
            if self._messages_first and self._send_fragment(now):
                self._messages_first = False
            elif self._post_piece(True, now):
                self._messages_first = True
            elif self._messages_first or not self._send_fragment(now):
                return

    def _send_fragment(self, now: float) -> bool:
        again = self.outbox.again
        size = len(again[0].data) if again else self.outbox.remaining
        if size is None:
            return False
        if size < _SMALL:  # A full rail is waited for, since a slower one would hold up the rest.
            rail = min(self._up, key=_delay)
            if len(rail.unacked) >= MAX_UNACKED:
                return False
        else:
            rails = [rail for rail in self._up if len(rail.unacked) < MAX_UNACKED]
            if not (choice := rails and next_piece([r.meters[True] for r in rails], size, now)):
                return False
            rail, size = rails[choice[0]], choice[1]
        fragment = again.popleft() if again else self.outbox.cut(min(size, self._largest_fragment))
        self._occupy(rail, now)
        rail.unacked.append(fragment)
        if len(fragment.data) >= _SMALL:
            rail.meters[True].start(len(fragment.data), now)
        self._send(rail, Kind.LAST if fragment.last else Kind.MORE, fragment.number, fragment.data)
        return True

    def _post_piece(self, writes: bool, now: float) -> bool:
        queue = self._queues[writes]
        while queue and not queue[0]._todo:
            queue.popleft()
        if not queue:
            return False
        job = queue[0]
        rails = [rail for rail in self._up if rail.pulse.doubted_since is None] or self._up
        choice = next_piece([rail.meters[writes] for rail in rails], job._left, now)
        # A rail whose keys are on their way is waited for, or a slow one might take its share.
        if not choice or not (rail := rails[choice[0]]).keys.keys() >= job.handles:
            return False
        start, size = job._todo.popleft()
        if choice[1] < size:
            job._todo.appendleft((start + choice[1], size - choice[1]))
            size = choice[1]
        job._left -= size
        job._pieces += 1
        queue.popleft()
        if job._todo:
            queue.append(job)
        piece = Piece(job, rail.number, start, size)
        self._occupy(rail, now)
        rail.pieces[piece] = None
        rail.meters[writes].start(size, now)
        self._io.post(piece, rail.keys)
        return True

    def _occupy(self, rail: _Rail, now: float) -> None:
        if not rail.busy:
            rail.busy_since = now
            self._watch_at = min(self._watch_at, now + liveness.PROBE_BUSY)

    def _queue(self, job: Job, start: int, size: int) -> None:
        if not job._todo:
            self._queues[job.writes].append(job)
        job._todo.append((start, size))
        job._left += size

    def _retire(self, piece: Piece) -> None:
        piece.job._pieces -= 1
        self._settle(piece.job)

    def _settle(self, job: Job) -> None:
        if not job._pieces and not job._todo and job in self._jobs:
            del self._jobs[job]
            if job.notify is not None and not job.error:
                self.outbox.add(job.notify)
            self._io.finished(job)

    # Flushing and ending

    def _confirm_flushes(self) -> None:
        while self._flushes:
            flush = self._flushes[0]
            if self.outbox.confirmed < flush.messages or any(j in self._jobs for j in flush.jobs):
                break
            self._flushes.popleft().done()

    def _finish_closing(self) -> None:
        if self.state is State.CLOSING and not self._jobs and not self.owes_messages:
            self._broadcast(self._farewell, self._inbound.next_number)
            self._end(CLOSED_HERE)

    @property
    def owes_messages(self) -> bool:
        """Whether the peer may lack a message that was sent."""
        return self.outbox.confirmed < self.outbox.added

    def _end(self, cause: RdmaOSError) -> None:
        if self.state is State.ENDED:
            return
        self.state = State.ENDED
        self._rails, self._up, self._give_up_at = {}, [], math.inf
        self._io.concluded(cause)
        jobs, self._jobs = self._jobs, {}
        for job in jobs:
            job.error = cause
            self._io.finished(job)


def _delay(rail: _Rail) -> tuple[bool, float]:
    """Orders rails by how soon a small message would arrive."""
    meter = rail.meters[True]
    return rail.pulse.doubted_since is not None, rail.pulse.round_trip + meter.queued / meter.speed
