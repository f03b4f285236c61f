"""A torch tensor can leave the memory of its region, and numpy can come to view that memory."""

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing import connected_pair

pytestmark = pytest.mark.torch
MOVES = {
    "share_memory_": lambda tensor: tensor.share_memory_(),
    "data": lambda tensor: setattr(tensor, "data", tensor.clone()),
}


@pytest.mark.parametrize("move", MOVES)
def test_every_local_call_with_the_region_of_a_tensor_that_has_moved_raises(move):
    import torch

    with connected_pair() as (client, server):
        region = client.register(tensor := torch.zeros(8, dtype=torch.uint8), "rw")
        remote = server.export(server.register(bytearray(8), "rw"))
        client.write(region, remote)
        MOVES[move](tensor)
        for call in (
            lambda: client.read(region, remote),
            lambda: client.write(region[:4], remote[:4]),
            lambda: client.start_read([region], [remote]),
            lambda: client.start_write(region, remote),
            lambda: client.send(region),
            lambda: client.recv_into([region], timeout=1),
            lambda: client.export(region),
        ):
            with pytest.raises(rdma.InvalidState, match="has moved"):
                call()
        region.close()
        client.write(client.register(tensor), remote)


def test_a_numpy_view_that_took_the_place_of_another_view_never_dangles():
    import torch

    tensor = torch.ones(1000)
    view = tensor[1:]
    with connected_pair() as (client, _), client.register(tensor):
        del view
        array = tensor.numpy()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1 << 20)
    assert array.sum() == 1000
