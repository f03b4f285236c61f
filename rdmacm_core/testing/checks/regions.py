"""A connection's one-sided transfers: regions, tokens, batches and shared domains."""

import errno
from array import array

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.checks.messages import EACH_FRAMING, passes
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


EACH_WAY = pytest.mark.parametrize("way", ["read", "write"])


def _refused(rig: Rig, user: rdma.Connection, way: str, remote: rdma.RemoteRegion) -> None:
    with user.register(local := bytearray(b"?" * len(remote))) as region:
        with pytest.raises(rdma.InvalidArgument) as caught:
            getattr(user, way)(region, remote, timeout=rig.patience)
        assert caught.value.errno == errno.EACCES
        with pytest.raises(rdma.InvalidArgument):
            getattr(user, f"start_{way}")(region, remote, notify=b"never").wait(rig.patience)
    assert same(local, b"?" * len(remote))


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

    @needs("read", "write")
    @EACH_WAY
    def test_token_without_the_access_fails_the_call_alone(self, rig: Rig, way: str) -> None:
        client, server = rig.connections()
        memory = bytearray(pattern(64))
        _refused(rig, client, way, _share(rig, server, memory, "w" if way == "read" else "r")[1])
        passes(rig, client, server)
        assert same(memory, pattern(64))

    @needs("read", "write")
    @EACH_WAY
    @pytest.mark.parametrize("how", ["close", "revoke"])
    def test_stale_token_fails_the_call_alone(self, rig: Rig, way: str, how: str) -> None:
        client, server = rig.connections()
        region, remote = _share(rig, server, memory := bytearray(pattern(64)))
        _read(rig, client, remote, bytearray(64))
        region.close() if how == "close" else server.revoke(remote[8:])
        passes(rig, server, client)
        _refused(rig, client, way, remote)
        passes(rig, client, server)
        assert same(memory, pattern(64))
        if how == "close":
            memory.append(0)  # This raises if it is still held.
        else:
            server.revoke(remote)
            fresh = server.export(region)
            assert fresh != remote
            _read(rig, client, fresh, landing := bytearray(64))
            assert same(landing, memory)

    @needs("read", "write")
    def test_one_bad_token_keeps_every_byte_of_a_transfer_from_moving(self, rig: Rig) -> None:
        client, server = rig.connections()
        good, bad = bytearray(8), bytearray(8)
        tokens = [_share(rig, server, good)[1], _share(rig, server, bad, "r")[1]]
        with pytest.raises(rdma.InvalidArgument, match="pair 1"):
            client.write([client.register(pattern(8))] * 2, tokens, timeout=rig.patience)
        passes(rig, client, server)
        assert same(good + bad, bytes(16))

    @needs("read", "write")
    def test_token_is_useless_on_another_connection(self, rig: Rig) -> None:
        listener = rig.listen()
        (_, owner), (stranger, other) = rig.connect_to(listener), rig.connect_to(listener)
        token = _share(rig, owner, bytearray(pattern(64)))[1]
        _refused(rig, stranger, "read", token)
        with pytest.raises(rdma.InvalidArgument, match="another connection"):
            other.revoke(token)

    @needs("read", "write")
    @EACH_WAY
    @EACH_FRAMING
    def test_export_of_a_slice_reaches_no_other_bytes(
        self, rig: Rig, way: str, framing: str
    ) -> None:
        client, server = rig.connections(framing=framing)
        passes(rig, client, server)
        region = server.register(memory := bytearray(pattern(3 * 4096)), "rw")
        token = server.export(region[4100:4200])
        assert token == server.export(region[4000:][100:200]) != server.export(region)[4100:4200]
        local = client.register(ours := bytearray(101))
        client.read(local[:100], token, timeout=rig.patience)
        assert same(ours, memory[4100:4200] + b"\0")
        ours[100] = memory[4200] ^ 1
        with pytest.raises(rdma.InvalidArgument if framing == "message" else rdma.ConnectionClosed):
            getattr(client, way)(local, rdma.RemoteRegion(token.address, token.rkey, 101))
            client.flush(timeout=rig.patience)
        assert ours[100] != memory[4200] and same(memory, pattern(3 * 4096))

    @needs("read")
    def test_raw_token_is_useless_once_it_is_revoked(self, rig: Rig) -> None:
        client, server = rig.connections(framing="raw")
        token = _share(rig, server, bytearray(pattern(64)))[1]
        _read(rig, client, token, bytearray(64))
        server.revoke(token)
        with pytest.raises(rdma.ConnectionClosed):
            _read(rig, client, token, landing := bytearray(64))
        assert same(landing, bytes(64))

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
