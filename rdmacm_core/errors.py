"""Every error is an RdmaError, and also the built-in that a socket user would catch."""

import errno
from typing import Any


class RdmaError(Exception):
    """The base of every error that this library raises."""


class ConfigError(RdmaError, ValueError):
    """A URL, config file or setting is wrong, or cannot be honoured."""


class RdmaOSError(RdmaError, OSError):
    """A failure with the errno that Linux gives for it. `str()` gives the message alone."""

    default_errno = errno.EIO
    """The errno of an error of this class that is given none."""

    def __init__(self, message: str, code: int | None = None) -> None:
        if not isinstance(code, int | None):
            raise TypeError(f"the message comes first, and the errno must be a number: {code!r}")
        super().__init__(self.default_errno if code is None else code, message)

    def __str__(self) -> str:
        return str(self.strerror)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.strerror!r}, {self.errno})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.strerror, self.errno), self.__dict__


class InvalidState(RdmaOSError):
    """The call does not fit the object's state: too early, too late, closed or inherited."""

    default_errno = errno.EINVAL


class InvalidArgument(RdmaOSError, ValueError):
    """An argument is out of range or of the wrong shape. Nothing was sent."""

    default_errno = errno.EINVAL


class BufferTooSmall(InvalidArgument):
    """The next message has `size` bytes and does not fit. It stays queued."""

    default_errno = errno.EMSGSIZE

    def __init__(self, message: str, code: int | None = None, *, size: int = 0) -> None:
        super().__init__(message, code)
        self.size = size


class Unsupported(RdmaOSError):
    """The device or transport lacks a capability."""

    default_errno = errno.EOPNOTSUPP


class Timeout(RdmaOSError, TimeoutError):
    """A wait reached its deadline."""

    default_errno = errno.ETIMEDOUT


class _Declined(RdmaOSError, ConnectionRefusedError):
    default_errno = errno.ECONNREFUSED

    def __init__(
        self,
        message: str,
        code: int | None = None,
        *,
        status: int = 0,
        private_data: bytes = b"",
    ) -> None:
        super().__init__(message, code)
        self.status = status
        """The fabric's own code, such as the reason in an IB REJ."""
        self.private_data = private_data
        """What the peer sent with its refusal."""


class Refused(_Declined):
    """Nobody listens there, or the listener is full. `status` is the fabric's own code."""


class Unauthorized(Refused):
    """The two ends have different secrets, or only one has a secret. The message says which."""

    default_errno = errno.EACCES


class Rejected(_Declined):
    """The peer's application said no. `private_data` is its reason, `status` the fabric's code."""


class Unreachable(RdmaOSError, ConnectionError):
    """No fabric leads to the peer, or the handshake failed on the way."""

    default_errno = errno.EHOSTUNREACH


class ConnectionClosed(RdmaOSError, ConnectionError):
    """The connection has ended. The message gives the first cause."""

    default_errno = errno.ECONNRESET


class PeerClosed(ConnectionClosed):
    """The peer closed the connection in good order.

    A crash, an `abort()`, or an exception that left the peer's `with` block is a plain
    `ConnectionClosed` instead.
    """


class DeviceRemoved(ConnectionClosed):
    """The device under a connection, an attempt or a listener is gone."""

    default_errno = errno.ENODEV
