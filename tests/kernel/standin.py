"""A stand-in for librdmacm and libibverbs: a real shared library whose functions call this file.

It keeps just enough of their behaviour to connect two ids, and records what it is given. It shows
that we pass the right bytes, and says nothing about how an adapter takes them.
"""

import errno
import itertools
import os
import socket
import subprocess
from collections import deque
from pathlib import Path
from types import SimpleNamespace

from rdmacm_core import EventType
from rdmacm_core.kernel._native import ffi, lib
from rdmacm_core.verbs import QpState

NATIVE = Path(__file__).resolve().parents[2] / "rdmacm_core/kernel/native"
TABLES = {"verbs": "struct kernel_verbs_calls", "cm": "struct kernel_cm_calls"}
AF_IB = 27
MASKS = {QpState.INIT: 0x39, QpState.RTR: 0x129181, QpState.RTS: 0x12E01}
# Where the host and the port lie in each family's sockaddr.
HOST = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24), AF_IB: slice(8, 24)}
PORT = {socket.AF_INET: slice(2, 4), socket.AF_INET6: slice(2, 4), AF_IB: slice(30, 32)}


def build(folder):
    source = '#include "kernel.h"\n'
    for table, ctype in TABLES.items():
        source += f"{ctype} standin_{table};\n"
        for name, field in ffi.typeof(ctype).fields:
            names = [f"a{index}" for index in range(len(field.type.args))]
            parameters = ", ".join(map(ffi.getctype, field.type.args, names))
            call = f"standin_{table}.{name}({', '.join(names)})"
            source += f"{field.type.result.cname} {name}({parameters}) {{ return {call}; }}\n"
    library = folder / "libstandin.so"
    command = ["cc", "-shared", "-fPIC", f"-I{NATIVE}", "-o", library, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return library


def family(sockaddr):
    return int(ffi.cast("uint16_t *", ffi.from_buffer(sockaddr))[0])


def read(pointer, size=128):
    return ffi.buffer(ffi.cast("char *", pointer), size)[:]


class StandIn:
    def __init__(self, library):
        self.devices = {}
        self.owners = {}
        """The device and port of each packed address."""
        self.ids = {}
        self.live = {}
        """What kind of object each pointer that is not yet destroyed is."""
        self.modifications, self.registrations, self.paths, self.sends = [], [], [], []
        self.failing = {}
        """The errno with which the function of each name fails."""
        self.peer_answers = True
        self.neighbours_answer = True
        self.most_inline = 96
        self._events = deque()
        self._numbers = itertools.count(40000)
        self._keep = []
        handle = lib.kernel_open(bytes(library))
        for table, ctype in TABLES.items():
            calls = ffi.cast(f"{ctype} *", lib.dlsym(handle, f"standin_{table}".encode()))
            for name, field in ffi.typeof(ctype).fields:
                setattr(calls, name, self._callback(name, field.type))

    def _callback(self, name, ctype):
        failed = {"pointer": ffi.NULL, "void": None}.get(ctype.result.kind, -1)

        def call(*arguments):
            result = self.failing.get(name) or getattr(self, name)(*arguments)
            if isinstance(result, int) and result:
                ffi.errno = result
                return failed
            return 0 if result is None and failed == -1 else result

        self._keep.append(ffi.callback(ctype, call, failed))
        return self._keep[-1]

    def _new(self, ctype, kind=None):
        self._keep.append(ffi.new("uint64_t[128]"))
        pointer = ffi.cast(f"struct {ctype} *", self._keep[-1])
        if kind:
            self.live[pointer] = kind
        return pointer

    def _destroy(self, pointer):
        del self.live[pointer]

    def add_device(self, name, vendor=0x15B3):
        context = self._new("ibv_context")
        context.device = self._new("ibv_device")
        context.device.name = name.encode()
        context.cmd_fd, context.async_fd = os.pipe()
        for op in "poll_cq", "req_notify_cq", "post_send":
            setattr(context.ops, op, self._callback(op, ffi.typeof(getattr(context.ops, op))))
        self.devices[name] = SimpleNamespace(context=context, vendor=vendor)

    def close(self):
        for device in self.devices.values():
            os.close(device.context.cmd_fd)
            os.close(device.context.async_fd)

    def remove_device(self, name):
        for pointer in list(self.ids):
            if pointer.verbs == self.devices[name].context:
                self.emit(pointer, EventType.DEVICE_REMOVAL)

    def emit(self, id, type, status=0, data=b"", listen_id=ffi.NULL):
        event = self._new("rdma_cm_event")
        event.id, event.listen_id, event.event, event.status = id, listen_id, type, status
        self._keep.append(ffi.new("char[]", data))
        event.param.conn.private_data = self._keep[-1]
        event.param.conn.private_data_len = len(data)
        self._events.append(event)
        os.eventfd_write(id.channel.fd, 1)

    # libibverbs.

    def ibv_get_device_list(self, count):
        count[0] = len(self.devices)
        devices = [device.context.device for device in self.devices.values()]
        self._keep.append(ffi.new("struct ibv_device *[]", [*devices, ffi.NULL]))
        return self._keep[-1]

    def ibv_open_device(self, device):
        return self.devices[ffi.string(device.name).decode()].context

    def ibv_query_device(self, context, attr):
        attr.vendor_id = self.devices[ffi.string(context.device.name).decode()].vendor
        attr.max_qp_wr = attr.max_cqe = attr.max_ah = 4096
        attr.max_sge = attr.max_sge_rd = 30
        attr.max_qp_rd_atom = attr.max_qp_init_rd_atom = 16

    def ibv_query_port(self, context, port, attr):
        ffi.cast("struct ibv_port_attr *", attr).active_mtu = 4

    def ibv_alloc_pd(self, context):
        return self._new("ibv_pd", "pd")

    def ibv_reg_mr(self, pd, address, length, access):
        mr = self._new("ibv_mr", "mr")
        mr.lkey = mr.rkey = next(self._numbers)
        self.registrations.append(SimpleNamespace(key=mr.rkey, length=length, access=access))
        return mr

    def ibv_create_comp_channel(self, context):
        channel = self._new("ibv_comp_channel", "completion channel")
        channel.context, channel.fd = context, os.eventfd(0)
        return channel

    def ibv_destroy_comp_channel(self, channel):
        os.close(channel.fd)
        self._destroy(channel)

    def ibv_create_cq(self, *_):
        return self._new("ibv_cq", "cq")

    def ibv_get_cq_event(self, *_):
        return errno.EAGAIN

    def ibv_create_qp(self, pd, attr):
        if attr.cap.max_inline_data > self.most_inline:
            return errno.EINVAL
        qp = self._new("ibv_qp", "qp")
        qp.qp_num = next(self._numbers)
        return qp

    def ibv_modify_qp(self, qp, attr, mask):
        self.modifications.append(ffi.new("struct ibv_qp_attr *", attr[0]))

    def post_send(self, qp, wr, bad):
        batch = []
        while wr:
            sge = wr.sg_list[0]
            batch.append(SimpleNamespace(flags=wr.send_flags, address=sge.addr, length=sge.length))
            wr = wr.next
        self.sends.append(batch)

    def _nothing(self, *_):
        pass

    ibv_dealloc_pd = ibv_dereg_mr = ibv_destroy_cq = ibv_destroy_qp = _destroy
    ibv_free_device_list = ibv_close_device = poll_cq = req_notify_cq = _nothing
    rdma_ack_cm_event = rdma_disconnect = rdma_reject = _nothing

    # librdmacm.

    def rdma_create_event_channel(self):
        channel = self._new("rdma_event_channel", "event channel")
        channel.fd = os.eventfd(0, os.EFD_SEMAPHORE)
        return channel

    rdma_destroy_event_channel = ibv_destroy_comp_channel

    def rdma_get_cm_event(self, channel, slot):
        while self._events:
            os.eventfd_read(channel.fd)
            slot[0] = self._events.popleft()
            if slot[0].id in self.ids:
                return None
        return errno.EAGAIN

    def rdma_create_id(self, channel, slot, context, port_space):
        id = slot[0] = self._new("rdma_cm_id", "id")
        id.channel, id.ps = channel, port_space
        self.ids[id] = SimpleNamespace(
            options={}, listening=False, peer=None, bound=None, sent=None
        )

    def rdma_destroy_id(self, id):
        del self.ids[id]
        self._destroy(id)

    def rdma_set_option(self, id, level, name, value, size):
        if level == lib.RDMA_OPTION_IB:
            self.paths.append(read(value, size))
            self.emit(id, EventType.ROUTE_RESOLVED)
        else:
            self.ids[id].options[name] = read(value, size)

    def rdma_bind_addr(self, id, sockaddr):
        self.ids[id].bound = given = read(sockaddr)
        address, host = bytearray(given), given[HOST[family(given)]]
        if any(host):
            if host not in self.owners:
                return errno.ENODEV
            name, id.port_num = self.owners[host]
            if name not in self.devices:
                return errno.ENODEV
            id.verbs = self.devices[name].context
        if not any(address[PORT[family(given)]]):
            address[PORT[family(given)]] = next(self._numbers).to_bytes(2)
        ffi.memmove(id.route.addr.src_storage, address, 128)
        return None

    def rdma_resolve_addr(self, id, source, destination, timeout):
        ffi.memmove(id.route.addr.dst_storage, destination, 128)
        if self.neighbours_answer:
            self.emit(id, EventType.ADDR_RESOLVED)
        else:
            self.emit(id, EventType.ADDR_ERROR, -errno.ETIMEDOUT)

    def rdma_resolve_route(self, id, timeout):
        self.emit(id, EventType.ROUTE_RESOLVED)

    def rdma_listen(self, id, backlog):
        self.ids[id].listening = True

    def rdma_init_qp_attr(self, id, attr, mask):
        mask[0], attr.port_num, attr.timeout = MASKS[attr.qp_state], id.port_num, 19

    def rdma_connect(self, id, param):
        data = self.ids[id].sent = read(param.private_data, param.private_data_len)
        target = read(id.route.addr.dst_storage)
        port = PORT[family(target)]
        listeners = [
            other
            for other, state in self.ids.items()
            if state.listening and read(other.route.addr.src_storage)[port] == target[port]
        ]
        if not self.peer_answers:
            return self.emit(id, EventType.UNREACHABLE, -errno.ETIMEDOUT)
        if not listeners:
            return self.emit(id, EventType.REJECTED, 8)
        slot = ffi.new("struct rdma_cm_id **")
        self.rdma_create_id(id.channel, slot, None, id.ps)
        child = slot[0]
        self.rdma_bind_addr(child, id.route.addr.dst_storage)
        ffi.memmove(child.route.addr.dst_storage, id.route.addr.src_storage, 128)
        self.ids[id].peer, self.ids[child].peer = child, id
        field = 92 if family(target) == AF_IB else 56
        return self.emit(
            child, EventType.CONNECT_REQUEST, 0, data.ljust(field, b"\0"), listeners[0]
        )

    def rdma_accept(self, id, param):
        self.emit(self.ids[id].peer, EventType.CONNECT_RESPONSE)

    def rdma_establish(self, id):
        self.emit(self.ids[id].peer, EventType.ESTABLISHED)
