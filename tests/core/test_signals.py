"""Signal handlers that raise, or that call the library, while it makes and ends connections."""

import contextlib
import faulthandler
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import rdmacm_core as rdma
from rdmacm_core.transport import service
from tests.support.targets import SOFT_TARGETS

PATIENCE = 30


@contextlib.contextmanager
def handling(handler, number=signal.SIGUSR1):
    before = signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(number, before)


@contextlib.contextmanager
def echo_server(url):
    def echo(conn):
        with contextlib.suppress(rdma.RdmaError), conn:
            while True:
                conn.send(conn.recv())

    def serve():
        with contextlib.suppress(rdma.InvalidState):
            while True:
                threads.append(threading.Thread(target=echo, args=[conn := listener.accept()]))
                conns.append(conn)
                threads[-1].start()

    threads, conns = [], []
    with rdma.listen(url) as listener:
        (server := threading.Thread(target=serve)).start()
        try:
            yield str(listener.addresses[0])
        finally:
            listener.close()
            server.join()
            for conn, thread in zip(conns, threads, strict=True):
                conn.abort()
                thread.join()


@pytest.mark.parametrize(
    ("transport", "step", "tries"),
    [
        ("iwarp", "connect", 200),
        ("iwarp", "close", 200),
        ("iwarp", "start", 12),
        ("iwarp", "listen", 60),
        ("iwarp", "accept", 60),
        ("iwarp", "request", 60),
        ("roce", "connect", 100),
        ("roce", "close", 100),
        ("ib", "connect", 60),
    ],
)
def test_a_handlers_exception_reaches_the_caller_and_leaks_nothing(transport, step, tries):
    with echo_server(SOFT_TARGETS[transport].url) as url:
        script = Path(__file__).with_name("interrupted.py")
        command = [sys.executable, "-W", "error", script, url, step, str(tries)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")


def test_no_handler_runs_under_the_service_lock_and_each_runs_once_after_it():
    calls = []

    def fail():
        calls.append("first")
        raise TimeoutError

    with handling(fail), handling(lambda: calls.append("second"), signal.SIGUSR2):
        with pytest.raises(TimeoutError), service.lock:
            with service.lock, contextlib.suppress(OSError):
                signal.raise_signal(signal.SIGUSR1)
                signal.raise_signal(signal.SIGUSR2)
            calls.append("the end of the section")
        assert calls[0] == "the end of the section"
        assert sorted(calls[1:]) == ["first", "second"]


def test_a_handler_may_close_the_listener_that_it_interrupts():
    listener = rdma.listen("iwarp://127.0.0.1:0")
    with handling(listener.close), pytest.raises(rdma.InvalidState, match="closed"):
        threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        listener.accept(PATIENCE)


def test_a_handler_may_close_connections_while_their_thread_makes_uses_and_closes_them():
    def close_all():
        while conns:
            conns.pop().close()
        rounds.append(None)

    def ring():
        while not finished.wait(draw() / 100):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    conns, rounds, finished, draw = [], [], threading.Event(), random.Random(1).random
    with echo_server("iwarp://127.0.0.1:0") as url, handling(close_all):
        (ringer := threading.Thread(target=ring)).start()
        try:
            while len(rounds) < 100:
                conns.append(conn := rdma.connect(url, timeout=PATIENCE))
                with contextlib.suppress(rdma.ConnectionClosed):
                    conn.send(b"ping")
                    assert conn.recv(PATIENCE) == b"ping"
                if draw() < 0.5:
                    conn.close()
        finally:
            finished.set()
            ringer.join()
            close_all()


def test_a_handler_may_connect_while_its_thread_waits_for_an_event():
    def connect_and_report():
        with rdma.connect(url, timeout=PATIENCE) as conn:
            conn.send(b"four")
            cm_id.write_event(arg=len(conn.recv(PATIENCE)))

    with echo_server("iwarp://127.0.0.1:0") as url, rdma.EventChannel() as channel:
        cm_id = rdma.CmId(channel)
        with handling(connect_and_report):
            threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGUSR1]).start()
            assert channel.get(PATIENCE).arg == 4


def test_a_handler_that_a_handler_installs_stays():
    def replace():
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        cm_id.write_event()

    with rdma.EventChannel() as channel, handling(replace):
        cm_id = rdma.CmId(channel)
        threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        channel.get(PATIENCE)
        assert signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN


def test_a_handler_in_c_stays_in_front_of_pythons(tmp_path):
    calls = []
    with handling(lambda: calls.append(1)), open(tmp_path / "dump", "w") as dump:
        faulthandler.register(signal.SIGUSR1, dump, all_threads=False, chain=True)
        try:
            with service.lock:
                signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert calls == [1, 1]
    assert (tmp_path / "dump").read_text().count("most recent call first") == 2


def test_a_second_ctrl_c_gets_through_to_a_section_that_is_stuck(monkeypatch):
    monkeypatch.setattr("rdmacm_core.runtime.signals.PATIENCE", 0)
    presses = 0
    with handling(lambda: 1 / 0, signal.SIGINT), pytest.raises(ZeroDivisionError), service.lock:
        for _ in range(3):
            presses += 1
            signal.raise_signal(signal.SIGINT)
    assert presses == 2
