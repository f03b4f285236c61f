"""What needs a peer in a process of its own, or a process of its own to ruin."""

import hashlib
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

import rdmacm_core as rdma
from tests.endpoint.scripted import PATIENCE
from tests.support.targets import own_loopback

GIB = 1 << 30
QUICK_KEEPALIVE = {"keepalive": 0.05, "keepalive_timeout": 1}
# A C call that keeps the GIL, for as long as we like, without using a core.
HOLD_THE_GIL = "import ctypes; ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)"


def finished(process):
    output, errors = process.communicate(timeout=100)
    assert (process.returncode, errors) == (0, "")
    return output


@pytest.mark.slow
def test_a_gibibyte_each_way_at_once_between_empty_messages(client):
    def message(seed):
        return hashlib.shake_128(seed).digest(999_983) * 1074

    process, conn = client("""
        import hashlib
        ours, theirs = (hashlib.shake_128(seed).digest(999_983) * 1074 for seed in (b"a", b"b"))
        for data in (b"", memoryview(ours)[: 1 << 30], b""):
            conn.send(data)
        got = [conn.recv() for _ in range(3)]
        print([len(data) for data in got], theirs.startswith(got[1]))
    """)
    for data in (b"", memoryview(message(b"b"))[:GIB], b""):
        conn.send(data, 100)
    got = [conn.recv(100) for _ in range(3)]
    assert [len(data) for data in got] == [0, GIB, 0]
    assert message(b"a").startswith(got[1])
    assert finished(process) == f"[0, {GIB}, 0] True\n"


def test_64_mib_are_read_while_the_owner_holds_the_gil(client):
    process, conn = client(f"""
        conn.send(conn.export(conn.register(bytes(range(256)) * (1 << 18), "r")).to_bytes())
        {HOLD_THE_GIL}
    """)
    remote, copy = rdma.RemoteRegion.from_bytes(conn.recv(PATIENCE)), bytearray(64 << 20)
    time.sleep(0.1)
    conn.read(conn.register(copy), remote, PATIENCE)
    assert copy == bytes(range(256)) * (1 << 18)
    finished(process)


def echo_until_a_timer_fires(client, afterwards):
    """A busy caller puts off the threads that would relieve it, and they must still come."""
    process, conn = client(f"""
        from rdmacm_core.transport import service
        region, fired = conn.register(b"exported", "r"), []
        service.call_later(0.2, lambda: fired.append(True))
        while not fired:
            conn.send(b"", 30)
            conn.recv(30)
        conn.send(conn.export(region).to_bytes())
        {afterwards}
    """)
    deadline = time.monotonic() + PATIENCE
    while not (token := conn.recv(PATIENCE)):
        assert time.monotonic() < deadline, "the timer was put off too"
        conn.send(b"")
    return process, conn, rdma.RemoteRegion.from_bytes(token)


def test_a_read_is_served_after_the_owner_has_been_busy(client):
    process, conn, remote = echo_until_a_timer_fires(client, HOLD_THE_GIL)
    time.sleep(0.1)
    conn.read(conn.register(copy := bytearray(8)), remote, PATIENCE)
    assert copy == b"exported"
    finished(process)


def test_messages_are_taken_in_after_the_receiver_has_been_busy(client):
    count = "sys.stdin.read(); print(sum(len(conn.recv(30)) for _ in range(100)))"
    process, conn, _ = echo_until_a_timer_fires(client, count)
    for _ in range(100):  # More than the credits.
        conn.send(b"x", PATIENCE)
    assert finished(process) == "100\n"


def test_keepalive_does_not_mistake_a_busy_interpreter_for_a_dead_host(client):
    process, conn = client(f"{HOLD_THE_GIL}\nconn.send(b'alive')", **QUICK_KEEPALIVE)
    with pytest.raises(TimeoutError):
        conn.recv(1.6)
    finished(process)
    assert conn.recv(PATIENCE) == b"alive"


def test_keepalive_ends_the_connection_to_a_frozen_host(client):
    process, conn = client("input()", **QUICK_KEEPALIVE)
    os.kill(process.pid, signal.SIGSTOP)
    with pytest.raises(rdma.ConnectionClosed, match="keepalive"):
        conn.recv(PATIENCE)


def test_close_raises_if_a_frozen_peer_has_not_confirmed(client):
    process, conn = client("input()", linger="100 ms")
    os.kill(process.pid, signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    conn.send(b"maybe")
    with pytest.raises(TimeoutError, match="not confirmed"):
        conn.close()
    conn.close()


def test_exiting_with_live_connections_is_clean_and_loses_nothing(client):
    process, conn = client("""
        import threading
        listener = rdma.listen("iwarp://127.0.0.1:0")
        threading.Thread(target=listener.accept, daemon=True).start()
        region = conn.register(bytearray(100), "rw")
        conn.send(b"x" * (8 << 20), timeout=0)
    """)
    assert conn.recv(PATIENCE) == b"x" * (8 << 20)
    with pytest.raises(rdma.ConnectionClosed, match="peer closed"):
        conn.recv(PATIENCE)
    finished(process)


def test_an_exit_handler_older_than_ours_can_still_use_its_connection(ends, python):
    listener = ends.listen()
    program = """
        import atexit
        atexit.register(lambda: conn.send(b"goodbye"))
        conn = rdma.connect(sys.argv[1], timeout=30)
    """
    process, conn = python(program, listener.addresses[0]), ends.keep(listener.accept(PATIENCE))
    assert conn.recv(PATIENCE) == b"goodbye"
    with pytest.raises(rdma.ConnectionClosed, match="peer closed"):
        conn.recv(PATIENCE)
    finished(process)


def test_a_process_that_dies_of_an_exception_delivers_but_does_not_look_clean(client):
    _, conn = client("conn.send(b'last'); 1 / 0")
    assert conn.recv(PATIENCE) == b"last"
    with pytest.raises(rdma.ConnectionClosed, match="peer aborted"):
        conn.recv(PATIENCE)


@pytest.mark.parametrize("scheme", ["iwarp", "roce", "ib"])
@pytest.mark.parametrize("method", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_a_worker_that_returns_without_closing_loses_nothing(ends, tmp_path, scheme, method):
    listener = ends.listen(f"{scheme}://{own_loopback()}:0?backend=soft")
    program = f"""
        import multiprocessing, threading, time, rdmacm_core as rdma

        def work():
            conn = rdma.connect("{listener.addresses[0]}", backend="soft", timeout=30)
            for number in range(200):
                conn.send(bytes([number]) * 1000)
            threading.Timer(0.05, conn.send, [b"from a thread"]).start()

        if __name__ == "__main__":
            multiprocessing.get_context("{method}").Process(target=work).start()
    """
    (script := tmp_path / "worker.py").write_text(textwrap.dedent(program))
    with subprocess.Popen([sys.executable, script]):
        conn = ends.keep(listener.accept(PATIENCE))
        expected = [*(bytes([number]) * 1000 for number in range(200)), b"from a thread"]
        assert [conn.recv(PATIENCE) for _ in expected] == expected
        with pytest.raises(rdma.PeerClosed):
            conn.recv(PATIENCE)


def test_a_signal_handler_may_close_the_connection_that_it_interrupts(client):
    process, _ = client("""
        import signal
        signal.signal(signal.SIGALRM, lambda *_: conn.close())
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            conn.recv()
        except rdma.ConnectionClosed as error:
            print(error)
    """)
    assert "closed from this side" in finished(process)


@pytest.mark.parametrize("scheme", ["iwarp", "roce", "ib"])
@pytest.mark.slow
def test_running_out_of_descriptors_at_any_step_is_an_error_and_leaks_none(python, scheme):
    program = """
        import gc, logging, os, resource, threading, time
        logging.getLogger("rdmacm").addHandler(handler := logging.Handler(logging.ERROR))
        handler.emit = lambda record: print(handler.format(record), file=sys.stderr)

        def exchange(timeout):
            with rdma.listen(sys.argv[1]) as listener:
                def serve():
                    try:
                        with listener.accept(timeout) as conn:
                            conn.send(conn.recv(timeout))
                    except OSError:
                        pass
                (thread := threading.Thread(target=serve)).start()
                try:
                    with rdma.connect(listener.addresses[0], timeout=timeout) as conn:
                        conn.send(b"x")
                        assert conn.recv(timeout) == b"x"
                finally:
                    listener.close()
                    thread.join()

        def settle(count):
            deadline = time.monotonic() + 20
            while len(os.listdir("/proc/self/fd")) > count:
                assert time.monotonic() < deadline, "descriptors leaked"
                gc.collect(), time.sleep(0.02)

        baseline = len(os.listdir("/proc/self/fd"))
        exchange(30)
        settle(baseline)
        limits, failures = resource.getrlimit(resource.RLIMIT_NOFILE), 0
        for spare in range(22):
            resource.setrlimit(resource.RLIMIT_NOFILE, (baseline - 1 + spare, limits[1]))
            try:
                exchange(0.15)
            except OSError:
                failures += 1
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            settle(baseline)
        exchange(30)
        print(failures)
    """
    assert int(finished(python(program, f"{scheme}://{own_loopback()}:0?backend=soft"))) > 3


@pytest.mark.slow
def test_one_asyncio_server_holds_2000_connections_cheaply(python):
    program = """
        import asyncio, os, resource
        from rdmacm_core import aio
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

        def resident():
            with open("/proc/self/statm") as statm:
                return int(statm.read().split()[1]) * resource.getpagesize()

        async def serve():
            async with aio.listen("iwarp://127.0.0.1:0") as listener:
                print(listener.port, flush=True)
                before, conns = resident(), []
                for _ in range(2000):
                    conns.append(await listener.accept())
                    await conns[-1].send(await conns[-1].recv())
                waiting = [asyncio.create_task(conn.recv()) for conn in conns]
                await asyncio.sleep(0.2)
                print((resident() - before) // 2000, len(os.listdir("/proc/self/task")), flush=True)
                await asyncio.gather(*waiting, return_exceptions=True)

        if len(sys.argv) == 1:
            asyncio.run(serve(), debug=False)
        else:
            conns = []
            for _ in range(2000):
                conns.append(rdma.connect(f"iwarp://127.0.0.1:{sys.argv[1]}", timeout=60))
                conns[-1].send(b"hello")
            assert all(conn.recv() == b"hello" for conn in conns)
            input()
    """
    server = python(program)
    clients = python(program, int(server.stdout.readline()))
    each, threads = map(int, server.stdout.readline().split())
    assert each <= 128 << 10
    assert threads <= 3
    assert clients.communicate("\n", timeout=100) == ("", "")
    finished(server)


def test_importing_loads_no_plugin_and_connecting_no_cli(python):
    program = """
        heavy = {"pydantic", "rdmacm_ib", "rdmacm_iwarp", "typer", "rich", "yaml", "asyncio"}
        print(sorted(heavy & sys.modules.keys()))
        rdma.listen("iwarp://127.0.0.1:0").close()
        print(sorted(heavy & sys.modules.keys()))
    """
    assert finished(python(program)) == "[]\n['pydantic', 'rdmacm_iwarp']\n"
