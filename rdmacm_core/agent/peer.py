"""One connection that an agent has dialled, and the jobs for it.

    dialling -> greeting -> open -> gone

- Jobs are posted in the order in which they came. They wait until the owner has told its clock.
- A peer is never used again once it is gone. The next job for that owner makes a new one.
- The agent's guard covers it, and nothing here waits.
"""

import errno
import functools
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from rdmacm_core.agent.contact import Contact
from rdmacm_core.agent.job import Job
from rdmacm_core.agent.leases import OwnerClock
from rdmacm_core.agent.loop import Guard, Loop
from rdmacm_core.agent.messages import CLOCK, HELLO, HELLO_KIND
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.connecting.background import BackgroundConnect
from rdmacm_core.endpoint.connection import Connection
from rdmacm_core.endpoint.memory import Domain
from rdmacm_core.endpoint.shortage import as_rdma_error
from rdmacm_core.endpoint.transfer import Transfer
from rdmacm_core.errors import ConnectionClosed, RdmaError, RdmaOSError, Timeout, Unauthorized

CLOCK_INTERVAL = 10.0


class Home(NamedTuple):
    """What all of an agent's peers use of it."""

    id: str
    config: EndpointConfig
    domain: Domain
    guard: Guard
    loop: Loop


class Peer:
    def __init__(
        self,
        contact: Contact,
        home: Home,
        on_job_end: Callable[[Job], object],
        on_gone: Callable[["Peer"], object],
    ) -> None:
        self.contact = contact
        self.connection: Connection | None = None
        self.used_at = time.monotonic()
        self.carried_notices = False
        self._home, self._on_job_end, self._on_gone = home, on_job_end, on_gone
        self._waiting: OrderedDict[Job, None] = OrderedDict()
        self._posted: dict[Transfer, Job] = {}
        self._dial: BackgroundConnect | None = None
        self._gone = False
        self._clock = OwnerClock()
        self._asked_at = 0.0
        self._answer_due = False
        self._hello_due = True

    @property
    def jobs(self) -> list[Job]:
        return [*self._posted.values(), *self._waiting]

    @property
    def idle(self) -> bool:
        return not (self._posted or self._waiting)

    def add(self, job: Job) -> None:
        """If it raises, nothing began: the call is wrong, or the connection has ended."""
        if self._waiting or not self._clock.answers:
            job.hold(self._home.domain)
            self._waiting[job] = None
        else:
            self._post(job)
        if job.ended:
            self._on_job_end(job)
        else:
            job.at_end += self._on_job_end, self._forget

    def dial(self) -> None:
        def done(result: Connection | RdmaError) -> None:
            self._home.loop.call_at(0, functools.partial(self._on_dialled, result))

        try:
            config = self.contact.dialled_with(self._home.config)
            self._dial = BackgroundConnect(config, self._home.domain, done)
        except (RdmaError, OSError) as error:
            self.fail(_ours(error))

    def tick(self, now: float) -> None:
        patience = self._home.config.connect_timeout
        if not self.connection:
            return
        if not self._clock.answers and now > self._asked_at + patience:
            self.fail(Timeout(f"{self.contact} did not answer within {patience:g} s"))
        elif not self._answer_due and now > self._asked_at + CLOCK_INTERVAL:
            self._hello_due = True
            self._on_readable()

    def fail(self, error: RdmaError) -> None:
        """End the connection at once. Jobs that were not posted get this error."""
        if connection := self.retire():
            drop(connection)
        for job in list(self._posted.values()):
            job.refresh()
        while self._waiting:
            next(iter(self._waiting)).end(error)

    def retire(self) -> Connection | None:
        """Take no more jobs. The connection is the caller's to close."""
        if not self._gone:
            self._gone = True
            if self._dial:
                self._dial.close()
            if self.connection:
                self._home.loop.unwatch(self.connection.fileno())
            self._on_gone(self)
        return self.connection

    def _post(self, job: Job) -> None:
        assert self.connection
        job.post(self.connection, self._clock)
        if job.posted:
            self._posted[job.posted] = job
            self.carried_notices |= job.notifies

    def _forget(self, job: Job) -> None:
        self.used_at = time.monotonic()
        if job.posted:
            del self._posted[job.posted]
        else:
            del self._waiting[job]

    def _on_dialled(self, result: Connection | RdmaError) -> None:
        with self._home.guard:
            self._dial = None
            if isinstance(result, Unauthorized):
                result = Unauthorized(f"{self.contact} is gone, and another has its address")
            if isinstance(result, RdmaError):
                return self.fail(result)
            if self._gone:
                return result.close(0)
            self.connection, self._asked_at = result, time.monotonic()
            try:
                self._home.loop.watch(result.fileno(), self._on_readable)
            except OSError as error:
                return self.fail(_ours(error))
            self._on_readable()

    def _on_readable(self) -> None:
        with self._home.guard:
            if self._gone or not (connection := self.connection):
                return
            for transfer in connection.finished():
                if job := self._posted.get(transfer):
                    job.refresh()
            try:
                if connection.poll():
                    self._on_answer(connection.recv(0))
                if self._hello_due:
                    self._say_hello(connection)
            except RdmaError as error:
                self.fail(error)

    def _say_hello(self, connection: Connection) -> None:
        with suppress(Timeout):  # The descriptor turns readable when there is room.
            now = time.monotonic()
            connection.send(HELLO.pack(HELLO_KIND, bytes.fromhex(self._home.id)), 0)
            self._asked_at, self._answer_due, self._hello_due = now, True, False

    def _on_answer(self, message: bytearray) -> None:
        if not self._answer_due or len(message) != CLOCK.size:
            raise ConnectionClosed(f"{self.contact} does not speak as an agent does")
        self._clock.learn(self._asked_at, *CLOCK.unpack(message))
        # The first answer is often slow, which would cut leases short.
        self._answer_due, self._hello_due = False, self._clock.answers == 1
        while self._waiting:
            job = next(iter(self._waiting))
            try:
                self._post(job)
            except RdmaError as error:
                job.end(error)
            if job.posted:
                del self._waiting[job]


def drop(connection: Connection) -> None:
    """Abort it, unless the exit of this process is closing it, which must deliver what was sent."""
    if (reason := connection.close_reason) and reason.errno == errno.EPIPE:
        connection.close(0)
    else:
        connection.abort()


def _ours(error: Exception) -> RdmaError:
    return as_rdma_error(error) or RdmaOSError(str(error), getattr(error, "errno", None))
