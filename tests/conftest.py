import resource
import signal

import pytest

# A shell's background job inherits an ignored SIGINT, and so would the processes that we start.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Crowds of connections need more than the 1024 descriptors that a login usually starts with.
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

# On the stand-in, one profile for each transport.
PROFILES_ON_RAILS = "mlx5-ib", "mlx5-roce", "cxgb4"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The conformance suite's runs on rails are for `make test-rails`."""
    kept = []
    for item in items:
        parameters = getattr(item, "callspec", None) and item.callspec.params
        if parameters and parameters.get("rig", "one_rail") != "one_rail":
            if parameters.get("target", PROFILES_ON_RAILS[0]) not in PROFILES_ON_RAILS:
                continue
            item.add_marker("rails")
        kept.append(item)
    items[:] = kept
