"""The torch.distributed backend, with gloo as the judge. The ranks' side is in jobs.py."""

import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.example import EXAMPLES
from tests.torch.ranks import Ranks

pytestmark = [pytest.mark.torch, pytest.mark.timeout(300)]

REDUCTIONS = [
    *("all_reduce", "all_reduce_coalesced", "reduce"),
    *("reduce_scatter", "reduce_scatter_single"),
]
MOVES = [
    *("broadcast", "all_gather", "all_gather_single", "all_gather_coalesced", "gather", "scatter"),
    *("all_to_all", "all_to_all_single", "all_to_all_uneven"),
]
LARGE = 300_007


@pytest.fixture(scope="module", params=[2, 3, 4])
def ranks(request, tmp_path_factory):
    with closing(Ranks(request.param, tmp_path_factory.mktemp("ranks"))) as started:
        yield started


@pytest.fixture
def new_ranks(tmp_path):
    """For a test that needs other settings, or ruins its group."""
    started = []

    def start(size, **settings):
        started.append(Ranks(size, tmp_path, **settings))
        return started[-1]

    yield start
    for each in started:
        each.close()


@pytest.mark.parametrize("name", REDUCTIONS + MOVES)
def test_values_are_gloos_for_every_dtype_size_and_stride(ranks, name):
    ranks.check("compare_shapes", name)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_values_are_gloos_for_every_operation(ranks, name):
    ranks.check("compare_operations", name)


@pytest.mark.parametrize(
    "job",
    [
        *("other_kinds_of_tensor", "mistakes", "overlap", "subgroups"),
        *("tags", "from_any_rank", "receive_mistakes"),
        *("data_parallel", "hook_that_waits_in_a_callback", "dtensor"),
    ],
)
def test_job(ranks, job):
    ranks.check(job)


def test_all_ranks_round_alike(ranks):
    first, *others = ranks.run("rounding")
    assert first != "died" and all(other == first for other in others)


@pytest.mark.parametrize("size", [7, 8])
def test_all_reduce_scales(new_ranks, size):
    ranks = new_ranks(size)
    assert max(messages for messages, _ in ranks.run("traffic", 1024)) == 3
    assert max(sent for _, sent in ranks.run("traffic", LARGE)) < 2 * 4 * LARGE
    ranks.check("compare_shapes", "broadcast")


@pytest.mark.parametrize("how", ["small", "large", "recv", "any", "ddp"])
def test_every_rank_names_the_one_that_died(new_ranks, how):
    ranks = new_ranks(4)
    ranks.check("prepare_model")
    *errors, last = ranks.run("one_dies", how)
    assert last == "died"
    assert all("lost rank 3" in error for error in errors), errors


@pytest.mark.parametrize(
    ("name", "usual", "odd", "detail"),
    [
        ("all_reduce", 4, 5, "of 5 float32"),
        ("all_reduce", 4, LARGE, f"of {LARGE} float32"),
        ("all_reduce", LARGE, 4, "of 4 float32"),
        ("all_gather", 4, LARGE, f" {LARGE * 4}"),
        ("reduce_scatter_single", LARGE, LARGE + 1, f" {LARGE * 4 + 4}"),
    ],
)
def test_every_rank_names_the_one_with_another_size(new_ranks, name, usual, odd, detail):
    errors = new_ranks(4).run("one_differs", name, usual, odd)
    assert all("rank 3" in error and detail in error for error in errors), errors


def test_different_collectives_are_both_named(new_ranks):
    for error in new_ranks(2).run("one_calls_another_collective"):
        assert "rank 0 called all_reduce (sum) of 1 float32" in error
        assert "rank 1 called barrier" in error


def test_a_rank_that_stalls_is_named_after_the_timeout(new_ranks):
    error, _ = new_ranks(2, timeout=0.2).run("one_stalls")
    assert "timed out after 0.2 s waiting for rank 1" in error


def test_abort_wakes_everyone(new_ranks):
    ranks = new_ranks(2)
    ranks.check("prepare_model")
    ours, theirs = ranks.run("abort_wakes_everyone")
    assert ours == ["rdmacm: the group was aborted"] * 2
    assert "lost rank 0" in theirs


def test_a_group_can_be_destroyed_and_made_again_on_one_store(new_ranks, tmp_path):
    new_ranks(2).check("destroy_and_start_again", str(tmp_path / "again"))


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({}, "rank 1 did not join in 0.5 s"),
        ({"RDMACM_INTERFACE": "absent0"}, "'absent0' is not an interface"),
        ({"RDMACM_LINGER": "long"}, "RDMACM_LINGER"),
    ],
)
def test_joining_fails_with_the_cause(new_ranks, variables, cause):
    assert cause in new_ranks(2).run("joining_fails", variables)[0]


def test_settings_come_from_the_variables(new_ranks):
    ranks = new_ranks(3, RDMACM_TRANSPORTS="ib", RDMACM_RECEIVE_LIMIT="64KiB")
    assert ranks.run("transports") == [{"ib"}] * 3


def test_the_example_trains_under_torchrun():
    launcher = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    command = [sys.executable, *launcher.split(), EXAMPLES / "torch_ddp/train.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "2 ranks over rdmacm learned y = 3.00 x + 1.00\n"


def test_neither_package_loads_more_of_the_other_than_it_must():
    script = """if True:
        import sys, rdmacm_core, rdmacm_core.aio, rdmacm_core.integrations.torch
        assert "torch" not in sys.modules
        import torch.distributed
        assert "rdmacm" in torch.distributed.Backend.backend_list
        assert "rdmacm_core.integrations.torch.group" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)
