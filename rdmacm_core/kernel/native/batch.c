/* Work requests are chained on the stack, a batch at a time, and go to the provider. */
#include "kernel.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* No region has this key, and unlike 0 it means nothing special to an iWARP adapter. */
enum { EMPTY_STAG = 1 };

static enum kernel_phase phase_of(const struct kernel_queue *queue)
{
    return __atomic_load_n(&queue->phase, __ATOMIC_SEQ_CST);
}

int batch_begin(struct batch *batch, struct kernel_queue *queue, bool sending)
{
    int error = guard_enter(&queue->guard);
    if (error)
        return error;
    batch->queue = queue;
    batch->ledger = sending ? &queue->sends : queue->srq ? NULL : &queue->receives;
    batch->sending = sending;
    batch->after_failure = phase_of(queue) == KERNEL_FAILED;
    batch->requests = batch->sges = batch->error = 0;
    if (sending && phase_of(queue) == KERNEL_UNCONNECTED)
        batch->error = -ENOTCONN;
    else if (batch->ledger && !batch->ledger->entries)
        batch->error = -EINVAL;
    return 0;
}

/* An empty READ sends its destination's key to the peer too, and must not give a real one away. */
static void key_if_empty(struct ibv_send_wr *wr)
{
    bool reads = wr->opcode == IBV_WR_RDMA_READ;
    if (!reads && wr->opcode != IBV_WR_RDMA_WRITE)
        return;
    for (int index = 0; index < wr->num_sge; index++)
        if (wr->sg_list[index].length)
            return;
    if (!wr->wr.rdma.rkey)
        wr->wr.rdma.rkey = EMPTY_STAG;
    if (reads)
        wr->sg_list[0] = (struct ibv_sge){.lkey = EMPTY_STAG};
}

/* Returns how many requests the provider took. */
static int hand_over(struct batch *batch)
{
    struct kernel_queue *queue = batch->queue;
    struct ibv_send_wr *bad_send = NULL;
    struct ibv_recv_wr *bad_recv = NULL;
    int result;

    for (int index = 0; batch->sending && queue->iwarp && index < batch->requests; index++)
        key_if_empty(&batch->send[index]);
    if (batch->sending)
        result = queue->context->ops.post_send(queue->qp, batch->send, &bad_send);
    else if (queue->srq)
        result = queue->context->ops.post_srq_recv(queue->srq, batch->recv, &bad_recv);
    else
        result = queue->context->ops.post_recv(queue->qp, batch->recv, &bad_recv);
    if (!result)
        return batch->requests;
    /* Providers differ: an errno of either sign, or -1. */
    batch->error = result == -1 ? -(errno ? errno : EIO) : -abs(result);
    return bad_send ? bad_send - batch->send : bad_recv ? bad_recv - batch->recv : 0;
}

/* cxgb4, erdma and mana refuse a post once the QP has failed, with the errno of a bad request. siw
 * gives ENOTCONN. An iWARP QP whose connection has ended may be in any state but RTS. */
static bool refused_for_failure(const struct kernel_queue *queue, int error)
{
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;

    if (error == -ENOTCONN || phase_of(queue) == KERNEL_FAILED)
        return true;
    if (error == -ENOMEM || queue->verbs->ibv_query_qp(queue->qp, &attr, IBV_QP_STATE, &init))
        return false;
    return attr.qp_state == IBV_QPS_ERR ||
           (queue->iwarp && phase_of(queue) == KERNEL_READY && attr.qp_state != IBV_QPS_RTS);
}

static void submit(struct batch *batch)
{
    if (batch->requests && !batch->error) {
        int taken = batch->after_failure ? 0 : hand_over(batch);
        if (batch->error && batch->ledger && refused_for_failure(batch->queue, batch->error)) {
            batch->after_failure = true;
            batch->error = 0;
        }
        if (batch->ledger)
            ledger_commit(batch->ledger, taken, batch->after_failure);
        /* If it failed while the provider was taking these, rxe needs telling once more. */
        if (batch->after_failure || phase_of(batch->queue) == KERNEL_FAILED)
            queue_fail(batch->queue, taken > 0);
    }
    batch->requests = batch->sges = 0;
}

int batch_finish(struct batch *batch)
{
    submit(batch);
    guard_leave(&batch->queue->guard);
    return batch->error;
}

/* Makes room for one more request, and returns its id for the provider. */
static uint64_t reserve(struct batch *batch, uint64_t wr_id, bool signaled, int sges)
{
    bool full = !batch->error && batch->ledger && !ledger_has_room(batch->ledger);
    if (full || batch->requests == KERNEL_BATCH || batch->sges + sges > 4 * KERNEL_MAX_SGE)
        submit(batch);
    if (full && !batch->error)
        batch->error = -ENOMEM;
    batch->sges += sges;
    return batch->ledger && !batch->error ? ledger_add(batch->ledger, wr_id, signaled) : wr_id;
}

struct ibv_send_wr *batch_add_send(struct batch *batch, int opcode, unsigned flags, uint64_t wr_id,
                                   int sges)
{
    uint64_t id = reserve(batch, wr_id, flags & IBV_SEND_SIGNALED, sges);
    struct ibv_send_wr *wr = &batch->send[batch->requests];
    *wr = (struct ibv_send_wr){.wr_id = id,
                               .sg_list = &batch->sge[batch->sges - sges],
                               .num_sge = sges,
                               .opcode = opcode,
                               .send_flags = flags};
    if (batch->requests++)
        wr[-1].next = wr;
    return wr;
}

void batch_add_inline(struct batch *batch, const void *data, size_t length, uint64_t wr_id,
                      bool signaled)
{
    struct kernel_queue *queue = batch->queue;
    bool fits = length <= queue->device_inline;
    /* With no inline room at all, an empty SEND is marked inline to no effect. */
    unsigned flags = (signaled ? IBV_SEND_SIGNALED : 0) | (fits ? IBV_SEND_INLINE : 0);
    if (!fits && queue->frees_early) /* Only the provider can say that the next slot is free. */
        submit(batch);
    struct ibv_send_wr *wr = batch_add_send(batch, IBV_WR_SEND, flags, wr_id, 1);
    if (fits || batch->error) {
        *wr->sg_list = (struct ibv_sge){(uintptr_t)data, length, 0};
        return;
    }
    char *slot = queue->ring + queue->sends.tail % queue->slots * queue->slot_size;
    *wr->sg_list =
        (struct ibv_sge){(uintptr_t)memcpy(slot, data, length), length, queue->ring_lkey};
}

struct ibv_recv_wr *batch_add_recv(struct batch *batch, uint64_t wr_id, int sges)
{
    uint64_t id = reserve(batch, wr_id, true, sges);
    struct ibv_recv_wr *wr = &batch->recv[batch->requests];
    *wr = (struct ibv_recv_wr){
        .wr_id = id, .sg_list = &batch->sge[batch->sges - sges], .num_sge = sges};
    if (batch->requests++)
        wr[-1].next = wr;
    return wr;
}
