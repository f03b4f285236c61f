"""Builds RoCE's UDP link. It shares headers with the IB plugin's engine, and no code."""

from pathlib import Path

from cffi import FFI

HERE = Path("plugins/roce/rdmacm_roce/soft/native")

ffi = FFI()
ffi.cdef((HERE / "exports.h").read_text())
ffi.set_source(
    "rdmacm_roce.soft._native",
    '#include "udp_link.h"',
    sources=sorted(map(str, HERE.glob("*.c"))),
    depends=sorted(map(str, HERE.glob("*.h"))),
    include_dirs=[str(HERE), "plugins/ib/rdmacm_ib/engine/native", "rdmacm_core/soft/native"],
    extra_compile_args=["-O2", "-flto=auto", "-Wall", "-Wextra", "-fvisibility=hidden"],
    extra_link_args=["-O2", "-flto=auto"],
)
