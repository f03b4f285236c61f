"""The torch.distributed backend, with gloo as the judge. The ranks' side is in jobs.py."""

import subprocess
import sys
from contextlib import closing
from importlib.metadata import version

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
SEEDED = [
    *REDUCTIONS,
    *MOVES[:-1],
    *("reduce_scatter_coalesced", "all_gather_single_coalesced"),
]
MIXED = "cpu:rdmacm,cuda:gloo"


@pytest.fixture
def true_backend():
    if version("torch").startswith("2.13."):
        pytest.skip("a Python class cannot be a Backend before torch 2.14")


@pytest.fixture(scope="module", params=[2, 3, 4], ids="{}ranks".format)
def shared_ranks(request, tmp_path_factory):
    variables = {"RDMACM_TRANSPORTS": "iwarp"} if request.param == 3 else {}
    with closing(Ranks(request.param, tmp_path_factory.mktemp("ranks"), **variables)) as started:
        yield started


@pytest.fixture
def ranks(shared_ranks, tmp_path):
    """Tests share these, unless a failure has ended them."""
    if not shared_ranks.processes:
        shared_ranks.start(tmp_path)
    return shared_ranks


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


@pytest.mark.parametrize("name", SEEDED)
def test_values_are_the_references_for_any_layout_overlap_and_special_value(ranks, name):
    first, *others = ranks.run("reference.compare", name, 80 if name in REDUCTIONS else 30)
    assert "died" not in (first, *others)
    if name.startswith("all_reduce"):
        assert all(other == first for other in others), "the ranks have different bits"


@pytest.mark.parametrize(
    "job",
    [
        *("other_kinds_of_tensor", "mistakes", "overlap", "subgroups"),
        *("tags", "from_any_rank", "receive_mistakes"),
        *("data_parallel", "hook_that_waits_in_a_callback", "dtensor"),
        *("features.short_forms", "features.uneven_inputs", "features.split"),
    ],
)
def test_job(ranks, job):
    ranks.check(job)


def test_compiling_profiling_and_checkpoints(new_ranks, tmp_path):
    ranks = new_ranks(2)
    ranks.check("features.compiled_data_parallel")
    ranks.check("features.profiled")
    ranks.check("features.checkpoints", str(tmp_path / "checkpoint"))


def test_as_a_true_backend(true_backend, new_ranks, tmp_path):
    ranks = new_ranks(3)
    ranks.check("features.operators")
    ranks.check("features.mixed_group")
    for name in SEEDED:
        assert "died" not in ranks.run("reference.compare", name, 10, MIXED)
    ranks.check("features.mixed_default_group", str(tmp_path / "mixed"))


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


def test_different_dtypes_of_one_width_are_both_named(new_ranks):
    ranks = new_ranks(2)
    for errors in ranks.run("one_has_another_dtype", REDUCTIONS + MOVES):
        assert all(" float16" in error and " bfloat16" in error for error in errors), errors
    assert all("but rank" in error for error in ranks.run("long_lists_differ_at_their_ends"))


def test_different_collectives_are_both_named(new_ranks):
    for error in new_ranks(2).run("one_calls_another_collective"):
        assert "rank 0 called all_reduce (sum) of 1 float32" in error
        assert "rank 1 called barrier" in error


def test_a_rank_that_stalls_is_named_after_the_timeout(new_ranks):
    error, _ = new_ranks(2, timeout=0.2).run("one_stalls")
    assert "timed out after 0.2 s waiting for rank 1" in error


def test_torchs_own_call_sets_the_timeout(new_ranks):
    error, _ = new_ranks(2).run("features.shortened_timeout")
    assert "timed out after 0.2 s waiting for rank 1" in error


@pytest.mark.parametrize(("name_all", "names"), [(False, "rank 2"), (True, "rank 2, rank 3")])
def test_a_monitored_barrier_names_who_is_missing(new_ranks, name_all, names):
    errors = new_ranks(4).run("features.some_miss_a_monitored_barrier", name_all)
    assert errors[:2] == [f"rdmacm: {names} did not reach monitored_barrier in 3 s"] * 2


@pytest.mark.parametrize("transport", ["shm", "iwarp", "ib", "roce"])
def test_a_dead_process_is_noticed_while_nothing_is_sent_to_it(new_ranks, transport):
    ranks = new_ranks(2, timeout=25, RDMACM_ADDRESS=transport + "://127.0.27.1{rank}")
    assert "lost rank 1" in ranks.run("one_dies_while_all_is_quiet")[0]


@pytest.mark.parametrize("count", [1, 4 << 20])
def test_a_worker_that_just_exits_delivers_what_it_sent(new_ranks, count):
    ranks = new_ranks(2, RDMACM_RECEIVE_LIMIT="1MiB", RDMACM_LINGER="60")
    assert ranks.run("send_and_exit", count) == ["died", None]


def test_destroying_waits_for_stalled_ranks_all_at_once(new_ranks):
    ranks = new_ranks(5, RDMACM_LINGER="2", RDMACM_TRANSPORTS="iwarp")
    ranks.check("prepare_model")
    pids = [process.pid for process in ranks.processes]
    assert 2 <= ranks.run("destroy_while_the_others_are_paused", pids)[0] < 4 * 2


def test_ranks_join_over_what_a_dead_job_left_in_the_store(new_ranks, tmp_path):
    new_ranks(3).check("join_over_old_cards", str(tmp_path / "old"))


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


@pytest.mark.parametrize("variables", [{}, {"RDMACM_SECRET": "s" * 32}])
def test_only_those_with_the_secret_join(new_ranks, tmp_path, variables):
    new_ranks(2, **variables).check("a_stranger_calls", str(tmp_path / "second"))


def test_ranks_with_different_secrets_say_so(new_ranks):
    assert "secret" in new_ranks(2).run("join_with_a_secret_each")[0]


def test_ranks_of_one_host_share_memory(new_ranks):
    assert all("shm" in transports for transports in new_ranks(2).run("transports"))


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
