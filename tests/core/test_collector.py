import gc
import warnings

import rdmacm_core as rdma


def test_a_dropped_connection_is_closed_by_its_id_and_not_by_its_sockets_finalizer():
    with rdma.EventChannel() as channel:
        listener = rdma.CmId(channel, transports="iwarp")
        listener.bind_addr("127.0.0.1:0")
        listener.listen()
        client = rdma.CmId(rdma.EventChannel(), transports="iwarp")
        for step in (lambda: client.resolve_addr(listener.local_address), client.resolve_route):
            step()
            client.channel.get(20)
        client.create_qp()
        client.connect()
        server = channel.get(20).id
        server.create_qp()
        server.accept()
        assert client.channel.get(20).type is channel.get(20).type is rdma.EventType.ESTABLISHED
        with warnings.catch_warnings(record=True) as unclosed:
            warnings.simplefilter("always")
            client = step = None
            gc.collect()
        assert channel.get(20).type is rdma.EventType.DISCONNECTED
    assert [str(warning.message) for warning in unclosed] == []
