import errno
import pickle

import pytest

import rdmacm_core as rdma

EXPORTS = [getattr(rdma, name) for name in rdma.__all__]
ERRORS = [each for each in EXPORTS if isinstance(each, type) and issubclass(each, OSError)]


@pytest.mark.parametrize("kind", ERRORS)
def test_an_error_survives_repr_and_pickle(kind):
    first = kind("why", errno.EPIPE)
    for error in (
        first,
        kind(message="why", code=errno.EPIPE),
        eval(repr(first), {kind.__name__: kind}),
        pickle.loads(pickle.dumps(first)),
    ):
        assert (type(error), error.errno, str(error)) == (kind, errno.EPIPE, "why")


def test_an_errno_may_be_missing_but_not_text():
    assert rdma.Timeout("why").errno == errno.ETIMEDOUT
    with pytest.raises(TypeError, match="must be a number"):
        rdma.RdmaOSError(errno.EPIPE, "why")
