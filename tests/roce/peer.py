"""One side of the scenarios that soft RoCE plays with Linux. Either backend can take either role.

    python -m tests.roce.peer follow|lead BACKEND OWN_HOST OTHER_HOST
    python -m tests.roce.peer udaddy-server|udaddy-client soft OWN_HOST OTHER_HOST

Python starts slowly in the lab's guest, so one run plays every scenario, and prints a verdict each.
"""

import itertools
import random
import select
import struct
import sys
import threading
import time
import traceback
from contextlib import ExitStack

import rdmacm_core as rdma
from rdmacm_core import CmId, PortSpace
from rdmacm_core.verbs import (
    GRH_SIZE,
    Access,
    AsyncEventType,
    Destination,
    Opcode,
    QpType,
    RecvRequest,
    SendRequest,
    WcOpcode,
    WcStatus,
)

PATIENCE = 150
FIRST_PORT = 7500
UDADDY_PORT, UDADDY_COUNT, UDADDY_SIZE = 7174, 10, 100
LOSSY_TOS = 32
"""The lab drops some of the packets that carry this."""
MIB = 1 << 20
SIZES = (0, 1, 1023, 1024, 1025, MIB)
TOKEN = struct.Struct("!QI")


def noise(size):
    return random.Random(size).randbytes(size)


def completed(cq):
    (completion,) = cq.poll(1, PATIENCE)
    assert not completion.status, completion
    return completion


def raised(kind, call, *arguments):
    try:
        call(*arguments, timeout=PATIENCE)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


class Peer(ExitStack):
    def __init__(self, backend, host, other):
        super().__init__()
        self.backend, self.host, self.other = backend, host, other

    def new_id(self, port_space=PortSpace.TCP, **settings):
        choice = {"transports": ["roce"], "backend": self.backend, "settings": {"roce": settings}}
        return self.enter_context(CmId(port_space=port_space, **choice))

    def listener(self, port, *arguments, **settings):
        made = self.new_id(*arguments, **settings)
        made.bind_addr((self.host, port))
        made.listen()
        return made

    def client(self, port, *arguments, qp_type=None, **settings):
        made = self.new_id(*arguments, **settings)
        made.resolve_addr((self.other, port), timeout=PATIENCE)
        made.resolve_route()
        made.create_qp(max_inline_data=16, qp_type=qp_type)
        return made

    def child(self, listener, qp_type=None):
        made = self.enter_context(listener.get_request(PATIENCE))
        made.create_qp(max_inline_data=16, qp_type=qp_type)
        return made

    def region(self, cm_id, content):
        return self.enter_context(cm_id.pd.register(bytearray(content), Access(15)))

    def expect(self, cm_id, size):
        region = self.region(cm_id, size)
        cm_id.qp.post_recv(RecvRequest([region[:]]))
        return region

    def lend(self, listener, content):
        """Offer a region to a client, and return it when the client says that it has finished."""
        child = self.child(listener)
        region = self.region(child, content)
        self.expect(child, 4)
        child.accept(TOKEN.pack(region.address, region.rkey), timeout=PATIENCE)
        completed(child.recv_cq)
        return region.view

    def borrow(self, port, requests, **settings):
        """Run each (opcode, content, fields) on the server's region, and return the buffers."""
        client = self.client(port, **settings)
        client.connect(timeout=PATIENCE)
        remote = dict(
            zip(
                ("remote_address", "rkey"),
                TOKEN.unpack_from(client.event.private_data),
                strict=True,
            )
        )
        views = []
        for opcode, content, fields in requests:
            region = self.region(client, content)
            client.qp.post_send(SendRequest(opcode, [region[:]], **remote, **fields))
            completed(client.send_cq)
            views.append(region.view)
        client.qp.send_inline(b"done", signaled=True)
        client.send_cq.poll(1, 5)  # Its ACK may be lost, and the server gone.
        return views

    def url(self, host, port):
        return f"roce://{host}:{port}?backend={self.backend}"


# A server's scenario yields once it listens.


def serve_reject(peer, port):
    listener = peer.listener(port)
    yield
    child = peer.child(listener)
    assert child.event.private_data == b"may I?".ljust(56, b"\0")
    child.reject(b"not today")


def drive_reject(peer, port):
    error = raised(rdma.Rejected, peer.client(port).connect, b"may I?")
    assert (error.status, error.private_data) == (28, b"not today".ljust(148, b"\0"))


def serve_nobody_listening(peer, port):
    yield


def drive_nobody_listening(peer, port):
    assert raised(rdma.Refused, peer.client(port).connect).status == 8


def serve_late_accept(peer, port):
    listener = peer.listener(port)
    yield
    child = peer.child(listener)
    time.sleep(6)
    child.accept(b"at last", timeout=PATIENCE)


def drive_late_accept(peer, port):
    # With no MRA, our own single retry would run out after about 3 s.
    impatient = {"cm_response_timeout": 18, "cm_retries": 1} if peer.backend == "soft" else {}
    client = peer.client(port, **impatient)
    client.connect(timeout=PATIENCE)
    assert client.event.private_data.startswith(b"at last")


def serve_atomics(peer, port):
    listener = peer.listener(port)
    yield
    assert peer.lend(listener, struct.pack("Q", 40)).cast("Q")[0] == 0x0102030405060708


def drive_atomics(peer, port):
    requests = [
        (Opcode.FETCH_AND_ADD, 8, {"compare_add": 2}),
        (Opcode.COMPARE_AND_SWAP, 8, {"compare_add": 1, "swap": 9}),
        (Opcode.COMPARE_AND_SWAP, 8, {"compare_add": 42, "swap": 0x0102030405060708}),
    ]
    assert [view.cast("Q")[0] for view in peer.borrow(port, requests)] == [40, 42, 42]


def serve_windows(peer, port):
    """Lend a window three times. The client invalidates it twice, and then we do."""
    listener = peer.listener(port)
    yield
    child = peer.child(listener)
    events = peer.enter_context(child.pd.device.open_events())
    region = peer.enter_context(
        child.pd.register(bytearray(noise(3000)), Access.LOCAL_WRITE | Access.MW_BIND)
    )
    window = peer.enter_context(child.pd.alloc_window())
    landings = [peer.expect(child, 3000) for _ in range(3)]
    child.accept(timeout=PATIENCE)
    completed(child.recv_cq)
    for landing in *landings[1:], None:
        key = child.qp.bind_window(window, region, Access.REMOTE_READ)
        assert completed(child.send_cq).opcode is WcOpcode.BIND_MW
        if landing is None:
            child.qp.post_send(SendRequest(Opcode.LOCAL_INV, rkey=key))
            assert completed(child.send_cq).opcode is WcOpcode.LOCAL_INV
        child.qp.send_inline(TOKEN.pack(region.address, key))
        if landing is not None:
            arrived = completed(child.recv_cq)
            assert arrived.invalidated_rkey == key
            assert landing.view[: arrived.byte_len] == noise(3000)[: arrived.byte_len]
    if peer.backend == "soft":
        while (event := events.get(PATIENCE)).source is not child.qp:
            pass
        assert event.type is AsyncEventType.QP_ACCESS_ERR


def drive_windows(peer, port):
    client = peer.client(port)
    tokens = [peer.expect(client, TOKEN.size) for _ in range(3)]
    client.connect(timeout=PATIENCE)
    client.qp.send_inline(b"ready")
    for token, size in zip(tokens, (8, 3000, None), strict=True):
        completed(client.recv_cq)
        address, key = TOKEN.unpack(token.view)
        copy = peer.region(client, 3000)
        client.qp.post_send(SendRequest(Opcode.READ, [copy[:]], remote_address=address, rkey=key))
        (read,) = client.send_cq.poll(1, PATIENCE)
        assert read.status is (WcStatus.SUCCESS if size else WcStatus.REM_ACCESS_ERR), read
        if size:
            client.qp.post_send(SendRequest(Opcode.SEND_WITH_INV, [copy[:size]], rkey=key))
            completed(client.send_cq)


def serve_solicited(peer, port):
    listener = peer.listener(port)
    yield
    child = peer.child(listener)
    plain, _ = peer.expect(child, 5), peer.expect(child, 3000)
    descriptor = child.recv_cq.fileno()
    child.recv_cq.arm_solicited()
    child.accept(timeout=PATIENCE)
    deadline = time.monotonic() + PATIENCE
    while plain.view != b"plain" and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not select.select([descriptor], [], [], 0.3)[0]
    child.qp.send_inline(b"wake me")
    assert select.select([descriptor], [], [], PATIENCE)[0]
    assert [completed(child.recv_cq).byte_len for _ in range(2)] == [5, 3000]


def drive_solicited(peer, port):
    client = peer.client(port)
    peer.expect(client, 7)
    client.connect(timeout=PATIENCE)
    client.qp.send_inline(b"plain")
    completed(client.recv_cq)
    client.qp.post_send(SendRequest(Opcode.SEND, [peer.region(client, 3000)[:]], solicited=True))
    completed(client.send_cq)


def serve_unreliable(peer, port):
    listener = peer.listener(port)
    yield
    child = peer.child(listener, QpType.UC)
    target, landings = peer.region(child, 5000), [peer.expect(child, 5000) for _ in range(3)]
    child.accept(TOKEN.pack(target.address, target.rkey), timeout=PATIENCE)
    arrived = [completed(child.recv_cq) for _ in landings]
    assert [(each.byte_len, each.imm_data) for each in arrived] == [(1, None), (5000, 7), (5000, 8)]
    assert landings[1].view == target.view == noise(5000)
    child.qp.post_send(SendRequest(Opcode.SEND, [target[:]]))
    completed(child.send_cq)


def drive_unreliable(peer, port):
    client = peer.client(port, qp_type=QpType.UC)
    source, echo = peer.region(client, noise(5000)), peer.expect(client, 5000)
    client.connect(timeout=PATIENCE)
    address, key = TOKEN.unpack_from(client.event.private_data)
    client.qp.post_send(
        SendRequest(Opcode.SEND, [source[:1]]),
        SendRequest(Opcode.SEND_WITH_IMM, [source[:]], imm_data=7),
        SendRequest(
            Opcode.WRITE_WITH_IMM, [source[:]], remote_address=address, rkey=key, imm_data=8
        ),
    )
    completed(client.recv_cq)
    assert echo.view == noise(5000)


def join(peer, server):
    member = peer.new_id(PortSpace.UDP)
    member.bind_addr((peer.host, 0))
    member.create_qp()
    landings = [peer.expect(member, GRH_SIZE + 8) for _ in range(2)]
    member.join_multicast(f"239.74.71.{server.rpartition('.')[2]}")
    param = member.event.param
    group = Destination(member.pd.create_ah(param.ah_attr), param.qp_num, param.qkey)

    def say(text):
        region = peer.region(member, text)
        member.qp.post_send(SendRequest(Opcode.SEND, [region[:]], destination=group))

    def hear(text):
        # A sender may hear itself first.
        while not any(landing.view[GRH_SIZE:] == text for landing in landings):
            completed(member.recv_cq)

    return say, hear


def serve_multicast(peer, port):
    say, hear = join(peer, peer.host)
    yield
    hear(b"anybody?")
    say(b"I am one")


def drive_multicast(peer, port):
    say, hear = join(peer, peer.other)
    say(b"anybody?")
    hear(b"I am one")


def serve_connection(peer, port):
    listener = peer.enter_context(rdma.listen(peer.url(peer.host, port)))
    yield
    with listener.accept(timeout=PATIENCE) as conn:
        for _ in SIZES:
            conn.send(conn.recv(timeout=PATIENCE))
        raised(rdma.ConnectionClosed, conn.recv)


def drive_connection(peer, port):
    with rdma.connect(peer.url(peer.other, port), timeout=PATIENCE) as conn:
        assert conn.backend == peer.backend
        for size in SIZES:
            conn.send(noise(size))
            assert conn.recv(timeout=PATIENCE) == noise(size)


def lossy(peer):
    # The filter should meet single packets, not runs of them.
    return {"tos": LOSSY_TOS, **({"gso": False} if peer.backend == "soft" else {})}


def serve_loss(peer, port):
    listener = peer.listener(port, **lossy(peer))
    yield
    assert peer.lend(listener, 16 * MIB) == noise(MIB) * 16


def drive_loss(peer, port):
    requests = [(Opcode.WRITE, noise(MIB) * 16, {}), (Opcode.READ, MIB, {})]
    assert peer.borrow(port, requests, **lossy(peer))[1] == noise(MIB)


SCENARIOS = [
    "reject",
    "nobody_listening",
    "late_accept",
    "atomics",
    "windows",
    "solicited",
    "unreliable",
    "multicast",
    "connection",
    "loss",
]


def judge(name, scenario, *arguments):
    began = time.monotonic()
    try:
        scenario(*arguments)
    except Exception:
        traceback.print_exc()
    else:
        print(f"passed {name} in {time.monotonic() - began:.1f} s", flush=True)


def play(peer, leads):
    """Serve and drive at once. The side that does not lead drives once it has heard the other."""
    ports = dict(zip(SCENARIOS, itertools.count(FIRST_PORT)))
    servers = {name: globals()[f"serve_{name}"](peer, port) for name, port in ports.items()}
    for server in servers.values():
        next(server)
    print("listening", flush=True)

    def drive():
        for name, port in ports.items():
            judge(f"{name} as client", globals()[f"drive_{name}"], peer, port)

    driver = threading.Thread(target=drive)
    if leads:
        driver.start()
    for name, server in servers.items():
        judge(f"{name} as server", next, server, None)
        if driver.ident is None:
            driver.start()
    driver.join()


def lead(peer):
    play(peer, True)


def follow(peer):
    play(peer, False)


def post_udaddy(peer, cm_id, destination):
    message = peer.region(cm_id, UDADDY_SIZE)[:]
    request = SendRequest(
        Opcode.SEND_WITH_IMM, [message], imm_data=cm_id.qp.qp_num, destination=destination
    )
    cm_id.qp.post_send(*[request] * UDADDY_COUNT)


def take_udaddy(cm_id):
    arrived = [completed(cm_id.recv_cq) for _ in range(UDADDY_COUNT)]
    assert all(each.byte_len == GRH_SIZE + UDADDY_SIZE for each in arrived)
    assert all(each.imm_data == each.src_qp for each in arrived)
    return arrived[0]


def udaddy_server(peer):
    listener = peer.listener(UDADDY_PORT, PortSpace.UDP)
    print("listening", flush=True)
    child = peer.child(listener)
    landings = [peer.expect(child, GRH_SIZE + UDADDY_SIZE) for _ in range(UDADDY_COUNT)]
    child.accept()
    first = take_udaddy(child)
    back = child.pd.create_reply_ah(first, landings[0].view)
    post_udaddy(peer, child, Destination(back, first.src_qp, 0x01234567))


def udaddy_client(peer):
    client = peer.client(UDADDY_PORT, PortSpace.UDP)
    for _ in range(UDADDY_COUNT):
        peer.expect(client, GRH_SIZE + UDADDY_SIZE)
    client.connect(timeout=PATIENCE)
    param = client.event.param
    post_udaddy(
        peer, client, Destination(client.pd.create_ah(param.ah_attr), param.qp_num, param.qkey)
    )
    take_udaddy(client)


if __name__ == "__main__":
    with Peer(*sys.argv[2:]) as own:
        globals()[sys.argv[1].replace("-", "_")](own)
