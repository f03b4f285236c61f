"""Reads a command's settings as a program would, and option values as config files write them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rdmacm_core import Address, CmId, ConfigError, EventChannel
from rdmacm_core.config import EndpointConfig, load_config
from rdmacm_core.transport.units import parse_duration, parse_size


class Source(NamedTuple):
    """Where a command's settings come from, beside the variables."""

    targets: Sequence[str] = ()
    """URLs, or with a file the name of an endpoint."""
    file: str | None = None
    endpoint: str | None = None

    def load(self) -> tuple[EndpointConfig, Sequence[str]]:
        """The settings, and the URLs that were put on top of them."""
        urls, name = list(self.targets), self.endpoint
        if self.file is None:
            if name is not None:
                raise ConfigError("--endpoint needs --config FILE")
            config = EndpointConfig.from_env()
        else:
            endpoints = load_config(self.file)
            if name is None and len(urls) == 1 and (urls[0] in endpoints or ":" not in urls[0]):
                name = urls.pop()
            if name is None and len(endpoints) > 1:
                names = ", ".join(map(repr, endpoints))
                raise ConfigError(f"{self.file} has the endpoints {names}; name one")
            config = endpoints[next(iter(endpoints)) if name is None else name]
        if urls:
            config = config.replace(address=urls[0] if len(urls) == 1 else urls)
        config.load_secrets()  # Or a command would pass where the program fails.
        return config, urls


def size_option(name: str, value: str, least: int, most: int) -> int:
    try:
        size: int = parse_size(value)
    except ConfigError as error:
        raise ConfigError(f"{name}: {value!r} {error}") from None
    if not least <= size <= most:
        raise ConfigError(f"{name}: {value!r} must be from {least} to {most} bytes")
    return size


def duration_option(name: str, value: str) -> float:
    try:
        seconds: float = parse_duration(value)
    except ConfigError as error:
        raise ConfigError(f"{name}: {value!r} {error}") from None
    if not 0 < seconds <= 86400:
        raise ConfigError(f"{name}: {value!r} must be more than 0 and at most a day")
    return seconds


def addresses(config: EndpointConfig) -> tuple[Address, ...]:
    if not config.addresses:
        raise ConfigError("give a URL, or --config FILE and an endpoint that has an address")
    return config.addresses


def only_address(config: EndpointConfig, *, needs_port: bool = False) -> Address:
    if len(addresses(config)) != 1:
        raise ConfigError("this command takes one address; give its URL")
    address = config.addresses[0]
    if needs_port:
        check_port(address)
    return address


def check_port(address: Address) -> None:
    if not address.port and not address.opaque:
        raise ConfigError(
            f"{address.host} needs the listener's port, as in {address.with_port(7471)}"
        )


def id_for(config: EndpointConfig, channel: EventChannel | None = None, **narrower: Any) -> CmId:
    """An id that chooses its fabric as an endpoint with this config would."""
    choice = {"transports": config.transports, "backend": config.backend, **narrower}
    return CmId(channel, device=config.device, settings=config.settings, **choice)
