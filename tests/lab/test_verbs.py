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
    windows = ["invalidated by the peer", "BIND_MW LOCAL_INV"]
    if (link, lender) == (IWARP, "kernel"):
        windows = []  # siw has none. test_nvme.py has it invalidate the kernel's own keys.
    assert seen[1:] == ["woken only when solicited", "SRQ_LIMIT_REACHED", *windows, "QP_ACCESS_ERR"]
    assert "the old key is refused" in borrowing.wait().output
