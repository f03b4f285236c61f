"""Connections that outlive their rails."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.checks.messages import passes, send_each
from rdmacm_core.testing.checks.regions import EACH_WAY
from rdmacm_core.testing.faults import Faults
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import pattern, same


@contextmanager
def _cuttable(rig: Rig) -> Iterator[tuple[Faults, rdma.Connection, rdma.Connection]]:
    with Faults(rig.transport, rig.backend) as faults:
        settings = {"retry_backoff": 0.01, "failover_timeout": rig.patience}
        yield faults, *rig.connections(**settings)


class RailChecks:
    def test_messages_come_once_and_in_order_across_cuts(self, rig: Rig) -> None:
        sizes = [(3, 70000, 0, 9000, rig.target.large // 4)[n % 5] for n in range(20)]
        messages = [pattern(size, seed) for seed, size in enumerate(sizes)]
        with _cuttable(rig) as (faults, client, server):
            sending = rig.start(lambda: send_each(client, messages))
            for index, message in enumerate(messages):
                if index % 7 == 0:
                    faults.cut()
                assert same(server.recv(timeout=rig.patience), message)
            sending.result()
            passes(rig, server, client)
            client.close()
            with pytest.raises(rdma.PeerClosed):
                server.recv(timeout=rig.patience)

    @needs("read", "write")
    @EACH_WAY
    def test_transfer_outlives_a_cut_and_notifies_once(self, rig: Rig, way: str) -> None:
        source, sink = bytearray(pattern(rig.target.large)), bytearray(rig.target.large)
        ours, theirs = (sink, source) if way == "read" else (source, sink)
        with _cuttable(rig) as (faults, client, server):
            ends = client.register(ours), server.export(server.register(theirs, "rw"))
            getattr(client, way)(ends[0][:1], ends[1][:1], timeout=rig.patience)
            transfer = getattr(client, f"start_{way}")(*ends, notify=b"there")
            faults.cut()
            assert same(server.recv(timeout=rig.patience), b"there") and same(sink, source)
            transfer.wait(rig.patience)
            passes(rig, client, server)

    @needs("read", "write")
    @EACH_WAY
    def test_region_that_closes_under_a_transfer_fails_only_that(self, rig: Rig, way: str) -> None:
        client, server = rig.connections(retry_backoff=0.01, failover_timeout=rig.patience)
        size = rig.target.large // 4
        doomed, spared = (server.register(bytearray(size), "rw") for _ in range(2))
        start, local = getattr(client, f"start_{way}"), client.register(bytearray(size))
        getattr(client, way)(local, server.export(doomed), timeout=rig.patience)
        failing = start(local, server.export(doomed), [(0, 0, size)] * 100_000, notify=b"never")
        passing = start(local, server.export(spared), notify=b"spared")
        rig.pause()
        doomed.close()
        with pytest.raises(rdma.InvalidArgument):
            failing.wait(rig.patience)
        passing.wait(rig.patience)
        assert same(server.recv(timeout=rig.patience), b"spared")
