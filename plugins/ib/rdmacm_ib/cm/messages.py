"""The eleven CM messages, each a 256-byte MAD (IBTA volume 1, chapter 12).

"Local" always means the sender. Each layout is one precompiled struct, with the fields that share
a word shifted by hand, because a handshake's cost is mostly here. Reliable datagram fields are
left out. Private data is padded on the way out and whole on the way in.
"""

from collections.abc import Callable
from struct import Struct
from typing import NamedTuple

MAD_SIZE = 256

_SEND = bytes([1, 0x07, 2, 0x03])  # Base version, CM class, class version, method.
_HEADER = "!4s4xQH2xI"  # That, then the transaction id, the attribute id and its modifier.


class MalformedMessage(ValueError):
    """The bytes are no CM message."""


def _fit(data: bytes, size: int) -> bytes:
    if len(data) > size:  # struct would cut it short without a word.
        raise ValueError(f"{len(data)} bytes do not fit a field of {size}")
    return data


class WirePath(NamedTuple):
    """A path as a REQ or LAP gives it."""

    local_lid: int
    remote_lid: int
    local_gid: bytes
    remote_gid: bytes
    flow_label: int = 0
    rate: int = 0
    traffic_class: int = 0
    hop_limit: int = 0
    sl: int = 0
    subnet_local: bool = True
    ack_timeout: int = 0


_REQ_PATH = Struct("!HH16s16sIBBBB")


def _push_path(path: WirePath) -> bytes:
    lid, peer_lid, gid, peer_gid, flow, rate, tclass, hops, sl, local, timeout = path
    return _REQ_PATH.pack(
        lid, peer_lid, gid, peer_gid, flow << 12 | rate, tclass, hops, sl << 4 | local << 3,
        timeout << 3,
    )  # fmt: skip


def _pull_path(data: bytes) -> WirePath:
    lid, peer_lid, gid, peer_gid, flow, tclass, hops, sl, timeout = _REQ_PATH.unpack(data)
    return WirePath(
        lid, peer_lid, gid, peer_gid, flow >> 12, flow & 0x3F, tclass, hops, sl >> 4, bool(sl & 8),
        timeout >> 3,
    )  # fmt: skip


_REQ = Struct(_HEADER + "IIQQ4xIIIIIHBB44s44s92s")


class Req(NamedTuple):
    tid: int
    local_id: int
    service_id: int
    guid: int
    qpn: int
    starting_psn: int
    """The PSN that the sender expects to receive first, as on Linux."""
    primary: WirePath
    alternate: WirePath | None = None
    pkey: int = 0xFFFF
    mtu: int = 5
    responder_resources: int = 0
    initiator_depth: int = 0
    retry_count: int = 0
    rnr_retry_count: int = 0
    flow_control: bool = False
    srq: bool = False
    remote_response_timeout: int = 20
    local_response_timeout: int = 20
    max_retries: int = 15
    service_type: int = 0
    """0 is RC, 1 is UC, and 3 with extended type 1 is XRC."""
    extended_type: int = 0
    private_data: bytes = b""
    qkey: int = 0
    vendor_id: int = 0
    vendor_options: int = 0

    def to_bytes(self) -> bytes:
        return _REQ.pack(
            _SEND, self.tid, 0x10, self.vendor_options,
            self.local_id, self.vendor_id, self.service_id, self.guid, self.qkey,
            self.qpn << 8 | self.responder_resources,
            self.initiator_depth,
            self.remote_response_timeout << 3 | self.service_type << 1 | self.flow_control,
            self.starting_psn << 8 | self.local_response_timeout << 3 | self.retry_count,
            self.pkey,
            self.mtu << 4 | self.rnr_retry_count,
            self.max_retries << 4 | self.srq << 3 | self.extended_type,
            _push_path(self.primary),
            _push_path(self.alternate) if self.alternate else b"",
            _fit(self.private_data, 92),
        )  # fmt: skip


def _pull_req(mad: bytes) -> Req:
    (
        _, tid, _, options, local_id, vendor, service_id, guid, qkey, qpn, depth, service, psn,
        pkey, mtu, retries, primary, alternate, data,
    ) = _REQ.unpack(mad)  # fmt: skip
    return Req(
        tid, local_id, service_id, guid, qpn >> 8, psn >> 8,
        _pull_path(primary), _pull_path(alternate) if alternate[:2] != b"\0\0" else None,
        pkey, mtu >> 4, qpn & 0xFF, depth & 0xFF, psn & 7, mtu & 7, bool(service & 1),
        bool(retries & 8), service >> 3 & 31, psn >> 3 & 31, retries >> 4, service >> 1 & 3,
        retries & 7, data, qkey, vendor & 0xFFFFFF, options,
    )  # fmt: skip


_MRA = Struct(_HEADER + "IIBB222s")


class Mra(NamedTuple):
    tid: int
    local_id: int
    remote_id: int
    about: int
    service_timeout: int
    private_data: bytes = b""

    def to_bytes(self) -> bytes:
        return _MRA.pack(
            _SEND, self.tid, 0x11, 0, self.local_id, self.remote_id, self.about << 6,
            self.service_timeout << 3, _fit(self.private_data, 222),
        )  # fmt: skip


def _pull_mra(mad: bytes) -> Mra:
    _, tid, _, _, local_id, remote_id, about, timeout, data = _MRA.unpack(mad)
    return Mra(tid, local_id, remote_id, about >> 6, timeout >> 3, data)


_REJ = Struct(_HEADER + "IIBBH72s148s")


class Rej(NamedTuple):
    tid: int
    local_id: int
    remote_id: int
    about: int
    reason: int
    info: bytes = b""
    """The additional reject information, whose meaning depends on the reason."""
    private_data: bytes = b""

    def to_bytes(self) -> bytes:
        return _REJ.pack(
            _SEND, self.tid, 0x12, 0, self.local_id, self.remote_id, self.about << 6,
            len(self.info) << 1, self.reason, _fit(self.info, 72), _fit(self.private_data, 148),
        )  # fmt: skip


def _pull_rej(mad: bytes) -> Rej:
    _, tid, _, _, local_id, remote_id, about, length, reason, info, data = _REJ.unpack(mad)
    return Rej(tid, local_id, remote_id, about >> 6, reason, info[: length >> 1], data)


_REP = Struct(_HEADER + "IIIIIIBBBBQ196s")


class Rep(NamedTuple):
    tid: int
    local_id: int
    remote_id: int
    guid: int
    qpn: int
    starting_psn: int
    responder_resources: int = 0
    initiator_depth: int = 0
    rnr_retry_count: int = 0
    flow_control: bool = False
    srq: bool = False
    target_ack_delay: int = 0
    private_data: bytes = b""
    eecn: int = 0
    """An XRC target gives its QPN here."""
    failover: int = 0
    """0 accepts the alternate path, 1 says that failover is unsupported, 2 rejects that path."""
    qkey: int = 0
    vendor_id: int = 0
    vendor_options: int = 0

    def to_bytes(self) -> bytes:
        vendor = self.vendor_id
        return _REP.pack(
            _SEND, self.tid, 0x13, self.vendor_options, self.local_id, self.remote_id, self.qkey,
            self.qpn << 8 | vendor >> 16,
            self.eecn << 8 | vendor >> 8 & 0xFF,
            self.starting_psn << 8 | vendor & 0xFF,
            self.responder_resources, self.initiator_depth,
            self.target_ack_delay << 3 | self.failover << 1 | self.flow_control,
            self.rnr_retry_count << 5 | self.srq << 4,
            self.guid, _fit(self.private_data, 196),
        )  # fmt: skip


def _pull_rep(mad: bytes) -> Rep:
    (
        _, tid, _, options, local_id, remote_id, qkey, qpn, eecn, psn, resources, depth, delay,
        rnr, guid, data,
    ) = _REP.unpack(mad)  # fmt: skip
    vendor = (qpn & 0xFF) << 16 | (eecn & 0xFF) << 8 | psn & 0xFF
    return Rep(
        tid, local_id, remote_id, guid, qpn >> 8, psn >> 8, resources, depth, rnr >> 5,
        bool(delay & 1), bool(rnr & 0x10), delay >> 3, data, eecn >> 8, delay >> 1 & 3, qkey,
        vendor, options,
    )  # fmt: skip


_IDS_ONLY = Struct(_HEADER + "II224s")


class Rtu(NamedTuple):
    tid: int
    local_id: int
    remote_id: int
    private_data: bytes = b""

    def to_bytes(self) -> bytes:
        tid, local_id, remote_id, data = self
        return _IDS_ONLY.pack(_SEND, tid, 0x14, 0, local_id, remote_id, _fit(data, 224))


def _pull_rtu(mad: bytes) -> Rtu:
    _, tid, _, _, local_id, remote_id, data = _IDS_ONLY.unpack(mad)
    return Rtu(tid, local_id, remote_id, data)


_DREQ = Struct(_HEADER + "III220s")


class Dreq(NamedTuple):
    tid: int
    local_id: int
    remote_id: int
    remote_qpn: int
    private_data: bytes = b""

    def to_bytes(self) -> bytes:
        tid, local_id, remote_id, qpn, data = self
        return _DREQ.pack(_SEND, tid, 0x15, 0, local_id, remote_id, qpn << 8, _fit(data, 220))


def _pull_dreq(mad: bytes) -> Dreq:
    _, tid, _, _, local_id, remote_id, qpn, data = _DREQ.unpack(mad)
    return Dreq(tid, local_id, remote_id, qpn >> 8, data)


class Drep(NamedTuple):
    tid: int
    local_id: int
    remote_id: int
    private_data: bytes = b""

    def to_bytes(self) -> bytes:
        tid, local_id, remote_id, data = self
        return _IDS_ONLY.pack(_SEND, tid, 0x16, 0, local_id, remote_id, _fit(data, 224))


def _pull_drep(mad: bytes) -> Drep:
    _, tid, _, _, local_id, remote_id, data = _IDS_ONLY.unpack(mad)
    return Drep(tid, local_id, remote_id, data)


_SIDR_REQ = Struct(_HEADER + "IH2xQ216s")


class SidrReq(NamedTuple):
    tid: int
    request_id: int
    pkey: int
    service_id: int
    private_data: bytes = b""

    def to_bytes(self) -> bytes:
        tid, request_id, pkey, service_id, data = self
        return _SIDR_REQ.pack(_SEND, tid, 0x17, 0, request_id, pkey, service_id, _fit(data, 216))


def _pull_sidr_req(mad: bytes) -> SidrReq:
    _, tid, _, _, request_id, pkey, service_id, data = _SIDR_REQ.unpack(mad)
    return SidrReq(tid, request_id, pkey, service_id, data)


_SIDR_REP = Struct(_HEADER + "IBBHIQI72s136s")


class SidrRep(NamedTuple):
    tid: int
    request_id: int
    status: int
    service_id: int
    qpn: int = 0
    qkey: int = 0
    private_data: bytes = b""
    info: bytes = b""
    vendor_id: int = 0
    vendor_options: int = 0

    def to_bytes(self) -> bytes:
        return _SIDR_REP.pack(
            _SEND, self.tid, 0x18, self.vendor_options, self.request_id, self.status,
            len(self.info), self.vendor_id >> 8, self.qpn << 8 | self.vendor_id & 0xFF,
            self.service_id, self.qkey, _fit(self.info, 72), _fit(self.private_data, 136),
        )  # fmt: skip


def _pull_sidr_rep(mad: bytes) -> SidrRep:
    _, tid, _, options, request_id, status, length, vendor, qpn, service_id, qkey, info, data = (
        _SIDR_REP.unpack(mad)
    )
    vendor = vendor << 8 | qpn & 0xFF
    return SidrRep(
        tid, request_id, status, service_id, qpn >> 8, qkey, data, info[:length], vendor, options
    )


_LAP = Struct(_HEADER + "II4xI4xHH16s16sIBBBB168s")


class Lap(NamedTuple):
    tid: int
    local_id: int
    remote_id: int
    remote_qpn: int
    remote_response_timeout: int
    path: WirePath
    private_data: bytes = b""

    def to_bytes(self) -> bytes:
        lid, peer_lid, gid, peer_gid, flow, rate, tclass, hops, sl, local, timeout = self.path
        return _LAP.pack(
            _SEND, self.tid, 0x19, 0, self.local_id, self.remote_id,
            self.remote_qpn << 8 | self.remote_response_timeout << 3,
            lid, peer_lid, gid, peer_gid, flow << 12 | tclass, hops, rate, sl << 4 | local << 3,
            timeout << 3, _fit(self.private_data, 168),
        )  # fmt: skip


def _pull_lap(mad: bytes) -> Lap:
    (
        _, tid, _, _, local_id, remote_id, qpn, lid, peer_lid, gid, peer_gid, flow, hops, rate, sl,
        timeout, data,
    ) = _LAP.unpack(mad)  # fmt: skip
    path = WirePath(
        lid, peer_lid, gid, peer_gid, flow >> 12, rate & 0x3F, flow & 0xFF, hops, sl >> 4,
        bool(sl & 8), timeout >> 3,
    )  # fmt: skip
    return Lap(tid, local_id, remote_id, qpn >> 8, qpn >> 3 & 31, path, data)


_APR = Struct(_HEADER + "IIBB2x72s148s")


class Apr(NamedTuple):
    tid: int
    local_id: int
    remote_id: int
    status: int
    info: bytes = b""
    private_data: bytes = b""

    def to_bytes(self) -> bytes:
        return _APR.pack(
            _SEND, self.tid, 0x1A, 0, self.local_id, self.remote_id, len(self.info), self.status,
            _fit(self.info, 72), _fit(self.private_data, 148),
        )  # fmt: skip


def _pull_apr(mad: bytes) -> Apr:
    _, tid, _, _, local_id, remote_id, length, status, info, data = _APR.unpack(mad)
    return Apr(tid, local_id, remote_id, status, info[:length], data)


Message = Req | Mra | Rej | Rep | Rtu | Dreq | Drep | SidrReq | SidrRep | Lap | Apr

_PULL: dict[int, Callable[[bytes], Message]] = {
    0x10: _pull_req,
    0x11: _pull_mra,
    0x12: _pull_rej,
    0x13: _pull_rep,
    0x14: _pull_rtu,
    0x15: _pull_dreq,
    0x16: _pull_drep,
    0x17: _pull_sidr_req,
    0x18: _pull_sidr_rep,
    0x19: _pull_lap,
    0x1A: _pull_apr,
}


def decode(mad: bytes) -> Message:
    """Read one MAD, or raise `MalformedMessage`."""
    if len(mad) != MAD_SIZE:
        raise MalformedMessage(f"a MAD has {MAD_SIZE} bytes, not {len(mad)}")
    if not mad.startswith(_SEND):
        raise MalformedMessage(f"version, class and method are {mad[:4].hex()}, not {_SEND.hex()}")
    attribute = mad[16] << 8 | mad[17]
    if attribute not in _PULL:
        raise MalformedMessage(f"attribute {attribute:#x} is no CM message")
    return _PULL[attribute](mad)
