"""The limits on private data, as the IBTA's REQ and REP set them, on one fabric and on two."""

import pytest

import rdmacm_core as rdma
from tests.endpoint.scripted import PATIENCE, eventually
from tests.support.targets import SOFT_TARGETS, own_loopback

BOTH = ["iwarp", "roce"]


@pytest.mark.parametrize(("framing", "asks", "answers"), [("raw", 56, 196), ("message", 32, 180)])
@pytest.mark.parametrize("name", ["ib", "roce"])
def test_the_limit_passes_and_one_more_raises_before_anything_is_sent(
    ends, name, framing, asks, answers
):
    listener = ends.listen(SOFT_TARGETS[name].url, framing=framing)
    address, question, answer = listener.addresses[0], b"q" * asks, b"a" * answers
    with pytest.raises(rdma.InvalidArgument, match=f"at most {asks}$"):
        rdma.connect(address, framing=framing, private_data=question + b"!")
    connecting = ends.submit(rdma.connect, address, framing=framing, private_data=question)
    request = listener.get_request(PATIENCE)
    assert (request.private_data, request.private_data_limit("accept")) == (question, answers)
    with pytest.raises(rdma.InvalidArgument, match=f"at most {answers}$"):
        request.accept(answer + b"!")
    ends.keep(request.accept(answer))
    assert ends.keep(connecting.result()).private_data == answer
    assert listener.stats == rdma.ListenerStats(accepted=1, refused=0, failed=0, waiting=0, open=1)


def test_a_question_that_fits_the_first_fabric_is_checked_again_on_the_second(ends):
    listener = ends.listen(SOFT_TARGETS["roce"].url)
    address = listener.addresses[0].on(None)
    with pytest.raises(rdma.Unreachable, match=r"iwarp.*nobody listens.*roce carries at most 32"):
        rdma.connect(address, transports=BOTH, private_data=bytes(33))
    client, server = ends.join(listener, address, transports=BOTH, private_data=b"q" * 32)
    assert (client.transport, server.private_data) == ("roce", b"q" * 32)
    assert listener.stats.failed == listener.stats.refused == 0


def test_an_answer_that_fits_only_one_attempts_fabric_goes_whole_on_that_one(ends):
    listener = ends.listen(f"rdma://{own_loopback()}:0?backend=soft", transports=BOTH)
    address = listener.addresses[0].on(None)
    connecting = ends.submit(rdma.connect, address, transports=BOTH, timeout=PATIENCE)
    request = listener.get_request(PATIENCE)
    eventually(lambda: sum(r.state is rdma.State.REQUEST_PENDING for r in rdma.resources()) == 2)
    ends.keep(request.accept(b"a" * 181))
    client = ends.keep(connecting.result())
    assert (client.transport, client.private_data) == ("iwarp", b"a" * 181)


def test_a_listeners_answer_must_fit_each_of_its_fabrics():
    with pytest.raises(rdma.InvalidArgument, match="soft roce carries at most 180"):
        rdma.listen(f"rdma://{own_loopback()}:0", transports=BOTH, private_data=bytes(181))
