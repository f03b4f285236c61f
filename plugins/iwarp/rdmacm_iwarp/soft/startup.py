"""What each side says in MPA start-up, and the terms that follow from it. No I/O."""

from typing import NamedTuple

from rdmacm_core.transport import ConnParam
from rdmacm_iwarp.config import IwarpConfig
from rdmacm_iwarp.soft.mpa import NO_DEPTH, Enhancement, Frame, MpaError

MAX_READ_DEPTH = 128
_INSUFFICIENT_IRD, _NO_MATCHING_READY = 6, 7


class Terms(NamedTuple):
    initiator: bool
    crc: bool
    ird: int
    ord: int
    ready: str | None = None
    """The initiator's ready-to-receive message, in peer-to-peer mode."""


def make_request(settings: IwarpConfig, param: ConnParam) -> Frame:
    extra = None
    if settings.mpa_revision == 2:
        ready = settings.ready_to_receive
        extra = Enhancement(param.responder_resources, param.initiator_depth, bool(ready), ready)
    return Frame(False, settings.mpa_revision, settings.crc, param.private_data, extra)


def received_param(frame: Frame) -> ConnParam:
    """A request or reject as its receiver sees it. With no depths in it, our limits stand in."""
    extra = frame.enhancement
    ird = extra.ord if extra and extra.ord != NO_DEPTH else MAX_READ_DEPTH
    ord = extra.ird if extra and extra.ird != NO_DEPTH else MAX_READ_DEPTH
    return ConnParam(frame.private_data, ird, ord)


def make_reject(request: Frame, private_data: bytes) -> Frame:
    extra = None
    if offer := request.enhancement:
        ird, ord = (depth if depth == NO_DEPTH else 0 for depth in (offer.ord, offer.ird))
        extra = Enhancement(ird, ord, offer.peer_to_peer, offer.ready[:1])
    return Frame(True, request.revision, request.crc, private_data, extra, reject=True)


def make_accept(settings: IwarpConfig, request: Frame, param: ConnParam) -> tuple[Frame, Terms]:
    crc, ird, ord = settings.crc or request.crc, param.responder_resources, param.initiator_depth
    extra, ready = None, None
    if offer := request.enhancement:
        ord = min(ord, offer.ird)
        if offer.peer_to_peer:
            # RFC 6581, 9.2: with nothing in common we name our own, and the initiator decides.
            ours = settings.ready_to_receive or ("write", "read", "send")
            ready = next(filter(offer.ready.__contains__, ours), ours[0])
        extra = Enhancement(
            NO_DEPTH if offer.ord == NO_DEPTH else max(ird, ready == "read"),
            NO_DEPTH if offer.ird == NO_DEPTH else ord,
            offer.peer_to_peer,
            (ready,) if ready else (),
        )
    reply = Frame(True, request.revision, crc, param.private_data, extra)
    return reply, Terms(False, crc, ird, ord, ready)


def conclude(request: Frame, param: ConnParam, reply: Frame) -> Terms:
    """The initiator's terms after an accepting reply."""
    if reply.markers:
        raise MpaError("the peer demands MPA markers, which are not supported")
    if reply.revision > request.revision:
        raise MpaError(f"the peer answered MPA revision {request.revision} with {reply.revision}")
    ird, ord, ready = param.responder_resources, param.initiator_depth, None
    if (offer := request.enhancement) and (answer := reply.enhancement):
        ord = min(ord, answer.ird)
        if answer.ord != NO_DEPTH:
            if answer.ord > MAX_READ_DEPTH:
                raise MpaError(
                    f"the peer's ORD of {answer.ord} is above our IRD limit", _INSUFFICIENT_IRD
                )
            ird = max(ird, answer.ord)
        if offer.peer_to_peer and answer.peer_to_peer:
            ready = next(filter(answer.ready.__contains__, offer.ready), None)
            if ready is None:
                raise MpaError(
                    f"the peer takes only {' or '.join(answer.ready) or 'nothing'} as the "
                    "ready-to-receive message; add it to iwarp.ready_to_receive",
                    _NO_MATCHING_READY,
                )
    return Terms(True, request.crc or reply.crc, ird, ord, ready)
