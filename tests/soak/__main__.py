"""Checksummed traffic while peers die, links lose packets and callers give up at random.

Exits with 1 if a message is lost, doubled or damaged, a wait outlasts its deadline, or memory,
descriptors or threads grow.
"""

import argparse
import sys

import rdmacm_core.aio  # noqa: F401 - so that no fork has to import the endpoints
from rdmacm_core import ConfigError
from rdmacm_core.config import resolve
from rdmacm_core.testing.processes import Peer
from rdmacm_core.transport.registry import registry
from tests.soak.supervisor import Supervisor
from tests.support.targets import SOFT_TARGETS


def parse(arguments):
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    add = parser.add_argument
    add("urls", nargs="*", metavar="URL", help="where to listen (default: each soft backend)")
    add("--seconds", type=float, default=60, help="how long traffic flows; all URLs run at once")
    add("--seed", type=int, default=0)
    add("--loss", type=float, default=0.005, help="share of soft IB and RoCE packets to lose")
    add("--largest", type=int, default=1 << 20, help="bytes in the largest message")
    add("--patience", type=float, default=10, help="seconds to wait for a peer; 30 suits the lab")
    options = parser.parse_args(arguments)
    options.urls = options.urls or [target.url for target in SOFT_TARGETS.values()]
    options.slack = options.patience / 5  # How late a call may be, on a loaded machine.
    try:
        for url in options.urls:
            config = resolve(url, None, {})
            registry.select(config.transports, config.backend)
    except ConfigError as error:
        parser.error(str(error))
    return options


def main(arguments=None):
    options = parse(arguments)
    patience = options.seconds + 30 * options.patience
    soaks = [Peer(lambda _, u=url: Supervisor(u, options).run(), patience) for url in options.urls]
    failed = False
    for url, soak in zip(options.urls, soaks, strict=True):
        summary, violations = soak.hear()
        soak.close()
        print(f"{url}: {'FAILED' if violations else 'passed'}")
        for line in [*summary, *(f"VIOLATION: {text}" for text in violations[:10])]:
            print(f"  {line}")
        failed |= bool(violations)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
