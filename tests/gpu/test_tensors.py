"""CUDA tensors, published and pulled (`make test-gpu`).

Soft iWARP cannot reach a GPU, so there they go through host memory. To try the direct way as well,
set RDMACM_TEST_ADAPTER to a URL on an adapter of this host, such as "roce://10.0.0.1:0".
"""

import os

import pytest

from rdmacm_core.tensors import Publisher, Subscriber
from tests.support.agents import PATIENCE, URL, agents  # noqa: F401

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "url", [URL, os.environ.get("RDMACM_TEST_ADAPTER")], ids=["soft", "adapter"]
)
def test_cuda_tensors_arrive_whole_behind_the_kernels_that_were_launched(agents, url):  # noqa: F811
    torch = pytest.importorskip("torch", reason="needs a CUDA build of torch")
    if not torch.cuda.is_available():
        pytest.skip(f"torch {torch.__version__} finds no GPU")
    if not url:
        pytest.skip("RDMACM_TEST_ADAPTER is not set")

    def new_model():
        weight = torch.zeros(4096, 4096, device="cuda", dtype=torch.bfloat16)
        return {
            "embedding": weight,
            "head": weight,
            "strided": torch.zeros(3, 5, device="cuda").T,
            "scalar": torch.zeros((), device="cuda"),
            "on the host": torch.zeros(7),
        }

    theirs, ours, publisher = new_model(), new_model(), Publisher(agents(url))
    subscriber = Subscriber(agents(url), publisher.handle)
    for version in 1, 2, 3:
        for name in theirs:
            theirs[name].normal_()
            ours[name].normal_()
        publisher.publish(theirs)
        assert subscriber.pull(ours, timeout=PATIENCE) == version
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
