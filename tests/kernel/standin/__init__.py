"""A libibverbs and librdmacm that carry data, and are as strict as real adapters' providers.

standin.h describes how it works, profiles.c what it imitates, and control.h its counters and
settings. It is built against rdma-core's own headers, so it also checks our copy of their ABI.
"""

import hashlib
import os
import struct
import subprocess
import tempfile
from collections import namedtuple
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from cffi import FFI

from rdmacm_core.verbs import as_bytes
from rdmacm_core.verbs.buffers import address_of

HERE = Path(__file__).parent
BUILDS = HERE.parents[2] / "build/standin"
TRANSPORTS = {
    "mlx5-ib": "ib",
    "mlx5-roce": "roce",
    "irdma": "iwarp",
    "cxgb4": "iwarp",
    "bnxt_re": "roce",
    "erdma": "iwarp",
    "mana": "roce",
}
"""The plugin that drives each profile."""

Registration = namedtuple("Registration", "key address length access")
Request = namedtuple("Request", "post opcode flags address length lkey rkey")

ffi = FFI()
ffi.cdef((HERE / "control.h").read_text())


def build():
    """The folder of the libraries, which are compiled when their source has changed."""
    sources = sorted(HERE.glob("*.[ch]"))
    folder = BUILDS / hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    if folder.exists():
        return folder
    if not Path("/usr/include/rdma/rdma_cma.h").exists():
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing("the stand-in needs libibverbs-dev and librdmacm-dev")
    BUILDS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILDS, ignore_cleanup_errors=True) as scratch:
        files = [source for source in sources if source.suffix == ".c" and source.stem != "gpu"]
        cm = [source for source in files if source.name.startswith("cm_")]
        # Two files, since a forked child loads a second copy of librdmacm.
        _compile(scratch, "libstandin-verbs.so", *(file for file in files if file not in cm))
        _compile(scratch, "libstandin-cm.so", *cm, "-L.", "-lstandin-verbs")
        _compile(scratch, "libstandin-gpu.so", HERE / "gpu.c")
        if not folder.exists():
            os.rename(scratch, folder)
    return folder


def _compile(folder, name, *inputs):
    flags = "-std=gnu2x -g -Wall -Wextra -Werror -shared -fPIC -pthread -Wl,-Bsymbolic"
    command = ["cc", *flags.split(), f"-Wl,-soname,{name}", "-o", name, *inputs]
    subprocess.run(command, cwd=folder, check=True)


class StandIn:
    """The controls. `counters` and `settings` are the structs of control.h, and are live."""

    def __init__(self):
        folder = build()
        self.verbs_file, self.cm_file = folder / "libstandin-verbs.so", folder / "libstandin-cm.so"
        self.gpu_file = folder / "libstandin-gpu.so"
        self.lib = ffi.dlopen(str(self.verbs_file), os.RTLD_NOW | os.RTLD_NODELETE)
        self.counters = self.lib.standin_counters()
        self.settings = self.lib.standin_settings()

    @contextmanager
    def counting(self):
        """Gives an object that holds, once the block has ended, how much each counter grew."""
        before = {name: getattr(self.counters, name) for name in dir(self.counters)}
        growth = SimpleNamespace()
        yield growth
        vars(growth).update({name: getattr(self.counters, name) - before[name] for name in before})

    def watch(self, *buffers):
        """Count the bytes that the adapter moves from and to these buffers as direct."""
        for view in map(as_bytes, buffers):
            self.lib.standin_watch(address_of(view), len(view))

    def open_to_read_sources(self, buffer):
        """How many of its bytes a peer could write to now, with the keys that our READs carried."""
        view = as_bytes(buffer)
        return self.lib.standin_open_to_read_sources(address_of(view), len(view))

    @contextmanager
    def paused(self):
        """The adapters carry out no request until the block ends."""
        self.settings.paused = True
        try:
            yield
        finally:
            self.settings.paused = False
            self.lib.standin_kick()

    def fail(self, function, code):
        self.lib.standin_script(function.encode(), code, False)

    @contextmanager
    def holding(self, function):
        """Calls of the function wait until the block ends. It gives a way to count them."""
        self.lib.standin_script(function.encode(), 0, True)
        try:
            yield lambda: self.lib.standin_waiting_in(function.encode())
        finally:
            self.fail(function, 0)

    def raise_cm_event(self, device, type):
        self.lib.standin_raise_cm_event(device.encode(), type)

    def raise_port_event(self, device, type):
        self.lib.standin_raise_port_event(device.encode(), type)

    def break_qp(self, qp_num):
        self.lib.standin_break_qp(qp_num)

    @property
    def live(self):
        """The kind of each object that this process has not yet destroyed."""
        text = ffi.new("char[]", 1 << 18)
        self.lib.standin_list_objects(text, len(text))
        return sorted(ffi.string(text).decode().splitlines())

    def calls(self, function):
        """The bytes that each call has put in the journal, which `settings.records` turns on."""
        found, entry = [], self.lib.standin_journal()
        while entry:
            if ffi.string(entry.name).decode() == function:
                found.append(ffi.buffer(entry.data, entry.size)[:])
            entry = entry.next
        return found

    def numbers(self, function):
        return [struct.unpack(f"{len(data) // 8}Q", data) for data in self.calls(function)]

    @property
    def registrations(self):
        return [Registration(*numbers) for numbers in self.numbers("ibv_reg_mr")]

    @property
    def requests(self):
        """What was posted to send queues. Those of one call have the same `post`."""
        return [Request(*numbers) for numbers in self.numbers("ibv_post_send")]
