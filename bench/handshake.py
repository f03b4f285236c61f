"""What a secret adds to connecting: python bench/handshake.py [URL]

A listener in another process takes the clients. The variants take turns, so that noise is shared.
"""

import multiprocessing
import statistics
import sys
import time

import rdmacm_core as rdma

SECRET = "a secret that is only for this benchmark"
VARIANTS = {
    "no secret": (None, False),
    "secret": (SECRET, False),
    "no secret, Domain": (None, True),
    "secret, Domain": (SECRET, True),
}
ROUNDS, CONNECTIONS = 30, 40


def settings_for(secret, shared):
    return {"secret": secret, "domain": rdma.Domain() if shared else None}


def serve(url, variant, pipe):
    with rdma.listen(url, **settings_for(*variant)) as listener:
        pipe.send(str(listener.addresses[0]))
        while True:
            with listener.accept() as conn:
                conn.send(b"")


def seconds_to_connect(url, settings):
    """Until the listener's application has the connection, and has said so."""
    began = time.perf_counter()
    with rdma.connect(url, **settings) as conn:
        conn.recv()
        return time.perf_counter() - began


def main(url="iwarp://127.0.0.1:0"):
    clients, times = {}, {name: [] for name in VARIANTS}
    for name, variant in VARIANTS.items():
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=serve, args=(url, variant, theirs), daemon=True).start()
        clients[name] = ours.recv(), settings_for(*variant)
    for _ in range(ROUNDS):
        for name, client in clients.items():
            times[name] += [seconds_to_connect(*client) for _ in range(CONNECTIONS)]
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, median in medians.items():
        print(f"{name:18} {median * 1e6:6.0f} us {median / medians['no secret']:5.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
