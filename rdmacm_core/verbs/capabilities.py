"""What a device can do. Tests and the message protocol choose by these, never by name."""

from dataclasses import dataclass

from rdmacm_core.errors import Unsupported


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    """The defaults describe the least that a transport can be: reliable SEND."""

    read: bool = False
    """RDMA READ. One of zero bytes, with any key, must succeed: it confirms earlier requests.
    Without READ, a SEND's completion must mean that the peer gets it even if we close."""
    needs_probe_target: bool = False
    """An empty READ may go wrong while the device is sending, so peers get a byte to read."""
    write: bool = False
    """RDMA WRITE."""
    immediate_data: bool = False
    """A SEND or a WRITE may carry 32 bits to the peer's completion."""
    atomics: bool = False
    """Compare-and-swap and fetch-and-add, on 8 bytes."""
    shared_receive_queues: bool = False
    """Several QPs may take their receives from one queue."""
    datagrams: bool = False
    """UD queue pairs, and SIDR in the UDP port space."""
    multicast: bool = False
    """A UD queue pair may join a group."""
    external_qp: bool = False
    """A QP that the id does not own: CONNECT_RESPONSE, `init_qp_attr`, `establish`."""
    ece: bool = False
    """The handshake carries `Ece`, for a QP that the id does not own."""
    alternate_paths: bool = False
    """A connection may hold a second path, and migrate to it."""
    ipv6: bool = False
    """Addresses may be IPv6."""
    ack_timeout: bool = False
    """`Option.ACK_TIMEOUT` takes effect."""

    exact_private_data: bool = True
    """False where the receiver sees the whole field, padded with zeros."""
    active_sends_first: bool = False
    """The passive side may not send until it has received (iWARP)."""
    rnr_retry: bool = False
    """A SEND that finds no receive waits for one. Otherwise it ends the connection."""
    acknowledged: bool = False
    """A SEND or WRITE completes when the peer has it, and so reports the peer's access errors."""
    two_step_disconnect: bool = False
    """As in the IB CM: DISCONNECTED leaves the QP alone, and the side that began gets its event
    when the other side also calls `disconnect`. TIMEWAIT_EXIT follows."""
    autonomous: bool = False
    """A peer's READ and WRITE are served while this interpreter holds the GIL."""
    pins_memory: bool = False
    """Regions count against the locked-memory limit."""
    movable_regions: bool = False
    """A Messenger can move a region to other memory under its keys, and so take a buffer back."""

    max_connect_data: int = 255
    """The most bytes of private data in a request."""
    max_accept_data: int = 255
    """The most bytes of private data in an acceptance."""
    max_reject_data: int = 255
    """The most bytes of private data in a rejection."""
    max_datagram_connect_data: int = 0
    """The most bytes of private data in the request for a datagram service."""
    max_datagram_reply_data: int = 0
    """The most bytes of private data in the reply to that."""
    max_read_depth: int = 0
    """The limit of `initiator_depth` and `responder_resources`."""
    max_sge: int = 1
    """The most pieces in the scatter list of one request."""
    max_read_sge: int = 1
    """The same for a READ."""
    max_queue_depth: int = 16384
    """The most requests in a send or receive queue."""
    max_transfer_size: int = 1 << 30
    """The most bytes in one work request."""

    send_with_invalidate: bool = False
    """`Opcode.SEND_WITH_INV` may be posted."""
    memory_windows: bool = False
    """Windows of type 2, whose keys `Opcode.LOCAL_INV` and a peer's SEND_WITH_INV invalidate."""
    solicited_events: bool = False
    """`SendRequest.solicited` and `CompletionQueue.arm_solicited` work."""
    async_events: bool = False
    """`Device.open_events` works, and so does `arm_limit` on a shared receive queue."""
    unreliable_connections: bool = False
    """UC queue pairs carry SENDs and WRITEs, and drop a message that loses a packet."""
    relaxed_ordering: bool = False
    """`Access.RELAXED_ORDERING` takes effect."""
    device_memory: bool = False
    """`ProtectionDomain.register_dmabuf` works, and so does registering a CUDA tensor or array."""
    reports_read_depths: bool = True
    """False where events cannot show the read depths that the peer asked for."""

    def require(self, name: str, device: str) -> None:
        """Raise `Unsupported` unless the flag called `name` is set."""
        if not getattr(self, name):
            raise Unsupported(f"device {device} lacks the capability {name!r}")
