"""What Wireshark makes of a whole connection on the soft subnet."""

import os
import shutil
import socket
import subprocess
from xml.etree import ElementTree

import pytest

from rdmacm_core import EventType
from rdmacm_ib import Partition, Subnet, SubnetAdapter, set_port_active
from tests.ib.fabric import expect, passes_a_message, wait_for

SUBNET = Subnet(
    adapters=[SubnetAdapter(name="*", ports=3, rate=40, mtu=2048)],
    partitions=[Partition(pkey=0x0042, full=["server"], limited=["client"], sl=5)],
)
NAMES = ["REQ", "MRA", "REJ", "REP", "RTU", "DREQ", "DREP", "SIDR_REQ", "SIDR_REP", "LAP", "APR"]
ATTRIBUTES = dict(enumerate(NAMES, 0x10))


def dissect(trace):
    """Each packet's fields as tshark shows them, without the protocol's name."""
    if not shutil.which("tshark") and os.environ.get("CI") != "true":
        pytest.skip("tshark is not installed")
    pdml = subprocess.run(["tshark", "-r", trace, "-T", "pdml"], capture_output=True, check=True)
    assert b"_ws.malformed" not in pdml.stdout and b"_ws.expert" not in pdml.stdout
    return [
        {
            field.get("name").removeprefix("infiniband."): field.get("show")
            for field in packet.iter("field")
        }
        for packet in ElementTree.fromstring(pdml.stdout)
    ]


def numbers(packet, prefix, names):
    return [int(packet[prefix + name], 0) for name in names.split()]


def body(packet):
    return bytes.fromhex(packet["mad.data"].replace(":", ""))


def test_tshark_reads_a_connection_as_we_meant_it(fabric, tmp_path, monkeypatch):
    monkeypatch.setenv("RDMACM_TRACE", str(trace := tmp_path / "ib.pcapng"))
    listener = fabric.listener(subnet=SUBNET, adapter="server")
    client = fabric.routed(listener.local_address, subnet=SUBNET, adapter="client", tos=9)
    client.create_qp(max_inline_data=64)
    client.connect(b"hello", responder_resources=2, initiator_depth=3, retry_count=5)
    server = fabric.accept(listener)
    expect(client, EventType.ESTABLISHED)
    assert passes_a_message(client, server)
    set_port_active(1, False, adapter="client")
    ours, theirs = client.device.ports, server.device.ports
    wait_for(lambda: (path := client.transport_id.alternate_path) and path.slid == ours[2].lid)
    assert passes_a_message(client, server)
    client.disconnect()
    expect(server, EventType.DISCONNECTED)
    server.disconnect()
    expect(client, EventType.DISCONNECTED)

    packets = dissect(trace)
    mads = {}
    for packet in packets:
        if "mad.attributeid" in packet:
            mads.setdefault(ATTRIBUTES[int(packet["mad.attributeid"], 0)], packet)
    assert list(mads) == ["REQ", "REP", "RTU", "LAP", "APR", "DREQ", "DREP"]
    for name, packet in mads.items():
        port = 0 if name in ("REQ", "REP", "RTU") else 1
        there = [theirs[port].lid, ours[port].lid, 5, 0x0042]
        back = [ours[port].lid, theirs[port].lid, 5, 0x8042]
        header = numbers(packet, "", "lrh.dlid lrh.slid lrh.sl bth.p_key")
        assert header == (back if name in ("REP", "APR", "DREP") else there), name
        assert numbers(packet, "", "bth.destqp deth.q_key mad.mgmtclass") == [1, 0x80010000, 7]

    req, rep = mads["REQ"], mads["REP"]
    fields = "serviceid.dport localqpn responderres initdepth retrcount pkey pppmtu maxcmretr"
    wanted = [listener.local_address.port, client.qp.qp_num, 2, 3, 5, 0x0042, 4, 15]
    assert numbers(req, "cm.req.", fields) == wanted
    for prefix, port in (("cm.req.prim_", 0), ("cm.req.alt_", 1)):
        fields = "locallid remotelid tfcclass sl subnetlocal localacktout"
        assert numbers(req, prefix, fields) == [ours[port].lid, theirs[port].lid, 9, 5, 1, 16]
    assert socket.inet_pton(socket.AF_INET6, req["cm.req.prim_remotegid"]) == theirs[0].gid
    assert req["cm.req.alt_remotegid"] == theirs[1].gid.hex(":")
    assert body(req)[91] == body(req)[135] == 7  # tshark 4.0 takes the rate from the wrong byte.
    assert int(req["cm.req.ip_cm.sport"], 0) == client.local_address.port
    assert req["cm.req.ip_cm.dip4"] == "127.0.0.1"
    assert req["cm.req.ip_cm.private"].startswith(b"hello\0".hex(":"))
    client_id, server_id = int(req["cm.req"], 0), int(rep["cm.rep"], 0)
    fields = "remotecommid localqpn respres initdepth failoveracc"
    assert numbers(rep, "cm.rep.", fields) == [client_id, server.qp.qp_num, 3, 2, 0]
    for name, prefix in (("RTU", "cm.rtu."), ("DREQ", "cm.dreq.")):
        assert numbers(mads[name], prefix, "localcommid remotecommid") == [client_id, server_id]

    # tshark names a LAP and an APR and leaves their bodies as bytes, so go by the offsets.
    lap, apr = body(mads["LAP"]), body(mads["APR"])
    assert lap[:8] == client_id.to_bytes(4) + server_id.to_bytes(4)
    assert lap[12:16] == server.qp.qp_num.to_bytes(3) + bytes([20 << 3])
    assert lap[20:24] == ours[2].lid.to_bytes(2) + theirs[0].lid.to_bytes(2)
    assert lap[24:56] == ours[2].gid + theirs[0].gid
    assert lap[56:64] == bytes([0, 0, 0, 9, 0, 7, 5 << 4 | 1 << 3, 16 << 3])
    assert apr[:10] == server_id.to_bytes(4) + client_id.to_bytes(4) + bytes(2)
    assert mads["APR"]["mad.transactionid"] == mads["LAP"]["mad.transactionid"]

    first = int(rep["cm.rep.startpsn"], 0)
    sends = [packet for packet in packets if packet.get("bth.opcode") == "4"]
    before, after = (numbers(sends[at], "", "lrh.dlid bth.destqp bth.psn") for at in (0, -1))
    assert before == [theirs[0].lid, server.qp.qp_num, first]
    assert after == [theirs[1].lid, server.qp.qp_num, (first + 1) % 2**24]
