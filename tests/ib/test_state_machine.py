"""The CM's rules, one at a time, on a virtual clock."""

import pytest

from rdmacm_core import InvalidState, RdmaOSError
from rdmacm_core.transport import ConnParam
from rdmacm_core.verbs import QpState, QpType
from rdmacm_ib.cm import manager as limits
from rdmacm_ib.cm.codes import About, AprStatus, RejectReason
from rdmacm_ib.cm.messages import Apr, Drep, Dreq, Lap, Mra, Rej, Rep, Req, Rtu, SidrRep, SidrReq
from rdmacm_ib.cm.qp_attr import connected_attr
from rdmacm_ib.cm.routes import Refusal, propose_path
from rdmacm_ib.cm.states import TRANSITIONS, Input, Notice, State
from tests.ib.virtual import SERVICE, End, Wire, route

OURS, THEIRS = 10, 20
PEER_ID, PEER_GUID, PEER_QPN, OUR_QPN = 0x77, 0xBEEF, 22, 11
BACK = route(OURS, THEIRS).hop


def peer_path(port=1):
    return propose_path(route(THEIRS, OURS, port).path, 15)


def peer_req(**fields):
    return Req(1, PEER_ID, SERVICE, PEER_GUID, PEER_QPN, 5, peer_path())._replace(**fields)


class Subject:
    """One connection whose peer is played by the test."""

    def __init__(self, *script):
        self.wire = Wire()
        self.station = self.wire.station(OURS)
        self.station.listen()
        self.sidr_req = SidrReq(1, PEER_ID, 0xFFFF, SERVICE)
        self.end = None
        for step in script:
            self.do(step)

    @property
    def connection(self):
        return self.end.connection

    def message(self, name):
        if name in ("REQ", "SIDR_REQ"):
            return peer_req() if name == "REQ" else self.sidr_req
        connection = self.connection
        tid = connection.last_sent.tid if connection.last_sent else 1
        ids = tid, PEER_ID, connection.local_id
        about = {Req: About.REQ, Rep: About.REP}.get(type(connection.last_sent), About.OTHER)
        return {
            "MRA": Mra(*ids, about, 24),
            "REJ": Rej(*ids, about, 28),
            "REP": Rep(*ids, PEER_GUID, PEER_QPN, 5),
            "RTU": Rtu(*ids),
            "DREQ": Dreq(*ids, connection.local_qpn),
            "DREP": Drep(*ids),
            "SIDR_REP": SidrRep(tid, connection.local_id, 0, SERVICE),
            "LAP": Lap(*ids, connection.local_qpn, 20, peer_path(3)),
            "APR": Apr(*ids, 0),
        }[name]

    def receive(self, message, hop=BACK):
        """Returns what was sent in answer."""
        sent = len(self.wire.log)
        self.station.manager.receive(message.to_bytes(), hop)
        self.end = self.end or next(iter(self.station.children), None)
        return self.wire.log[sent:]

    def do(self, step):
        if step.isupper():
            self.receive(self.message(step))
        elif step in ("connect", "resolve"):
            self.end = getattr(self.station, step)(THEIRS)
        elif step == "accept":
            self.connection.accept(ConnParam(qp_num=OUR_QPN))
        elif step == "load_alternate":
            self.connection.load_alternate(route(OURS, THEIRS, 2))
        else:
            getattr(self.connection, step)()

    def sent(self):
        return [type(message) for message in self.wire.log]


ACTIVE = ("connect", "REP", "establish")
PASSIVE = ("REQ", "accept", "RTU")
WAYS = {
    "IDLE": ("connect", "REJ"),
    "REQ_SENT": ("connect",),
    "MRA_REQ_RCVD": ("connect", "MRA"),
    "REP_RCVD": ("connect", "REP"),
    "MRA_REP_SENT": ("connect", "REP", "REP"),
    "REQ_RCVD": ("REQ",),
    "MRA_REQ_SENT": ("REQ", "REQ"),
    "REP_SENT": ("REQ", "accept"),
    "MRA_REP_RCVD": ("REQ", "accept", "MRA"),
    "ESTABLISHED": ACTIVE,
    "ESTABLISHED passive": PASSIVE,
    "LAP_SENT": (*ACTIVE, "load_alternate"),
    "MRA_LAP_RCVD": (*ACTIVE, "load_alternate", "MRA"),
    "DREQ_SENT": (*PASSIVE, "disconnect"),
    "DREQ_RCVD": (*PASSIVE, "DREQ"),
    "TIMEWAIT": (*PASSIVE, "DREQ", "disconnect"),
    "SIDR_REQ_SENT": ("resolve",),
    "SIDR_REQ_RCVD": ("SIDR_REQ",),
}
MESSAGES = ["REQ", "MRA", "REJ", "REP", "RTU", "DREQ", "DREP", "SIDR_REQ", "SIDR_REP", "LAP", "APR"]

# Each outcome is the next state if it changes, the replies, and the notices. Written apart from
# the table that it checks. Messages that name no connection of ours get the answers of STRANGER.
STRANGER = {"REP": "Rej", "DREQ": "Drep", "LAP": "Apr"}
ASKING = STRANGER | {"REJ": "IDLE REJECTED", "REP": "REP_RCVD RESPONSE"}
OWING_RTU = {"REJ": "IDLE REJECTED", "DREQ": "DREQ_RCVD DISCONNECTED"}
OWING_REP = {"REJ": "IDLE REJECTED", "DREQ": "Drep"}
REPLIED = {
    "REJ": "IDLE REJECTED",
    "RTU": "=ESTABLISHED ESTABLISHED",
    "DREQ": "DREQ_RCVD ESTABLISHED DISCONNECTED",
}
CONNECTED = {"REJ": "TIMEWAIT DISCONNECTED", "DREQ": "DREQ_RCVD DISCONNECTED"}
LOADING = CONNECTED | {"LAP": "Apr", "APR": "=ESTABLISHED ALTERNATE_LOADED"}
OUTCOMES = {
    "IDLE": STRANGER,
    "REQ_SENT": ASKING | {"MRA": "MRA_REQ_RCVD"},
    "MRA_REQ_RCVD": ASKING,
    "REP_RCVD": OWING_RTU | {"REP": "MRA_REP_SENT Mra"},
    "MRA_REP_SENT": OWING_RTU | {"REP": "Mra"},
    "REQ_RCVD": OWING_REP | {"REQ": "MRA_REQ_SENT Mra"},
    "MRA_REQ_SENT": OWING_REP | {"REQ": "Mra"},
    "REP_SENT": REPLIED | {"REQ": "Rep", "MRA": "MRA_REP_RCVD"},
    "MRA_REP_RCVD": REPLIED,
    "ESTABLISHED": CONNECTED | {"REP": "Rtu", "LAP": "Apr ALTERNATE_LOADED"},
    "ESTABLISHED passive": CONNECTED | {"LAP": "Apr ALTERNATE_LOADED"},
    "LAP_SENT": LOADING | {"REP": "Rtu", "MRA": "MRA_LAP_RCVD"},
    "MRA_LAP_RCVD": LOADING,
    "DREQ_SENT": {
        "REJ": "TIMEWAIT DISCONNECTED",
        "DREP": "TIMEWAIT DISCONNECTED",
        "DREQ": "TIMEWAIT Drep DISCONNECTED",
    },
    "DREQ_RCVD": {"DREQ": "TIMEWAIT Drep"},
    "TIMEWAIT": {"DREQ": "Drep"},
    "SIDR_REQ_SENT": STRANGER | {"SIDR_REP": "IDLE RESOLVED"},
    "SIDR_REQ_RCVD": {"DREQ": "Drep"},
}


def test_the_walk_covers_every_state():
    assert {way.split()[0] for way in WAYS} == {state.name for state in State}


@pytest.mark.parametrize("way", WAYS)
def test_every_state_with_every_message(way):
    for name in MESSAGES:
        subject = Subject(*WAYS[way])
        before, heard = subject.connection.state, len(subject.end.notices)
        assert before.name == way.split()[0]
        message = subject.message(name)
        if name == "REQ" and subject.connection.active:
            message = message._replace(qpn=PEER_QPN + 1)  # Another connection, not a stale one.
        replies = subject.receive(message)
        after = subject.connection.state
        words = [] if after == before else ["=" * (after == State.ESTABLISHED) + after.name]
        words += [type(reply).__name__ for reply in replies]
        words += [notice.name for notice in subject.end.notices[heard:]]
        assert " ".join(words) == OUTCOMES[way].get(name, ""), f"{name} in {way}"


@pytest.mark.parametrize(
    ("way", "sends"),
    {
        **dict.fromkeys(("IDLE", "TIMEWAIT", "DREQ_SENT", "SIDR_REQ_SENT")),
        **dict.fromkeys(("REQ_SENT", "MRA_REQ_RCVD"), (Rej, 4, About.OTHER)),
        **dict.fromkeys(("REP_RCVD", "MRA_REP_SENT"), (Rej, 28, About.REP)),
        **dict.fromkeys(("REQ_RCVD", "MRA_REQ_SENT"), (Rej, 28, About.REQ)),
        **dict.fromkeys(("REP_SENT", "MRA_REP_RCVD"), (Rej, 28, About.OTHER)),
        **dict.fromkeys(("ESTABLISHED", "LAP_SENT", "MRA_LAP_RCVD"), (Dreq,)),
        "DREQ_RCVD": (Drep,),
        "SIDR_REQ_RCVD": (SidrRep,),
    }.items(),
)
def test_destroy_in_each_state(way, sends):
    subject = Subject(*WAYS[way])
    sent, heard = len(subject.wire.log), len(subject.end.notices)
    subject.do("destroy")
    goodbyes = [
        (Rej, each.reason, each.about) if isinstance(each, Rej) else (type(each),)
        for each in subject.wire.log[sent:]
    ]
    assert goodbyes == ([sends] if sends else [])
    subject.wire.clock.run()
    assert subject.station.manager.is_idle
    assert len(subject.end.notices) == heard


@pytest.mark.parametrize("way", WAYS)
def test_no_state_waits_for_ever(way):
    subject = Subject(*WAYS[way])
    subject.wire.clock.run()
    assert subject.connection.state in (State.IDLE, State.ESTABLISHED)
    assert subject.wire.clock.now < 20 * 60
    has_timer = State[way.split()[0]] not in (State.IDLE, State.ESTABLISHED)
    assert (Input.TIMEOUT in TRANSITIONS[State[way.split()[0]]]) == has_timer


def test_a_request_is_repeated_five_times_early_and_then_on_linuxs_schedule():
    subject = Subject("connect")
    subject.wire.clock.run()
    assert subject.sent() == [Req] * (5 + 16) + [Rej]
    assert subject.wire.clock.now == pytest.approx(16 * 4.608)
    assert subject.end.notices == [Notice.UNREACHABLE]


def test_a_peer_cannot_stretch_the_wait_without_bound():
    subject = Subject("connect")
    for _ in range(3):
        subject.receive(subject.message("MRA")._replace(service_timeout=31))
    subject.wire.clock.run()
    assert subject.wire.clock.now == pytest.approx(16 * (65.536 + 0.512))


def test_a_dreq_is_answered_for_a_silent_user_before_the_peer_repeats_it():
    subject = Subject(*PASSIVE)
    subject.receive(subject.message("DREQ")._replace(tid=99))
    subject.wire.clock.run(2.0)
    assert Drep not in subject.sent()
    subject.wire.clock.run(0.1)
    assert subject.wire.log[-1][:3] == (99, subject.connection.local_id, PEER_ID)


def test_a_dreq_for_another_qp_is_answered_and_changes_nothing():
    subject = Subject(*PASSIVE)
    (reply,) = subject.receive(subject.message("DREQ")._replace(remote_qpn=999))
    assert isinstance(reply, Drep) and subject.connection.state == State.ESTABLISHED


@pytest.mark.parametrize("name", ["REJ", "DREQ", "LAP"])
def test_a_message_with_the_wrong_sender_id_changes_nothing(name):
    subject = Subject(*PASSIVE)
    subject.receive(subject.message(name)._replace(local_id=PEER_ID + 1))
    assert subject.end.notices == [Notice.ESTABLISHED]


def test_a_request_that_reuses_a_live_qp_is_stale_and_ends_the_old_connection():
    subject = Subject(*PASSIVE)
    dreq, rej = subject.receive(peer_req(local_id=PEER_ID + 1))
    assert (type(dreq), rej.reason) == (Dreq, RejectReason.STALE_CONNECTION)
    assert subject.end.notices[-1] == Notice.DISCONNECTED
    assert subject.receive(peer_req(local_id=PEER_ID + 2)) == []
    assert len(subject.station.children) == 2


def test_a_reply_that_reuses_a_live_qp_is_stale():
    subject = Subject(*ACTIVE)
    old, subject.end = subject.end, subject.station.connect(THEIRS, qpn=12)
    dreq, rej = subject.receive(subject.message("REP")._replace(local_id=PEER_ID + 1))
    assert (type(dreq), rej.reason) == (Dreq, RejectReason.STALE_CONNECTION)
    assert (old.notices[-1], subject.end.notices) == (Notice.DISCONNECTED, [Notice.REJECTED])


def test_a_repeat_of_a_rejected_request_gets_the_same_answer_and_no_new_child():
    subject = Subject("REQ")
    subject.connection.reject(b"busy")
    assert subject.receive(peer_req()) == subject.wire.log[:1]
    assert len(subject.station.children) == 1
    subject.wire.clock.run(limits.REMEMBER_FOR + 1)
    subject.receive(peer_req())
    assert len(subject.station.children) == 2


def test_a_repeat_of_an_answered_sidr_request_gets_the_same_answer():
    subject = Subject("SIDR_REQ")
    subject.connection.answer(0, 33, 44)
    assert subject.receive(subject.sidr_req) == subject.wire.log[:1]


@pytest.mark.parametrize("give_up", ["destroy", "reject"])
def test_abandoning_a_request_reaches_a_peer_whose_id_is_still_unknown(give_up):
    wire = Wire()
    server = wire.station(THEIRS)
    server.listen()
    getattr(wire.station(OURS).connect(THEIRS).connection, give_up)()
    wire.clock.run(1)
    assert server.children[0].notices == [Notice.REJECTED]


@pytest.mark.parametrize(
    ("fields", "reason"), [({"service_id": 1}, 8), ({"service_type": 2}, 9)], ids=["service", "RD"]
)
def test_the_cm_itself_rejects(fields, reason):
    subject = Subject()
    (rej,) = subject.receive(peer_req(**fields))
    assert (rej.reason, rej.local_id, rej.remote_id) == (reason, 0, PEER_ID)
    assert subject.station.manager.is_idle


def test_an_unusable_alternate_path_has_its_own_reason():
    class Choosy(End):
        def accept_path(self, path, sender):
            if path.slid != OURS:
                raise Refusal(RejectReason.INVALID_GID, "no such port")
            return super().accept_path(path, sender)

    subject = Subject()
    subject.station.manager.stop_listening(SERVICE)
    subject.station.listen(Choosy)
    assert subject.receive(peer_req(alternate=peer_path(2)))[0].reason == 18
    subject.receive(peer_req(guid=1))
    subject.do("accept")
    subject.do("RTU")
    assert subject.receive(subject.message("LAP"))[0].status == AprStatus.INVALID_GID


def test_data_before_the_rtu_establishes_and_stops_the_reply():
    subject = Subject("REQ", "accept", "comm_established")
    subject.wire.clock.run()
    assert (subject.sent(), subject.end.notices) == ([Rep], [Notice.ESTABLISHED])


def test_a_connection_serves_one_attempt():
    subject = Subject(*WAYS["IDLE"])
    with pytest.raises(InvalidState, match="has ended"):
        subject.connection.connect(SERVICE, route(OURS, THEIRS), ConnParam())


def test_tables_and_replies_are_bounded(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 3)
    monkeypatch.setattr(limits, "MAX_REMEMBERED", 2)
    monkeypatch.setattr(limits, "REPLY_RATE", 10)
    subject = Subject()
    for number in range(1, 31):
        subject.receive(peer_req(local_id=number, qpn=number))
    assert len(subject.station.children) == 3
    assert [rej.reason for rej in subject.wire.log] == [RejectReason.NO_RESOURCES] * 10
    with pytest.raises(RdmaOSError, match="3 connections"):
        subject.station.create()
    subject.wire.clock.run(1)
    subject.connection.destroy()
    assert subject.receive(peer_req(local_id=30, qpn=30))[0].reason == RejectReason.NO_RESOURCES
    assert subject.receive(peer_req(local_id=4, qpn=4)) == []  # Forgotten, and so taken as new.


def connected_pair(qp_type=QpType.RC, alternate=False):
    wire = Wire()
    server, client = wire.station(THEIRS), wire.station(OURS)
    server.listen()
    active = client.create()
    active.connection.qp_type = qp_type
    second = route(OURS, THEIRS, 2) if alternate else None
    asked = ConnParam(b"", 2, 3, retry_count=5, rnr_retry_count=6, qp_num=OUR_QPN)
    active.connection.connect(SERVICE, route(OURS, THEIRS), asked, second)
    wire.clock.run(0.1)
    (passive,) = server.children
    passive.connection.accept(ConnParam(b"", 3, 2, rnr_retry_count=4, qp_num=PEER_QPN))
    wire.clock.run(0.1)
    active.connection.establish()
    wire.clock.run(0.1)
    return wire, active, passive


@pytest.mark.parametrize(
    ("qp_type", "active_masks", "passive_masks"),
    [
        (QpType.RC, (0x39, 0x129181, 0x12E01), (0x39, 0x129181, 0x12E01)),
        (QpType.UC, (0x39, 0x101181, 0x10001), (0x39, 0x101181, 0x10001)),
        (QpType.XRC_SEND, (0x39, 0x101181, 0x12E01), (0x39, 0x129181, 0x10201)),
    ],
)
def test_qp_attributes_have_linuxs_masks(qp_type, active_masks, passive_masks):
    _, *ends = connected_pair(qp_type)
    states = QpState.INIT, QpState.RTR, QpState.RTS
    ours, theirs = ([connected_attr(end.connection, state) for state in states] for end in ends)
    assert tuple(attr.mask for attr in ours) == active_masks
    assert tuple(attr.mask for attr in theirs) == passive_masks
    assert (ours[1].dest_qp_num, theirs[1].dest_qp_num) == (PEER_QPN, OUR_QPN)
    assert (ours[1].rq_psn, ours[2].sq_psn) == (theirs[2].sq_psn, theirs[1].rq_psn)


def test_an_alternate_path_is_armed_migrated_to_and_replaced():
    wire, active, passive = connected_pair(alternate=True)
    for end in (active, passive):
        rtr, rts = (connected_attr(end.connection, s) for s in (QpState.RTR, QpState.RTS))
        assert (rtr.mask, rtr.alt_port_num, rtr.alt_timeout) == (0x12D181, 2, 17)
        assert (rts.mask, rts.path_mig_state) == (0x52E01, 1)
        end.connection.path_migrated()
    wire.dead_ports.add(1)
    active.connection.load_alternate(route(OURS, THEIRS, 3))
    wire.clock.run()
    for end in (active, passive):
        assert end.notices[-1] == Notice.ALTERNATE_LOADED
        rts = connected_attr(end.connection, QpState.RTS)
        assert (rts.mask, rts.ah_attr.port_num, rts.alt_port_num) == (0x44000, 2, 3)


def test_a_lap_does_not_take_away_a_path_that_the_qp_has_yet_to_migrate_to():
    wire, active, passive = connected_pair(alternate=True)
    active.connection.path_migrated()
    active.connection.load_alternate(route(OURS, THEIRS, 3))
    wire.clock.run()
    assert passive.notices[-1] == Notice.PEER_MIGRATED
    assert active.last_message.status == AprStatus.REJECTED
    assert passive.connection.alternate.hop.ah_attr.port_num == 2


def test_when_laps_cross_both_sides_load_the_active_sides():
    wire, active, passive = connected_pair()
    active.connection.load_alternate(route(OURS, THEIRS, 2))
    passive.connection.load_alternate(route(THEIRS, OURS, 3))
    wire.clock.run()
    assert [end.connection.alternate.hop.ah_attr.port_num for end in (active, passive)] == [2, 2]


def test_a_lap_for_the_current_path_is_refused():
    wire, active, _ = connected_pair()
    active.connection.load_alternate(route(OURS, THEIRS))
    wire.clock.run()
    assert active.notices[-1] == Notice.ALTERNATE_FAILED
    assert active.last_message.status == AprStatus.IS_CURRENT_PATH


def test_a_disconnect_gets_through_by_the_alternate_path_when_the_primary_is_dead():
    wire, active, passive = connected_pair(alternate=True)
    wire.dead_ports.add(1)
    active.connection.disconnect()
    wire.clock.run()
    for end in (active, passive):
        assert end.notices[-2:] == [Notice.DISCONNECTED, Notice.TIMEWAIT_EXIT]


def test_an_adapter_that_cannot_migrate_declines_alternate_paths():
    subject = Subject()
    subject.station.manager.alternate_paths = False
    subject.receive(peer_req(alternate=peer_path(2)))
    subject.do("accept")
    subject.do("RTU")
    assert subject.wire.log[0].failover == 1
    assert subject.receive(subject.message("LAP"))[0].status == AprStatus.UNSUPPORTED
    assert subject.connection.alternate is None
