"""Any address of a host is enough. Loopback stands for the management network."""

import logging
import os
import time
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rdmacm_core as rdma
from rdmacm_core.endpoint.connecting import paths
from rdmacm_core.endpoint.connecting.connector import ping
from rdmacm_core.endpoint.suggestions import decode_suggestions
from tests.endpoint import proving
from tests.endpoint.scripted import PATIENCE, eventually
from tests.kernel.fakes import host, standin
from tests.kernel.gpus import dmabuf, gpu
from tests.support import gpu_node
from tests.support.fuzzing import parser_settings

__all__ = ["dmabuf", "gpu", "host", "standin"]

FABRICS = {"transports": ["ib:kernel", "roce:kernel", "iwarp"]}
SECRET = "s" * 32
ADAPTER = "192.0.2.10"
ONE = rdma.ListenerStats(accepted=1, refused=0, failed=0, waiting=0, open=1)
DICTIONARY = b"\nsoft iwarp://\nkernel iwarp://\nkernel roce://\nkernel ib://gid:[fe80::"


@pytest.fixture
def node(host, monkeypatch):
    """Ask for it before `ends`, so that it outlives the connections."""
    monkeypatch.setattr(paths.setbacks, "__dict__", vars(paths.Setbacks()))
    return host


@pytest.fixture
def roce(node):
    node.add_roce("mlx5_0", [ADAPTER])
    return node


def listen(ends, **settings):
    return ends.listen("rdma://0.0.0.0:0", **FABRICS | settings)


def join(ends, listener, at="127.0.0.1", **settings):
    return ends.join(listener, f"rdma://{at}:{listener.port}", **FABRICS | settings)


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if "adapters idle" in r.getMessage()]


def deflate(text):
    deflater = zlib.compressobj(wbits=-15, zdict=DICTIONARY)
    return deflater.compress(text.encode()) + deflater.flush()


@pytest.mark.parametrize("guard", ["open", "secret", "secret and domain"])
@pytest.mark.parametrize("fabric", ["roce", "ib", "iwarp"])
def test_the_management_address_leads_to_the_adapter(node, ends, caplog, fabric, guard):
    {
        "roce": lambda: node.add_roce("nic", [ADAPTER]),
        "ib": lambda: node.add_ib("nic", "fe80::2:c903:1:1", {0xFFFF: None}),  # No IPoIB.
        "iwarp": lambda: node.add_iwarp("nic", ADAPTER),
    }[fabric]()
    if fabric == "iwarp":  # Soft iWARP then takes only the addresses that no device has.
        node.add_interface("lo", ["127.0.0.1"])
    settings = {"secret": SECRET} if "secret" in guard else {}
    settings |= {"domain": ends.stack.enter_context(rdma.Domain())} if "domain" in guard else {}
    # Neither would fit an IB request or answer, and neither has to.
    question, answer = b"q" * 100, b"a" * 150
    listener = listen(ends, **settings)
    url = f"rdma://127.0.0.1:{listener.port}"
    connecting = ends.submit(rdma.connect, url, private_data=question, **FABRICS, **settings)
    server = ends.keep(listener.get_request(PATIENCE).accept(answer))
    client = ends.keep(connecting.result())
    for end in (client, server):
        assert (end.backend, end.transport, end.device) == ("kernel", fabric, "nic")
    assert (client.private_data, server.private_data) == (answer, question)
    client.send(b"over the adapter")
    assert server.recv(PATIENCE) == b"over the adapter"
    assert listener.stats == ONE and not warnings(caplog)


def test_a_ping_shows_the_path_that_a_client_would_get(roce, ends):
    config = rdma.EndpointConfig(address=f"127.0.0.1:{listen(ends).port}", **FABRICS)
    assert ends.keep(ping(config)).device == "mlx5_0"


@pytest.mark.parametrize("subnets", [1, 8])
def test_the_nearest_adapter_is_taken(node, ends, subnets):
    gpu_node.build(node, [f"10.1.{index % subnets}.{10 + index}" for index in range(8)])
    client, server = join(ends, listen(ends))
    assert client.device == server.device == "mlx5_4"


def test_the_adapter_beside_the_gpu_whose_memory_is_registered_is_taken(node, gpu, ends):
    gpu_node.build(node, [f"10.1.0.{10 + index}" for index in range(8)])
    gpu["pci_bus"] = int(gpu_node.gpu_address(1).split(":")[1], 16)
    domain = ends.stack.enter_context(rdma.Domain())
    with domain.register(gpu.array(4096), "r"):
        assert join(ends, listen(ends), domain=domain)[0].device == "mlx5_1"


def test_an_adapter_that_was_dialled_gives_way_only_to_a_faster_one(node, ends):
    for index, rate in enumerate([25, 400, 400]):
        node.add_roce(f"mlx5_{index}", [f"10.1.{index}.1"])
        node.write(node.port(f"mlx5_{index}") / "rate", f"{rate} Gb/sec")
    listener = listen(ends)
    assert join(ends, listener, "10.1.0.1")[0].device == "mlx5_1"
    assert join(ends, listener, "10.1.2.1")[0].device == "mlx5_2"


@pytest.mark.parametrize(
    ("url", "settings"),
    [
        ("iwarp://127.0.0.1", {}),
        ("rdma://127.0.0.1", {"source": "127.0.0.1", **FABRICS}),
        ("rdma://127.0.0.1", {"device": "soft-iwarp", **FABRICS}),
        ("rdma://127.0.0.1", {"transports": ["iwarp"]}),
        ("rdma://127.0.0.1", {"transports": ["iwarp", "roce:kernel"]}),
        ("rdma://127.0.0.1", {"backend": "soft"}),
    ],
)
def test_what_pins_the_path_or_rules_the_adapter_out_holds(roce, ends, url, settings):
    listener = listen(ends)
    assert ends.join(listener, f"{url}:{listener.port}", **settings)[0].backend == "soft"


def test_allow_holds_on_the_suggested_path_and_the_warning_comes_once(roce, ends, caplog):
    listener = listen(ends, allow="127.0.0.1")
    for _ in range(2):
        assert join(ends, listener)[0].backend == "soft"
    (warning,) = warnings(caplog)
    assert "mlx5_0: kernel roce to 192.0.2.10" in warning and "not allowed" in warning


def test_each_adapter_gets_its_own_cause(roce, ends, caplog):
    roce.add_roce("mlx5_1", [])
    roce.add_roce("mlx5_2", ["10.1.2.1"], state="1: DOWN")
    listener = ends.listen("rdma://127.0.0.1:0", **FABRICS)
    join(ends, listener)
    (warning,) = warnings(caplog)
    assert "mlx5_0: it does not lead to 127.0.0.1, and the listener has suggested no" in warning
    assert "mlx5_1: it has no address" in warning and "mlx5_2" not in warning


def test_an_adapter_that_cannot_be_opened_is_a_cause(node, ends, caplog):
    node.add_roce("mlx5_0", [ADAPTER], node=False)
    join(ends, listen(ends))
    assert "uverbs0" in warnings(caplog)[0]


def test_a_listener_warns_of_a_client_that_cannot_come_by_its_adapter(roce, ends, caplog):
    listener = listen(ends)
    ends.join(listener, f"iwarp://127.0.0.1:{listener.port}")
    assert "mlx5_0: the client has no adapter, or has pinned" in warnings(caplog)[0]


@pytest.mark.parametrize("adapters", ["none", "down"])
def test_a_host_with_no_active_adapter_is_quiet(node, ends, caplog, adapters):
    if adapters == "down":
        node.add_roce("mlx5_0", [ADAPTER], state="1: DOWN")
    listener = listen(ends)
    caplog.clear()
    assert join(ends, listener)[0].backend == "soft"
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_slow_adapter_still_wins(roce, ends):
    listener = listen(ends)
    with roce.library.holding("rdma_resolve_route") as waiting:
        joining = ends.submit(join, ends, listener, timeout=PATIENCE, connect_stagger=0.01)
        eventually(waiting)
        time.sleep(0.3)
    assert joining.result()[0].backend == "kernel"


def test_a_slow_adapter_that_was_dialled_beats_a_soft_answer(roce, ends):
    adapter, soft = ends.listen(f"roce://{ADAPTER}:0"), ends.listen()
    config = rdma.EndpointConfig(address=[adapter.addresses[0], soft.addresses[0]])
    accepted = ends.submit(adapter.accept, PATIENCE)
    with roce.library.holding("rdma_resolve_route"):
        connecting = ends.submit(rdma.connect, config, timeout=PATIENCE, connect_stagger=0.01)
        passed_over = ends.submit(soft.get_request(PATIENCE).accept)
        time.sleep(0.3)
    assert (
        ends.keep(connecting.result()).backend == ends.keep(accepted.result()).backend == "kernel"
    )
    assert isinstance(passed_over.exception(), rdma.ConnectionClosed)


def test_a_dead_fabric_is_waited_for_once_and_tried_again_later(roce, ends, caplog, monkeypatch):
    listener = listen(ends)
    with roce.library.holding("rdma_resolve_route"):
        assert join(ends, listener, timeout=1.5)[0].backend == "soft"
    assert "did not answer in time" in warnings(caplog)[0]
    assert join(ends, listener)[0].backend == "soft"  # It would have worked, had it been tried.
    later = time.monotonic() + paths.SETBACK_TIME
    monkeypatch.setattr(paths, "time", type("Clock", (), {"monotonic": lambda: later}))
    assert join(ends, listener)[0].backend == "kernel"


def test_an_adapter_that_is_silent_to_several_peers_is_not_waited_for_with_any():
    setbacks, address = paths.Setbacks(), rdma.Address(ADAPTER, 1)
    for port in range(5):
        setbacks.note("mlx5_0", address.with_port(port), "one peer")
    assert not setbacks.has("mlx5_0", address, "a new peer")
    for peer in ("a second", "a third"):
        setbacks.note("mlx5_0", address, peer)
    assert setbacks.has("mlx5_0", address, "a new peer")
    assert not setbacks.has("mlx5_1", address, "a new peer")
    setbacks.forgive("mlx5_0", address, "a fourth")
    assert not setbacks.has("mlx5_0", address, "a new peer")


def test_a_listener_that_will_not_wait_for_the_adapter_still_gets_its_client(roce, ends):
    listener = listen(ends, handshake_timeout=0.5)
    with roce.library.holding("rdma_resolve_route"):
        client, server = join(ends, listener, timeout=PATIENCE)
    client.send(b"soft")
    assert (server.backend, server.recv(PATIENCE)) == ("soft", b"soft")


@pytest.fixture
def followed(caplog):
    """Gives the attempts on an adapter that have failed so far, but for the one to loopback."""
    caplog.set_level(logging.DEBUG, "rdmacm.endpoint")

    def attempts():
        tried = (str(r.args[0]) for r in caplog.records if r.msg == "%s failed: %s")
        return [it for it in tried if it.startswith("kernel") and "127.0.0.1:" not in it]

    return attempts


def misled(ends, listed, **settings):
    """Connect to a listener whose answer has these bytes for its list."""
    listener = ends.listen(framing="raw")
    answer = proving.head(proving.ACCEPT, 3 | proving.PATHS, 0) + os.urandom(16)
    answer += bytes([len(listed)]) + listed
    accepted = ends.submit(lambda: ends.keep(listener.get_request(PATIENCE).accept(answer)))
    client = ends.keep(rdma.connect(listener.addresses[0].on(None), **FABRICS, **settings))
    assert accepted.result().recv(PATIENCE)[12] == 16  # COMMIT
    return client


BAD_LISTS = {
    "garbage": b"\xff" * 50,
    "cut": deflate(f"kernel roce://{ADAPTER}:9")[:-3],
    "bomb": deflate(f"kernel roce://{ADAPTER}:9\n" * 1000),
    "a name": deflate("kernel roce://localhost:9"),
    "a setting": deflate(f"kernel roce://{ADAPTER}:9?secret_file=x"),
    "ruled out": deflate(f"soft roce://{ADAPTER}:9\nkernel unix://x\nkernel ib://{ADAPTER}:9"),
    "no host": deflate("kernel roce://0.0.0.0:9\nkernel roce://224.0.0.1:9\nkernel roce://"),
    "out of reach": deflate("kernel roce://127.0.0.9:9"),
}


@pytest.mark.parametrize("name", BAD_LISTS)
def test_nothing_of_a_bad_list_is_followed(roce, ends, followed, name):
    assert misled(ends, BAD_LISTS[name]).backend == "soft"
    assert not followed()


def test_only_a_few_of_a_long_list_are_followed(roce, ends, followed):
    listed = deflate("\n".join(f"kernel roce://{ADAPTER}:{port}" for port in range(1, 61)))
    assert misled(ends, listed).backend == "soft"
    assert len(followed()) == paths.MAX_FOLLOWED_ON_A_FABRIC


@pytest.mark.parametrize("other", ["message", "accepts", "rejects"])
def test_another_listener_at_a_suggested_address_does_not_get_the_client(roce, ends, other):
    wrong = ends.listen(f"roce://{ADAPTER}:0", framing="message" if other == "message" else "raw")
    if other == "accepts":
        ends.submit(lambda: ends.keep(wrong.get_request(PATIENCE).accept(proving.head(2, 3, 0))))
    elif other == "rejects":
        ends.submit(lambda: wrong.get_request(PATIENCE).reject(proving.head(3, 0, 0)))
    assert misled(ends, deflate(f"kernel {wrong.addresses[0]}")).backend == "soft"
    assert other != "message" or wrong.stats.waiting == wrong.stats.accepted == 0


def test_a_recorded_request_learns_no_path(roce, ends):
    listener = listen(ends, secret=SECRET)
    ends.submit(lambda: listener.get_request(PATIENCE).accept())
    asked = proving.request(SECRET.encode(), features=3 | proving.PATHS)
    url = f"iwarp://127.0.0.1:{listener.port}"
    answer = ends.keep(rdma.connect(url, framing="raw", private_data=asked)).private_data
    listed, key = answer[33:-16], proving.mac(SECRET.encode(), "exchange", asked + answer[16:32])
    assert not decode_suggestions(listed, ["roce"])
    text = zlib.decompressobj(-15, DICTIONARY).decompress(proving.masked(key, listed))
    assert text == f"kernel roce://{ADAPTER}:{listener.port}".encode()


PIECES = ["kernel ", "roce://", "ib://gid:[", "::", "]", ":9", "\n", "1.2.3.4", "%", "?", "\0", "é"]


@parser_settings
@given(st.lists(st.sampled_from(PIECES)))
def test_no_list_raises(pieces):
    for _, address in decode_suggestions(deflate("".join(pieces)), ["ib", "roce"]):
        assert address.opaque or (address.packed and address.port)
