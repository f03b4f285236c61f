"""What a subnet administrator would answer, worked out from two adapters' own records."""

import errno
import zlib
from collections.abc import Sequence

from rdmacm_core import Unreachable
from rdmacm_core.transport import Address, PortSpace
from rdmacm_core.verbs import AhAttr
from rdmacm_ib.addresses import gid_of
from rdmacm_ib.cma import mtu_code
from rdmacm_ib.path import PathRecord
from rdmacm_ib.soft.directory import Member
from rdmacm_ib.subnet import FULL_MEMBER, Subnet

Ports = tuple[int, int]
"""A path's source port and destination port."""

_RATES = {10: 3, 20: 6, 40: 7, 56: 12, 100: 16, 200: 17, 400: 21}
_FIRST_MULTICAST_LID = 0xC000


def can_talk(ours: int, theirs: int) -> bool:
    return not (ours ^ theirs) & ~FULL_MEMBER and bool((ours | theirs) & FULL_MEMBER)


def pkeys_text(pkeys: Sequence[int]) -> str:
    words = (f"{key:#06x} ({'full' if key & FULL_MEMBER else 'limited'})" for key in pkeys)
    return ", ".join(words) or "none"


def choose_pkey(ours: Sequence[int], theirs: Sequence[int]) -> int:
    """The first of our P_Keys that one of the peer's accepts."""
    for pkey in ours:
        if any(can_talk(pkey, other) for other in theirs):
            return pkey
    cause = (
        "two limited members of a partition cannot talk"
        if set(ours) & set(theirs)
        else "the two ends share no partition"
    )
    raise Unreachable(
        f"{cause}: our P_Key is {pkeys_text(ours)}, and the peer's is {pkeys_text(theirs)}",
        errno.EHOSTUNREACH,
    )


def choose_primary(source: Member, target: Member, demanded: tuple[int | None, ...]) -> Ports:
    """`demanded` has the port at each end that an address names, or None for any."""
    chosen = []
    for member, port in zip((source, target), demanded, strict=True):
        usable = [each for each in member.active_ports if port in (None, each)]
        if not usable:
            which = f"port {port}" if port else "every port"
            raise Unreachable(f"{which} of {member.title} is down", errno.ENETDOWN)
        chosen.append(usable[0])
    return chosen[0], chosen[1]


def choose_alternate(
    source: Member, target: Member, primary: Ports, loaded: Ports | None = None
) -> Ports | None:
    """The path that shares the fewest ports with the primary. The loaded one wins a tie."""
    pairs = [(ours, theirs) for ours in source.active_ports for theirs in target.active_ports]

    def cost(pair: Ports) -> tuple[int, bool]:
        if source.guid == target.guid:  # Either end of one path may be either end of the other.
            return len(set(pair) & set(primary)), pair != loaded
        return (pair[0] == primary[0]) + (pair[1] == primary[1]), pair != loaded

    return min((pair for pair in pairs if pair != primary), key=cost, default=None)


def path_record(
    subnet: Subnet, source: Member, target: Member, ports: Ports, pkey: int
) -> PathRecord:
    partition = subnet.partition(pkey)
    return PathRecord(
        target.gid(ports[1]),
        source.gid(ports[0]),
        target.lid + ports[1] - 1,
        source.lid + ports[0] - 1,
        pkey,
        mtu_code(min(source.mtu, target.mtu, partition.mtu if partition else source.mtu)),
        _RATES[min(source.rate, target.rate)],
        partition.sl if partition else 0,
        subnet.packet_life,
    )


def multicast_group(
    subnet: Subnet, member: Member, port: int, pkey: int, group: Address, space: PortSpace
) -> AhAttr:
    """The group's MGID is formed as Linux forms it from IPoIB's broadcast group (RFC 4391)."""
    packed = group.packed
    mgid = gid_of(group) or packed
    if packed and not (len(packed) == 16 and packed[2:4] == b"\xa0\x1b"):
        signature = b"\x40" if len(packed) == 4 else b"\x60"
        signature += b"\x1b" if space == PortSpace.IPOIB else b"\x01"
        low_bits = int.from_bytes(packed) % (1 << (28 if len(packed) == 4 else 80))
        mgid = b"\xff\x12" + signature + (pkey | FULL_MEMBER).to_bytes(2) + low_bits.to_bytes(10)
    partition = subnet.partition(pkey)
    return AhAttr(
        dgid=mgid,
        is_global=True,
        dlid=_FIRST_MULTICAST_LID + zlib.crc32(mgid) % 0x3FFF,
        sl=partition.sl if partition else 0,
        static_rate=_RATES[member.rate],
        port_num=port,
    )
