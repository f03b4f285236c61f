/* Shared by the C files of the kernel backend. */
#pragma once

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "abi.h"
#include "calls.h"

/* Takes the lock and returns 0, or returns why the object cannot be used. */
int guard_enter(struct kernel_guard *guard);
void guard_leave(struct kernel_guard *guard);

/* batch.c. Between `batch_begin` and `batch_finish` the queue's guard is held. Each `add` returns
 * a request to fill in, even once `error` is set and nothing more is posted. */

struct batch {
    struct kernel_queue *queue;
    struct kernel_ledger *ledger; /* NULL for a shared receive queue. */
    bool sending, after_failure;
    int requests, sges;
    int error;
    union {
        struct ibv_send_wr send[KERNEL_BATCH];
        struct ibv_recv_wr recv[KERNEL_BATCH];
    };
    struct ibv_sge sge[4 * KERNEL_MAX_SGE];
};

int batch_begin(struct batch *batch, struct kernel_queue *queue, bool sending);
struct ibv_send_wr *batch_add_send(struct batch *batch, int opcode, unsigned flags, uint64_t wr_id,
                                   int sges);
/* A SEND of at most `slot_size` bytes, which need only last until `batch_finish`. */
void batch_add_inline(struct batch *batch, const void *data, size_t length, uint64_t wr_id,
                      bool signaled);
struct ibv_recv_wr *batch_add_recv(struct batch *batch, uint64_t wr_id, int sges);
int batch_finish(struct batch *batch);

/* ledger.c. The first three need the queue's guard, and the others the completion queue's. */

bool ledger_has_room(struct kernel_ledger *ledger);
/* Returns the id that the provider gets in place of `wr_id`. */
uint64_t ledger_add(struct kernel_ledger *ledger, uint64_t wr_id, bool signaled);
/* Of the requests added since the last call, the provider has taken the first `taken`. The rest
 * are forgotten, or with `withhold` kept for us to flush. */
void ledger_commit(struct kernel_ledger *ledger, int taken, bool withhold);
/* Gives a completion its caller's id back. False if it is to be dropped. */
bool ledger_settle(struct kernel_cq *cq, struct ibv_wc *wc);
void ledger_note_debts(struct kernel_cq *cq);
/* Completes what the QPs that had stopped by `ledger_note_debts` still hold. */
int ledger_flush(struct kernel_cq *cq, struct ibv_wc *out, int most);

/* `kernel_queue_fail`, for a caller that holds the queue's guard. */
int queue_fail(struct kernel_queue *queue, bool again);

/* gpus.c. Call it between taking completions from the provider and passing them on. */
void gpus_flush(struct kernel_gpus *gpus);

/* poll.c. The first two need the completion queue's guard. */

void cq_ring(struct kernel_cq *cq);
void cq_keep_all(struct kernel_cq *cq);
/* Waits until there is something to poll, `wake` is called or the time is up. */
int cq_wait(void *cq, uint64_t duration, bool spin);
/* `kernel_cq_arm`, which also forgets a `wake` that nobody waited for. */
int cq_rearm(struct kernel_cq *cq);
