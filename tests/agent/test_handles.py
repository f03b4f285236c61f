"""Handles as bytes, and whom they let in."""

import pickle
import zlib

import pytest

import rdmacm_core as rdma
from tests.support.agents import PATIENCE, URL, fetch, share

CLUSTER_SECRET = "0123456789abcdef" * 4


def secret_in(handle):
    return handle.to_bytes()[4:36]


def test_a_handle_survives_bytes_pickle_and_slicing(agents):
    owner, reader = agents(URL), agents()
    handle = share(owner, b"0123456789")
    copies = (
        rdma.Handle.from_bytes(memoryview(handle.to_bytes())),
        pickle.loads(pickle.dumps(handle)),
    )
    for copy in copies:
        assert (copy, hash(copy), copy.owner, len(copy)) == (handle, hash(handle), owner.id, 10)
    part = rdma.Handle.from_bytes(handle[2:8][1:-1].to_bytes())
    assert fetch(reader, part) == b"3456"
    with pytest.raises(rdma.InvalidArgument, match="outside"):
        handle[:11]


def test_reprs_hide_the_secret(agents):
    owner = agents(URL)
    handle = share(owner, b"abc")
    transfer = owner.start_read(owner.register(bytearray(3)), handle)
    assert repr(handle) == f"<Handle to 3 bytes of agent {owner.id} at {owner.addresses[0]}>"
    assert secret_in(handle).hex()[:8] not in f"{owner!r} {transfer!r}"


def test_any_damage_to_a_handle_is_noticed(agents):
    ticket = share(agents(URL), b"abc").to_bytes()
    damaged = [ticket[:cut] for cut in range(len(ticket))] + [ticket + b"\n", pickle.dumps(ticket)]
    damaged += [
        ticket[:at] + bytes([ticket[at] ^ 1]) + ticket[at + 1 :] for at in range(len(ticket))
    ]
    for data in damaged:
        with pytest.raises(rdma.InvalidArgument, match="handle"):
            rdma.Handle.from_bytes(data)
    with pytest.raises(TypeError, match="not str"):
        rdma.Handle.from_bytes(ticket.hex())


@pytest.mark.parametrize(
    "addresses",
    [b"[]", b"{", b'[["a\\u001b[2J",1,null,false]]', b'[["a",65536,null,false]]', b"[" * 9999],
    ids=range(5),
)
def test_a_well_sealed_handle_with_bad_addresses_is_refused(agents, addresses):
    ticket = share(agents(URL), b"abc").to_bytes()
    body = ticket[: ticket.rindex(b'[["')] + addresses
    with pytest.raises(rdma.InvalidArgument, match="malformed"):
        rdma.Handle.from_bytes(body + zlib.crc32(body).to_bytes(4))


@pytest.mark.parametrize("settings", [{}, {"secret": CLUSTER_SECRET}], ids=["none", "another"])
def test_nobody_connects_without_a_handle(agents, settings):
    with pytest.raises(rdma.Unauthorized):
        rdma.connect(agents(URL).addresses[0], timeout=PATIENCE, **settings)


def test_a_handle_is_enough_and_does_not_give_away_a_configured_secret(agents):
    owner = agents(URL, secret=CLUSTER_SECRET)
    handle = share(owner, b"abc")
    assert fetch(agents(), handle) == fetch(agents(secret=CLUSTER_SECRET[::-1]), handle) == b"abc"
    assert CLUSTER_SECRET.encode()[:16] not in handle.to_bytes()
    assert bytes.fromhex(CLUSTER_SECRET)[:8] not in handle.to_bytes()
    rdma.connect(owner.addresses[0], secret=CLUSTER_SECRET, timeout=PATIENCE).close()


@pytest.mark.parametrize("message", [b"", b"?", b"Hshort", b"Na notice before any hello"])
def test_a_caller_that_is_no_agent_is_dropped_alone(agents, message):
    owner, reader = agents(URL), agents()
    handle = share(owner, b"abc")
    secret = secret_in(handle).hex()
    with rdma.connect(owner.addresses[0], secret=secret, timeout=PATIENCE) as conn:
        conn.send(message)
        with pytest.raises(rdma.ConnectionClosed):
            conn.recv(PATIENCE)
    assert (fetch(reader, handle), owner.notices()) == (b"abc", [])


def test_a_wildcard_gives_addresses_that_others_can_dial(monkeypatch):
    from rdmacm_core.agent import contact

    def host(**interfaces):
        found = {name: list(map(rdma.Address, hosts)) for name, hosts in interfaces.items()}
        monkeypatch.setattr(contact, "interface_addresses", lambda: found)

    def advertised(wildcard):
        listening = [rdma.Address(wildcard, 7, transport) for transport in ("roce", "iwarp")]
        return list(map(str, contact.advertised(rdma.EndpointConfig(), listening)))

    host(lo=["127.0.0.1", "::1"], eth0=["192.0.2.1", "fe80::1%eth0", "2001:db8::1"])
    assert advertised("0.0.0.0") == ["192.0.2.1:7"]
    assert advertised("::") == ["192.0.2.1:7", "[2001:db8::1]:7"]
    host(lo=["127.0.0.1"])
    assert advertised("0.0.0.0") == ["127.0.0.1:7"]
