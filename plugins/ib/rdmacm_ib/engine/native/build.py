"""Builds the RC, UC and UD engine, with the link of the local subnet."""

import re
from pathlib import Path

from cffi import FFI

HERE = Path("plugins/ib/rdmacm_ib/engine/native")

ffi = FFI()
for header in ("values.h", "exports.h"):
    # cffi has no preprocessor, so only the numeric definitions stay.
    ffi.cdef(re.sub(r"^#(?!define \w+ \d).*", "", (HERE / header).read_text(), flags=re.MULTILINE))
ffi.set_source(
    "rdmacm_ib.engine._native",
    '#include "exports.h"',
    sources=sorted(map(str, HERE.glob("*.c"))),
    depends=sorted(map(str, HERE.glob("*.h"))),
    include_dirs=[str(HERE), "rdmacm_core/soft/native"],
    extra_compile_args=["-O2", "-flto=auto", "-Wall", "-Wextra", "-fvisibility=hidden"],
    extra_link_args=["-O2", "-flto=auto"],
)
