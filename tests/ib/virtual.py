"""A virtual clock, and CMs that talk over a wire on it."""

import heapq
import itertools
import random

from rdmacm_core.transport import ConnParam
from rdmacm_ib import PathRecord
from rdmacm_ib.cm.connection import Timing
from rdmacm_ib.cm.manager import Manager
from rdmacm_ib.cm.messages import decode
from rdmacm_ib.cm.routes import Hop, Route

SERVICE = 0x1061D2F


class Alarm:
    def __init__(self, callback):
        self.callback = callback

    def cancel(self):
        self.callback = None


class Clock:
    def __init__(self):
        self.now = 0.0
        self._alarms = []
        self._order = itertools.count()

    def call_later(self, delay, callback):
        return self.call_at(self.now + delay, callback)

    def call_at(self, when, callback):
        alarm = Alarm(callback)
        heapq.heappush(self._alarms, (when, next(self._order), alarm))
        return alarm

    def run(self, seconds=float("inf"), until=lambda: False):
        """Go from alarm to alarm until `until()`, or the time is up, or no alarm is left."""
        end = self.now + seconds
        for _ in range(100_000):
            if until():
                return
            if not self._alarms or self._alarms[0][0] > end:
                self.now = end if end < float("inf") else self.now
                return
            when, _, alarm = heapq.heappop(self._alarms)
            if alarm.callback:
                self.now = max(self.now, when)
                alarm.callback()
        raise AssertionError("the simulation does not end")


def route(source, destination, port=1):
    """Port n of the station with LID x has LID x + n - 1."""
    dlid, slid = destination + port - 1, source + port - 1
    path = PathRecord(dlid.to_bytes(16), slid.to_bytes(16), dlid, slid)
    return Route(path, Hop(path.ah_attr(port)))


class Wire:
    """Loses, repeats and delays MADs. Everything that is sent is noted in `log`."""

    def __init__(self, seed=0, loss=0.0, duplication=0.0, delays=(0.001,)):
        self.clock = Clock()
        self.random = random.Random(seed)
        self.loss, self.duplication, self.delays = loss, duplication, delays
        self.dead_ports = set()
        self.stations = {}
        self.log = []

    def station(self, lid):
        self.stations[lid] = Station(self, lid)
        return self.stations[lid]

    def carry(self, source, mad, hop):
        self.log.append(decode(mad))
        port = hop.ah_attr.port_num
        station = self.stations.get(hop.ah_attr.dlid - port + 1)
        if station is None or port in self.dead_ports:
            return
        back = route(station.lid, source, port).hop
        for _ in range(1 + (self.random.random() < self.duplication)):
            if self.random.random() >= self.loss:
                delay = self.random.choice(self.delays)
                self.clock.call_later(delay, lambda: station.manager.receive(mad, back))


class End:
    """The user of a connection. It notes what it hears, and `react` may do more."""

    def __init__(self, react=lambda end, notice: None):
        self.react = react
        self.notices = []
        self.last_message = None
        self.connection = None

    def on_notice(self, notice, message):
        self.notices.append(notice)
        self.last_message = message
        self.react(self, notice)

    def accept_path(self, path, sender):
        return Route(path, Hop(path.ah_attr(path.slid % 10 + 1)))


class Station:
    """The host of one manager. Its LID is a multiple of ten."""

    def __init__(self, wire, lid):
        self.wire, self.lid = wire, lid
        self.manager = Manager(self, guid=0xCA00 + lid, seed=wire.random.random())
        self.children = []

    def now(self):
        return self.wire.clock.now

    def send(self, mad, hop):
        self.wire.carry(self.lid, mad, hop)

    def wake_at(self, deadline):
        self.wire.clock.call_at(deadline, self.manager.expire)

    def listen(self, make_end=End, then=lambda end: None):
        def on_request(connection, request, sender):
            end = connection.user = make_end()
            end.connection = connection
            connection.take_request(request, sender, end)
            self.children.append(end)
            then(end)
            return True

        self.manager.listen(SERVICE, on_request)

    def create(self, end=None):
        end = end or End()
        end.connection = self.manager.create(end, Timing())
        return end

    def connect(self, lid, end=None, qpn=11, alternate=False):
        end = self.create(end)
        second = route(self.lid, lid, 2) if alternate else None
        end.connection.connect(SERVICE, route(self.lid, lid), ConnParam(qp_num=qpn), second)
        return end

    def resolve(self, lid, end=None):
        end = self.create(end)
        end.connection.resolve(SERVICE, route(self.lid, lid), b"")
        return end
