"""torch's tensors and DTensors."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import rdmacm_core as rdma
from rdmacm_core.tensors import Publisher, Subscriber
from tests.support.agents import PATIENCE, URL

pytestmark = pytest.mark.torch


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def sync(agents):
    publisher = Publisher(agents(URL))
    subscriber = Subscriber(agents(), publisher.handle)

    def sync(tensors, into):
        assert publisher.publish(tensors) == subscriber.pull(into, timeout=PATIENCE)

    return sync


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_arrives_flat_or_strided(torch, sync):
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    tensors, into, pairs = {}, {}, []
    for dtype in [
        each for each in dtypes if not str(each).startswith(("torch.qint", "torch.quint"))
    ]:
        for strided in False, True:
            bits = torch.randint(2 if dtype is torch.bool else 256, (3, 3 * dtype.itemsize)).byte()
            pairs.append((bits, torch.zeros_like(bits)))
            ours, theirs = (
                each.view(dtype).T if strided else each.view(dtype) for each in pairs[-1]
            )
            tensors[f"{dtype} {strided}"], into[f"{dtype} {strided}"] = ours, theirs
    sync(tensors, into)
    assert len(pairs) > 50 and all(torch.equal(*pair) for pair in pairs)


def test_views_scalars_and_parameters(torch, sync):
    wave = torch.randn(4, dtype=torch.complex64)
    tensors = {
        "plain": wave,
        "conjugate": wave.conj(),
        "negated": wave.conj().imag,
        "scalar": torch.tensor(3),
        "empty": torch.zeros(2, 0),
        "expanded": torch.arange(3).expand(2, 3),
        "one of many": torch.arange(10)[3::20],
        "parameter": torch.nn.Parameter(torch.ones(2, 3).T),
    }
    into = {name: torch.zeros(each.shape, dtype=each.dtype) for name, each in tensors.items()}
    into["plain"], into["one of many"] = into["plain"].conj(), torch.zeros(10, dtype=int)[3::20]
    into["parameter"] = torch.nn.Parameter(into["parameter"])
    with torch.inference_mode():
        into["scalar"], into["expanded"] = torch.tensor(0), torch.zeros(3, 2, dtype=int).T
    sync(tensors, into)
    assert [name for name in tensors if not torch.equal(into[name], tensors[name])] == []


def test_torch_and_numpy_name_dtypes_alike(torch, sync):
    into = {"w": np.zeros(3, ml_dtypes.bfloat16), "flag": np.array(False)}
    sync({"w": torch.tensor([1, 2, 3], dtype=torch.bfloat16), "flag": torch.tensor(True)}, into)
    assert (into["w"].tolist(), into["flag"]) == ([1, 2, 3], True)


def test_a_pull_follows_a_tensor_that_has_moved(torch, sync):
    model = torch.nn.Linear(2, 1, bias=False)
    for value, move in enumerate(
        [lambda: None, model.share_memory, lambda: model.double().float()]
    ):
        move()
        sync({"weight": torch.full((1, 2), float(value))}, model.state_dict())
        assert model.weight.tolist() == [[value, value]]


def test_autograd_learns_that_a_pull_has_changed_a_weight(torch, sync):
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * weight).sum()
    sync({"w": torch.zeros(2)}, {"w": weight})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_with_no_plain_memory_are_named(torch, sync):
    for odd in torch.ones(2, 2).to_sparse(), torch.ones(2, device="meta"):
        with pytest.raises(rdma.InvalidArgument, match="tensor 'odd'"):
            sync({"odd": odd}, {})


@pytest.mark.timeout(300)
def test_two_fsdp2_ranks_feed_one_whole_model_and_three_shards(tmp_path):
    command = [sys.executable, Path(__file__).with_name("ranks.py"), tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
