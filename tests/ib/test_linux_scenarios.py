"""Replays through `CmId` what librdmacm did on Linux 6.12 with rxe, on a virtual clock.

linux_scenarios.json holds the recorded calls and their results, without the data path. A line is
"call id arguments => result". L and M listen, S, S2 and so on are their children, and data=A/B is
A bytes sent in a field of B. The CM, the id and the QPs are real; only QP 1 and time are not.
"""

import errno
import json
import re
import socket
import types
from pathlib import Path

import pytest

import rdmacm_core as rdma
from rdmacm_core import transport as contract
from rdmacm_core.transport import Address, EventType, Notification, Option, PortSpace, service
from rdmacm_core.verbs import AhAttr, QpAttrMask, QpInit, QpState
from rdmacm_ib import IbConfig, PathRecord
from rdmacm_ib.cma import CmAgent, IbCmId
from rdmacm_ib.engine import CAPABILITIES, Adapter, LocalLink, Mad, Port
from tests.ib.virtual import Clock

SCENARIOS = json.loads(Path(__file__).with_name("linux_scenarios.json").read_text())
HOST4, HOST6, SILENT = "192.0.2.2", "2001:db8:1::2", "192.0.2.1"  # Only names: nothing is sent.
TARGETS = {
    "host_without_rdma": {"C": SILENT},
    "ud_host_without_rdma": {"C": SILENT},
    "ipv6": {"C": HOST6},
    "ipv6_wildcard_listener": {"C": HOST6},
    "ipv6_wildcard_afonly": {"C": HOST6},
}

ESTABLISHED = "ESTABLISHED status=0"
# Each entry replaces lines of the recording, by their start. docs/internals/ib-cm.md says why.
DIFFERENCES = {
    # The RTU leaves when the REP arrives, not when the application fetches its event.
    "happy_path": {"get_event S ms=500": None},
    "request_never_answered": {"get_event S ms=5000": f"get_event S => S:{ESTABLISHED}"},
    "response_never_fetched": {"get_event S ms=200000": None},
    "destroy_active_after_accept": {
        "all_events": f"all_events => S:{ESTABLISHED} | S:DISCONNECTED status=0",
        "query_qp S": "query_qp S => RTS",
    },
    "destroy_passive_after_accept": {
        "all_events": f"all_events => C:{ESTABLISHED} | C:DISCONNECTED status=0",
        "query_qp C": "query_qp C => RTS",
    },
    # A REQ is repeated early.
    "backlog_1": {"get_event L ms=7000": "get_event L ms=7000 => S2:CONNECT_REQUEST [after 1.1 s]"},
    # A DREQ is always answered.
    "disconnect_both_at_once": {
        "all_events ms=2500": "all_events ms=2500 => S:DISCONNECTED status=0 | "
        "C:DISCONNECTED status=0 | S:TIMEWAIT_EXIT | C:TIMEWAIT_EXIT",
        "all_events ms=2000": "all_events ms=2000 => no event",
    },
    "disconnect_never_answered": {
        "get_event C ms=120000": "get_event C => C:DISCONNECTED status=0 [after 2.0 s]",
        "all_events": "all_events ms=2500 => C:TIMEWAIT_EXIT | S:TIMEWAIT_EXIT",
    },
    # Closing a listener rejects all of its children that are not yet accepted.
    "listener_destroyed_request_fetched": {
        "get_event C ms=700": "get_event C => C:REJECTED status=28",
        "create_qp S": "create_qp S => -1 EINVAL",
        "accept S": "accept S => -1 EINVAL",
        "get_event C => C:ESTABLISHED": None,
        "get_event S": None,
    },
    # Too much private data is an error that changes nothing.
    "accept_data_197": {
        "get_event C": "get_event C => no event",
        "query_qp C": "query_qp C => INIT",
        "query_qp S": "query_qp S => INIT",
    },
    "ud_data_over_limit": {"all_events": "all_events => no event"},
    # Access flags follow the accepted depth.
    "depth_accept_zero": {"query_qp S": "query_qp S => RTS qp_access_flags=0x2"},
    # Loopback is an address like any other, not a wildcard.
    "bind_conflicts": {"bind B9": "bind B9 192.0.2.2 23429 => 0"},
    # A unicast group has a real errno.
    "multicast_ipv4": {"get_event B ms=700": "get_event B => B:MULTICAST_ERROR status=-22"},
}


def gid(address):
    packed = address.packed
    return packed if len(packed) == 16 else bytes(10) + b"\xff\xff" + packed


class VirtualAgent(CmAgent):
    def __init__(self, folder, clock):
        self.clock = clock
        ports = [Port(gid=gid(Address(host)), mtu=1024) for host in (HOST4, HOST6)]
        super().__init__(Adapter("virtual0", LocalLink(folder), ports))

    def now(self):
        return self.clock.now

    def call_later(self, delay, callback):
        return self.clock.call_later(delay + 1e-9, callback)

    def send(self, mad, hop):
        if hop.ah_attr.dgid in [port.gid for port in self.adapter.ports]:
            arrival = Mad(mad, hop.ah_attr, 0xFFFF, 0)  # Both ends are on one port.
            self.clock.call_later(1e-4, lambda: self.adapter.on_mad(arrival))


class RxeLikeId(IbCmId):
    """Supplies the paths that Linux makes for RoCE."""

    def bind(self, address):
        self.attach(self.shared_agent, address)

    def resolve_addr(self, destination, timeout):
        self.bind(Address(HOST4 if destination.family == socket.AF_INET else HOST6))
        self.peer_address = destination
        self.owner.report(EventType.ADDR_RESOLVED)

    def find_paths(self):
        life = self.ack_timeout - 1 if self.ack_timeout else 16
        ends = gid(self.peer_address), gid(self.local_address)
        return [PathRecord(*ends, mtu=3, packet_life=life, hop_limit=64, traffic_class=self.tos)]

    def find_group(self, group):
        return AhAttr(gid(group), is_global=True)


class VirtualTransport(contract.Transport):
    capabilities = CAPABILITIES
    binds_wildcard = True

    def __init__(self, agent):
        self.agent = agent

    def create_id(self, owner):
        made = RxeLikeId(owner, self)
        made.shared_agent = self.agent
        return made

    def devices(self, settings):
        return []


class Replay:
    def __init__(self, name, clock):
        self.clock, self.targets = clock, TARGETS.get(name, {})
        datagrams = name.startswith(("ud_", "multicast_ipv4"))
        self.space = PortSpace.UDP if datagrams else PortSpace.TCP
        self.ids, self.channels, self.qps, self.attrs = {}, {}, {}, {}
        self.port = self.children = 0

    def close(self):
        for each in (*self.qps.values(), *self.ids.values(), *self.channels.values()):
            each.close()

    def run(self, line):
        call, _, expected = line.partition(" => ")
        expected, _, took = expected.partition(" [after ")
        verb, *words = call.split()
        options = dict(word.split("=") for word in words if "=" in word)
        start = self.clock.now
        try:
            result = getattr(self, verb)(*[word for word in words if "=" not in word], **options)
        except OSError as error:
            result = f"-1 {errno.errorcode[error.errno]}"
        assert matches(result or "0", expected), f"{line}\n  gave {result}"
        if took:
            assert self.clock.now - start == pytest.approx(float(took[:-3]), rel=0.02, abs=0.1)
        if verb != "disconnect":  # Two of these in a row are meant to cross.
            self.advance(0.001)

    def advance(self, seconds, until=lambda: False):
        with service.lock:
            self.clock.run(seconds, until)

    def id(self, name, space=None):
        if name not in self.ids:
            self.channels[name] = rdma.EventChannel()
            self.ids[name] = rdma.CmId(
                self.channels[name],
                port_space=space or self.space,
                transports="virtual",
                settings={"virtual": {"min_rnr_timer": 0}},
            )
        return self.ids[name]

    def resolved(self, name):
        cm_id = self.id(name)
        if cm_id.state == rdma.State.IDLE:
            cm_id.resolve_addr((self.targets.get(name, HOST4), self.port))
            cm_id.resolve_route()
            resolutions = [self.channels[name].get(0).type for _ in range(2)]
            assert resolutions == [EventType.ADDR_RESOLVED, EventType.ROUTE_RESOLVED]
        return cm_id

    def fetch(self, channels, ms):
        """The next event of any of the channels, in the recording's words."""
        found = []

        def ready():
            for channel in channels:
                try:
                    found.append(channel.get(0))
                    return True
                except rdma.Timeout:
                    pass

        self.advance(int(ms) / 1000, ready)
        if not found:
            return None
        event = found[0]
        if event.type == EventType.CONNECT_REQUEST:
            self.children += 1
            child = f"S{self.children}" if self.children > 1 else "S"
            self.ids[child], self.channels[child] = event.id, event.id.channel
        name = next(name for name, cm_id in self.ids.items() if cm_id is event.id)
        param, data = event.param, event.private_data
        sent = len(data.rstrip(b"\0"))
        assert data[:sent] == pattern(sent)
        return (
            f"{name}:{event.type.name} status={event.status} data={sent}/{len(data)} "
            f"rr={param.responder_resources} depth={param.initiator_depth} "
            f"retry={param.retry_count} rnr={param.rnr_retry_count} qkey={param.qkey:#x}"
        )

    def get_event(self, name, ms=5000):
        return self.fetch([self.channels[name]], ms) or "no event"

    def all_events(self, ms=700):
        channels = list(dict.fromkeys(self.channels.values()))
        return " | ".join(iter(lambda: self.fetch(channels, ms), None)) or "no event"

    def sleep(self, ms):
        self.advance(int(ms) / 1000)

    def create_id(self, name, ps):
        self.id(name, PortSpace[ps.upper()])

    def set_option(self, name, option, value):
        self.id(name).set_option(Option[option], int(value))

    def bind(self, name, host, port):
        self.id(name).bind_addr((host, int(port)))
        self.port = int(port)

    def listen(self, name, backlog=0):
        self.id(name).listen(int(backlog))

    def create_qp(self, name, external=None):
        cm_id = self.resolved(name)
        if external:
            cq = cm_id.device.create_cq()
            self.qps[name] = cm_id.pd.create_qp(QpInit(cq, cq))
        else:
            self.qps[name] = cm_id.create_qp()
        qp, attrs = self.qps[name], self.attrs.setdefault(name, {})

        def modify(attr, original=qp.modify):
            original(attr)
            attrs.update(fields_of(attr))

        qp.modify = modify

    def destroy_qp(self, name):
        self.qps[name].close()
        return "done"

    def query_qp(self, name, full=None):
        attrs = dict(self.attrs[name])
        for depth in ("max_rd_atomic", "max_dest_rd_atomic"):  # rxe rounds up to a power of two.
            attrs[depth] = 1 << (attrs[depth] - 1).bit_length() if attrs.get(depth) else 0
        return f"{self.qps[name].state.name} {words_of(attrs)}"

    def init_qp_attr(self, name, state, apply=None):
        attr = self.id(name).init_qp_attr(QpState[state])
        if apply:
            self.qps[name].modify(attr)
        return f"0 mask={attr.mask:#x} qp_state={attr.qp_state.name} {words_of(fields_of(attr))}"

    def arguments(self, name, data=0, rr=1, depth=1, rnr=7, null=None):
        depths = {} if null else {"responder_resources": int(rr), "initiator_depth": int(depth)}
        qp_num = self.qps[name].qp_num if name in self.qps else None
        data = pattern(int(data))
        return {"private_data": data, "rnr_retry_count": int(rnr), "qp_num": qp_num, **depths}

    def connect(self, name, retry=7, **options):
        self.resolved(name).connect(retry_count=int(retry), **self.arguments(name, **options))

    def accept(self, name, retry=None, **options):
        self.id(name).accept(**self.arguments(name, **options))

    def reject(self, name, data=0):
        self.id(name).reject(pattern(int(data)))

    def establish(self, name):
        self.id(name).establish()

    def notify(self, name):
        self.id(name).notify(Notification.COMM_EST)

    def disconnect(self, name):
        self.id(name).disconnect()

    def destroy(self, name):
        self.id(name).close()

    def join(self, name, group):
        self.id(name).join_multicast((group, 0))

    def join_sendonly(self, name, group):
        self.id(name).join_multicast((group, 0), send_only=True)

    def leave(self, name, group):
        self.id(name).leave_multicast((group, 0))


FIELDS = {
    "qp_access_flags": QpAttrMask.ACCESS_FLAGS,
    "pkey_index": QpAttrMask.PKEY_INDEX,
    "port_num": QpAttrMask.PORT,
    "max_rd_atomic": QpAttrMask.MAX_QP_RD_ATOMIC,
    **{
        name: QpAttrMask[name.upper()]
        for name in ("qkey", "path_mtu", "min_rnr_timer", "timeout", "retry_cnt", "rnr_retry")
    },
    "max_dest_rd_atomic": QpAttrMask.MAX_DEST_RD_ATOMIC,
}


def fields_of(attr):
    return {name: getattr(attr, name) for name, bit in FIELDS.items() if attr.mask & bit}


def words_of(fields):
    in_hex = ("qp_access_flags", "qkey")
    return " ".join(f"{k}={v:#x}" if k in in_hex else f"{k}={v}" for k, v in fields.items())


def pattern(length):
    return bytes(1 + index % 255 for index in range(length))


def matches(result, expected):
    """Whether the result has all that was recorded. Only one id's events have an order."""
    # rxe's access flags include two for FLUSH, which the engine does not have.
    expected = re.sub(r"\(E[A-Z]+\)", "", expected).replace("=0x30e", "=0xe")
    ours, theirs = (
        sorted(text.split(" | "), key=lambda event: event.partition(":")[0])
        for text in (result, expected)
    )
    return len(ours) == len(theirs) and all(
        set(recorded.split()) <= set(got.split())
        for got, recorded in zip(ours, theirs, strict=True)
    )


@pytest.fixture
def agent(tmp_path_factory):
    agent = VirtualAgent(tmp_path_factory.mktemp("ib"), Clock())
    backends = [contract.BackendSpec("soft", lambda: VirtualTransport(agent))]
    plugin = contract.Plugin(
        name="virtual", contract_version=1, backends=backends, settings=IbConfig
    )
    module = types.ModuleType("virtual")
    module.rdmacm_plugin = contract.hookimpl(lambda: plugin)
    contract.register_plugin(module)
    yield agent
    contract.unregister_plugin("virtual")


@pytest.mark.parametrize("name", SCENARIOS)
def test_same_events_and_statuses_as_rxe(name, agent):
    replay, differences = Replay(name, agent.clock), dict(DIFFERENCES.get(name, {}))
    try:
        for line in SCENARIOS[name]:
            start = next((start for start in differences if line.startswith(start)), None)
            if line := differences.pop(start) if start else line:
                replay.run(line)
    finally:
        replay.close()
        replay.advance(float("inf"))
    assert not differences
    assert agent.manager.is_idle
