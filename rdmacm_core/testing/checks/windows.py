"""Memory windows, and the invalidation of their keys by either side."""

import pytest

from rdmacm_core import InvalidArgument, InvalidState, Unsupported
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import READ_WRITE, Side, pattern, same
from rdmacm_core.verbs import Access, Opcode, SendRequest, WcOpcode, WcStatus

_START, _END, _SIZE = 1000, 3000, 4096
_REMOTE = Access.REMOTE_READ | Access.REMOTE_WRITE


class _Loan:
    """A connection whose server has bound a window to the middle of a region."""

    def __init__(self, rig: Rig, access: Access = _REMOTE) -> None:
        self.listener = rig.listening()
        self.client, self.server = client, server = rig.pair(self.listener)
        client.deliver(server)
        self.region = server.region(pattern(_SIZE), Access.LOCAL_WRITE | Access.MW_BIND)
        self.window = rig.own(server.pd.alloc_window())
        self.address = self.region.address + _START
        self.rkey = self.bind(access)

    def bind(self, access: Access = _REMOTE) -> int:
        part = slice(_START, _END)
        rkey = self.server.qp.bind_window(self.window, self.region, access, part, wr_id=7)
        (bound,) = self.server.successes()
        assert (bound.wr_id, bound.opcode) == (7, WcOpcode.BIND_MW)
        return rkey

    def invalidate(self) -> None:
        self.server.qp.post_send(SendRequest(Opcode.LOCAL_INV, wr_id=8, rkey=self.rkey))
        (invalidated,) = self.server.successes()
        assert (invalidated.wr_id, invalidated.opcode) == (8, WcOpcode.LOCAL_INV)

    def read(self, offset: int = 0, length: int = 8, client: Side | None = None) -> bytes | None:
        """What the peer reads with the key, or None if it is refused."""
        client = client or self.client
        sink = client.region(length, READ_WRITE)
        client.qp.post_send(
            SendRequest(Opcode.READ, [sink[:]], 0, True, self.address + offset, self.rkey)
        )
        if client.completions()[0].status == WcStatus.SUCCESS:
            return bytes(sink.view)
        assert same(sink.view, bytes(length)), "a refused READ brought bytes"
        return None

    def write(self, data: bytes) -> None:
        source = self.client.region(data)
        self.client.qp.post_send(
            SendRequest(Opcode.WRITE, [source[:]], 0, False, self.address, self.rkey)
        )


class WindowChecks:
    @needs("memory_windows", "read", "write")
    def test_window_opens_its_part_of_a_region(self, rig: Rig) -> None:
        loan, written = _Loan(rig), pattern(_END - _START, seed=1)
        assert loan.rkey == loan.window.rkey != loan.region.rkey
        assert loan.read(0, _END - _START) == pattern(_SIZE)[_START:_END]
        loan.write(written)
        loan.client.deliver(loan.server)
        assert same(loan.region.view, pattern(_SIZE)[:_START] + written + pattern(_SIZE)[_END:])

    @needs("memory_windows", "read")
    @pytest.mark.parametrize("offset", [-1, _END - _START - 7], ids=["before", "after"])
    def test_window_opens_nothing_beside_its_part(self, rig: Rig, offset: int) -> None:
        assert _Loan(rig).read(offset) is None

    @needs("memory_windows", "write")
    def test_window_gives_only_its_own_access(self, rig: Rig) -> None:
        loan = _Loan(rig, Access.REMOTE_READ)
        loan.server.receive()
        loan.write(bytes(8))
        assert loan.server.completions()[0].status != WcStatus.SUCCESS
        assert same(loan.region.view, pattern(_SIZE))

    @needs("memory_windows", "read")
    def test_window_is_shut_to_other_connections_of_its_domain(self, rig: Rig) -> None:
        loan = _Loan(rig)
        other = rig.ready(loan.listener.address)
        other.id.connect()
        child = loan.listener.take_request()[0]
        child.pd, child.cq = loan.server.pd, loan.server.cq
        rig.establish(other, child.create_qp())
        assert loan.read(client=other) is None
        assert loan.read() is not None

    @needs("memory_windows", "read")
    @pytest.mark.parametrize("way", ["invalidate", "close window", "close region", "bind again"])
    def test_key_of_a_window_can_be_taken_back(self, rig: Rig, way: str) -> None:
        loan = _Loan(rig)
        assert loan.read() is not None
        if way.startswith("close"):
            (loan.window if way == "close window" else loan.region).close()
        else:
            loan.invalidate()
        if way == "bind again":
            assert loan.bind() != loan.rkey
        assert loan.read() is None

    @needs("memory_windows", "send_with_invalidate", "read")
    @pytest.mark.parametrize("size", [0, 64, 100_000])
    def test_send_invalidates_a_key_and_its_completion_names_it(self, rig: Rig, size: int) -> None:
        loan = _Loan(rig)
        client, server = loan.client, loan.server
        source = client.region(pattern(size))
        for _ in range(2):
            assert loan.read() is not None
            landing = server.receive(size + 1)
            client.qp.post_send(SendRequest(Opcode.SEND_WITH_INV, [source[:]], rkey=loan.rkey))
            (received,) = server.successes()
            assert (received.invalidated_rkey, received.imm_data) == (loan.rkey, None)
            assert (received.opcode, received.byte_len) == (WcOpcode.RECV, size)
            assert same(landing.view[:size], source.view)
            assert client.successes()[0].opcode is WcOpcode.SEND
            old, loan.rkey = loan.rkey, loan.bind()  # Only a free window can be bound.
        loan.rkey = old
        assert loan.read() is None

    def test_plain_send_invalidates_nothing(self, rig: Rig) -> None:
        client, server = rig.pair()
        server.receive()
        client.send(b"plain", rkey=0x1234)
        assert server.successes()[0].invalidated_rkey is None

    @needs("memory_windows", "send_with_invalidate")
    def test_send_that_cannot_invalidate_ends_the_connection_on_both_sides(self, rig: Rig) -> None:
        loan = _Loan(rig)
        client, server = loan.client, loan.server
        server.receive()
        client.receive(wr_id=1)
        source = client.region(8)
        client.qp.post_send(
            SendRequest(Opcode.SEND_WITH_INV, [source[:]], 2, rkey=loan.rkey ^ 0x5A00)
        )
        assert server.completions()[0].status != WcStatus.SUCCESS
        assert {each.wr_id: each.status for each in client.completions(2)}[1] != WcStatus.SUCCESS

    @needs("memory_windows")
    def test_binding_a_window_that_is_bound_fails(self, rig: Rig) -> None:
        loan = _Loan(rig)
        loan.server.qp.bind_window(loan.window, loan.region, _REMOTE, signaled=False)
        # rxe can flush the queue before it has reported the request that failed.
        assert loan.server.completions()[0].status in (WcStatus.MW_BIND_ERR, WcStatus.WR_FLUSH_ERR)

    @needs("memory_windows", "read")
    def test_binds_and_invalidations_keep_their_place_among_sends(self, rig: Rig) -> None:
        loan = _Loan(rig)
        client, server = loan.client, loan.server
        client.receive(rig.large)
        client.receive()
        server.send(bytes(rig.large), wr_id=1)
        server.qp.post_send(SendRequest(Opcode.LOCAL_INV, wr_id=2, rkey=loan.rkey))
        loan.rkey = server.qp.bind_window(loan.window, loan.region, _REMOTE, wr_id=3)
        server.send(b"the key works now", wr_id=4)
        client.successes(2)
        assert loan.read(-_START, _SIZE) == pattern(_SIZE)
        assert [each.wr_id for each in server.successes(4)] == [1, 2, 3, 4]

    @needs("memory_windows")
    def test_bind_that_cannot_work_is_refused_before_it_is_posted(self, rig: Rig) -> None:
        client, server = rig.pair()
        window = rig.own(client.pd.alloc_window())
        bindable = Access.LOCAL_WRITE | Access.MW_BIND
        region = client.region(8, bindable)
        for arguments in (
            (window, client.region(8), Access.REMOTE_READ),
            (window, client.region(8, Access.MW_BIND), Access.REMOTE_WRITE),
            (window, region, Access.LOCAL_WRITE),
            (window, region, _REMOTE, slice(4, 9)),
            (window, region, _REMOTE, slice(4, 4)),
            (window, server.region(8, bindable), _REMOTE),
            (rig.own(server.pd.alloc_window()), region, _REMOTE),
        ):
            with pytest.raises(InvalidArgument):
                client.qp.bind_window(*arguments)
        window.close()
        with pytest.raises(InvalidState):
            client.qp.bind_window(window, region, _REMOTE)
        client.deliver(server)

    @needs("not memory_windows")
    def test_device_without_windows_says_so(self, rig: Rig) -> None:
        client, _ = rig.pair()
        with pytest.raises(Unsupported):
            client.pd.alloc_window()

    @pytest.mark.parametrize("access", [1 << 9, 1 << 31, 1 << 40, -1])
    def test_access_bits_that_mean_nothing_are_refused(self, rig: Rig, access: int) -> None:
        side = rig.bound()
        side.allocate()
        with pytest.raises(InvalidArgument, match="mean nothing"):
            side.pd.register(bytearray(8), access)  # type: ignore[arg-type]
