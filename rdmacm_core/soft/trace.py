"""RDMACM_TRACE=FILE: every soft backend appends its packets to that pcapng file."""

import functools
import os
from typing import Any, Literal

from rdmacm_core.errors import ConfigError
from rdmacm_core.soft._native import ffi, lib


def tracing() -> bool:
    """Read RDMACM_TRACE again, and say whether it is set."""
    path = os.environ.get("RDMACM_TRACE")
    lib.soft_trace_to(_checked(path.replace("{pid}", str(os.getpid()))) if path else ffi.NULL)
    return bool(path)


def trace_packet(link: Literal["ip", "infiniband"], packet: bytes) -> None:
    """Record a packet that Python sent or received, from its IP header or LRH on."""
    if tracing():
        lib.soft_trace_packet(link == "infiniband", packet, len(packet))


@functools.cache  # Never evicted: an engine may be using any path that C was given.
def _checked(path: str) -> Any:
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600))
    except OSError as error:
        raise ConfigError(f"RDMACM_TRACE: cannot write {path!r}: {error.strerror}") from error
    return ffi.new("char[]", os.fsencode(os.path.abspath(path)))
