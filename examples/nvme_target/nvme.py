"""As much of an NVMe controller as Linux's host needs: discovery, and one namespace in a file.

Nothing here knows RDMA. The layouts are those of NVM Express 1.3 and NVMe over Fabrics 1.0.
"""

import itertools
import os
import struct
import uuid
import weakref
from collections.abc import Callable
from enum import IntEnum

from rdmacm_core import Address

NQN = b"nqn.2026-01.org.example:rdmacm"
DISCOVERY_NQN = b"nqn.2014-08.org.nvmexpress.discovery"
BLOCK = 4096
MAX_TRANSFER = 64 * BLOCK
MAX_DEPTH = 128
IO_QUEUES = 4

FLUSH, WRITE, READ = 0x00, 0x01, 0x02
GET_LOG, IDENTIFY, SET_FEATURES, ASYNC_EVENT, KEEP_ALIVE = 0x02, 0x06, 0x09, 0x0C, 0x18
FABRICS, SET_PROPERTY, CONNECT, GET_PROPERTY = 0x7F, 0x00, 0x01, 0x04
CAP, VS, CC, CSTS = 0x00, 0x08, 0x14, 0x1C
VERSION = 0x10300


class Status(IntEnum):
    INVALID_OPCODE = 0x01
    INVALID_FIELD = 0x02
    INTERNAL_ERROR = 0x06
    INVALID_NAMESPACE = 0x0B
    SEQUENCE_ERROR = 0x0C
    SGL_LENGTH = 0x0F
    SGL_TYPE = 0x11
    LBA_RANGE = 0x80
    CONNECT_PARAMETERS = 0x182


class Refused(Exception):
    """Ends a command with the `Status` that is its argument."""


def record(size: int, fields: dict[int, bytes]) -> bytes:
    """`size` zeros, with each field at its offset."""
    data = bytearray(size)
    for offset, value in fields.items():
        data[offset : offset + len(value)] = value
    return bytes(data)


class Disk:
    """The subsystem: a file, and the controllers through which hosts use it."""

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDWR)
        self.blocks = os.lseek(self.fd, 0, os.SEEK_END) // BLOCK
        self.uuid = uuid.uuid5(uuid.NAMESPACE_URL, f"{os.uname().nodename}{os.path.realpath(path)}")
        self.controllers = weakref.WeakValueDictionary[int, Controller]()
        self.controller_ids = itertools.cycle(range(1, 0xFFF0))


class Controller:
    """What a host's admin queue and I/O queues share."""

    def __init__(self, disk: Disk, nqn: bytes) -> None:
        self.nqn = nqn
        self.configuration = 0
        self.id = next(id for id in disk.controller_ids if id not in disk.controllers)
        disk.controllers[self.id] = self


class Queue:
    """Executes one queue's commands. `fetch` and `deliver` move the data of the current one."""

    def __init__(
        self,
        disk: Disk,
        address: Address,
        fetch: Callable[[int], memoryview],
        deliver: Callable[[bytes], None],
    ) -> None:
        self.disk, self.address, self.fetch, self.deliver = disk, address, fetch, deliver
        self.id = 0
        self.controller: Controller | None = None

    def execute(self, command: bytes) -> int | None:
        """Return the command's result, or None if it stays open, or raise `Refused`."""
        opcode, namespace, *words = struct.unpack("<B3xI32x6I", command)
        if opcode == FABRICS and command[4] == CONNECT and self.controller is None:
            return self.connect(queue_id=words[0] >> 16)
        if self.controller is None:
            raise Refused(Status.SEQUENCE_ERROR)
        if self.id:
            return self.transfer(opcode, namespace, words)
        if opcode == FABRICS:
            return self.access_property(self.controller, command[4], words[1], words[2])
        return self.administer(self.controller, opcode, namespace, words)

    def connect(self, queue_id: int) -> int:
        controller_id, nqn = struct.unpack_from("<16xH238x256s", self.fetch(1024))
        nqn = nqn.partition(b"\0")[0]
        if queue_id == 0 and nqn in (NQN, DISCOVERY_NQN):
            controller = Controller(self.disk, nqn)
        else:
            controller = self.disk.controllers.get(controller_id)
            if not (controller and controller.nqn == nqn == NQN and queue_id <= IO_QUEUES):
                raise Refused(Status.CONNECT_PARAMETERS)
        self.id, self.controller = queue_id, controller
        return controller.id

    def access_property(self, controller: Controller, kind: int, offset: int, value: int) -> int:
        if (kind, offset) == (SET_PROPERTY, CC):
            controller.configuration = value
            return 0
        enabled, shut_down = controller.configuration & 1, controller.configuration & 0xC000
        properties = {
            CAP: MAX_DEPTH - 1 | 30 << 24 | 1 << 37,  # Ready within 15 s; the NVM command set.
            VS: VERSION,
            CC: controller.configuration,
            CSTS: enabled | (8 if shut_down else 0),
        }
        if kind != GET_PROPERTY or offset not in properties:
            raise Refused(Status.INVALID_FIELD)
        return properties[offset]

    def administer(
        self, controller: Controller, opcode: int, namespace: int, words: list[int]
    ) -> int | None:
        selector = words[0] & 0xFF
        if opcode == IDENTIFY:
            self.deliver(record(4096, self.identity(controller, selector, namespace)))
        elif opcode == GET_LOG and selector == 0x70:
            size = 4 * ((words[0] >> 16 | (words[1] & 0xFFFF) << 16) + 1)
            if size > MAX_TRANSFER:
                raise Refused(Status.INVALID_FIELD)
            self.deliver(self.discovery_log()[words[2] :][:size].ljust(size, b"\0"))
        elif opcode == SET_FEATURES and selector == 0x07:
            return (IO_QUEUES - 1) * 0x10001
        elif opcode in (GET_LOG, SET_FEATURES):
            raise Refused(Status.INVALID_FIELD)
        elif opcode == ASYNC_EVENT:
            return None  # It is answered when something changes, and nothing does.
        elif opcode != KEEP_ALIVE:
            raise Refused(Status.INVALID_OPCODE)
        return 0

    def identity(self, controller: Controller, selector: int, namespace: int) -> dict[int, bytes]:
        match selector, namespace:
            case 0, 1:  # The namespace's size, capacity and use, and its block size.
                size = struct.pack("<Q", self.disk.blocks)
                return {0: 3 * size, 130: bytes([BLOCK.bit_length() - 1])}
            case 1, _:
                return {
                    4: self.disk.uuid.hex[:20].encode() + b"rdmacm".ljust(40) + b"1".ljust(8),
                    77: bytes([(MAX_TRANSFER // 4096).bit_length() - 1]),
                    78: struct.pack("<HI", controller.id, VERSION),
                    320: struct.pack("<H", 10),  # Keep-alives, in steps of 1 s.
                    512: struct.pack("<BBHI", 0x66, 0x44, MAX_DEPTH, 1),  # One namespace.
                    525: b"\1",  # Writes are cached until a flush.
                    536: struct.pack("<I", 0b101),  # Keyed SGLs.
                    768: controller.nqn,
                    1792: struct.pack("<II", 4, 1),  # Capsules carry no data.
                }
            case 2, _:  # The namespaces above the given one.
                return {} if namespace else {0: struct.pack("<I", 1)}
            case 3, 1:
                return {0: b"\x03\x10\0\0" + self.disk.uuid.bytes}
        raise Refused(Status.INVALID_FIELD)

    def discovery_log(self) -> bytes:
        family = 2 if ":" in self.address.host else 1
        entry = {
            0: struct.pack("<4B3H", 1, family, 2, 0, 1, 0xFFFF, 32),  # RDMA, an NVM subsystem.
            32: str(self.address.port).encode().ljust(32),
            256: NQN,
            512: self.address.host.encode().ljust(256),
            768: b"\1\1\1",  # Reliable connections, on any fabric, made by the RDMA CM.
        }
        return record(1024, {0: struct.pack("<QQ", 1, 1)}) + record(1024, entry)

    def transfer(self, opcode: int, namespace: int, words: list[int]) -> int:
        if opcode not in (FLUSH, WRITE, READ):
            raise Refused(Status.INVALID_OPCODE)
        if namespace != 1:
            raise Refused(Status.INVALID_NAMESPACE)
        first, count = words[0] | words[1] << 32, (words[2] & 0xFFFF) + 1
        offset, size, force_unit_access = first * BLOCK, count * BLOCK, words[2] >> 30 & 1
        if opcode != FLUSH and first + count > self.disk.blocks:
            raise Refused(Status.LBA_RANGE)
        if opcode != FLUSH and size > MAX_TRANSFER:
            raise Refused(Status.INVALID_FIELD)
        if opcode == READ:
            self.deliver(os.pread(self.disk.fd, size, offset))
        elif opcode == WRITE and os.pwrite(self.disk.fd, self.fetch(size), offset) != size:
            raise Refused(Status.INTERNAL_ERROR)
        if opcode == FLUSH or force_unit_access:
            os.fdatasync(self.disk.fd)
        return 0
