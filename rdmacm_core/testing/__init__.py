"""The checks that every transport must pass, and fixtures for applications' own tests."""

import importlib
import sys
from typing import TYPE_CHECKING

from rdmacm_core.testing.target import Target

if TYPE_CHECKING:
    from rdmacm_core.testing.faults import Faults
    from rdmacm_core.testing.pairs import connected_pair
    from rdmacm_core.testing.suite import TransportSuite

__all__ = ["Faults", "Target", "TransportSuite", "connected_pair"]

# Loaded on first use, since only the suite needs pytest.
_HOMES = {"Faults": "faults", "TransportSuite": "suite", "connected_pair": "pairs"}

if not TYPE_CHECKING:
    if pytest := sys.modules.get("pytest"):
        pytest.register_assert_rewrite(f"{__name__}.checks", f"{__name__}.rig", f"{__name__}.side")

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
