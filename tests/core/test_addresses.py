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
        ("*:80", "0.0.0.0:80"),
        ("*:*", "0.0.0.0:0"),
        ("::1", "[::1]:0"),
        ("fd00::1:2", "[fd00::1:2]:0"),
        ("ff0e::1:2345", "[ff0e::1:2345]:0"),
        ("1:2:3:4:5:6:7:7471", "[1:2:3:4:5:6:7:7471]:0"),
        ("3com.example.:1", "3com.example.:1"),
        ("my_host:1", "my_host:1"),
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
        ("::1:7471", r"ambiguous.*\[::1\]:7471"),
        ("::1:80", r"ambiguous.*\[::1\]:80"),
        ("2001:db8::5:7471", r"ambiguous.*\[2001:db8::5\]:7471"),
        ("::1:18515", r"\[::1\]:18515"),
        (":::7471", r"\[::\]:7471"),
        ("fe80::1%lo:7471", r"\[fe80::1%lo\]:7471"),
        *((f"{host}:1", "not an IPv4") for host in ("127.0.0.010", "10.0.0.256", "10.1.2")),
        *((f"{host}:1", "not an IPv4") for host in ("0x7f000001", "2130706433", "1.2.3.4.")),
        *((text, "variable") for text in ("${HOST}:1", "$HOST:1", "%HOST%:1", "{{ h }}:1", "h:$P")),
        ("a,b:7471", "comma"),
        ("a;b:7471", "neither"),
        ("'a:7471", "neither"),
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
