"""What carries an adapter's packets, and the link of a subnet on this machine."""

import errno
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rdmacm_core.errors import RdmaOSError
from rdmacm_ib.engine._native import ffi, lib

_LONGEST_FOLDER = 107 - len("/0000")  # What a Unix socket's address has room for.


@dataclass(frozen=True, slots=True, kw_only=True)
class Port:
    """What a subnet manager would tell a port. An adapter's ports are numbered from 1."""

    gid: bytes
    """The port's global address, of 16 bytes."""
    lid: int = 0
    """Its address within the subnet, or 0 on Ethernet."""
    pkeys: Sequence[int] = (0xFFFF,)
    """Up to 128. The top bit marks a full member; two limited members cannot talk."""
    mtu: int = 4096
    """The longest datagram, in bytes. A connected QP has its own `path_mtu`."""


def engine_api() -> Any:
    """The `const struct ib_engine_api *` of native/link.h, for a link in another extension."""
    return ffi.cast("void *", lib.ib_engine_api())


class Link(ABC):
    """An adapter opens its link for its first user, and closes it after its last."""

    @abstractmethod
    def open(self, ports: Sequence[Port]) -> Any:
        """Claim the ports' addresses and return a new `struct ib_link *` as a cffi `void *`.

        The engine owns it from then on, and frees it before it calls `closed`.
        """

    def closed(self) -> None:  # noqa: B027 - most links have nothing more to undo
        """Undo whatever else `open` did."""

    def join(self, gid: bytes) -> None:  # noqa: B027 - a link may deliver all groups anyway
        """Start receiving a multicast group: its first QP is being attached."""

    def leave(self, gid: bytes) -> None:  # noqa: B027
        """The group's last QP has been detached."""


class LocalLink(Link):
    """Whole IB packets, LRH to VCRC, between Unix datagram sockets in one folder.

    Each port is a socket named by its LID in four hex digits, such as `002a`; other files are
    left alone. The caller must own its LIDs, because a socket that is already there is replaced.
    A packet for a multicast LID goes to every socket, and adapters sort it by its GID.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bound: list[Path] = []

    def open(self, ports: Sequence[Port]) -> Any:
        folder = os.fsencode(self._folder)
        if len(folder) > _LONGEST_FOLDER:
            raise RdmaOSError(
                f"the subnet's folder {str(self._folder)!r} has a name of more than "
                f"{_LONGEST_FOLDER} bytes, which is too long for a socket's address",
                errno.ENAMETOOLONG,
            )
        with ExitStack() as stack:
            stack.callback(self.closed)
            try:
                sockets = [self._bind(port.lid, stack) for port in ports]
            except OSError as error:
                raise RdmaOSError(
                    f"cannot open a port in {str(self._folder)!r}: {error.strerror}", error.errno
                ) from error
            link = lib.ib_local_link_new(folder, [each.fileno() for each in sockets], len(sockets))
            if not link:
                raise MemoryError
            stack.pop_all()
        for each in sockets:
            each.detach()
        return ffi.cast("void *", link)

    def _bind(self, lid: int, stack: ExitStack) -> socket.socket:
        path = self._folder / f"{lid:04x}"
        receiver = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        path.unlink(missing_ok=True)
        receiver.bind(os.fsencode(path))
        self._bound.append(path)
        return receiver

    def closed(self) -> None:
        while self._bound:
            with suppress(OSError):
                self._bound.pop().unlink()
