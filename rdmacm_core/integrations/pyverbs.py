"""Connect a pyverbs queue pair of your own with our connection manager.

Only numbers pass between the two libraries: a device's name, a QP number and QP attributes. So
pyverbs opens the device itself, and each side closes its own objects.
"""

import dataclasses
from contextlib import suppress
from typing import Any

try:
    from pyverbs.addr import GID, AHAttr, GlobalRoute
    from pyverbs.device import Context
    from pyverbs.qp import QPAttr
except ImportError as error:
    raise ImportError(
        "rdmacm_core.integrations.pyverbs needs pyverbs, which comes with rdma-core: install "
        "python3-pyverbs with apt or dnf, and use the system's Python or a virtual environment "
        "made with --system-site-packages",
        name="pyverbs",
    ) from error

from rdmacm_core import CmId, InvalidState, Unsupported
from rdmacm_core.verbs import AhAttr, BufferLike, QpAttr, QpState

__all__ = ["accept", "connect", "modify_qp", "open_context"]

_NUMBERS = [field.name for field in dataclasses.fields(QpAttr) if field.type is int]
_TO_RTS = (QpState.INIT, QpState.RTR, QpState.RTS)


def open_context(cm_id: CmId) -> Any:
    """A new pyverbs `Context` on the device of a resolved or bound id, or of a request's child."""
    return Context(name=_device_name(cm_id))


def modify_qp(cm_id: CmId, qp: Any, *states: QpState) -> None:
    """Take the QP through the states, by default INIT, RTR and RTS, with the id's attributes.

    INIT works as soon as the id has a device, so that receives can be posted. RTR and RTS need
    the peer's half of the handshake: CONNECT_REQUEST or CONNECT_RESPONSE.
    """
    _device_name(cm_id)
    for state in states or _TO_RTS:
        attr = cm_id.init_qp_attr(state)
        qp.modify(_converted(attr), int(attr.mask))


def connect(cm_id: CmId, qp: Any, private_data: BufferLike = b"", **options: Any) -> None:
    """Connect an id that has a route and no channel or handler. `options` are `CmId.connect`'s.

    On return the QP is in RTS, and `cm_id.event` holds the peer's private data.
    """
    modify_qp(cm_id, qp, QpState.INIT)
    if cm_id.event is None or cm_id.channel is not None:  # Else resolving would have left one.
        raise InvalidState(
            "connect is for an id that waits in each call. With a channel or a handler, call "
            "id.connect(qp_num=qp.qp_num), and on CONNECT_RESPONSE modify_qp and id.establish()"
        )
    cm_id.connect(private_data, qp_num=qp.qp_num, **options)
    try:
        modify_qp(cm_id, qp)
    except BaseException:
        with suppress(InvalidState):
            cm_id.reject()
        raise
    cm_id.establish()


def accept(cm_id: CmId, qp: Any, private_data: BufferLike = b"", **options: Any) -> None:
    """Take the QP to RTS and accept a request's child. `options` are `CmId.accept`'s."""
    _device_name(cm_id)
    depths = {
        "max_dest_rd_atomic": options.get("responder_resources"),
        "max_rd_atomic": options.get("initiator_depth"),
    }
    limit = cm_id.device.capabilities.max_read_depth if cm_id.device else 0
    for state in _TO_RTS:
        attr = cm_id.init_qp_attr(state)
        # The id gives the depths that the peer asked for, and the QP needs those that we grant.
        granted: dict[str, Any] = {
            name: min(getattr(attr, name) if depth is None else depth, limit)
            for name, depth in depths.items()
        }
        qp.modify(_converted(dataclasses.replace(attr, **granted)), int(attr.mask))
    cm_id.accept(private_data, qp_num=qp.qp_num, **options)


def _device_name(cm_id: CmId) -> str:
    if cm_id.device is None:
        raise InvalidState("the id has no device yet: resolve an address, or bind a specific one")
    if cm_id.backend != "kernel":
        raise Unsupported(
            f"pyverbs needs a real device, and the id is on soft {cm_id.transport}; "
            'make it with CmId(backend="kernel") to hear why no device has the address'
        )
    return cm_id.device.name


def _converted(attr: QpAttr) -> Any:
    converted = QPAttr(qp_state=int(attr.qp_state))
    for name in _NUMBERS:
        setattr(converted, name, getattr(attr, name))
    if attr.ah_attr:
        converted.ah_attr = _converted_ah(attr.ah_attr)
    if attr.alt_ah_attr:
        converted.alt_ah_attr = _converted_ah(attr.alt_ah_attr)
    return converted


def _converted_ah(attr: AhAttr) -> Any:
    dgid = GID(attr.dgid.hex(":", 2))
    route = GlobalRoute(dgid, attr.flow_label, attr.sgid_index, attr.hop_limit, attr.traffic_class)
    link = attr.dlid, attr.sl, attr.src_path_bits, attr.static_rate
    return AHAttr(*link, int(attr.is_global), attr.port_num, route)
