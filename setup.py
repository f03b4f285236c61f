"""Builds the C extensions: those of cffi, which each have a native/build.py, and the Messenger."""

import os
from pathlib import Path

from setuptools import Extension, setup

scripts = [
    *Path("rdmacm_core").glob("*/native/build.py"),
    *Path("plugins").glob("*/*/**/native/build.py"),
]
messaging = Path("rdmacm_core/messaging/native")
messenger = Extension(
    "rdmacm_core.messaging._native",
    sources=sorted(map(str, messaging.glob("*.c"))),
    depends=sorted(map(str, Path("rdmacm_core").glob("*/native/*.h"))),
    define_macros=[("Py_LIMITED_API", "0x030b0000")],
    py_limited_api=True,
    extra_compile_args=["-O2", "-flto=auto", "-Wall", "-Wextra", "-fvisibility=hidden"],
    extra_link_args=["-O2", "-flto=auto"],
)
# `make native ONLY=iwarp` rebuilds one extension.
only = os.environ.get("RDMACM_BUILD_ONLY", "")

setup(
    cffi_modules=[f"{script}:ffi" for script in sorted(scripts) if only in str(script)],
    ext_modules=[messenger] if only in str(messaging) else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
