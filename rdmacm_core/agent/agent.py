"""The agent: what the blocking and the asyncio one share, and the blocking one."""

import atexit
import functools
import logging
import secrets
import threading
import time
import weakref
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from typing import Any, Generic, Self, TypeVar

from rdmacm_core.address import Address
from rdmacm_core.agent.callers import Callers
from rdmacm_core.agent.contact import SECRET_SIZE, Contact, advertised
from rdmacm_core.agent.handle import Handle
from rdmacm_core.agent.job import Call, Handles, Job
from rdmacm_core.agent.loop import Guard, Loop
from rdmacm_core.agent.messages import MAX_MESSAGE
from rdmacm_core.agent.news import News, Notice
from rdmacm_core.agent.peer import Home
from rdmacm_core.agent.pool import Pool
from rdmacm_core.agent.shares import Shares
from rdmacm_core.agent.transfer import BaseTransfer, Transfer
from rdmacm_core.config import EndpointConfig, resolve
from rdmacm_core.endpoint.fabrics import Target
from rdmacm_core.endpoint.listening.listener import listen
from rdmacm_core.endpoint.memory import Domain, Region
from rdmacm_core.endpoint.spans import Regions, Spans
from rdmacm_core.errors import ConfigError, InvalidState, RdmaError, Timeout
from rdmacm_core.runtime import signals
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import deadline_after
from rdmacm_core.verbs import BufferLike

log = logging.getLogger("rdmacm.agent")

T = TypeVar("T", bound=BaseTransfer)

DEFAULTS = {"reconnect": True, "keepalive": 5.0, "keepalive_timeout": 10.0, "retry_backoff": 0.01}
"""Where an agent's differ from a connection's. Nobody else is there to notice a lost peer, and a
revoke under a transfer breaks a rail that has nothing wrong with it."""
GRACE = 1.0
"""Seconds that a `read` or `write` which was given up waits for the peer to let go."""
MAX_SECRETS = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentStats:
    """A snapshot of an agent. All but `peers` and `shares` only grow."""

    peers: int
    """The agents that it has a connection with, whichever dialled."""
    shares: int
    """Its shares that have not been revoked, expired or closed."""
    dials: int
    """How often it has set out to connect."""
    transfers: int
    """Its own READs and WRITEs that have ended, in any way."""
    failures: int
    """Those of them that failed. A cancelled one has not."""
    bytes_read: int
    """The bytes of its own READs that finished."""
    bytes_written: int
    """The bytes of its own WRITEs that finished."""
    notices_dropped: int
    """Notices that came while the unread ones filled `receive_limit`."""


class BaseAgent(ABC, Generic[T]):
    """All of an agent that never waits for a peer."""

    _closed = True

    @signals.deferring
    def __init__(
        self,
        target: Target = None,
        *,
        config: EndpointConfig | None = None,
        max_peers: int = 256,
        idle_timeout: float = 60.0,
        **overrides: Any,
    ) -> None:
        if not (isinstance(max_peers, int) and max_peers >= 1):
            raise ConfigError(f"max_peers must be a number from 1 up, not {max_peers!r}")
        if not (isinstance(idle_timeout, int | float) and idle_timeout > 0):
            raise ConfigError(f"idle_timeout must be seconds above 0, not {idle_timeout!r}")
        secret = secrets.token_bytes(SECRET_SIZE)
        config = _completed(resolve(target, config, overrides), secret)
        self._linger, self._closing = config.linger, threading.RLock()
        self._guard, self._domain = Guard(), Domain()
        self._news = News(self._guard, config.receive_limit)
        self._callers: Callers | None = None
        self._contact = Contact(secret)
        with ExitStack() as undo:
            undo.callback(self._domain.close)
            self._loop = loop = Loop()
            undo.callback(loop.stop)
            if config.addresses:
                listener = undo.enter_context(listen(config, domain=self._domain))
                self._contact = Contact(secret, advertised(config, listener.addresses))
                self._callers = Callers(listener, loop, self._news)
            undo.pop_all()
        self._shares = Shares(self._domain, self._contact, loop)
        home = Home(self.id, config, self._domain, self._guard, loop)
        self._pool = Pool(home, max_peers, idle_timeout)
        self._at_exit = functools.partial(_drain, self._pool, config.linger)
        atexit.register(self._at_exit)
        self._closed = False

    @property
    def id(self) -> str:
        """A name that no other agent has or will have, as in `Handle.owner` and `Notice.peer`."""
        return self._contact.id

    @property
    def addresses(self) -> tuple[Address, ...]:
        """Where its handles tell peers to connect."""
        return self._contact.addresses

    @property
    def closed(self) -> bool:
        """True once `close` has been called."""
        return self._closed

    @property
    def stats(self) -> AgentStats:
        """Its totals, as they are now. They outlast `close`."""
        dialled, totals = self._pool.survey()
        return AgentStats(
            peers=len(dialled | (self._callers.ids() if self._callers else set())),
            shares=self._shares.count(),
            notices_dropped=self._news.notices_dropped,
            **asdict(totals),
        )

    def register(self, buffer: BufferLike, access: str = "") -> Region:
        """As `Domain.register`: once for all peers, until the region or the agent is closed."""
        self._check_open()
        return self._domain.register(buffer, access)

    def register_dmabuf(
        self,
        fd: int,
        length: int,
        *,
        offset: int = 0,
        address: int | None = None,
        access: str = "",
    ) -> Region:
        """As `Domain.register_dmabuf`."""
        self._check_open()
        return self._domain.register_dmabuf(
            fd, length, offset=offset, address=address, access=access
        )

    def share(self, region: Region, ttl: float | None = None) -> Handle:
        """Return a handle that gives any agent the region's access to these bytes, and no others.

        It lasts for `ttl` seconds, or until it is revoked or the region is closed. Raises
        `InvalidArgument` if the region allows a peer nothing, or is not this agent's.
        """
        self._check_open()
        return self._shares.add(region, ttl)

    def revoke(self, handle: Handle) -> None:
        """End the whole share that a handle or its slice names. It waits for no peer.

        On return no peer touches the bytes by it. It is harmless on a share that has ended.
        """
        self._shares.revoke(handle)

    def start_read(
        self,
        local: Regions,
        handle: Handles,
        spans: Spans | None = None,
        *,
        notify: BufferLike | None = None,
        listed: bool = True,
    ) -> T:
        """As `Connection.start_read`, from a handle or a list of one agent's. It never waits.

        The owner gets `notify` from its `notices`. What is wrong with the peer or the handle is
        raised by the transfer's `wait`. With `listed=False`, `finished` does not return it, and
        its failure is never logged.
        """
        return self._start("read", local, handle, spans, notify, listed)

    def start_write(
        self,
        local: Regions,
        handle: Handles,
        spans: Spans | None = None,
        *,
        notify: BufferLike | None = None,
        listed: bool = True,
    ) -> T:
        """Start to copy `local` to the owner's memory, as `start_read` does the reverse."""
        return self._start("write", local, handle, spans, notify, listed)

    def finished(self) -> list[T]:
        """As `Connection.finished`, over all peers."""
        return self._news.take_transfers()

    def notices(self) -> list[Notice]:
        """Return the notices that have come since the last call. Each peer's are in order."""
        return self._news.take_notices()

    def fileno(self) -> int:
        """Return a descriptor that is readable while `finished` or `notices` has something.

        It is -1 after `close`.
        """
        return self._news.fileno()

    def __repr__(self) -> str:
        return f"<Agent{str(self._contact).removeprefix('agent')}{' closed' * self._closed}>"

    def __del__(self, service: Any = service, partial: Any = functools.partial) -> None:
        if not self._closed and not self._guard.inherited:
            service.call_soon(partial(service.run_blocking, self._close_dropped, id))

    @abstractmethod
    def _new_transfer(self, job: Job) -> T: ...

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidState("the agent is closed")

    def _start(
        self,
        call: Call,
        local: Regions,
        handles: Handles,
        spans: Spans | None,
        notify: BufferLike | None,
        listed: bool,
    ) -> T:
        job = Job(self._guard, call, local, handles, spans, notify)
        transfer = self._new_transfer(job)
        if listed:
            job.owes_outcome = True
            news, held = self._news, weakref.ref(transfer)
            job.at_end.append(lambda _: news.enlist(held()))
        self._pool.start(job)
        return transfer

    def _deadline_for(self, call: Call, timeout: float | None) -> float:
        if timeout == 0:
            raise Timeout(f"{call} always has to wait, so nothing was posted for timeout=0")
        return deadline_after(timeout)

    def _close(self, timeout: float | None, *, abruptly: bool = False) -> None:
        deadline = deadline_after(self._linger if timeout is None else timeout)
        if self._guard.inherited:
            return
        with self._closing:  # A second caller, too, may reuse the memory on return.
            if self._closed:
                return
            try:
                self._closed = True
                if not abruptly:
                    self._pool.close(deadline)
            finally:
                self._release()

    @signals.deferring
    def _release(self) -> None:
        atexit.unregister(self._at_exit)
        self._pool.abort()
        self._loop.stop()
        self._shares.close()
        if self._callers:
            self._callers.close()
        self._news.close()

    def _close_dropped(self) -> None:
        try:
            self._close(None)
        except RdmaError as error:
            log.warning("%s", error)


class Agent(BaseAgent[Transfer]):
    """Shares memory with any number of agents, and reads and writes what they have shared.

    It takes the arguments of `listen`. With no address it shares nothing, and opens no port. Of the
    connections that it has dialled, it closes those that are idle for `idle_timeout` seconds, and
    the idle ones beyond `max_peers`. Any number of threads may use it at once.
    """

    def read(
        self,
        local: Regions,
        handle: Handles,
        spans: Spans | None = None,
        *,
        notify: BufferLike | None = None,
        timeout: float | None = None,
    ) -> None:
        """`start_read`, and wait. After `Timeout` the READ has stopped, as on a connection."""
        self._transfer("read", local, handle, spans, notify, timeout)

    def write(
        self,
        local: Regions,
        handle: Handles,
        spans: Spans | None = None,
        *,
        notify: BufferLike | None = None,
        timeout: float | None = None,
    ) -> None:
        """`start_write`, and wait until the bytes are in the owner's memory."""
        self._transfer("write", local, handle, spans, notify, timeout)

    def poll(self, timeout: float | None = 0) -> bool:
        """Return whether `finished` or `notices` has something, or the agent is closed."""
        self._news.bell.wait(self._news.ready, deadline_after(timeout))
        return self._news.ready()

    def close(self, timeout: float | None = None) -> None:
        """End all shares and close all regions, once its own transfers have ended.

        Those and their notices get `timeout` or the `linger` setting, in all. Raises if any is then
        left in doubt, and is closed all the same.
        """
        self._close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        self._close(None, abruptly=kind is not None)

    def _new_transfer(self, job: Job) -> Transfer:
        return Transfer(job, self._news)

    def _transfer(
        self,
        call: Call,
        local: Regions,
        handles: Handles,
        spans: Spans | None,
        notify: BufferLike | None,
        timeout: float | None,
    ) -> None:
        deadline = self._deadline_for(call, timeout)
        job = Job(self._guard, call, local, handles, spans, notify)
        try:
            self._pool.start(job)
            in_time = job.wait(deadline)
        finally:
            if not job.ended:
                job.cancel(time.monotonic() + GRACE)
        job.conclude(None if in_time else timeout)


def _completed(config: EndpointConfig, secret: bytes) -> EndpointConfig:
    """Handles carry only the agent's own secret, so that one never gives away the cluster's."""
    if config.framing == "raw":
        raise ConfigError('an agent needs message framing, and cannot have framing="raw"')
    unset = {name: each for name, each in DEFAULTS.items() if name not in config.model_fields_set}
    accepted = [secret.hex(), *config.load_secrets()][:MAX_SECRETS]
    return config.replace(secret=accepted, max_message_size=MAX_MESSAGE, **unset)


def _drain(pool: Pool, linger: float) -> None:
    """At exit, transfers that still wait for a connection would be lost with it."""
    with suppress(InvalidState):
        pool.drain(time.monotonic() + linger)
