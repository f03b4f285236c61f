"""What the conformance suite cannot ask of every device's asynchronous events."""

import select

import pytest

import rdmacm_core as rdma
from rdmacm_core.soft import SoftDevice
from rdmacm_core.testing.rig import Rig
from rdmacm_core.verbs import AsyncEvent, AsyncEventType, Capabilities
from tests.support.targets import SOFT_TARGETS


def test_queue_keeps_the_latest_events_and_is_readable_while_it_has_any():
    device = SoftDevice("events", Capabilities(async_events=True))
    device.report_event(AsyncEvent(AsyncEventType.DEVICE_FATAL))
    with device.open_events() as events:
        assert not select.select([events], [], [], 0)[0]
        for port in range(1030):
            device.report_event(AsyncEvent(AsyncEventType.PORT_ERR, port=port))
        assert events.dropped == 6
        assert [events.get(0).port for _ in range(1023)] == list(range(6, 1029))
        assert select.select([events], [], [], 0)[0]
        assert events.get().port == 1029
        assert not select.select([events], [], [], 0)[0]
        with pytest.raises(rdma.Timeout):
            events.get(0)


@pytest.mark.parametrize("name", SOFT_TARGETS)
def test_failed_qp_says_once_that_it_has_left_its_shared_queue(name):
    with Rig(SOFT_TARGETS[name]) as rig:
        side = rig.side().resolve(rig.listening().address)
        side.allocate()
        events = rig.own(side.pd.device.open_events())
        side.create_qp(srq=rig.own(side.pd.create_srq()))
        side.qp.set_error()
        side.qp.set_error()
        assert events.get(rig.patience) == (AsyncEventType.QP_LAST_WQE_REACHED, side.qp, 0)
        with pytest.raises(rdma.Timeout):
            events.get(rig.quiet)
