"""`transports` spells any order of fabrics."""

import dataclasses
from types import SimpleNamespace

import pytest

import rdmacm_core as rdma
from rdmacm_core.endpoint.fabrics import fabrics_for
from rdmacm_core.transport import hookimpl, register_plugin, unregister_plugin
from rdmacm_core.transport.registry import registry
from tests.support.targets import own_loopback

ADAPTERS = ["kernel ib", "kernel roce", "kernel iwarp"]


def order(**settings):
    fabrics = fabrics_for(rdma.EndpointConfig(**settings))
    return [str(fabric) for fabric in fabrics if not fabric.spec.same_host]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (None, [*ADAPTERS, "soft iwarp"]),
        ("rdma", [*ADAPTERS, "soft iwarp"]),
        ("ib:kernel,roce:kernel,iwarp", [*ADAPTERS, "soft iwarp"]),
        (" RoCE : Soft, RDMA", ["soft roce", *ADAPTERS, "soft iwarp"]),
        (["rdma:kernel", "roce"], [*ADAPTERS, "soft roce"]),
        (["iwarp:soft", "rdma"], ["soft iwarp", *ADAPTERS]),
    ],
)
def test_an_entry_may_name_its_backend_or_the_default_order(written, meant):
    assert order(transports=written) == meant


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"transports": "roce:hard"}, "'kernel' or 'soft', not 'hard'"),
        ({"transports": "rocee:soft"}, "did you mean 'roce'"),
        ({"transports": "roce:soft", "backend": "kernel"}, "rules out roce:soft"),
        ({"transports": "roce:kernel", "roce": {"gso": False}}, "only on the soft backend"),
    ],
)
def test_an_order_that_cannot_be_is_refused(settings, complaint):
    with pytest.raises(rdma.ConfigError, match=complaint):
        rdma.EndpointConfig(**settings)


def test_both_ends_follow_the_order(ends):
    listener = ends.listen(f"{own_loopback()}:0", transports=["roce:soft", "rdma"])
    assert [address.transport for address in listener.addresses] == ["roce", "iwarp"]
    for entries, taken in (["roce:soft", "rdma"], "roce"), (["roce:kernel", "iwarp"], "iwarp"):
        target = listener.addresses[0].on(None)
        client, _ = ends.join(listener, target, transports=entries, connect_stagger=60)
        assert (client.transport, client.backend) == (taken, "soft")


def test_a_shortcut_opens_last_and_unlisted_and_an_id_passes_it_over(ends):
    ib = registry.plugin("ib")
    spec = dataclasses.replace(ib.backends[1], default_rank=1, same_host=True)
    plugin = dataclasses.replace(ib, name="near", backends=[spec], parse_address=None)
    register_plugin(type("Near", (), {"rdmacm_plugin": hookimpl(lambda self: plugin)})())
    ends.stack.callback(unregister_plugin, "near")
    listener = ends.listen(f"{own_loopback()}:0")
    assert [address.transport for address in listener.addresses] == ["iwarp"]
    ports = [row.local_address.port for row in rdma.resources() if row.transport == "near"]
    assert ports == [listener.port]
    with rdma.CmId() as bare:
        bare.bind_addr((own_loopback(), 0))
        assert bare.transport == "iwarp"


@pytest.mark.parametrize(
    ("rank", "entries", "warnings"), [(15, None, 1), (15, ["mine", "rdma"], 0), (95, None, 0)]
)
def test_an_installed_plugin_reroutes_nothing_in_silence(caplog, rank, entries, warnings):
    iwarp = registry.plugin("iwarp")
    spec = dataclasses.replace(iwarp.backends[1], default_rank=rank)
    plugin = dataclasses.replace(iwarp, name="mine", backends=[spec])
    module = type("Mine", (), {"rdmacm_plugin": hookimpl(lambda self: plugin)})()
    fresh = type(registry)()
    fresh._entry_points["mine"] = SimpleNamespace(value="mine", dist=None, load=lambda: module)
    for backend in (None, "soft"):
        fresh.select(entries, backend)
    assert len(caplog.messages) == warnings
    assert all("the plugin mine (mine) before kernel roce" in text for text in caplog.messages)
