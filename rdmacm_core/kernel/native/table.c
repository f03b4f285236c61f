/* The kernel backend as a Messenger sees it. The queue pair and its queue are that one's alone. */
#include "kernel.h"

#include <errno.h>

#include "../../verbs/native/verbs.h"

static int post_send(void *queue, const struct verbs_request *requests, int count)
{
    if (requests->inline_data)
        return kernel_send_inline(queue, requests->inline_data, requests->length, requests->id,
                                  requests->signaled);
    struct batch batch;
    int error = batch_begin(&batch, queue, true);
    if (error)
        return error;
    for (const struct verbs_request *request = requests; request < requests + count; request++) {
        bool would_lend = batch.queue->lends_unsignaled && request->opcode != VERBS_READ;
        unsigned flags = request->signaled || would_lend ? IBV_SEND_SIGNALED : 0;
        if (!(batch.queue->opcodes >> request->opcode & 1) && !batch.error)
            batch.error = -EOPNOTSUPP;
        struct ibv_send_wr *wr = batch_add_send(&batch, request->opcode, flags, request->id, 1);
        *wr->sg_list = (struct ibv_sge){request->address, request->length, request->lkey};
        wr->wr.rdma.remote_addr = request->remote_address;
        wr->wr.rdma.rkey = request->rkey;
    }
    return batch_finish(&batch);
}

static int post_recv(void *queue, uint64_t address, uint32_t size, uint32_t lkey, uint32_t count,
                     uint64_t id)
{
    return kernel_post_slots(queue, address, size, lkey, count, id);
}

static int poll_queue(void *cq, struct verbs_completion *completions, int most)
{
    struct ibv_wc taken[VERBS_BATCH];
    int count = kernel_cq_poll(cq, taken, most, false);

    for (int index = 0; index < count; index++) {
        const struct ibv_wc *wc = &taken[index];
        completions[index] =
            (struct verbs_completion){wc->wr_id, wc->status, wc->status ? 0 : wc->byte_len};
    }
    return count;
}

static void wake(void *cq)
{
    kernel_cq_wake(cq);
}

static int doorbell(void *cq)
{
    return ((struct kernel_cq *)cq)->doorbell;
}

/* The doorbell is also the descriptor that an event loop watches. */
static int arm(void *cq, bool for_loop)
{
    (void)for_loop;
    return cq_rearm(cq);
}

const void *kernel_verbs_table(void)
{
    static const struct verbs table = {
        .post_send = post_send,
        .post_recv = post_recv,
        .poll = poll_queue,
        .wait = cq_wait,
        .wake = wake,
        .doorbell = doorbell,
        .descriptor = doorbell,
        .arm = arm,
    };

    return &table;
}
