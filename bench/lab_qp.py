"""The kernel backend at QP level, beside the same loops in pyverbs and beside ib_write_bw.

    lab/rdma-lab up && lab/rdma-lab guest .venv/bin/python bench/lab_qp.py

Client and server are two processes on one device. In the lab the processor and the device are both
emulated, so only the ratios mean anything. Give a local address to run it on another device.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import time

sys.path.append("/usr/lib/python3/dist-packages")  # Debian's python3-pyverbs.

from pyverbs import cm_enums, enums
from pyverbs.cmid import CMID, AddrInfo
from pyverbs.cq import CQ
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

from rdmacm_core import CmId
from rdmacm_core.integrations import pyverbs
from rdmacm_core.verbs import Access, Opcode, QpState, SendRequest, WcOpcode

SMALL, LARGE = 64, 1 << 20
ROUND_TRIPS, CONNECTIONS, WRITES = 300, 20, 24
DEPTH = 8
PORT = 7300


class End:
    """One process's end of every job. The client's figure is the one that counts."""

    def __init__(self, host, is_server, pipe):
        self.host, self.is_server, self.pipe = host, is_server, pipe
        self.port = PORT

    def meet(self):
        self.pipe.send(None)
        self.pipe.recv()

    def listener(self):
        """On the server, a listening id. Both ends return once it listens."""
        self.port += 1
        listener = CmId(backend="kernel")
        if self.is_server:
            listener.bind_addr((self.host, self.port))
            listener.listen()
        self.meet()
        return listener

    def new_id(self, listener):
        if self.is_server:
            return listener.get_request(60)
        cm_id = CmId(backend="kernel")
        cm_id.resolve_addr((self.host, self.port))
        cm_id.resolve_route()
        return cm_id

    def shake_hands(self, cm_id, data=b""):
        (cm_id.accept if self.is_server else cm_id.connect)(data, timeout=60)

    def timed(self, count, step):
        self.meet()
        start = time.perf_counter()
        for _ in range(count):
            step()
        elapsed = time.perf_counter() - start
        self.meet()
        return elapsed / count

    def ping_pong(self, send, receive):
        first, second = (receive, send) if self.is_server else (send, receive)
        return self.timed(ROUND_TRIPS, lambda: (first(), second())) * 1e6


def round_trip_ours(end):
    with end.listener() as listener, end.new_id(listener) as cm_id:
        cq = cm_id.device.create_cq()
        qp = cm_id.create_qp(send_cq=cq, recv_cq=cq, max_inline_data=SMALL)
        slot, message = cm_id.pd.register(bytearray(SMALL)), bytes(SMALL)
        sge = slot[:]
        qp.post_recv_slots(sge, 1, 0)
        end.shake_hands(cm_id)

        def receive():
            while True:
                for completion in cq.poll(1):
                    assert not completion.status
                    if completion.opcode == WcOpcode.RECV:
                        return qp.post_recv_slots(sge, 1, 0)

        return end.ping_pong(lambda: qp.send_inline(message, 0, True), receive)


def round_trip_pyverbs(end):
    with end.listener() as listener, end.new_id(listener) as cm_id:
        context = pyverbs.open_context(cm_id)
        pd, cq = PD(context), CQ(context, 256)
        cap = QPCap(max_send_wr=64, max_recv_wr=64, max_inline_data=SMALL)
        qp = QP(pd, QPInitAttr(enums.IBV_QPT_RC, scq=cq, rcq=cq, cap=cap))
        mr = MR(pd, SMALL, enums.IBV_ACCESS_LOCAL_WRITE)
        sges = [SGE(mr.buf, SMALL, mr.lkey)]
        flags = enums.IBV_SEND_SIGNALED | enums.IBV_SEND_INLINE
        send_wr, recv_wr = SendWR(num_sge=1, sg=sges, send_flags=flags), RecvWR(num_sge=1, sg=sges)
        pyverbs.modify_qp(cm_id, qp, QpState.INIT)
        qp.post_recv(recv_wr)
        (pyverbs.accept if end.is_server else pyverbs.connect)(cm_id, qp, timeout=60)

        def receive():
            while True:
                for completion in cq.poll(1)[1]:
                    assert not completion.status
                    if completion.opcode == enums.IBV_WC_RECV:
                        return qp.post_recv(recv_wr)

        with context:
            return end.ping_pong(lambda: qp.post_send(send_wr), receive)


def connections_ours(end):
    def once():
        with end.new_id(listener) as cm_id:
            qp = cm_id.create_qp(max_send_wr=1, max_recv_wr=1)
            with cm_id.pd.register(bytearray(SMALL)) as region:
                qp.post_recv_slots(region[:], 1, 0)
                end.shake_hands(cm_id)
                if end.is_server:
                    assert not cm_id.recv_cq.poll(1, 60)[0].status
                qp.post_send(SendRequest(Opcode.SEND, [region[:]]))
                assert not cm_id.send_cq.poll(1, 60)[0].status
                if end.is_server:
                    cm_id.disconnect(60)
                else:
                    assert not cm_id.recv_cq.poll(1, 60)[0].status
                    cm_id.disconnect(60)

    with end.listener() as listener:
        return 1 / end.timed(CONNECTIONS, once)


def connections_pyverbs(end):
    def new_id(**address):
        info = AddrInfo(port_space=cm_enums.RDMA_PS_TCP, **address)
        return CMID(info, QPInitAttr(cap=QPCap(max_send_wr=1, max_recv_wr=1)))

    def once():
        cm_id = listener.get_request() if listener else new_id(dst=end.host, dst_service=port)
        mr = cm_id.reg_msgs(SMALL)
        cm_id.post_recv(mr)
        if listener:
            cm_id.accept()
            cm_id.get_recv_comp()
        else:
            cm_id.connect()
        cm_id.post_send(mr, enums.IBV_SEND_SIGNALED)
        cm_id.get_send_comp()
        if not listener:
            cm_id.get_recv_comp()
        cm_id.disconnect()
        mr.close()
        cm_id.close()

    end.port += 1
    listener, port = None, str(end.port)
    if end.is_server:
        listener = new_id(src=end.host, src_service=port, flags=cm_enums.RAI_PASSIVE)
        listener.listen()
    return 1 / end.timed(CONNECTIONS, once)


def stream_ours(end):
    with end.listener() as listener, end.new_id(listener) as cm_id:
        qp = cm_id.create_qp()
        with cm_id.pd.register(bytearray(LARGE), Access.REMOTE_WRITE) as region:
            end.shake_hands(cm_id)
            end.pipe.send((region.address, region.rkey))
            address, rkey = end.pipe.recv()
            write = SendRequest(Opcode.WRITE, [region[:]], remote_address=address, rkey=rkey)

            def write_all():
                posted = completed = 0
                while completed < WRITES:
                    room = min(DEPTH - (posted - completed), WRITES - posted)
                    qp.post_send(*[write] * room)
                    posted += room
                    done = cm_id.send_cq.poll(DEPTH, 60)
                    assert done and not any(completion.status for completion in done)
                    completed += len(done)

            return WRITES * LARGE / (1 << 20) / end.timed(1, int if end.is_server else write_all)


def stream_perftest(end):
    end.port += 1
    with CmId(backend="kernel") as probe:
        probe.bind_addr((end.host, 0))
        options = ["-R", "-F", "-d", probe.device.name, "-p", end.port, "-Q", 1]
    command = ["ib_write_bw", *map(str, [*options, "-s", LARGE, "-n", WRITES, "-t", DEPTH])]
    end.meet()
    if not end.is_server:
        command.append(end.host)
        listening = f"rdma resource show cm_id | grep -q 'LISTEN.*:{end.port} '"
        subprocess.run(f"until {listening}; do sleep 0.1; done", shell=True, timeout=60)
    output = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    # Columns: bytes, iterations, peak and average MiB/s.
    return next(float(row.split()[3]) for row in output.splitlines() if row.startswith(f" {LARGE}"))


JOBS = [
    ("round trip, us", round_trip_ours, "pyverbs", round_trip_pyverbs, "at most 1"),
    ("stream, MiB/s", stream_ours, "ib_write_bw", stream_perftest, "at least 0.9"),
    ("connections/s", connections_ours, "pyverbs", connections_pyverbs, "at least 0.5"),
]


def run(end, rounds):
    figures = {job: [] for _, ours, _, theirs, _ in JOBS for job in (ours, theirs)}
    for _ in range(rounds):
        for job, results in figures.items():
            results.append(job(end))
    return figures


def spread(results):
    return f"{statistics.median(results):8.1f} ({min(results):.1f} to {max(results):.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("host", nargs="?", help="a local address of an IB or RoCE device")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    host = arguments.host or "192.0.2.2"
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("fork").Process(
        target=run, args=(End(host, True, theirs), arguments.rounds), daemon=True
    )
    server.start()
    theirs.close()
    figures = run(End(host, False, ours), arguments.rounds)
    server.join()
    where = host if arguments.host else "rxe0 in the lab (emulated)"
    print(f"{where}: median (least to most) of {arguments.rounds} interleaved rounds")
    for name, our_job, peer, their_job, target in JOBS:
        ratio = statistics.median(figures[our_job]) / statistics.median(figures[their_job])
        print(
            f"{name:15} rdmacm {spread(figures[our_job]):28} {peer:12}"
            f"{spread(figures[their_job]):28} ratio {ratio:.2f}, target {target}"
        )


if __name__ == "__main__":
    main()
