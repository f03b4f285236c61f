/* What Python calls; cffi reads this file too. Failures are negative errnos.
 *
 * Python owns the memory of these structs. `*_detach` cuts one off from its verbs object, under the
 * lock that every call takes, so a call that races with `close` gets -EBADF and not a stale
 * pointer. In a forked child every call on an inherited struct gives -ECHILD.
 */

enum kernel_phase { KERNEL_UNCONNECTED, KERNEL_READY, KERNEL_FAILED };

enum { KERNEL_MAX_SGE = 32, KERNEL_BATCH = 64, KERNEL_MAX_GPUS = 64 };

struct kernel_guard {
    uint64_t _mutex[8];
    unsigned generation;
    bool attached;
};

/* The requests of one send or receive queue that have not yet completed. See ledger.c. */
struct kernel_ledger {
    struct kernel_queue *queue;
    struct kernel_cq *cq;
    struct ledger_entry *entries;
    uint32_t limit, mask, slot;
    bool in_debt;
    uint64_t head, confirmed; /* The poller's: the oldest open request, and the latest completed. */
    uint64_t tail, committed; /* The poster's: those written, and those whose post has returned. */
};

/* A queue pair, or a shared receive queue. */
struct kernel_queue {
    struct kernel_guard guard;
    const struct kernel_verbs_calls *verbs;
    struct ibv_context *context;
    struct ibv_qp *qp;
    struct ibv_srq *srq;
    enum kernel_phase phase;
    bool stopped;     /* It has failed, and the device has been told to leave its memory alone. */
    int first_status; /* Of the first request that failed and was not just flushed. */
    bool datagrams, iwarp;
    bool flushes_itself;   /* The provider completes whatever it has taken. */
    bool frees_early;      /* It reuses a request's place without waiting for a poll. */
    bool lends_unsignaled; /* TCP gets the pages of such a request, and not a copy. */
    unsigned opcodes;      /* A bit for each that may be posted. */
    uint32_t max_send_sge, max_read_sge, max_recv_sge;
    uint32_t device_inline;
    /* Longer inline sends are copied to this ring. It has more slots than there can be requests
     * in the send queue, so a slot's last user has left by the time it comes round again. */
    char *ring;
    uint32_t ring_lkey, slot_size, slots;
    struct kernel_ledger sends, receives;
};

/* A GPU that must be told to flush what an adapter has written. See gpus.c. */
struct kernel_gpu {
    void *context;
    int (*push)(void *context);
    int (*flush)(int target, int scope);
    int (*pop)(void **context);
    size_t regions;
};

/* Those that have writable regions on one device. */
struct kernel_gpus {
    struct kernel_guard guard;
    unsigned count;
    struct kernel_gpu each[KERNEL_MAX_GPUS];
};

struct kernel_cq {
    struct kernel_guard guard;
    const struct kernel_verbs_calls *verbs;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct kernel_gpus *gpus;
    int bell;     /* An eventfd, for all that the completion channel cannot announce. */
    int doorbell; /* An epoll of both, once somebody has asked for it. */
    bool rung, woken;
    bool owes;       /* The ledger of a failed QP may hold requests to flush. */
    bool serves_srq; /* Some of its completions are in no ledger. */
    struct kernel_ledger **ledgers;
    uint32_t ledger_slots;
    /* Completions that were taken from the provider early, since verbs cannot peek. */
    struct ibv_wc *kept;
    uint32_t kept_first, kept_end, kept_room;
    unsigned sleepers, misses, skips;
};

void kernel_attach(struct kernel_guard *guard);

/* For a QP, whose ledgers have their `cq` and `limit`. One with no `cq` stays unused. */
int kernel_queue_open_ledgers(struct kernel_queue *queue);
/* Lets sends be posted, unless the QP has failed. */
void kernel_queue_start(struct kernel_queue *queue);
/* The QP's completions can still be polled afterwards. */
void kernel_queue_detach(struct kernel_queue *queue);
/* Moves a QP to the error state. Its requests then complete as flushed, later ones too. */
int kernel_queue_fail(struct kernel_queue *queue);
/* Forgets the requests and the failure of a QP that has been moved to RESET. */
void kernel_queue_reset(struct kernel_queue *queue);
/* Each request is: opcode, flags, wr_id, immediate, remote address or AH, rkey or QP number,
 * compare or Q_Key, swap, the number of SGEs, and then address, length and lkey of each. */
int kernel_post_send(struct kernel_queue *queue, const uint64_t *words, size_t requests);
/* Each request is: wr_id, the number of SGEs, and the SGEs. */
int kernel_post_recv(struct kernel_queue *queue, const uint64_t *words, size_t requests);
int kernel_send_inline(struct kernel_queue *queue, const char *data, size_t length, uint64_t wr_id,
                       bool signaled);
int kernel_post_spans(struct kernel_queue *queue, int opcode, uint64_t local, uint32_t lkey,
                      uint64_t remote, uint32_t rkey, const int64_t *spans, size_t count,
                      uint64_t wr_id);
int kernel_post_slots(struct kernel_queue *queue, uint64_t address, uint32_t size, uint32_t lkey,
                      size_t count, uint64_t wr_id);
int kernel_post_bind(struct kernel_queue *queue, struct ibv_mw *window, uint32_t rkey,
                     struct ibv_mr *region, uint64_t address, uint64_t length, unsigned access,
                     uint64_t wr_id, bool signaled);

/* Returns when no thread sleeps on the queue. The bell stays rung. */
void kernel_cq_detach(struct kernel_cq *cq);
int kernel_cq_poll(struct kernel_cq *cq, struct ibv_wc *out, int most, bool spin);
/* 0 after the time or a signal; -EINTR after `wake`. */
int kernel_cq_sleep(struct kernel_cq *cq, struct ibv_wc *out, int most, double seconds);
int kernel_cq_arm(struct kernel_cq *cq);
int kernel_cq_arm_solicited(struct kernel_cq *cq);
int kernel_cq_wake(struct kernel_cq *cq);

/* One call of each for every region. */
int kernel_gpus_add(struct kernel_gpus *gpus, const struct kernel_gpu *added);
void kernel_gpus_remove(struct kernel_gpus *gpus, void *context);

/* The `struct verbs` of verbs/native/verbs.h. */
const void *kernel_verbs_table(void);

/* A failed `kernel_open` is explained by `dlerror`. */
void *kernel_open(const char *name);
void *dlsym(void *library, const char *name);
char *dlerror(void);
const char *kernel_file_of(void *symbol);
/* memfd_create, which conda-forge's Python lacks. */
int kernel_memory_file(const char *name);
