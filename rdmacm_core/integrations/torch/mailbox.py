"""Send and receive with tags, on connections that the collectives do not use.

A tensor travels as an envelope with its tag, size and dtype, and then, unless it is small, in
segments. A peer's connection is read only while some receive could be for it, so a sender that runs
ahead is held back by `receive_limit`. Tensors that come first with another tag are set aside.

Each peer has at most one thread that sends and one that reads, which keeps its tensors in order.
"""

import struct
import threading
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import NamedTuple

from rdmacm_core import Connection, PeerClosed, RdmaError
from rdmacm_core.integrations.torch.internals import untraced
from rdmacm_core.integrations.torch.peers import SMALL, GroupError, as_text, explain, segments
from rdmacm_core.integrations.torch.tensors import Outputs, Tensor, name_of, read
from rdmacm_core.integrations.torch.work import Lane, Work

_ENVELOPE = struct.Struct("<qQ32p")


class _Letter(NamedTuple):
    source: int
    tag: int
    dtype: str
    data: memoryview


@untraced
class Receive(Work):
    """A posted receive. As with gloo, its time starts to run when somebody waits for it."""

    def __init__(self, mailbox: "Mailbox", tensor: Tensor, source: int | None, tag: int) -> None:
        super().__init__([tensor])
        self.source = source
        self.tag = tag
        self.dtype = name_of(tensor.dtype)
        self.written = Outputs([tensor])
        self.data = self.written.data[0]
        self._mailbox = mailbox

    def takes(self, source: int, tag: int) -> bool:
        return tag == self.tag and self.source in (source, None)

    def fits(self, size: int, dtype: str) -> bool:
        return size == len(self.data) and (dtype == self.dtype or not size)

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else self._mailbox.timeout
        if not self._finishes_within(seconds):
            self._mailbox.withdraw(self, seconds)
        return super().wait()

    def _source_rank(self) -> int | None:
        return self.source

    source_rank = _source_rank


class Mailbox:
    def __init__(
        self, connections: Mapping[int, Connection], names: list[str], timeout: float
    ) -> None:
        self.timeout = timeout
        self._connections = connections
        self._names = names
        self._senders = {peer: Lane(f"rdmacm-torch-send-{peer}") for peer in connections}
        self._readers: dict[int, threading.Thread] = {}
        self._posted: list[Receive] = []
        self._set_aside: list[_Letter] = []
        self._lost: dict[int, str] = {}
        self._departed: set[int] = set()
        """The lost peers that closed in good order, which a receive from any rank passes over."""
        self._closed: str | None = None
        self._changed = threading.Condition()

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        work, data = Work([tensor]), read(tensor)
        envelope = _ENVELOPE.pack(tag, len(data), name_of(tensor.dtype).encode())
        connection = self._connections[peer]

        def job() -> None:
            try:
                connection.send(envelope + data if len(data) <= SMALL else envelope, self.timeout)
                for segment in segments(data) if len(data) > SMALL else ():
                    connection.send(segment, self.timeout)
            except Exception as error:
                connection.abort()  # The peer may have half a tensor.
                work.finish(self._closed or self._explain(error, peer))
            else:
                work.finish()

        self._senders[peer].run(job)
        return work

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Work:
        receive = Receive(self, tensor, source, tag)
        with self._changed:
            for index, letter in enumerate(self._set_aside):
                if receive.takes(letter.source, letter.tag):
                    del self._set_aside[index]
                    self._deliver(letter, receive)
                    return receive
            if cause := self._hopeless(receive):
                receive.finish(cause)
                return receive
            self._posted.append(receive)
            for peer in self._connections if source is None else (source,):
                if peer not in self._readers:
                    name = f"rdmacm-torch-recv-{peer}"
                    self._readers[peer] = threading.Thread(None, self._read, name, (peer,))
                    self._readers[peer].daemon = True
                    self._readers[peer].start()
            self._changed.notify_all()
        return receive

    def withdraw(self, receive: Receive, waited: float) -> None:
        """Fail a receive that has timed out, unless its tensor has begun to arrive."""
        with self._changed:
            if receive not in self._posted:
                return
            self._posted.remove(receive)
        name = "any rank" if receive.source is None else self._names[receive.source]
        receive.finish(f"timed out after {waited:g} s waiting for {name} with tag {receive.tag}")

    def finish_sending(self, timeout: float | None = None) -> None:
        began = time.monotonic()
        for sender in self._senders.values():
            sender.stop(timeout and max(began + timeout - time.monotonic(), 0))

    def refuse(self, cause: str) -> None:
        """Fail the receives that are posted, and all later ones."""
        with self._changed:
            self._closed = self._closed or cause
            self._changed.notify_all()
        self._fail_hopeless()

    def join(self) -> None:
        """Wait for the readers, after `refuse` and once the connections are closed."""
        for reader in self._readers.values():
            if reader is not threading.current_thread():
                reader.join()

    def _read(self, peer: int) -> None:
        try:
            while self._wait_for_demand(peer):
                self._read_one(peer)
        except Exception as error:
            self._connections[peer].abort()
            with self._changed:
                self._lost[peer] = self._explain(error, peer)
                if isinstance(error, PeerClosed):
                    self._departed.add(peer)
            self._fail_hopeless()

    def _wait_for_demand(self, peer: int) -> bool:
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed or any(each.source in (peer, None) for each in self._posted)
            )
            return not self._closed

    def _read_one(self, peer: int) -> None:
        message = self._connections[peer].recv()
        tag, size, encoded = _ENVELOPE.unpack_from(message)
        dtype = as_text(encoded)
        data = memoryview(message)[_ENVELOPE.size :]
        receive = None
        if size > SMALL:
            receive = self._claim(peer, tag)
            fits = receive is not None and receive.fits(size, dtype)
            try:
                data = receive.data if receive and fits else memoryview(bytearray(size))
                for segment in segments(data):
                    if self._connections[peer].recv_into(segment, self.timeout) != len(segment):
                        raise GroupError("it sent a broken tensor")
            except Exception as error:
                if receive:
                    receive.finish(self._closed or self._explain(error, peer))
                raise
        with self._changed:
            receive = receive or self._claim(peer, tag)
            if receive is None:
                return self._set_aside.append(_Letter(peer, tag, dtype, data))
        self._deliver(_Letter(peer, tag, dtype, data), receive)

    def _claim(self, peer: int, tag: int) -> Receive | None:
        with self._changed:
            receive = next((each for each in self._posted if each.takes(peer, tag)), None)
            if receive:
                self._posted.remove(receive)
            return receive

    def _deliver(self, letter: _Letter, receive: Receive) -> None:
        receive.source = letter.source
        if not receive.fits(len(letter.data), letter.dtype):
            return receive.finish(
                f"{self._names[letter.source]} sent {len(letter.data)} bytes of {letter.dtype} "
                f"with tag {letter.tag}, but the tensor to receive them has "
                f"{len(receive.data)} bytes of {receive.dtype}"
            )
        if letter.data is not receive.data:
            receive.data[:] = letter.data
        try:
            receive.written.write_back()
        except RuntimeError as error:
            receive.finish(f"cannot write to the tensor: {error}")
        else:
            receive.finish()

    def _hopeless(self, receive: Receive) -> str | None:
        """Why nothing more can come for a receive. One from any rank fails with any crash."""
        if self._closed:
            return self._closed
        if receive.source is not None:
            return self._lost.get(receive.source)
        if len(self._departed) == len(self._connections):
            return "all the other ranks have left the group"
        return next((why for peer, why in self._lost.items() if peer not in self._departed), None)

    def _fail_hopeless(self) -> None:
        with self._changed:
            causes = [(receive, self._hopeless(receive)) for receive in self._posted]
            self._posted = [receive for receive, cause in causes if not cause]
        for receive, cause in causes:
            if cause:
                receive.finish(cause)

    def _explain(self, error: Exception, peer: int) -> str:
        if isinstance(error, RdmaError):
            return str(explain(error, self._names[peer], self.timeout))
        return f"cannot trade tensors with {self._names[peer]}: {error!r}"
