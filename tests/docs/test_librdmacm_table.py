"""The manual's table of librdmacm's calls, against the installed headers and against CmId."""

import os
import re
from pathlib import Path

import pytest

import rdmacm_core as rdma

PAGE = (Path(__file__).parents[2] / "docs/using/librdmacm.md").read_text()
ROWS = [line.split("|")[1:3] for line in PAGE.splitlines() if line.startswith("| `")]
HEADERS = [Path("/usr/include/rdma", name) for name in ("rdma_cma.h", "rdma_verbs.h", "rsocket.h")]


@pytest.mark.skipif(not HEADERS[0].exists() and not os.environ.get("CI"), reason="no librdmacm-dev")
def test_every_call_in_the_headers_has_a_row():
    source = re.sub(r"/\*.*?\*/", "", "".join(map(Path.read_text, HEADERS)), flags=re.S)
    declared = set(re.findall(r"^(?:\w[\w ]*[ *])?(r\w+)\(", source, re.M))
    listed = {name for calls, _ in ROWS for name in re.findall(r"`(\w+)`", calls)}
    assert {"rdma_connect", "rdma_post_recv", "rsend"} <= declared <= listed


def test_every_counterpart_exists():
    counterparts = " ".join(ours for _, ours in ROWS)
    assert set(re.findall(r"`id\.(\w+)", counterparts)) <= set(dir(rdma.CmId))
    assert set(re.findall(r"`event\.(\w+)", counterparts)) <= set(dir(rdma.Event))
    assert set(re.findall(r"`(\w+)\(", counterparts)) <= set(rdma.__all__)
