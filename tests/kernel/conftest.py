from tests.kernel.fakes import host, standin_library

__all__ = ["host", "standin_library"]
