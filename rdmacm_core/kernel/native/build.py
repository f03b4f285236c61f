"""Describes the extension `rdmacm_core.kernel._native` to cffi. It links to no RDMA library."""

from pathlib import Path

from cffi import FFI

HERE = Path("rdmacm_core/kernel/native")

ffi = FFI()
ffi.cdef((HERE / "abi.h").read_text() + (HERE / "calls.h").read_text())
ffi.set_source(
    "rdmacm_core.kernel._native",
    '#include "kernel.h"',
    sources=sorted(map(str, HERE.glob("*.c"))),
    depends=[*sorted(map(str, HERE.glob("*.h"))), "rdmacm_core/verbs/native/verbs.h"],
    include_dirs=[str(HERE)],
    libraries=["dl"],
    extra_compile_args=["-O2", "-Wall", "-Wextra", "-fvisibility=hidden"],
)
