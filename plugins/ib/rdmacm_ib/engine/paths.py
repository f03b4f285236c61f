"""Between `AhAttr` and the engine's `struct ib_path`."""

import struct

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.verbs import AhAttr

_PATH = struct.Struct("=16sIHBBBB?x")

NO_PATH = bytes(_PATH.size)


def pack_path(attr: AhAttr, port_count: int) -> bytes:
    if not 1 <= attr.port_num <= port_count:
        raise InvalidArgument(f"the adapter has {port_count} port(s), and no port {attr.port_num}")
    if len(attr.dgid) != 16 or attr.sl >> 4 or attr.flow_label >> 20:
        raise InvalidArgument(f"the GID, SL or flow label is out of range in {attr}")
    try:
        return _PATH.pack(
            attr.dgid,
            attr.flow_label,
            attr.dlid,
            attr.port_num,
            attr.sl,
            attr.traffic_class,
            attr.hop_limit,
            attr.is_global,
        )
    except struct.error as error:
        raise InvalidArgument(f"a field is out of range in {attr}: {error}") from None


def unpack_path(packed: bytes) -> AhAttr:
    gid, flow_label, lid, port, sl, traffic_class, hop_limit, is_global = _PATH.unpack(packed)
    return AhAttr(gid, is_global, 0, flow_label, hop_limit, traffic_class, lid, sl, 0, 0, port)
