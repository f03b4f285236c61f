from typing import Any

# Structs and pointers are untyped here; native/abi.h and native/calls.h have the C types.
class _Lib:
    IBV_ATOMIC_NONE: int
    IBV_DEVICE_MEM_WINDOW_TYPE_2A: int
    IBV_DEVICE_MEM_WINDOW_TYPE_2B: int
    IBV_FORK_ENABLED: int
    IBV_MW_TYPE_2: int
    IBV_PATH_FLAG_BIDIRECTIONAL: int
    IBV_PATH_FLAG_GMP: int
    IBV_PATH_FLAG_PRIMARY: int
    IBV_SEND_FENCE: int
    IBV_SEND_SIGNALED: int
    IBV_SEND_SOLICITED: int
    IBV_SRQ_LIMIT: int
    IBV_WC_GRH: int
    IBV_WC_WITH_IMM: int
    IBV_WC_WITH_INV: int
    KERNEL_BATCH: int
    KERNEL_FAILED: int
    KERNEL_MAX_SGE: int
    KERNEL_READY: int
    KERNEL_UNCONNECTED: int
    RDMA_CM_JOIN_MC_ATTR_ADDRESS: int
    RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS: int
    RDMA_MC_JOIN_FLAG_FULLMEMBER: int
    RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER: int
    RDMA_OPTION_IB: int
    RDMA_OPTION_IB_PATH: int
    RDMA_OPTION_ID: int
    RDMA_OPTION_ID_ACK_TIMEOUT: int
    RDMA_OPTION_ID_AFONLY: int
    RDMA_OPTION_ID_REUSEADDR: int
    RDMA_OPTION_ID_TOS: int
    def kernel_attach(self, guard: Any, /) -> None: ...
    def kernel_queue_open_ledgers(self, queue: Any, /) -> int: ...
    def kernel_queue_start(self, queue: Any, /) -> None: ...
    def kernel_queue_fail(self, queue: Any, /) -> int: ...
    def kernel_queue_reset(self, queue: Any, /) -> None: ...
    def kernel_queue_detach(self, queue: Any, /) -> None: ...
    def kernel_post_send(self, queue: Any, words: list[int], requests: int, /) -> int: ...
    def kernel_post_recv(self, queue: Any, words: list[int], requests: int, /) -> int: ...
    def kernel_send_inline(
        self, queue: Any, data: bytes, length: int, wr_id: int, signaled: bool, /
    ) -> int: ...
    def kernel_post_spans(
        self,
        queue: Any,
        opcode: int,
        local: int,
        lkey: int,
        remote: int,
        rkey: int,
        spans: Any,
        count: int,
        wr_id: int,
        /,
    ) -> int: ...
    def kernel_post_slots(
        self, queue: Any, address: int, size: int, lkey: int, count: int, wr_id: int, /
    ) -> int: ...
    def kernel_post_bind(
        self,
        queue: Any,
        window: Any,
        rkey: int,
        region: Any,
        address: int,
        length: int,
        access: int,
        wr_id: int,
        signaled: bool,
        /,
    ) -> int: ...
    def kernel_cq_detach(self, cq: Any, /) -> None: ...
    def kernel_cq_poll(self, cq: Any, out: Any, most: int, spin: bool, /) -> int: ...
    def kernel_cq_sleep(self, cq: Any, out: Any, most: int, seconds: float, /) -> int: ...
    def kernel_cq_arm(self, cq: Any, /) -> int: ...
    def kernel_cq_wake(self, cq: Any, /) -> int: ...
    def kernel_cq_arm_solicited(self, cq: Any, /) -> int: ...
    def kernel_gpus_add(self, gpus: Any, added: Any, /) -> int: ...
    def kernel_gpus_remove(self, gpus: Any, context: Any, /) -> None: ...
    def kernel_verbs_table(self) -> Any: ...
    def kernel_memory_file(self, name: bytes, /) -> int: ...
    def kernel_open(self, name: bytes, /) -> Any: ...
    def kernel_file_of(self, symbol: Any, /) -> Any: ...
    def dlsym(self, library: Any, name: bytes, /) -> Any: ...
    def dlerror(self) -> Any: ...

ffi: Any
lib: _Lib
