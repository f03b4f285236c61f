"""Two Messengers on a scripted fabric, under AddressSanitizer. simulation.c says what it checks."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "rdmacm_core/messaging/native"
PROTOCOL = "buffers frames messenger operation receive send transfer windows workqueue"
SEEDS = int(os.environ.get("FUZZ_EXAMPLES", "300"))


def test_seeded_schedules_lose_reorder_and_touch_nothing(tmp_path):
    sources = [*HERE.glob("*.c"), *(NATIVE / f"{name}.c" for name in PROTOCOL.split())]
    flags = "-g -O1 -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
    subprocess.run(
        ["gcc", *flags.split(), f"-I{NATIVE}", *sources, "-o", tmp_path / "run"], check=True
    )
    first = os.environ.get("FUZZ_FIRST_SEED", "0")
    run = subprocess.run([tmp_path / "run", first, str(SEEDS)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[run.stderr.rfind("seed ") :]
    totals = dict(line.split() for line in run.stdout.splitlines())
    assert len(totals) == 8
    assert all(int(count) >= SEEDS // 10 for count in totals.values()), totals
