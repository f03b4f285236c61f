"""Two CMs on a bad wire, whose users answer late, reject, or destroy at any step."""

from collections import Counter

import pytest

from rdmacm_core.transport import ConnParam
from rdmacm_ib.cm.states import CONNECTED, TRANSITIONS, Input, Notice, State
from tests.ib.virtual import End, Wire, route

CLIENT, SERVER = 10, 20
FINAL = {
    Notice.REJECTED,
    Notice.UNREACHABLE,
    Notice.PEER_GONE,
    Notice.DISCONNECTED,
    Notice.DISCONNECT_UNANSWERED,
    Notice.RESOLVED,
}
PAUSES = (0, 0.001, 0.5, 6, 30, 2000)


class Application(End):
    """Does the next thing after a random pause. What it ends itself needs no notice."""

    def __init__(self, wire, lids, destroyed_in):
        super().__init__()
        self.wire, self.lids, self.destroyed_in = wire, lids, destroyed_in
        self.ended_it = False

    def later(self, action, needs, pauses=PAUSES):
        def act():
            fits = needs in TRANSITIONS[self.connection.state]
            if fits and not self.ended_it and self.connection.state != State.IDLE:
                action()

        self.wire.clock.call_later(self.wire.random.choice(pauses), act)

    def maybe_destroy(self):
        if self.wire.random.random() < 0.12:
            self.later(self.destroy, Input.DESTROY, (0, 0.002, 0.6, 5, 7, 40))

    def destroy(self):
        self.destroyed_in[self.connection.state] += 1
        self.ended_it = True
        self.connection.destroy()

    def reject(self):
        self.ended_it = True
        self.connection.reject(b"no")

    def answer(self):
        self.ended_it = True
        self.connection.answer(0, 1, 2)

    def accept(self):
        self.connection.accept(ConnParam(qp_num=self.wire.random.getrandbits(24)))
        self.maybe_destroy()
        if self.wire.random.random() < 0.2:
            self.later(self.connection.comm_established, Input.COMM_EST)

    def establish(self):
        self.connection.establish()
        self.on_established()

    def load_alternate(self):
        self.connection.load_alternate(route(*self.lids, 2))
        self.maybe_destroy()

    def disconnect(self):
        self.connection.disconnect()
        self.maybe_destroy()

    def on_request(self):
        self.maybe_destroy()
        self.later(self.answer, Input.SEND_SIDR_REP)
        self.later(self.accept if self.wire.random.random() < 0.9 else self.reject, Input.SEND_REP)

    def on_established(self):
        self.later(self.load_alternate, Input.SEND_LAP)
        self.later(self.disconnect, Input.DISCONNECT)

    def on_notice(self, notice, message):
        assert not self.ended_it
        self.notices.append(notice)
        self.maybe_destroy()
        if notice == Notice.RESPONSE:
            agrees = self.wire.random.random() < 0.9
            self.later(self.establish if agrees else self.reject, Input.SEND_RTU)
        elif notice == Notice.ESTABLISHED and self.connection.state in CONNECTED:
            self.on_established()
        elif notice == Notice.DISCONNECTED:
            self.later(self.disconnect, Input.DISCONNECT)


def simulate(seed, loss, destroyed_in):
    wire = Wire(seed, loss, duplication=0.2, delays=(0.001, 0.001, 0.01, 1, 6))
    client, server = wire.station(CLIENT), wire.station(SERVER)
    server.listen(lambda: Application(wire, (SERVER, CLIENT), destroyed_in), Application.on_request)
    active = Application(wire, (CLIENT, SERVER), destroyed_in)
    if seed % 8:
        client.connect(SERVER, active, alternate=seed % 3 == 0)
    else:
        client.resolve(SERVER, active)
    active.maybe_destroy()
    wire.clock.run()
    return client, server, [active, *server.children]


@pytest.mark.parametrize("loss", [0.0, 0.05, 0.4, 0.85])
def test_both_sides_end_idle_with_one_final_event_each(loss):
    destroyed_in, finals = Counter(), Counter()
    for seed in range(1000):
        client, server, ends = simulate(seed, loss, destroyed_in)
        assert client.manager.is_idle and server.manager.is_idle, seed
        for end in ends:
            final = [notice for notice in end.notices if notice in FINAL]
            assert end.connection.state == State.IDLE, seed
            assert len(final) == 1 or (end.ended_it and not final), (seed, end.notices)
            after = end.notices[end.notices.index(final[0]) + 1 :] if final else []
            assert after in ([], [Notice.TIMEWAIT_EXIT]), (seed, end.notices)
            assert end.notices.count(Notice.ESTABLISHED) <= 1, seed
            finals.update(final)
        if loss < 0.1:
            assert len(ends) <= 2, f"seed {seed}: one request reached the application twice"
    assert {Notice.REJECTED, Notice.UNREACHABLE, Notice.DISCONNECTED, Notice.RESOLVED} <= {*finals}
    if loss == 0.05:  # We answer a LAP at once, so only another CM's MRA leads to MRA_LAP_RCVD.
        assert set(State) - set(destroyed_in) == {State.IDLE, State.MRA_LAP_RCVD}


def seconds_to_connect(seed, loss):
    """Until both sides are established, with users who answer at once."""
    wire = Wire(seed, loss, delays=(0.001, 0.02))
    client, server = wire.station(CLIENT), wire.station(SERVER)

    def accept(end):
        wire.clock.call_later(0, lambda: end.connection.accept(ConnParam(qp_num=22)))

    def establish(end, notice):
        if notice == Notice.RESPONSE:
            end.connection.establish()

    def both_connected():
        ends = [active, *server.children]
        return [end.connection.state for end in ends] == [State.ESTABLISHED] * 2

    server.listen(then=accept)
    active = client.connect(SERVER, End(establish))
    wire.clock.run(until=both_connected)
    assert both_connected(), seed
    return wire.clock.now


def test_at_five_percent_loss_99_of_100_connects_take_under_a_second():
    times = sorted(seconds_to_connect(seed, 0.05) for seed in range(2000))
    assert times[1800] > 0.1, "a tenth should have lost a packet"
    assert times[1980] < 1
