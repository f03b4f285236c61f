"""The `ib` table of an endpoint."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field, TypeAdapter, field_validator

from rdmacm_core.transport import TransportSettings
from rdmacm_ib.subnet import Mtu, Name, PKey, Subnet


class CmSettings(TransportSettings):
    """What every transport that runs the IB CM has."""

    backend_only: ClassVar[Mapping[str, str]] = {
        "cm_response_timeout": "soft",
        "cm_retries": "soft",
    }

    cm_response_timeout: int = Field(default=20, ge=8, le=24)
    """Wait 4.096 us x 2**n for the answer to a CM message: 20 is 4 s, 14 is 64 ms."""
    cm_retries: int = Field(default=15, ge=0, le=15)
    """How often an unanswered CM message is sent again."""


class IbConfig(CmSettings):
    """Settings for InfiniBand."""

    backend_only: ClassVar[Mapping[str, str]] = {
        **CmSettings.backend_only,
        **dict.fromkeys(("subnet", "adapter", "mtu", "failover"), "soft"),
    }

    pkey: PKey | None = None
    """The partition to use. By default, that of the local address."""
    tos: int | None = Field(default=None, ge=0, le=255)
    """The QoS class asked of the subnet administrator."""
    ack_timeout: int | None = Field(default=None, ge=1, le=31)
    """Wait 4.096 us x 2**n for an ACK. By default it follows from the path."""
    min_rnr_timer: int = Field(default=12, ge=0, le=31)
    """The IBTA code for a peer's pause when no receive is posted: 12 is 0.64 ms, 0 is 655 ms."""
    subnet: Name | Subnet = "default"
    """The soft subnet to join: its name, or its whole description."""
    adapter: Name | None = None
    """The name of this process's adapter there. By default it has none, and a random GUID."""
    mtu: Mtu | None = None
    """The largest path MTU to use. By default, the largest that both ports carry."""
    failover: bool = True
    """Connect with an alternate path, and replace it as ports change. The client decides."""

    @field_validator("subnet", mode="before")
    @classmethod
    def _check_subnet(cls, value: Any) -> Any:
        """Choose the side of the union here, so that an error speaks only of that one."""
        if isinstance(value, str):
            return Subnet(name=value).name
        return TypeAdapter(Subnet).validate_python(value)
