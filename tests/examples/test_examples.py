"""The examples run as a reader would run them."""

import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager

from tests.support.example import EXAMPLES
from tests.support.targets import own_loopback


@contextmanager
def serving(script, *arguments, complaint=""):
    """Yield the URLs that the server prints, and see that Ctrl-C ends it quietly."""
    with subprocess.Popen(
        [sys.executable, EXAMPLES / script, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell ignores Ctrl-C in its background jobs, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as server:
        try:
            assert select.select([server.stdout], [], [], 60)[0]
            line = server.stdout.readline()
            assert line.startswith("listening on"), server.stderr.read()
            yield line.split()[2:]
            server.send_signal(signal.SIGINT)
            assert re.fullmatch(complaint, server.communicate(timeout=30)[1])
            assert server.returncode == 0
        finally:
            server.kill()


def run(script, *arguments):
    command = [sys.executable, EXAMPLES / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_echo_server_serves_each_transport_of_its_config_file(tmp_path):
    shipped = (EXAMPLES / "echo/endpoints.toml").read_text()
    host, config = own_loopback(), tmp_path / "endpoints.toml"
    config.write_text(shipped.replace("127.0.0.1:7471", f"{host}:0"))
    with serving("echo/server.py", config) as urls:
        port = urls[0].rpartition(":")[2]
        config.write_text(shipped.replace("127.0.0.1:7471", f"{host}:{port}"))
        client = run("echo/client.py", config, "hello")
        assert client.stdout == "'hello' came back over soft ib\n", client.stderr
        for transport in "roce", "iwarp":
            client = run("echo/client.py", config, "hello", f"{transport}://{host}:{port}")
            assert client.stdout == f"'hello' came back over soft {transport}\n", client.stderr


def test_tensor_store_gives_the_blocks_asked_for():
    crash = ".* has ended: the peer aborted the connection\n"
    with serving("tensor_store/server.py", "rdma://127.0.0.1:0", complaint=crash) as urls:
        outside = run("tensor_store/client.py", urls[0], "256")
        assert outside.returncode != 0
        assert "InvalidArgument" in outside.stderr
        client = run("tensor_store/client.py", urls[0], "255", "0", "7", "7")
        assert client.stdout.splitlines() == [
            f"block {n}: (16, 64) from {n * 1024} to {n * 1024 + 1023}" for n in (255, 0, 7, 7)
        ], client.stderr


def test_decode_drops_a_request_and_gives_its_blocks_to_the_next():
    with serving("kv_cache/prefill.py", "rdma://127.0.0.1:0") as urls:
        decode = run("kv_cache/decode.py", urls[0])
    assert decode.returncode == 0, decode.stderr
    assert sorted(re.sub(r"\d+%", "some", decode.stdout).splitlines()) == [
        "request 1: decoded from 8 blocks",
        "request 2: dropped with some of its cache",
        "request 3: decoded from 384 blocks",
        "request 4: decoded from 8 blocks",
    ]
