import pytest

from tests.support import released


@pytest.fixture(scope="session", autouse=True)
def _the_release_is_what_runs():
    names = "rdmacm_core, rdmacm_ib, rdmacm_iwarp, rdmacm_roce"
    homes = released.output("-c", f"import {names}; print(*(m.__file__ for m in [{names}]))")
    assert all(home.startswith(str(released.HOME)) for home in homes.split())
