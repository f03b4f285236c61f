"""Python's end of the rings, through which a Messenger reaches a backend that C cannot call."""

import functools
import struct

from rdmacm_core.errors import RdmaOSError
from rdmacm_core.messaging import _native
from rdmacm_core.runtime.service import service
from rdmacm_core.verbs import CompletionQueue, Opcode, QueuePair, SendRequest, Sge

_COMPLETION = struct.Struct("=QII")  # struct verbs_completion
_VERBS = "post_send", "send_inline", "post_recv", "post_recv_slots"


def needs_rings(qp: QueuePair) -> bool:
    """Whether a plugin or an injected fault has put Python of its own in the way of posting."""
    owner = _giver_of(type(qp))
    for name in _VERBS:
        if getattr(getattr(qp, name), "__func__", None) is not getattr(owner, name):
            return True
    return False


@functools.cache
def _giver_of(kind: type) -> type:
    return next(base for base in kind.__mro__ if "give_to_messenger" in vars(base))


class Rings:
    """Posts what the Messenger has asked for, and hands it the completions, on the service."""

    def __init__(self, native: _native.Rail, qp: QueuePair, cq: CompletionQueue) -> None:
        self._native, self._qp, self._cq = native, qp, cq
        self.failure: RdmaOSError | None = None
        """Why the backend refused a call, which has lost the rail."""
        self._descriptor = cq.fileno()
        self._post()
        cq.arm()
        service.add_reader(self._descriptor, self.exchange)

    def exchange(self) -> None:
        """Move all that waits in either direction."""
        if self.failure:
            return
        try:
            self._post()
            if self._hand_in():
                self._post()
            self._cq.arm()
        except RdmaOSError as error:
            self.failure = error
            self.lose()

    def lose(self) -> None:
        """The fabric is gone. What completed before that still counts."""
        try:
            while self._hand_in():
                pass
        except RdmaOSError as error:
            self.failure = self.failure or error
        self._native.lose()

    def close(self) -> None:
        service.remove_reader(self._descriptor)

    def _hand_in(self) -> bool:
        completions = self._cq.poll()
        if completions:
            fields = ((wc.wr_id, wc.status, 0 if wc.status else wc.byte_len) for wc in completions)
            self._native.push(b"".join(_COMPLETION.pack(*each) for each in fields))
        return bool(completions)

    def _post(self) -> None:
        qp = self._qp
        for receives, opcode, id, signaled, data, sge, address, rkey in self._native.take_posted():
            if receives:
                qp.post_recv_slots(Sge(*sge), receives, id)
            elif data is not None:
                qp.send_inline(data, id, signaled)
            else:
                qp.post_send(SendRequest(Opcode(opcode), (Sge(*sge),), id, signaled, address, rkey))
