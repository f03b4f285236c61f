"""pyzmq, with PAIR sockets and large messages not copied."""

import time

import jobs
import zmq


def serve(_):
    sock = zmq.Context.instance().socket(zmq.PAIR)
    jobs.announce(sock.bind_to_random_port("tcp://127.0.0.1"))
    for job in jobs.turns():
        if job == "round_trip":
            for _ in range(jobs.ROUND_TRIPS):
                sock.send(sock.recv())
        if job == "stream":
            with jobs.cpu_per_gigabyte():
                for _ in range(jobs.LARGE_MESSAGES):
                    sock.recv(copy=False)
            sock.send(b"!")
        if job == "messages":
            for _ in range(jobs.SMALL_MESSAGES):
                sock.recv()
            sock.send(b"!")
    sock.close()
    sock.context.term()


def run(port):
    sock, small, large = (
        zmq.Context.instance().socket(zmq.PAIR),
        bytes(jobs.SMALL),
        b"x" * jobs.LARGE,
    )
    sock.connect(f"tcp://127.0.0.1:{port}")
    for job in jobs.turns():
        if job == "round_trip":
            stamps = []
            for _ in range(jobs.ROUND_TRIPS):
                stamps.append(time.perf_counter())
                sock.send(small)
                sock.recv()
            jobs.report_round_trips(stamps)
        if job == "stream":
            with jobs.stream_rate(), jobs.cpu_per_gigabyte():
                for _ in range(jobs.LARGE_MESSAGES):
                    sock.send(large, copy=False)
                sock.recv()
        if job == "messages":
            with jobs.rate("messages", jobs.SMALL_MESSAGES):
                for _ in range(jobs.SMALL_MESSAGES):
                    sock.send(small)
                sock.recv()
