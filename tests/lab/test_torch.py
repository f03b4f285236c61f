"""torch.distributed on the kernel backend. Loading torch there is slow, so CI leaves it out."""

import pytest

from tests.lab.harness import PYTHON, ROCE


@pytest.mark.torch
def test_all_reduce_on_a_roce_device(lab):
    job = lab.guest.run(PYTHON, "tests/lab/guest/torch_job.py", ROCE.guest, timeout=600)
    assert job.output.count(f"summed on {ROCE.device}\n") == 2
