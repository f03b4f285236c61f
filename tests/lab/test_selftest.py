"""`rdmacm selftest` on Linux's own devices, as a user with the usual locked-memory limit."""

from tests.lab.harness import IWARP, RDMACM, ROCE, UNPRIVILEGED


def test_selftest_passes_on_both_devices(lab):
    options = ("--largest", "2MiB", "--timeout", "60s")
    runs = {
        link: lab.guest.spawn(*UNPRIVILEGED, RDMACM, "selftest", f"rdma://{link.guest}", *options)
        for link in (ROCE, IWARP)
    }
    for link, run in runs.items():
        report = run.wait(400).output
        print(report)
        assert f"kernel {link.transport}" in report and link.device in report
        assert " 0 failed" in report
