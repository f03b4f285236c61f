"""Random calls on shared CmIds from several threads never hang, crash or leak.

The seed fixes each thread's choices, though not how the threads interleave.
"""

import logging
import random
import re
import threading
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial

import pytest

import rdmacm_core as rdma
from rdmacm_core import EventChannel, EventType, Notification, Option, State
from rdmacm_core.testing import Faults, Target
from rdmacm_core.testing.processes import holdings
from rdmacm_core.testing.rig import Rig
from rdmacm_core.verbs import QpState
from tests.support.example import load_example, registered
from tests.support.targets import SOFT_TARGETS

pytestmark = pytest.mark.slow

THREADS = 4
STEPS = 1500
LIVE_IDS = 16

# What one id may hear, in order, whoever does what to it.
HISTORY = re.compile(
    r"(ADDR_ERROR )*(ADDR_RESOLVED )?(ROUTE_ERROR )*(ROUTE_RESOLVED )?(CONNECT_REQUEST )?"
    r"(ESTABLISHED )?((REJECTED|UNREACHABLE|CONNECT_ERROR|DISCONNECTED( TIMEWAIT_EXIT)?) )?"
    r"(DEVICE_REMOVAL )?"
)


class World:
    def __init__(self, rig, faults):
        self.rig, self.faults = rig, faults
        self.channels = [rig.own(EventChannel()) for _ in range(2)]
        self.live, self.made = [], []
        self.histories = defaultdict(list)
        self.fetching = threading.Lock()  # So that events are noted in the order they were taken.
        self.handler_choices = random.Random(0)

    def add(self, id):
        self.made.append(id)
        self.live.append(id)

    def note(self, event):
        self.histories[event.id].append(event.type)
        if event.type is EventType.CONNECT_REQUEST:
            self.add(event.id)

    def handle(self, event):
        self.note(event)
        self.act(self.handler_choices, event.id)

    def fetch(self, channel):
        with self.fetching, suppress(rdma.Timeout):
            while True:
                self.note(channel.get(0))

    def run(self, seed):
        rng = random.Random(seed)
        for _ in range(STEPS):
            live = list(self.live)
            draw = rng.random()
            if len(live) < LIVE_IDS and (draw < 0.2 or not live):
                channel = rng.choice([*self.channels, None])
                self.add(self.rig.new_id(channel, handler=None if channel else self.handle))
            elif draw < 0.4:
                self.fetch(rng.choice(self.channels))
            elif draw < 0.403:
                rng.choice([self.faults.cut, self.faults.remove_device, self.faults.refuse])()
                time.sleep(0.001)
                self.faults.restore()
            elif draw < 0.45:
                time.sleep(0.0005)  # Let handshakes move on.
            else:
                self.act(rng, rng.choice(live))

    def act(self, rng, id):
        with suppress(rdma.RdmaError):
            (self.advance if rng.random() < 0.85 else self.meddle)(rng, id)
        if id.state is State.CLOSED:
            with suppress(ValueError):
                self.live.remove(id)

    def advance(self, rng, id):
        """The call that a sensible application would make next."""
        listeners = [other for other in list(self.live) if other.state is State.LISTEN]
        match id.state:
            case State.IDLE if len(listeners) < 2:
                id.bind_addr(self.rig.new_address())
                id.listen(rng.choice([0, 1]))
            case State.IDLE:
                id.resolve_addr(rng.choice(listeners).local_address)
            case State.ADDR_RESOLVED:
                id.resolve_route()
            case State.ROUTE_RESOLVED | State.REQUEST_PENDING if id.qp is None:
                id.create_qp(max_inline_data=8)
            case State.ROUTE_RESOLVED:
                id.connect(rng.randbytes(rng.randrange(50)))
            case State.REQUEST_PENDING:
                id.accept()
            case State.ESTABLISHED if rng.random() < 0.3:
                id.disconnect()
            case State.DISCONNECTED | State.FAILED | State.DEVICE_REMOVAL | State.ADDR_BOUND:
                id.close()

    def meddle(self, rng, id):
        calls = [
            id.close,
            id.resolve_route,
            id.create_qp,
            id.connect,
            id.accept,
            id.reject,
            id.establish,
            id.disconnect,
            rdma.resources,
            partial(id.bind_addr, self.rig.new_address()),
            partial(id.connect, bytes(300)),
            partial(id.notify, Notification.COMM_EST),
            partial(id.init_qp_attr, QpState.RTR),
            partial(id.set_option, Option.TOS, rng.randrange(300)),
        ]
        if id.state is not State.IDLE:  # An idle id would listen on every interface.
            calls.append(id.listen)
        if id.channel:
            calls.append(partial(id.migrate, rng.choice(self.channels)))
        if qp := id.qp:
            calls += [qp.close, qp.set_error, partial(qp.send_inline, b""), id.send_cq.close]
        rng.choice(calls)()

    def close(self):
        for id in self.made:  # A handler may still be adding children.
            id.close()


@pytest.fixture(params=[*SOFT_TARGETS, "unix"])
def target(request):
    with registered(load_example()):
        yield SOFT_TARGETS.get(request.param, Target("unix://@rdmacm-test-{}"))


@pytest.mark.parametrize("seed", range(2))
def test_random_calls_never_hang_crash_or_leak(target, seed, caplog):
    held, listed = holdings(), set(rdma.resources())
    with Rig(target) as rig, Faults(rig.transport, rig.backend) as faults:
        world = rig.own(World(rig, faults))
        for thread in [rig.start(partial(world.run, seed * THREADS + n)) for n in range(THREADS)]:
            thread.result()

    def is_clean():
        world.close()
        return holdings() <= held and set(rdma.resources()) <= listed

    rig.eventually(is_clean)
    assert holdings() - held == set()
    assert set(rdma.resources()) - listed == set()
    assert [r.getMessage() for r in caplog.records if r.levelno >= logging.ERROR] == []
    histories = ["".join(f"{type.name} " for type in types) for types in world.histories.values()]
    assert [history for history in histories if not HISTORY.fullmatch(history)] == []
    assert any("ESTABLISHED DISCONNECTED" in history for history in histories), "it got nowhere"
