"""Links between two network namespaces are cut and restored under a checked stream."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.rails.cables import SERVER_HOSTS, Cables
from tests.support.namespaces import require_namespaces

pytestmark = [pytest.mark.rails, pytest.mark.timeout(600)]

ARP_BY_NIC = "net.ipv4.conf.all.arp_ignore=1", "net.ipv4.conf.all.arp_announce=2"


def await_status(program, wanted):
    deadline = time.monotonic() + 60
    while not wanted(status := program.ask("status")):
        assert not status["errors"] and time.monotonic() < deadline, status
        time.sleep(0.02)
    return status


def cut_in_turn(cut, transports, times):
    urls = [f"{name}://{host}:7471" for name, host in zip(transports, SERVER_HOSTS, strict=True)]
    with ExitStack() as stack:
        cables = Cables(stack)
        for link in range(2):
            cables.limit(link, 200)
        server = cables.start(cables.server, "tests.rails.traffic", "listen", *urls)
        server.hear()
        client = cables.start(cables.client, "tests.rails.traffic", "connect", *urls)

        def both_up():
            return [await_status(end, lambda s: len(s["up"]) == 2) for end in (client, server)]

        history = []
        for turn in range(2 * times):
            history.append(both_up())
            link = turn % 2
            cut(cables, link)
            spared = [SERVER_HOSTS[1 - link]]
            then = await_status(client, lambda s, up=spared: [p for _, p in s["up"]] == up)
            await_status(client, lambda s, then=then: s["messages"] > then["messages"])
            cables.restore(link)
        history.append(both_up())
        for end in client, server:
            end.tell("finish")
        for end, statuses in zip((client, server), zip(*history, strict=True), strict=True):
            last = end.hear()
            assert not last["errors"] and last["rounds"] > times / 2
            quarter = len(statuses) // 4
            early, late = statuses[quarter : 2 * quarter], statuses[-quarter:]
            for name, slack in ("descriptors", 2), ("resident", 16 << 20):
                assert min(s[name] for s in late) <= min(s[name] for s in early) + slack, name
            print(cut.__name__, transports, early[0], last)


def test_nothing_is_lost_while_each_link_in_turn_is_cut_and_restored():
    require_namespaces()
    runs = [
        (Cables.take_down, ("iwarp", "iwarp"), 25),
        (Cables.drop_packets, ("iwarp", "iwarp"), 25),
        (Cables.drop_packets, ("roce", "iwarp"), 10),
    ]
    with ThreadPoolExecutor(len(runs)) as pool:  # They mostly wait, so they share the time.
        for run in [pool.submit(cut_in_turn, *arguments) for arguments in runs]:
            run.result()


@pytest.mark.parametrize("subnets", [1, 2])
def test_one_address_gives_each_soft_rail_its_own_nic_and_either_may_be_cut(subnets):
    require_namespaces()
    with ExitStack() as stack:
        cables = Cables(stack)
        pairs = [[f"10.78.{link}.2", f"10.78.{link}.1"] for link in range(2)]
        if subnets == 1:
            pairs[1] = ["10.78.0.4", "10.78.0.3"]
            for side, *hosts in zip((cables.client, cables.server), *pairs, strict=True):
                side.ip("address flush dev rail1", f"address add {hosts[1]}/24 dev rail1")
                for link, host in enumerate(hosts):
                    side.ip(
                        f"route add 10.78.0.0/24 dev rail{link} table {100 + link}",
                        f"rule add from {host} table {100 + link}",
                    )
                subprocess.run([*side.enter, "sysctl", "-q", *ARP_BY_NIC], check=True)
        server = cables.start(cables.server, "tests.rails.traffic", "listen", "rdma://0.0.0.0:7471")
        server.hear()
        client = cables.start(cables.client, "tests.rails.traffic", "connect", "10.78.0.1:7471")
        for link in range(2):
            await_status(client, lambda s: sorted(s["up"]) == pairs)
            cables.drop_packets(link)
            then = await_status(client, lambda s, spared=pairs[1 - link]: s["up"] == [spared])
            await_status(client, lambda s, then=then: s["messages"] > then["messages"])
            cables.restore(link)
