"""Runs the soak of one URL. It uses no RDMA itself, and so can fork its roles safely."""

import os
import random
import re
import select
import signal
import time
from collections import Counter

from rdmacm_core.testing.processes import Peer
from tests.soak.roles import Client, Server, Victim
from tests.soak.usage import describe, growth

ROUNDS = 5


class Supervisor:
    def __init__(self, url, options):
        self.url, self.options = url, options
        self.rng = random.Random(f"{options.seed} {url}")
        self.counts = Counter()
        self.violations = []
        self.failures = Counter()
        self.sent, self.received = {}, {}
        self.usage = {}
        self.peers = []
        self.address = None

    def run(self):
        """Return a summary and the violations."""
        try:
            self.soak()
        except AssertionError as error:  # A role that should last has died or gone quiet.
            self.violations.append(str(error))
        finally:
            for peer in self.peers:
                peer.close()
        return self.summary(), self.violations

    def soak(self):
        server = self.fork(Server)
        self.listen_until(lambda: self.address)
        client = self.fork(Client, self.address)
        self.usage = {client: [], server: []}
        for round in range(1, ROUNDS + 1):
            end = time.monotonic() + self.options.seconds / ROUNDS
            while time.monotonic() < end and not self.violations:
                self.torment(self.fork(Victim, self.address), end)
            for peer, samples in self.usage.items():
                peer.tell("rest")
                self.listen_until(lambda due=round, samples=samples: len(samples) == due)
            self.settle_accounts()
            client.tell("work")
        for name, samples in zip(("client", "server"), self.usage.values(), strict=True):
            self.violations += [f"the {name}'s {text}" for text in growth(samples)]
        if not self.counts["confirmed"]:
            self.violations.append("no connection ever reported success")

    def fork(self, role, *arguments):
        seed = self.rng.random()
        peer = Peer(
            lambda parent: role(parent, self.url, self.options, seed).run(*arguments),
            self.options.seconds + 30 * self.options.patience,
        )
        self.peers.append(peer)
        return peer

    def torment(self, victim, end):
        def wait(most):
            self.listen_for(min(self.rng.uniform(0, most), max(end - time.monotonic(), 0.3)))

        wait(self.options.patience / 4)
        if self.rng.random() < 0.5:
            os.kill(victim.pid, signal.SIGSTOP)
            self.counts["stopped"] += 1
            wait(self.options.patience / 2)
            os.kill(victim.pid, signal.SIGCONT)
            wait(self.options.patience / 10)
        self.peers.remove(victim)
        victim.close()
        self.counts["killed"] += 1

    def listen_for(self, seconds):
        end = time.monotonic() + seconds
        self.listen_until(lambda: time.monotonic() > end)

    def listen_until(self, done):
        deadline = time.monotonic() + 6 * self.options.patience
        while not done():
            assert time.monotonic() < deadline, "a process has stopped answering"
            for peer in select.select(self.peers, [], [], 0.02)[0]:
                self.note(peer, peer.hear())

    def note(self, peer, message):
        match message:
            case "address", address:
                self.address = address
            case "count", counts:
                self.counts.update(counts)
            case "sent", identity, count:
                self.sent[identity] = count
            case "received", identity, count:
                if identity in self.received:
                    self.violations.append(f"connection {identity:x} was accepted twice")
                self.received[identity] = count
            case "failed", role, kind, text:
                self.failures[role, kind, re.sub(r"\d+", "N", text.rpartition(": ")[2])] += 1
                # Nothing that is done to the lasting client explains a wait that ends in vain.
                if role == "Client" and kind == "Timeout":
                    self.violations.append(f"a healthy connection stalled: {text}")
            case "usage", usage:
                self.usage[peer].append(usage)
            case "violation", text:
                self.violations.append(text)

    def settle_accounts(self):
        """Each client whose `close` succeeded must have had every message received."""
        for identity, count in self.sent.items():
            got = self.received.get(identity, 0)
            if got is not None and got != count:
                self.violations.append(
                    f"connection {identity:x} reported success, with {count} messages sent "
                    f"and {got} received"
                )
            self.counts["confirmed"] += got == count
        self.sent.clear()
        self.received.clear()

    def summary(self):
        lines = [", ".join(f"{name} {count:,}" for name, count in sorted(self.counts.items()))]
        lines += [f"{count} x {': '.join(key)}" for key, count in self.failures.most_common()]
        for name, samples in zip(("client", "server"), self.usage.values(), strict=False):
            lines.append(f"{name} at rest: {describe(samples)}")
        return lines
