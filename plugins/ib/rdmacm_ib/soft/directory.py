"""The folder that takes the place of a subnet manager's database.

    ROOT/NAME/002a                a port's socket, named by its LID
    ROOT/NAME/adapters/GUID       what the adapter is, as JSON
    ROOT/NAME/adapters/GUID.bell  a FIFO that its process holds open
    ROOT/NAME/claims/KEY          who has bound a service id, or owns an IP address

An adapter is alive while its bell has a reader, so what a killed process leaves counts for
nothing, and the next to join sweeps it away. Writers take turns by a lock on ROOT, and replace
whole files, so readers need no lock. Nobody sleeps on the lock, since we hold the service's.
"""

import errno
import fcntl
import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from rdmacm_core import RdmaOSError
from rdmacm_core.transport import service

_LID_BLOCKS = 0xC000 // 4 - 1  # Each adapter gets four unicast LIDs, and LID 0 is reserved.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.5


class Member(NamedTuple):
    """An adapter as the subnet administrator sees it."""

    guid: int
    name: str | None
    pid: int
    prefix: int
    lid: int
    """That of port 1. The others follow it."""
    ports: int
    mtu: int
    rate: int
    pkeys: list[int]
    down: list[int]

    def gid(self, port: int) -> bytes:
        return (self.prefix << 64 | self.guid + port).to_bytes(16)

    def port_of(self, gid: bytes) -> int | None:
        return gid[15] if 1 <= gid[15] <= self.ports and self.gid(gid[15]) == gid else None

    @property
    def active_ports(self) -> list[int]:
        return [port for port in range(1, self.ports + 1) if port not in self.down]

    @property
    def title(self) -> str:
        return f"adapter {self.name!r}" if self.name else f"the adapter of process {self.pid}"


class Claim(NamedTuple):
    guid: int
    host: str
    pkeys: list[int]
    """The partitions in which the claimant listens."""


def guid_of(gid: bytes) -> int:
    return int.from_bytes(gid[8:15]) << 8


def lid_block(number: int) -> int:
    return 4 * (1 + number % _LID_BLOCKS)


def root_folder() -> str:
    # Not TMPDIR or XDG_RUNTIME_DIR, which differ between one user's shells, services and jobs.
    return os.path.abspath(os.environ.get("RDMACM_IB_DIR") or f"/tmp/rdmacm-ib-{os.geteuid()}")


def check_private(root: str) -> None:
    """Raise if the folder is there and is not ours alone."""
    try:
        status = os.lstat(root)
    except FileNotFoundError:
        return
    except OSError as error:
        raise _unusable(root, error) from error
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise RdmaOSError(
            f"{root!r} must be a folder that only you can use (mode 700); "
            "change that, or name another in RDMACM_IB_DIR",
            errno.EACCES,
        )


class Directory:
    def __init__(self, root: str, name: str) -> None:
        self.root = root
        self.folder = f"{root}/{name}"
        self._adapters = f"{self.folder}/adapters"
        self._claims = f"{self.folder}/claims"

    def member(self, guid: int) -> Member | None:
        """The adapter, if it is alive."""
        fields = _read(self._record(guid)) if self._is_alive(guid) else None
        return Member(*fields) if fields else None

    def claims(self, key: str) -> list[Claim]:
        """Those of adapters that are alive."""
        claims = (Claim(*fields) for fields in _read(f"{self._claims}/{key}") or ())
        return [claim for claim in claims if self._is_alive(claim.guid)]

    def open_bell(self, guid: int) -> int | None:
        """The writing end, which polls as an error once the adapter is gone. None if it is."""
        try:
            return os.open(f"{self._record(guid)}.bell", os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno in (errno.ENXIO, errno.ENOENT):
                return None
            raise _unusable(self.root, error) from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold this around all calls below. It turns failures of the file system into ours.

        It raises EBUSY at once if another process has the lock.
        """
        try:
            with suppress(FileExistsError):
                os.mkdir(self.root, 0o700)
            check_private(self.root)
            lock = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
            try:
                self._take(lock)
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # A child of fork may share the descriptor.
                os.close(lock)
        except RdmaOSError:
            raise
        except OSError as error:
            raise _unusable(self.root, error) from error

    def when_free(self, clean_up: Callable[[], object], pause: float = _FIRST_PAUSE) -> None:
        """Run `clean_up` with the lock, now or as soon as that is free.

        If it fails, what it would have removed lapses when its adapter leaves the subnet.
        """
        try:
            with self.locked():
                clean_up()
        except RdmaOSError as error:
            if error.errno == errno.EBUSY:
                longer = min(2 * pause, _LONGEST_PAUSE)
                service.call_later(pause, lambda: self.when_free(clean_up, longer))

    def join(self, wanted: Member) -> tuple[Member, int]:
        """Enter an adapter, with other LIDs if its own are taken. Returns it and its bell."""
        for folder in (self.folder, self._adapters, self._claims):
            with suppress(FileExistsError):
                os.mkdir(folder, 0o700)
        members = self._sweep()
        for other in members:
            if other.guid == wanted.guid:
                raise RdmaOSError(
                    f"{other.title} is already on the subnet, in process {other.pid}; "
                    "give each process its own ib.adapter",
                    errno.EADDRINUSE,
                )
        taken = {other.lid for other in members}
        blocks = (lid_block(wanted.lid // 4 - 1 + step) for step in range(_LID_BLOCKS))
        lid = next((lid for lid in blocks if lid not in taken), None)
        if lid is None:
            raise RdmaOSError("every LID of the subnet is taken", errno.ENOSPC)
        member = wanted._replace(lid=lid)
        self.update(member)
        os.mkfifo(bell := f"{self._record(member.guid)}.bell", 0o600)
        return member, os.open(bell, os.O_RDWR | os.O_NONBLOCK)

    def tidy(self) -> None:
        """Remove what has lost its owner, and the subnet itself when nobody is left."""
        if not self._sweep():
            for folder in (self._adapters, self._claims, self.folder):
                with suppress(OSError):
                    os.rmdir(folder)

    def update(self, member: Member) -> None:
        _write(self._record(member.guid), member)

    def set_claims(self, key: str, claims: list[Claim]) -> None:
        if claims:
            _write(f"{self._claims}/{key}", claims)
        else:
            _remove(f"{self._claims}/{key}")

    def ring_all(self) -> None:
        """Have every adapter look at the ports again, as a subnet manager's trap would."""
        for guid in self._guids():
            if (bell := self.open_bell(guid)) is not None:
                with suppress(BlockingIOError, BrokenPipeError):
                    os.write(bell, b"\0")
                os.close(bell)

    def _sweep(self) -> list[Member]:
        """Remove the dead, and return the living."""
        living, dead = [], []
        for guid in self._guids():
            if member := self.member(guid):
                living.append(member)
            else:
                dead.append(guid)
        if dead:
            for key in os.listdir(self._claims):
                self.set_claims(key, [] if key.endswith(".new") else self.claims(key))
            in_use = {f"{each.lid + port:04x}" for each in living for port in range(each.ports)}
            for name in set(os.listdir(self.folder)) - in_use:
                if stat.S_ISSOCK(os.lstat(path := f"{self.folder}/{name}").st_mode):
                    _remove(path)
        for guid in dead:
            for suffix in ("", ".new", ".bell"):
                _remove(self._record(guid) + suffix)
        return living

    def _guids(self) -> set[int]:
        names = (name.partition(".")[0] for name in os.listdir(self._adapters))
        return {int(name, 16) for name in names if len(name) == 16 and name.isalnum()}

    def _record(self, guid: int) -> str:
        return f"{self._adapters}/{guid:016x}"

    def _is_alive(self, guid: int) -> bool:
        if (bell := self.open_bell(guid)) is not None:
            os.close(bell)
        return bell is not None

    def _take(self, lock: int) -> None:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            # Others hold it for microseconds, so a user sees this only if one has been stopped.
            why = f"a stopped process holds a lock on {self.root!r}"
            raise RdmaOSError(why, errno.EBUSY) from None


def _read(path: str) -> Any:
    try:
        with open(path, "rb", buffering=0) as file:
            return json.loads(file.read())
    except (FileNotFoundError, ValueError):
        return None
    except OSError as error:
        raise _unusable(path, error) from error


def _write(path: str, value: object) -> None:
    with open(f"{path}.new", "w") as file:
        json.dump(value, file)
    os.replace(f"{path}.new", path)


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _unusable(path: str, error: OSError) -> RdmaOSError:
    return RdmaOSError(f"cannot use the soft subnet in {path!r}: {error.strerror}", error.errno)
