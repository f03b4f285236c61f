"""Round trips and streams between two processes of one host, by UCXX's spinning calls or by ours.

A job is "round_trip", or reads like "stream 1048576". Streams move numpy's arrays. Each library
gets its buffers in the form that it takes quickest, made ahead: for our small ones, a bytearray.
"""

import importlib
import os
import socket
import sys
import time
from pathlib import Path

import jobs
import numpy

BYTES_IN_A_TURN = 256 << 20
LARGEST = 64 << 20


class Rdmacm:
    def __init__(self, scheme):
        import rdmacm_core
        from rdmacm_core.transport import register_plugin

        self.rdma, self.url = rdmacm_core, f"{scheme}://127.0.0.1:0"
        if scheme == "unix":
            sys.path.append(str(Path(__file__).parents[1] / "examples/unix-transport"))
            register_plugin(importlib.import_module("rdmacm_unix"))
            self.url = f"unix://@rdmacm-bench-{os.getpid()}"

    def listen(self):
        self.listener = self.rdma.listen(self.url)
        return str(self.listener.addresses[0])

    def accept(self):
        self.use(self.listener.accept())

    def connect(self, url):
        self.use(self.rdma.connect(url))

    def use(self, conn):
        self.send, self.recv = conn.send, conn.recv_into

    def wrap(self, array):
        return bytearray(array) if len(array) == jobs.SMALL else array


class Ucxx:
    """Its shared memory has no listener, so the workers' addresses cross on a socket."""

    def __init__(self, _):
        from ucxx._lib import arr, libucxx

        self.api, self.wrap = libucxx, arr.Array
        self.worker = libucxx.UCXWorker(libucxx.UCXContext(feature_flags=(libucxx.Feature.TAG,)))

    def listen(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        return self.listener.getsockname()[1]

    def accept(self):
        self.meet(self.listener.accept()[0])

    def connect(self, port):
        self.meet(socket.create_connection(("127.0.0.1", port)))

    def meet(self, sock):
        with sock:
            sock.sendall(bytes(self.worker.address))
            sock.shutdown(socket.SHUT_WR)
            peer = self.api.UCXAddress.create_from_buffer(sock.makefile("rb").read())
        endpoint = self.api.UCXEndpoint.create_from_worker_address(self.worker, peer, False)
        self.send, self.recv = self.spinning(endpoint.tag_send), self.spinning(endpoint.tag_recv)

    def spinning(self, start):
        tag, progress = self.api.UCXXTag(0), self.worker.progress

        def call(array):
            request = start(array, tag)
            while not request.completed:
                progress()

        return call


def library_for(name, which_core):
    """Each process gets a core of its own, as ranks do."""
    jobs.pin({which_core(os.sched_getaffinity(0))})
    return (Ucxx if name == "ucxx" else Rdmacm)(name)


def serve(name):
    library = library_for(name, min)
    jobs.announce([name, library.listen()])
    library.accept()
    send, recv, small = library.send, library.recv, library.wrap(numpy.zeros(jobs.SMALL, "u1"))
    memory = numpy.zeros(LARGEST, "u1")
    for job in jobs.turns():
        if job == "round_trip":
            for _ in range(jobs.ROUND_TRIPS):
                recv(small)
                send(small)
            continue
        size = int(job.split()[1])
        memory[:size] = 0
        large = library.wrap(memory[:size])
        send(small)
        for _ in range(BYTES_IN_A_TURN // size):
            recv(large)
        send(small)
        if not memory[:size].all():
            raise SystemExit("the stream did not arrive as it was sent")


def run(address):
    library = library_for(address[0], max)
    library.connect(address[1])
    send, recv, small = library.send, library.recv, library.wrap(numpy.zeros(jobs.SMALL, "u1"))
    memory = numpy.ones(LARGEST, "u1")
    for job in jobs.turns():
        if job == "round_trip":
            stamps = []
            for _ in range(jobs.ROUND_TRIPS):
                stamps.append(time.perf_counter())
                send(small)
                recv(small)
            jobs.report_round_trips(stamps)
            continue
        size = int(job.split()[1])
        large = library.wrap(memory[:size])
        recv(small)
        with jobs.rate(job, BYTES_IN_A_TURN / 1e9):
            for _ in range(BYTES_IN_A_TURN // size):
                send(large)
            recv(small)
