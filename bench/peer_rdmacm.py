"""Our blocking `Connection`, with default settings and a timeout on every receive."""

import subprocess
import sys
import time

import jobs

import rdmacm_core as rdma

PATIENCE = 60


def serve(scheme):
    listener = rdma.listen(f"{scheme}://127.0.0.1:0")
    jobs.announce(f"{scheme}://127.0.0.1:{listener.port}")
    conn = listener.accept()
    for job in jobs.turns():
        if job == "round_trip":
            for _ in range(jobs.ROUND_TRIPS):
                conn.send(conn.recv(PATIENCE))
        if job == "stream":
            buffer = bytearray(jobs.LARGE)
            with jobs.cpu_per_gigabyte():
                for _ in range(jobs.LARGE_MESSAGES):
                    assert conn.recv_into(buffer, PATIENCE) == jobs.LARGE
            conn.send(b"!")
        if job == "messages":
            for _ in range(jobs.SMALL_MESSAGES):
                conn.recv(PATIENCE)
            conn.send(b"!")
        if job == "reads":
            with conn.register(b"x" * jobs.LARGE, "r") as region:
                conn.send(conn.export(region).to_bytes())
                conn.recv(PATIENCE)
        if job == "connections":
            with jobs.cpu_per_connection():
                for _ in range(jobs.CONNECTIONS):
                    with listener.accept() as short:
                        short.send(short.recv(PATIENCE))
        if job == "start_up":
            listener.accept().close()


def run(url):
    conn, small, large = rdma.connect(url), bytes(jobs.SMALL), b"x" * jobs.LARGE
    for job in jobs.turns():
        if job == "round_trip":
            stamps = []
            for _ in range(jobs.ROUND_TRIPS):
                stamps.append(time.perf_counter())
                conn.send(small)
                conn.recv(PATIENCE)
            jobs.report_round_trips(stamps)
        if job == "stream":
            with jobs.stream_rate(), jobs.cpu_per_gigabyte():
                for _ in range(jobs.LARGE_MESSAGES):
                    conn.send(large)
                conn.recv(PATIENCE)
        if job == "messages":
            with jobs.rate("messages", jobs.SMALL_MESSAGES):
                for _ in range(jobs.SMALL_MESSAGES):
                    conn.send(small)
                conn.recv(PATIENCE)
        if job == "reads":
            remote = rdma.RemoteRegion.from_bytes(conn.recv(PATIENCE))
            local = conn.register(bytearray(jobs.LARGE))
            starts = range(0, jobs.READ_BATCH * jobs.READ_SIZE, jobs.READ_SIZE)
            spans = [(start, start, jobs.READ_SIZE) for start in starts]
            with jobs.rate("reads", jobs.READ_BATCHES * jobs.READ_BATCH):
                for _ in range(jobs.READ_BATCHES):
                    conn.read_many(local, remote, spans)
            local.close()
            conn.send(b"!")
        if job == "connections":
            with jobs.rate("connections", jobs.CONNECTIONS), jobs.cpu_per_connection():
                for _ in range(jobs.CONNECTIONS):
                    with rdma.connect(url) as short:
                        short.send(small)
                        short.recv(PATIENCE)
        if job == "start_up":
            program = f"import os, rdmacm_core; rdmacm_core.connect({url!r}).close(); os._exit(0)"
            began = time.perf_counter()
            subprocess.run([sys.executable, "-P", "-c", program], check=True)
            jobs.report(start_up=time.perf_counter() - began)
