"""The side that wants the model."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from rdmacm_core.agent.agent import Agent
from rdmacm_core.agent.handle import Handle
from rdmacm_core.errors import InvalidArgument, InvalidState, RdmaOSError, Timeout, Unsupported
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import deadline_after
from rdmacm_core.tensors.choice import Choice, common_versions
from rdmacm_core.tensors.formats import Listing
from rdmacm_core.tensors.matching import match
from rdmacm_core.tensors.parts import Part, parts_of
from rdmacm_core.tensors.plan import Plan
from rdmacm_core.tensors.sources import Sources

SHORTEST_PAUSE, LONGEST_PAUSE = 0.0005, 0.02
"""Seconds between looks for a new version."""


class Subscriber:
    """Pulls what one `Publisher` offers, or what several do that each have part of a model.

    It serves one call at a time, and keeps the tensors of its last pull registered until `close`.
    """

    _closed = True

    def __init__(self, agent: Agent, handles: Handle | Sequence[Handle]) -> None:
        if not isinstance(agent, Agent):
            raise TypeError("a Subscriber needs a blocking Agent; under asyncio, pull in a thread")
        listed: list[Any] = list(handles) if isinstance(handles, list | tuple) else [handles]
        if not listed or not all(isinstance(handle, Handle) for handle in listed):
            raise TypeError("a Subscriber takes a publisher's Handle, or a list of them")
        self._agent = agent
        self._sources = Sources(agent, listed)
        self._busy = threading.Lock()
        self._plan: Plan | None = None
        self._plan_is_for: object = None
        self._reaches_gpu = True
        self._touched = False
        self._closed = False

    def newest(self, timeout: float | None = None) -> int:
        """Return the version that a pull would get now, or 0. It takes one round trip."""
        with self._alone():
            boards = self._sources.read_boards(deadline_after(timeout))
            return max(common_versions([board.versions for board in boards]), default=0)

    def pull(
        self,
        into: Mapping[str, Any],
        *,
        after: int = 0,
        timeout: float | None = None,
        strict: bool = True,
    ) -> int:
        """Wait for a version above `after`, fill `into` with the newest, and return its number.

        Raises `InvalidArgument`, naming a tensor, if names, shapes or dtypes differ; `Timeout`;
        or the error of a publisher that is gone. Whatever it raises has the attribute `touched`: if
        that is False, `into` is as it was. With `strict=False`, `into` may leave tensors out.
        """
        touched = False
        try:
            with self._alone(), self._sources.claiming():
                self._touched = False
                try:
                    return self._pull(_targets(into), after, timeout, strict)
                finally:
                    touched = self._touched
        except BaseException as error:
            state = "may hold a mix of versions" if touched else "were not touched"
            if isinstance(error, RdmaOSError):
                error.strerror = f"{error}; the tensors {state}"
            else:
                error.add_note(f"The tensors {state}.")
            error.touched = touched  # type: ignore[attr-defined]
            raise

    def close(self) -> None:
        """Let go of the tensors. A pull that is under way raises `InvalidState`."""
        self._closed = True
        self._sources.close()
        self._drop_plan()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self, service: Any = service) -> None:
        if not self._closed:  # Or the agent would keep the model alive.
            service.call_soon(lambda: service.run_blocking(self.close, id))

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if self._closed:
            raise InvalidState("the subscriber is closed")
        if self._busy.locked():
            raise InvalidState("the subscriber is in another call; give each thread its own")
        with self._busy:
            yield

    def _pull(self, parts: dict[str, Part], after: int, timeout: float | None, strict: bool) -> int:
        deadline, sources = deadline_after(timeout), self._sources
        choice, pause = Choice(after), SHORTEST_PAUSE
        boards = sources.read_boards(deadline)
        try:
            while True:
                version = choice.next([board.versions for board in boards])
                if version or choice.reserved:
                    sources.claim(boards, version, choice.reserved)
                if not version:
                    time.sleep(max(min(pause, deadline - time.monotonic()), 0))
                    pause = min(2 * pause, LONGEST_PAUSE)
                    boards = sources.read_boards(deadline)
                    continue
                try:
                    self._fill(parts, [each.versions[version] for each in boards], strict, deadline)
                    return version
                except RdmaOSError:
                    boards = sources.read_boards(deadline)
                    if all(version in board.versions for board in boards):
                        raise  # It was not withdrawn, so another try would fare no better.
        except Timeout:
            if time.monotonic() < deadline:
                raise
            newest = ", ".join(str(max(board.versions, default=0)) for board in boards)
            raise Timeout(
                f"no whole version above {after} came within {timeout:g} s (newest: {newest})"
            ) from None

    def _fill(
        self, parts: dict[str, Part], listings: list[Listing], strict: bool, deadline: float
    ) -> None:
        plan = self._plan_for(parts, listings, strict, deadline)
        plan.begin()
        self._touched |= bool(plan.in_place)
        try:
            self._sources.read_snapshots(listings, plan.batches, deadline)
        except Unsupported:
            if not any(array.on_gpu for array in plan.in_place):
                raise
            self._reaches_gpu = False
            return self._fill(parts, listings, strict, deadline)
        plan.check_ties()
        self._touched = True
        plan.finish()

    def _plan_for(
        self, parts: dict[str, Part], listings: list[Listing], strict: bool, deadline: float
    ) -> Plan:
        ours = [(name, array.identity, shape, box) for name, (array, shape, box) in parts.items()]
        key = ours, [listing.manifest_digest for listing in listings], strict, self._reaches_gpu
        if not self._plan or key != self._plan_is_for:
            needs = match(parts, self._sources.read_manifests(listings, deadline), strict)
            self._drop_plan()
            self._plan = Plan(self._agent.register, parts, needs, len(listings), self._reaches_gpu)
            self._plan_is_for = key
        return self._plan

    def _drop_plan(self) -> None:
        plan, self._plan = self._plan, None
        if plan:
            plan.close()


def _targets(into: Mapping[str, Any]) -> dict[str, Part]:
    parts = parts_of(into)
    for name, part in parts.items():
        if part.box is not None and not part.array.writable:
            raise InvalidArgument(f"tensor {name!r} is read-only or a broadcast")
    return parts
