"""One end of a Connection across the lab's iWARP link: `echo.py listen|connect URL`.

The client sends messages of rising size and checks their echo, then reads and writes a region.
"""

import sys

import rdmacm_core as rdma

SIZES = (0, 1, 4096, 70_000, 16 << 20)
PATIENCE = 90


def message(size):
    return (bytes(range(251)) * (size // 251 + 1))[:size]


def serve(url):
    with rdma.listen(url) as listener:
        print("listening on", listener.addresses[0], flush=True)
        with listener.accept(timeout=PATIENCE) as connection:
            for _ in SIZES:
                connection.send(connection.recv(timeout=PATIENCE))
            memory = bytearray(message(9000))
            with connection.register(memory, access="rw") as region:
                connection.send(connection.export(region).to_bytes())
                connection.recv(timeout=PATIENCE)
            assert memory == message(9000)[::-1]
            print("verified on", connection.backend, connection.transport)


def call(url):
    with rdma.connect(url, timeout=PATIENCE) as connection:
        for size in SIZES:
            connection.send(message(size))
            assert bytes(connection.recv(timeout=PATIENCE)) == message(size), size
        remote = rdma.RemoteRegion.from_bytes(bytes(connection.recv(timeout=PATIENCE)))
        memory = bytearray(9000)
        with connection.register(memory) as region:
            connection.read(region[:], remote[:])
            assert memory == message(9000)
            memory[:] = memory[::-1]
            connection.write(region[:], remote[:])
        connection.send(b"done")
        print("verified on", connection.backend, connection.transport)


if __name__ == "__main__":
    {"listen": serve, "connect": call}[sys.argv[1]](sys.argv[2])
