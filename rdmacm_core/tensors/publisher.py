"""The side that has the model.

No version is ever read torn, because a snapshot is written only while it has no share: its old one
has been revoked, and its new one is not yet made. Nothing here runs on a reader's behalf.
"""

import threading
import time
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Self

from rdmacm_core.agent.agent import BaseAgent
from rdmacm_core.agent.handle import Handle
from rdmacm_core.endpoint.memory import Region
from rdmacm_core.errors import InvalidArgument, InvalidState
from rdmacm_core.tensors import formats
from rdmacm_core.tensors.arrays import Array
from rdmacm_core.tensors.formats import Board, Entry, Listing, Manifest
from rdmacm_core.tensors.parts import Part, parts_of
from rdmacm_core.tensors.retention import Retention

MAX_SNAPSHOTS = 64


class _Snapshot(NamedTuple):
    memory: memoryview
    region: Region
    handle: Handle
    listing: Listing


class Publisher:
    """Offers versions of a model through an agent, until it or the agent is closed.

    It keeps two copies of the model in host memory, and up to `snapshots` while readers are slow.
    """

    def __init__(self, agent: BaseAgent[Any], *, snapshots: int = 4) -> None:
        if not (isinstance(snapshots, int) and 2 <= snapshots <= MAX_SNAPSHOTS):
            raise InvalidArgument(f"snapshots must be from 2 to {MAX_SNAPSHOTS}, not {snapshots!r}")
        self._agent = agent
        self._lock = threading.RLock()
        self._version = 0
        self._snapshots: dict[int, _Snapshot] = {}
        self._retention = Retention(snapshots)
        self._claims = bytearray(formats.CLAIM.size * formats.CLAIM_CELLS)
        self._regions = [agent.register(self._claims, "w")]
        self._claims_handle = agent.share(self._regions[0]).to_bytes().hex()
        self._board = memoryview(bytearray(formats.board_size(snapshots, self._claims_handle)))
        self._write_board()
        self._regions.append(agent.register(self._board, "r"))
        self._handle = agent.share(self._regions[1])

    @property
    def handle(self) -> Handle:
        """All that a `Subscriber` needs. It is the same for every version."""
        return self._handle

    @property
    def version(self) -> int:
        """The newest version, or 0 before the first."""
        return self._version

    def publish(self, tensors: Mapping[str, Any], *, version: int | None = None) -> int:
        """Copy the tensors, make them the newest version, and return its number.

        They are torch tensors, DTensors, numpy arrays or `Shard`s, and may be changed on return.
        `version` must be above the last, and is the next by default. Raises `TypeError` or
        `InvalidArgument`, with its name, for a tensor that is unfit. The last version then stays.
        """
        manifest, arrays, end = _lay_out(parts_of(tensors))
        encoded = formats.encode_manifest(manifest)
        with self._lock:
            if not self._regions:
                raise InvalidState("the publisher is closed")
            version = self._version + 1 if version is None else version
            if not (isinstance(version, int) and self._version < version <= formats.MAX_VERSION):
                raise InvalidArgument(f"version must be above {self._version}, not {version!r}")
            memory, region = self._make_room(end + len(encoded))
            try:
                for offset, array in arrays:
                    array.save(memory[offset : offset + array.nbytes])
                memory[end:] = encoded
                handle = self._agent.share(region)
            except BaseException:
                region.close()
                raise
            listing = Listing(handle.to_bytes().hex(), len(encoded), formats.digest(encoded).hex())
            self._version = version
            self._snapshots[version] = _Snapshot(memory, region, handle, listing)
            self._write_board()
            return version

    def close(self) -> None:
        """Withdraw all versions and free their memory. Pulls that are under way raise."""
        with self._lock:
            while self._regions:
                self._regions.pop().close()
            while self._snapshots:
                self._snapshots.popitem()[1].region.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _make_room(self, size: int) -> tuple[memoryview, Region]:
        """Registered memory that no reader can reach."""
        version = self._retention.choose(self._snapshots, bytes(self._claims), time.monotonic())
        if version is not None:
            old = self._snapshots.pop(version)
            self._write_board()  # First, so that a reader who fails can see why.
            self._agent.revoke(old.handle)
            if len(old.memory) == size:
                return old.memory, old.region
            old.region.close()
        memory = formats.allocate(size)
        return memory, self._agent.register(memory, "r")

    def _write_board(self) -> None:
        listings = {version: each.listing for version, each in self._snapshots.items()}
        encoded = formats.encode_board(Board(self._claims_handle, listings))
        self._board[: len(encoded)] = encoded


def _lay_out(parts: dict[str, Part]) -> tuple[Manifest, list[tuple[int, Array]], int]:
    """The manifest, each distinct array with its offset, and where they end."""
    manifest, end = {}, 0
    placed: dict[Hashable, tuple[int, Array]] = {}
    for name, (array, shape, box) in parts.items():
        offset = 0
        if box is not None:
            offset, _ = placed.setdefault(array.identity, (end, array))
            end = max(end, formats.aligned(offset + array.nbytes))
        manifest[name] = Entry(array.dtype, shape, box, offset)
    return manifest, list(placed.values()), end
