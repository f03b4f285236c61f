"""The class that a transport's author inherits."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import pytest

from rdmacm_core.testing.checks.addresses import AddressChecks
from rdmacm_core.testing.checks.asynchronous import AsyncioChecks
from rdmacm_core.testing.checks.background import BackgroundChecks
from rdmacm_core.testing.checks.channels import EventChecks
from rdmacm_core.testing.checks.closing import ClosingChecks
from rdmacm_core.testing.checks.datagrams import DatagramChecks
from rdmacm_core.testing.checks.handshake import HandshakeChecks
from rdmacm_core.testing.checks.lifetime import LifetimeChecks
from rdmacm_core.testing.checks.messages import ConnectingChecks, MessageChecks
from rdmacm_core.testing.checks.notifications import NotificationChecks
from rdmacm_core.testing.checks.ordering import OrderingChecks
from rdmacm_core.testing.checks.promises import PromiseChecks
from rdmacm_core.testing.checks.protection import ProtectionChecks
from rdmacm_core.testing.checks.queues import QueueChecks
from rdmacm_core.testing.checks.rails import RailChecks
from rdmacm_core.testing.checks.regions import RegionChecks
from rdmacm_core.testing.checks.transfers import TransferChecks
from rdmacm_core.testing.checks.unreliable import UnreliableChecks
from rdmacm_core.testing.checks.windows import WindowChecks
from rdmacm_core.testing.processes import watchdog
from rdmacm_core.testing.rig import RAILS, Rig
from rdmacm_core.testing.target import Target


# pytest runs the last base first, so these go from the top layer down to the most basic.
class _ConnectionChecks(
    RailChecks,
    PromiseChecks,
    OrderingChecks,
    BackgroundChecks,
    AsyncioChecks,
    ClosingChecks,
    RegionChecks,
    MessageChecks,
    ConnectingChecks,
):
    """These run on one rail, on two, and with `reconnect`."""


class TransportSuite(
    _ConnectionChecks,
    DatagramChecks,
    UnreliableChecks,
    NotificationChecks,
    WindowChecks,
    ProtectionChecks,
    QueueChecks,
    TransferChecks,
    LifetimeChecks,
    AddressChecks,
    HandshakeChecks,
    EventChecks,
):
    """Inherit this in a class whose name starts with `Test`, and override the `target` fixture."""

    @pytest.fixture
    def target(self) -> Target:
        """Override this fixture, and return where the checks are to run."""
        raise NotImplementedError(f"{type(self).__name__} needs a fixture called target")

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Repeat the checks of connections for each way of having rails."""
        name = metafunc.function.__name__
        if hasattr(_ConnectionChecks, name):
            ways = [way for way in RAILS if RAILS[way] or not hasattr(RailChecks, name)]
            metafunc.parametrize("rig", ways, indirect=True)

    @pytest.fixture
    def rig(self, target: Target, request: pytest.FixtureRequest) -> Iterator[Rig]:
        """The fixture that gives each check its resources, and fails one that hangs."""
        stderr = _real_stderr(request.config.pluginmanager.get_plugin("capturemanager"))
        rails = getattr(request, "param", "one_rail")
        if RAILS[rails] and "raw" in re.split(r"[\W_]", request.node.name):
            pytest.skip("raw framing has one rail")
        with watchdog(3 * target.patience, stderr), Rig(target, rails) as rig:
            if rails == "two_rails" and not rig.second_url:
                pytest.skip("the target has no second_url")
            for need in getattr(request.function, "needs", ()):
                flag = need.removeprefix("not ")
                if bool(getattr(rig.capabilities, flag)) != (flag == need):
                    pytest.skip(f"only for devices {'with' if flag == need else 'without'} {flag}")
            yield rig


@functools.cache
def _real_stderr(capture: Any) -> int:
    with capture.global_and_fixture_disabled() if capture else nullcontext():
        return os.dup(2)
