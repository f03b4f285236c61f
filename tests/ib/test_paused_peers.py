"""A peer whose process is stopped, on both transports that run the soft RC engine."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import rdmacm_core as rdma
from rdmacm_core.verbs import WcStatus
from tests.ib.engine.rig import WAIT, loopback_host, noise
from tests.support.namespaces import running

ECHO = f"""
import sys, rdmacm_core as rdma
with rdma.listen(sys.argv[1], framing=sys.argv[2]) as listener:
    print(listener.port, flush=True)
    with listener.accept(timeout={WAIT}) as conn:
        while True:
            conn.send(conn.recv(timeout=90))
"""

pytestmark = pytest.mark.network
each_transport = pytest.mark.parametrize("transport", ["roce", "ib"])


@pytest.fixture
def own():
    with ExitStack() as stack:
        yield stack.enter_context


def start_echo(own, transport, framing="message"):
    host = loopback_host()
    command = [sys.executable, "-c", ECHO, f"{transport}://{host}:0?backend=soft", framing]
    server = own(running(*command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
    return server, (host, int(server.stdout.readline()))


def pause(process):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)


@each_transport
def test_a_connection_outlives_a_pause_of_its_peer(own, transport):
    server, (host, port) = start_echo(own, transport)
    conn = own(rdma.connect(f"{transport}://{host}:{port}?backend=soft", timeout=WAIT))
    conn.send(b"awake")
    assert conn.recv(timeout=WAIT) == b"awake"
    pause(server)
    messages = [b"small", noise(1 << 20)]
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(lambda: [conn.send(each, timeout=60) for each in messages])
        time.sleep(10)
        server.send_signal(signal.SIGCONT)
        assert [conn.recv(timeout=WAIT) for _ in messages] == messages
        sending.result()


@each_transport
@pytest.mark.parametrize("choice", ["retry_count", "ack_timeout"])
def test_an_id_that_sets_its_own_timers_gets_them(own, transport, choice):
    server, address = start_echo(own, transport, "raw")
    client = own(rdma.CmId(transports=[transport], backend="soft"))
    client.resolve_addr(address, timeout=WAIT)
    if choice == "ack_timeout":
        client.set_option(rdma.Option.ACK_TIMEOUT, 12)
    client.resolve_route()
    client.create_qp(max_inline_data=8)
    client.connect(timeout=WAIT, **({"retry_count": 0} if choice == "retry_count" else {}))
    pause(server)
    client.qp.send_inline(b"anyone?")
    (failed,) = client.send_cq.poll(1, WAIT)
    assert failed.status is WcStatus.RETRY_EXC_ERR
