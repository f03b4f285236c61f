"""The suite catches faults planted in the example, each by a check that names it."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.plugins import planted

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    report = tmp_path_factory.mktemp("planted") / "report.xml"
    checks = [f"{planted.__file__}::Test_{name}::{f.check}" for name, f in planted.FAULTS.items()]
    options = ["-q", "--tb=line", "-p", "no:cacheprovider", f"--junitxml={report}"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *checks],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert run.returncode == pytest.ExitCode.TESTS_FAILED, run.stdout + run.stderr
    return {
        case.get("classname").rpartition(".Test_")[2]: failure.get("message")
        for case in ElementTree.parse(report).iter("testcase")
        for failure in case.iter("failure")
    }


@pytest.mark.parametrize("name", planted.FAULTS)
def test_planted_fault_is_caught(failures, name):
    fault = planted.FAULTS[name]
    assert fault.symptom in failures.get(name, "the check passed")
