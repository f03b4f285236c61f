"""The timers that plugins get from the service."""

import threading
import time

import pytest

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
