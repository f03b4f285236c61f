"""The CRCs on aarch64, cross-compiled and run under qemu-user."""

import os
import shutil
import subprocess
import zlib
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
IB = ROOT / "plugins/ib/rdmacm_ib/engine/native"
IWARP = ROOT / "plugins/iwarp/rdmacm_iwarp/soft/native"


def test_the_instructions_are_used_and_agree_with_the_tables(tmp_path):
    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing("needs gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")
    program, trace = tmp_path / "crcs", tmp_path / "trace"
    sources = Path(__file__).with_name("crcs.c"), IB / "crc.c", IWARP / "crc32c.c"
    includes = f"-I{IB}", f"-I{ROOT}/rdmacm_core/soft/native"
    flags = "-O2", "-static", "-Wall", "-Wextra", "-Werror", *includes
    subprocess.run(["aarch64-linux-gnu-gcc", *flags, "-o", program, *sources], check=True)
    printed = subprocess.check_output(["qemu-aarch64", "-d", "in_asm", "-D", trace, program])
    assert printed.decode() == f"0 wrong, {zlib.crc32(b'123456789'):08x}\n"
    assert {"crc32x", "crc32cx"} <= set(trace.read_text().split())
