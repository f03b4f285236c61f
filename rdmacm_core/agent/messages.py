"""What agents say on a connection. Only the one that dialled starts transfers on it.

The dialler says HELLO at once and every so often, and the owner answers each with its clock. A
notice is the `notify` of a transfer.
"""

import struct

from rdmacm_core.agent.contact import ID_SIZE

HELLO = struct.Struct(f"!c{ID_SIZE}s")
"""The kind, and the dialler's id."""
CLOCK = struct.Struct("!d")
"""The owner's `time.monotonic()`."""

HELLO_KIND = b"H"
NOTICE_KIND = b"N"

MAX_NOTICE = 1 << 16
MAX_MESSAGE = len(NOTICE_KIND) + MAX_NOTICE
