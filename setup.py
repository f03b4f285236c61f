"""Builds the C extensions. Each is described by a native/build.py beside the Python it serves."""

import os
from pathlib import Path

from setuptools import setup

scripts = [
    *Path("rdmacm_core").glob("*/native/build.py"),
    *Path("plugins").glob("*/*/**/native/build.py"),
]
# `make native ONLY=iwarp` rebuilds one extension.
only = os.environ.get("RDMACM_BUILD_ONLY", "")

setup(
    cffi_modules=[f"{script}:ffi" for script in sorted(scripts) if only in str(script)],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
