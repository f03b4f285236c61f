import subprocess
from contextlib import ExitStack

import pytest

from tests.lab.harness import IWARP, ROCE


@pytest.fixture(params=[ROCE, IWARP], ids=["rxe0", "siw0"])
def link(request):
    return request.param


@pytest.fixture
def own():
    """Closes what it is given when the test ends, last first."""
    with ExitStack() as stack:
        yield lambda thing: (stack.callback(thing.close), thing)[1]


@pytest.fixture
def spawn():
    processes = []

    def start(*command, **options):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen(list(map(str, command)), **output, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture(scope="session", autouse=True)
def _only_in_the_guest():
    """These checks delete devices, and send to addresses that are the lab's only in there."""
    with open("/proc/mounts") as mounts:
        if not any(line.split()[1:3] == ["/", "9p"] for line in mounts):
            pytest.exit("these checks run only inside the lab's guest: use `make test-lab`", 4)
