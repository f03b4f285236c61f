"""Moves scattered blocks between two processes' buffers, with each engine in its own way.

A job reads like "move read 4096". Before each move comes a "fill", and after it a "check".
"""

import os
import socket

import jobs
import numpy

BUFFERS = 32
BLOCKS = 128  # Of each buffer, chosen from its slots.
SLOTS = 160
LARGEST = 64 << 10
BYTES_IN_A_TURN = 128 << 20

_chance = numpy.random.default_rng(0)
CLIENT_SLOTS, SERVER_SLOTS = (_chance.permutation(SLOTS)[:BLOCKS] for _ in range(2))


class Memory:
    def __init__(self):
        self.buffers = numpy.ones((BUFFERS, SLOTS * LARGEST), "u1")
        self.starts = [buffer.ctypes.data for buffer in self.buffers]

    def slots(self, size):
        return self.buffers[:, : SLOTS * size].view("u8").reshape(BUFFERS, SLOTS, -1)

    def fill(self, size, slots, is_source):
        self.slots(size)[:] = 0
        if is_source:
            self.slots(size)[:, slots] = contents(size)

    def check(self, size, slots):
        if not numpy.array_equal(self.slots(size)[:, slots], contents(size)):
            raise SystemExit("the blocks did not arrive as they were sent")


def contents(size):
    return numpy.arange(BUFFERS * BLOCKS * size // 8, dtype="u8").reshape(BUFFERS, BLOCKS, -1)


def addresses(starts, slots, size):
    return (numpy.array(starts)[:, None] + slots * size).ravel()


class Engine:
    """`offer` is run by the server, and what it returns is given to the client's `join`.

    `plan` does all that may be done ahead, and returns the call that is timed.
    """

    client_slots, server_slots = CLIENT_SLOTS, SERVER_SLOTS

    def __init__(self, memory):
        self.memory = memory

    def accept(self):
        pass

    def answer(self, way, size):
        pass


class Socket(Engine):
    """The same number of bytes from the same buffers, but in one piece from each."""

    client_slots = server_slots = numpy.arange(BLOCKS)

    def offer(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        return self.listener.getsockname()

    def accept(self):
        self.sock = self.listener.accept()[0]
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def join(self, address):
        self.sock = socket.create_connection(address)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def push(self, size):
        for buffer in self.memory.buffers:
            self.sock.sendall(buffer[: BLOCKS * size])
        self.sock.recv(1)

    def pull(self, size):
        for buffer in self.memory.buffers:
            self.sock.recv_into(buffer, BLOCKS * size, socket.MSG_WAITALL)
        self.sock.sendall(b"!")

    def answer(self, way, size):
        (self.push if way == "read" else self.pull)(size)

    def plan(self, way, size):
        return lambda: (self.pull if way == "read" else self.push)(size)


class Iwarp(Engine):
    scheme = "iwarp"

    def __init__(self, memory):
        import rdmacm_core

        self.memory, self.rdma = memory, rdmacm_core

    def offer(self):
        self.listener = self.rdma.listen(f"{self.scheme}://127.0.0.1:0")
        return f"{self.scheme}://127.0.0.1:{self.listener.port}"

    def accept(self):
        self.conn = conn = self.listener.accept()
        for buffer in self.memory.buffers:
            conn.send(conn.export(conn.register(buffer, "rw")).to_bytes())

    def join(self, url):
        self.conn = conn = self.rdma.connect(url)
        self.local = [conn.register(buffer) for buffer in self.memory.buffers]
        self.remote = [self.rdma.RemoteRegion.from_bytes(conn.recv()) for _ in self.local]

    def plan(self, way, size):
        spans = numpy.stack([CLIENT_SLOTS, SERVER_SLOTS, numpy.ones(BLOCKS, int)], axis=1) * size
        start = getattr(self.conn, f"start_{way}")
        return lambda: start(self.local, self.remote, spans).wait()


class Shm(Iwarp):
    scheme = "shm"


class Nixl(Engine):
    def open(self, name):
        from nixl_cu12._api import nixl_agent, nixl_agent_config

        self.agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=name == "server"))
        regions = [(start, SLOTS * LARGEST, 0, "") for start in self.memory.starts]
        self.agent.register_memory(regions, "DRAM")

    def offer(self):
        self.open("server")
        return self.agent.get_agent_metadata().hex(), self.memory.starts

    def join(self, offered):
        self.open("client")
        self.agent.add_remote_agent(bytes.fromhex(offered[0]))
        self.remote_starts = offered[1]

    def describe(self, starts, slots, size):
        blocks = [(at, size, 0) for at in addresses(starts, slots, size).tolist()]
        return self.agent.get_xfer_descs(blocks, "DRAM")

    def plan(self, way, size):
        local = self.describe(self.memory.starts, CLIENT_SLOTS, size)
        remote = self.describe(self.remote_starts, SERVER_SLOTS, size)
        handle = self.agent.initialize_xfer(way.upper(), local, remote, "server")

        def move():
            state = self.agent.transfer(handle)
            while state == "PROC":
                state = self.agent.check_xfer_state(handle)

        return move


class Mooncake(Engine):
    def open(self):
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        for start in self.memory.starts:
            self.engine.register_memory(start, SLOTS * LARGEST)

    def offer(self):
        self.open()
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.memory.starts

    def join(self, offered):
        self.open()
        self.server, self.remote_starts = offered

    def plan(self, way, size):
        local = addresses(self.memory.starts, CLIENT_SLOTS, size).tolist()
        remote = addresses(self.remote_starts, SERVER_SLOTS, size).tolist()
        call, sizes = getattr(self.engine, f"batch_transfer_sync_{way}"), [size] * len(local)
        return lambda: call(self.server, local, remote, sizes)


ENGINES = {"socket": Socket, "iwarp": Iwarp, "shm": Shm, "nixl": Nixl, "mooncake": Mooncake}


def moves(memory, slots, source_of):
    """Do this side's filling and checking, and yield each move, with how often to make it."""
    for job in jobs.turns():
        step, way, size = job.split()
        size = int(size)
        if step == "fill":
            memory.fill(size, slots, way == source_of)
        elif step == "check":
            memory.check(size, slots)
        else:
            yield way, size, max(BYTES_IN_A_TURN // (BUFFERS * BLOCKS * size), 1)
    os._exit(0)  # The other engines take seconds to shut down once their peer has gone.


def serve(name):
    engine = ENGINES[name](Memory())
    jobs.announce([name, engine.offer()])
    engine.accept()
    for way, size, times in moves(engine.memory, engine.server_slots, "read"):
        for _ in range(times):
            engine.answer(way, size)


def run(offered):
    engine = ENGINES[offered[0]](Memory())
    engine.join(offered[1])
    for way, size, times in moves(engine.memory, engine.client_slots, "write"):
        move = engine.plan(way, size)
        with jobs.rate(f"{way} {size}", times * BUFFERS * BLOCKS * size / 1e9):
            for _ in range(times):
                move()
