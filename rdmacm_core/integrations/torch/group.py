"""The process group for "rdmacm" alone, which hands its callers the backend's own `Work`.

torch's group would do for torch 2.14, but it wraps each `Work` in one that can only be waited for.
So this one takes over each call, and with that the job of spelling out the call's short forms,
such as `group.reduce(tensor, 0)`.
"""

from collections import deque
from collections.abc import Callable
from datetime import timedelta
from operator import is_not
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rdmacm_core.integrations.torch import internals
from rdmacm_core.integrations.torch.backend import RdmaBackend
from rdmacm_core.integrations.torch.tensors import Tensor
from rdmacm_core.integrations.torch.work import Work

_KEPT_COUNTS = 1024


def _collective(name: str, kind: type, depths: tuple[int, ...], *short: str) -> Callable[..., Work]:
    """The method that calls the backend's `name`.

    `kind` is the class of its options, and `depths` say in how many lists each operand lies.
    `short` names what the short form has in place of the options, before `timeout`.
    """

    def call(group: Any, *arguments: Any, **keywords: Any) -> Any:
        if keywords or not arguments or type(arguments[-1]) is not kind:
            arguments = spelled_out(arguments, keywords)
        return getattr(group.backend, name)(*arguments)

    def spelled_out(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        settings = dict(zip((*short, "timeout"), arguments[len(depths) :], strict=False))
        settings |= {key: keywords.pop(key) for key in (*short, "timeout") if key in keywords}
        options = keywords.pop("opts", None)
        # Each form has its own names for the operands, but outputs come first and splits last.
        named = sorted(keywords, key=lambda key: ("split" in key, not key.startswith("output")))
        operands = [*arguments[: len(depths)], *(keywords[key] for key in named)]
        if len(operands) != len(depths) or len(arguments) > len(depths) + len(short) + 1:
            raise TypeError(f"{name} has no form with these arguments")
        nested = list(map(_nested, operands, depths))
        if "root" in short and "root" not in settings and any(map(is_not, nested, operands)):
            raise TypeError(f"{name} of a bare tensor needs a root")
        return *nested, options or _options(kind, settings)

    return call


def _options(kind: type, settings: dict[str, Any]) -> Any:
    options = kind()
    for key, value in settings.items():
        if value is not None:
            setattr(options, {"root": "rootRank", "op": "reduceOp"}.get(key, key), value)
    return options


def _nested(operand: Any, depth: int) -> Any:
    inner = operand
    while isinstance(inner, list | tuple):
        inner, depth = inner[0] if inner else None, depth - 1
    for _ in range(depth):
        operand = [operand]
    return operand


@internals.untraced
class RdmaGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, backend: RdmaBackend, store: Any, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self.backend = backend
        self._store = store
        self._name = self._description = ""
        self._counts: deque[Work] = deque(maxlen=_KEPT_COUNTS)
        internals.attach(backend, self)

    barrier = _collective("barrier", c10d.BarrierOptions, ())
    broadcast = _collective("broadcast", c10d.BroadcastOptions, (1,), "root")
    _allreduce = _collective("allreduce", c10d.AllreduceOptions, (1,), "op")
    allreduce_coalesced = _collective("allreduce_coalesced", c10d.AllreduceCoalescedOptions, (1,))
    reduce = _collective("reduce", c10d.ReduceOptions, (1,), "root", "op")
    allgather = _collective("allgather", c10d.AllgatherOptions, (2, 1))
    allgather_coalesced = _collective("allgather_coalesced", c10d.AllgatherOptions, (2, 1))
    all_gather_single = _collective("all_gather_single", c10d.AllgatherOptions, (0, 0))
    all_gather_single_coalesced = _collective(
        "all_gather_single_coalesced", c10d.AllgatherOptions, (1, 1)
    )
    gather = _collective("gather", c10d.GatherOptions, (2, 1), "root")
    gather_single = _collective("gather_single", c10d.GatherOptions, (0, 0))
    scatter = _collective("scatter", c10d.ScatterOptions, (1, 2), "root")
    reduce_scatter = _collective("reduce_scatter", c10d.ReduceScatterOptions, (1, 2), "op")
    reduce_scatter_single = _collective("reduce_scatter_single", c10d.ReduceScatterOptions, (0, 0))
    reduce_scatter_single_coalesced = _collective(
        "reduce_scatter_single_coalesced", c10d.ReduceScatterOptions, (1, 1)
    )
    alltoall = _collective("alltoall", c10d.AllToAllOptions, (1, 1))
    all_to_all_single = _collective("all_to_all_single", c10d.AllToAllOptions, (0, 0, 1, 1))

    # The names that these had before, which torch still binds.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def allreduce(self, *arguments: Any, **keywords: Any) -> Work:
        """`DDP.join` counts the ranks with an all-reduce, and hands its `Work` to C++ for later.

        That keeps only the C++ half alive, and nothing tells when it lets go. So the latest
        all-reduces that could be such a count are kept here.
        """
        work = self._allreduce(*arguments, **keywords)
        if work.is_of_one_number():
            self._counts.append(work)
        return work

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        options = _options(c10d.BarrierOptions, {"timeout": timeout})
        self.backend.monitored_barrier(options, wait_all_ranks)

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        return self.backend.send(tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        return self.backend.recv(tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.backend.recv_anysource(tensors, tag)

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "RdmaGroup | None":
        if self.rank() not in ranks:
            return None
        name = group_name or f"{self._name}:split:{ranks}"
        store, options = dist.PrefixStore(f"{name}/", self._store), self.backend.options
        options._timeout = timeout or options._timeout
        backend = self.backend.split(store, ranks, options)
        group = RdmaGroup(backend, store, ranks.index(self.rank()), len(ranks))
        group.setGroupName(name)
        group.setGroupDesc(group_desc or f"{self._description}:split")
        return group

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return self.backend.getBackendName()

    # torch leaves the rest to the group's backend, which its C++ cannot reach in torch 2.13.

    def _get_backend(self, device: Any) -> Any:
        return self.backend if device in self._device_types else super()._get_backend(device)

    def shutdown(self) -> None:
        self.backend.shutdown()

    def abort(self) -> None:
        self.backend.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        self.backend.set_timeout(timeout)

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
