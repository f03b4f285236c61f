"""Two Messengers on a scripted fabric, under the sanitizers. simulation.c says what it checks."""

import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "rdmacm_core/messaging/native"
SEEDS = int(os.environ.get("FUZZ_EXAMPLES", "200"))


@pytest.mark.parametrize(
    ("sanitizer", "seeds", "threads"),
    [
        ("address,undefined", SEEDS, 1),
        pytest.param("address,undefined", 10 * SEEDS, 1, marks=pytest.mark.rails),
        pytest.param("thread", SEEDS, 2, marks=pytest.mark.rails),
    ],
)
def test_seeded_schedules_lose_reorder_and_touch_nothing(tmp_path, sanitizer, seeds, threads):
    # Only the protocol's files include no header of the driver's.
    hosted = '"door.h"', '"driver.h"', '"queues.h"', '"readiness.h"', '"rings.h"', '"watch.h"'
    protocol = [
        it for it in NATIVE.glob("*.c") if not any(map(it.read_text().__contains__, hosted))
    ]
    flags = f"-g -O1 -Wall -Wextra -Werror -fsanitize={sanitizer} -fno-sanitize-recover=all"
    sources = [*HERE.glob("*.c"), *protocol]
    subprocess.run(
        ["gcc", *flags.split(), f"-I{NATIVE}", *sources, "-o", tmp_path / "run"], check=True
    )
    arguments = os.environ.get("FUZZ_FIRST_SEED", "0"), str(seeds), str(threads)
    command = ["setarch", "--addr-no-randomize", tmp_path / "run", *arguments]  # For TSan's sake.
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[run.stderr.rfind("seed ") :]
    totals = run.stdout.split()
    assert len(totals) == 13
    assert all(int(count) >= seeds // 10 for count in totals), totals
