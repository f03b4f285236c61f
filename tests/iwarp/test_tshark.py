"""Wireshark's dissectors read what we send."""

import collections
import os
import shutil
import subprocess
import sys
import time

import pytest

TRAFFIC = """
import sys, threading, rdmacm_core as rdma

def serve():
    with listener.accept(20) as conn:
        conn.send(conn.export(conn.register(bytearray(size), "rw")).to_bytes())
        while conn.recv(20):
            conn.send(b"ok")

size = int(sys.argv[2])
threading.excepthook = lambda _: None
with rdma.listen(sys.argv[1]) as listener:
    threading.Thread(target=serve).start()
    conn = rdma.connect(listener.addresses[0], private_data=b"hello")
    remote, local = rdma.RemoteRegion.from_bytes(conn.recv(20)), conn.register(bytearray(size))
    for length in (1, 2, 3, 1000):
        conn.send(b"x" * length)
        conn.recv(20)
    conn.write(local, remote)
    conn.flush()
    conn.read(local, remote)
    conn.close()
with rdma.listen(sys.argv[1], framing="raw") as listener:  # Only there can a bad key be sent.
    threading.Thread(target=lambda: listener.accept(20).recv(20)).start()
    conn = rdma.connect(listener.addresses[0], framing="raw")
    try:
        conn.read(conn.register(bytearray(8)), rdma.RemoteRegion(4096, 1, 8))
    except rdma.ConnectionClosed:
        pass
"""


def need(condition, what):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def check_with_tshark(path):
    # Or a free port that some other protocol has registered would be read as that.
    command = ["tshark", "-r", path, "-V", "-o", "tcp.try_heuristic_first:TRUE"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    opcodes = collections.Counter(
        line.split("OpCode: ")[1].split(" (")[0] for line in text.splitlines() if "OpCode: " in line
    )
    assert set(opcodes) == {"Send", "Write", "Read Request", "Read Response", "Terminate"}
    assert text.count("(Good CRC32)") == opcodes.total()
    assert "Bad CRC32" not in text
    assert "Malformed" not in text


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_tshark_reads_a_trace(host, tmp_path):
    need(shutil.which("tshark"), "tshark")
    trace = tmp_path / "trace.pcapng"
    command = [sys.executable, "-c", TRAFFIC, f"iwarp://{host}:0", "200000"]
    subprocess.run(command, env=os.environ | {"RDMACM_TRACE": str(trace)}, check=True)
    check_with_tshark(trace)


def test_tshark_reads_the_real_packets(tmp_path):
    need(shutil.which("dumpcap") and os.geteuid() == 0, "root and dumpcap")
    capture = tmp_path / "lo.pcapng"
    # A namespace of its own, so that loopback carries nothing else.
    script = 'ip link set lo up && exec dumpcap -q -i lo -a duration:100 -w - >"$0"'
    with subprocess.Popen(
        ["unshare", "-n", "sh", "-c", script, capture], stderr=subprocess.PIPE
    ) as tap:
        try:
            while not (capture.exists() and capture.stat().st_size):
                assert tap.poll() is None, tap.stderr.read()
                time.sleep(0.02)
            inside = ["nsenter", "-n", "-t", str(tap.pid), sys.executable, "-c", TRAFFIC]
            subprocess.run([*inside, "iwarp://127.0.0.1:0", "20000"], check=True)
            time.sleep(1)  # dumpcap takes packets from the kernel in timed blocks.
        finally:
            tap.terminate()
    check_with_tshark(capture)
