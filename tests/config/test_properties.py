"""Any input gives a config that survives being written out, or a ConfigError."""

import json
from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st

from rdmacm_core import Address, ConfigError, EndpointConfig, load_config
from rdmacm_core.config import resolve
from tests.support.fuzzing import parser_settings

KEYS = [*EndpointConfig.model_fields, "roce", "roce.mtu", "ib.pkey", "iwarp.ready_to_receive"]
PIECES = [
    *("rdma://", "ib://", "iwarp://", "gid:", "[", "]", "fe80::1", "::1", "%", "%25", "lo", ":"),
    *("10.0.0.0", "/8", "/", "?", "&", "=", ",", " ", "7471", "1", "e9", ".", "-", "KiB", "s", "h"),
    *("0x", "none", "soft", "read", "linger=", "source=", "allow=", "transports=", "roce.tos="),
]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=8).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)


def check_outcome(make):
    try:
        config = make()
    except ConfigError as error:
        assert str(error) and str(error).replace("\n", "").isprintable()
    else:
        assert EndpointConfig(**json.loads(config.model_dump_json())) == config


@parser_settings
@given(texts)
@example("fe80::1%25gid:")
@example("[fe80::1%25%25x]")
def test_any_url(url):
    check_outcome(lambda: resolve(url, None, {}))


@parser_settings
@given(st.dictionaries(st.sampled_from(KEYS), values, min_size=1, max_size=2))
def test_any_settings(table):
    check_outcome(lambda: EndpointConfig(**table))


@parser_settings
@given(
    suffix=st.sampled_from(["toml", "yaml", "json"]),
    start=st.integers(0, 700),
    length=st.integers(0, 20),
    junk=st.binary(max_size=3) | texts.map(str.encode),
)
def test_any_damage_to_a_file(tmp_path_factory, suffix, start, length, junk):
    clean = (Path(__file__).parent / "fixtures" / f"v1.{suffix}").read_bytes()
    path = tmp_path_factory.getbasetemp() / f"damaged.{suffix}"
    path.write_bytes(clean[:start] + junk + clean[start + length :])
    check_outcome(lambda: next(iter(load_config(path).values())))


hosts = (
    st.ip_addresses().filter(lambda ip: not ip.is_link_local).map(str)
    | st.sampled_from(["lo", "eth0.100", "25", "251", "3"]).map("fe80::1%".__add__)
    | st.sampled_from(["localhost", "storage-1.example", "3com"])
)


@parser_settings
@given(hosts, st.integers(0, 65535), st.sampled_from([None, "ib", "roce", "iwarp"]))
def test_a_printed_address_parses_back(host, port, transport):
    address = Address.checked(host, port).on(transport)
    [parsed] = resolve(str(address), None, {}).addresses
    assert (parsed, parsed.transport) == (address, transport)
