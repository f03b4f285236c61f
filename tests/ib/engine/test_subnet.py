"""What only InfiniBand's own link has: partitions, several ports, migration and its framing."""

import socket
import zlib
from dataclasses import replace

import pytest

from rdmacm_core.transport import Notification
from rdmacm_core.verbs import AhAttr, Opcode, QpAttr, QpAttrMask, QpState, WcStatus
from rdmacm_ib.engine import MAD_SIZE, MigrationState
from tests.ib.engine.rig import eventually, noise, open_sockets, way_to


@pytest.mark.parametrize(
    ("ours", "theirs", "allowed"),
    [
        (0x8005, 0x8005, True),
        (0x0005, 0x8005, True),
        (0x0005, 0x0005, False),
        (0x8005, 0x8006, False),
    ],
)
def test_partitions(subnet, ours, theirs, allowed):
    ends = [subnet.end(subnet.adapter(pkeys=(0x7FFF, key)), pkey_index=1) for key in (ours, theirs)]
    a, b = subnet.pair(*ends, timeout=17 if allowed else 8, retry_cnt=0)
    mads = []
    b.adapter.on_mad = mads.append
    b.expect(5)
    a.adapter.send_mad(bytes(MAD_SIZE), way_to(b.adapter), 1)
    a.send(b"hello")
    a.completion(WcStatus.SUCCESS if allowed else WcStatus.RETRY_EXC_ERR)
    if allowed:
        (mad,) = eventually(lambda: mads)
        assert (mad.pkey, mad.pkey_index) == (ours, 1)
    else:
        eventually(lambda: b.adapter.counters()["dropped_bad_pkey"] == 2)


def arm(a, b, port):
    for end, peer in ((a, b), (b, a)):
        end.qp.modify(
            QpAttr(
                QpAttrMask.ALT_PATH | QpAttrMask.PATH_MIG_STATE,
                alt_ah_attr=way_to(peer.adapter, port, via=port),
                alt_port_num=port,
                alt_timeout=17,
                path_mig_state=MigrationState.REARM,
            )
        )


def two_port_pair(subnet, **options):
    return subnet.pair(*(subnet.end(subnet.adapter(ports=2)) for _ in range(2)), **options)


@pytest.mark.parametrize("opcode", [Opcode.WRITE, Opcode.READ])
def test_a_transfer_survives_a_failure_at_each_end(subnet, opcode):
    a, b = two_port_pair(subnet)
    data = noise(1 << 20) * 8
    for turn, (victim, old, new) in enumerate([(a, 1, 2), (b, 2, 1)], 1):
        arm(a, b, new)
        local = a.region(data if opcode is Opcode.WRITE else len(data))
        remote = b.region(data if opcode is Opcode.READ else len(data))
        a.access(opcode, local[:1], remote)
        a.completion()
        assert a.qp.migration_state is b.qp.migration_state is MigrationState.ARMED

        b.adapter.impair(loss=1)  # So that the failure is sure to find packets under way.
        a.access(opcode, local[:], remote)
        victim.adapter.set_port_active(old, False)
        b.adapter.impair()
        a.completion()
        assert local.view == remote.view == data
        assert a.qp.path.port_num == b.qp.path.port_num == new
        expected = [Notification.PATH_MIG] * turn
        eventually(lambda: a.notifications == b.notifications == expected)  # noqa: B023
        victim.adapter.set_port_active(old, True)


def test_a_silent_path_is_left_when_the_retries_run_out(subnet):
    a, b = two_port_pair(subnet, timeout=10, retry_cnt=1)
    arm(a, b, 2)
    b.adapter.set_port(1, replace(b.adapter.ports[0], lid=99))
    b.expect(5)
    a.send(b"hello")
    a.completion()
    assert b.adapter.counters()["dropped_wrong_address"] == 2
    assert a.qp.migration_state is b.qp.migration_state is MigrationState.MIGRATED


def test_without_an_alternate_a_port_failure_ends_the_connection(subnet):
    a, b = subnet.pair(timeout=10, retry_cnt=1)
    b.adapter.set_port_active(1, False)
    a.send(b"hello")
    a.completion(WcStatus.RETRY_EXC_ERR)
    assert a.qp.state is QpState.ERR
    eventually(lambda: b.adapter.counters()["dropped_port_down"] == 2)


def vcrc(data):
    """Bit by bit, as the specification defines it."""
    register = 0xFFFF
    for byte in data:
        for bit in range(8):
            feedback = register >> 15 ^ byte >> bit & 1
            register = (register << 1 & 0xFFFF) ^ 0x100B * feedback
    return int(f"{register ^ 0xFFFF:016b}"[::-1], 2).to_bytes(2, "little")


@pytest.fixture
def tap(subnet):
    """A bare socket at LID 0x77."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind(str(subnet.folder / "0077"))
        sock.settimeout(20)
        yield sock


def test_a_frame_has_an_lrh_an_icrc_and_a_vcrc(subnet, tap):
    subnet.adapter().send_mad(noise(MAD_SIZE), AhAttr(dlid=0x77, sl=3))
    frame = tap.recv(9999)
    assert frame[:8].hex(" ", 2) == "0032 0077 0048 0001"
    assert frame[8:28].hex(" ", 4) == "6400ffff 00000001 00000000 80010000 00000001"
    assert frame[28:-6] == noise(MAD_SIZE)
    masked = b"\xf0" + frame[1:12] + b"\xff" + frame[13:-6]
    assert frame[-6:-2] == zlib.crc32(masked).to_bytes(4, "little")
    assert frame[-2:] == vcrc(frame[:-2])


def test_damaged_frames_are_counted(subnet, tap):
    adapter = subnet.adapter()
    adapter.send_mad(bytes(MAD_SIZE), AhAttr(dlid=0x77))
    frame = tap.recv(9999)
    flipped = frame[:40] + b"\1" + frame[41:-2]
    for datagram in (b"", frame[:-1], flipped + frame[-2:], flipped + vcrc(flipped), frame):
        tap.sendto(datagram, str(subnet.folder / "0001"))
    eventually(lambda: adapter.counters()["dropped_wrong_address"])
    counters = adapter.counters()
    assert (counters["dropped_malformed"], counters["dropped_bad_crc"]) == (2, 2)


def test_a_slow_reader_loses_nothing_and_delays_nobody_else(subnet, tap):
    a, b = subnet.adapter(), subnet.adapter()
    arrived = []
    b.on_mad = arrived.append
    for number in range(2000):
        a.send_mad(number.to_bytes(MAD_SIZE), AhAttr(dlid=0x77))
    a.send_mad(bytes(MAD_SIZE), way_to(b))
    eventually(lambda: arrived)
    assert [int.from_bytes(tap.recv(9999)[28:-6]) for _ in range(2000)] == list(range(2000))


def test_the_socket_towards_a_quiet_peer_is_closed_and_opened_again(subnet, tap):
    adapter = subnet.adapter()
    before = open_sockets()
    for number in range(2):
        adapter.send_mad(noise(MAD_SIZE, number), AhAttr(dlid=0x77))
        eventually(lambda: open_sockets() <= before)
        assert tap.recv(9999)[28:-6] == noise(MAD_SIZE, number)
