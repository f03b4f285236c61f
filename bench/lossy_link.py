"""A stream of messages over a long link that loses packets: soft RoCE beside TCP.

The link is two tun devices, in network namespaces that this script makes, with a delay line between
them. Each way it has a delay, seeded random loss, a rate, and a queue of one round trip.
"""

import argparse
import fcntl
import os
import random
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path

import rdmacm_core as rdma

SENDER, RECEIVER, PORT = "10.47.91.1", "10.47.91.2", 7471
MIB = 1 << 20
WARM_UP = 1.0
TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


class Direction:
    """Packets on their way from one device to the other."""

    def __init__(self, source, sink, options, seed):
        self.source, self.sink = source, sink
        self.delay, self.loss = options.delay / 1000, options.loss / 100
        self.byte_time = 8e-6 / options.rate
        self.chance = random.Random(seed).random
        self.under_way = deque()
        self.busy_until = 0.0
        self.carried = 0

    def move(self, now):
        with suppress(BlockingIOError):
            for _ in range(64):
                packet = os.read(self.source, 65536)
                self.carried += len(packet)
                if self.chance() >= self.loss and self.busy_until - now < 2 * self.delay:
                    self.busy_until = max(self.busy_until, now) + len(packet) * self.byte_time
                    self.under_way.append((self.busy_until + self.delay, packet))
        while self.under_way and self.under_way[0][0] <= now:
            os.write(self.sink, self.under_way.popleft()[1])


def carry(directions, done):
    sources = [each.source for each in directions]
    while not done.is_set():
        due = [each.under_way[0][0] for each in directions if each.under_way]
        select.select(sources, [], [], max(min(due) - time.monotonic(), 0) if due else 0.05)
        for each in directions:
            each.move(time.monotonic())


def start_side(stack, protocol, host, options):
    """Return a process that waits in a namespace of its own, and the device that leads there."""
    command = [sys.executable, __file__, *sys.argv[1:], "--side", protocol, host]
    process = stack.enter_context(
        subprocess.Popen(
            ["unshare", "--net", *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
    )
    stack.callback(process.kill)
    process.stdout.readline()
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    stack.callback(os.close, device)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"far", TUN_WITHOUT_HEADER))
    subprocess.run(["ip", "link", "set", "far", "netns", str(process.pid)], check=True)
    set_up = f"address add {host}/24 dev far\nlink set far mtu {options.mtu} txqueuelen 10000 up\n"
    inside = ["nsenter", f"--net=/proc/{process.pid}/ns/net"]
    subprocess.run([*inside, "ip", "-batch", "-"], input=set_up.encode(), check=True)
    return process, device


def measure(protocol, options):
    """Return MiB/s, and the bytes that the sender put on the link for each that was received."""
    with ExitStack() as stack:
        receiver, far = start_side(stack, protocol, RECEIVER, options)
        sender, near = start_side(stack, protocol, SENDER, options)
        directions = [Direction(near, far, options, 1), Direction(far, near, options, 2)]
        done = threading.Event()
        line = threading.Thread(target=carry, args=(directions, done))
        line.start()
        stack.callback(line.join)
        stack.callback(done.set)
        for process in receiver, sender:
            process.stdin.write(b"\n")
            process.stdout.readline()
        rate, received = map(float, receiver.stdout.readline().split())
        return rate / MIB, directions[0].carried / received


def tcp_socket(protocol):
    sock = socket.socket()
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, protocol.encode())
    return sock


def send(protocol, size):
    print(flush=True)
    message = bytes(size)
    if protocol == "roce":
        transmit = rdma.connect(f"roce://{RECEIVER}:{PORT}?backend=soft").send
    else:
        sock = tcp_socket(protocol)
        sock.connect((RECEIVER, PORT))
        transmit = sock.sendall
    with suppress(OSError):
        while True:
            transmit(message)


def receive(protocol, size, seconds):
    if protocol == "roce":
        listener = rdma.listen(f"roce://{RECEIVER}:{PORT}?backend=soft")
        print(flush=True)
        conn = listener.accept(timeout=30)
    else:
        listener = socket.create_server((RECEIVER, PORT))
        listener.settimeout(30)
        print(flush=True)
        conn = listener.accept()[0]
    buffer, total = bytearray(size), 0
    for duration in WARM_UP, seconds:
        began, before = time.monotonic(), total
        while (elapsed := time.monotonic() - began) < duration:
            total += conn.recv_into(buffer)
    print((total - before) / elapsed, total, flush=True)
    sys.stdin.read()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=20, help="ms each way")
    parser.add_argument("--loss", type=float, default=1, help="percent each way")
    parser.add_argument("--rate", type=float, default=1000, help="Mbit/s")
    parser.add_argument("--mtus", type=int, nargs="+", default=[1500, 9000])
    parser.add_argument("--message", type=int, default=1, help="MiB")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--protocols", nargs="+", help="roce, or TCP's congestion controls")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        protocol, host = options.side
        print(flush=True)
        sys.stdin.readline()
        size = options.message * MIB
        return send(protocol, size) if host == SENDER else receive(protocol, size, options.seconds)
    if not options.inside:
        isolated = ["unshare", "--user", "--map-root-user", "--net"]
        os.execvp("unshare", [*isolated, sys.executable, *sys.argv, "--inside"])

    allowed = Path("/proc/sys/net/ipv4/tcp_allowed_congestion_control").read_text().split()
    print(f"{options.delay:g} ms and {options.loss:g}% loss each way, {options.rate:g} Mbit/s\n")
    print("| Link MTU | Protocol | MiB/s | Bytes sent for each received |\n|---|---|---|---|")
    for mtu in options.mtus:
        options.mtu = mtu
        for protocol in options.protocols or ["roce", *allowed]:
            rate, cost = measure(protocol, options)
            name = "Soft RoCE" if protocol == "roce" else f"TCP, {protocol}"
            print(f"| {options.mtu} | {name} | {rate:.1f} | {cost:.2f} |", flush=True)


if __name__ == "__main__":
    main()
