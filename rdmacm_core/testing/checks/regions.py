"""A connection's one-sided transfers: regions, tokens, batches and shared domains."""

from array import array

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.checks.messages import passes
from rdmacm_core.testing.processes import Peer
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import pattern, same


def _share(
    rig: Rig, owner: rdma.Connection, buffer: bytearray, access: str = "rw"
) -> tuple[rdma.Region, rdma.RemoteRegion]:
    region = rig.own(owner.register(buffer, access=access))
    return region, rdma.RemoteRegion.from_bytes(owner.export(region).to_bytes())


def _read(rig: Rig, reader: rdma.Connection, remote: rdma.RemoteRegion, landing: bytearray) -> None:
    with reader.register(landing, access="") as local:
        reader.read(local, remote, timeout=rig.patience)


def _refused(rig: Rig, reader: rdma.Connection, remote: rdma.RemoteRegion) -> None:
    landing = bytearray(remote.length)
    with pytest.raises(rdma.ConnectionClosed):
        _read(rig, reader, remote, landing)
    assert same(landing, bytes(len(landing)))


class RegionChecks:
    @needs("read", "write")
    def test_another_process_reads_and_writes_a_region(self, rig: Rig) -> None:
        size = rig.target.large

        def swap_halves(connection: rdma.Connection, _: Peer) -> None:
            remote = rdma.RemoteRegion.from_bytes(connection.recv(timeout=rig.patience))
            with connection.register(bytearray(size), access="") as local:
                connection.read(local, remote, timeout=rig.patience)
                connection.write(local[: size // 2], remote[size - size // 2 :])
                connection.write(local[size // 2 :], remote[: size - size // 2])
            connection.send(b"done")
            connection.close()

        server, peer = rig.remote(swap_halves)
        memory = bytearray(data := pattern(size))
        server.send(_share(rig, server, memory)[1].to_bytes())
        assert same(server.recv(timeout=rig.patience), b"done")
        assert same(memory, data[size // 2 :] + data[: size // 2])
        server.close()
        peer.hear()

    @needs("write")
    def test_flush_confirms_that_a_write_is_placed(self, rig: Rig) -> None:
        client, server = rig.connections()
        memory = bytearray(rig.target.large)
        remote = _share(rig, server, memory, "w")[1]
        with client.register(pattern(len(memory)), access="") as local:
            client.write(local, remote, timeout=rig.patience)
        client.flush(timeout=rig.patience)
        assert same(memory, pattern(len(memory)))

    @needs("read")
    @pytest.mark.parametrize("depth", [None, 1], ids=["default_depth", "depth_1"])
    def test_read_many_gathers_each_span(self, rig: Rig, depth: int | None) -> None:
        client, server = rig.connections(initiator_depth=depth)
        count = 3 * rig.target.many
        data, landing = pattern(count * 16), bytearray(count * 16)
        remote = _share(rig, server, bytearray(data), "r")[1]
        spans = [(n * 16, (count - 1 - n) * 16, 16) for n in range(count)]
        with client.register(landing, access="") as local:
            client.read_many(local, remote, spans, timeout=rig.patience)
        assert same(landing, b"".join(data[at : at + 16] for _, at, _ in spans))

    @needs("write")
    def test_write_many_takes_spans_as_an_array(self, rig: Rig) -> None:
        client, server = rig.connections()
        memory = bytearray(b"........")
        remote = _share(rig, server, memory, "w")[1]
        spans = memoryview(array("q", [0, 6, 2, 2, 0, 3])).cast("B").cast("q", (2, 3))
        with client.register(b"abcde", access="") as local:
            client.write_many(local, remote, spans, timeout=rig.patience)
        passes(rig, client, server)
        assert same(memory, b"cde...ab")

    @needs("read")
    def test_span_outside_a_region_raises_and_spares_the_connection(self, rig: Rig) -> None:
        client, server = rig.connections()
        remote = _share(rig, server, bytearray(64))[1]
        with client.register(bytearray(64), access="") as local:
            for span in (1, 0, 64), (0, 1, 64), (-1, 0, 1), (0, (1 << 63) - 1, 2), (0, 0, -1):
                with pytest.raises(ValueError):
                    client.read_many(local, remote, [span], timeout=rig.patience)
        passes(rig, client, server)

    @needs("read")
    def test_read_without_permission_raises_and_gets_nothing(self, rig: Rig) -> None:
        client, server = rig.connections()
        token = _share(rig, server, bytearray(pattern(64)), "w")[1]
        _refused(rig, client, rdma.RemoteRegion(token.address, token.rkey, token.length))

    @needs("write")
    def test_write_without_permission_raises_by_the_flush(self, rig: Rig) -> None:
        client, server = rig.connections()
        token = _share(rig, server, memory := bytearray(64), "r")[1]
        with pytest.raises(rdma.ConnectionClosed), client.register(pattern(64), access="") as local:
            client.write(local, rdma.RemoteRegion(token.address, token.rkey, token.length))
            client.flush(timeout=rig.patience)
        assert same(memory, bytes(64))

    @needs("read")
    def test_token_is_useless_once_its_region_is_closed(self, rig: Rig) -> None:
        client, server = rig.connections()
        region, remote = _share(rig, server, memory := bytearray(pattern(64)))
        with pytest.raises(BufferError):
            memory.append(0)
        region.close()
        memory.append(0)
        _refused(rig, client, remote)

    @needs("read")
    def test_token_is_useless_on_another_connection(self, rig: Rig) -> None:
        listener = rig.listen()
        (_, owner), (stranger, _) = rig.connect_to(listener), rig.connect_to(listener)
        _refused(rig, stranger, _share(rig, owner, bytearray(pattern(64)))[1])

    @needs("read")
    def test_domain_registers_once_for_all_its_connections(self, rig: Rig) -> None:
        domain = rig.own(rdma.Domain())
        region = rig.own(domain.register(bytearray(pattern(5000)), access="r"))
        listener = rig.listen(domain=domain)
        pairs = [rig.connect_to(listener) for _ in range(2)]
        tokens = [server.export(region) for _, server in pairs]
        assert tokens[0].to_bytes() == tokens[1].to_bytes()
        for (client, server), token in zip(pairs, tokens, strict=True):
            _read(rig, client, token, landing := bytearray(5000))
            assert same(landing, pattern(5000))
            server.abort()

    @needs("not read")
    def test_read_on_a_device_without_it_raises_unsupported(self, rig: Rig) -> None:
        client, server = rig.connections()
        with pytest.raises(rdma.Unsupported):
            _read(rig, client, rdma.RemoteRegion(4096, 1, 8), bytearray(8))
        passes(rig, client, server)
