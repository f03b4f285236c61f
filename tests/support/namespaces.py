"""Network namespaces that a test makes for itself."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest


def require_namespaces():
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"]).returncode:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("network namespaces need root and iproute2")


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Namespace:
    """It has no name and no way out, and lasts only as long as this process holds its pipe."""

    def __init__(self, stack):
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = stack.enter_context(
            running(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert holder.stdout.readline(), "cannot make a network namespace"
        self.pid = holder.pid
        self.enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        self.ip("link set lo up")

    def ip(self, *lines):
        subprocess.run(
            [*self.enter, "ip", "-batch", "-"], input="\n".join(lines).encode(), check=True
        )
