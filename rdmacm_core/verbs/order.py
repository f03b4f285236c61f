"""Only an array in C order has the same bytes for the same values at both ends."""

from collections.abc import Sequence

from rdmacm_core.errors import InvalidArgument

STRIDED = "the buffer is strided; make it contiguous first, as numpy.ascontiguousarray does"
FORTRAN = (
    "the buffer is in Fortran order, as a.T is, so its values would arrive shuffled; pass "
    "numpy.ascontiguousarray(a) or tensor.contiguous(), or a.T for its bytes as they lie"
)


def require_c_order(shape: Sequence[int], strides: Sequence[int], item_size: int) -> None:
    """Raise `InvalidArgument` unless an array's items lie back to back, the last index fastest."""

    def lie_in_order(step: int) -> bool:
        expected = item_size
        for extent, stride in zip(shape[::step], strides[::step], strict=True):
            if extent != 1 and stride != expected:
                return False
            expected *= extent
        return True

    if all(shape) and not lie_in_order(-1):
        raise InvalidArgument(FORTRAN if lie_in_order(1) else STRIDED)
