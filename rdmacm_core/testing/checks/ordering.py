"""Transfers that touch the same bytes take effect in the order in which they were started."""

from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import pattern, same

_TAIL = 4096


class OrderingChecks:
    @needs("read", "write")
    def test_read_sees_nothing_of_a_later_write(self, rig: Rig) -> None:
        client, server = rig.connections()
        size = max(rig.target.large // 4, _TAIL)
        remote = server.export(server.register(theirs := bytearray(size), "rw"))
        local = client.register(landing := bytearray(size))
        fresh = client.register(bytes(_TAIL))
        for seed in range(rig.target.many // 10):
            theirs[:] = old = pattern(size, seed)
            reading = client.start_read(local, remote)
            client.start_write(fresh, remote[-_TAIL:]).wait(rig.patience)
            reading.wait(rig.patience)
            assert same(landing, old) and same(theirs[-_TAIL:], bytes(_TAIL))

    @needs("read", "write")
    def test_write_sends_what_an_earlier_read_has_brought(self, rig: Rig) -> None:
        client, server = rig.connections()
        size = rig.target.large
        memory = bytearray(pattern(size) + bytes(size))
        remote, local = (
            server.export(server.register(memory, "rw")),
            client.register(bytearray(size)),
        )
        client.start_read(local, remote[:size])
        client.start_write(local[-_TAIL:], remote[size:][-_TAIL:]).wait(rig.patience)
        assert same(memory[-_TAIL:], pattern(size)[-_TAIL:])

    @needs("read", "write")
    def test_later_write_wins_through_another_export_and_notices_keep_their_order(
        self, rig: Rig
    ) -> None:
        client, server = rig.connections()
        size = rig.target.large
        region = server.register(memory := bytearray(size), "w")
        elsewhere = server.export(server.register(bytearray(4), "w"))
        old, new = client.register(pattern(size)), client.register(b"new!")
        for _ in range(3):
            client.start_write(old, server.export(region), notify=b"1")
            client.start_write(new, elsewhere, notify=b"2")
            client.start_write(new, server.export(region[-4:]), notify=b"3")
            assert [bytes(server.recv(rig.patience)) for _ in range(3)] == [b"1", b"2", b"3"]
            assert same(memory, pattern(size)[:-4] + b"new!")

    @needs("read", "write")
    def test_later_read_wins_through_another_region_of_the_buffer(self, rig: Rig) -> None:
        client, server = rig.connections()
        size = rig.target.large
        remote = server.export(server.register(pattern(size) + b"new!", "r"))
        landing = bytearray(size)
        whole, tail = client.register(landing), client.register(memoryview(landing)[-4:], "w")
        for _ in range(3):
            first = client.start_read(whole, remote[:size])
            client.start_read(tail, remote[size:]).wait(rig.patience)
            first.wait(rig.patience)
            assert same(landing, pattern(size)[:-4] + b"new!")
