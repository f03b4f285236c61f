"""Failures that librdmacm or NCCL get past, and so must we."""

import errno

import pytest

from rdmacm_core import EventType, Option
from rdmacm_core.kernel._native import ffi
from rdmacm_core.testing.side import pattern, same
from rdmacm_core.verbs import QpState
from tests.kernel.fakes import on


@on("mlx5-roce")
@pytest.mark.parametrize(
    "lack", ["firmware_lacks_ece", "old_system", "one_interrupt", "slow_neighbours"]
)
def test_a_connection_works_without_what_is_optional(host, adapter, lack):
    setattr(host.library.settings, lack, 3 if lack == "slow_neighbours" else True)
    client, server = adapter.connections()
    remote = server.export(server.register(landing := bytearray(5000), "w"))
    client.write(client.register(pattern(5000)), remote)
    client.flush()
    assert same(landing, pattern(5000))


@on("mlx5-roce")
def test_the_ack_timeout_reaches_the_qp_where_linux_lacks_the_option(host, adapter):
    host.library.settings.old_system = host.library.settings.records = True
    listener, client = adapter.listening(), adapter.bound()
    client.id.set_option(Option.ACK_TIMEOUT, 9)
    client.resolve(listener.address).create_qp().id.connect()
    adapter.establish(client, listener.take_request()[0].create_qp())
    calls = host.library.calls("ibv_modify_qp")
    changes = [ffi.from_buffer("struct ibv_qp_attr *", data) for data in calls]
    assert 9 in [attr.timeout for attr in changes if attr.qp_state == QpState.RTS]


@on("mlx5-roce")
@pytest.mark.parametrize("fault", ["ECE is refused", "the neighbour never answers"])
def test_a_real_failure_still_ends_the_attempt(host, adapter, fault):
    if fault == "ECE is refused":
        host.library.fail("ibv_set_ece", errno.EINVAL)
    else:
        host.library.settings.slow_neighbours = 1 << 20
    _, server = adapter.requested()
    server.id.accept()
    assert "cannot" in server.expect(EventType.CONNECT_ERROR).detail
