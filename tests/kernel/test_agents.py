"""Agents and tensors on the stand-in's adapters, and into its GPU."""

import numpy as np
import pytest

import rdmacm_core as rdma
from rdmacm_core.tensors import Publisher, Subscriber
from tests.kernel.fakes import on
from tests.support.agents import PATIENCE, URL, fetch


@on("mlx5-ib", "cxgb4")
def test_versions_are_pulled_and_a_revoked_handle_fails_alone(adapter):
    with rdma.Agent(adapter.new_config()) as owner, rdma.Agent() as reader:
        publisher, into = Publisher(owner), {"w": np.zeros(100_000), "strided": np.zeros(8)[::2]}
        subscriber = Subscriber(reader, publisher.handle)
        for version in range(1, 5):
            publisher.publish(
                {name: np.full(each.shape, version, float) for name, each in into.items()}
            )
            assert subscriber.pull(into, timeout=PATIENCE) == version
            assert all((each == version).all() for each in into.values())
            handle = owner.share(owner.register(b"abc", "r"))
            assert fetch(reader, handle) == b"abc"
            owner.revoke(handle)
            with pytest.raises(rdma.InvalidArgument):
                fetch(reader, handle)
        assert reader.stats.dials == 1


@on("mlx5-ib")
@pytest.mark.parametrize("direct", [True, False], ids=["adapter", "soft"])
def test_gpu_memory_is_filled_directly_where_the_path_reaches_it(gpu, adapter, monkeypatch, direct):
    """An array over the GPU's bytes poses as a CUDA tensor, which the CPU build of torch lacks."""
    array = "rdmacm_core.tensors.arrays._NumpyArray"
    monkeypatch.setattr(f"{array}.on_gpu", True)
    monkeypatch.setattr(f"{array}.buffer", lambda self: gpu.array(self.nbytes))
    copies = []
    monkeypatch.setattr(f"{array}.load", lambda self, memory: copies.append(bytes(memory)))
    where = adapter.new_config() if direct else f"{URL}?backend=soft"
    with rdma.Agent(where) as owner, rdma.Agent() as reader:
        publisher, weight = Publisher(owner), np.arange(1.0, 1001.0)
        publisher.publish({"w": weight})
        Subscriber(reader, publisher.handle).pull({"w": np.zeros(1000)}, timeout=PATIENCE)
    assert (gpu.memory[: weight.nbytes] == weight.tobytes()) == direct
    assert copies == [weight.tobytes()] * (not direct)
