"""Ask iwpmd for a mapping as an adapter's driver does, and print the TCP port that it reserves.

    python map_port.py IWPMD_PID HOST PORT

siw, the lab's only iWARP device, asks iwpmd to leave its ports where they are.
"""

import socket
import struct
import sys

NETLINK_RDMA, IWCM = 20, 2
REGISTER_PID, ADD_MAPPING = 0, 1
HEADER, ATTRIBUTE = struct.Struct("IHHII"), struct.Struct("HH")


def ask(sock, operation, *values):
    """Attributes are numbered from 1, and all of these have lengths that need no padding."""
    body = b"".join(
        ATTRIBUTE.pack(ATTRIBUTE.size + len(value), kind) + value
        for kind, value in enumerate(values, 1)
    )
    own = sock.getsockname()[0]
    sock.send(HEADER.pack(HEADER.size + len(body), IWCM << 10 | operation, 1, 1, own) + body)
    rest, answers = sock.recv(4096)[HEADER.size :], {}
    while rest:
        length, kind = ATTRIBUTE.unpack_from(rest)
        answers[kind], rest = rest[ATTRIBUTE.size : length], rest[(length + 3) & ~3 :]
    return answers


pid, host, port = sys.argv[1:]
with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_RDMA) as netlink:
    netlink.settimeout(30)
    netlink.connect((int(pid), 0))
    sequence = flags = bytes(4)
    names = b"eth1".ljust(16, b"\0"), b"siw0".ljust(32, b"\0")
    ask(netlink, REGISTER_PID, sequence, *names, b"iWarpPortMapperUser".ljust(32, b"\0"))
    address = struct.pack("H", socket.AF_INET) + int(port).to_bytes(2) + socket.inet_aton(host)
    mapped = ask(netlink, ADD_MAPPING, sequence, address.ljust(128, b"\0"), flags)[3]
    print(int.from_bytes(mapped[2:4]))
