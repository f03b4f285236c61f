"""Two machines joined by simulated rails, on a virtual clock, checked as they run.

The network is as unkind as TCP may be: what an end has sent stays on its way after that end has
shut the rail, and lands unless the other end has shut it too.
"""

import heapq
import itertools
import math
from collections import deque

from rdmacm_core.endpoint.rails.frames import Hello, Key
from rdmacm_core.endpoint.rails.machine import Job, Machine, State
from rdmacm_core.endpoint.rails.ordering import MESSAGE_COST
from rdmacm_core.endpoint.rails.paths import Paths
from rdmacm_core.errors import ConnectionClosed

UNKNOWN_HANDLE = 404


class Link:
    """A path's cable. Faults act on it, and on the rails that run over it."""

    def __init__(self, name, rate=100e6, delay=100e-6):
        self.name, self.rate, self.delay = name, rate, delay
        self.stalled_until = 0.0
        self.refuses_until = 0.0
        self.carried = 0


class Wire:
    """One rail: a queue in each direction."""

    def __init__(self, net, link, number):
        self.net, self.link, self.number = net, link, number
        self.broken = False
        self.open_at = set()
        self._queues = {end: deque() for end in net.ends}
        self._free_at = dict.fromkeys(net.ends, 0.0)

    def carry(self, to, size, arrive):
        if self.broken:
            return
        self.link.carried += size
        self._free_at[to] = max(self._free_at[to], self.net.now) + size / self.link.rate
        queue = self._queues[to]
        queue.append((self._free_at[to] + self.link.delay, arrive))
        if len(queue) == 1:
            self.net.at(queue[0][0], self._deliver, to)

    def _deliver(self, to):
        if self.net.now < self.link.stalled_until:
            return self.net.at(self.link.stalled_until, self._deliver, to)
        queue = self._queues[to]
        if self.number not in to.seen and not self.broken:  # Its handshake is not over yet.
            return self.net.at(self.net.now + 0.05, self._deliver, to)
        arrive = queue[0][1]
        if to in self.open_at:
            arrive()
        else:
            self.net.late_arrivals += 1
        queue.popleft()
        if queue:
            self.net.at(queue[0][0], self._deliver, to)


class End:
    """A machine's `Io`, and the program above it."""

    def __init__(self, net, machine_class, window, failover_timeout):
        self.net = net
        self.machine = machine_class(
            self,
            Hello(window, net.limit, bytes(16)),
            max_message_size=1 << 30,
            peer_max_message_size=1 << 30,
            failover_timeout=failover_timeout,
        )
        self.seen, self.up = set(), set()
        self.losses = []
        self.paused_until = 0.0
        self.reads = True
        self.sent, self.received = [], []
        self.open_jobs, self.finished_at, self.landed = set(), {}, {}
        self.cause = None
        self._taken = self._consumed = 0
        self._backlog = deque()
        self._wake_at = math.inf

    @property
    def peer(self):
        return self.net.ends[self is self.net.ends[0]]

    def run(self, call=None, *arguments):
        """The driver's turn, which a paused process takes later."""
        if call:
            self._backlog.append((call, arguments))
        self._wake(self.paused_until)

    def _wake(self, when):
        when = max(when, self.net.now)
        if when < self._wake_at:
            self._wake_at = when
            self.net.at(when, self._turn, when)

    def _turn(self, when):
        if when != self._wake_at:
            return
        self._wake_at = math.inf
        if self.net.now < self.paused_until:
            return self._wake(self.paused_until)
        while self._backlog and self.cause is None:
            call, arguments = self._backlog.popleft()
            call(*arguments)
        if self.cause is None:
            self._read()
            self._wake(self.machine.advance(self.net.now))
        if self.cause is None and self is self.net.ends[0]:
            self._wake(self.net.dial())

    def _read(self):
        if self.reads:
            self._consumed += sum(len(m) + MESSAGE_COST for m in self.received[self._taken :])
            self._taken = len(self.received)
            self.machine.consume(self._consumed)

    def attach(self, wire):
        self.seen.add(wire.number)
        wire.open_at.add(self)
        self.machine.add_rail(wire.number, wire.link.name, self.net.now)

    def notice_failure(self, wire):
        self.machine.lose_rail(wire.number, ConnectionClosed("reset"), self.net.now)

    # The program

    def send_message(self, message):
        if self.machine.state is State.OPEN:
            self.sent.append(message)
            self.machine.send(message)

    def start(self, job):
        if self.machine.state is State.OPEN:
            self.open_jobs.add(job)
            self.landed[job] = []
            self.machine.start(job)

    def transfer(self, size, writes=True, handles=(1,), notify=None):
        job = Job(size, writes, frozenset(handles), notify)
        self.run(self.start, job)
        return job

    # Io

    def send(self, rail, header, body):
        wire, peer, data = self.net.wires[rail], self.peer, header + body
        assert self in wire.open_at

        def arrive():
            peer.run(lambda: peer.machine.receive(rail, data, self.net.now))

        wire.carry(peer, len(data), arrive)

    def post(self, piece, keys):
        wire, job = self.net.wires[piece.rail], piece.job
        assert self in wire.open_at
        assert all(keys[handle].rkey == piece.rail for handle in job.handles), "another rail's key"

        def touch():
            assert job in self.open_jobs or self.cause, "a stale piece touched memory"

        def land():
            touch()
            self.landed[job].append((piece.start, piece.size))

        def at_peer():
            land() if job.writes else touch()
            wire.carry(self, 0 if job.writes else piece.size, back)

        def back():
            if not job.writes:
                land()
            self.run(lambda: self.machine.piece_done(piece, self.net.now))

        wire.carry(self.peer, piece.size if job.writes else 0, at_peer)

    def shut(self, rail, cause):
        self.net.wires[rail].open_at.remove(self)
        self.up.discard(rail)
        self.losses.append((self.net.now, self.net.wires[rail].link, cause))
        if self is self.net.ends[0]:
            self.net.paths.lost(rail, self.net.now)

    def key(self, rail, handle):
        return (
            Key(handle) if handle == UNKNOWN_HANDLE else Key(handle, rail, 0, 1 << 40, True, True)
        )

    def joined(self, rail, hello):
        self.up.add(rail)
        if self is self.net.ends[0]:
            self.net.paths.up(rail, self.net.now)

    def deliver(self, parts):
        message, index = b"".join(parts), len(self.received)
        assert index < len(self.peer.sent), "a message came twice"
        assert message == self.peer.sent[index], "a message came out of order, or changed"
        self.received.append(message)

    def finished(self, job):
        self.open_jobs.remove(job)
        self.finished_at[job] = self.net.now
        if not job.error:
            reached = 0
            for start, size in sorted(self.landed[job]):
                assert start <= reached, "a transfer finished with a hole"
                reached = max(reached, start + size)
            assert reached == job.size, "a transfer finished short"
            if job.notify is not None:
                self.sent.append(job.notify)

    def concluded(self, cause):
        assert self.cause is None
        self.cause = cause
        for wire in self.net.wires.values():
            wire.open_at.discard(self)


class Network:
    def __init__(
        self, links, *, limit=None, window=1 << 20, failover_timeout=60.0, machine=Machine
    ):
        self.now = 0.0
        self.limit = limit or len(links)
        self.links = {link.name: link for link in links}
        self.late_arrivals = 0
        self._events, self._order = [], itertools.count()
        self.ends = [End(self, machine, window, failover_timeout) for _ in range(2)]
        self.client, self.server = self.ends
        self.paths = Paths(0.1, 1.0)
        self.paths.limit = self.limit
        for link in links:
            self.paths.add(link.name, "simulated")
        self.paths.add(links[0].name, "simulated").rail = 0
        self.wires = {0: Wire(self, links[0], 0)}
        for end in self.ends:
            end.run(end.attach, self.wires[0])

    def at(self, when, call, *arguments):
        heapq.heappush(self._events, (max(when, self.now), next(self._order), call, arguments))

    def run(self, seconds, until=lambda: False):
        """Returns whether `until` came true in that time."""
        deadline = self.now + seconds
        for _ in range(2_000_000):
            if until():
                return True
            if not self._events or self._events[0][0] > deadline:
                self.now = deadline
                return False
            self.now, _, call, arguments = heapq.heappop(self._events)
            call(*arguments)
        raise AssertionError("the machines are busy without end")

    def dial(self):
        client = self.client
        doubts = client.machine.doubts()
        if surplus := self.paths.surplus():
            cause = ConnectionClosed("a better path is back")
            client.run(client.machine.lose_rail, min(surplus, key=doubts.get), cause, self.now)
        stalled_at = max(doubts.values(), default=math.inf) + 1
        stalled = self.now >= stalled_at
        while path := self.paths.to_dial(self.now, stalled=stalled):
            self._handshake(self.links[path.address], path.rail)
        return min(self.paths.next_due(stalled=stalled), math.inf if stalled else stalled_at)

    def _handshake(self, link, number):
        if self.now < max(link.refuses_until, link.stalled_until) or self.server.cause:
            self.at(self.now + 0.2, self.client.run, lambda: self.paths.lost(number, self.now))
            return
        wire = self.wires[number] = Wire(self, link, number)
        self.at(self.now + 2 * link.delay, self.client.run, self.client.attach, wire)
        self.at(self.now + 3 * link.delay, self.server.run, self.server.attach, wire)

    def cut(self, link, seconds, notices=(0.0, 0.0)):
        """End the link's rails. Each end is told after its delay, or never if that is None."""
        link.refuses_until = max(link.refuses_until, self.now + seconds)
        for wire in self.wires.values():
            if wire.link is link and not wire.broken:
                wire.broken = True
                for end, delay in zip(self.ends, notices, strict=True):
                    if delay is not None:
                        self.at(self.now + delay, end.run, end.notice_failure, wire)

    def stall(self, link, seconds):
        """Nothing arrives for a while, and then everything does."""
        link.stalled_until = max(link.stalled_until, self.now + seconds)

    def settled(self):
        """Whether all that the programs asked for is done."""
        return not any(
            end.open_jobs or end._backlog or len(end.sent) > len(end.peer.received)
            for end in self.ends
        )
