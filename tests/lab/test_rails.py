"""Rails on the kernel backend, against the soft backends outside the guest."""

from tests.lab.harness import PYTHON


def test_a_connection_over_rxe_and_siw_carries_on_when_either_link_goes_down(lab):
    (host := lab.host.spawn(PYTHON, "-m", "tests.lab.guest.rails", "host")).expect("listening")
    guest = lab.guest.spawn(PYTHON, "-m", "tests.lab.guest.rails", "guest").wait(400)
    print(guest.output, host.wait().output)
    assert "CRC" not in host.output
    assert "over siw0\n" in guest.output and "over rxe0\n" in guest.output
