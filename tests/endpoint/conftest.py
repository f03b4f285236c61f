import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import rdmacm_core as rdma

PATIENCE = 30


class Ends:
    """Opens endpoints that are all closed when the test ends."""

    def __init__(self, stack):
        self.stack = stack
        self.submit = stack.enter_context(ThreadPoolExecutor(32)).submit

    def keep(self, conn):
        self.stack.callback(conn.abort)
        return conn

    def listen(self, target="iwarp://127.0.0.1:0", **settings):
        return self.stack.enter_context(rdma.listen(target, **settings))

    def join(self, listener, target=None, **settings):
        accepted = self.submit(listener.accept, PATIENCE)
        client = self.keep(rdma.connect(target or listener.addresses[0], **settings))
        return client, self.keep(accepted.result())

    def pair(self, client=None, **server):
        return self.join(self.listen(**server), **(client or {}))


@pytest.fixture
def ends():
    with ExitStack() as stack:
        yield Ends(stack)


@pytest.fixture
def python(ends):
    def start(program, *arguments):
        program = "import sys, rdmacm_core as rdma\n" + textwrap.dedent(program)
        command = [sys.executable, "-X", "dev", "-c", program, *map(str, arguments)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = ends.stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        ends.stack.callback(process.kill)
        return process

    return start


@pytest.fixture
def client(ends, python):
    """Runs a program with `conn` connected to us, and returns its process and our end."""

    def start(program, **settings):
        listener = ends.listen(**settings)
        program = "conn = rdma.connect(sys.argv[1], timeout=30)\n" + textwrap.dedent(program)
        return python(program, listener.addresses[0]), ends.keep(listener.accept(PATIENCE))

    return start
