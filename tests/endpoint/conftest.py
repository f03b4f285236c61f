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
