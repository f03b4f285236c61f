"""Closes the connections that are open when the process ends, so that nothing sent is lost."""

import atexit
import logging
import sys
import threading
import time
from collections.abc import Callable

from rdmacm_core.endpoint.association import Association, State, live
from rdmacm_core.runtime.service import service

log = logging.getLogger("rdmacm.endpoint")

_POLL_INTERVAL = 0.001
_worker_generation = -1

before_closing: list[Callable[[bool], None]] = []
"""These close what is built on connections, and are told whether the program has crashed."""


def _close_all(crashed: bool) -> None:
    for close in before_closing:
        close(crashed)
    with service.lock:
        associations = list(live)
        began = time.monotonic()
        for association in associations:
            if association.state is State.OPEN:
                association.close_in_background(abruptly=crashed)
    for association in associations:
        _finish(association, began)


def _finish(association: Association, began: float) -> None:
    linger = association.config.linger
    while association.state is State.CLOSING and time.monotonic() < began + linger:
        if association.owes_only_a_goodbye:
            break
        time.sleep(_POLL_INTERVAL)
    if association.state is State.CLOSING and (error := association.finish_close(linger)):
        log.warning("%s", error)
    association.abort()


class _AfterExitHandlers:
    """Handlers that were registered before ours run after it, and may still need connections.

    So we close them only when `atexit` lets go of its arguments, having run every handler.
    """

    def __del__(self) -> None:
        _close_all(crashed=hasattr(sys, "last_value") and not hasattr(sys, "ps1"))


atexit.register(id, _AfterExitHandlers())


def cover_worker() -> None:
    """A `multiprocessing` worker skips `atexit`, so use the finalizers that it does run."""
    global _worker_generation
    multiprocessing = sys.modules.get("multiprocessing")
    covered = _worker_generation == service.generation
    if not covered and multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _close_after_other_threads, exitpriority=-100)
        _worker_generation = service.generation


def _close_after_other_threads() -> None:
    """The worker joins its threads after its finalizers, and they may still need connections."""
    error = sys.exception()
    crashed = error is not None and not isinstance(error, SystemExit)

    def close() -> None:
        ours = threading.current_thread(), threading.main_thread()
        while others := [t for t in threading.enumerate() if not t.daemon and t not in ours]:
            others[0].join()
        _close_all(crashed)

    threading.Thread(target=close, name="rdmacm-exit", daemon=False).start()
