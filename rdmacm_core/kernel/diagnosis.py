"""Why a device that sysfs lists can or cannot be used."""

import errno
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rdmacm_core.errors import RdmaOSError
from rdmacm_core.kernel import sysfs
from rdmacm_core.kernel._native import ffi
from rdmacm_core.kernel.device import capabilities_of, query
from rdmacm_core.kernel.library import INSTALL, MEMLOCK_REMEDY, libraries
from rdmacm_core.kernel.sysfs import Port
from rdmacm_core.runtime.memlock import memlock_limit
from rdmacm_core.transport.reports import Finding
from rdmacm_core.verbs import Capabilities

_TOO_LITTLE_MEMLOCK = 2 << 20
_AMPLE_MEMLOCK = 256 << 20
_IN_CONTAINER = "in a container, pass it in, as docker's --device=/dev/infiniband does"


class Probe(NamedTuple):
    capabilities: Capabilities
    mtu: int


def probe(port: Port, most: Capabilities) -> Probe | Finding:
    """Open the device just long enough to ask about it, or say what prevents that."""
    try:
        verbs = libraries().verbs
    except RdmaOSError as error:
        return Finding("problem", "library", str(error), INSTALL)
    node = sysfs.verbs_node(port.device)
    if node is None:
        message = f"{port.device} has no verbs device node"
        return Finding("problem", "device node", message, "run `modprobe ib_uverbs`")
    cm_node = sysfs.device_node("rdma_cm")
    if problem := _check_node(port.device, node, "ib_uverbs"):
        return problem
    if problem := _check_node("the connection manager", cm_node, "rdma_ucm"):
        return problem
    count = ffi.new("int *")
    devices = verbs.ibv_get_device_list(count)
    try:
        named = (
            {ffi.string(device.name): device for device in devices[0 : count[0]]} if devices else {}
        )
        if not (device := named.get(os.fsencode(port.device))):
            message = f"libibverbs has no provider for {port.device}"
            remedy = "install ibverbs-providers, or the vendor's user-space driver"
            return Finding("problem", "provider", message, remedy)
        if not (context := verbs.ibv_open_device(device)):
            return _cannot_open(port.device, node, ffi.errno)
    finally:
        if devices:
            verbs.ibv_free_device_list(devices)
    try:
        attr, port_attr = query(verbs, context, port.number)
    except RdmaOSError as error:
        return _cannot_open(port.device, node, error.errno or 0)
    finally:
        verbs.ibv_close_device(context)
    return Probe(capabilities_of(most, attr, port_attr), 128 << port_attr.active_mtu)


def _check_node(subject: str, node: str, module: str) -> Finding | None:
    if not os.path.exists(node):
        message = f"{subject} has no device node {node}"
        return Finding(
            "problem", "device node", message, f"run `modprobe {module}`; {_IN_CONTAINER}"
        )
    if not os.access(node, os.R_OK | os.W_OK):
        return _cannot_open(subject, node, errno.EACCES)
    return None


def _cannot_open(subject: str, node: str, code: int) -> Finding:
    if code in (errno.EACCES, errno.EPERM):
        remedy = f"give it mode 0666, as rdma-core's udev rules do; {_IN_CONTAINER}"
        return Finding(
            "problem", "permission", f"no permission to open {node} of {subject}", remedy
        )
    message = f"the provider cannot open {subject}: {os.strerror(code)}"
    return Finding("problem", "provider", message, "install a provider that matches the driver")


def why_unclaimed(port: Port) -> str:
    kind = f"node type {port.node_type!r}, link layer {port.link_layer!r}"
    if port.node_type == "unspecified":
        return (
            f"it is an AWS EFA or the like ({kind}), which has no reliable connections and no "
            "connection manager; libfabric can drive it, and rdmacm uses soft iWARP over TCP"
        )
    return f"no installed transport drives its kind ({kind})"


def findings(ports: Sequence[Port], most: Capabilities) -> list[Finding]:
    return list(dict.fromkeys([*_check_ports(ports, most), _check_memlock()]))


def _check_ports(ports: Sequence[Port], most: Capabilities) -> Iterator[Finding]:
    for port in ports:
        result = probe(port, most)
        if isinstance(result, Finding):
            yield result
        elif (state := port.state) == "ACTIVE":
            yield Finding("ok", "port", f"{port} is active, with MTU {result.mtu}")
        elif state == "INIT":
            message = f"{port} has a link, but no subnet manager has set it up"
            yield Finding("problem", "port", message, "start one, such as opensm")
        else:
            remedy = "check the cable, and that its interface is up (`ip link set NAME up`)"
            yield Finding("problem", "port", f"{port} is down (state {state})", remedy)


def _check_memlock() -> Finding:
    limit = memlock_limit()
    if limit is None:
        return Finding("ok", "memlock", "locked memory is unlimited")
    message = f"this process may lock {limit // 1024} KiB of memory"
    if limit >= _AMPLE_MEMLOCK:
        return Finding("ok", "memlock", message)
    if limit >= _TOO_LITTLE_MEMLOCK:
        message += ", enough for a few connections and no large regions"
        return Finding("warning", "memlock", message, MEMLOCK_REMEDY)
    return Finding("warning", "memlock", f"{message}, too little for a connection", MEMLOCK_REMEDY)
