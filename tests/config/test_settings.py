import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest
from pydantic import Field

import rdmacm_core as rdma
from rdmacm_core import Address, CmId, ConfigError, EndpointConfig
from rdmacm_core.config import resolve
from rdmacm_core.transport import (
    Duration,
    Plugin,
    Size,
    TransportSettings,
    hookimpl,
    register_plugin,
    unregister_plugin,
)
from rdmacm_roce.config import RoceConfig
from tests.support.targets import own_loopback


def from_url(url, config=None, **overrides):
    return resolve(url, config, overrides)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        ("2s", 2),
        ("250 ms", 0.25),
        (" 1.5 Min ", 90),
        ("40µs", 4e-5),
        ("3", 3),
        ("1m30s", 90),
        ("1h0m0.5s", 3600.5),
        ("1 min 30 s", 90),
        ("1e3ms", 1),
        ("500ns", 5e-7),
        (timedelta(0, 4), 4),
    ],
)
def test_durations(written, seconds):
    assert EndpointConfig(linger=written).linger == seconds


@pytest.mark.parametrize(
    ("written", "size"),
    [("64 KiB", 65536), ("64kb", 64000), ("1.5Mi", 3 << 19), ("1_024", 1024), (1e6, 1_000_000)],
)
def test_sizes(written, size):
    assert EndpointConfig(recv_size=written).recv_size == size


@pytest.mark.parametrize(("written", "size"), [("4.1 GB", 4_100_000_000), ("2.01 kB", 2010)])
def test_a_size_with_a_fraction_is_exact(written, size):
    assert EndpointConfig(max_message_size=written).max_message_size == size


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"recv_size": "64k"}, "ambiguous: write '64 KiB' or '64 KB'"),
        ({"recv_size": "1,024"}, "must be a size"),
        ({"recv_size": "1.024"}, "whole number"),
        ({"backlog": "1.000"}, "no separators"),
        ({"backlog": "1.5e0"}, "fractional"),
        ({"linger": "1m30"}, "must be a duration"),
        ({"linger": "25d"}, "less than or equal to 2073600"),
        ({"recv_size": 255}, "256"),
        ({"linger": "-1s"}, "greater than or equal to 0"),
        ({"linger": float("nan")}, "finite"),
        ({"linger": True}, "must be a number"),
        ({"backend": "hard"}, "'kernel' or 'soft'"),
        ({"transports": []}, "at least one"),
        ({"transports": ["iwrap"]}, "did you mean 'iwarp'"),
        ({"allow": "none"}, "not a network"),
        ({"allow": ["10.1.2.3/8"]}, "write '10.0.0.0/8' or '10.1.2.3'"),
        ({"address": ""}, "empty"),
        ({"address": ("h", True)}, "port True"),
        ({"address": ("::1", 1, 0, True)}, "not a URL or an address"),
        ({"roce": b'{"tos": 4}'}, "must be a table"),
        ({"source": ("h", 1, 2)}, "not a URL or an address"),
        ({"address": "roce://h:1", "transports": ["ib"]}, "must include 'roce'"),
        ({"address": "iwarp://h:1?backend=kernel&iwarp.crc=no"}, "only on the soft backend"),
        ({"roce": {"toss": 1}}, "roce.toss: unknown key .did you mean 'tos'"),
        ({"\x1b[2J": 1}, r"^'\\x1b"),
    ],
)
def test_bad_settings_raise_config_error(settings, expected):
    with pytest.raises(ConfigError, match=expected) as caught:
        EndpointConfig(**settings)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("key", ["max_message_size", "receive_limit"])
def test_a_limit_of_no_bytes_is_refused(key):
    with pytest.raises(ConfigError, match="greater than or equal to 1"):
        EndpointConfig(**{key: 0})


def test_a_config_is_a_frozen_value():
    config = EndpointConfig(address="roce://h:1", allow="::1", roce=RoceConfig(tos=3))
    assert {config, pickle.loads(pickle.dumps(config))} == {EndpointConfig(**config.model_dump())}
    assert config != EndpointConfig(address="roce://h:1", allow="::1", roce={"tos": 4})
    assert (list(config.settings), config.iwarp.crc) == (["roce"], True)
    with pytest.raises(ValueError, match="frozen"):
        config.linger = 1


def test_keywords_override_the_url_which_overrides_the_config():
    config = EndpointConfig(linger=1, backlog=1, keepalive=1, roce={"tos": 1, "mtu": 512})
    url = "rdma://h:9?backlog=2&keepalive=2&roce.tos=2"
    merged = from_url(url, config, keepalive=3, roce={"gid_index": 3})
    assert (merged.linger, merged.backlog, merged.keepalive) == (1, 2, 3)
    assert (merged.roce.mtu, merged.roce.tos, merged.roce.gid_index) == (512, 2, 3)


def test_a_named_scheme_replaces_the_transports_and_rdma_keeps_them():
    config = EndpointConfig(transports=["ib", "roce"])
    assert from_url("rdma://h:1", config).transports == ("ib", "roce")
    assert from_url("iWARP://h:1/", config).transports == ("iwarp",)
    assert from_url(Address("h", 1, "iwarp"), config).transports == ("iwarp",)
    assert from_url("iwarp://h:1", config, transports="roce").transports == ("roce",)


def test_a_repeat_is_cached_but_values_that_merely_compare_equal_are_not_confused():
    assert from_url("rdma://h:1", backlog=1) is from_url("rdma://h:1", backlog=1)
    with pytest.raises(ConfigError):
        from_url("rdma://h:1", backlog=True)
    for secret in (b"a" * 32, b"b" * 32):
        assert from_url("rdma://h:1", EndpointConfig(secret=secret)).load_secrets() == (secret,)
    for transport in ("ib", "roce"):
        config = EndpointConfig(address=f"{transport}://h:1", transports="ib,roce")
        assert from_url(None, config, linger=1).addresses[0].transport == transport
    assert from_url(Address("h", 1, "ib")).transports != from_url(Address("h", 1)).transports


@pytest.mark.parametrize("host", ["[fe80::1%lo]", "[fe80::1%25lo]", "[FE80:0::1%lo]"])
def test_a_zone_survives_url_config_and_sockaddr(host):
    config = EndpointConfig(**from_url(f"rdma://{host}:7471").model_dump())
    assert config.addresses[0].sockaddr == ("fe80::1", 7471, 0, socket.if_nametoindex("lo"))
    assert from_url(config.addresses[0].sockaddr).addresses == config.addresses


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rdma://[fe80::1]:7471", r"needs a zone.*\[fe80::1%eth0\]:7471"),
        ("tcp://h:1", "unknown transport 'tcp'.*installed: "),
        ("rdma://h:65536", "0 to 65535"),
        ("rdma://7471", "has no host"),
        ("rdma:/h:1", "is not host:port"),
        ("rdma://h:1?backend", "has no value"),
        ("rdma://h:1?linger=1&linger=2", "given twice"),
        (7471, "not a URL"),
    ],
)
def test_bad_urls(url, expected):
    with pytest.raises(ConfigError, match=expected):
        from_url(url)


@contextmanager
def pipe_plugin(parse_address=lambda text: Address(text, opaque=True), name="pipe"):
    class PipeSettings(TransportSettings):
        chunk: Size = 1
        depth: int = Field(1, alias="queueDepth")

    class Namespace:
        @hookimpl
        def rdmacm_plugin(self):
            return Plugin(
                name=name,
                contract_version=1,
                backends=[],
                settings=PipeSettings,
                parse_address=parse_address,
            )

    register_plugin(Namespace())
    try:
        yield PipeSettings
    finally:
        unregister_plugin(name)


@pytest.mark.parametrize("path", ["/tmp/x", "/tmp/a b,c%20d", "/tmp/what?linger=1"])
def test_a_plugin_reads_its_own_addresses_and_table(path):
    with pipe_plugin():
        config = from_url(f"pipe://{path.replace('?', '%3F')}?pipe.chunk=2KiB")
        assert (config.addresses, config.pipe.chunk) == ((Address(path, opaque=True),), 2048)
        assert from_url(str(config.addresses[0])).addresses == config.addresses


def test_a_plugins_own_refusal_of_an_address_is_passed_on_as_it_is():
    def refuse(text):
        raise ConfigError("a pipe needs an absolute path")

    with pipe_plugin(refuse), pytest.raises(ConfigError, match="address: a pipe needs"):
        from_url("pipe://x")


def test_a_plugins_field_goes_by_its_name_and_by_its_alias():
    with pipe_plugin():
        config = EndpointConfig(pipe={"queueDepth": 2})
        assert config.replace(linger=1).pipe.depth == 2
        assert EndpointConfig(**config.model_dump()).pipe.depth == 2


def test_a_mistake_is_traced_to_its_place_when_a_transport_has_a_hyphen(monkeypatch):
    monkeypatch.setenv("RDMACM_MY_PIPE__CHUNK", "big")
    expected = "variable RDMACM_MY_PIPE__CHUNK: my-pipe.chunk: 'big'"
    with pipe_plugin(name="my-pipe"), pytest.raises(ConfigError, match=expected):
        EndpointConfig.from_env()


@pytest.mark.parametrize(("table", "expected"), [({"tos": 256}, "roce.tos: 256"), (3, "roce: 3")])
def test_an_id_names_the_table_of_a_bad_setting(table, expected):
    with pytest.raises(ConfigError, match=expected):
        CmId(settings={"roce": table})


def test_a_plugin_installed_anew_is_asked_anew():
    for _ in range(2):
        with pipe_plugin() as model:
            assert type(from_url("pipe:///tmp/x?pipe.chunk=2").pipe) is model


def test_only_what_is_named_is_imported():
    code = (
        "import sys; from rdmacm_core.config import resolve; resolve('iwarp://h:1', None, {});"
        "print(*{'rdmacm_iwarp', 'rdmacm_ib', 'rdmacm_roce', 'yaml', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "rdmacm_iwarp\n"


def test_replace_gives_a_checked_copy():
    config = EndpointConfig(address="roce://h:1", linger=1, roce={"tos": 1, "mtu": 512})
    copy = config.replace(backlog="7", roce={"tos": 2})
    assert (copy.backlog, copy.linger, copy.roce.tos, copy.roce.mtu) == (7, 1, 2, 512)
    assert (config.backlog, config.roce.tos, config.replace()) == (1024, 1, config)
    assert config.replace(address="iwarp://g:2").transports == ("iwarp",)
    with pytest.raises(ConfigError, match="did you mean 'linger'"):
        config.replace(lingr=1)


@pytest.mark.parametrize(
    ("untidy", "tidy"),
    [
        ({"address": "rdma://*:7471"}, {"address": "0.0.0.0:7471"}),
        ({"address": ("*", 7471)}, {"address": "0.0.0.0:7471"}),
        ({"address": "a:1, b:2,"}, {"address": ["a:1", "b:2"]}),
        ({"address": "roce://a:1,"}, {"address": "roce://a:1"}),
        ({"address": "roce://a:1, iwarp://b:2"}, {"address": ["roce://a:1", "iwarp://b:2"]}),
        ({"address": '["[::1]:1", "b:2"]'}, {"address": "[::1]:1,b:2"}),
        ({"address": "a:1 [::1]:2\n c:3"}, {"address": ["a:1", "[::1]:2", "c:3"]}),
        ({"address": " roce://a:1 iwarp://b:2"}, {"address": ["roce://a:1", "iwarp://b:2"]}),
        ({"address": "roce://[::FFFF:a00:1]:1"}, {"address": "roce://10.0.0.1:1"}),
        ({"address": ("::ffff:10.0.0.1", 1, 0, 0)}, {"address": "10.0.0.1:1"}),
        ({"source": "::ffff:10.0.0.1"}, {"source": "10.0.0.1"}),
        ({"allow": "::ffff:10.0.0.0/104, ::ffff:1.2.3.4"}, {"allow": "10.0.0.0/8, 1.2.3.4"}),
        ({"max_connections": "1.048576e+06"}, {"max_connections": 1 << 20}),
        ({"transports": "ib,roce, "}, {"transports": ["ib", "roce"]}),
        ({"allow": "10.0.0.0/8,"}, {"allow": ["10.0.0.0/8"]}),
        ({"source": "2001:db8::5:1234"}, {"source": "[2001:db8::5:1234]"}),
    ],
)
def test_other_spellings_are_read_as_meant(untidy, tidy):
    assert EndpointConfig(**untidy).model_dump() == EndpointConfig(**tidy).model_dump()


@pytest.mark.parametrize("key", ["address", "source"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rdma://::1:7471", "brackets"),
        ("127.0.0.010", "leading zeros"),
        ("10.0.0.256:1", "0 to 255"),
        ("${HOST}:7471", "variable"),
        ("127.0.0.1:", "lacks its port"),
        ("rdma://[::1]:/", "lacks its port"),
        ("a:7471;b:7471", "several addresses"),
        ("a,b:7471", "a has no port|comma"),
        ("rdma://a,b:7471", "comma"),
    ],
)
def test_what_could_be_misread_is_refused_with_the_cause(key, text, cause):
    with pytest.raises(ConfigError, match=f"{key}: .*({cause})"):
        EndpointConfig(**{key: text})


@pytest.mark.parametrize("text", ["", ",", " , "])
def test_an_allow_of_empty_text_means_neither_everyone_nor_nobody(text):
    with pytest.raises(ConfigError, match="not a network"):
        EndpointConfig(allow=text)


@pytest.mark.parametrize("transport", ["ib", "roce", "iwarp"])
def test_an_ipv4_mapped_address_works_on_every_transport(transport):
    host = own_loopback()
    url = f"{transport}://[::ffff:{host}]:0?backend=soft"
    with rdma.listen(url) as listener, ThreadPoolExecutor() as pool:
        accepted = pool.submit(listener.accept, 30)
        target = Address(f"::ffff:{host}", listener.port, transport)
        with rdma.connect(target, backend="soft") as client, accepted.result():
            assert client.peer_address.host == listener.addresses[0].host == host


def test_a_fields_own_bounds_hold_beside_those_of_its_unit():
    class Narrow(TransportSettings):
        pause: Duration = Field(1, ge=1, le=2)

    assert Narrow(pause="2s").pause == 2
    for pause in ("0.5s", "3s"):
        with pytest.raises(ConfigError, match=r"than or equal to [12]$"):
            Narrow(pause=pause)
