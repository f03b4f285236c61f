"""Adapters and queue pairs wired by hand, with no connection manager."""

import os
import random
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from rdmacm_core.transport import Address
from rdmacm_core.verbs import (
    Access,
    AhAttr,
    Opcode,
    QpAttr,
    QpInit,
    QpState,
    QpType,
    RecvRequest,
    SendRequest,
    WcStatus,
)
from rdmacm_core.verbs import QpAttrMask as M
from rdmacm_ib.engine import Adapter, LocalLink, Port
from rdmacm_roce.soft.link import UdpLink
from rdmacm_roce.soft.routes import gid_for

EVERYTHING = Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
QKEY = 0x01234567
WAIT = 20

RTR = M.STATE | M.AV | M.PATH_MTU | M.DEST_QPN | M.RQ_PSN | M.MAX_DEST_RD_ATOMIC | M.MIN_RNR_TIMER
RTS = M.STATE | M.SQ_PSN | M.TIMEOUT | M.RETRY_CNT | M.RNR_RETRY | M.MAX_QP_RD_ATOMIC


def loopback_host():
    """One that no other test run is using."""
    pick = random.SystemRandom().randrange
    return f"127.{pick(1, 255)}.{pick(256)}.{pick(1, 255)}"


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def eventually(condition):
    deadline = time.monotonic() + WAIT
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)
    return result


def open_sockets():
    found = set()
    for entry in os.scandir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            found.add(os.readlink(entry))
    return {name for name in found if name.startswith("socket:")}


def way_to(adapter, port=1, via=1):
    target = adapter.ports[port - 1]
    return AhAttr(dgid=target.gid, dlid=target.lid, is_global=not target.lid, port_num=via)


class End:
    """A QP with a domain and a completion queue of its own."""

    def __init__(self, adapter, qp_type=QpType.RC, *, pkey_index=0, access=EVERYTHING, **init):
        self.adapter = adapter
        self.pd = init["srq"].pd if "srq" in init else adapter.alloc_pd()
        self.cq = adapter.create_cq()
        sizes = {"max_send_wr": 256, "max_recv_wr": 256, "max_send_sge": 4, "max_recv_sge": 4}
        self.qp = self.pd.create_qp(
            QpInit(self.cq, self.cq, qp_type, **{**sizes, "max_inline_data": 4096, **init})
        )
        self.notifications = []
        self.qp.on_notification = self.notifications.append
        self.regions = []
        mask = M.STATE | M.PORT | M.PKEY_INDEX | M.ACCESS_FLAGS | M.QKEY
        self.qp.modify(QpAttr(mask, QpState.INIT, access, pkey_index, port_num=1, qkey=QKEY))
        if qp_type is QpType.UD:
            self.qp.modify(QpAttr(M.STATE, QpState.RTR))
            self.qp.modify(QpAttr(M.STATE | M.SQ_PSN, QpState.RTS))

    def ready_to_receive(self, way, qp_num, *, psn=0, mtu=4096, min_rnr_timer=1):
        self.qp.modify(
            QpAttr(
                RTR,
                QpState.RTR,
                ah_attr=way,
                path_mtu=mtu.bit_length() - 8,
                dest_qp_num=qp_num,
                rq_psn=psn,
                max_dest_rd_atomic=16,
                min_rnr_timer=min_rnr_timer,
            )
        )

    def connect(self, way, qp_num, *, psn=0, mtu=4096, min_rnr_timer=1, **rts):
        self.ready_to_receive(way, qp_num, psn=psn, mtu=mtu, min_rnr_timer=min_rnr_timer)
        defaults = {"timeout": 17, "retry_cnt": 7, "rnr_retry": 7, "max_rd_atomic": 16}
        self.qp.modify(QpAttr(RTS, QpState.RTS, sq_psn=psn, **{**defaults, **rts}))

    def region(self, content, access=EVERYTHING):
        self.regions.append(self.pd.register(bytearray(content), access))
        return self.regions[-1]

    def expect(self, size, wr_id=0):
        region = self.region(size)
        self.qp.post_recv(RecvRequest([region[:]], wr_id))
        return region

    def send(self, data, **fields):
        opcode = Opcode.SEND_WITH_IMM if "imm_data" in fields else Opcode.SEND
        self.qp.post_send(SendRequest(opcode, [self.region(data)[:]], **fields))

    def access(self, opcode, local, remote, offset=0, **fields):
        fields = {"remote_address": remote.address + offset, "rkey": remote.rkey, **fields}
        self.qp.post_send(SendRequest(opcode, [local], **fields))

    def completion(self, status=WcStatus.SUCCESS):
        (found,) = self.cq.poll(1, WAIT)
        assert found.status is status, self.qp.failure
        return found


class Fabric(ExitStack):
    """Makes adapters on one kind of link, and closes what it made."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._lids = iter(range(1, 0xC000))

    def adapter(self, ports=1, pkeys=(0xFFFF,), host=None):
        if self.kind == "udp":
            address = Address(host or loopback_host())
            adapter = Adapter("udp", UdpLink(address), [Port(gid=gid_for(address), pkeys=pkeys)])
        else:
            lids = [next(self._lids) for _ in range(ports)]
            table = [Port(gid=b"\xfe\x80" + n.to_bytes(14), lid=n, pkeys=pkeys) for n in lids]
            adapter = Adapter("local", LocalLink(self.folder), table)
        adapter.hold()
        self.callback(adapter.release)
        return adapter

    def end(self, adapter=None, qp_type=QpType.RC, **options):
        end = End(adapter or self.adapter(), qp_type, **options)
        self.callback(end.qp.close)
        return end

    def pair(self, a=None, b=None, **options):
        a, b = a or self.end(), b or self.end()
        a.connect(way_to(b.adapter), b.qp.qp_num, **options)
        b.connect(way_to(a.adapter), a.qp.qp_num, **options)
        return a, b
