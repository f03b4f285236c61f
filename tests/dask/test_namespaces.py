"""A scheduler and two workers, each in a network namespace of its own, joined by veth pairs."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.namespaces import Namespace, require_namespaces, running

JOBS = Path(__file__).with_name("jobs.py")
HOSTS = ["10.77.0.1", "10.77.0.2", "10.77.0.3"]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def namespaces():
    require_namespaces()
    with ExitStack() as stack:
        hub, *leaves = made = [Namespace(stack) for _ in HOSTS]
        hub.ip("link add net type bridge", f"address add {HOSTS[0]}/24 dev net", "link set net up")
        for number, leaf in enumerate(leaves, 1):
            hub.ip(
                f"link add to{number} type veth peer name net netns {leaf.pid}",
                f"link set to{number} master net up",
            )
            leaf.ip(f"address add {HOSTS[number]}/24 dev net", "link set net up")
        yield made


def run_jobs(namespaces, protocol, folder, *arguments):
    hub, *leaves = namespaces
    address = f"{protocol}://{HOSTS[0]}:8786"
    dask = [sys.executable, "-m", "dask"]
    scheduler = ["scheduler", "--protocol", protocol, "--host", HOSTS[0], "--no-dashboard"]
    worker = ["worker", address, "--nthreads", 1, "--no-nanny", "--no-dashboard"]
    options = {"cwd": folder, "env": os.environ | {"DASK_TEMPORARY_DIRECTORY": str(folder)}}
    with ExitStack() as stack:
        stack.enter_context(running(*hub.enter, *dask, *scheduler, **options))
        for leaf in leaves:
            stack.enter_context(running(*leaf.enter, *dask, *worker, **options))
        client = [*hub.enter, sys.executable, JOBS, address, *arguments]
        return json.loads(subprocess.check_output(client, timeout=140, **options))


@pytest.fixture(scope="module")
def over_rdma(namespaces, tmp_path_factory):
    return run_jobs(namespaces, "rdma", tmp_path_factory.mktemp("rdma"), "kill")


def test_results_are_the_same_as_over_tcp(namespaces, over_rdma, tmp_path):
    over_tcp = run_jobs(namespaces, "tcp", tmp_path)
    assert (over_rdma["array"], over_rdma["shuffle"]) == (over_tcp["array"], over_tcp["shuffle"])
    assert over_rdma["shuffle"][0] == 1000


def test_the_workers_have_their_own_addresses_and_exchanged_data(over_rdma):
    hosts = sorted(address.rpartition(":")[0] for address in over_rdma["fetched"])
    assert hosts == [f"rdma://{host}" for host in HOSTS[1:]]
    assert sum(over_rdma["fetched"].values()) > 0


def test_a_killed_worker_is_noticed_and_the_job_finishes(over_rdma):
    assert over_rdma["kill"] == {"was_running": True, "total": sum(range(24)) * 100_000, "left": 1}
