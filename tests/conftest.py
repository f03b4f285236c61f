import resource
import signal

import pytest

# A shell's background job inherits an ignored SIGINT, and so would the processes that we start.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Crowds of connections need more than the 1024 descriptors that a login usually starts with.
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

# On the stand-in, one profile for each transport. With rails the others are too many for CI.
PROFILES_ON_RAILS = "mlx5-ib", "mlx5-roce", "cxgb4"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The conformance suite's runs on rails are for `make test-rails`."""
    for item in items:
        parameters = getattr(item, "callspec", None) and item.callspec.params
        if parameters and parameters.get("rig", "one_rail") != "one_rail":
            item.add_marker("rails")
            if parameters.get("target", PROFILES_ON_RAILS[0]) not in PROFILES_ON_RAILS:
                item.add_marker("slow")
