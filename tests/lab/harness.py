"""Runs commands on either side of the QEMU lab. docs/internals/lab.md describes it."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = ROOT / "lab" / "rdma-lab"
PYTHON = sys.executable
RDMACM = str(Path(PYTHON).with_name("rdmacm"))
# A prefix for guest commands: nobody, who may lock 8 MiB, and may still read root's checkout.
UNPRIVILEGED = (
    *("prlimit", f"--memlock={8 << 20}"),
    *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
    *("env", "TMPDIR=/dev/shm"),
)


class Link(NamedTuple):
    """One wire between the host side and a device of the guest."""

    transport: str
    device: str
    guest_interface: str
    host: str
    guest: str
    host6: str
    guest6: str


ROCE = Link("roce", "rxe0", "eth0", "192.0.2.1", "192.0.2.2", "2001:db8:1::1", "2001:db8:1::2")
IWARP = Link(
    "iwarp", "siw0", "eth1", "198.51.100.1", "198.51.100.2", "2001:db8:2::1", "2001:db8:2::2"
)


class Process:
    """A command that is running. `output` is all that it has printed, stderr included."""

    def __init__(self, side, command):
        self.side = side
        self.command = [str(word) for word in command]
        self.output = ""
        self._changed = threading.Condition()
        self._ended = False
        # A guest process outlives its connection, so learn its id in order to stop it.
        announce = ["bash", "-c", 'echo $$; exec "$@"', "-"]
        self._popen = subprocess.Popen(
            [SCRIPT, side.name, *announce, *self.command],
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        first = self._popen.stdout.readline()
        assert first.strip().isdigit(), f"the lab's {side.name} side does not answer: {first}"
        self.pid = int(first)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self._popen.stdout as lines:
            for line in lines:
                with self._changed:
                    self.output += line
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    @property
    def returncode(self):
        return self._popen.poll()

    def expect(self, text, timeout=120):
        """Wait for a line that holds `text`, and return it."""
        with self._changed:
            self._changed.wait_for(lambda: text in self.output or self._ended, timeout)
            assert text in self.output, f"no {text!r} from {self}"
            return next(line for line in self.output.splitlines() if text in line)

    def wait(self, timeout=120, check=True):
        """Wait for the end, which must be a success unless `check` is false."""
        try:
            self._popen.wait(timeout)
        except subprocess.TimeoutExpired:
            self.stop()
            raise AssertionError(f"still running after {timeout} s: {self}") from None
        self._reader.join(10)
        assert not (check and self.returncode), f"exit status {self.returncode} from {self}"
        return self

    def stop(self):
        if self.returncode is not None:
            return
        if self.side.name == "guest":
            with suppress(subprocess.TimeoutExpired):
                kill = [SCRIPT, "guest", "bash", "-c", f"kill -KILL {self.pid}"]
                subprocess.run(kill, cwd=ROOT, capture_output=True, timeout=20)
        with suppress(ProcessLookupError):
            os.killpg(self._popen.pid, signal.SIGKILL)
        self._popen.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def __str__(self):
        return f"{self.side.name} command {self.command}, which printed:\n{self.output}"


class Side:
    """The guest, or this machine inside the lab's namespace. Commands run in the repository."""

    def __init__(self, name):
        self.name = name
        self._processes = []

    def spawn(self, *command):
        """Start a command. It is stopped when the test ends, or its `with` block."""
        self._processes.append(Process(self, command))
        return self._processes[-1]

    def run(self, *command, timeout=120, check=True):
        return self.spawn(*command).wait(timeout, check)

    def stop_all(self):
        while self._processes:
            self._processes.pop().stop()


class Lab:
    def __init__(self):
        self.guest = Side("guest")
        self.host = Side("host")

    def wait_for_listener(self, port, address="", timeout=60):
        """Wait until an rdma_cm id of the guest listens on the port."""
        source = f"src-addr [^ ]*{address}]?:{port} "
        listening = f"rdma resource show cm_id | grep -Eq 'LISTEN.*{source}'"
        self.guest.run("bash", "-c", f"until {listening}; do sleep 0.1; done", timeout=timeout)

    def spawn_checks(self, *arguments, prefix=()):
        """Start pytest in the guest on files of tests/lab/guest. `prefix` wraps the command."""
        pytest = ["PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", PYTHON, "-m", "pytest"]
        pytest += [f"tests/lab/guest/{a}" if a.startswith("check_") else a for a in arguments]
        # Collecting here caches the rewritten asserts, which the guest cannot write.
        warm = ["env", "-u", "PYTHONDONTWRITEBYTECODE", *pytest, "--collect-only"]
        subprocess.run(warm, cwd=ROOT, capture_output=True)
        return self.guest.spawn(*prefix, "env", *pytest)
