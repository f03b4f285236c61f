"""The `rdmacm` command."""

import os
import signal
import sys

__all__ = ["main"]


def main() -> None:
    """Exit with 0 on success, 1 on failure, 2 for bad usage or settings, 130 on Ctrl-C."""
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # The reader has gone. Keep the interpreter's last flush quiet.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


def _run() -> None:
    from rdmacm_core.cli.app import app
    from rdmacm_core.cli.output import complain
    from rdmacm_core.errors import ConfigError, RdmaError

    try:
        app(prog_name="rdmacm")
    except RdmaError as error:
        complain(error)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
