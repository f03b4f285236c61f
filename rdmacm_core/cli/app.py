"""Commands and their options. Each imports its own module only when it runs."""

import logging
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

if TYPE_CHECKING:
    from rdmacm_core.cli.options import Source

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
config_app = typer.Typer(no_args_is_help=True, help="Check a config file, or print its schema.")

_URL_HELP = "Such as rdma://host:7471 or roce://10.0.0.2:7471, or with --config an endpoint's name."
Url = Annotated[str | None, Argument(metavar="URL", help=_URL_HELP, show_default=False)]
File = Annotated[
    str | None, Option("--config", metavar="FILE", help="Take the settings of a config file.")
]
Endpoint = Annotated[
    str | None, Option(metavar="NAME", help="The file's endpoint, if a URL replaces its address.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Listen = Annotated[bool, Option("--listen", "-l", help="Be the server. Port 0 takes a free one.")]


def _source(urls: list[str] | str | None, file: str | None, endpoint: str | None) -> "Source":
    from rdmacm_core.cli.options import Source

    return Source([urls] if isinstance(urls, str) else urls or [], file, endpoint)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("rdmacm", version("rdmacm"))
        raise typer.Exit


@app.callback()
def common(
    verbose: Annotated[bool, Option("--verbose", "-v", help="Show the library's log.")] = False,
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """RDMA connections over InfiniBand, RoCE and iWARP, with or without a device.

    Commands read the RDMACM_* variables, as load_config does.

    Exit codes: 0 success, 1 failure, 2 bad usage or settings, 130 interrupted.
    """
    level = logging.DEBUG if verbose else logging.WARNING
    logging.basicConfig(level=level, format="%(name)s: %(message)s")


@app.command()
def demo() -> None:
    """Watch each installed transport connect to a second process and carry data.

    It needs no device and no root. It exits with 0 only if all data arrived intact.
    """
    from rdmacm_core.cli.demo import run

    raise typer.Exit(run())


@app.command()
def ping(
    url: Url = None,
    file: File = None,
    endpoint: Endpoint = None,
    listen: Listen = False,
    service: Annotated[
        bool, Option("--service", help="The peer is an ordinary listener: do not try rping's way.")
    ] = False,
    count: Annotated[
        int | None,
        Option(
            "--count",
            "-c",
            min=0,
            metavar="N",
            help="Rounds to run: 5 by default, 0 for no end. For a listener, the fewest to expect.",
        ),
    ] = None,
    size: Annotated[
        str | None,
        Option(
            "--size",
            "-s",
            metavar="SIZE",
            help="Bytes a round, 26 to 65535: 64 by default. For a listener, the most to take.",
        ),
    ] = None,
    timeout: Annotated[
        str, Option(metavar="TIME", help="How long a connected peer may be silent.")
    ] = "30s",
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print no line per round.")] = False,
) -> None:
    """Check a running service and show the path to it, or test a path with READ and WRITE.

    Any listener answers by itself. Against --listen, which serves one client, every payload is
    checked, and either end may be Linux's rping.
    """
    from rdmacm_core.cli.ping import run

    source = _source(url, file, endpoint)
    run(
        source, listen=listen, service=service, count=count, size=size, timeout=timeout, quiet=quiet
    )


@app.command()
def perf(
    urls: Annotated[
        list[str] | None, Argument(metavar="URL...", help=_URL_HELP, show_default=False)
    ] = None,
    file: File = None,
    endpoint: Endpoint = None,
    listen: Listen = False,
    once: Annotated[bool, Option("--once", help="As a server, exit after one client.")] = False,
    duration: Annotated[
        str, Option("--duration", "-d", metavar="TIME", help="How long each measurement runs.")
    ] = "1s",
    size: Annotated[
        str, Option("--size", "-s", metavar="SIZE", help="Bytes a transfer, for bandwidth.")
    ] = "1 MiB",
    latency_size: Annotated[
        str, Option(metavar="SIZE", help="Bytes a message, for latency.")
    ] = "64",
    as_json: AsJson = False,
) -> None:
    """Measure latency, bandwidth and connection rate between two hosts.

    Start it with --listen on one host, then run it with the same URL on the other.
    Several URLs are the rails of one connection.
    """
    from rdmacm_core.cli import perf

    source = _source(urls, file, endpoint)
    if listen:
        perf.serve(source, once=once, as_json=as_json)
    else:
        perf.run(source, duration=duration, size=size, latency_size=latency_size, as_json=as_json)


@app.command()
def selftest(
    url: Annotated[
        str | None,
        Argument(metavar="URL", help="An address of this host, such as roce://10.0.0.2."),
    ] = None,
    file: File = None,
    endpoint: Endpoint = None,
    largest: Annotated[
        str, Option(metavar="SIZE", help="The largest message and transfer to try.")
    ] = "16 MiB",
    timeout: Annotated[str, Option(metavar="TIME", help="How long any one call may take.")] = "10s",
) -> None:
    """Check the device that owns an address, and print a report to paste into a bug.

    It connects to itself and tries every kind of operation. It exits with 0 only if none failed.
    """
    from rdmacm_core.cli.selftest.report import run

    raise typer.Exit(run(_source(url, file, endpoint), largest=largest, timeout=timeout))


@app.command()
def devices(
    url: Url = None, file: File = None, endpoint: Endpoint = None, as_json: AsJson = False
) -> None:
    """List fabrics in the order in which they are tried, with their devices and where those sit."""
    from rdmacm_core.cli.devices import run

    run(_source(url, file, endpoint), as_json=as_json)


@app.command()
def doctor(
    url: Url = None, file: File = None, endpoint: Endpoint = None, as_json: AsJson = False
) -> None:
    """Check this host, with a remedy for each finding.

    Given an address, it also says which fabric would be chosen and why the others would not.
    It makes no connection. It exits with 1 only when nothing can work.
    """
    from rdmacm_core.cli.doctor import run

    raise typer.Exit(run(_source(url, file, endpoint), as_json=as_json))


app.add_typer(config_app, name="config")


@config_app.command()
def check(
    file: Annotated[str, Argument(metavar="FILE", help="A TOML, YAML or JSON config file.")],
) -> None:
    """Print each endpoint's effective settings as JSON, or say what is wrong and exit with 2.

    RDMACM_* variables count, as they do for load_config.
    """
    from rdmacm_core.cli.config import check

    check(file)


@config_app.command()
def schema() -> None:
    """Print the JSON Schema of a config file, with a table for each installed plugin."""
    from rdmacm_core.cli.config import schema

    schema()
