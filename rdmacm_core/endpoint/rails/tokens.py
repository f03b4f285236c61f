"""Region tokens that are good on every rail.

A key belongs to one device, and rails come and go. So a token has a random handle in place of a
key, and an offset in place of an address. The peer asks on each rail what the handle means there.
"""

import secrets
from weakref import WeakKeyDictionary, WeakValueDictionary

from rdmacm_core.endpoint.memory import Region, Registration, RemoteRegion
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.endpoint.rails.frames import Key
from rdmacm_core.runtime.service import service

# For the whole process, so that a Domain's region has one token on all its connections.
_handles: WeakKeyDictionary[Registration, int] = WeakKeyDictionary()
_exported: WeakValueDictionary[int, Registration] = WeakValueDictionary()


def export(region: Region) -> RemoteRegion:
    registration = region._registration
    with service.lock:
        while registration not in _handles:
            if (handle := secrets.randbits(32)) not in _exported:
                _exported[handle], _handles[registration] = registration, handle
        return RemoteRegion(region._offset, _handles[registration], len(region))


def key_on(rail: Rail, handle: int) -> Key:
    """Raises `RdmaOSError` if the rail's device cannot register the region."""
    registration = _exported.get(handle)
    if not registration or registration.owner not in rail.owners or registration.memory is None:
        return Key(handle)
    memory, access = registration.on(rail.pd), registration.access
    return Key(handle, memory.rkey, memory.address, memory.length, "r" in access, "w" in access)
