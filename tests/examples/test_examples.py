"""The examples run as a reader would run them."""

import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.example import EXAMPLES
from tests.support.targets import own_loopback


@contextmanager
def serving(script, *arguments):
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
            assert server.communicate(timeout=30)[1] == ""
            assert server.returncode == 0
        finally:
            server.kill()


def run(script, *arguments, timeout=60):
    command = [sys.executable, EXAMPLES / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout)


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


def test_decode_outlives_a_prefill_process_that_is_killed():
    decode = run("kv_cache/decode.py", f"rdma://{own_loopback()}:0")
    assert decode.returncode == 0, decode.stderr
    lines = decode.stdout.splitlines()
    assert sorted(line for line in lines if "again" not in line) == [
        f"request {request}: decoded" for request in range(9)
    ]
    # Request 1 was the killed process's too, and may not have been over.
    assert {line[8] for line in lines if "again" in line} in ({"4"}, {"1", "4"})


@pytest.mark.torch
@pytest.mark.timeout(600)
def test_workers_give_the_trainers_logits_for_each_version_of_distilgpt2():
    trainer = run("tensor_store/trainer.py", "--url", f"rdma://{own_loopback()}:0", timeout=580)
    assert trainer.returncode == 0, trainer.stderr
    found = re.findall(r"version (\d): 2 workers agree on a top logit of (\S+)", trainer.stdout)
    assert [version for version, _ in found] == ["1", "2", "3"]
    assert len({logit for _, logit in found}) == 3
