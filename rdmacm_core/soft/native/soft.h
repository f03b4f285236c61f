/* What a soft engine sees of the core: queues, regions and being driven. No wire format is here.
 *
 * An engine embeds a soft_engine, and reaches the core only through the soft_api table, which
 * Python hands it. The core calls an engine's ops with engine->lock held, from a waiting caller or
 * from the progress thread. An engine's own entry points bracket their work with enter and leave.
 * Nothing here blocks or calls Python.
 *
 * Lock order: engine, then domain, then completion or shared receive queue.
 *
 * An engine is built against the header of the core that it runs on: SOFT_ABI_VERSION rises with
 * every change to a layout. It meets the opcodes and flags that have a capability named beside them
 * only if its device declares that capability.
 */
#ifndef RDMACM_SOFT_H
#define RDMACM_SOFT_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#define SOFT_ABI_VERSION 2
#define SOFT_MAX_SGE 16

/* These enums have the values of libibverbs. */
enum soft_access {
    SOFT_LOCAL_READ = 0,
    SOFT_LOCAL_WRITE = 1,
    SOFT_REMOTE_WRITE = 2,
    SOFT_REMOTE_READ = 4,
    SOFT_REMOTE_ATOMIC = 8,
    SOFT_MW_BIND = 16,
};

enum soft_opcode {
    SOFT_WRITE,
    SOFT_WRITE_WITH_IMM,
    SOFT_SEND,
    SOFT_SEND_WITH_IMM,
    SOFT_READ,
    SOFT_COMPARE_AND_SWAP,
    SOFT_FETCH_AND_ADD,
    SOFT_LOCAL_INV,     /* memory_windows: see execute_local */
    SOFT_BIND_MW,       /* likewise */
    SOFT_SEND_WITH_INV, /* send_with_invalidate: the peer's key is in rkey */
};

enum soft_wc_opcode { SOFT_WC_RECV = 128, SOFT_WC_RECV_WRITE_WITH_IMM = 129 };

enum soft_status {
    SOFT_SUCCESS = 0,
    SOFT_LOC_LEN_ERR = 1,
    SOFT_LOC_QP_OP_ERR = 2,
    SOFT_LOC_PROT_ERR = 4,
    SOFT_WR_FLUSH_ERR = 5,
    SOFT_MW_BIND_ERR = 6,
    SOFT_BAD_RESP_ERR = 7,
    SOFT_REM_INV_REQ_ERR = 9,
    SOFT_REM_ACCESS_ERR = 10,
    SOFT_REM_OP_ERR = 11,
    SOFT_RETRY_EXC_ERR = 12,
    SOFT_RNR_RETRY_EXC_ERR = 13,
    SOFT_GENERAL_ERR = 21,
};

enum soft_qp_state { SOFT_RESET, SOFT_INIT, SOFT_RTR, SOFT_RTS, SOFT_ERR = 6 };

enum soft_async_event {
    SOFT_QP_FATAL = 1,
    SOFT_QP_REQ_ERR = 2,
    SOFT_QP_ACCESS_ERR = 3,
    SOFT_COMM_EST = 4,
    SOFT_PATH_MIG = 6,
    SOFT_SRQ_LIMIT_REACHED = 15,   /* raised by the core */
    SOFT_QP_LAST_WQE_REACHED = 16, /* likewise */
};

/* The rest are our own. */
enum soft_wr_flags { SOFT_FENCE = 1, SOFT_SIGNALED = 2, SOFT_SOLICITED = 4 /* solicited_events */ };
enum soft_wc_flags {
    SOFT_WC_GRH = 1,
    SOFT_WC_WITH_IMM = 2,
    SOFT_WC_WITH_INV = 8,        /* imm_data holds the key that was invalidated */
    SOFT_WC_SOLICITED = 1 << 16, /* the message asked for an event */
};
enum soft_fault { SOFT_FAULT_NONE, SOFT_FAULT_KEY, SOFT_FAULT_BOUNDS, SOFT_FAULT_ACCESS };
enum soft_link { SOFT_LINK_IP, SOFT_LINK_INFINIBAND };

struct soft_sge {
    uint64_t address;
    uint32_t length, lkey;
};

/* A posted send or receive. Reach its bytes through map, which also knows inline data. */
struct soft_wr {
    uint64_t wr_id, remote_address, compare_add, swap;
    uint32_t opcode, flags, rkey, imm_data, remote_qpn, remote_qkey;
    uint32_t length, num_sge;
    uint8_t destination[32]; /* SoftAddressHandle.packed, whose layout is the engine's */
    uint32_t scratch[4];     /* the engine's own; zero when posted */
    void *inline_data;
    struct soft_sge sge[];
};

/* Whether a request sends nothing, and is for execute_local. */
static inline bool soft_is_local(const struct soft_wr *wr)
{
    return wr->opcode == SOFT_LOCAL_INV || wr->opcode == SOFT_BIND_MW;
}

struct soft_wc {
    uint64_t wr_id;
    uint32_t status, opcode, byte_len, qp_num, flags, imm_data, src_qp;
    uint16_t slid;
    uint8_t sl, pkey_index;
};

/* Requests head to tail - 1 are outstanding. The indices never wrap. */
struct soft_queue {
    char *entries;
    uint32_t stride, capacity, max_sge;
    uint64_t head, tail;
};

static inline struct soft_wr *soft_queue_at(const struct soft_queue *queue, uint64_t index)
{
    return (struct soft_wr *)(queue->entries + index % queue->capacity * queue->stride);
}

struct soft_pd;
struct soft_cq;
struct soft_srq;
struct soft_engine;

/* Guarded by engine->lock. An engine writes only context and state, and never SOFT_ERR. */
struct soft_qp {
    struct soft_engine *engine;
    void *context;
    struct soft_pd *pd;
    uint32_t qp_num, state;
    struct soft_queue sq;

    /* The core's own. */
    struct soft_queue rq;
    struct soft_cq *send_cq, *recv_cq;
    struct soft_srq *srq;
    struct soft_wr *claimed, *srq_copy;
    uint64_t serial;
    bool closed, corked;
};

struct soft_engine_ops {
    /* Do a bounded amount of work without waiting, and say whether there was any. Work that is
     * left must keep the descriptor ready. woken is false while a caller spins, and true when the
     * descriptor was seen ready: only then need an engine look at its rarely used sources. */
    bool (*progress)(struct soft_engine *engine, bool woken);
    /* Requests were added to qp->sq, and the QP is in RTS. */
    void (*transmit)(struct soft_engine *engine, struct soft_qp *qp);
    /* The user moves the QP to the error state: forget its requests. The core flushes them. */
    void (*stop)(struct soft_engine *engine, struct soft_qp *qp);
    /* The QP, already in the error state, is closed: drop every pointer to it. */
    void (*detach)(struct soft_engine *engine, struct soft_qp *qp);
    /* The last reference is gone: free the engine. Called without the lock. */
    void (*release)(struct soft_engine *engine);
};

struct soft_engine {
    bool wants_write; /* set by the engine while it waits for its descriptor to take more */

    /* The core's own. */
    const struct soft_engine_ops *ops;
    pthread_mutex_t lock;
    atomic_int references;
    bool shared, parked;
    atomic_int waiting; /* for the lock */
    int fd, followers;
    uint32_t armed_events, sleeper_events;
    uint64_t driven_at;
    struct soft_cq *sleeper, *watchers[2];
    struct soft_engine *next_parked;
};

struct soft_api {
    uint32_t version; /* an engine refuses a table that is not SOFT_ABI_VERSION */

    /* Start with one reference, the creator's; each QP holds another. A shared engine serves many
     * connections through one descriptor, and so is kept out of completion queues' descriptors. */
    void (*engine_init)(struct soft_engine *engine, const struct soft_engine_ops *ops, bool shared);
    void (*engine_put)(struct soft_engine *engine);
    void (*enter)(struct soft_engine *engine);
    void (*leave)(struct soft_engine *engine);
    /* With the lock: have progress called when fd is ready, or with -1 no longer, which must come
     * before closing it and before the last put. Several sources, or a timerfd, go in an epoll
     * descriptor of the engine's own. Returns 0 or an errno. A forked child loses its copy of fd.
     */
    int (*engine_watch)(struct soft_engine *engine, int fd);
    /* Have a forked child lose its copy of a further descriptor; undo it before closing that. */
    void (*keep_from_children)(int fd, bool keep);

    /* Pointers from resolve and map are valid only between these two, which do not nest. */
    void (*pd_hold)(struct soft_pd *pd);
    void (*pd_release)(struct soft_pd *pd);
    /* Check a key, range and permission. Zero bytes always pass, whatever the key. With memory
     * NULL it only checks, and the range does not count as written. */
    enum soft_fault (*resolve)(struct soft_pd *pd, uint32_t key, uint64_t address, uint64_t length,
                               enum soft_access access, void **memory);
    /* Fill up to SOFT_MAX_SGE iovecs with bytes offset to offset + length - 1 of a request.
     * Returns how many, or -1 if the range, a key or a permission is bad. */
    int (*map)(struct soft_pd *pd, const struct soft_wr *wr, uint32_t offset, uint32_t length,
               enum soft_access access, struct iovec *pieces);

    /* Retire the oldest send request. */
    void (*complete_send)(struct soft_qp *qp, enum soft_status status);
    /* The receive for the message now arriving, from the SRQ if there is one, or NULL if none is
     * posted. It is the same until complete_recv, which fills in wr_id and qp_num. */
    struct soft_wr *(*claim_recv)(struct soft_qp *qp);
    void (*complete_recv)(struct soft_qp *qp, struct soft_wc *wc);
    /* Move to the error state and flush. It does not call ops->stop. */
    void (*qp_fail)(struct soft_qp *qp);
    /* Have the service call SoftQueuePair.on_event(code, detail). The codes are the engine's. Each
     * takes memory until it is served, so a peer must not be able to cause them without limit. */
    void (*qp_event)(struct soft_qp *qp, uint32_t code, uint32_t detail);

    uint64_t (*now)(void); /* CLOCK_MONOTONIC in nanoseconds */
    /* RDMACM_TRACE. A packet starts at its IP header or LRH, and has at most 64 pieces. */
    bool (*tracing)(void);
    void (*trace)(enum soft_link link, const struct iovec *pieces, int count);

    /* With the lock: a caller that drove the engine has gone, so the progress thread must take
     * over now, and not in a few milliseconds. */
    void (*hand_back)(struct soft_engine *engine);

    /* memory_windows. As resolve, for a key that the QP's peer sent: it knows windows too. */
    enum soft_fault (*resolve_remote)(struct soft_qp *qp, uint32_t key, uint64_t address,
                                      uint64_t length, enum soft_access access, void **memory);
    /* Carry out a local request when its turn to be sent comes, outside pd_hold. Retire it in
     * order, with the status returned. Once it has succeeded, a second call does nothing. */
    enum soft_status (*execute_local)(struct soft_qp *qp, struct soft_wr *wr);
    /* Invalidate a key for the peer, outside pd_hold, after placing its SEND and before completing
     * it. FAULT_KEY: it is no key. FAULT_ACCESS: it is a region's, or another QP's window's. */
    enum soft_fault (*invalidate)(struct soft_qp *qp, uint32_t key);

    /* async_events. Report what no completion does, such as the peer's request that broke the QP.
     * The limit on qp_event holds here too. */
    void (*async_event)(struct soft_qp *qp, enum soft_async_event event);
};

#endif
