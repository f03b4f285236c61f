"""The other end for rdma-core's ucmatose and cmtime, and for perftest's bandwidth tools with -R.

    python -m tests.lab.tool_peers TOOL client|server TRANSPORT HOST PORT

HOST is the server's address. It prints "listening" when it is, and "passed" at the end.
"""

import struct
import sys
import time
from contextlib import ExitStack

import rdmacm_core as rdma
from rdmacm_core.verbs import Access, Opcode, RecvRequest, SendRequest

PATIENCE = 100
CONNECTIONS = 4
MESSAGES, MESSAGE_SIZE = 10, 100
"""As ucmatose sends by default."""
ITERATIONS, SIZE = 100, 20_000
RX_DEPTH = 30
"""Well below ITERATIONS, so that a send test on iWARP stalls unless credits come back."""
READ_DEPTH = 16

EVERYTHING = Access.LOCAL_WRITE | Access.REMOTE_READ | Access.REMOTE_WRITE
DESTINATION = struct.Struct("!IIIII4xQ24x")
"""perftest's pingpong_dest: LID, read depth, QPN, PSN, key and address."""
CREDIT = struct.Struct("=I")


def completed(cq):
    (completion,) = cq.poll(1, PATIENCE)
    assert not completion.status, completion
    return completion


class Peer(ExitStack):
    def __init__(self, role, transport, host, port):
        super().__init__()
        self.is_client = role == "client"
        self.transport, self.address = transport, (host, int(port))
        if not self.is_client:
            self.listener = self.new_id()
            self.listener.bind_addr(self.address)
            self.listener.listen()
            print("listening", flush=True)

    def new_id(self):
        settings = {"iwarp": {"speak_first_after": "500ms"}}
        return self.enter_context(
            rdma.CmId(transports=self.transport, backend="soft", settings=settings)
        )

    def join(self, receives=0, size=0):
        """A connected id. Its `context` is the region that its posted receives share."""
        deadline = time.monotonic() + PATIENCE
        while True:
            if self.is_client:
                cm_id = self.new_id()
                cm_id.resolve_addr(self.address)
                cm_id.resolve_route()
            else:
                cm_id = self.enter_context(self.listener.get_request(PATIENCE))
            cm_id.create_qp(max_recv_wr=128, max_inline_data=128)
            cm_id.context = self.region(cm_id, max(size, 1))
            for _ in range(receives):
                cm_id.qp.post_recv(RecvRequest([cm_id.context[:]]))
            try:
                (cm_id.connect if self.is_client else cm_id.accept)(timeout=PATIENCE)
                return cm_id
            except rdma.Refused:  # perftest listens anew for its second connection.
                assert time.monotonic() < deadline
                time.sleep(0.1)

    def region(self, cm_id, size):
        return self.enter_context(cm_id.pd.register(bytearray(size), EVERYTHING))


def await_end(cm_id):
    deadline = time.monotonic() + PATIENCE
    while cm_id.state is not rdma.State.DISCONNECTED:
        assert time.monotonic() < deadline, cm_id
        time.sleep(0.01)
    cm_id.close()


def ucmatose(peer):
    """The server sends first, the client answers, and the server disconnects."""
    ids = [peer.join(MESSAGES, MESSAGE_SIZE) for _ in range(CONNECTIONS)]

    def send(cm_id):
        for _ in range(MESSAGES):
            cm_id.qp.post_send(SendRequest(Opcode.SEND, [cm_id.context[:]]))
            completed(cm_id.send_cq)

    def receive(cm_id):
        assert all(completed(cm_id.recv_cq).byte_len == MESSAGE_SIZE for _ in range(MESSAGES))

    for step in (receive, send, await_end) if peer.is_client else (send, receive, disconnect):
        for cm_id in ids:
            step(cm_id)


def disconnect(cm_id):
    cm_id.disconnect(PATIENCE)


def cmtime(peer):
    ids = [peer.join() for _ in range(CONNECTIONS)]
    if peer.is_client and peer.transport == "iwarp":
        time.sleep(3)  # Linux crashes if siw sees the end before it has noticed our first frame.
    for cm_id in ids:
        (disconnect if peer.is_client else await_end)(cm_id)


class Perftest:
    """One connection for control, on which the client speaks first, and one for the data."""

    def __init__(self, peer):
        self.peer = peer
        self.control = peer.join(100, 128)
        self.destination = DESTINATION.pack(0, READ_DEPTH, 0, 0, 0, 0)
        for setting in (b"6.06".ljust(16, b"\0"), (4096).to_bytes(4), (64).to_bytes(4), b"3\0"):
            self.exchange(setting)  # The version, the page and cache line sizes, and the MTU.

    def exchange(self, ours):
        control = self.control
        if self.peer.is_client:
            control.qp.send_inline(ours)
        assert completed(control.recv_cq).byte_len == len(ours)
        theirs = bytes(control.context.view[: len(ours)])
        if not self.peer.is_client:
            control.qp.send_inline(ours)
        return theirs

    def synchronize(self):
        *_, self.rkey, self.address = DESTINATION.unpack(self.exchange(self.destination))

    def connect(self, receives):
        self.synchronize()
        self.data = self.peer.join(receives, 2 * SIZE)
        self.region = region = self.data.context
        self.synchronize()
        self.destination = DESTINATION.pack(0, READ_DEPTH, 0, 0, region.rkey, region.address)
        for _ in range(3):
            self.synchronize()

    def post(self, opcode, piece):
        remote = {"remote_address": self.address, "rkey": self.rkey}
        self.data.qp.post_send(SendRequest(opcode, [piece], **remote))
        completed(self.data.send_cq)

    def finish(self):
        """perftest hangs up, since siw fails a SEND whose peer does so before it has completed."""
        self.synchronize()
        await_end(self.data)


def one_sided(peer, opcode):
    test = Perftest(peer)
    test.connect(0)
    for _ in range(ITERATIONS if peer.is_client else 0):
        test.post(opcode, test.region[:SIZE])
    test.synchronize()
    if peer.is_client == (opcode is Opcode.READ):  # perftest's buffers hold random bytes.
        assert len(set(test.region.view[SIZE - 2000 : SIZE])) > 200
    report = [test.exchange(struct.pack("!Q", value)) for value in (SIZE, ITERATIONS)]
    for _ in range(3):
        test.exchange(struct.pack("!d", 1))
    assert peer.is_client or list(map(int.from_bytes, report)) == [SIZE, ITERATIONS]
    test.finish()


def ib_send_bw(peer):
    """On iWARP the receiver WRITEs the number of messages that it has taken, as credits."""
    test, credited = Perftest(peer), peer.transport == "iwarp"
    test.connect(0 if peer.is_client else RX_DEPTH)
    test.synchronize()
    data, region, deadline = test.data, test.region, time.monotonic() + PATIENCE
    other = peer.region(data, SIZE)
    for count in range(1, ITERATIONS + 1):
        if peer.is_client:
            while credited and count - CREDIT.unpack_from(region.view)[0] >= RX_DEPTH:
                assert time.monotonic() < deadline
                time.sleep(0.001)
            test.post(Opcode.SEND, other[:])
        else:
            assert completed(data.recv_cq).byte_len == SIZE
            data.qp.post_recv(RecvRequest([region[:]]))
            if credited and count % (RX_DEPTH // 3) == 0:
                CREDIT.pack_into(other.view, 0, count)
                test.post(Opcode.WRITE, other[: CREDIT.size])
    assert peer.is_client or len(set(region.view[SIZE - 2000 : SIZE])) > 200
    test.finish()


TOOLS = {
    "ucmatose": ucmatose,
    "cmtime": cmtime,
    "ib_send_bw": ib_send_bw,
    "ib_write_bw": lambda peer: one_sided(peer, Opcode.WRITE),
    "ib_read_bw": lambda peer: one_sided(peer, Opcode.READ),
}

if __name__ == "__main__":
    with Peer(*sys.argv[2:]) as made:
        TOOLS[sys.argv[1]](made)
    print("passed")
