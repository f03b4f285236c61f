"""Describes the extension `rdmacm_core.soft._native` to cffi."""

from pathlib import Path

from cffi import FFI

HERE = Path("rdmacm_core/soft/native")

ffi = FFI()
ffi.cdef((HERE / "calls.h").read_text())
ffi.set_source(
    "rdmacm_core.soft._native",
    '#include "core.h"',
    sources=sorted(map(str, HERE.glob("*.c"))),
    depends=[*sorted(map(str, HERE.glob("*.h"))), "rdmacm_core/verbs/native/verbs.h"],
    include_dirs=[str(HERE)],
    extra_compile_args=["-O2", "-flto=auto", "-Wall", "-Wextra", "-fvisibility=hidden"],
    extra_link_args=["-O2", "-flto=auto"],
)
