"""A peer touches no byte outside what was registered for it."""

import gc
import time
import weakref
from array import array

import pytest

from rdmacm_core import InvalidArgument
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import READ_WRITE, Side, pattern, rdma, same
from rdmacm_core.verbs import Access, Opcode, RecvRequest, SendRequest, Sge, WcStatus

_GUARD = 4096
_SIZE = 4096
_ALL = READ_WRITE | Access.REMOTE_ATOMIC
_NEEDS = {
    Opcode.WRITE: ("write", Access.REMOTE_WRITE),
    Opcode.READ: ("read", Access.REMOTE_READ),
    Opcode.FETCH_AND_ADD: ("atomics", Access.REMOTE_ATOMIC),
}
_EACH_OPERATION = pytest.mark.parametrize("opcode", _NEEDS, ids=["write", "read", "atomic"])


class _Trespass:
    """A connection whose server has a region in the middle of a larger buffer."""

    def __init__(self, rig: Rig, opcode: Opcode, withheld: Access = Access.NONE) -> None:
        if not getattr(rig.capabilities, flag := _NEEDS[opcode][0]):
            pytest.skip(f"only for devices with {flag}")
        self.rig, self.opcode = rig, opcode
        self.client, self.server = rig.pair()
        self.memory = bytearray(pattern(_GUARD + _SIZE + _GUARD))
        self.middle = memoryview(self.memory)[_GUARD:-_GUARD]
        self.access = (_ALL if rig.capabilities.atomics else READ_WRITE) & ~withheld
        self.region = rig.own(self.server.pd.register(self.middle, self.access))

    def fails(self, address: int, rkey: int, length: int = 64) -> None:
        client = self.client
        local = client.region(8 if self.opcode is Opcode.FETCH_AND_ADD else length, READ_WRITE)
        client.receive(wr_id=1)
        client.qp.post_send(SendRequest(self.opcode, [local[:]], 2, True, address, rkey, 0, 1))
        first = client.completions()[0]
        # Only the flush of the receive tells a transport with no ACKs that its WRITE was refused.
        may_succeed = self.opcode is Opcode.WRITE and not self.rig.capabilities.acknowledged
        assert first.status != WcStatus.SUCCESS or may_succeed, "the request was reported as done"
        statuses = {each.wr_id: each.status for each in (first, *client.completions())}
        assert statuses[1] == WcStatus.WR_FLUSH_ERR
        assert statuses[2] != WcStatus.SUCCESS or may_succeed, "the request was reported as done"
        if self.rig.capabilities.acknowledged:
            assert statuses[2] in (WcStatus.REM_ACCESS_ERR, WcStatus.REM_INV_REQ_ERR)
        assert same(self.memory, pattern(len(self.memory))), "the peer's memory was changed"
        assert same(local.view, bytes(len(local))), "the peer's memory was read"


def _until_quiet(side: Side, count: int) -> None:
    """Wait for the requests to end, whichever way, and for the peer to have dealt with them."""
    side.completions(count)
    if side.pd.device.capabilities.read:
        side.qp.post_send(SendRequest(Opcode.READ, [side.region(1, READ_WRITE)[:0]]))
        side.completions()


class ProtectionChecks:
    @_EACH_OPERATION
    def test_wrong_key_is_refused(self, rig: Rig, opcode: Opcode) -> None:
        trespass = _Trespass(rig, opcode)
        trespass.fails(trespass.region.address, trespass.region.rkey ^ 0x5A)

    @_EACH_OPERATION
    def test_key_of_a_closed_region_is_refused(self, rig: Rig, opcode: Opcode) -> None:
        trespass = _Trespass(rig, opcode)
        address, rkey = trespass.region.address, trespass.region.rkey
        trespass.region.close()
        trespass.fails(address, rkey)

    @_EACH_OPERATION
    def test_key_of_another_connection_is_refused(self, rig: Rig, opcode: Opcode) -> None:
        trespass = _Trespass(rig, opcode)
        other = rig.own(rig.pair()[1].pd.register(trespass.middle, trespass.access))
        trespass.fails(other.address, other.rkey)

    @_EACH_OPERATION
    def test_missing_permission_is_refused(self, rig: Rig, opcode: Opcode) -> None:
        trespass = _Trespass(rig, opcode, withheld=_NEEDS[opcode][1])
        trespass.fails(trespass.region.address, trespass.region.rkey)

    @_EACH_OPERATION
    def test_access_past_the_end_of_a_region_is_refused(self, rig: Rig, opcode: Opcode) -> None:
        trespass = _Trespass(rig, opcode)
        offset = _SIZE if opcode is Opcode.FETCH_AND_ADD else _SIZE - 63
        trespass.fails(trespass.region.address + offset, trespass.region.rkey)

    @_EACH_OPERATION
    def test_access_before_the_start_of_a_region_is_refused(self, rig: Rig, opcode: Opcode) -> None:
        trespass = _Trespass(rig, opcode)
        trespass.fails(trespass.region.address - 8, trespass.region.rkey)

    @_EACH_OPERATION
    def test_address_that_wraps_around_is_refused(self, rig: Rig, opcode: Opcode) -> None:
        trespass = _Trespass(rig, opcode)
        trespass.fails((1 << 64) - 8, trespass.region.rkey)

    @needs("write")
    def test_region_closed_in_mid_write_is_written_no_more(self, rig: Rig) -> None:
        client, server = rig.pair()
        memory = bytearray(rig.large)
        target = rig.own(server.pd.register(memory, READ_WRITE))
        source = client.region(pattern(rig.large))
        request = rdma(Opcode.WRITE, [source[:]], target)
        posting = rig.start(lambda: client.qp.post_send(*[request] * 16))
        deadline = time.monotonic() + rig.patience
        while not memory[0] and time.monotonic() < deadline:
            time.sleep(0)
        target.close()
        assert memory[0], "the WRITE never began"
        memory[:] = bytes(rig.large)
        posting.result()
        _until_quiet(client, 16)
        assert same(memory, bytes(rig.large))

    @needs("read")
    def test_region_closed_in_mid_read_is_read_no_more(self, rig: Rig) -> None:
        client, server = rig.pair()
        memory = bytearray(b"\1" * rig.large)
        source = rig.own(server.pd.register(memory, Access.REMOTE_READ))
        landing = client.region(rig.large, READ_WRITE)
        request = rdma(Opcode.READ, [landing[:]], source)
        posting = rig.start(lambda: client.qp.post_send(*[request] * 16))
        deadline = time.monotonic() + rig.patience
        while not landing.view[0] and time.monotonic() < deadline:
            time.sleep(0)
        source.close()
        assert landing.view[0], "the READ never began"
        memory[:] = b"\2" * rig.large
        posting.result()
        client.completions(16)
        assert bytes(landing.view).find(2) == -1, "bytes stored after the close were read"

    def test_send_larger_than_its_receive_fails_and_stays_inside_it(self, rig: Rig) -> None:
        client, server = rig.pair()
        landing = server.region(3 * 64)
        server.qp.post_recv(RecvRequest([landing[64:128]]))
        client.send(pattern(65))
        assert server.completions()[0].status != WcStatus.SUCCESS
        assert same(landing.view[:64], bytes(64)) and same(landing.view[128:], bytes(64))
        if rig.capabilities.acknowledged:
            assert client.completions()[0].status != WcStatus.SUCCESS

    def test_send_from_outside_its_region_fails_and_sends_nothing(self, rig: Rig) -> None:
        client, server = rig.pair()
        landing = server.receive()
        source = rig.own(client.pd.register(memoryview(bytearray(pattern(256)))[:64]))
        client.qp.post_send(SendRequest(Opcode.SEND, [Sge(source.address, 65, source.lkey)]))
        assert client.completions()[0].status != WcStatus.SUCCESS
        assert all(each.status != WcStatus.SUCCESS for each in server.cq.poll(1, rig.quiet))
        assert same(landing.view, bytes(256))

    def test_region_keeps_its_buffer_alive_and_unresizable_until_closed(self, rig: Rig) -> None:
        client, _ = rig.pair()
        buffer = array("B", bytes(64))
        alive = weakref.ref(buffer)
        region = client.pd.register(buffer)
        with pytest.raises(BufferError):
            buffer.append(0)
        del buffer
        gc.collect(0)
        kept = alive()
        assert kept is not None
        region.close()
        kept.append(0)

    def test_dropped_region_stays_registered_until_its_domain_is_closed(self, rig: Rig) -> None:
        client, server = rig.pair()
        landing = bytearray(4)
        server.qp.post_recv(RecvRequest([server.pd.register(landing)[:]]))
        gc.collect(0)
        client.send(b"kept")
        server.successes()
        assert same(landing, b"kept")
        server.pd.close()
        landing.clear()  # This raises while a region holds the buffer.

    def test_read_only_and_empty_buffers_can_be_registered(self, rig: Rig) -> None:
        client, server = rig.pair()
        assert len(client.region(0)) == 0
        with pytest.raises(InvalidArgument, match="read-only"):
            client.pd.register(b"constant", Access.LOCAL_WRITE)
        source, landing = rig.own(client.pd.register(b"constant", Access.NONE)), server.receive(8)
        client.qp.post_send(SendRequest(Opcode.SEND, [source[:]]))
        server.successes()
        assert same(landing.view, b"constant")
