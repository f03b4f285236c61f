import socket

import pytest

import rdmacm_core as rdma
from rdmacm_core import Address


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("127.0.0.1:7471", "127.0.0.1:7471"),
        (" node-1 : 80 ", "node-1:80"),
        (":80", "0.0.0.0:80"),
        ("[2001:DB8:0::1]:1", "[2001:db8::1]:1"),
        ("::1", "[::1]:0"),
        ("[fe80::1%lo]:7471", "[fe80::1%lo]:7471"),
    ],
)
def test_an_address_prints_in_a_form_that_parses_back(text, printed):
    assert str(Address.parse(text)) == printed
    assert Address.parse(printed) == Address.parse(text)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("host:65536", "0 to 65535"),
        ("host:http", "0 to 65535"),
        ("host:²", "0 to 65535"),
        ("[fe80::1]:1", "needs a zone"),
        ("[host]:1", "IPv6"),
        ("a:b:c", "brackets"),
        ("ho\x1bst:1", r"\\x1b"),
    ],
)
def test_a_bad_address_gets_advice(text, advice):
    with pytest.raises(rdma.ConfigError, match=advice):
        Address.parse(text)


def test_a_zone_survives_the_sockaddr():
    address = Address.parse("[fe80::1%lo]:7471")
    assert address.sockaddr == ("fe80::1", 7471, 0, socket.if_nametoindex("lo"))
    assert Address.from_sockaddr(address.sockaddr) == address


def test_getaddrinfo_fills_the_side_that_was_asked_for():
    assert rdma.getaddrinfo(None, "7471", passive=True) == [
        rdma.AddrInfo(Address("0.0.0.0", 7471), None)
    ]
    found = rdma.getaddrinfo("localhost", 1, family=socket.AF_INET)
    assert [info.destination for info in found] == [Address("127.0.0.1", 1)]
