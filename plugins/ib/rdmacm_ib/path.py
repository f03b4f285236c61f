"""The subnet administrator's PathRecord: all that one end must know to reach another."""

import struct
from typing import NamedTuple

from rdmacm_core import InvalidArgument
from rdmacm_core.transport import Address
from rdmacm_core.verbs import AhAttr

_WIRE = struct.Struct("!Q16s16sHHIBBHHBBBB6x")
_EXACTLY = 2 << 6
"""The selector that an answer puts before its MTU, rate and packet life."""


class PathRecord(NamedTuple):
    """One path, seen from its source. It is the value of `Option.IB_PATH`.

    The fields are those of `ibv_path_record`. `dgid` and `dlid` address the far port, and `sgid`
    and `slid` ours. `pkey` is the partition and `sl` the service level. `flow_label`, `hop_limit`
    and `traffic_class` go into the global routing header. `qos_class` and `service_id` say what the
    path was asked for. `reversible` says that it also leads back, and the lowest `preference` is
    the best path.
    """

    dgid: bytes
    sgid: bytes
    dlid: int = 0
    slid: int = 0
    pkey: int = 0xFFFF
    mtu: int = 5
    """1 to 5 for 256 to 4096 bytes."""
    rate: int = 0
    """The code of `ibv_rate`."""
    sl: int = 0
    packet_life: int = 16
    """A packet lives for at most 4.096 us x 2**n."""
    flow_label: int = 0
    hop_limit: int = 0
    traffic_class: int = 0
    qos_class: int = 0
    service_id: int = 0
    reversible: bool = True
    preference: int = 0

    @classmethod
    def from_bytes(cls, data: bytes) -> "PathRecord":
        """Read the 64-byte wire form, which is also `struct ibv_path_record`."""
        if len(data) != _WIRE.size:
            raise InvalidArgument(f"a path record has {_WIRE.size} bytes, not {len(data)}")
        service_id, dgid, sgid, dlid, slid, flow, traffic_class, count, pkey, qos, *rest = (
            _WIRE.unpack(data)
        )
        mtu, rate, packet_life, preference = rest
        return cls(
            dgid=dgid,
            sgid=sgid,
            dlid=dlid,
            slid=slid,
            pkey=pkey,
            mtu=mtu & 0x3F,
            rate=rate & 0x3F,
            sl=qos & 0xF,
            packet_life=packet_life & 0x3F,
            flow_label=flow >> 8 & 0xFFFFF,
            hop_limit=flow & 0xFF,
            traffic_class=traffic_class,
            qos_class=qos >> 4,
            service_id=service_id,
            reversible=bool(count & 0x80),
            preference=preference,
        )

    def to_bytes(self) -> bytes:
        """Return the 64-byte wire form. Raises `InvalidArgument` if a field does not fit."""
        self.check()
        return _WIRE.pack(
            self.service_id,
            self.dgid,
            self.sgid,
            self.dlid,
            self.slid,
            self.flow_label << 8 | self.hop_limit,
            self.traffic_class,
            self.reversible << 7,
            self.pkey,
            self.qos_class << 4 | self.sl,
            _EXACTLY | self.mtu,
            _EXACTLY | self.rate,
            _EXACTLY | self.packet_life,
            self.preference,
        )

    def check(self) -> None:
        """Raise `InvalidArgument` for a field that does not fit its place on the wire."""
        if len(self.dgid) != 16 or len(self.sgid) != 16:
            raise InvalidArgument("the GIDs of a path record have 16 bytes each")
        if not 1 <= self.mtu <= 5:
            raise InvalidArgument(f"a path's mtu is 1 to 5 for 256 to 4096 bytes, not {self.mtu}")
        for name, bits in _WIDTHS.items():
            if not 0 <= (value := getattr(self, name)) < 1 << bits:
                raise InvalidArgument(f"a path's {name} has {bits} bits, and {value} does not fit")

    def ah_attr(self, port_num: int = 1, sgid_index: int = 0, *, is_global: bool = False) -> AhAttr:
        """The address vector of this path. One that leaves the subnet is always global."""
        return AhAttr(
            self.dgid,
            is_global or self.hop_limit > 1,
            sgid_index,
            self.flow_label,
            self.hop_limit,
            self.traffic_class,
            self.dlid,
            self.sl,
            0,
            self.rate,
            port_num,
        )


_WIDTHS = {
    "dlid": 16,
    "slid": 16,
    "pkey": 16,
    "rate": 6,
    "sl": 4,
    "packet_life": 6,
    "flow_label": 20,
    "hop_limit": 8,
    "traffic_class": 8,
    "qos_class": 12,
    "service_id": 64,
    "preference": 8,
}


class ConnectionPaths(NamedTuple):
    """Where one end of a connection sends its packets.

    `local_address` and `peer_address` say which connection it is.
    """

    local_address: Address
    peer_address: Address
    port: int
    """The local port of `path`."""
    path: PathRecord
    """The path in use."""
    alternate: PathRecord | None
    """The path to fall back on, if one is loaded."""
    migrations: int
    """How often the connection has changed its path."""
