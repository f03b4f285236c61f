"""Tells an open object from one that is closed or was inherited through fork."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from rdmacm_core.errors import InvalidState
from rdmacm_core.runtime.service import service


class Lifetime:
    def __init__(self, noun: str) -> None:
        self.closed = False
        self._noun = noun
        self._generation = service.generation

    @property
    def inherited(self) -> bool:
        return self._generation != service.generation

    def check(self) -> None:
        if self.inherited:
            raise InvalidState(f"this {self._noun} was inherited through fork; make a new one")
        if self.closed:
            raise InvalidState(f"this {self._noun} is closed")

    @contextmanager
    def holding(self, lock: AbstractContextManager[object]) -> Iterator[None]:
        """Take the lock of an open object. An inherited one may be held for ever, so look first."""
        self.check()
        with lock:
            self.check()
            yield

    def end(self) -> bool:
        """Mark it closed. True if there is anything to undo in this process."""
        was_open, self.closed = not self.closed, True
        return was_open and not self.inherited
