"""EndpointConfig inside an application's own pydantic and pydantic-settings models."""

import pickle
from typing import Annotated

import jsonschema
import pytest
from pydantic import BaseModel, Field, PrivateAttr, ValidationError, model_validator
from pydantic_settings import BaseSettings, NoDecode

import rdmacm_core as rdma
from rdmacm_core import ConfigError, EndpointConfig


class App(BaseModel):
    kv: EndpointConfig


class FromEnvironment(BaseSettings, env_prefix="APP_", env_nested_delimiter="__"):
    kv: EndpointConfig = EndpointConfig()
    union: EndpointConfig | None = None
    plain: Annotated[EndpointConfig, NoDecode] = EndpointConfig()


class Store(EndpointConfig):
    linger: float = 3
    shard: int = Field(0, ge=0, alias="shardIndex")
    _hits: int = PrivateAttr(0)


def test_a_field_takes_a_url_a_table_or_a_config():
    config = EndpointConfig(address="roce://h:1", roce={"tos": 4})
    for given in ("roce://h:1?roce.tos=4", {"Address": "roce://h:1", "roce.tos": "4"}, config):
        assert App(kv=given).kv == config
    assert App.model_validate_json('{"kv": "roce://h:1?roce.tos=4"}').kv == config
    assert App.model_validate_json(App(kv=config).model_dump_json()).kv == config


@pytest.mark.parametrize(
    ("given", "locations"),
    [
        ({"linger": -1, "lingr": 1}, {("linger",), ("lingr",)}),
        ({"roce": {"tos": 256, "toss": 1}}, {("roce", "tos"), ("roce", "toss")}),
        (
            {"ib": {"subnet": {"adapters": [{"name": "a", "ports": 9}]}}},
            {("ib", "subnet", "adapters", 0, "ports")},
        ),
        ("rdma://h:1?backlog=0", {("backlog",)}),
        ("rdma://h:99999", {("address",)}),
        ({"address": "roce://h:1", "transports": "ib"}, {("transports",)}),
        ({"roce": 3}, {("roce",)}),
        ({"linger": 1, "Linger": 2}, {("linger",)}),
    ],
)
def test_an_error_keeps_its_location(given, locations):
    with pytest.raises(ValidationError) as caught:
        App(kv=given)
    assert {error["loc"] for error in caught.value.errors()} == {("kv", *at) for at in locations}
    assert caught.value.json()


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("address", "10.0.0.1:9", ["10.0.0.1:9"]),
        ("address", "[::1]:9", ["[::1]:9"]),
        ("address", '["a:1", "b:2"]', ["a:1", "b:2"]),
        ("allow", '["10.0.0.0/8", "::1"]', ["10.0.0.0/8", "::1"]),
        ("allow", "10.0.0.0/8,::1", ["10.0.0.0/8", "::1"]),
        ("allow", "[]", []),
        ("transports", '["ib", "roce"]', ["ib", "roce"]),
        ("transports", "ib,roce", ["ib", "roce"]),
        ("source", "10.0.0.1", "10.0.0.1"),
        ("roce", '{"tos": 4}', {"tos": 4}),
        ("roce.tos", "4", 4),
        ("iwarp.ready_to_receive", '["read"]', ["read"]),
        ("iwarp.ready_to_receive", '[\n  "read"\n]', ["read"]),
    ],
)
def test_variables_are_plain_text_or_json(monkeypatch, key, written, meant):
    monkeypatch.setenv(f"APP_KV__{key.replace('.', '__').upper()}", written)
    assert FromEnvironment().kv == EndpointConfig(**{key: meant})


@pytest.mark.parametrize("field", ["union", "plain"])
@pytest.mark.parametrize("written", ["roce://h:1", '{"address": "roce://h:1"}'])
def test_one_variable_may_hold_the_whole_config(monkeypatch, field, written):
    monkeypatch.setenv(f"APP_{field.upper()}", written)
    assert getattr(FromEnvironment(), field) == EndpointConfig(address="roce://h:1")


def test_the_applications_schema_has_the_plugins_tables():
    validator = jsonschema.Draft202012Validator(App.model_json_schema())
    for good in ("roce://h:1", {"roce": {"tos": 1}, "ib": {"subnet": {"name": "a"}}}):
        validator.validate({"kv": good})
    for bad in ({"roce": {"tos": 256}}, {"rocee": {}}, {"ib": {"subnet": {"nam": "a"}}}):
        assert not validator.is_valid({"kv": bad}), bad


@pytest.mark.parametrize("key", ["address", "allow"])
def test_the_applications_schema_takes_one_text_or_several(key):
    validator = jsonschema.Draft202012Validator(App.model_json_schema())
    values = ("::1", ["::1"], None, 7471, [7471], {})
    taken = [value for value in values if validator.is_valid({"kv": {key: value}})]
    assert taken == ["::1", ["::1"], None]


def test_the_applications_schema_has_the_bounds_of_an_optional_size():
    validator = jsonschema.Draft202012Validator(App.model_json_schema())
    sizes = (255, 256, "4 KiB", None, (16 << 20) + 1)
    taken = [size for size in sizes if validator.is_valid({"kv": {"recv_size": size}})]
    assert taken == [256, "4 KiB", None]


def test_a_subclass_adds_fields_and_changes_defaults(monkeypatch):
    store = Store(address="iwarp://127.0.0.1:0?shard=2", iwarp={"crc": False})
    assert (store.shard, store.linger, store._hits) == (2, 3, 0)
    assert store.replace(shardIndex=5).shard == 5
    assert pickle.loads(pickle.dumps(store)) == store
    with pytest.raises(ConfigError, match=r"shard.*: -1"):
        Store(shard=-1)
    monkeypatch.setenv("RDMACM_SHARD", "7")
    assert Store.from_env().shard == 7
    for arguments in ({"target": store}, {"config": store, "backlog": 1}):
        with rdma.listen(**arguments) as listener:
            assert listener.port


def test_a_subclass_with_a_constructor_of_its_own_takes_tables():
    class Patient(EndpointConfig):
        def __init__(self, **settings):
            super().__init__(**{"linger": 60} | settings)

    class Service(BaseModel):
        kv: Patient

    config = Service(kv={"roce": {"tos": 4}}).kv
    assert (config.linger, config.roce.tos) == (60, 4)


def test_a_subclass_whose_constructor_takes_other_arguments_can_be_overridden():
    class Local(EndpointConfig):
        def __init__(self, host):
            super().__init__(address=f"iwarp://{host}:0", iwarp={"crc": False})

    with rdma.listen(config=Local("127.0.0.1"), backlog=1) as listener:
        assert listener.addresses[0].host == "127.0.0.1"


def test_what_a_subclass_adds_before_validation_is_read_as_any_other_input():
    class Site(EndpointConfig):
        @model_validator(mode="before")
        @classmethod
        def add_site(cls, given):
            return {"address": "roce://h:1", "roce": {"tos": "4"}} | given

    assert Site().replace(roce={"tos": 8}).roce.tos == 8
    assert Site().model_dump() == EndpointConfig(address="roce://h:1?roce.tos=4").model_dump()


def test_a_fields_docstring_is_its_description_in_the_schema():
    class Described(EndpointConfig):
        shard: int = Field(0, alias="shardIndex")
        """Which part this is."""

    schema = Described.model_json_schema()
    assert schema["properties"]["shardIndex"]["description"] == "Which part this is."
    assert schema["properties"]["linger"]["description"].startswith("How long closing waits")
    assert schema["$defs"]["RoceConfig"]["properties"]["mtu"]["description"]
