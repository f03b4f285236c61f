"""The soft backends against ucmatose, cmtime and perftest on rxe and siw, in both roles."""

import itertools
import re

import pytest

from tests.lab.harness import IWARP, PYTHON, ROCE
from tests.lab.tool_peers import CONNECTIONS, ITERATIONS, READ_DEPTH, RX_DEPTH, SIZE, TOOLS

ports = itertools.count(7700)

pytestmark = [
    pytest.mark.parametrize("link", [ROCE, IWARP], ids=lambda link: link.transport),
    pytest.mark.parametrize("tool", TOOLS),
]


def theirs(tool, link, port, role):
    if not tool.startswith("ib_"):
        where = ("-s", link.host) if role == "client" else ("-b", link.guest)
        return tool, "-p", port, "-c", CONNECTIONS, *where
    own = {"ib_send_bw": ["-r", RX_DEPTH], "ib_read_bw": ["-o", READ_DEPTH]}.get(tool, [])
    common = "-R", "-F", "-d", link.device, "-p", port, "-s", SIZE, "-n", ITERATIONS
    return tool, *common, *own, *[link.host] * (role == "client")


def ours(tool, link, port, role):
    host = link.guest if role == "client" else link.host
    return PYTHON, "-m", "tests.lab.tool_peers", tool, role, link.transport, host, port


def check(tool, output):
    """The tools exit with 0 after many a failure, so their words count too."""
    success = {"ucmatose": r"transfers complete.*return status 0", "cmtime": r"disconnect +: "}
    assert re.search(success.get(tool, rf"\n {SIZE} +{ITERATIONS} "), output, re.S), output
    assert not re.search("error|fail|couldn't|unable", output, re.I), output


def test_we_are_the_server(lab, tool, link):
    port = next(ports)
    server = lab.host.spawn(*ours(tool, link, port, "server"))
    server.expect("listening")
    client = lab.guest.spawn(*theirs(tool, link, port, "client"))
    server.wait()
    check(tool, client.wait().output)


def test_we_are_the_client(lab, tool, link):
    port = next(ports)
    server = lab.guest.spawn(*theirs(tool, link, port, "server"))
    lab.wait_for_listener(port)
    assert "passed" in lab.host.run(*ours(tool, link, port, "client")).output
    if tool != "cmtime":  # Its server runs for ever, and says nothing.
        check(tool, server.wait().output)
