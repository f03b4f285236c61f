import errno
import json
import socket
from contextlib import suppress

import pytest

from rdmacm_core.kernel import diagnosis
from tests.kernel.fakes import host, standin

__all__ = ["host", "standin"]

NIC = ["192.0.2.10"]


def findings(outcome, fabric):
    [found] = (each for each in json.loads(outcome.out)["fabrics"] if each["fabric"] == fabric)
    return found["usable"], {one["check"]: one for one in found["findings"] if one["level"] != "ok"}


def no_library(host, monkeypatch):
    host.add_roce("mlx5_0", NIC)
    monkeypatch.setenv("RDMACM_LIBRDMACM", str(host.dev / "missing.so"))


def no_permission(host, monkeypatch):
    host.add_roce("mlx5_0", NIC)
    host.library.fail("ibv_open_device", errno.EACCES)


FAULTS = {
    "library": no_library,
    "provider": lambda host, _: host.add_roce("mlx5_0", NIC, provider=False),
    "device node": lambda host, _: host.add_roce("mlx5_0", NIC, node=False),
    "permission": no_permission,
    "port": lambda host, _: host.add_roce("mlx5_0", NIC, state="1: DOWN"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_each_reason_for_an_unusable_device_is_told_apart(rdmacm, host, monkeypatch, cause):
    FAULTS[cause](host, monkeypatch)
    usable, found = findings(rdmacm("doctor", "--json"), "kernel roce")
    assert not usable
    assert [check for check in found if found[check]["level"] == "problem"] == [cause]
    printed = rdmacm("doctor")
    assert printed.code == 0, "the soft backends still work"
    assert found[cause]["remedy"] and f"remedy: {found[cause]['remedy'][:80]}" in printed.out


def test_devices_that_have_nodes_work_beside_those_that_lack_them(rdmacm, host):
    for number in range(4):
        host.add_roce(f"mlx5_{number}", [f"192.0.2.1{number}"], node=number < 2)
    usable, found = findings(rdmacm("doctor", "--json"), "kernel roce")
    assert usable and "mlx5_3" in found["device node"]["message"]
    listed = rdmacm("devices").out
    assert "mlx5_1" in listed and "::ffff:192.0.2.11 roce-v2" in listed and "mlx5_2" not in listed


def test_a_low_memlock_limit(rdmacm, host, monkeypatch):
    host.add_roce("mlx5_0", NIC)
    monkeypatch.setattr(diagnosis, "memlock_limit", lambda: 65536)
    printed = rdmacm("doctor").out
    assert "64 KiB" in printed and "ulimit -l" in printed


def test_a_taken_port_4791(rdmacm):
    with socket.socket(type=socket.SOCK_DGRAM) as holder:
        with suppress(OSError):  # Then somebody else has it, which serves as well.
            holder.bind(("127.0.0.1", 4791))
        found = findings(rdmacm("doctor", "--json"), "soft roce")[1]["port 4791"]
    assert "is taken on 127.0.0.1" in found["message"] and found["remedy"]


def test_a_url_gets_a_choice_and_a_reason_for_every_other_fabric(rdmacm):
    outcome = rdmacm("doctor", "rdma://127.0.0.1:7471", "--json")
    choices = {each["fabric"]: each for each in json.loads(outcome.out)["choices"]}
    assert outcome.code == 0 and choices.pop("soft iwarp")["verdict"] == "chosen"
    assert choices.pop("soft shm")["verdict"] in ("shortcut", "passed over")
    assert [each["verdict"] for each in choices.values()] == ["passed over"] * 5
    assert "roce://" in choices["soft roce"]["reason"]


def test_it_fails_when_nothing_can_serve_the_url(rdmacm):
    outcome = rdmacm("doctor", "rdma://127.0.0.1:7471?backend=kernel")
    assert outcome.code == 1 and "No fabric can serve this URL" in outcome.out
