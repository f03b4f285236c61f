"""Drives one connection from an event loop, on the descriptor of its completion queue."""

import asyncio
import errno
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from rdmacm_core.endpoint.caretaker import caretaker
from rdmacm_core.endpoint.link import Awaited, Link
from rdmacm_core.errors import InvalidState, RdmaOSError
from rdmacm_core.runtime.waiting import resolve, resolve_threadsafe, until

FAIR_SHARE = 0.001
"""Seconds that a connection may go on finding work without letting other tasks run."""


class Driver:
    _last_to_wait: int = 0
    """Spinning holds up the loop, so it is only for a connection that has it to itself."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._waiters: list[asyncio.Future[None]] = []
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = 0
        self._fd = -1
        self._reading = False
        self.yield_at = 0.0

    async def take_turns(self) -> None:
        await asyncio.sleep(0)
        self.yield_at = time.monotonic() + FAIR_SHARE

    async def wait(self, awaited: Awaited, deadline: float) -> bool:
        link = self._link
        alone, Driver._last_to_wait = Driver._last_to_wait == id(self), id(self)
        link.used = True
        began = now = time.monotonic()
        while not awaited.done:
            if now > caretaker.postpone_after:
                caretaker.postpone(link)
            worked = link.pump(spin=alone and now < deadline)
            if awaited.done or now >= deadline:
                break
            if not worked or now > self.yield_at:
                await self._sleep(awaited, deadline)
            now = time.monotonic()
        done = bool(awaited.done)
        if began > self.yield_at:  # Not before, since a sleep is as good as a turn.
            await self.take_turns()
        return done

    async def _sleep(self, awaited: Awaited, deadline: float) -> None:
        link, loop = self._link, asyncio.get_running_loop()
        future = loop.create_future()
        if link.watched:
            link.recall_caretaker()
        with link.lock:
            if link.protocol.has_offer:
                link.guarded(link.protocol.pull)
            if awaited.done or link.protocol.error:
                return
            self._watch(loop)
            self._waiters.append(future)
            link.async_waiters += 1
        try:
            await until(future, deadline)
        finally:
            with link.lock:
                link.async_waiters -= 1
                if future in self._waiters:
                    self._waiters.remove(future)
            link.used = True
            link.after_turn()
            self.yield_at = time.monotonic() + FAIR_SHARE

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        if loop is not self._loop:
            if self._waiters:
                raise InvalidState("the connection is in use on another event loop")
            self.stop()
            # Our own copy, since the queue may be closed from another thread while the loop has it.
            try:
                self._fd = os.dup(self._link.cq.fileno())
            except OSError as error:
                if error.errno != errno.EMFILE:
                    raise
                message = f"no descriptor is left to wait on {self._link}; raise `ulimit -n`"
                raise RdmaOSError(message, error.errno) from error
            self._loop, self._thread = loop, threading.get_ident()
            if self._on_change not in self._link.listeners:
                self._link.listeners.append(self._on_change)
        if not self._reading:
            loop.add_reader(self._fd, self._on_readable)
            self._reading = True
        self._arm()

    def _arm(self) -> None:
        self._link.guarded(self._link.cq.arm)
        if self._link.protocol.error:
            self._on_change()

    def _on_readable(self) -> None:
        link = self._link
        if self._waiters:
            link.pump(pull=False)
        elif self._loop and not link.async_waiters:
            # Left registered between waits, which is cheaper, until it fires with nobody there.
            self._loop.remove_reader(self._fd)
            self._reading = False
        with link.lock:
            if self._waiters and not link.protocol.error:
                self._arm()

    def _on_change(self) -> None:
        wake = resolve if threading.get_ident() == self._thread else resolve_threadsafe
        while self._waiters:
            with suppress(RuntimeError):  # Its loop is closed.
                wake(self._waiters.pop(0))
        if self._link.ended:
            self.stop()

    def stop(self) -> None:
        """Take our descriptor out of the loop and close it. Any thread may call this."""
        loop, fd, reading = self._loop, self._fd, self._reading
        self._loop, self._fd, self._reading = None, -1, False
        if loop is None:
            return
        descriptor = _Descriptor(fd)

        def unregister() -> None:
            if reading and not loop.is_closed():
                loop.remove_reader(fd)
            descriptor.close()

        if not reading or loop.is_closed() or asyncio._get_running_loop() is loop:
            unregister()
        else:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(unregister)


class _Descriptor:
    """Is closed even if the loop is closed before it gets round to our callback."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def close(self, close: Callable[[int], None] = os.close) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            close(fd)

    __del__ = close
