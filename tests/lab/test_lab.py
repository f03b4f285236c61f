"""The lab itself: if these fail, the other results mean nothing."""

import pytest

from tests.lab.harness import IWARP, ROCE


def test_status_and_output_come_back_from_the_guest(lab):
    process = lab.guest.run("bash", "-c", "echo 'two  words'; exit 3", check=False)
    assert (process.returncode, process.output) == (3, "two  words\n")


def test_the_guest_has_both_cpus(lab):
    assert lab.guest.run("nproc").output == "2\n"


def test_stopping_a_guest_process_ends_it(lab):
    with lab.guest.spawn("sleep", "60") as sleeper:
        lab.guest.run("test", "-d", f"/proc/{sleeper.pid}")
    lab.guest.run("bash", "-c", f"while [ -d /proc/{sleeper.pid} ]; do :; done", timeout=10)


@pytest.mark.parametrize("link", [ROCE, IWARP], ids=["rxe0", "siw0"])
def test_linux_talks_to_itself(lab, link):
    server = lab.guest.spawn("rping", "-s", "-a", link.guest, "-p", 7100, "-C", 1)
    lab.wait_for_listener(7100)
    client = lab.guest.run("rping", "-c", "-v", "-a", link.guest, "-p", 7100, "-C", 1)
    assert "rdma-ping-0" in client.output
    server.wait()
