"""Describes the extension `rdmacm_shm._native` to cffi."""

from pathlib import Path

from cffi import FFI

HERE = Path("plugins/shm/rdmacm_shm/native")
CORE = Path("rdmacm_core/soft/native")

ffi = FFI()
ffi.cdef((HERE / "calls.h").read_text())
ffi.set_source(
    "rdmacm_shm._native",
    '#include "shm.h"',
    sources=sorted(map(str, HERE.glob("*.c"))),
    depends=sorted(map(str, [*HERE.glob("*.h"), CORE / "soft.h"])),
    include_dirs=[str(HERE), str(CORE)],
    extra_compile_args=["-O2", "-flto=auto", "-Wall", "-Wextra", "-fvisibility=hidden"],
    extra_link_args=["-O2", "-flto=auto"],
)
