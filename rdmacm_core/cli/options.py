"""Reads option values as config files write them."""

from typing import Any

from rdmacm_core import Address, CmId, ConfigError, EventChannel
from rdmacm_core.config import EndpointConfig
from rdmacm_core.transport.units import parse_duration, parse_size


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


def only_address(config: EndpointConfig, *, needs_port: bool = False) -> Address:
    if len(config.addresses) != 1:
        raise ConfigError("this command takes one address")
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
