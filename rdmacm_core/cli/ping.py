"""`rdmacm ping`. It prints plain lines, so that it starts fast.

There are two kinds of peer. rping, and `ping --listen`, speak an exchange of READs and WRITEs on a
bare queue pair. An ordinary listener answers a ping of our own protocol. A greeting would use up an
rping that serves one client, so a peer of unknown kind is first tried with rping's exchange.
"""

import itertools
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import rdmacm_core as rdma
from rdmacm_core.cli import rping
from rdmacm_core.cli.options import Source, addresses, duration_option, size_option
from rdmacm_core.cli.output import format_time, say
from rdmacm_core.config import EndpointConfig, resolve
from rdmacm_core.endpoint.connecting.connector import ping
from rdmacm_core.endpoint.fabrics import fabrics_for
from rdmacm_core.endpoint.listening.pings import KNOCK

# What a URL may set. The exchange fixes the rest, and what was typed is never ignored.
_HONOURED = {"address", "transports", "backend", "source", "device", "connect_timeout"}
_GUARDS = {"secret_file", "allow"}
_ENDLESS_PAUSE = 1.0


def run(
    source: Source,
    *,
    listen: bool,
    service: bool,
    count: int | None,
    size: str | None,
    timeout: str,
    quiet: bool,
) -> None:
    config, urls = source.load()
    addresses(config)
    for typed in (resolve(url, None, {}) for url in urls):
        if unused := typed.model_fields_set - _HONOURED - _GUARDS - set(typed.settings):
            raise rdma.ConfigError(f"ping cannot honour {', '.join(sorted(unused))}")
    patience = duration_option("--timeout", timeout)
    length = None if size is None else size_option("--size", size, rping.MIN_SIZE, rping.MAX_SIZE)
    # rping's exchange has no place for a secret, and its listener checks no address.
    service |= bool(config.load_secrets()) or (listen and config.allow is not None)
    if service and length:
        raise rdma.ConfigError("--size is for rping's exchange, which an ordinary listener lacks")
    rounds = 5 if count is None else count
    if listen and service:
        _answer_pings(config)
    elif listen:
        _serve(config, count or 1, length or rping.MAX_SIZE, patience, quiet)
    elif service or not _try_rping(config, rounds, length, patience, quiet):
        _ping_listener(config, rounds, patience, quiet)


def _try_rping(
    config: EndpointConfig, count: int, size: int | None, timeout: float, quiet: bool
) -> bool:
    """False if the peer may yet be an ordinary listener."""
    may_be_listener = config.framing == "message" and size is None
    if may_be_listener and len(config.addresses) != 1:
        return False
    with ExitStack() as stack:
        try:
            link = stack.enter_context(rping.dial(config, timeout, lambda event: None, KNOCK))
        except rdma.RdmaOSError as error:
            is_silent = isinstance(error, rdma.Timeout) and len(fabrics_for(config)) == 1
            if is_silent or not may_be_listener:
                raise
            return False
        say(f"connected to {link}")
        size = size or 64
        _report(link.ping(count, size), f"{size} bytes came back", "verified", quiet)
    return True


def _ping_listener(config: EndpointConfig, count: int, timeout: float, quiet: bool) -> None:
    def rounds() -> Iterator[float]:
        known = ""
        for number in range(count) if count else itertools.count():
            time.sleep(0 if count or not number else _ENDLESS_PAUSE)
            # A listener keeps a ping's connection only for a while, and the path may change.
            with ping(config) as conn:
                if known != (known := _describe(conn)):
                    say(f"connected to {known}")
                started = time.perf_counter()
                conn.flush(timeout)
                elapsed = time.perf_counter() - started
            yield elapsed

    _report(rounds(), "the listener answered", "answered", quiet)


def _describe(conn: rdma.Connection) -> str:
    source = f", from {conn.local_address.host}" if conn.local_address.host else ""
    return (
        f"{conn.peer_address} over {conn.backend} {conn.transport} (device {conn.device}{source})"
    )


def _report(times: Iterable[float], news: str, outcome: str, quiet: bool) -> None:
    rounds, total, fastest, slowest = 0, 0.0, float("inf"), 0.0
    try:
        for elapsed in times:
            if not quiet:
                say(f"round {rounds}: {news} in {format_time(elapsed)}")
            rounds, total = rounds + 1, total + elapsed
            fastest, slowest = min(fastest, elapsed), max(slowest, elapsed)
    finally:
        if rounds:
            spread = " / ".join(map(format_time, (fastest, total / rounds, slowest)))
            say(f"{rounds} rounds {outcome}; min / mean / max {spread}")


def _answer_pings(config: EndpointConfig) -> None:
    with rdma.listen(config) as listener:
        for address in listener.addresses:
            say(f"listening on {address}")
        say("answering pings until interrupted")
        while True:
            listener.get_request().reject(b"this is rdmacm ping")


def _serve(config: EndpointConfig, least: int, max_size: int, timeout: float, quiet: bool) -> None:
    rounds = 0
    with rping.answer(config, timeout, lambda address: say(f"listening on {address}")) as link:
        peer = str(link)
        say(f"accepted {peer}")
        for size in link.serve(max_size):
            if not quiet:
                say(f"round {rounds}: {size} bytes read and written back")
            rounds += 1
    if rounds < least:
        raise rdma.ConnectionClosed(f"{peer} left after {rounds} rounds, of {least} expected")
    say(f"{rounds} rounds verified")
