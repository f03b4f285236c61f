"""The timers and readers that plugins get from the service."""

import asyncio
import os
import queue
import threading
import time

import pytest

import rdmacm_core as rdma
from rdmacm_core import aio
from rdmacm_core.transport import service


@pytest.mark.parametrize("delay", [-1e12, 0, 0.02])
def test_a_timer_ends_the_services_sleep_for_a_later_one(delay):
    never = service.call_later(1e30, lambda: None)
    try:
        for _ in range(3):
            time.sleep(0.02)
            fired, began = threading.Event(), time.monotonic()
            service.call_later(delay, fired.set)
            assert fired.wait(10)
            assert time.monotonic() - began >= delay
    finally:
        never.cancel()


@pytest.fixture
def serve_one():
    """Makes a watched descriptor readable, and returns the thread that ran its callback."""
    bell, served = os.eventfd(0, os.EFD_NONBLOCK), queue.SimpleQueue()

    def on_readable():
        os.eventfd_read(bell)
        served.put(threading.current_thread().name)

    def serve_one():
        os.eventfd_write(bell, 1)
        return served.get(timeout=30)

    service.add_reader(bell, on_readable)
    yield serve_one
    service.remove_reader(bell)
    os.close(bell)


def test_readers_are_served_after_a_caller_has_stopped_waiting(serve_one):
    with rdma.EventChannel() as channel:
        for _ in range(20):
            with pytest.raises(rdma.Timeout):
                channel.get(0.001)
            assert serve_one() == "rdmacm-service"


def test_readers_are_served_while_a_loop_with_a_waiting_task_is_stuck_or_stopped(serve_one):
    async def start_waiting():
        task = asyncio.create_task(channel.get())
        await asyncio.sleep(0)
        assert serve_one() == "rdmacm-service"
        return task

    with aio.EventChannel() as channel, asyncio.Runner() as runner:
        task = runner.run(start_waiting())
        assert serve_one() == "rdmacm-service"
        rdma.CmId(channel).write_event(arg=7)
        assert runner.get_loop().run_until_complete(task).arg == 7


def test_a_lazy_reader_hears_though_nobody_waits():
    bell, calls = os.eventfd(0, os.EFD_NONBLOCK), queue.SimpleQueue()

    def on_readable():
        try:
            calls.put(os.eventfd_read(bell))
        except BlockingIOError:
            calls.put(None)

    service.add_reader(bell, on_readable, lazy=True)
    try:
        assert calls.get(timeout=30) is None
        os.eventfd_write(bell, 5)
        assert calls.get(timeout=30) == 5
    finally:
        service.remove_reader(bell)
        os.close(bell)
