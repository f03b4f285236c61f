"""A released client talks to today's server, and the reverse, on each transport."""

import pytest

from tests.released import peer
from tests.support import released
from tests.support.targets import SOFT_TARGETS

pytestmark = pytest.mark.released


@pytest.mark.parametrize("old", ["client", "server"])
@pytest.mark.parametrize(("transport", "rails"), [*((t, 1) for t in SOFT_TARGETS), ("iwarp", 2)])
def test_every_scene_plays_with_either_end_in_the_lead(transport, rails, old):
    url = SOFT_TARGETS[transport].url + f"&rails={rails}" * (old == "client")
    with released.start(peer.__file__, "listen", url, released=old == "server") as server:
        address = server.stdout.readline().strip() + f"?rails={rails}" * (old == "server")
        with released.start(peer.__file__, "connect", address, released=old == "client") as client:
            for scene in (scene.__name__ for scene in peer.SCENES):
                for leader, follower in [(client, server), (server, client)]:
                    print(scene, "leads", file=leader.stdin, flush=True)
                    print(scene, "follows", file=follower.stdin, flush=True)
                    assert leader.stdout.readline() == follower.stdout.readline() == f"{scene}\n"
            for process in (client, server):
                process.stdin.close()
                assert process.wait(peer.PATIENCE) == 0
