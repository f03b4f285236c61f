"""Opens a listener's ids: one for each address and transport, all on one port."""

from collections.abc import Sequence

from rdmacm_core.address import Address, is_name, look_up_listening
from rdmacm_core.cm.channel import DirectChannel
from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.fabrics import backends_by_transport, fabrics_for, new_id
from rdmacm_core.endpoint.greeting import room_for_user
from rdmacm_core.errors import ConfigError, RdmaOSError
from rdmacm_core.events import checked_private_data
from rdmacm_core.messaging.layout import layout_for, read_depths
from rdmacm_core.transport.contract import NotMine
from rdmacm_core.transport.ports import PORT_ATTEMPTS, PORT_TAKEN
from rdmacm_core.transport.registry import note_fallback


def needs_lookup(config: EndpointConfig) -> bool:
    return any(map(is_name, config.addresses))


def local_addresses(config: EndpointConfig) -> list[Address]:
    """The config's addresses, with each name as its IP addresses. A name makes this block."""
    if not config.addresses:
        raise ConfigError("listen needs an address: give a URL, or set address in the config")
    found = []
    for address in config.addresses:
        entries = look_up_listening(address) if is_name(address) else [address]
        found += [entry.on(address.transport) for entry in entries]
    return found


def open_roots(
    config: EndpointConfig,
    addresses: Sequence[Address],
    private_data: bytes,
    channel: DirectChannel,
) -> list[CmId]:
    """The listening ids, once nothing that can be known before the first client is wrong."""
    ephemeral = any(not address.port and not address.opaque for address in addresses)
    attempts_left = PORT_ATTEMPTS if ephemeral else 1
    while True:
        roots: list[CmId] = []
        attempts_left -= 1
        try:
            _open_all(config, addresses, channel, roots)
            _check_devices(config, roots, private_data)
            return roots
        except BaseException as error:
            # The port that the first transport chose may be taken on another.
            again = roots and attempts_left and getattr(error, "errno", None) in PORT_TAKEN
            for root in roots:
                root.close()
            if not again:
                raise


def _open_all(
    config: EndpointConfig, addresses: Sequence[Address], channel: DirectChannel, roots: list[CmId]
) -> None:
    backends, port = backends_by_transport(fabrics_for(config)), 0
    refusals: list[tuple[Address, str, RdmaOSError]] = []
    served: set[Address] = set()
    for address in addresses:
        for name, backend in backends.items():
            if address.transport not in (None, name):
                continue
            root = new_id(channel, config, name, backend)
            try:
                root.bind_addr(
                    address if address.port or address.opaque else address.with_port(port)
                )
                root.listen()
            except NotMine as refusal:
                root.close()
                refusals.append((address, name, refusal))
                continue
            except BaseException:
                root.close()
                raise
            roots.append(root)
            served.add(address)
            if not address.port and not address.opaque and root.local_address:
                port = root.local_address.port
    opened = {root.attachments[0].transport for root in roots}
    # A name may well stand for addresses that this host lacks, such as ::1 without IPv6.
    given = set(config.addresses)
    fatal = [
        (name, refusal)
        for address, name, refusal in refusals
        if not roots
        or (config.transports and name not in opened)
        or (address in given and address not in served)
    ]
    if fatal:
        causes = "; ".join(str(refusal) for _, refusal in fatal)
        raise RdmaOSError(f"cannot listen: {causes}", fatal[-1][1].errno)
    for root in roots:
        note_fallback(root.attachments[-1], [(name, refusal) for _, name, refusal in refusals])


def _check_devices(config: EndpointConfig, roots: Sequence[CmId], private_data: bytes) -> None:
    for root in roots:
        for attachment in root.attachments:
            if attachment.device:
                layout_for(config, attachment.device)
                read_depths(config, attachment.device)
            limit = room_for_user("accept", attachment.capabilities, config.framing == "message")
            checked_private_data(private_data, limit, "accept", attachment)


def addresses_of(roots: Sequence[CmId]) -> list[Address]:
    return [
        root.local_address.on(root.attachments[0].transport) for root in roots if root.local_address
    ]
