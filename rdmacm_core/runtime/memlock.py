"""How much memory this process may lock, which is what an adapter's regions and queues take."""

import resource
from pathlib import Path

_CAP_IPC_LOCK = 1 << 14


def memlock_limit() -> int | None:
    """The limit in bytes, or None if there is none or CAP_IPC_LOCK lifts it."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY or _may_lock_freely() else limit


def _may_lock_freely() -> bool:
    try:
        status, users = Path("/proc/self/status").read_bytes(), Path("/proc/self/uid_map")
        # The capability counts only in the first user namespace, which maps every id.
        first = not users.exists() or b"4294967295" in users.read_bytes()
    except OSError:
        return False
    return first and bool(int(status.partition(b"\nCapEff:")[2].split()[0], 16) & _CAP_IPC_LOCK)
