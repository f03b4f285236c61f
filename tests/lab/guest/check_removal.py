"""Deleting a device under its users. Nothing else may run in the guest meanwhile."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing.processes import eventually
from tests.lab.guest.support import PATIENCE, assert_carries, cm_ids, connect_to
from tests.lab.harness import IWARP, ROCE


def add_back(link):
    driver = link.device.removesuffix("0")
    add = ["rdma", "link", "add", link.device, "type", driver, "netdev", link.guest_interface]
    subprocess.run(add, timeout=PATIENCE, check=True)


@pytest.mark.parametrize(("doomed", "spared"), [(ROCE, IWARP), (IWARP, ROCE)], ids=["rxe0", "siw0"])
def test_every_waiter_hears_and_the_other_device_carries_on(doomed, spared, own):
    wildcard = own(rdma.listen("rdma://0.0.0.0:0?backend=kernel"))
    doomed_url, spared_url = (f"rdma://{link.guest}:{wildcard.port}" for link in (doomed, spared))
    victims = [own(end) for end in connect_to(wildcard, doomed_url, backend="kernel")]
    survivors = [own(end) for end in connect_to(wildcard, spared_url, backend="kernel")]
    assert_carries(*victims)
    region = own(victims[0].register(bytearray(4096), access="rw"))
    listener = own(rdma.listen(f"rdma://{doomed.guest}:0?backend=kernel"))
    undecided = own(rdma.CmId(backend="kernel"))
    undecided.bind_addr((doomed.guest, 0))
    undecided.listen()

    with ThreadPoolExecutor(5) as pool:
        pending = f"{doomed.transport}://{undecided.local_address}?backend=kernel"
        waiters = {"connect": pool.submit(rdma.connect, pending, timeout=PATIENCE)}
        own(undecided.get_request(PATIENCE))
        waiters |= {
            "client": pool.submit(victims[0].recv, timeout=PATIENCE),
            "server": pool.submit(victims[1].recv, timeout=PATIENCE),
            "accept": pool.submit(listener.accept, timeout=PATIENCE),
            "get_request": pool.submit(undecided.get_request, PATIENCE),
        }
        # Every object is still open, and the delete must not need the application to close it.
        subprocess.run(["rdma", "link", "delete", doomed.device], timeout=PATIENCE, check=True)
        try:
            errors = {name: waiter.exception() for name, waiter in waiters.items()}
            assert all(isinstance(e, rdma.DeviceRemoved) for e in errors.values()), errors
            assert_carries(*survivors)
            assert_carries(*map(own, connect_to(wildcard, spared_url, backend="kernel")))
            region.close()
        finally:
            add_back(doomed)

    def listening_again():
        return any(f"{doomed.guest}:{wildcard.port} " in id and "LISTEN" in id for id in cm_ids())

    assert eventually(listening_again, PATIENCE)
    assert_carries(*map(own, connect_to(wildcard, doomed_url, backend="kernel")))
