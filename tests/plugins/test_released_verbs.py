"""What was compiled or written against the first release's verbs works unchanged."""

import pickle
import queue
import subprocess
from contextlib import ExitStack
from pathlib import Path

import cffi
import pytest

import rdmacm_core
from rdmacm_core import Unsupported, soft
from rdmacm_core.verbs import (
    Access,
    Capabilities,
    Completion,
    Opcode,
    QpInit,
    QpState,
    RecvRequest,
    SendRequest,
    SolicitedRequest,
    WcOpcode,
    WcStatus,
)

RELEASED = Path(__file__).with_name("abi1")
CURRENT = Path(rdmacm_core.__file__).parent / "soft" / "native"
# What an engine may use of each struct. Of those that the core allocates, only the size may grow.
LAYOUT = {
    "soft_sge": "address length lkey",
    "soft_wr": "wr_id remote_address compare_add swap opcode flags rkey imm_data remote_qpn "
    "remote_qkey length num_sge destination scratch inline_data sge",
    "soft_wc": "wr_id status opcode byte_len qp_num flags imm_data src_qp slid sl pkey_index",
    "soft_queue": "entries stride capacity max_sge head tail",
    "soft_qp": "engine context pd qp_num state sq",
    "soft_engine_ops": "progress transmit stop detach release",
    "soft_engine": "wants_write lock",
    "soft_api": "version engine_init engine_put enter leave engine_watch keep_from_children "
    "pd_hold pd_release resolve map complete_send claim_recv complete_recv qp_fail qp_event now "
    "tracing trace hand_back",
}
MAY_GROW = "soft_qp", "soft_api"


def layout(header_folder):
    numbers = [f"sizeof(struct {name})" for name in LAYOUT if name not in MAY_GROW]
    for name, fields in LAYOUT.items():
        numbers += [f"offsetof(struct {name}, {field})" for field in fields.split()]
    source = f'#include "soft.h"\nconst int numbers[] = {{{", ".join(numbers)}}};'
    command = ["cc", "-S", "-I", header_folder, "-x", "c", "-o", "-", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True, check=True).stdout


def test_no_field_of_the_engine_abi_has_moved():
    assert layout(CURRENT) == layout(RELEASED)


class Mirror(soft.SoftQueuePair):
    def on_event(self, code, detail):
        self.events.put((code, detail))


def test_engine_built_against_the_released_header_runs(tmp_path):
    library = tmp_path / "mirror.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, RELEASED / "mirror.c"], check=True)
    ffi = cffi.FFI()
    ffi.cdef("void *mirror_create(const void *); bool mirror_put(void *);")
    lib = ffi.dlopen(str(library), ffi.RTLD_NOW | ffi.RTLD_NODELETE)
    engine = lib.mirror_create(soft.api())
    assert engine, "the engine refused the table's version"
    device = soft.SoftDevice("mirror", Capabilities(write=True, immediate_data=True))
    with ExitStack() as stack:
        pd, cq = stack.enter_context(device.alloc_pd()), stack.enter_context(device.create_cq())
        qp = stack.enter_context(Mirror(pd, QpInit(cq, cq), engine, 5))
        qp.events = queue.SimpleQueue()
        qp.set_state(QpState.RTS)
        source, target = pd.register(bytearray(b"abcd")), pd.register(bytearray(8), Access(3))

        qp.post_recv(RecvRequest([target[:4]], 1))
        qp.post_send(
            SendRequest(Opcode.SEND_WITH_IMM, [source[:]], 2, False, 0, 0, 77, 0, 0, None, False),
            SendRequest(Opcode.WRITE, [source[:]], 3, True, target.address + 4, target.rkey),
        )
        assert [each[:6] for each in cq.poll()] == [
            (1, WcStatus.SUCCESS, WcOpcode.RECV, 4, 5, 77),
            (3, WcStatus.SUCCESS, WcOpcode.WRITE, 4, 5, None),
        ]
        assert target.view == b"abcdabcd"

        for unknown_to_it in (
            lambda: qp.post_send(SendRequest(Opcode.SEND_WITH_INV)),
            lambda: qp.post_send(SendRequest(Opcode.LOCAL_INV)),
            lambda: qp.post_send(SolicitedRequest(Opcode.SEND)),
            pd.alloc_window,
            cq.arm_solicited,
            device.open_events,
        ):
            with pytest.raises(Unsupported):
                unknown_to_it()

        qp.post_send(SendRequest(Opcode.WRITE, [source[:]], 4, True, target.address, source.rkey))
        assert cq.poll()[0].status is WcStatus.REM_ACCESS_ERR
        assert qp.events.get(timeout=20) == (WcStatus.REM_ACCESS_ERR, 42)
    assert lib.mirror_put(engine)


def test_requests_and_completions_are_still_tuples_of_eleven():
    plain = Completion(1, WcStatus.SUCCESS, WcOpcode.RECV)
    invalidating = pickle.loads(pickle.dumps(plain.with_invalidated_rkey(9)))
    assert (plain.invalidated_rkey, invalidating.invalidated_rkey) == (None, 9)
    assert tuple(invalidating) == tuple(plain) and len(plain) == 11
    request = SolicitedRequest(Opcode.SEND)._replace(wr_id=3)
    assert request.solicited and not SendRequest(*request).solicited
    assert len(request) == 11
