"""A pyverbs queue pair, connected by rdmacm. It needs a real RDMA device, or rxe or siw.

python pyverbs_qp.py 10.0.0.1:7471 --listen
python pyverbs_qp.py 10.0.0.1:7471
"""

import argparse
import time

from pyverbs.cq import CQ
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

from rdmacm_core import CmId
from rdmacm_core.integrations import pyverbs
from rdmacm_core.verbs import Access, QpState, QpType, WcOpcode, WcStatus

SIZE = 256
TIMEOUT = 30


class Verbs:
    """Ordinary pyverbs code. It knows nothing of how its QP gets connected."""

    def __init__(self, context):
        self.pd = PD(context)
        self.cq = CQ(context, 4)
        self.inbox = MR(self.pd, SIZE, int(Access.LOCAL_WRITE))
        self.outbox = MR(self.pd, SIZE, int(Access.LOCAL_WRITE))
        self.qp = QP(self.pd, QPInitAttr(int(QpType.RC), scq=self.cq, rcq=self.cq, cap=QPCap()))

    def post_recv(self):
        self.qp.post_recv(RecvWR(sg=[SGE(self.inbox.buf, SIZE, self.inbox.lkey)], num_sge=1))

    def post_send(self, message):
        self.outbox.write(message, len(message))
        self.qp.post_send(
            SendWR(sg=[SGE(self.outbox.buf, len(message), self.outbox.lkey)], num_sge=1)
        )

    def complete(self):
        """Wait for one completion, and return the message if it is a receive's."""
        deadline = time.monotonic() + TIMEOUT
        while not (completions := self.cq.poll()[1]):
            if time.monotonic() > deadline:
                raise TimeoutError("no completion")
            time.sleep(0.001)
        if completions[0].status:
            raise ConnectionError(WcStatus(completions[0].status).name)
        if completions[0].opcode == WcOpcode.RECV:
            return self.inbox.read(completions[0].byte_len, 0)
        return b""


def serve(address):
    with CmId(backend="kernel") as listener:
        listener.bind_addr(address)
        listener.listen()
        print("listening on", listener.local_address, flush=True)
        with listener.get_request() as child, pyverbs.open_context(child) as context:
            verbs = Verbs(context)
            pyverbs.modify_qp(child, verbs.qp, QpState.INIT)
            verbs.post_recv()
            pyverbs.accept(child, verbs.qp, timeout=TIMEOUT)
            verbs.post_send(verbs.complete().upper())
            verbs.complete()


def call(address):
    with CmId(backend="kernel") as cm_id:
        cm_id.resolve_addr(address)
        cm_id.resolve_route()
        with pyverbs.open_context(cm_id) as context:
            verbs = Verbs(context)
            pyverbs.modify_qp(cm_id, verbs.qp, QpState.INIT)
            verbs.post_recv()
            pyverbs.connect(cm_id, verbs.qp, timeout=TIMEOUT)
            verbs.post_send(b"hello from pyverbs")
            reply = verbs.complete() + verbs.complete()  # Ours and theirs come in either order.
            print(f"{cm_id.device.name} answered: {reply.decode()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A pyverbs queue pair, connected by rdmacm.")
    parser.add_argument("address", help="host:port of the listener")
    parser.add_argument("--listen", action="store_true")
    arguments = parser.parse_args()
    (serve if arguments.listen else call)(arguments.address)
