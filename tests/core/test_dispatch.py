"""Which transport gets an address, on made-up transports that only keep a record."""

import errno
import time
from types import SimpleNamespace

import pytest

import rdmacm_core as rdma
from rdmacm_core import transport as t
from rdmacm_core.cm import wildcard


class Settings(t.TransportSettings):
    knob: int = 0
    backend_only = {"knob": "soft"}  # noqa: RUF012


class Recorder(t.Transport):
    capabilities = t.Capabilities()

    def __init__(self, hosts, binds_wildcard=False):
        self.hosts, self.binds_wildcard = hosts, binds_wildcard
        self.listening, self.ports = {}, t.PortTable()

    def create_id(self, owner):
        return RecordedId(owner, self)

    def devices(self, settings):
        port = t.PortInfo(addresses=[t.Address(host) for host in self.hosts])
        return [t.DeviceInfo(name="rec0", capabilities=self.capabilities, ports=[port])]


class RecordedId(t.TransportId):
    lease = create_qp = connect = accept = reject = disconnect = resolve_addr = None

    def __init__(self, owner, recorder):
        super().__init__(owner)
        self.recorder = recorder

    def bind(self, address):
        if not address.is_wildcard and address.host not in self.recorder.hosts:
            raise t.NotMine("it has other addresses")
        self.lease = self.recorder.ports.reserve(self.owner, address)
        self.local_address = self.lease.address

    def listen(self, backlog):
        self.recorder.listening[str(self.local_address)] = self

    def close(self):
        if self.lease:
            self.recorder.listening.pop(str(self.local_address), None)
            self.lease.release()


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(wildcard, "RESCAN_INTERVAL", 0.01)
    rig = SimpleNamespace(
        kernel=Recorder(["127.0.0.2"]),
        soft=Recorder(["127.0.0.2", "127.0.0.3", "::1"], binds_wildcard=True),
    )

    class Plugin:
        @t.hookimpl
        def rdmacm_plugin(self):
            backends = [
                t.BackendSpec(name, lambda n=name: getattr(rig, n)) for name in ("kernel", "soft")
            ]
            return t.Plugin(name="rec", contract_version=1, backends=backends, settings=Settings)

    t.register_plugin(Plugin())
    with rdma.EventChannel() as rig.channel:
        yield rig
    t.unregister_plugin("rec")


def listening(rig, address, **choice):
    cm_id = rdma.CmId(rig.channel, **{"transports": "rec", **choice})
    cm_id.bind_addr(address)
    cm_id.listen()
    return cm_id


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_the_first_backend_that_claims_an_address_gets_it(rig):
    assert listening(rig, "127.0.0.2:1").backend == "kernel"
    assert listening(rig, "127.0.0.3:1").backend == "soft"
    assert listening(rig, "127.0.0.2:1", backend="soft").backend == "soft"


def test_an_unclaimed_address_gives_each_reason_and_leaves_the_id_idle(rig):
    cm_id = rdma.CmId(rig.channel, transports="rec")
    with pytest.raises(
        OSError, match=r"kernel rec: it has other.*soft rec: it has other"
    ) as caught:
        cm_id.bind_addr("127.0.0.4:1")
    assert (caught.value.errno, cm_id.state) == (errno.ENODEV, rdma.State.IDLE)


def test_a_setting_that_the_chosen_backend_would_ignore_is_an_error(rig):
    with pytest.raises(rdma.ConfigError, match=r"rec\.knob works only on the soft"):
        listening(rig, "127.0.0.2:1", settings={"rec": {"knob": 1}})
    assert listening(rig, "127.0.0.3:1", settings={"rec": {"knob": 1}}).backend == "soft"


def test_a_wildcard_is_bound_whole_where_nothing_collides(rig):
    listening(rig, "0.0.0.0:5", backend="soft")
    assert [*rig.soft.listening] == ["0.0.0.0:5"]


def test_a_wildcard_is_shared_out_on_one_port_and_follows_changes(rig):
    root = listening(rig, "[::]:0")
    port = root.local_address.port
    assert [*rig.kernel.listening] == [f"127.0.0.2:{port}"]
    assert [*rig.soft.listening] == [f"127.0.0.3:{port}", f"[::1]:{port}"]
    rig.kernel.hosts = ["127.0.0.3"]
    eventually(lambda: [*rig.kernel.listening] == [f"127.0.0.3:{port}"])
    eventually(lambda: {*rig.soft.listening} == {f"127.0.0.2:{port}", f"[::1]:{port}"})
    root.close()
    assert not rig.kernel.listening and not rig.soft.listening


def test_a_hidden_endpoint_loses_its_device_in_silence(rig):
    root = listening(rig, "0.0.0.0:5")
    with t.service.lock:
        rig.kernel.hosts = []
        rig.kernel.listening["127.0.0.2:5"].owner.report(t.EventType.DEVICE_REMOVAL)
    eventually(lambda: not rig.kernel.listening)
    with pytest.raises(TimeoutError):
        rig.channel.get(0)
    assert root.state is rdma.State.LISTEN


def test_a_wildcard_whose_port_is_taken_anywhere_is_undone_everywhere(rig):
    listening(rig, "127.0.0.3:5")
    with pytest.raises(OSError) as caught:
        listening(rig, "0.0.0.0:5")
    assert caught.value.errno == errno.EADDRINUSE
    assert listening(rig, "127.0.0.2:5").backend == "kernel"


def test_an_unknown_transport_suggests_the_nearest():
    with pytest.raises(rdma.ConfigError, match="did you mean 'iwarp'"):
        rdma.CmId(transports="iwrap")
