"""A TCP socket that spins until it has something to read, as we do. It does round trips alone."""

import select
import socket
import time

import jobs
from peer_socket import connect, tuned


def watch(sock):
    """Polling first is quicker than failing to read, since that takes the socket's lock."""
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return poller.poll


def serve(_):
    listener = tuned(socket.create_server(("127.0.0.1", 0)))
    jobs.announce(listener.getsockname()[1])
    ready = watch(sock := listener.accept()[0])
    for job in jobs.turns():
        if job == "round_trip":
            for _ in range(jobs.ROUND_TRIPS):
                while not ready(0):
                    pass
                sock.sendall(sock.recv(jobs.SMALL))


def run(port):
    ready, small = watch(sock := connect(port)), bytes(jobs.SMALL)
    for job in jobs.turns():
        if job == "round_trip":
            stamps = []
            for _ in range(jobs.ROUND_TRIPS):
                stamps.append(time.perf_counter())
                sock.sendall(small)
                while not ready(0):
                    pass
                sock.recv(jobs.SMALL)
            jobs.report_round_trips(stamps)
