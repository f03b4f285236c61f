from tests.kernel.fakes import adapter, host, standin

__all__ = ["adapter", "host", "standin"]
