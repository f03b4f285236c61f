"""A blocking TCP socket, with no framing: the floor that the ratios refer to."""

import socket
import time

import jobs


def tuned(sock):
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def serve(_, wanted):
    listener = tuned(socket.create_server(("127.0.0.1", 0)))
    jobs.report(address=listener.getsockname()[1])
    sock, _ = listener.accept()
    if "round_trip" in wanted:
        for _ in range(jobs.ROUND_TRIPS):
            sock.sendall(sock.recv(jobs.SMALL))
    if "stream" in wanted:
        buffer = bytearray(jobs.LARGE)
        with jobs.cpu_per_gigabyte():
            for _ in range(jobs.LARGE_MESSAGES):
                assert sock.recv_into(buffer, 0, socket.MSG_WAITALL) == jobs.LARGE
        sock.sendall(b"!")
    if "messages" in wanted:
        for _ in range(jobs.SMALL_MESSAGES):
            sock.recv(jobs.SMALL, socket.MSG_WAITALL)
        sock.sendall(b"!")
    if "connections" in wanted:
        for _ in range(jobs.CONNECTIONS):
            with listener.accept()[0] as short:
                short.sendall(short.recv(jobs.SMALL))


def connect(port):
    sock = tuned(socket.socket())
    sock.connect(("127.0.0.1", port))
    return sock


def run(port, wanted):
    sock, small, large = connect(port), bytes(jobs.SMALL), b"x" * jobs.LARGE
    if "round_trip" in wanted:
        stamps = []
        for _ in range(jobs.ROUND_TRIPS):
            stamps.append(time.perf_counter())
            sock.sendall(small)
            sock.recv(jobs.SMALL)
        jobs.report_round_trips(stamps)
    if "stream" in wanted:
        with jobs.stream_rate(), jobs.cpu_per_gigabyte():
            for _ in range(jobs.LARGE_MESSAGES):
                sock.sendall(large)
            sock.recv(1)
    if "messages" in wanted:
        with jobs.rate("messages", jobs.SMALL_MESSAGES):
            for _ in range(jobs.SMALL_MESSAGES):
                sock.sendall(small)
            sock.recv(1)
    if "connections" in wanted:
        with jobs.rate("connections", jobs.CONNECTIONS):
            for _ in range(jobs.CONNECTIONS):
                with connect(port) as short:
                    short.sendall(small)
                    short.recv(jobs.SMALL)
