import codecs
import json
import os
import pickle
import subprocess
import sys
from ipaddress import ip_network
from pathlib import Path

import jsonschema
import pytest

from rdmacm_core import Address, ConfigError, EndpointConfig, load_config
from rdmacm_core.config.schema import file_schema

FIXTURES = Path(__file__).parent / "fixtures"
FORMATS = ["toml", "yaml", "json"]


@pytest.fixture(autouse=True)
def no_overrides(monkeypatch):
    for name in [name for name in os.environ if name.startswith("RDMACM_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def load(tmp_path):
    def load(content, suffix="toml"):
        path = tmp_path / f"site.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


@pytest.mark.parametrize("suffix", FORMATS)
def test_version_1_files_keep_their_meaning(suffix):
    storage, legacy = load_config(FIXTURES / f"v1.{suffix}").values()
    assert storage.addresses == (Address("storage-1", 7471), Address("fe80::1%eth0", 7471))
    assert storage.transports == ("ib", "roce", "iwarp")
    assert (storage.connect_timeout, storage.connect_stagger) == (2, 0.5)
    assert (storage.max_message_size, storage.connect_retries) == (64 << 20, 3)
    assert storage.allow == (ip_network("10.0.0.0/8"), ip_network("2001:db8::/32"))
    assert (storage.ib.pkey, storage.roce.tos, storage.roce.mtu) == (0x8001, 106, 1024)
    assert (legacy.transports, legacy.backend, legacy.framing) == (("iwarp",), "soft", "raw")
    assert (legacy.recv_size, legacy.keepalive, legacy.iwarp.crc) == (4096, 0, False)
    assert legacy.roce.tos == 104


SAVED_AS = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "letter-case": lambda text: text.replace("roce", "RoCE").replace("raw", "Raw"),
    "upper-case-keys": lambda text: text.replace("endpoints", "Endpoints").replace("tos", "TOS"),
    "hyphens": lambda text: text.replace("connect_", "connect-"),
    "no-break-spaces": lambda text: text.replace(" ", "\xa0"),
    "stray-spaces": lambda text: text.replace("2s", " 2 s ").replace("-1:7471", "-1:7471 "),
    "quoted-numbers": lambda text: text.replace(" 1024", ' "1024"').replace(" 106", ' " 106 "'),
}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("change", SAVED_AS)
def test_an_untidy_file_means_the_same(load, suffix, change):
    clean = FIXTURES / f"v1.{suffix}"
    untidy = SAVED_AS[change](clean.read_text())
    assert untidy != clean.read_text()
    assert load(untidy, suffix) == load_config(clean)


@pytest.mark.parametrize(
    ("content", "suffix", "expected"),
    [
        ("[endpoints.a]\nlingr = 1", "toml", r"endpoints.a: lingr: .*mean 'linger'.*allowed: "),
        ("[defaults.roce]\ntos = 256\n[endpoints.a]", "toml", r"defaults: roce.tos: 256 .* 255"),
        ("[endpoints.a.rocee]\ntos = 1", "toml", "did you mean 'roce'"),
        ("[endpoints.a]\nroce = 3", "toml", "roce: must be a table"),
        ("[endpoints]\na = 'h:1'", "toml", "endpoints.a: must be a table"),
        ("defaults = 1\n[endpoints.a]", "toml", "defaults: must be a table"),
        ("[endpoint.a]", "toml", "did you mean 'endpoints'"),
        ("linger = 1\n[endpoints.a]", "toml", r"belongs under \[defaults\]"),
        ("version = 2\nnovelty = 1", "toml", "reads version 1, not 2"),
        ("version = true\n[endpoints.a]", "toml", "reads version 1, not True"),
        ("schema_url = 'x'\n[endpoints.a]", "toml", "'schema_url': unknown key"),
        *[("\n", suffix, "has no endpoint") for suffix in FORMATS],
        ("endpoints:", "yaml", "has no endpoint"),
        ("endpoints = 3", "toml", "endpoints: must be a table"),
        ("[endpoints.a]\n[endpoints.' a']", "toml", "a: is given twice"),
        ('{"endpoints": {"\\u001b": {}}}', "json", "endpoints: a name cannot be printed"),
        ("[endpoints.a]\nlinger = 2s", "toml", "not valid TOML.*line 2"),
        ("[endpoints.a]\nlinger = 1\nLinger = 2", "toml", "linger: is given twice"),
        ("[endpoints.a]\naddress = 7471", "toml", "7471 is not a URL or an address"),
        (b"[endpoints.a]\n# caf\xe9", "toml", "line 2 is not UTF-8"),
        ("endpoints:\n  a:\n    linger: 1\n    linger: 2", "yaml", "linger: is given twice"),
        ("endpoints:\n  a:\n    linger: 1:30", "yaml", "'1:30' must be a duration"),
        ("endpoints:\n\ta: {}", "yaml", "not valid YAML.*line 2"),
        ("endpoints: !!python/object:os.system {}", "yaml", "not valid YAML"),
        ("endpoints: !!int", "yaml", "does not fit its tag"),
        ("endpoints: !!bool maybe", "yaml", "does not fit its tag"),
        ("endpoints:\n  a:\n    device: 'x\n  b: {}", "yaml", "quoted scalar.*line 3"),
        ("[defaults.ib.subnet]\nprefix = 'x'\n[endpoints.a]", "toml", "defaults: ib.subnet.prefix"),
        ("- a", "yaml", "must be a table"),
        ('{"endpoints": {"a": {}, "a": {}}}', "json", "a: is given twice"),
        ('{"endpoints": {},}', "json", "not valid JSON.*line 1"),
        pytest.param("[" * 100_000, "json", "nested too deeply", id="deep"),
        pytest.param("9" * 5000, "json", "5000 digits", id="long-number"),
        pytest.param("#" * (2 << 20), "toml", "at most 1 MiB", id="huge"),
        ("[endpoints.a]", "ini", "must end in one of .toml"),
    ],
)
def test_an_error_names_the_file_and_the_cause(load, content, suffix, expected):
    with pytest.raises(ConfigError, match=rf"site\.{suffix}: .*{expected}"):
        load(content, suffix)


def test_all_mistakes_are_reported_together(load):
    with pytest.raises(ConfigError) as caught:
        load("[defaults]\nlinger = -1\n[endpoints.a]\nbacklog = 0\n[endpoints.b]\nframing = 'x'")
    assert [line.split(": ")[1:3] for line in str(caught.value).splitlines()] == [
        ["defaults", "linger"],
        ["endpoints.a", "backlog"],
        ["endpoints.b", "framing"],
    ]


def test_a_missing_file_and_a_missing_endpoint(tmp_path):
    with pytest.raises(ConfigError, match=r"gone\.toml: cannot read it"):
        load_config(tmp_path / "gone.toml")
    endpoints = load_config(FIXTURES / "v1.toml")
    assert endpoints.get("storag") is None
    with pytest.raises(KeyError, match="did you mean 'storage'"):
        endpoints["storag"]


def test_yaml_anchors_work_and_a_leading_zero_is_not_octal(load):
    endpoints = load(
        "endpoints:\n  a: &a {backlog: 010, linger: 1}\n  b: {<<: *a, linger: 2}", "yml"
    )
    assert (endpoints["b"].backlog, endpoints["b"].linger) == (10, 2)


def test_the_environment_overrides_the_file_and_the_narrower_variable_wins(monkeypatch):
    monkeypatch.setenv("RDMACM_CONNECT_TIMEOUT", "500ms")
    monkeypatch.setenv("RDMACM_ROCE__TOS", "7")
    monkeypatch.setenv("RDMACM_ENDPOINTS__LEGACY__ROCE__TOS", "8")
    monkeypatch.setenv("RDMACM_ALLOW", "")
    storage, legacy = load_config(FIXTURES / "v1.toml").values()
    assert (storage.connect_timeout, storage.roce.tos, storage.roce.mtu) == (0.5, 7, 1024)
    assert (legacy.connect_timeout, legacy.roce.tos) == (0.5, 8)
    assert len(storage.allow) == 2


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("RDMACM_LINGER", "soon")
    with pytest.raises(ConfigError, match="variable RDMACM_LINGER: linger: 'soon'"):
        load_config(FIXTURES / "v1.toml")


def test_only_variables_that_look_like_settings_draw_a_warning(monkeypatch, caplog):
    for name in ("LINGR", "ROCE_TOS", "ENDPOINTS__OTHER__LINGER", "TEST_URL", "BUILD_ONLY"):
        monkeypatch.setenv(f"RDMACM_{name}", "1")
    assert load_config(FIXTURES / "v1.toml")["storage"].linger == 10
    assert caplog.messages == [
        "'RDMACM_ENDPOINTS__OTHER__LINGER' is ignored: the file has no such endpoint",
        "'RDMACM_LINGR' is ignored; did you mean RDMACM_LINGER?",
        "'RDMACM_ROCE_TOS' is ignored; did you mean RDMACM_ROCE__TOS?",
    ]


def test_the_schema_takes_a_good_file_and_refuses_bad_settings():
    schema = file_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    validator.validate(json.loads((FIXTURES / "v1.json").read_text()))
    for bad in ({"lingr": 1}, {"roce": {"tos": 256}}, {"recv_size": 1}, {"transports": ["x"]}):
        assert not validator.is_valid({"endpoints": {"a": bad}}), bad
    for outline in (
        {"endpoints": {"a": "roce://h:1"}},
        {"endpoints": {}},
        {"version": 2},
        {"x": 1},
    ):
        assert not validator.is_valid({"endpoints": {"a": {}}} | outline), outline


def test_the_manual_has_every_setting_and_its_file_loads(load):
    manual = (Path(__file__).parents[2] / "docs/operating/configuration.md").read_text()
    keys = list(EndpointConfig.model_fields)
    for name in ("ib", "iwarp", "roce", "shm"):
        keys += [f"{name}.{key}" for key in type(getattr(EndpointConfig(), name)).model_fields]
    assert [key for key in keys if f"`{key}`" not in manual] == []
    assert load(manual.split("```toml")[1].split("```")[0])["storage"].ib.pkey == 0x8001


def test_from_env_needs_no_file(monkeypatch, caplog):
    assert EndpointConfig.from_env() == EndpointConfig()
    monkeypatch.setenv("RDMACM_ADDRESS", "roce://h:1")
    monkeypatch.setenv("RDMACM_ROCE__TOS", "7")
    monkeypatch.setenv("RDMACM_ENDPOINTS__A__LINGER", "1")
    assert EndpointConfig.from_env() == EndpointConfig(address="roce://h:1", roce={"tos": 7})
    assert caplog.messages == []
    monkeypatch.setenv("RDMACM_LINGER", "soon")
    with pytest.raises(ConfigError, match="variable RDMACM_LINGER: linger: 'soon'"):
        EndpointConfig.from_env()


@pytest.mark.parametrize(
    "content",
    [
        "defaults:\n  allow: [10.0.0.0/8]\nendpoints:\n  a:\n    allow:\n    #  - 10.1.0.0/16\n",
        "endpoints:\n  b: &b {allow: [10.0.0.0/8]}\n  a:\n    <<: *b\n    Allow:\n",
    ],
)
def test_an_allow_list_that_is_commented_out_opens_nothing(load, content, caplog):
    assert load(content, "yaml")["a"].allow == (ip_network("10.0.0.0/8"),)
    assert "line 5 has no items" in caplog.text


@pytest.mark.parametrize("suffix", ["yaml", "json"])
def test_null_undoes_an_allow_list(load, suffix):
    content = {"defaults": {"allow": ["10.0.0.0/8"]}, "endpoints": {"a": {"allow": None}}}
    assert load(json.dumps(content), suffix)["a"].allow is None


@pytest.mark.parametrize(
    ("content", "suffix", "advice"),
    [
        ("[endpoints.a]\nlinger = 2s", "toml", "quotes"),
        ("[endpoints.a]\naddress = 10.0.0.1:7471", "toml", "quotes"),
        ("[endpoints.a]\nallow = [10.0.0.0/8]", "toml", "quotes"),
        ('{"endpoints": {"a": {"linger": 2s}}}', "json", "quotes"),
        ('{"endpoints": {"a": {"allow": ["::1", ]}}}', "json", "remove the comma"),
        ("// Ours.\n{}", "json", "no comments"),
    ],
)
def test_a_slip_of_syntax_gets_advice(load, content, suffix, advice):
    with pytest.raises(ConfigError, match=advice):
        load(content, suffix)


def test_a_config_pickled_by_version_0_1_0_loads_whole():
    stored = pickle.loads((FIXTURES / "v1.pickle").read_bytes())
    assert stored == dict(load_config(FIXTURES / "v1.toml"))
    for config in stored.values():
        assert {config} == {config.replace()}
        assert config.model_dump().keys() >= EndpointConfig.model_fields.keys()


@pytest.mark.parametrize(
    "loading",
    ["pickle.load(open('v1.pickle', 'rb'))", "rdmacm_core.load_config('v1.toml')"],
    ids=["pickle", "file"],
)
def test_the_first_config_of_a_process_can_be_written_out(loading):
    code = f"import pickle, rdmacm_core; print({loading}['storage'].model_dump_json())"
    written = subprocess.check_output([sys.executable, "-c", code], cwd=FIXTURES)
    assert json.loads(written)["roce"]["tos"] == 106


@pytest.mark.parametrize("blank", ["", '""', "' '", "null"])
def test_what_a_template_left_empty_is_unset(load, blank):
    keys = ["linger", "backlog", "framing", "reconnect", "address", "device", "ib", "roce.gso"]
    lines = "".join(f"\n    {key}: {blank}" for key in keys)
    content = f"defaults: {{linger: 3, roce.gso: no}}\nendpoints:\n  a:{lines}"
    expected = EndpointConfig(linger=3, roce={"gso": False})
    assert load(content, "yaml")["a"].model_dump() == expected.model_dump()
    with pytest.raises(ConfigError, match="did you mean 'linger'"):
        load(f"endpoints:\n  a:\n    lingr: {blank}", "yaml")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("RDMACM_GID_INDEX", "RDMACM_ROCE__GID_INDEX?"),
        ("RDMACM_TOS", "RDMACM_IB__TOS or RDMACM_IWARP__TOS or RDMACM_ROCE__TOS?"),
        ("RDMACM_ENDPOINTS_STORAGE_LINGER", "RDMACM_ENDPOINTS__STORAGE__LINGER?"),
        ("RDMACM_STORAGE_ROCE_TOS", "RDMACM_ENDPOINTS__STORAGE__ROCE__TOS?"),
        ("RDMACM_ENDPOINTS_OTHER_LINGER", "RDMACM_ENDPOINTS__NAME__KEY"),
        ("RDMACM_DEFAULTS_LINGER", "RDMACM_LINGER?"),
        ("rdmacm_linger", "RDMACM_LINGER?"),
    ],
)
def test_a_variable_that_plainly_means_a_setting_gets_its_spelling(
    monkeypatch, caplog, written, meant
):
    monkeypatch.setenv(written, "3")
    load_config(FIXTURES / "v1.toml")
    [message] = caplog.messages
    assert written in message and message.endswith(f" {meant}")


@pytest.mark.parametrize("service", ["", "_SOURCE", "_ENDPOINTS", "_ROCE__TOS", "__X", "_SECRET"])
def test_the_variables_of_a_kubernetes_service_are_ignored(monkeypatch, caplog, service):
    link = "tcp://10.96.0.9:7471"
    for name, value in {
        "SERVICE_HOST": "10.96.0.9",
        "SERVICE_PORT": "7471",
        "SERVICE_PORT_RDMA": "7471",
        "PORT": link,
        "PORT_7471_TCP": link,
        "PORT_7471_TCP_ADDR": "10.96.0.9",
    }.items():
        monkeypatch.setenv(f"RDMACM{service}_{name}", value)
    assert (EndpointConfig.from_env(), caplog.messages) == (EndpointConfig(), [])
