/* Posting. Work requests are chained on the stack, a batch at a time, and go to the provider. */
#include "kernel.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH = 64, BATCH_SGES = 4 * KERNEL_MAX_SGE };

enum { OPCODE, FLAGS, WR_ID, IMMEDIATE, TARGET, KEY, OPERAND, SWAP, SEND_SGES, SEND_WORDS };
enum { RECV_ID, RECV_SGES, RECV_WORDS };
enum { ADDRESS, LENGTH, LKEY, SGE_WORDS };

struct batch {
    struct kernel_queue *queue;
    bool sending;
    int requests, sges;
    int error; /* Once it is set, nothing more is posted. */
    union {
        struct ibv_send_wr send[BATCH];
        struct ibv_recv_wr recv[BATCH];
    };
    struct ibv_sge sge[BATCH_SGES];
};

static int begin(struct batch *batch, struct kernel_queue *queue, bool sending)
{
    int error = guard_enter(&queue->guard);
    if (error)
        return error;
    batch->queue = queue;
    batch->sending = sending;
    batch->requests = batch->sges = batch->error = 0;
    if (sending && queue->phase == KERNEL_UNCONNECTED)
        batch->error = -ENOTCONN;
    if (queue->phase == KERNEL_FAILED && queue->loses_late_posts)
        batch->error = -ESHUTDOWN;
    return 0;
}

static void submit(struct batch *batch)
{
    struct kernel_queue *queue = batch->queue;
    struct ibv_send_wr *bad_send;
    struct ibv_recv_wr *bad_recv;
    int result;

    if (batch->requests && !batch->error) {
        if (batch->sending)
            result = queue->context->ops.post_send(queue->qp, batch->send, &bad_send);
        else if (queue->srq)
            result = queue->context->ops.post_srq_recv(queue->srq, batch->recv, &bad_recv);
        else
            result = queue->context->ops.post_recv(queue->qp, batch->recv, &bad_recv);
        /* Providers differ: an errno of either sign, or -1. */
        batch->error = result == -1 ? -(errno ? errno : EIO) : -abs(result);
        /* siw has queued them, and refused only the doorbell: the QP is about to flush them. */
        if (batch->error == -ENOTCONN && queue->loses_late_posts)
            batch->error = 0;
    }
    batch->requests = batch->sges = 0;
}

static int finish(struct batch *batch)
{
    submit(batch);
    bool late = batch->queue->phase == KERNEL_FAILED;
    guard_leave(&batch->queue->guard);
    return batch->error ? batch->error : late ? KERNEL_POSTED_LATE : 0;
}

static struct ibv_sge *reserve(struct batch *batch, int sges)
{
    if (batch->requests == BATCH || batch->sges + sges > BATCH_SGES)
        submit(batch);
    batch->sges += sges;
    return &batch->sge[batch->sges - sges];
}

static struct ibv_send_wr *add_send(struct batch *batch, int opcode, uint64_t wr_id, int sges)
{
    struct ibv_sge *list = reserve(batch, sges);
    struct ibv_send_wr *wr = &batch->send[batch->requests];
    *wr = (struct ibv_send_wr){.wr_id = wr_id, .sg_list = list, .num_sge = sges, .opcode = opcode};
    if (batch->requests++)
        wr[-1].next = wr;
    return wr;
}

static struct ibv_recv_wr *add_recv(struct batch *batch, uint64_t wr_id, int sges)
{
    struct ibv_sge *list = reserve(batch, sges);
    struct ibv_recv_wr *wr = &batch->recv[batch->requests];
    *wr = (struct ibv_recv_wr){.wr_id = wr_id, .sg_list = list, .num_sge = sges};
    if (batch->requests++)
        wr[-1].next = wr;
    return wr;
}

static int check_opcode(const struct kernel_queue *queue, uint64_t opcode)
{
    return opcode < 32 && queue->opcodes >> opcode & 1 ? 0 : -EOPNOTSUPP;
}

/* `list` starts with the number of SGEs. */
static int check_sges(const uint64_t *list, uint32_t most)
{
    if (*list > most)
        return -E2BIG;
    for (const uint64_t *sge = list + 1; sge < list + 1 + *list * SGE_WORDS; sge += SGE_WORDS)
        if ((sge[LENGTH] | sge[LKEY]) > UINT32_MAX)
            return -ERANGE;
    return 0;
}

/* An empty list leaves one empty SGE: siw refuses a receive without one, and misreads a READ. */
static void copy_sges(struct ibv_sge *to, const uint64_t *list)
{
    *to = (struct ibv_sge){0};
    for (const uint64_t *sge = list + 1; sge < list + 1 + *list * SGE_WORDS; sge += SGE_WORDS)
        *to++ = (struct ibv_sge){sge[ADDRESS], sge[LENGTH], sge[LKEY]};
}

static int at_least_one(uint64_t count)
{
    return count ? count : 1;
}

static int check_sends(const struct kernel_queue *queue, const uint64_t *words, size_t requests)
{
    for (; requests--; words += SEND_WORDS + words[SEND_SGES] * SGE_WORDS) {
        uint32_t most =
            words[OPCODE] == IBV_WR_RDMA_READ ? queue->max_read_sge : queue->max_send_sge;
        int error = check_opcode(queue, words[OPCODE]);
        if (error || (error = check_sges(words + SEND_SGES, most)))
            return error;
        if ((words[IMMEDIATE] | words[KEY]) > UINT32_MAX)
            return -ERANGE;
    }
    return 0;
}

static void set_target(struct ibv_send_wr *wr, const uint64_t *words, bool datagram)
{
    if (datagram) {
        wr->wr.ud.ah = (struct ibv_ah *)(uintptr_t)words[TARGET];
        wr->wr.ud.remote_qpn = words[KEY];
        wr->wr.ud.remote_qkey = words[OPERAND];
    } else if (wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ||
               wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        wr->wr.atomic.remote_addr = words[TARGET];
        wr->wr.atomic.rkey = words[KEY];
        wr->wr.atomic.compare_add = words[OPERAND];
        wr->wr.atomic.swap = words[SWAP];
    } else {
        wr->wr.rdma.remote_addr = words[TARGET];
        wr->wr.rdma.rkey = words[KEY];
    }
}

int kernel_post_send(struct kernel_queue *queue, const uint64_t *words, size_t requests)
{
    struct batch batch;
    int error = begin(&batch, queue, true);
    if (error)
        return error;
    if ((error = check_sends(queue, words, requests)))
        batch.error = error;
    for (; requests-- && !batch.error; words += SEND_WORDS + words[SEND_SGES] * SGE_WORDS) {
        struct ibv_send_wr *wr =
            add_send(&batch, words[OPCODE], words[WR_ID], at_least_one(words[SEND_SGES]));
        wr->send_flags = words[FLAGS];
        wr->imm_data = htonl(words[IMMEDIATE]);
        set_target(wr, words, queue->datagrams);
        copy_sges(wr->sg_list, words + SEND_SGES);
    }
    return finish(&batch);
}

static int check_recvs(const struct kernel_queue *queue, const uint64_t *words, size_t requests)
{
    int error = 0;
    for (; requests-- && !error; words += RECV_WORDS + words[RECV_SGES] * SGE_WORDS)
        error = check_sges(words + RECV_SGES, queue->max_recv_sge);
    return error;
}

int kernel_post_recv(struct kernel_queue *queue, const uint64_t *words, size_t requests)
{
    struct batch batch;
    int error = begin(&batch, queue, false);
    if (error)
        return error;
    if ((error = check_recvs(queue, words, requests)))
        batch.error = error;
    for (; requests-- && !batch.error; words += RECV_WORDS + words[RECV_SGES] * SGE_WORDS) {
        struct ibv_recv_wr *wr = add_recv(&batch, words[RECV_ID], at_least_one(words[RECV_SGES]));
        copy_sges(wr->sg_list, words + RECV_SGES);
    }
    return finish(&batch);
}

int kernel_send_inline(struct kernel_queue *queue, const char *data, size_t length, uint64_t wr_id,
                       bool signaled)
{
    if (queue->datagrams)
        return -EDESTADDRREQ;
    if (length > queue->slot_size)
        return -EMSGSIZE;
    struct batch batch;
    int error = begin(&batch, queue, true);
    if (error)
        return error;
    struct ibv_send_wr *wr = add_send(&batch, IBV_WR_SEND, wr_id, 1);
    wr->send_flags = signaled ? IBV_SEND_SIGNALED : 0;
    if (length <= queue->device_inline) {
        wr->send_flags |= IBV_SEND_INLINE;
        *wr->sg_list = (struct ibv_sge){(uintptr_t)data, length, 0};
        return finish(&batch);
    }
    char *slot = queue->ring + (size_t)queue->next_slot * queue->slot_size;
    *wr->sg_list =
        (struct ibv_sge){(uintptr_t)memcpy(slot, data, length), length, queue->ring_lkey};
    submit(&batch);
    if (!batch.error)
        queue->next_slot = (queue->next_slot + 1) % queue->slots;
    return finish(&batch);
}

int kernel_post_spans(struct kernel_queue *queue, int opcode, uint64_t local, uint32_t lkey,
                      uint64_t remote, uint32_t rkey, const int64_t *spans, size_t count,
                      uint64_t wr_id)
{
    struct batch batch;
    int error = begin(&batch, queue, true);
    if (error)
        return error;
    if ((error = check_opcode(queue, opcode)))
        batch.error = error;
    for (; count-- && !batch.error; spans += 3) {
        struct ibv_send_wr *wr = add_send(&batch, opcode, wr_id, 1);
        *wr->sg_list = (struct ibv_sge){local + spans[0], spans[2], lkey};
        wr->send_flags = count ? 0 : IBV_SEND_SIGNALED;
        wr->wr.rdma.remote_addr = remote + spans[1];
        wr->wr.rdma.rkey = rkey;
    }
    return finish(&batch);
}

int kernel_post_slots(struct kernel_queue *queue, uint64_t address, uint32_t size, uint32_t lkey,
                      size_t count, uint64_t wr_id)
{
    struct batch batch;
    int error = begin(&batch, queue, false);
    if (error)
        return error;
    for (; count-- && !batch.error; address += size)
        *add_recv(&batch, wr_id++, 1)->sg_list = (struct ibv_sge){address, size, lkey};
    return finish(&batch);
}

void kernel_queue_detach(struct kernel_queue *queue)
{
    if (!guard_enter(&queue->guard)) {
        queue->guard.attached = false;
        guard_leave(&queue->guard);
    }
}
