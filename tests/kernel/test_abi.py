"""Compiles our declarations of the two libraries against their real headers."""

import os
import shutil
import socket
import struct
import subprocess

import pytest

from rdmacm_core import EventType, Notification, PortSpace
from rdmacm_core.kernel._native import ffi, lib
from rdmacm_core.kernel.completions import WC
from rdmacm_core.verbs import (
    GRH_SIZE,
    Access,
    AsyncEventType,
    Opcode,
    QpAttrMask,
    QpState,
    QpType,
    WcOpcode,
    WcStatus,
)
from rdmacm_ib.kernel import AF_IB, SOCKADDR_IB

HEADERS = ["stddef.h", "infiniband/verbs.h", "infiniband/ib.h", "rdma/rdma_cma.h"]
OPAQUE = [f"struct ibv_{name}" for name in ("ah", "cq", "grh", "pd", "srq")]
ENUMS = {
    Access: "IBV_ACCESS_",
    AsyncEventType: "IBV_EVENT_",
    EventType: "RDMA_CM_EVENT_",
    Notification: "IBV_EVENT_",
    Opcode: "IBV_WR_",
    PortSpace: "RDMA_PS_",
    QpAttrMask: "IBV_QP_",
    QpState: "IBV_QPS_",
    QpType: "IBV_QPT_",
    WcOpcode: "IBV_WC_",
    WcStatus: "IBV_WC_",
}
RENAMED = {
    "IBV_WR_WRITE": "IBV_WR_RDMA_WRITE",
    "IBV_WR_WRITE_WITH_IMM": "IBV_WR_RDMA_WRITE_WITH_IMM",
    "IBV_WR_READ": "IBV_WR_RDMA_READ",
    "IBV_WR_COMPARE_AND_SWAP": "IBV_WR_ATOMIC_CMP_AND_SWP",
    "IBV_WR_FETCH_AND_ADD": "IBV_WR_ATOMIC_FETCH_AND_ADD",
    "IBV_WC_WRITE": "IBV_WC_RDMA_WRITE",
    "IBV_WC_READ": "IBV_WC_RDMA_READ",
    "IBV_WC_COMPARE_AND_SWAP": "IBV_WC_COMP_SWAP",
    "IBV_WC_FETCH_AND_ADD": "IBV_WC_FETCH_ADD",
    "IBV_WC_RECV_WRITE_WITH_IMM": "IBV_WC_RECV_RDMA_WITH_IMM",
}


def compile_with_headers(source):
    text = "".join(f"#include <{header}>\n" for header in HEADERS) + source
    command = ["cc", "-fsyntax-only", "-Wall", "-Werror", "-xc", "-"]
    return subprocess.run(command, input=text, capture_output=True, text=True)


@pytest.fixture(scope="module", autouse=True)
def _headers():
    if not shutil.which("cc") or compile_with_headers("").returncode:
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing("needs a C compiler, libibverbs-dev and librdmacm-dev")


def check(conditions):
    result = compile_with_headers("".join(f'_Static_assert({c}, "{c}");\n' for c in conditions))
    assert result.returncode == 0, result.stderr


def field_is(name, path, offset, size):
    return f"offsetof({name}, {path}) == {offset} && sizeof((({name} *)0)->{path}) == {size}"


def layout(name, ctype, prefix="", base=0):
    for field, info in ctype.fields:
        if not field.startswith("_"):
            yield field_is(name, prefix + field, base + info.offset, ffi.sizeof(info.type))
            if info.type.kind in ("struct", "union"):
                yield from layout(name, info.type, f"{prefix}{field}.", base + info.offset)


def declared_types():
    _, structs, unions = ffi.list_types()
    names = [f"struct {name}" for name in structs] + [f"union {name}" for name in unions]
    ours = [name for name in names if " ibv_" in name or " rdma_" in name]
    return {name: ffi.typeof(name) for name in ours if name not in OPAQUE}


def test_every_size_and_offset():
    types = declared_types()
    assert len(types) >= 25
    conditions = []
    for name, ctype in types.items():
        conditions += layout(name, ctype)
        if name == "struct ibv_port_attr":  # It grows from release to release.
            conditions.append(f"sizeof({name}) <= {ffi.sizeof(ctype)}")
        elif ctype.fields[-1][0] != "_more":
            conditions.append(f"sizeof({name}) == {ffi.sizeof(ctype)}")
    check(conditions)


def test_every_constant():
    values = {name: getattr(lib, name) for name in dir(lib) if name.startswith(("IBV_", "RDMA_"))}
    assert len(values) >= 20
    for enum, prefix in ENUMS.items():
        values |= {RENAMED.get(prefix + m.name, prefix + m.name): m.value for m in enum}
    del values["RDMA_CM_EVENT_USER"]  # It never reaches librdmacm, and old headers lack it.
    values |= {
        "AF_IB": AF_IB,
        "sizeof(struct ibv_grh)": GRH_SIZE,
        "AF_INET6": socket.AF_INET6.value,
    }
    check(f"{name} == {value}" for name, value in values.items())


@pytest.mark.parametrize(
    ("name", "packing", "fields"),
    [
        (
            "struct ibv_wc",
            WC,
            "wr_id status opcode byte_len imm_data qp_num src_qp wc_flags pkey_index slid sl",
        ),
        ("struct sockaddr_ib", SOCKADDR_IB, "sib_family sib_pkey sib_addr sib_sid sib_sid_mask"),
    ],
)
def test_what_python_packs_itself(name, packing, fields):
    zeros = packing.unpack(bytes(packing.size))
    ones = packing.unpack(b"\xff" * packing.size)
    conditions = [f"sizeof({name}) == {packing.size}"]
    for index, field in enumerate(fields.split()):
        image = struct.pack(packing.format, *zeros[:index], ones[index], *zeros[index + 1 :])
        conditions.append(field_is(name, field, image.index(0xFF), image.count(0xFF)))
    assert len(conditions) == len(zeros) + 1
    check(conditions)


def test_every_prototype():
    """A call with our types must compile, which checks the count and each pointer's type."""
    tables = [
        ("", ffi.typeof("struct kernel_verbs_calls")),
        ("", ffi.typeof("struct kernel_cm_calls")),
        ("context->ops.", dict(ffi.typeof("struct ibv_context").fields)["ops"].type),
    ]
    source = ""
    for holder, table in tables:
        for name, field in table.fields:
            if field.type.kind != "function":
                continue
            types = [argument.cname for argument in field.type.args]
            parameters = [
                "struct ibv_context *context",
                *(f"{t} a{i}" for i, t in enumerate(types)),
            ]
            call = f"({holder}{name})({', '.join(f'a{i}' for i in range(len(types)))})"
            result = field.type.result.cname
            source += f"{result} call_{name}({', '.join(parameters)}) {{ return {call}; }}\n"
    assert source.count("call_") > 50
    result = compile_with_headers(source)
    assert result.returncode == 0, result.stderr


def test_the_check_can_fail():
    with pytest.raises(AssertionError, match="byte_len"):
        check([field_is("struct ibv_wc", "byte_len", 16, 4)])
