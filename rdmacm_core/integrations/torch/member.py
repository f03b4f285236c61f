"""One rank's part in one group: its connections, the order of its collectives, and its end."""

import atexit
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from rdmacm_core import RdmaError
from rdmacm_core.integrations.torch import collectives
from rdmacm_core.integrations.torch.mailbox import Mailbox
from rdmacm_core.integrations.torch.peers import GroupError, Peers
from rdmacm_core.integrations.torch.rendezvous import connect_ranks
from rdmacm_core.integrations.torch.tensors import Staging, Tensor
from rdmacm_core.integrations.torch.work import Lane, Work


class Member:
    """After a collective has failed, all later ones fail with the same cause."""

    def __init__(self, store: Any, rank: int, names: list[str], timeout: float) -> None:
        try:
            self._meshes = connect_ranks(store, rank, names, timeout, count=2)
        except GroupError as error:
            raise dist.DistBackendError(f"rdmacm: {error}") from error
        self.peers = Peers(self._meshes[0], names, rank)
        self._mailbox = Mailbox(self._meshes[1], names, timeout)
        self._timeout = timeout
        self._name = names[rank]
        self._lane = Lane("rdmacm-torch")
        self._ended: str | None = None
        self._pid = os.getpid()
        atexit.register(self._at_exit)
        # Past this, no rank needs the store, whose owner may then leave.
        self.run("joining", lambda _: collectives.barrier(self.peers), [], None).wait()

    def run(
        self, call: str, steps: Callable[[Staging], None], result: list[Tensor], options: Any
    ) -> Work:
        """Take a collective's `steps` in its turn. `options` are torch's, or None to wait."""
        self._check_process()
        work = Work(result)
        own_timeout = options.timeout.total_seconds() if options is not None else 0

        def job() -> None:
            failure = self._ended
            try:
                if failure is None:
                    self.peers.begin(call, own_timeout if own_timeout > 0 else self._timeout)
                    steps(staging := Staging())
                    staging.write_back()
            except GroupError as error:
                failure = self._fail(str(error))
            except BaseException as error:
                failure = self._fail(f"{self._name} failed in {call}: {error!r}")
                if not isinstance(error, Exception):
                    raise
            finally:
                work.finish(failure)

        self._lane.run(job, caller_waits=options is None or not options.asyncOp)
        return work

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        self._check_process()
        return self._mailbox.send(tensor, peer, tag)

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Work:
        self._check_process()
        return self._mailbox.receive(tensor, source, tag)

    def set_timeout(self, timeout: float) -> None:
        self._timeout = self._mailbox.timeout = timeout

    def leave(self) -> None:
        """Finish the calls that are under way, and close once the peers have what was sent."""
        self._lane.stop()
        self._mailbox.finish_sending()
        self._end("the group has been destroyed", lambda connection: connection.close())

    def abort(self) -> None:
        """Fail the calls that are under way, here and on the ranks that wait for this one."""
        self._end("the group was aborted", lambda connection: connection.abort())

    def _check_process(self) -> None:
        """A child has none of the threads, so it would wait for them for ever."""
        if self._pid != os.getpid():
            raise dist.DistBackendError("rdmacm: the group was inherited through fork")

    def _fail(self, cause: str) -> str:
        if self._ended is None:
            self._ended = cause
            self.peers.fail(cause)
        return self._ended

    def _end(self, cause: str, close: Callable[[Any], None]) -> None:
        self._ended = self._ended or cause
        self._mailbox.refuse(cause)
        for mesh in self._meshes:
            for connection in mesh.values():
                with suppress(RdmaError):  # A peer that lacks something raises for itself.
                    close(connection)
        self._lane.stop()
        self._mailbox.finish_sending()
        self._mailbox.join()
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        """Waits for no call, but ends the threads: one left inside torch would crash the exit."""
        if self._pid == os.getpid():
            self._end("the program is exiting", lambda connection: connection.close())
