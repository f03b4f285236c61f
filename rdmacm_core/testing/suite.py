"""The class that a transport's author inherits."""

import functools
import os
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import pytest

from rdmacm_core.testing.checks.addresses import AddressChecks
from rdmacm_core.testing.checks.asynchronous import AsyncioChecks
from rdmacm_core.testing.checks.background import BackgroundChecks
from rdmacm_core.testing.checks.closing import ClosingChecks
from rdmacm_core.testing.checks.datagrams import DatagramChecks
from rdmacm_core.testing.checks.events import EventChecks
from rdmacm_core.testing.checks.handshake import HandshakeChecks
from rdmacm_core.testing.checks.lifetime import LifetimeChecks
from rdmacm_core.testing.checks.messages import ConnectingChecks, MessageChecks
from rdmacm_core.testing.checks.notifications import NotificationChecks
from rdmacm_core.testing.checks.promises import PromiseChecks
from rdmacm_core.testing.checks.protection import ProtectionChecks
from rdmacm_core.testing.checks.queues import QueueChecks
from rdmacm_core.testing.checks.regions import RegionChecks
from rdmacm_core.testing.checks.transfers import TransferChecks
from rdmacm_core.testing.checks.unreliable import UnreliableChecks
from rdmacm_core.testing.checks.windows import WindowChecks
from rdmacm_core.testing.processes import watchdog
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.target import Target


# pytest runs the last base first, so these go from the top layer down to the most basic.
class TransportSuite(
    PromiseChecks,
    BackgroundChecks,
    AsyncioChecks,
    ClosingChecks,
    RegionChecks,
    MessageChecks,
    ConnectingChecks,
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

    @pytest.fixture
    def rig(self, target: Target, request: pytest.FixtureRequest) -> Iterator[Rig]:
        """The fixture that gives each check its resources, and fails one that hangs."""
        stderr = _real_stderr(request.config.pluginmanager.get_plugin("capturemanager"))
        with watchdog(3 * target.patience, stderr), Rig(target) as rig:
            for need in getattr(request.function, "needs", ()):
                flag = need.removeprefix("not ")
                if bool(getattr(rig.capabilities, flag)) != (flag == need):
                    pytest.skip(f"only for devices {'with' if flag == need else 'without'} {flag}")
            yield rig


@functools.cache
def _real_stderr(capture: Any) -> int:
    with capture.global_and_fixture_disabled() if capture else nullcontext():
        return os.dup(2)
