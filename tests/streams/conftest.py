import asyncio
import gc
import inspect
import ssl
from typing import NamedTuple

import pytest
import trustme
import uvloop


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def loop(request):
    """A test that is a coroutine takes this, and runs on each kind of loop."""
    with asyncio.Runner(loop_factory=request.param) as runner:
        yield runner.get_loop()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    test = pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names})
    loop, reported = pyfuncitem.funcargs["loop"], []
    loop.set_exception_handler(lambda _, context: reported.append(context))
    loop.run_until_complete(asyncio.wait_for(test, 60))
    gc.collect(1)
    assert reported == []
    return True


class Contexts(NamedTuple):
    server: ssl.SSLContext | None
    client: ssl.SSLContext | None


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture
def tls(authority):
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    return Contexts(server, client)


@pytest.fixture(params=["clear", "tls"])
def contexts(request):
    return request.getfixturevalue("tls") if request.param == "tls" else Contexts(None, None)
