"""Agents and forked peers that end with their test."""

import os
import signal
from contextlib import ExitStack, suppress

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing.processes import Peer

PATIENCE = 30
URL = "iwarp://127.0.0.1:0"


class Agents:
    def __init__(self, stack):
        self.stack = stack

    def __call__(self, *target, **settings):
        agent = rdma.Agent(*target, **settings)
        self.stack.callback(self._close, agent)
        return agent

    def fork(self, run):
        """`run(parent)` in another process."""
        peer = Peer(run, PATIENCE)
        self.stack.callback(peer.close)
        return peer

    def owner(self, content, url=URL, access="r", ttl=None, **settings):
        """Another process that shares these bytes, and its handle."""

        def run(parent):
            with rdma.Agent(url, **settings) as agent:
                parent.tell(agent.share(agent.register(bytearray(content), access), ttl))
                signal.pause()

        process = self.fork(run)
        return process, process.hear()

    @staticmethod
    def _close(agent):
        with suppress(rdma.RdmaError):
            agent.close(1)


@pytest.fixture
def agents():
    with ExitStack() as stack:
        yield Agents(stack)


def pause(process):
    os.kill(process.pid, signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def resume(process):
    os.kill(process.pid, signal.SIGCONT)


def share(agent, content, access="r", ttl=None):
    return agent.share(agent.register(content, access), ttl)


def fetch(agent, handle, timeout=PATIENCE, **options):
    buffer = bytearray(len(handle))
    with agent.register(buffer) as region:
        agent.read(region, handle, timeout=timeout, **options)
    return buffer


def notices(agent, count):
    found = []
    while len(found) < count:
        assert agent.poll(PATIENCE)
        found += agent.notices()
    return found
