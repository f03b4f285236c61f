"""Helpers for the checks that run inside the guest."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import rdmacm_core as rdma
from rdmacm_core.testing.processes import eventually

PATIENCE = 30


def output_of(process):
    output = process.communicate(timeout=3 * PATIENCE)[0]
    assert process.returncode == 0, output
    return output


def cm_ids():
    return subprocess.check_output(["rdma", "resource", "show", "cm_id"], text=True).splitlines()


def wait_for_listener(port):
    assert eventually(
        lambda: any("LISTEN" in id and f":{port} " in id for id in cm_ids()), PATIENCE
    )


def connect_to(listener, url, **settings):
    """The client's connection and the server's."""
    with ThreadPoolExecutor(1) as pool:
        accepted = pool.submit(listener.accept, timeout=PATIENCE)
        return rdma.connect(url, timeout=PATIENCE, **settings), accepted.result()


def assert_carries(client, server, message=b"ping"):
    with ThreadPoolExecutor(1) as pool:
        for sender, receiver in (client, server), (server, client):
            sent = pool.submit(sender.send, message)
            intact = bytes(receiver.recv(timeout=PATIENCE)) == message
            assert intact
            sent.result()
