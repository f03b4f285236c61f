"""A blocking TCP socket, with no framing: the floor that the ratios refer to."""

import socket
import time

import jobs


def tuned(sock):
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def serve(_):
    listener = tuned(socket.create_server(("127.0.0.1", 0)))
    jobs.announce(listener.getsockname()[1])
    sock, _ = listener.accept()
    for job in jobs.turns():
        if job == "round_trip":
            for _ in range(jobs.ROUND_TRIPS):
                sock.sendall(sock.recv(jobs.SMALL))
        if job == "stream":
            buffer = bytearray(jobs.LARGE)
            with jobs.cpu_per_gigabyte():
                for _ in range(jobs.LARGE_MESSAGES):
                    assert sock.recv_into(buffer, 0, socket.MSG_WAITALL) == jobs.LARGE
            sock.sendall(b"!")
        if job == "messages":
            for _ in range(jobs.SMALL_MESSAGES):
                sock.recv(jobs.SMALL, socket.MSG_WAITALL)
            sock.sendall(b"!")
        if job == "connections":
            for _ in range(jobs.CONNECTIONS):
                with listener.accept()[0] as short:
                    short.sendall(short.recv(jobs.SMALL))


def connect(port):
    sock = tuned(socket.socket())
    sock.connect(("127.0.0.1", port))
    return sock


def run(port):
    sock, small, large = connect(port), bytes(jobs.SMALL), b"x" * jobs.LARGE
    for job in jobs.turns():
        if job == "round_trip":
            stamps = []
            for _ in range(jobs.ROUND_TRIPS):
                stamps.append(time.perf_counter())
                sock.sendall(small)
                sock.recv(jobs.SMALL)
            jobs.report_round_trips(stamps)
        if job == "stream":
            with jobs.stream_rate(), jobs.cpu_per_gigabyte():
                for _ in range(jobs.LARGE_MESSAGES):
                    sock.sendall(large)
                sock.recv(1)
        if job == "messages":
            with jobs.rate("messages", jobs.SMALL_MESSAGES):
                for _ in range(jobs.SMALL_MESSAGES):
                    sock.sendall(small)
                sock.recv(1)
        if job == "connections":
            with jobs.rate("connections", jobs.CONNECTIONS):
                for _ in range(jobs.CONNECTIONS):
                    with connect(port) as short:
                        short.sendall(small)
                        short.recv(jobs.SMALL)
