"""Whether an address is on one of a transport's devices, which only binding to it can tell."""

import errno
import os
from collections.abc import Mapping
from typing import Any

from rdmacm_core.address import Address
from rdmacm_core.errors import RdmaOSError
from rdmacm_core.events import Option
from rdmacm_core.kernel.channel import RawId
from rdmacm_core.kernel.sysfs import Port
from rdmacm_core.kernel.transport import KernelTransport
from rdmacm_core.transport.contract import IdOwner, NotMine

_ABOUT_THE_PORT = (errno.EADDRINUSE, errno.EADDRNOTAVAIL, errno.EACCES)


def claim(
    transport: KernelTransport, owner: IdOwner, address: Address, options: Mapping[Option, Any]
) -> tuple[RawId, Port | None]:
    """Return a new id that is bound to the address, and its port, or raise `NotMine`.

    The wildcard of an opaque address has no port.
    """
    try:
        return _bind(transport, owner, address, options)
    except NotMine:
        raise
    except RdmaOSError as error:
        if error.errno in _ABOUT_THE_PORT:
            # All devices share one port space, so the address may still be another transport's.
            _bind(transport, owner, address.with_port(0), options)[0].close()
        raise


def port_of(transport: KernelTransport, raw: RawId) -> Port | None:
    """The port that the id is on, if that is the transport's."""
    place = raw.device_name, raw.pointer.port_num
    for fresh in False, True:
        for port in transport.ports(fresh):
            if (port.device, port.number) == place:
                return port
    return None


def _bind(
    transport: KernelTransport, owner: IdOwner, address: Address, options: Mapping[Option, Any]
) -> tuple[RawId, Port | None]:
    sockaddr = transport.to_sockaddr(address, owner.port_space, owner.settings)
    try:
        raw = RawId.create(owner.port_space)
    except RdmaOSError as error:
        raise NotMine(transport.why_unusable() or str(error), error.errno) from None
    try:
        for option, value in options.items():
            raw.set_option(option, value)
        try:
            raw.bind(sockaddr)
        except RdmaOSError as error:
            raise _bind_failure(transport, address, error.errno or errno.EIO) from None
        if not raw.device_name:
            return raw, None
        if port := port_of(transport, raw):
            return raw, port
        raise NotMine(f"{address.host} is on {raw.device_name}, which is not {transport.title}")
    except BaseException:
        raw.close()
        raise


def _bind_failure(transport: KernelTransport, address: Address, code: int) -> RdmaOSError:
    if address.port and code in _ABOUT_THE_PORT:
        return RdmaOSError(f"cannot bind {address}: {os.strerror(code)}", code)
    if code == errno.EADDRNOTAVAIL:
        return NotMine(f"{address.host} is not an address of this host", code)
    if code != errno.ENODEV:
        return NotMine(f"cannot bind {address}: {os.strerror(code)}", code)
    unusable = transport.why_unusable()
    why = f" ({unusable})" if unusable else ""
    return NotMine(f"no usable {transport.title} device has {address.host}{why}")
