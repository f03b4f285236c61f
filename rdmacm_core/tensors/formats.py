"""What a publisher lays out in memory for its subscribers.

- The *board* lists the versions that can be read. It is rewritten in place, so it has a digest.
- A *snapshot* holds one version: its tensors, and behind them the *manifest* that describes them.
- A *claim* is a cell in which a subscriber says which versions it would like to be kept.
"""

import hashlib
import mmap
import struct
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.tensors import boxes

MAX_BOARD = 1 << 20
MAX_MANIFEST = 64 << 20
MAX_VERSION = (1 << 62) - 1
CLAIM = struct.Struct("!3Q")
"""The version being read, one that is yet to come, and a count that shows the reader's progress."""
CLAIM_CELLS = 1024

_ALIGNMENT = 64
_MAGIC = b"RMB1"
_HEADER = struct.Struct("!4s16sI")  # Magic, and the digest and length of the JSON that follows.
_ROOM_FOR_NUMBERS = 128

_Count = Annotated[int, Field(ge=0, le=MAX_VERSION)]


class Entry(NamedTuple):
    """One tensor of a manifest. Tied tensors have one offset."""

    dtype: str
    shape: tuple[_Count, ...]
    box: tuple[tuple[_Count, _Count], ...] | None
    offset: _Count


Manifest = dict[str, Entry]


class Listing(NamedTuple):
    """One snapshot on the board. Handles and digests are in hex."""

    handle: str
    manifest_size: Annotated[int, Field(gt=0, le=MAX_MANIFEST)]
    manifest_digest: str


class Board(NamedTuple):
    claims: str
    versions: dict[_Count, Listing]


_MANIFEST, _BOARD = TypeAdapter(Manifest), TypeAdapter(Board)


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def allocate(size: int) -> memoryview:
    """Memory that starts on a page, and goes back to the system when it is dropped."""
    return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))


def encode_manifest(manifest: Manifest) -> bytes:
    encoded = _MANIFEST.dump_json(manifest)
    if len(encoded) > MAX_MANIFEST:
        raise InvalidArgument(f"the tensors' names and shapes take more than {MAX_MANIFEST} bytes")
    return encoded


def decode_manifest(data: bytes) -> Manifest:
    try:
        manifest = _MANIFEST.validate_json(data)
    except ValidationError:
        raise InvalidArgument("the publisher's list of tensors is malformed") from None
    for name, entry in manifest.items():
        if entry.box is not None and not boxes.lies_within(entry.box, entry.shape):
            raise InvalidArgument(f"the publisher's shard of tensor {name!r} lies outside it")
    return manifest


def board_size(snapshots: int, handle_in_hex: str) -> int:
    return _HEADER.size + (snapshots + 1) * (len(handle_in_hex) + _ROOM_FOR_NUMBERS)


def encode_board(board: Board) -> bytes:
    body = _BOARD.dump_json(board)
    return _HEADER.pack(_MAGIC, digest(body), len(body)) + body


def decode_board(data: bytes) -> Board | None:
    """None if it was read while it was being rewritten."""
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise not_a_publisher()
    _, expected, size = _HEADER.unpack_from(data)
    if digest(body := data[_HEADER.size :][:size]) != expected:
        return None
    try:
        return _BOARD.validate_json(body)
    except ValidationError:
        raise not_a_publisher() from None


def not_a_publisher() -> InvalidArgument:
    return InvalidArgument("the handle is not a Publisher's, or is that of another release")
