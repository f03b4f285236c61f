/* What Python calls; cffi reads this file too. Failures are negative errnos.
 *
 * Python owns the memory of these structs. `*_detach` cuts one off from its verbs object, under the
 * lock that every call takes, so a call that races with `close` gets -EBADF and not a stale
 * pointer. In a forked child every call on an inherited struct gives -ECHILD.
 */

enum kernel_phase { KERNEL_UNCONNECTED, KERNEL_READY, KERNEL_FAILED };

enum {
    KERNEL_MAX_SGE = 32,
    KERNEL_POSTED_LATE = 1 /* The result of a post that a failed QP took. */
};

struct kernel_guard {
    uint64_t _mutex[8];
    unsigned generation;
    bool attached;
};

/* A queue pair, or a shared receive queue. */
struct kernel_queue {
    struct kernel_guard guard;
    struct ibv_context *context;
    struct ibv_qp *qp;
    struct ibv_srq *srq;
    enum kernel_phase phase;
    bool datagrams;
    bool loses_late_posts; /* Once failed, the provider completes nothing: give -ESHUTDOWN. */
    unsigned opcodes;      /* A bit for each that may be posted. */
    uint32_t max_send_sge, max_read_sge, max_recv_sge;
    uint32_t device_inline;
    /* Longer inline sends are copied to this ring. It has more slots than the send queue can hold
     * requests, so a slot's last user has left the queue by the time it comes round again. */
    char *ring;
    uint32_t ring_lkey, slot_size, slots, next_slot;
};

struct kernel_cq {
    struct kernel_guard guard;
    const struct kernel_verbs_calls *verbs;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    int bell; /* An eventfd, for all that the completion channel cannot announce. */
    bool rung, woken, peeked;
    bool backlog;        /* Python holds completions of its own. */
    struct ibv_wc first; /* Verbs cannot peek, so `arm` takes one completion and keeps it here. */
    unsigned sleepers, misses, skips;
};

void kernel_attach(struct kernel_guard *guard);

void kernel_queue_detach(struct kernel_queue *queue);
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

/* Returns when no thread sleeps on the queue. The bell stays rung. */
void kernel_cq_detach(struct kernel_cq *cq);
int kernel_cq_poll(struct kernel_cq *cq, struct ibv_wc *out, int most, bool spin);
/* 0 after the time or a signal; -EINTR after `wake`; -EAGAIN for a backlog. */
int kernel_cq_sleep(struct kernel_cq *cq, struct ibv_wc *out, int most, double seconds);
int kernel_cq_arm(struct kernel_cq *cq);
int kernel_cq_wake(struct kernel_cq *cq);
void kernel_cq_set_backlog(struct kernel_cq *cq, bool backlog);

/* A failed `kernel_open` is explained by `dlerror`. */
void *kernel_open(const char *name);
void *dlsym(void *library, const char *name);
char *dlerror(void);
const char *kernel_file_of(void *symbol);
