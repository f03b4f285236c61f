"""Only peers that know the secret get a connection, and each end proves it to the other."""

import asyncio
import logging

import pytest

import rdmacm_core as rdma
from rdmacm_core import aio
from rdmacm_core.errors import Unauthorized
from tests.endpoint import proving
from tests.endpoint.proving import Opened
from tests.endpoint.scripted import COMMIT, PATIENCE, eventually, frame
from tests.kernel.fakes import host, standin
from tests.support.targets import SOFT_TARGETS, own_loopback

__all__ = ["host", "standin"]

SECRET, OTHER = b"s3cr3t-" * 5, b"another-" * 4
PROFILES = ["mlx5-ib", "mlx5-roce", "cxgb4"]


@pytest.fixture(params=[*SOFT_TARGETS, *PROFILES])
def url(request):
    if request.param in SOFT_TARGETS:
        return SOFT_TARGETS[request.param].url
    return request.getfixturevalue("host").add_adapter(request.param).url


@pytest.fixture
def domain(ends):
    return ends.stack.enter_context(rdma.Domain())


def dial(ends, listener, data):
    address = listener.addresses[0]
    return ends.keep(rdma.connect(address, framing="raw", private_data=data, timeout=PATIENCE))


def turned_down(ends, listener, data):
    with pytest.raises(rdma.Rejected) as caught:
        dial(ends, listener, data)
    return caught.value.private_data


def impostor(ends, answer, url="iwarp://127.0.0.1:0", **settings):
    """Connect with the secret to a listener that accepts with `answer(request)`."""
    listener = ends.listen(url, framing="raw")

    def serve():
        request = listener.get_request(PATIENCE)
        asked = request.private_data[
            : 32 + request.private_data[5] + 12 * (request.private_data[4] >> 3 & 1)
        ]
        return ends.keep(request.accept(answer(asked)))

    ends.submit(serve)
    return ends.keep(rdma.connect(listener.addresses[0], secret=SECRET, **settings))


@pytest.mark.parametrize("shared", ["neither", "client", "listener", "both"])
def test_the_same_secret_connects_with_or_without_domains(url, ends, domain, shared):
    ours, theirs = (domain if shared in (end, "both") else None for end in ("client", "listener"))
    listener = ends.listen(url, secret=SECRET, private_data=b"answer", domain=theirs)
    client, server = ends.join(listener, secret=SECRET, private_data=b"question", domain=ours)
    assert (client.private_data, server.private_data) == (b"answer", b"question")
    region = (theirs or server).register(b"exported", "r")
    copy = bytearray(8)
    client.read(client.register(copy), server.export(region), PATIENCE)
    assert copy == b"exported"
    assert listener.stats == rdma.ListenerStats(accepted=1, refused=0, failed=0, waiting=0, open=1)


@pytest.mark.parametrize(
    ("client", "server", "cause"),
    [
        (OTHER, SECRET, "different secrets"),
        (None, SECRET, "the listener has a secret, and the client none"),
        (SECRET, None, "the client has a secret, and the listener none"),
    ],
)
def test_a_mismatch_is_named_and_counted(url, ends, caplog, client, server, cause):
    listener = ends.listen(url, secret=server, private_data=b"answer")
    with pytest.raises(Unauthorized, match=cause) as caught:
        rdma.connect(listener.addresses[0], secret=client, connect_retries=3)
    assert isinstance(caught.value, rdma.Refused) and not caught.value.private_data
    stats = listener.stats
    assert (stats.refused, stats.unauthorized, stats.waiting) == (1, 1, 0)
    assert cause in caplog.text and "s3cr3t" not in caplog.text + repr(caught.value)


def test_no_other_fabric_is_tried_after_a_mismatch(ends):
    both = {"transports": ["roce", "iwarp"]}
    listener = ends.listen(f"rdma://{own_loopback()}:0", secret=SECRET, **both)
    with pytest.raises(Unauthorized):
        rdma.connect(listener.addresses[0].on(None), secret=OTHER, connect_stagger=60, **both)
    assert listener.stats.refused == 1


@pytest.mark.parametrize("shared", [False, True])
def test_attempts_that_race_are_one_request(ends, domain, shared):
    settings = {"transports": ["ib", "roce", "iwarp"], "secret": SECRET}
    listener = ends.listen(f"rdma://{own_loopback()}:0?backend=soft", **settings)
    address = listener.addresses[0].on(None)
    connecting = ends.submit(rdma.connect, address, connect_stagger=0, timeout=PATIENCE, **settings)
    request = listener.get_request(PATIENCE)
    eventually(lambda: sum(r.state is rdma.State.REQUEST_PENDING for r in rdma.resources()) == 3)
    ends.keep(request.accept(b"yes", domain=domain if shared else None))
    assert ends.keep(connecting.result()).private_data == b"yes"
    assert listener.stats == rdma.ListenerStats(accepted=1, refused=0, failed=0, waiting=0, open=1)


def test_mismatches_are_logged_at_a_bounded_rate(ends, caplog):
    listener = ends.listen(secret=SECRET)
    for _ in range(20):
        with pytest.raises(Unauthorized):
            rdma.connect(listener.addresses[0])
    assert listener.stats.unauthorized == 20
    assert sum(record.levelno == logging.WARNING for record in caplog.records) == 5


def test_the_first_of_a_list_is_used_and_any_is_accepted(ends):
    listener = ends.listen(secret=[SECRET, OTHER])
    for secret in (SECRET, OTHER, [OTHER, SECRET]):
        ends.join(listener, secret=secret)
    with pytest.raises(Unauthorized):
        rdma.connect(ends.listen(secret=SECRET).addresses[0], secret=[OTHER, SECRET])


def test_the_variable_holds_for_a_program_that_reads_no_config(ends, monkeypatch):
    monkeypatch.setenv("RDMACM_SECRET", SECRET.decode())
    listener = ends.listen()
    ends.join(listener)
    for call in (rdma.listen, rdma.connect):
        with pytest.raises(rdma.ConfigError, match="raw"):
            call("iwarp://127.0.0.1:1", framing="raw")
    monkeypatch.delenv("RDMACM_SECRET")
    with pytest.raises(Unauthorized):
        rdma.connect(listener.addresses[0])


def test_it_holds_under_asyncio_and_for_streams():
    async def main():
        async def greet(reader, writer):
            writer.write(b"hello")
            writer.close()

        async with await aio.start_server(greet, "iwarp://127.0.0.1:0", secret=SECRET) as server:
            address = server.addresses[0]
            with pytest.raises(Unauthorized):
                await aio.open_connection(address)
            reader, writer = await aio.open_connection(address, secret=SECRET)
            assert await reader.read() == b"hello"
            writer.close()

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_the_applications_reject_comes_through(url, ends):
    listener = ends.listen(url, secret=SECRET)
    connecting = ends.submit(rdma.connect, listener.addresses[0], secret=SECRET)
    listener.get_request(PATIENCE).reject(b"busy")
    assert connecting.exception().private_data == b"busy"
    assert type(connecting.exception()) is rdma.Rejected


def test_what_is_left_for_private_data_on_infiniband(ends):
    listener = ends.listen(SOFT_TARGETS["ib"].url, secret=SECRET, private_data=b"a" * 148)
    client, server = ends.join(listener, secret=SECRET, private_data=b"q" * 24)
    assert (client.private_data, server.private_data) == (b"a" * 148, b"q" * 24)
    with pytest.raises(rdma.InvalidArgument, match="with a secret carries at most 24"):
        rdma.connect(listener.addresses[0], secret=SECRET, private_data=bytes(25))


# Against a client that follows the manual, or does not


def test_a_client_written_from_the_manual_gets_in(url, ends):
    listener = ends.listen(url, secret=SECRET, private_data=b"the answer")
    accepted = ends.submit(listener.accept, PATIENCE)
    peer = dial(ends, listener, asked := proving.request(SECRET, b"question"))
    opened = Opened(SECRET, asked, peer.private_data)
    assert opened.data == b"the answer" and b"answer" not in peer.private_data
    assert listener.stats.accepted == 0
    peer.send(frame(COMMIT, opened.commit))
    assert ends.keep(accepted.result()).private_data == b"question"


def test_a_recorded_handshake_is_no_use_here_or_at_another_listener(url, ends):
    first, second = (ends.listen(url, secret=SECRET, private_data=b"the answer") for _ in "12")
    accepted = ends.submit(first.accept, PATIENCE)
    peer = dial(ends, first, asked := proving.request(SECRET))
    peer.send(recorded := frame(COMMIT, Opened(SECRET, asked, peer.private_data).commit))
    ends.keep(accepted.result())
    assert b"repeats an earlier" in turned_down(ends, first, asked)

    dialled = ends.submit(dial, ends, second, asked)
    accepting = ends.submit(second.get_request(PATIENCE).accept)
    assert b"answer" not in dialled.result().private_data
    dialled.result().send(recorded)
    assert isinstance(accepting.exception(), Unauthorized)
    assert (second.stats.accepted, second.stats.unauthorized) == (0, 1)


@pytest.mark.parametrize("fault", ["reflected", "cut", "altered", "missing"])
def test_a_wrong_commit_gets_no_connection(url, ends, fault):
    listener = ends.listen(url, secret=SECRET)
    dialled = ends.submit(dial, ends, listener, asked := proving.request(SECRET))
    accepting = ends.submit(listener.get_request(PATIENCE).accept)
    opened = Opened(SECRET, asked, dialled.result().private_data)
    commit = opened.commit
    cut = commit[:8]
    proofs = {"reflected": opened.proof, "cut": cut, "altered": bytes([commit[0] ^ 1]) + commit[1:]}
    dialled.result().send(frame(COMMIT, proofs.get(fault, b"")))
    assert isinstance(accepting.exception(), Unauthorized)
    eventually(lambda: dialled.result().closed)


def test_no_byte_of_a_request_can_be_altered_or_cut(ends):
    listener, asked = ends.listen(secret=SECRET), proving.request(SECRET, b"data")
    for at in range(len(asked)):
        altered = asked[:at] + bytes([asked[at] ^ 1]) + asked[at + 1 :]
        for wrong in (altered, asked[:at]):
            assert turned_down(ends, listener, wrong)[3] in (
                proving.UNAUTHORIZED,
                proving.UNAVAILABLE,
            )
    assert listener.stats.waiting == 0


@pytest.mark.parametrize("given_to", ["listen", "accept"])
def test_a_domain_gets_no_queue_pair_until_a_challenge_is_met(url, ends, domain, given_to):
    listener = ends.listen(url, secret=SECRET, domain=domain if given_to == "listen" else None)
    refused = ends.submit(turned_down, ends, listener, asked := proving.request(SECRET, b"hi"))
    request = listener.get_request(PATIENCE)
    accepting = ends.submit(request.accept, b"yes", domain=domain if given_to == "accept" else None)
    challenge = Opened(SECRET, asked, refused.result())
    assert (challenge.kind, challenge.data) == (proving.CHALLENGE, b"")

    again = {"kind": proving.RESPONSE, "nonce": asked[16:24]}
    assert turned_down(ends, listener, proving.request(SECRET, **again))[3] == proving.UNAUTHORIZED
    peer = dial(ends, listener, response := proving.request(challenge.next_key, **again))
    assert b"repeats an earlier" in turned_down(ends, listener, response)
    opened = Opened(challenge.next_key, response, peer.private_data)
    peer.send(frame(COMMIT, opened.commit))
    assert (opened.data, ends.keep(accepting.result()).private_data) == (b"yes", b"hi")


@pytest.mark.parametrize("limit", ["max_handshakes", "max_connections"])
def test_recordings_that_are_held_open_keep_no_client_out(ends, monkeypatch, limit):
    monkeypatch.setattr("rdmacm_core.endpoint.listening.accept_queue.STALL_TIME", 0.3)
    listener = ends.listen(secret=SECRET, handshake_timeout=600, **{limit: 1})
    accepted = ends.submit(listener.accept, PATIENCE)
    dial(ends, listener, proving.request(SECRET))
    for _ in range(3):
        turned_down(ends, listener, proving.request(OTHER))
    client = ends.keep(rdma.connect(listener.addresses[0], secret=SECRET, timeout=PATIENCE))
    assert ends.keep(accepted.result()).peer_address == client.local_address


# Against a listener that does not know the secret


def test_a_listener_written_from_the_manual_is_believed(url, ends):
    conn = impostor(ends, lambda asked: proving.reply(SECRET, asked, b"it is me"), url)
    assert conn.private_data == b"it is me"


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


FORGERIES = {
    "another secret": lambda asked: proving.reply(OTHER, asked),
    "recorded": lambda asked: proving.reply(SECRET, proving.request(SECRET)),
    "reflected": lambda asked: proving.head(2, 3 | 32, 0) + asked[16:24] * 2 + asked[-8:] * 2,
    "unproven": lambda asked: proving.head(2, 3, 0),
    "raw": lambda asked: b"",
    "cut": lambda asked: proving.reply(SECRET, asked)[:-8],
    "altered data": lambda asked: flipped(proving.reply(SECRET, asked, b"data"), 33),
    "altered terms": lambda asked: flipped(proving.reply(SECRET, asked), 7),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_forged_answer_is_not_believed(url, ends, forgery):
    with pytest.raises(Unauthorized, match="did not prove"):
        impostor(ends, FORGERIES[forgery], url)


def test_a_forged_reject_is_not_believed(ends):
    listener = ends.listen(framing="raw")
    connecting = ends.submit(rdma.connect, listener.addresses[0], secret=SECRET)
    listener.get_request(PATIENCE).reject(proving.head(proving.REJECT, 0, 4) + b"lies")
    assert isinstance(connecting.exception(), Unauthorized)


def test_a_client_with_a_domain_knocks_first(ends, domain):
    kinds = []
    with pytest.raises(Unauthorized):
        impostor(ends, lambda asked: kinds.append(asked[3]) or b"", domain=domain)
    assert kinds == [proving.KNOCK]
