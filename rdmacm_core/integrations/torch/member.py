"""One rank's part in one group: its connections, the order of its collectives, and its end."""

import atexit
import os
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any

import torch.distributed as dist

from rdmacm_core import Connection, RdmaError
from rdmacm_core.integrations.torch import collectives
from rdmacm_core.integrations.torch.internals import profiled
from rdmacm_core.integrations.torch.mailbox import Mailbox
from rdmacm_core.integrations.torch.peers import GroupError, Peers
from rdmacm_core.integrations.torch.rendezvous import connect_ranks, group_config
from rdmacm_core.integrations.torch.tensors import Tensor
from rdmacm_core.integrations.torch.work import Lane, Work


class Member:
    """After a collective has failed, all later ones fail with the same cause."""

    def __init__(self, store: Any, rank: int, names: list[str], timeout: float) -> None:
        config = group_config(len(names))
        try:
            self._meshes = connect_ranks(config, store, rank, names, timeout, count=2)
        except GroupError as error:
            raise dist.DistBackendError(f"rdmacm: {error}") from error
        self.peers = Peers(self._meshes[0], names, rank)
        self._mailbox = Mailbox(self._meshes[1], names, timeout)
        self.timeout = timeout
        self._linger = config.linger
        self._name = names[rank]
        self._lane = Lane("rdmacm-torch")
        self._ended: str | None = None
        self._pid = os.getpid()
        atexit.register(self._at_exit)
        # A `multiprocessing` worker skips `atexit`, and then its connections close by themselves.
        self._at_worker_exit = Finalize(None, self._finish_sending, exitpriority=0)
        # Past this, no rank needs the store, whose owner may then leave.
        self.run("joining", lambda: collectives.barrier(self.peers), [], None).wait()

    def run(self, call: str, steps: Callable[[], None], result: list[Tensor], options: Any) -> Work:
        """Take a collective's `steps` in its turn. `options` are torch's, or None to wait."""
        self._check_process()
        work = Work(result)
        own_timeout = options.timeout.total_seconds() if options is not None else 0

        def job() -> None:
            failure = self._ended
            try:
                if failure is None:
                    self.peers.begin(call, own_timeout if own_timeout > 0 else self.timeout)
                    steps()
            except GroupError as error:
                failure = self._fail(str(error))
            except BaseException as error:
                failure = self._fail(f"{self._name} failed in {call}: {error!r}")
                if not isinstance(error, Exception):
                    raise
            finally:
                work.finish(failure)

        with profiled(call):
            self._lane.run(job, caller_waits=options is None or not options.asyncOp)
        return work

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        self._check_process()
        with profiled("send"):
            return self._mailbox.send(tensor, peer, tag)

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Work:
        self._check_process()
        with profiled("recv"):
            return self._mailbox.receive(tensor, source, tag)

    def set_timeout(self, timeout: float) -> None:
        self.timeout = self._mailbox.timeout = timeout

    def leave(self) -> None:
        """Finish the calls that are under way, and close once the peers have what was sent."""
        self._lane.stop()
        self._mailbox.finish_sending()
        self._end("the group has been destroyed", self._linger)

    def abort(self) -> None:
        """Fail the calls that are under way, here and on the ranks that wait for this one."""
        self._end("the group was aborted", None)

    def _check_process(self) -> None:
        """A child has none of the threads, so it would wait for them for ever."""
        if self._pid != os.getpid():
            raise dist.DistBackendError("rdmacm: the group was inherited through fork")

    def _fail(self, cause: str) -> str:
        if self._ended is None:
            self._ended = cause
            self.peers.fail(cause)
        return self._ended

    def _end(self, cause: str, linger: float | None) -> None:
        """Close the connections, or with no `linger` abort them, and end the threads."""
        self._ended = self._ended or cause
        self._mailbox.refuse(cause)
        connections = [connection for mesh in self._meshes for connection in mesh.values()]
        if linger is None:
            for connection in connections:
                connection.abort()
        else:
            _close_together(connections, linger)
        self._lane.stop()
        self._mailbox.finish_sending()
        self._mailbox.join()
        atexit.unregister(self._at_exit)
        self._at_worker_exit.cancel()

    def _finish_sending(self) -> None:
        self._mailbox.finish_sending(self._linger)

    def _at_exit(self) -> None:
        """Waits for no collective, but ends the threads: one inside torch would crash the exit."""
        if self._pid == os.getpid():
            self._at_worker_exit()
            self._end("the program is exiting", self._linger)


def _close_together(connections: list[Connection], linger: float) -> None:
    """Their data all moves at once, so they share one `linger`, however many ranks have stalled."""
    deadline = time.monotonic() + linger
    for connection in connections:
        with suppress(RdmaError):  # A peer that lacks something raises for itself.
            connection.close(max(deadline - time.monotonic(), 0))
