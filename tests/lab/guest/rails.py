"""One end of a connection over both of the lab's links: `python -m tests.lab.guest.rails ROLE`.

The guest's end is on the kernel backend, and takes each link down in turn under checked traffic.
"""

import logging
import subprocess
import sys

import rdmacm_core as rdma
from rdmacm_core.testing.processes import eventually
from tests.lab.harness import IWARP, ROCE
from tests.rails.traffic import PATIENCE, Traffic

CONFIG = rdma.EndpointConfig(
    address=[f"{link.transport}://{link.host}:7160" for link in (ROCE, IWARP)],
    rails=2,
    receive_limit="64KiB",
    retry_backoff_max=1,
    failover_timeout=PATIENCE,
    connect_timeout=PATIENCE,
    handshake_timeout=PATIENCE,
)


def host():
    with rdma.listen(CONFIG, backend="soft") as listener:
        print("listening", flush=True)
        with listener.accept(3 * PATIENCE) as conn:
            traffic = Traffic(conn)
            assert eventually(lambda: traffic.peer_stopped or traffic.errors, 10 * PATIENCE)
            traffic.stop()
            traffic.finish()


def guest():
    with rdma.connect(CONFIG, backend="kernel") as conn:
        traffic = Traffic(conn)

        def carries_on(*links):
            def up():
                return {rail.device for rail in conn.rails if rail.up}

            assert eventually(lambda: up() == {link.device for link in links}, PATIENCE), conn.rails
            rounds = traffic.rounds
            assert eventually(lambda: traffic.rounds > rounds, PATIENCE), traffic.errors
            print("carried on over", *sorted(up()), flush=True)

        for cut, spared in (ROCE, IWARP), (IWARP, ROCE):
            carries_on(ROCE, IWARP)
            subprocess.run(["ip", "link", "set", cut.guest_interface, "down"], check=True)
            try:
                carries_on(spared)
            finally:
                restore(cut)
        carries_on(ROCE, IWARP)
        traffic.stop()
        traffic.finish()
        assert all(rail.backend == "kernel" and rail.bytes_sent for rail in conn.rails)


def restore(link):
    """A link that goes down loses its IPv6 addresses."""
    device = link.guest_interface
    lines = f"link set {device} up\naddress replace {link.guest6}/64 dev {device} nodad"
    subprocess.run(["ip", "-batch", "-"], input=lines.encode(), check=True)
    if link is ROCE:  # rxe has failed its own QP for handshakes, along with ours.
        for words in f"delete {link.device}", f"add {link.device} type rxe netdev {device}":
            subprocess.run(["rdma", "link", *words.split()], check=True)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(relativeCreated)6d %(message)s")
    {"host": host, "guest": guest}[sys.argv[1]]()
