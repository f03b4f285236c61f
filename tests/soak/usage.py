"""What a process holds at rest, and whether that grows."""

import ctypes
import os
import sys

from rdmacm_core.testing.processes import holdings

# What may be gained after the first round. Resident memory is coarse, since malloc keeps what
# other threads have freed; the next two count only what is in use, and leave room for the IB CM's
# record of the last two minutes' requests.
ALLOWANCE = {"resident KiB": 16384, "heap KiB": 2048, "objects": 10000, "fds": 0, "threads": 0}


class Mallinfo(ctypes.Structure):
    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _names.split())


def measure():
    sample = {}
    sys._clear_type_cache()  # It keeps thousands of attribute names alive.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallinfo2"):  # glibc 2.33 and later.
        libc.malloc_trim(0)
        libc.mallinfo2.restype = Mallinfo
        heap = libc.mallinfo2()
        sample["heap KiB"] = (heap.uordblks + heap.hblkhd) // 1024
    with open("/proc/self/statm") as statm:
        sample["resident KiB"] = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 1024
    held = holdings()
    threads = sum(line.startswith("thread") for line in held)
    counts = {"objects": sys.getallocatedblocks(), "fds": len(held) - threads, "threads": threads}
    return sample | counts | {"held": held}


def growth(samples):
    """A leak shows in every later sample, and something that is only slow to end does not."""
    first, last = samples[0], samples[-1]
    for name, values in _series(samples).items():
        if min(values[-2:]) - values[0] > ALLOWANCE[name]:
            gained = "" if ALLOWANCE[name] else f", with {sorted(last['held'] - first['held'])}"
            yield f"{name} grew: {values}{gained}"


def describe(samples):
    return "; ".join(f"{name} {values}" for name, values in _series(samples).items())


def _series(samples):
    return {
        name: [sample[name] for sample in samples]
        for name in ALLOWANCE
        if samples and name in samples[0]
    }
