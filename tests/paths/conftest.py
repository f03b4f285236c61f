from tests.endpoint.conftest import ends, python
from tests.kernel.fakes import host, standin

__all__ = ["ends", "host", "python", "standin"]
