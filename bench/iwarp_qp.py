"""Soft iWARP's engine at the level of a queue pair, beside a bare socket that moves the same bytes.

Two processes on loopback take turns at each job. CPU is that of each process for one GB, which
holds up better than the rate does on a busy machine.
"""

import argparse
import os
import random
import socket
import statistics
import struct
import time
from array import array

import rdmacm_core as rdma
from rdmacm_core.verbs import Access, Opcode, SendRequest

MEMORY = 256 << 20
DEPTH = 1024
BURST = 64
TURN = 128 << 20
# The opcode, the size of a request, and the bytes over which the requests are scattered.
JOBS = {
    "write-1m": (Opcode.WRITE, 1 << 20, 1 << 20),
    "write-64k": (Opcode.WRITE, 64 << 10, MEMORY),
    "read-64k": (Opcode.READ, 64 << 10, MEMORY),
    "write-4k": (Opcode.WRITE, 4 << 10, MEMORY),
    "read-4k": (Opcode.READ, 4 << 10, MEMORY),
    "send-64": (Opcode.SEND, 64, 64),
}
SENDS = 16000
REGION = struct.Struct("QI")
CPU = struct.Struct("d")


class End:
    def __init__(self, cm_id, sock):
        self.id, self.sock = cm_id, sock
        self.cq = cm_id.device.create_cq()
        sizes = {"max_send_wr": DEPTH, "max_recv_wr": SENDS + 1, "max_inline_data": 64}
        self.qp = cm_id.create_qp(send_cq=self.cq, recv_cq=self.cq, **sizes)
        memory = bytearray(os.urandom(1 << 20)) * (MEMORY >> 20)
        self.region = cm_id.pd.register(memory, Access.REMOTE_READ | Access.REMOTE_WRITE)

    def wait(self, count):
        while count > 0:
            completions = self.cq.poll(count, 10)
            assert completions and not completions[-1].status, self.qp.failure
            count -= len(completions)

    def expect(self, count=1):
        self.qp.post_recv_slots(self.region[:64], count, 0)

    def blocks(self, job, total):
        """A socket has no remote addresses, so it streams through the memory in order."""
        _, size, spread = JOBS[job]
        step = max(size, min(spread, 1 << 20))
        return [self.region.view[at % spread :][:step] for at in range(0, total, step)]


def size_of(job):
    return SENDS * 64 if JOBS[job][0] is Opcode.SEND else TURN


def plan(job):
    _, size, spread = JOBS[job]
    offsets = [random.randrange(spread // size) * size for _ in range(2 * TURN // size)]
    spans = array("q")
    for local, remote in zip(offsets[::2], offsets[1::2], strict=True):
        spans.extend((local, remote, size))
    step = 3 * min(DEPTH // 4, (4 << 20) // size)
    return [memoryview(spans)[at : at + step] for at in range(0, len(spans), step)]


def drive_qp(end, job, batches, remote):
    opcode = JOBS[job][0]
    if opcode is Opcode.SEND:
        burst = [SendRequest(opcode, [end.region[:64]], signaled=False)] * BURST
        for _ in range(SENDS // BURST):
            end.qp.post_send(*burst)
    else:
        for index, spans in enumerate(batches):
            end.wait(index >= 3)
            end.qp.post_spans(opcode, end.region[:], *remote, spans, 0)
        end.wait(3)
        end.qp.send_inline(b"")
    end.wait(1)


def serve(end):
    while request := end.sock.recv(64).decode():
        peer, job = request.split()
        count = SENDS if JOBS[job][0] is Opcode.SEND else 1
        blocks = end.blocks(job, size_of(job))
        if peer == "qp":
            end.expect(count)
        end.sock.send(b".")
        began = time.process_time()
        if peer == "qp":
            end.wait(count)
            end.qp.send_inline(b"")
        else:
            for block in blocks:
                end.sock.recv_into(block, 0, socket.MSG_WAITALL)
        end.sock.send(CPU.pack(time.process_time() - began))


def measure(end, peer, job, batches, remote):
    """The rate in GB/s, and the CPU seconds for a GB at each end."""
    blocks = end.blocks(job, size_of(job))
    if peer == "qp":
        end.expect()
    end.sock.send(f"{peer} {job}".encode())
    end.sock.recv(1)
    began, cpu = time.perf_counter(), time.process_time()
    if peer == "qp":
        drive_qp(end, job, batches, remote)
    else:
        for block in blocks:
            end.sock.sendall(block)
    (theirs,) = CPU.unpack(end.sock.recv(CPU.size))
    size = size_of(job) / 1e9
    return size / (time.perf_counter() - began), (time.process_time() - cpu) / size, theirs / size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), metavar="JOB")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    soft = {"transports": "iwarp", "backend": "soft"}
    with socket.create_server(("127.0.0.1", 0)) as door:
        child = os.fork()
        sock = door.accept()[0] if child else socket.create_connection(door.getsockname())
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not child:
        with rdma.CmId(**soft) as listener:
            listener.bind_addr("127.0.0.1:0")
            listener.listen()
            sock.send(str(listener.local_address).encode())
            end = End(listener.get_request(30), sock)
            end.id.accept()
            sock.send(REGION.pack(end.region.address, end.region.rkey))
            return serve(end)
    with rdma.CmId(**soft) as client, sock:
        client.resolve_addr(sock.recv(64).decode())
        client.resolve_route()
        end = End(client, sock)
        client.connect(initiator_depth=128, responder_resources=128, timeout=30)
        remote = REGION.unpack(sock.recv(REGION.size))
        print(
            "| Job | GB/s | Socket | Ratio | CPU s/GB, caller + peer | Socket |",
            "|---" * 6 + "|",
            sep="\n",
        )
        for job in options.jobs:
            batches = None if JOBS[job][0] is Opcode.SEND else plan(job)
            rounds = [
                (*measure(end, "qp", job, batches, remote), *measure(end, "socket", job, 0, 0))
                for _ in range(options.rounds)
            ]
            rate, ours, theirs, bare, sender, receiver = map(
                statistics.median, zip(*rounds, strict=True)
            )
            ratio = statistics.median(each[0] / each[3] for each in rounds)
            print(
                f"| {job} | {rate:.2f} | {bare:.2f} | {ratio:.2f} | {ours:.3f} + {theirs:.3f} "
                f"| {sender:.3f} + {receiver:.3f} |"
            )
    os.waitpid(child, 0)


if __name__ == "__main__":
    main()
