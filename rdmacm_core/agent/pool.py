"""The connections that an agent has dialled: one for each owner, made when a job needs it."""

import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from rdmacm_core.agent.job import Job, time_left
from rdmacm_core.agent.peer import Home, Peer
from rdmacm_core.errors import ConnectionClosed, InvalidState, RdmaError, Timeout

LONGEST_TICK = 1.0


@dataclass(slots=True)
class Totals:
    dials: int = 0
    transfers: int = 0
    failures: int = 0
    bytes_read: int = 0
    bytes_written: int = 0

    def add_bytes_of(self, peer: Peer) -> None:
        if peer.connection:
            stats = peer.connection.stats
            self.bytes_read += stats.bytes_read
            self.bytes_written += stats.bytes_written


class Pool:
    def __init__(self, home: Home, max_peers: int, idle_timeout: float) -> None:
        self._home, self._guard = home, home.guard
        self._max_peers, self._idle_timeout = max_peers, idle_timeout
        self._peers: OrderedDict[str, Peer] = OrderedDict()
        """By their ids, with the one that was last given a job at the end."""
        self._totals = Totals()
        self._ticking = self._closing = False

    def start(self, job: Job) -> None:
        with self._guard:
            if self._closing:
                raise InvalidState("the agent is closed")
            if peer := self._peers.get(job.contact.id):
                try:
                    peer.add(job)
                    return self._peers.move_to_end(job.contact.id)
                except ConnectionClosed as error:  # Before this job, so it gets a new one.
                    peer.fail(error)
            peer = Peer(job.contact, self._home, self._count, self._on_gone)
            peer.add(job)
            self._peers[job.contact.id] = peer
            self._totals.dials += 1
            self._close_excess()
            self._keep_ticking()
            peer.dial()

    def survey(self) -> tuple[set[str], Totals]:
        """The ids of those that are connected, and the totals over all that ever were."""
        with self._guard:
            totals = replace(self._totals)
            for peer in self._peers.values():
                totals.add_bytes_of(peer)
            return {id for id, peer in self._peers.items() if peer.connection}, totals

    def drain(self, deadline: float) -> int:
        """Wait for the jobs that are open. Returns how many still are."""
        with self._guard:
            jobs = [job for peer in self._peers.values() for job in peer.jobs]
        return sum(not job.wait(deadline) for job in jobs)

    def close(self, deadline: float) -> None:
        """Give jobs and notices until the deadline, and raise if that leaves any in doubt."""
        with self._guard:
            self._closing = True
        errors: list[RdmaError] = []
        if unfinished := self.drain(deadline):
            errors.append(Timeout(f"the agent was closed with {unfinished} of its transfers open"))
        with self._guard:
            owed = [peer for peer in self._peers.values() if peer.idle and peer.carried_notices]
            connections = [peer.retire() for peer in owed]
        self.abort()
        for connection in filter(None, connections):
            try:
                connection.close(time_left(deadline))
            except RdmaError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def abort(self) -> None:
        """Fail all jobs. Connections that have none close in the background."""
        with self._guard:
            self._closing = True
            for peer in list(self._peers.values()):
                if peer.idle:
                    self._close(peer)
                else:
                    peer.fail(InvalidState("the agent was closed before the transfer began"))

    def _count(self, job: Job) -> None:
        self._totals.transfers += 1
        self._totals.failures += job.error is not None

    def _on_gone(self, peer: Peer) -> None:
        del self._peers[peer.contact.id]
        self._totals.add_bytes_of(peer)

    def _keep_ticking(self) -> None:
        if self._peers and not self._ticking:
            self._ticking = True
            pause = min(self._idle_timeout / 2, self._home.config.connect_timeout / 2, LONGEST_TICK)
            self._home.loop.call_at(time.monotonic() + pause, self._tick)

    def _tick(self) -> None:
        with self._guard:
            now, self._ticking = time.monotonic(), False
            self._keep_ticking()
            self._close_excess()
            for peer in list(self._peers.values()):
                if peer.idle and now > peer.used_at + self._idle_timeout:
                    self._close(peer)
                else:
                    peer.tick(now)

    def _close_excess(self) -> None:
        """A busy one is never closed, nor waited for: a peer that stalls must hold up no other."""
        idle = (peer for peer in self._peers.values() if peer.idle)
        for peer in list(islice(idle, max(len(self._peers) - self._max_peers, 0))):
            self._close(peer)

    def _close(self, peer: Peer) -> None:
        if connection := peer.retire():
            with suppress(RdmaError):
                connection.close(0)
