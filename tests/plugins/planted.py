"""The example plugin with one fault planted at a time. test_planted_faults.py runs this file."""

from typing import NamedTuple

import pytest

from rdmacm_core import testing
from tests.support.example import SOURCE, load_example, registered


class Fault(NamedTuple):
    sound: str
    faulty: str
    check: str
    """A check that must catch it."""
    symptom: str
    """What that check's failure must say."""


FAULTS = {
    "lost_established_event": Fault(
        "        self.owner.report(EventType.ESTABLISHED, param=param)\n",
        "",
        "test_client_is_told_that_the_connection_is_established",
        "no ESTABLISHED event came",
    ),
    "lost_disconnected_event": Fault(
        "self.owner.report(EventType.DISCONNECTED, detail=why)",
        "pass",
        "test_closing_a_connected_id_tells_the_peer[by_client]",
        "no DISCONNECTED event came",
    ),
    "private_data_cut": Fault(
        "*depths), param.private_data)",
        "*depths), param.private_data[:200])",
        "test_connect_private_data_arrives_whole[at_the_limit]",
        "assert b",
    ),
    "private_data_stripped": Fault(
        "data = frame[GREETING.size :]",
        "data = frame[GREETING.size :].rstrip(bytes(1))",
        "test_zeros_around_private_data_are_not_stripped",
        "assert b",
    ),
    "read_depths_swapped": Fault(
        "_, their_depth, their_resources =",
        "_, their_resources, their_depth =",
        "test_read_depths_reach_the_peer_from_its_own_viewpoint",
        "assert (1, 4) == (4, 1)",
    ),
    "refusal_looks_like_a_reject": Fault(
        "refused = failure is EventType.REJECTED",
        "refused = False",
        "test_nobody_listening_is_reported_as_refused",
        "assert False",
    ),
    "no_bounds_check": Fault(
        "self.pd.resolve(key, at, len(data), Access.REMOTE_WRITE)",
        "memoryview((__import__('ctypes').c_char * len(data)).from_address(at)).cast('B')",
        "test_access_past_the_end_of_a_region_is_refused[write]",
        "the request was reported as done",
    ),
    "no_permission_check": Fault(
        "Access.REMOTE_READ",
        "Access.NONE",
        "test_missing_permission_is_refused[read]",
        "the request was reported as done",
    ),
    "keys_shared_by_all_connections": Fault(
        'PureDevice("unix0", self.capabilities)',
        'PureDevice("unix0", self.capabilities)\n'
        "        self.device.alloc_pd = lambda shared=self.device.alloc_pd(): shared",
        "test_key_of_another_connection_is_refused[read]",
        "the request was reported as done",
    ),
    "write_lands_damaged": Fault(
        "target[:] = data",
        "target[:] = data[:65536].ljust(len(data), bytes(1))",
        "test_writes_of_every_size_land_at_their_offset",
        "differ",
    ),
    "send_delivered_twice": Fault(
        'return self.deliver(data), b""',
        'return (self.deliver(data), self.deliver(data))[0], b""',
        "test_batch_of_sends_arrives_in_order_and_once",
        "failed",
    ),
    "no_flush": Fault(
        "        if self.qp:\n            self.qp.fail(why)\n",
        "",
        "test_disconnect_flushes_posted_receives_on_both_sides",
        "0 completions came",
    ),
    "close_hangs": Fault(
        'self.hang_up("the id was closed")',
        "was_connected = self.connected\n"
        '        self.hang_up("the id was closed")\n'
        "        if was_connected and self.timer:\n"
        "            __import__('threading').Event().wait()",
        "test_close_does_not_hang_and_is_safe_twice[established]",
        "the check hangs",
    ),
    "descriptor_leaks": Fault(
        "        self.sock.setblocking(False)\n",
        "        self.sock.setblocking(False)\n        os.eventfd(0)\n",
        "test_no_thread_or_descriptor_outlives_its_last_user",
        "eventfd",
    ),
    "needs_the_gil_but_says_otherwise": Fault(
        "acknowledged=True,",
        "acknowledged=True, autonomous=True,",
        "test_peer_reads_and_writes_while_we_hold_the_gil",
        "the peer was kept waiting",
    ),
    "data_path_takes_the_service_lock": Fault(
        "        self.stream.send(header, payload)",
        "        with service.lock:\n            self.stream.send(header, payload)",
        "test_data_path_never_waits_for_the_service_lock",
        "has not returned",
    ),
    "capability_overclaimed": Fault(
        "acknowledged=True,",
        "acknowledged=True, rnr_retry=True,",
        "test_send_waits_for_a_receive_to_be_posted",
        "RNR_RETRY_EXC_ERR",
    ),
}


def suite_with(fault):
    source = SOURCE.read_text()
    assert source.count(fault.sound) == 1, f"the example no longer has {fault.sound!r}"

    class Suite(testing.TransportSuite):
        @pytest.fixture
        def target(self):
            with registered(load_example(source.replace(fault.sound, fault.faulty))):
                yield testing.Target("unix://@rdmacm-test-{}", patience=1)

    return Suite


globals().update({f"Test_{name}": suite_with(fault) for name, fault in FAULTS.items()})
