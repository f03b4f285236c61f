"""An NVMe over Fabrics target that serves a file: python target.py roce://10.0.0.1:4420 disk.img

Each NVMe queue is one connection, with a thread of its own. The host SENDs a command that names a
buffer by address and key. We READ or WRITE that buffer, and answer with a SEND that invalidates
the key, which spares the host a request of its own.
"""

import struct
import sys
import threading
from contextlib import suppress

import nvme

import rdmacm_core as rdma
from rdmacm_core.verbs import CompletionQueue, Opcode, RecvRequest, SendRequest, WcStatus

COMMAND = 64
RESPONSE = struct.Struct("<Q4H")  # Result, queue head, queue id, command id, status.
REQUEST = struct.Struct("<4H24x")  # Format, queue id, the host's receives, its sends less one.
KEYED_SGL, INVALIDATE_KEY = 0x40, 0x0F
DO_NOT_RETRY = 0x4000


class Connection:
    def __init__(self, cm_id: rdma.CmId, disk: nvme.Disk, depth: int) -> None:
        self.id, self.depth = cm_id, depth
        self.queue = nvme.Queue(disk, cm_id.local_address, self.fetch, self.deliver)
        self.qp = cm_id.create_qp(max_send_wr=2, max_recv_wr=depth)
        self.commands = cm_id.pd.register(bytearray(depth * COMMAND))
        self.data = cm_id.pd.register(bytearray(nvme.MAX_TRANSFER))
        self.response = cm_id.pd.register(bytearray(RESPONSE.size))
        self.qp.post_recv_slots(self.commands[:COMMAND], depth, 0)
        self.may_invalidate = cm_id.capabilities.send_with_invalidate
        self.head = 0

    def serve(self) -> None:
        # The id is closed under us when the host disconnects, which ends any wait.
        with suppress(rdma.RdmaError), self.id:
            while True:
                slot = self.wait(self.qp.init.recv_cq)
                part = slice(slot * COMMAND, (slot + 1) * COMMAND)
                command = bytes(self.commands.view[part])
                self.qp.post_recv(RecvRequest([self.commands[part]], slot))
                self.answer(command)

    def answer(self, command: bytes) -> None:
        command_id, self.address, length, self.rkey, self.sgl_type = struct.unpack_from(
            "<2xH20xQ3sIB", command
        )
        self.length = int.from_bytes(length, "little")
        self.head = (self.head + 1) % self.depth
        try:
            result, status = self.queue.execute(command), 0
        except nvme.Refused as refusal:
            result, status = 0, refusal.args[0] | DO_NOT_RETRY
        except rdma.RdmaError:
            raise
        except OSError as error:
            print(f"the disk failed: {error}", file=sys.stderr)
            result, status = 0, nvme.Status.INTERNAL_ERROR
        if result is None:
            return
        fields = result, self.head, self.queue.id, command_id, status << 1
        RESPONSE.pack_into(self.response.view, 0, *fields)
        invalidates = self.may_invalidate and self.sgl_type == KEYED_SGL | INVALIDATE_KEY
        opcode = Opcode.SEND_WITH_INV if invalidates else Opcode.SEND
        self.qp.post_send(SendRequest(opcode, [self.response[:]], rkey=self.rkey))
        self.wait(self.qp.init.send_cq)

    def fetch(self, size: int) -> memoryview:
        self.post_transfer(Opcode.READ, size, signaled=True)
        self.wait(self.qp.init.send_cq)
        return self.data.view[:size]

    def deliver(self, data: bytes) -> None:
        self.data.view[: len(data)] = data
        self.post_transfer(Opcode.WRITE, len(data), signaled=False)  # The response follows it.

    def post_transfer(self, opcode: Opcode, size: int, signaled: bool) -> None:
        if self.sgl_type not in (KEYED_SGL, KEYED_SGL | INVALIDATE_KEY):
            raise nvme.Refused(nvme.Status.SGL_TYPE)
        if size != self.length:
            raise nvme.Refused(nvme.Status.SGL_LENGTH)
        local = [self.data[:size]]
        self.qp.post_send(SendRequest(opcode, local, 0, signaled, self.address, self.rkey))

    def wait(self, cq: CompletionQueue) -> int:
        completions = cq.poll(1, timeout=None)
        if not completions or completions[0].status is not WcStatus.SUCCESS:
            raise rdma.ConnectionClosed(self.qp.failure)
        return completions[0].wr_id


def admit(cm_id: rdma.CmId, request: bytes, disk: nvme.Disk) -> Connection:
    version, _, _, sends = REQUEST.unpack_from(request.ljust(REQUEST.size, b"\xff"))
    depth = sends + 1
    if version != 0 or depth > nvme.MAX_DEPTH:
        cm_id.reject(struct.pack("<HH", 0, 2 if version else 4))  # A bad format, or size.
        raise rdma.InvalidArgument(f"it has format {version} and depth {depth}")
    connection = Connection(cm_id, disk, depth)
    cm_id.accept(struct.pack("<HH28x", 0, depth))
    return connection


def serve(url: str, disk: nvme.Disk) -> None:
    config = rdma.EndpointConfig(address=url)
    options = {name: getattr(config, name) for name in ("transports", "backend", "settings")}
    accepted: dict[rdma.CmId, Connection] = {}
    with rdma.EventChannel() as channel:
        listener = rdma.CmId(channel, **options)
        listener.bind_addr(config.addresses[0])
        listener.listen()
        print(f"listening on {listener.transport or 'rdma'}://{listener.local_address}", flush=True)
        while True:
            event = channel.get()
            connection = accepted.pop(event.id, None)
            if event.type is rdma.EventType.CONNECT_REQUEST:
                try:
                    accepted[event.id] = admit(event.id, event.private_data, disk)
                except rdma.RdmaError as error:
                    print(f"cannot accept a queue: {error}", flush=True)
                    event.id.close()
            elif event.type is rdma.EventType.ESTABLISHED:
                threading.Thread(target=connection.serve, daemon=True).start()
            elif event.id is not listener:
                event.id.close()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: target.py URL FILE")
    try:
        disk = nvme.Disk(sys.argv[2])
        if not disk.blocks:
            sys.exit(f"{sys.argv[2]} is smaller than one block; try: truncate -s 1G FILE")
        serve(sys.argv[1], disk)
    except (OSError, rdma.RdmaError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass
