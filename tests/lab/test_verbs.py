"""Windows, invalidation, solicited sends and device events, between our engines and Linux's."""

import pytest

from tests.lab.harness import IWARP, PYTHON, ROCE

PEER = PYTHON, "tests/lab/verbs_peer.py"


@pytest.mark.parametrize("lender", ["soft", "kernel"])
@pytest.mark.parametrize("link", [ROCE, IWARP], ids=lambda link: link.device)
def test_lending_memory(lab, link, lender):
    sides = {"soft": lab.host, "kernel": lab.guest}
    (borrower,) = sides.keys() - {lender}
    url = f"{link.transport}://{link.host if lender == 'soft' else link.guest}:7620?backend="
    lending = sides[lender].spawn(*PEER, "lend", url + lender)
    lending.expect("listening")
    borrowing = sides[borrower].spawn(*PEER, "borrow", url + borrower)

    seen = lending.wait(240).output.splitlines()
    expected = ["SRQ_LIMIT_REACHED"]
    if (link, lender) != (
        IWARP,
        "kernel",
    ):  # test_nvme.py has siw invalidate the kernel's own keys.
        expected = [
            "woken only when solicited",
            *expected,
            "invalidated by the peer",
            "BIND_MW LOCAL_INV",
        ]
    assert seen[1:] == [*expected, "refused the old key"]
    assert "the old key is refused" in borrowing.wait().output
