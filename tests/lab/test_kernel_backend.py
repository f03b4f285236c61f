"""The kernel backend, inside the guest. Python starts slowly there, so each call runs a suite."""

import re

import pytest

from tests.lab.harness import IWARP, PYTHON, RDMACM, ROCE, UNPRIVILEGED, Side

CAPABILITY_SKIP = re.compile(
    r"only for devices |a device \w+ for a process that is stopped|raw framing has one rail"
)


def passed(process, timeout=400):
    summary = process.wait(timeout).output.splitlines()[-1]
    print(process.command[-1], summary)
    return int(re.search(r"(\d+) passed", summary)[1])


@pytest.mark.parametrize(
    ("selection", "least"),
    [
        pytest.param("not two_rails and not reconnect or _cut", 150, id="one rail, and cuts"),
        pytest.param("two_rails", 80, id="two rails", marks=pytest.mark.slow),
        pytest.param("reconnect", 80, id="reconnect", marks=pytest.mark.slow),
    ],
)
def test_the_behaviour_suite_passes_on_both_devices(lab, selection, least):
    runs = [
        lab.spawn_checks("-rfEs", "-k", selection, f"check_behaviour.py::Test{name}")
        for name in ("Rxe", "Siw")
    ]
    for run in runs:
        assert passed(run, 600) > least
        skips = [line for line in run.output.splitlines() if line.startswith("SKIPPED")]
        assert [line for line in skips if not CAPABILITY_SKIP.search(line)] == []


def test_datagrams_pyverbs_settings_and_a_small_memlock_limit(lab):
    root = lab.spawn_checks("check_datagrams.py", "check_pyverbs.py", "check_fabrics.py")
    user = lab.spawn_checks("check_unprivileged.py", prefix=UNPRIVILEGED)
    assert passed(user) == 8
    assert passed(root) > 20


def test_deleting_a_device_under_its_users(lab):
    assert passed(lab.spawn_checks("check_removal.py")) == 2


@pytest.fixture(scope="module")
def dask_job(booted_lab):
    """Importing Dask is slow, so the job runs beside the tests that leave a processor free."""
    with Side("guest").spawn(PYTHON, "tests/lab/guest/dask_job.py", ROCE.guest) as job:
        yield job


@pytest.mark.usefixtures("dask_job")
def test_ping_against_rping_in_both_roles_on_both_devices(lab):
    size, count = 4000, 5
    pairs = []
    for link in ROCE, IWARP:
        ping = [RDMACM, "ping", "--count", count, "--size", size]
        rping = ["rping", "-V", "-a", link.guest, "-C", count, "-S", size]
        url = f"{link.transport}://{link.guest}:{{}}?backend=kernel"
        theirs = lab.guest.spawn(*rping, "-s", "-p", 7140)
        lab.wait_for_listener(7140, link.guest)
        pairs.append((lab.guest.spawn(*ping, url.format(7140)), theirs))
        ours = lab.guest.spawn(*ping, url.format(7141), "--listen")
        ours.expect("listening")
        pairs.append((ours, lab.guest.spawn(*rping, "-c", "-p", 7141)))
    for ours, theirs in pairs:
        assert f"{count} rounds verified" in ours.wait().output
        assert "mismatch" not in theirs.wait().output


@pytest.mark.parametrize("listener", ["guest", "host"])
def test_a_connection_between_kernel_and_soft_iwarp_with_little_memlock(lab, listener):
    echo = [PYTHON, "tests/lab/guest/echo.py"]

    def in_guest(role, address):
        return lab.guest.spawn(*UNPRIVILEGED, *echo, role, f"iwarp://{address}:7150?backend=kernel")

    def on_host(role, address):
        return lab.host.spawn(*echo, role, f"iwarp://{address}:7150?backend=soft")

    if listener == "guest":
        (guest := in_guest("listen", IWARP.guest)).expect("listening")
        host = on_host("connect", IWARP.guest)
    else:
        (host := on_host("listen", IWARP.host)).expect("listening")
        guest = in_guest("connect", IWARP.host)
    assert "verified on kernel iwarp" in guest.wait(200).output
    assert "verified on soft iwarp" in host.wait().output


def test_a_dask_job(dask_job):
    assert dask_job.wait(400).output.count("kernel roce on rxe0") == 2
