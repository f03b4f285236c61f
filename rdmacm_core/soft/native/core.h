/* What the files of the core share with each other and not with engines. */
#ifndef RDMACM_SOFT_CORE_H
#define RDMACM_SOFT_CORE_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include "soft.h"

#include "calls.h"

/* The head of each object that Python holds. */
struct handle {
    atomic_int references;
    unsigned generation;
};

/* Rises in a forked child, where inherited objects' locks may be held by threads that are gone. */
extern unsigned soft_generation;

static inline void handle_init(struct handle *handle)
{
    atomic_init(&handle->references, 1);
    handle->generation = soft_generation;
}

static inline bool handle_usable(const void *handle)
{
    return handle && ((const struct handle *)handle)->generation == soft_generation;
}

static inline void *handle_get(void *handle)
{
    atomic_fetch_add(&((struct handle *)handle)->references, 1);
    return handle;
}

/* True if that was the last reference. */
static inline bool handle_put(void *handle)
{
    return handle_usable(handle) &&
           atomic_fetch_sub(&((struct handle *)handle)->references, 1) == 1;
}

struct soft_batch {
    struct soft_wc completions[64];
    uint8_t count;
};

/* domain.c */
void pd_hold(struct soft_pd *pd);
void pd_release(struct soft_pd *pd);
enum soft_fault pd_resolve(struct soft_pd *pd, uint32_t key, uint64_t address, uint64_t length,
                           enum soft_access access, void **memory);
int pd_map(struct soft_pd *pd, const struct soft_wr *wr, uint32_t offset, uint32_t length,
           enum soft_access access, struct iovec *pieces);
enum soft_fault pd_resolve_remote(struct soft_qp *qp, uint32_t key, uint64_t address,
                                  uint64_t length, enum soft_access access, void **memory);
enum soft_status pd_execute_local(struct soft_qp *qp, struct soft_wr *wr);
enum soft_fault pd_invalidate_remote(struct soft_qp *qp, uint32_t key);

/* cq.c */
void cq_push(struct soft_cq *cq, const struct soft_wc *wc);
void cq_adopt(struct soft_cq *cq, struct soft_engine *engine);
void cq_disown(struct soft_cq *cq, struct soft_engine *engine);
void cq_nudge(struct soft_cq *cq);
int cq_epoll(const struct soft_cq *cq);
/* For a Messenger, whose table in verbs.h says what these do. Asking for the doorbell quiets it. */
int cq_wait(void *cq, uint64_t nanoseconds, bool spin);
bool cq_is_empty(const struct soft_cq *cq);
int cq_take(struct soft_cq *cq, struct soft_batch *batch, int most);
int cq_doorbell(void *cq);
void cq_attend(void *cq, bool present);
void cq_hand_back(void *cq);

/* qp.c */
void qp_complete_send(struct soft_qp *qp, enum soft_status status);
struct soft_wr *qp_claim_recv(struct soft_qp *qp);
void qp_complete_recv(struct soft_qp *qp, struct soft_wc *wc);
void qp_fail(struct soft_qp *qp);

/* engine.c. From engine_watch on, the engine's lock is held. */
uint64_t monotonic_ns(void);
void engine_init(struct soft_engine *engine, const struct soft_engine_ops *ops, bool shared);
void engine_get(struct soft_engine *engine);
void engine_put(struct soft_engine *engine);
void engine_enter(struct soft_engine *engine);
void engine_leave(struct soft_engine *engine);
int engine_watch(struct soft_engine *engine, int fd);
uint32_t engine_events(const struct soft_engine *engine);
void engine_arm(struct soft_engine *engine);
void engine_hand_back(struct soft_engine *engine);
bool engine_add_watcher(struct soft_engine *engine, struct soft_cq *cq);
void engine_remove_watcher(struct soft_engine *engine, struct soft_cq *cq);

/* progress.c */
int progress_add(struct soft_engine *engine, int fd);
void progress_remove(int fd);
void progress_arm(int fd, uint32_t events);
void progress_lease_from(struct soft_engine *engine, uint64_t now);
void progress_renew_lease(struct soft_engine *engine);
bool progress_remind(struct soft_engine *engine);
void progress_give_way(const struct soft_engine *engine);
void progress_keep_from_children(int fd, bool keep);
void progress_init(void);

/* events.c, trace.c */
void events_raise(struct soft_qp *qp, uint32_t code, uint32_t detail);
void events_notify(uint64_t serial, uint32_t code, uint32_t detail);
void events_raise_async(uint64_t serial, enum soft_async_event event);
void events_raise_for_qp(struct soft_qp *qp, enum soft_async_event event);
void events_after_fork(void);
bool trace_enabled(void);
void trace_write(enum soft_link link, const struct iovec *pieces, int count);

/* table.c: the struct verbs of a Messenger. */
const void *soft_verbs_table(void);

#endif
