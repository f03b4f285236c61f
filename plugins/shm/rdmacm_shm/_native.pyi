from typing import Any, Protocol

from cffi import FFI

# native/calls.h has the C types.
class _Ending(Protocol):
    by_peer: bool
    fault: int

class _Lib:
    FAULT_LOCAL: int
    FAULT_KEY: int
    FAULT_BOUNDS: int
    FAULT_ACCESS: int
    FAULT_NO_RECEIVE: int
    FAULT_TOO_LONG: int
    FAULT_TOO_MANY_READS: int
    FAULT_CORRUPT: int
    EVENT_ENDED: int
    def shm_init(self, api: Any, /) -> bool: ...
    def shm_create(self) -> Any: ...
    def shm_put(self, engine: Any, /) -> None: ...
    def shm_open_ring(self, qp: Any, /) -> int: ...
    def shm_start(self, qp: Any, socket: int, peers_ring: int, ird: int, ord: int, /) -> int: ...
    def shm_trim(self, qp: Any, /) -> bool: ...
    def shm_ending(self, qp: Any, /) -> _Ending: ...

ffi: FFI
lib: _Lib
