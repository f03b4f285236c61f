"""pyzmq, with PAIR sockets and large messages not copied."""

import time

import jobs
import zmq


def serve(_, wanted):
    sock = zmq.Context.instance().socket(zmq.PAIR)
    jobs.report(address=sock.bind_to_random_port("tcp://127.0.0.1"))
    if "round_trip" in wanted:
        for _ in range(jobs.ROUND_TRIPS):
            sock.send(sock.recv())
    if "stream" in wanted:
        with jobs.cpu_per_gigabyte():
            for _ in range(jobs.LARGE_MESSAGES):
                sock.recv(copy=False)
        sock.send(b"!")
    if "messages" in wanted:
        for _ in range(jobs.SMALL_MESSAGES):
            sock.recv()
        sock.send(b"!")
    sock.close()
    sock.context.term()


def run(port, wanted):
    sock, small, large = (
        zmq.Context.instance().socket(zmq.PAIR),
        bytes(jobs.SMALL),
        b"x" * jobs.LARGE,
    )
    sock.connect(f"tcp://127.0.0.1:{port}")
    if "round_trip" in wanted:
        stamps = []
        for _ in range(jobs.ROUND_TRIPS):
            stamps.append(time.perf_counter())
            sock.send(small)
            sock.recv()
        jobs.report_round_trips(stamps)
    if "stream" in wanted:
        with jobs.stream_rate(), jobs.cpu_per_gigabyte():
            for _ in range(jobs.LARGE_MESSAGES):
                sock.send(large, copy=False)
            sock.recv()
    if "messages" in wanted:
        with jobs.rate("messages", jobs.SMALL_MESSAGES):
            for _ in range(jobs.SMALL_MESSAGES):
                sock.send(small)
            sock.recv()
