"""EndpointConfig: every setting of a listener or a connection."""

import ipaddress
import os
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    PlainSerializer,
    PlainValidator,
    SecretBytes,
    TypeAdapter,
    model_validator,
)
from pydantic_core import PydanticKnownError, core_schema

from rdmacm_core.address import Address
from rdmacm_core.config.environment import read_variables
from rdmacm_core.config.layers import Table, build, nest, read_layer
from rdmacm_core.config.secret import environment_secrets, parse_secrets, read_secret_file
from rdmacm_core.config.urls import parse_scheme, parse_target
from rdmacm_core.errors import ConfigError
from rdmacm_core.transport.registry import DEFAULT_ORDER, registry, split_entry
from rdmacm_core.transport.settings import (
    HIDDEN,
    Settings,
    TransportSettings,
    mistake,
    quoted,
    tidy_key,
)
from rdmacm_core.transport.spelling import split_list
from rdmacm_core.transport.units import Duration, Size


def _source(value: object) -> Address:
    # A source seldom has a port, so IPv6 without brackets is taken whole.
    with suppress(ValueError):
        if isinstance(value, str) and int(ipaddress.IPv6Address(value)) >> 32:
            value = f"[{value}]"
    address, query = parse_target(value)
    if query:
        raise ConfigError("must be an address with no query")
    return address


def _transports(names: tuple[str, ...]) -> tuple[str, ...]:
    if not names:
        raise ConfigError("must name at least one transport; leave it out for the defaults")
    return tuple(dict.fromkeys(map(_entry, names)))


def _entry(text: str) -> str:
    name, backend = split_entry(text)
    return ":".join(filter(None, [parse_scheme(name) or DEFAULT_ORDER, backend]))


def _list_entries(schema: dict[str, Any]) -> None:
    names = [DEFAULT_ORDER, *registry.names()]
    schema["enum"] = [name + backend for name in names for backend in ("", ":kernel", ":soft")]


def _networks(value: Any) -> tuple[ipaddress.IPv4Network | ipaddress.IPv6Network, ...] | None:
    if value is None:
        return None
    items = split_list(value)
    return tuple(map(_network, items if isinstance(items, list | tuple) else [items]))


def _network(value: object) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    text = str(value).strip() if not isinstance(value, list | dict) else ""
    try:
        interface = ipaddress.ip_interface(text)
    except ValueError:
        raise ConfigError(f"{quoted(value)} is not a network such as '10.0.0.0/8'") from None
    if int(interface.ip) != int(interface.network.network_address):
        raise ConfigError(f"{text!r} is ambiguous: write '{interface.network}' or '{interface.ip}'")
    if mapped := getattr(interface.ip, "ipv4_mapped", None):
        return ipaddress.IPv4Network((mapped, interface.network.prefixlen - 96))
    return interface.network


def _secrets(value: object) -> tuple[SecretBytes, ...] | None:
    return None if value is None else tuple(map(SecretBytes, parse_secrets(value)))


def _secret_file(value: object) -> str | None:
    if value is None:
        return None
    path = os.fsdecode(value).strip() if isinstance(value, str | os.PathLike) else ""
    if not path or not path.isprintable():
        raise ConfigError("it must name a file; or leave the setting out")
    return path


_Texts = str | list[str] | None
_AS_TEXTS = PlainSerializer(lambda values: list(map(str, values)), _Texts, "unless-none")
# `read_layer` has parsed these already, since a URL may set other fields too.
# A union, because pydantic-settings demands JSON of a variable for a plain tuple.
_Addresses = Annotated[
    tuple[Address, ...] | tuple[()], PlainValidator(lambda given: given or (), _Texts), _AS_TEXTS
]
_Entry = Annotated[str, Field(json_schema_extra=_list_entries)]
_Source = Annotated[Address, PlainValidator(_source, str), PlainSerializer(str, str)]
# Any, because the text "none" must not be read as None here: that would let everyone in.
_Networks = Annotated[Any, PlainValidator(_networks, _Texts), _AS_TEXTS]
_AS_HIDDEN = PlainSerializer(lambda secrets: [HIDDEN] * len(secrets), _Texts, "json-unless-none")
_Secrets = Annotated[Any, PlainValidator(_secrets, _Texts), _AS_HIDDEN]
_SecretFile = Annotated[Any, PlainValidator(_secret_file, str | None)]


def _check_table(table: object) -> Any:
    if not isinstance(table, Table):
        raise PydanticKnownError("extra_forbidden")
    model = registry.plugin(table.transport).settings
    # Not `model_validate`, whose `ConfigError` would lose the locations.
    return model.__pydantic_validator__.validate_python(table)


class EndpointConfig(Settings):
    """The settings of a listener or a connection, with a table for each transport.

    It is a frozen pydantic model, whose constructor raises `ConfigError` with a line for each
    mistake. A subclass may add fields. As a field of another model, it also takes a URL.
    """

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Annotated[Any, PlainValidator(_check_table)]]

    address: _Addresses = ()
    """Where to listen or connect: host:port or a URL, or a list for a host with several NICs."""
    transports: Annotated[tuple[_Entry, ...], AfterValidator(_transports)] | None = None
    """In order of preference, such as "roce", "roce:kernel", or "rdma" for the default order."""
    backend: Literal["kernel", "soft"] | None = None
    """Use only this backend. By default kernel if a device owns the address, else soft."""
    source: _Source | None = None
    """The local address to connect from."""
    device: str | None = None
    """Use only the device of this name."""
    framing: Literal["message", "raw"] = "message"
    """With "raw", one send is one SEND and private data goes as given, for foreign peers."""

    rails: int = Field(1, ge=1, le=16)
    """The most paths that a connection uses at once. The smaller of the two ends' values holds."""
    reconnect: bool = False
    """Dial a lost path again, also when it is the only one. Both ends must set it."""
    failover_timeout: Duration = 10.0
    """How long a connection with rails or `reconnect` waits for a path, when it has lost all."""

    secret: _Secrets = None
    """What both ends must know, of 32 bytes or more. Of a list, the first is used and any taken."""
    secret_file: _SecretFile = None
    """A file that holds the secret, or one on each line. Each listen and connect reads it."""

    connect_timeout: Duration = Field(10.0, gt=0)
    """How long connecting may take."""
    connect_stagger: Duration = 0.25
    """How long a fabric is given before the next is started beside it."""
    connect_retries: int = Field(0, ge=0)
    """How many more times to try when no fabric reaches a listener."""
    retry_backoff: Duration = 0.1
    """The pause before the first retry. It doubles each time."""
    retry_backoff_max: Duration = 5.0
    """The longest pause between retries."""
    handshake_timeout: Duration = Field(10.0, gt=0)
    """How long a listener waits for a client to commit."""
    linger: Duration = 10.0
    """How long closing waits for the peer to have all that was sent."""
    keepalive: Duration = 30.0
    """How long a connection may be silent before the peer is probed. 0 turns probes off."""
    keepalive_timeout: Duration = Field(20.0, gt=0)
    """How long a probe may go unanswered before the connection is ended."""

    max_message_size: Size = Field(1 << 30, ge=1, lt=1 << 63)
    """The largest message that this side takes."""
    receive_limit: Size = Field(64 << 20, ge=1, lt=1 << 63)
    """How much a connection holds in unread messages before the peer is held back."""
    recv_size: Size | None = Field(None, ge=256, le=16 << 20)
    """The size of each posted receive."""
    recv_depth: int | None = Field(None, ge=2, le=4096)
    """How many receives are kept posted."""
    initiator_depth: int | None = Field(None, ge=0, le=255)
    """How many of our READs may be under way at once."""
    responder_resources: int | None = Field(None, ge=0, le=255)
    """How many of the peer's READs may be under way at once."""

    backlog: int = Field(1024, ge=1, lt=1 << 31)
    """How many requests a listener holds that the application has not decided on."""
    max_connections: int | None = Field(None, ge=1)
    """How many connections a listener has open at once. By default there is no limit."""
    max_handshakes: int = Field(256, ge=1)
    """How many half-open connections a listener holds."""
    allow: _Networks = None
    """The networks whose peers a listener takes, such as "10.0.0.0/8". By default, all."""

    if TYPE_CHECKING:
        # Or a type checker would take only the fields' own types, and no table or text.
        def __init__(self, /, **settings: Any) -> None: ...

    @classmethod
    def from_env(cls) -> Self:
        """Return the config that the `RDMACM_*` variables give, with no file.

        Raises `ConfigError`, which names the variable, if one of them has a bad value.
        """
        return build(cls, read_variables(cls.model_fields)[None])

    def replace(self, /, **settings: Any) -> Self:
        """Return a copy with these settings changed, or raise `ConfigError` if one is bad.

        A transport's table is changed key by key: `replace(roce={"tos": 106})` keeps `roce.mtu`.
        """
        return build(type(self), [("", self), ("", settings)])

    def load_secrets(self) -> tuple[bytes, ...]:
        """Return the secrets that hold now, with the one to use first, or none if anyone may come.

        They are those of `secret` or `secret_file`, or else of the variable `RDMACM_SECRET` or
        `RDMACM_SECRET_FILE`. Raises `ConfigError` if they cannot be read, or the framing is raw.
        """
        if self.secret:
            return tuple(each.get_secret_value() for each in self.secret)
        if self.secret_file:
            return read_secret_file(self.secret_file)
        secrets = environment_secrets()
        if secrets and self.framing == "raw":
            raise ConfigError(
                'framing="raw" cannot prove the secret that RDMACM_SECRET or RDMACM_SECRET_FILE '
                "sets; use message framing, or unset the variable for this program"
            )
        return secrets

    @property
    def addresses(self) -> tuple[Address, ...]:
        """Where to listen or connect. One whose `transport` is set is for that one alone."""
        return self.address

    @property
    def source_address(self) -> Address | None:
        """The local address to connect from, if one was given."""
        return self.source

    @property
    def settings(self) -> Mapping[str, TransportSettings]:
        """The transports' tables that were given. For another, `config.NAME` has defaults."""
        return MappingProxyType(self.__pydantic_extra__ or {})

    def __getattr__(self, name: str) -> Any:
        if name not in registry.names():
            return super().__getattr__(name)  # type: ignore[misc]
        return self.settings.get(name) or registry.plugin(name).settings()

    def __repr_args__(self) -> Any:
        return self.model_dump(mode="json", exclude_unset=True).items()

    @classmethod
    def _names(cls) -> dict[str, str]:  # type: ignore[override]
        """Not cached as the fields are, since plugins come and go."""
        return super()._names() | {tidy_key(name): name for name in registry.names()}

    @model_validator(mode="before")
    @classmethod
    def _arrange(cls, given: Any) -> dict[str, Any]:
        """A URL stands for its address."""
        settings = given if isinstance(given, Mapping | Settings) else {"address": given}
        return nest(read_layer(cls, settings))

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.rails > 1 and self.framing == "raw":
            raise mistake("rails", self.rails, 'must be 1 with framing="raw"')
        if self.reconnect and self.framing == "raw":
            raise mistake("reconnect", self.reconnect, 'must be false with framing="raw"')
        if self.secret and self.secret_file:
            raise mistake("secret_file", HIDDEN, "cannot be given together with secret")
        if (self.secret or self.secret_file) and self.framing == "raw":
            raise mistake("framing", self.framing, 'must be "message" to prove a secret')
        entries = list(map(split_entry, self.transports or ()))
        named = {name for name, _ in entries}
        for address in self.address:
            if address.transport and not named & {address.transport, DEFAULT_ORDER}:
                problem = f"must include {address.transport!r}, for {address}"
                raise mistake("transports", self.transports, problem)
        for name, only in entries:
            if only and self.backend not in (None, only):
                raise mistake("backend", self.backend, f"rules out {name}:{only} of transports")
            if (backend := only or self.backend) and name in self.settings:
                try:
                    self.settings[name].check_backend(name, backend)
                except ConfigError as error:
                    raise mistake(
                        "transports" if only else "backend", backend, str(error)
                    ) from None
        return self

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        result = handler(schema)
        definition = handler.resolve_ref_schema(result)
        tables = {
            plugin.name: core_schema.typed_dict_field(TypeAdapter(plugin.settings).core_schema)
            for plugin in registry.plugins()
        }
        definition["properties"] |= handler(core_schema.typed_dict_schema(tables))["properties"]
        definition["additionalProperties"] = False
        if handler.mode == "validation":
            definition["type"] = ["object", "string"]
        return result
