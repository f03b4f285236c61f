"""`rdmacm ping`. It prints plain lines, so that it starts fast."""

from rdmacm_core import ConfigError, ConnectionClosed
from rdmacm_core.cli import rping
from rdmacm_core.cli.options import duration_option, size_option
from rdmacm_core.cli.output import format_time, say
from rdmacm_core.config import EndpointConfig, resolve

# rping's exchange fixes the rest, and a setting is never ignored.
_HONOURED = {"address", "transports", "backend", "source", "device", "connect_timeout"}


def run(
    url: str, *, listen: bool, count: int | None, size: str | None, timeout: str, quiet: bool
) -> None:
    config = resolve(url, None, {})
    if unused := config.model_fields_set - _HONOURED - set(config.settings):
        raise ConfigError(f"ping cannot honour {', '.join(sorted(unused))}")
    patience = duration_option("--timeout", timeout)
    length = None if size is None else size_option("--size", size, rping.MIN_SIZE, rping.MAX_SIZE)
    if listen:
        _serve(config, count or 1, length or rping.MAX_SIZE, patience, quiet)
    else:
        _ping(config, 5 if count is None else count, length or 64, patience, quiet)


def _ping(config: EndpointConfig, count: int, size: int, timeout: float, quiet: bool) -> None:
    rounds, total, fastest, slowest = 0, 0.0, float("inf"), 0.0
    with rping.dial(config, timeout, lambda event: None) as link:
        say(f"connected to {link}")
        try:
            for elapsed in link.ping(count, size):
                if not quiet:
                    say(f"round {rounds}: {size} bytes came back in {format_time(elapsed)}")
                rounds, total = rounds + 1, total + elapsed
                fastest, slowest = min(fastest, elapsed), max(slowest, elapsed)
        finally:
            if rounds:
                times = " / ".join(map(format_time, (fastest, total / rounds, slowest)))
                say(f"{rounds} rounds verified; min / mean / max {times}")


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
        raise ConnectionClosed(f"{peer} left after {rounds} rounds, of {least} expected")
    say(f"{rounds} rounds verified")
