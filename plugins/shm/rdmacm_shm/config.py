"""The `shm` table of an endpoint."""

from pydantic import Field, NonNegativeInt

from rdmacm_core.transport import Duration, TransportSettings


class ShmConfig(TransportSettings):
    """Settings for shared memory."""

    trusted_users: tuple[NonNegativeInt, ...] = ()
    """The ids of further users whose listeners a client may connect to."""
    mode: int = Field(0o600, ge=0, le=0o777)
    """The permissions of a listener's socket in a folder. A client needs the one to write."""
    reply_timeout: Duration = Field(60.0, gt=0)
    """How long a request waits for the peer's application to accept or reject it."""
