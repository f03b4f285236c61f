"""The settings `secret` and `secret_file`: how they are read, and that nothing shows them."""

import json
import pickle
import traceback

import pytest
from pydantic import BaseModel, SecretStr, ValidationError

import rdmacm_core as rdma
from rdmacm_core import ConfigError, EndpointConfig, load_config

NEW, OLD = "Zq7" * 11, "Xw4" * 11
BOTH = (NEW.encode(), OLD.encode())
KEY = bytes(range(200, 232))


class App(BaseModel):
    kv: EndpointConfig


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (None, ()),
        (f" {NEW}\n", BOTH[:1]),
        (SecretStr(NEW), BOTH[:1]),
        (KEY, (KEY,)),
        ([NEW, OLD.encode(), NEW], BOTH),
        (f"{NEW}, {OLD}", BOTH),
        (f"{NEW}\r\n{OLD}\r\n", BOTH),
        (json.dumps([NEW, OLD]), BOTH),
        (f"{NEW},x", (f"{NEW},x".encode(),)),
    ],
)
def test_a_secret_as_people_write_it(written, meant):
    config = EndpointConfig(secret=written)
    assert config.load_secrets() == meant
    for copy in (pickle.loads(pickle.dumps(config)), EndpointConfig(**config.model_dump())):
        assert copy == config and hash(copy) == hash(config)
    assert config.replace(linger=1).load_secrets() == meant


@pytest.mark.parametrize(
    ("saved", "meant"),
    [
        (NEW.encode(), BOTH[:1]),
        (f"{NEW}\n".encode(), BOTH[:1]),
        (f"{NEW}\r\n".encode("utf-16"), BOTH[:1]),
        (f"{NEW}\r\n\r\n{OLD}\r\n".encode("utf-8-sig"), BOTH),
        (KEY + b"\n", (KEY,)),
        (KEY[1:] + b"\n", (KEY[1:] + b"\n",)),
    ],
)
def test_a_file_as_people_save_it(tmp_path, saved, meant):
    config = EndpointConfig(secret_file=tmp_path / "key")
    (tmp_path / "key").write_bytes(saved)
    assert config.load_secrets() == meant


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"secret": NEW[:31]}, "at least 32 bytes.*token_hex"),
        ({"secret": [NEW, "short"]}, "at least 32"),
        ({"secret": "none"}, "at least 32"),
        ({"secret": ""}, "empty"),
        ({"secret": []}, "empty"),
        ({"secret": 10**40}, "text or bytes"),
        ({"secret": "${A_LONG_NAME_FOR_THE_CLUSTERS_SECRET}"}, "expanded"),
        ({"secret": [NEW + str(n) for n in range(9)]}, "may have 8"),
        ({"secret_file": ""}, "name a file"),
        ({"secret": NEW, "secret_file": "key"}, "together"),
        ({"secret": NEW, "framing": "raw"}, "framing"),
        ({"secret_file": "key", "framing": "raw"}, "framing"),
        ({"reconnect": True, "framing": "raw"}, "reconnect"),
        ({"secrt": NEW}, "did you mean 'secret'"),
        ({"roce": {"secret": NEW}}, "unknown key"),
        ({"address": f"h:1?secret={NEW}"}, "cannot go in a URL"),
        ({"address": f"rdma://h:1&Secret={NEW}"}, "cannot go in a URL"),
        ({"address": f"rdma://me:{NEW}@h:1"}, "cannot go in a URL"),
    ],
)
def test_what_is_refused_is_not_shown(settings, complaint):
    with pytest.raises(ConfigError, match=complaint) as ours:
        EndpointConfig(**settings)
    with pytest.raises(ValidationError) as theirs:
        App(kv=settings)
    assert NEW[:6] not in f"{ours.value!r} {theirs.value} {theirs.value.json()}"


@pytest.mark.parametrize("query", ["secret", "linger=x&SECRET", "secrets", "token"])
def test_an_error_does_not_show_the_secret_in_a_url(query):
    url = f"rdma://127.0.0.1:1?{query}={NEW}"
    with pytest.raises(ConfigError) as caught:
        rdma.connect(url)
    assert NEW[:6] not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "text",
    [
        "endpoints:\n a:\n  secret:\n",
        "endpoints:\n a:\n  secret_file:\n",
        f"endpoints:\n a:\n  secret: *{NEW}\n",
        f"endpoints:\n a:\n  secret: !{NEW}\n",
        f"endpoints:\n a:\n  secret:{NEW}\n",
        f"endpoints:\n - secret: {NEW}\n",
    ],
)
def test_a_slip_in_a_file_is_refused_and_not_shown(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ConfigError) as caught:
        load_config(tmp_path / "a.yaml")
    assert NEW[:6] not in "".join(traceback.format_exception(caught.value))


def test_a_config_does_not_show_it_and_its_dump_does_not_load_as_open():
    config = EndpointConfig(secret=[NEW, OLD])
    shown = [config, repr(config), config.model_dump(), config.model_dump_json(), vars(config)]
    assert NEW[:6] not in " ".join(map(str, shown))
    with pytest.raises(ConfigError, match="hidden"):
        EndpointConfig(**config.model_dump(mode="json"))


def test_a_file_that_cannot_serve_is_fatal(tmp_path):
    (tmp_path / "empty").write_text("\n")
    for path, complaint in [
        (tmp_path / "missing", "missing.*No such file"),
        (tmp_path, "Is a directory"),
        (tmp_path / "empty", "is empty"),
        ("/dev/zero", "at most"),
        (NEW, r"^secret_file: \*+: cannot read it"),
    ]:
        with pytest.raises(ConfigError, match=complaint):
            EndpointConfig(secret_file=path).load_secrets()


def test_the_variables_hold_unless_the_config_has_its_own(monkeypatch, tmp_path):
    config = EndpointConfig(secret=None)
    monkeypatch.setenv("RDMACM_SECRET", NEW)
    assert config.load_secrets() == BOTH[:1]
    assert config.replace(secret=OLD).load_secrets() == BOTH[1:]
    with pytest.raises(ConfigError, match=r"raw.*RDMACM_SECRET"):
        config.replace(framing="raw").load_secrets()
    (tmp_path / "key").write_text(OLD)
    monkeypatch.setenv("RDMACM_SECRET_FILE", str(tmp_path / "key"))
    with pytest.raises(ConfigError, match="both set"):
        config.load_secrets()
    monkeypatch.setenv("RDMACM_SECRET", "")
    assert config.load_secrets() == EndpointConfig.from_env().load_secrets() == BOTH[1:]
    monkeypatch.delenv("RDMACM_SECRET_FILE")
    with pytest.raises(ConfigError, match="RDMACM_SECRET: it is empty"):
        config.load_secrets()


def test_either_setting_overrides_the_other(tmp_path):
    (tmp_path / "key").write_text(OLD)
    from_file = EndpointConfig(secret=NEW).replace(secret_file=tmp_path / "key")
    assert from_file.load_secrets() == BOTH[1:]
    assert from_file.replace(secret=NEW).load_secrets() == BOTH[:1]
