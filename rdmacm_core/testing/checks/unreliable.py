"""Unreliable connected (UC) queue pairs."""

import pytest

from rdmacm_core import InvalidArgument, Unsupported
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import READ_WRITE, Side, pattern, rdma, same
from rdmacm_core.verbs import Opcode, QpState, QpType, WcOpcode

_SEVERAL_PACKETS = 10_000


def _pair(rig: Rig) -> tuple[Side, Side]:
    listener = rig.listening()
    client = rig.side().resolve(listener.address).create_qp(qp_type=QpType.UC)
    client.id.connect()
    return rig.establish(client, listener.take_request()[0].create_qp(qp_type=QpType.UC))


class UnreliableChecks:
    def test_qp_type_that_does_not_fit_raises(self, rig: Rig) -> None:
        client = rig.side().resolve(rig.listening().address)
        with pytest.raises(InvalidArgument):
            client.create_qp(qp_type=QpType.UD)
        if not rig.capabilities.unreliable_connections:
            with pytest.raises(Unsupported):
                client.create_qp(qp_type=QpType.UC)
        assert client.create_qp(qp_type=QpType.RC).qp.init.qp_type is QpType.RC

    @needs("unreliable_connections")
    def test_uc_carries_sends_both_ways(self, rig: Rig) -> None:
        client, server = _pair(rig)
        assert client.qp.init.qp_type is QpType.UC
        for size in 1, _SEVERAL_PACKETS:
            client.deliver(server, pattern(size))
            server.deliver(client, pattern(size, seed=1))

    @needs("unreliable_connections", "write", "immediate_data")
    def test_uc_carries_writes(self, rig: Rig) -> None:
        client, server = _pair(rig)
        source = client.region(pattern(_SEVERAL_PACKETS))
        target = server.region(2 * _SEVERAL_PACKETS, READ_WRITE)
        server.receive()
        client.qp.post_send(
            rdma(Opcode.WRITE, [source[:]], target),
            rdma(Opcode.WRITE_WITH_IMM, [source[:]], target, _SEVERAL_PACKETS, imm_data=9),
        )
        (received,) = server.successes()
        assert (received.opcode, received.imm_data) == (WcOpcode.RECV_WRITE_WITH_IMM, 9)
        assert same(target.view, 2 * pattern(_SEVERAL_PACKETS))
        client.successes(2)

    @needs("unreliable_connections")
    def test_uc_send_that_finds_no_receive_succeeds_and_harms_nothing(self, rig: Rig) -> None:
        client, server = _pair(rig)
        client.send(b"lost")
        client.successes()
        server.expect_no_completion()
        server.deliver(client)
        assert client.qp.state is server.qp.state is QpState.RTS

    @needs("unreliable_connections")
    def test_uc_cannot_read(self, rig: Rig) -> None:
        client, server = _pair(rig)
        with pytest.raises(Unsupported):
            client.qp.post_send(
                rdma(Opcode.READ, [client.region(8)[:]], server.region(8, READ_WRITE))
            )
