"""Copies address and queue pair attributes between our values and the C structs."""

from dataclasses import fields
from typing import Any

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.kernel._native import ffi
from rdmacm_core.verbs import AhAttr, QpAttr, QpAttrMask, QpState

_GRH_FIELDS = ("sgid_index", "flow_label", "hop_limit", "traffic_class")
_LINK_FIELDS = ("dlid", "sl", "src_path_bits", "static_rate", "port_num")
_QP_NUMBERS = [field.name for field in fields(QpAttr) if field.type is int]
_KNOWN_BITS = sum(QpAttrMask)


def read_ah(source: Any) -> AhAttr:
    return AhAttr(
        dgid=bytes(source.grh.dgid.raw),
        is_global=bool(source.is_global),
        **{name: getattr(source.grh, name) for name in _GRH_FIELDS},
        **{name: getattr(source, name) for name in _LINK_FIELDS},
    )


def write_ah(target: Any, attr: AhAttr) -> None:
    if len(attr.dgid) != 16:
        raise InvalidArgument(f"a GID has 16 bytes, not {len(attr.dgid)}")
    ffi.memmove(target.grh.dgid.raw, attr.dgid, 16)
    target.is_global = bool(attr.is_global)
    _copy(target.grh, attr, _GRH_FIELDS)
    _copy(target, attr, _LINK_FIELDS)


def read_qp_attr(source: Any, mask: int) -> QpAttr:
    return QpAttr(
        QpAttrMask(mask & _KNOWN_BITS),
        QpState(source.qp_state),
        ah_attr=read_ah(source.ah_attr) if mask & QpAttrMask.AV else None,
        alt_ah_attr=read_ah(source.alt_ah_attr) if mask & QpAttrMask.ALT_PATH else None,
        **{name: getattr(source, name) for name in _QP_NUMBERS},
    )


def new_qp_attr(attr: QpAttr) -> Any:
    target = ffi.new("struct ibv_qp_attr *")
    _copy(target, attr, ["qp_state", *_QP_NUMBERS])
    if attr.ah_attr:
        write_ah(target.ah_attr, attr.ah_attr)
    if attr.alt_ah_attr:
        write_ah(target.alt_ah_attr, attr.alt_ah_attr)
    return target


def _copy(target: Any, source: object, names: "list[str] | tuple[str, ...]") -> None:
    for name in names:
        try:
            setattr(target, name, getattr(source, name))
        except OverflowError:
            raise InvalidArgument(f"{name}={getattr(source, name)} is out of range") from None
