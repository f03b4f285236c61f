from typing import Any

from cffi import FFI

# native/calls.h has the C types.
class _Lib:
    ENDED_NOT: int
    ENDED_LOCALLY: int
    ENDED_BY_PEER: int
    ENDED_IN_MESSAGE: int
    ENDED_SOCKET_ERROR: int
    ENDED_TERMINATE_SENT: int
    ENDED_TERMINATE_RECEIVED: int
    READY_NONE: int
    READY_WRITE: int
    READY_READ: int
    READY_SEND: int
    def iwarp_init(self, api: Any, /) -> bool: ...
    def iwarp_create(self) -> Any: ...
    def iwarp_put(self, engine: Any, /) -> None: ...
    def iwarp_start(self, qp: Any, fd: int, terms: Any, flow: Any, /) -> int: ...
    def iwarp_nudge(self, qp: Any, /) -> bool: ...
    def iwarp_ending(self, qp: Any, /) -> int: ...
    def iwarp_trace_segment(
        self, flow: Any, side: int, flags: int, data: bytes, size: int, /
    ) -> None: ...
    def crc32c_methods(self) -> int: ...
    def crc32c_by(self, method: int, data: Any, size: int, /) -> int: ...

ffi: FFI
lib: _Lib
