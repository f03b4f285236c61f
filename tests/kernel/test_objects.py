"""What only an adapter other than rxe and siw would show, on the stand-in library."""

import array
import gc
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from rdmacm_core import CmId, DeviceRemoved, EventChannel, EventType, RdmaOSError
from rdmacm_core.kernel._native import lib
from rdmacm_core.verbs import Access, Opcode, QpAttr, QpAttrMask, QpInit, QpState, Sge


@pytest.fixture
def device(host):
    host.add_iwarp("cxgb4_0", "192.0.2.10")
    with CmId(backend="kernel") as cm_id:
        cm_id.bind_addr("192.0.2.10:0")
        yield cm_id.device


@contextmanager
def ready_qp(device, **sizes):
    with (
        device.alloc_pd() as pd,
        device.create_cq() as cq,
        pd.create_qp(QpInit(cq, cq, **sizes)) as qp,
    ):
        qp.modify(QpAttr(QpAttrMask.STATE, QpState.RTS))
        yield qp


@pytest.fixture
def qp(device):
    with ready_qp(device, max_send_wr=7, max_inline_data=1000) as qp:
        yield qp


@pytest.mark.parametrize("access", [Access.LOCAL_WRITE, Access.LOCAL_WRITE | Access.REMOTE_READ])
def test_the_key_that_lets_a_read_land_is_never_exported(host, device, access):
    with device.alloc_pd() as pd, pd.register(bytearray(64), access) as region:
        writable = [mr.key for mr in host.library.registrations if mr.access & Access.REMOTE_WRITE]
        assert writable == [region.lkey]
        assert region.rkey != region.lkey


def test_spans_are_posted_in_batches_and_only_the_last_is_signalled(host, device):
    spans = array.array("q", [n for index in range(150) for n in (index * 8, 0, 8)])
    with host.library.paused(), ready_qp(device, max_send_wr=150) as qp:
        qp.post_spans(Opcode.READ, Sge(4096, 1200, 1), 0, 1, memoryview(spans), 5)
    requests = host.library.requests
    assert list(Counter(request.post for request in requests).values()) == [64, 64, 22]
    posted = [(request.address, request.flags) for request in requests]
    assert posted == [(4096 + 8 * n, lib.IBV_SEND_SIGNALED * (n == 149)) for n in range(150)]


def test_what_is_still_in_use_outlives_its_close(host, qp):
    qp.pd.close()
    qp.init.send_cq.close()
    assert {"pd", "cq", "qp", "mr"} <= set(host.library.live)
    qp.close()
    assert set(host.library.live) == {"event channel", "id"}


def test_a_dropped_region_stays_registered_until_its_domain_is_closed(host, device):
    buffer = bytearray(64)
    with device.alloc_pd() as pd:
        pd.register(buffer, Access.LOCAL_WRITE | Access.REMOTE_READ)
        held = pd.register(buffer, Access.NONE)
        gc.collect()
        assert host.library.live.count("mr") == 3
    assert set(host.library.live) == {"event channel", "id"}
    assert not held.view
    buffer.clear()


def test_a_full_memlock_limit_is_explained_and_frees_the_buffer(host, device):
    host.limit_locked_memory(65536)
    with device.alloc_pd() as pd:
        with pytest.raises(RdmaOSError, match=r"1048576 .* 65536 .*ulimit -l"):
            pd.register(bytearray(1 << 20))
        with suppress(RdmaOSError):  # pytest's own traceback keeps the first one's view.
            pd.register(buffer := bytearray(1 << 20))
    buffer.clear()


def test_removal_takes_back_objects_that_the_user_still_holds(host):
    host.add_roce("mlx5_0", ["192.0.2.10"])
    with EventChannel() as channel, CmId(channel, backend="kernel") as cm_id:
        cm_id.bind_addr("192.0.2.10:0")
        cm_id.create_qp()
        region = cm_id.pd.register(bytearray(64))
        with ThreadPoolExecutor() as pool:
            waiter = pool.submit(cm_id.recv_cq.poll, 1, 10)
            host.library.raise_cm_event("mlx5_0", EventType.DEVICE_REMOVAL)
            assert channel.get(5).type is EventType.DEVICE_REMOVAL
            assert isinstance(waiter.exception(), DeviceRemoved)
        assert host.settle() == []
        with pytest.raises(DeviceRemoved):
            cm_id.qp.post_recv_slots(region[:8], 1, 0)
        cmd_fd = host.library.lib.standin_command_fd(b"mlx5_0")
        assert os.readlink(f"/proc/self/fd/{cmd_fd}") == os.devnull


def test_removal_is_heard_while_only_a_domain_is_left(host):
    host.add_roce("mlx5_0", ["192.0.2.10"])
    with CmId(backend="kernel") as cm_id:
        cm_id.bind_addr("192.0.2.10:0")
        pd = cm_id.device.alloc_pd()
    host.library.raise_cm_event("mlx5_0", EventType.DEVICE_REMOVAL)
    assert host.settle() == []
    with pytest.raises(DeviceRemoved):
        pd.register(bytearray(8))


def test_an_address_change_is_passed_on_and_the_id_lives(host):
    host.add_roce("mlx5_bond", ["192.0.2.10"])
    with EventChannel() as channel, CmId(channel, backend="kernel") as cm_id:
        cm_id.bind_addr("192.0.2.10:0")
        host.library.raise_cm_event("mlx5_bond", EventType.ADDR_CHANGE)
        assert channel.get(5)[:2] == (EventType.ADDR_CHANGE, cm_id)
        cm_id.listen()


def test_importing_the_pyverbs_adapter_without_pyverbs_says_how_to_get_it():
    program = "import sys; sys.modules['pyverbs'] = None; import rdmacm_core.integrations.pyverbs"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError" in result.stderr
    assert "install python3-pyverbs" in result.stderr
