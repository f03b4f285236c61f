/* The ways to post that Python has. Each checks its requests and adds them to a batch. */
#include "kernel.h"

#include <arpa/inet.h>
#include <errno.h>

enum { OPCODE, FLAGS, WR_ID, IMMEDIATE, TARGET, KEY, OPERAND, SWAP, SEND_SGES, SEND_WORDS };
enum { RECV_ID, RECV_SGES, RECV_WORDS };
enum { ADDRESS, LENGTH, LKEY, SGE_WORDS };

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
    int error = batch_begin(&batch, queue, true);
    if (error)
        return error;
    if ((error = check_sends(queue, words, requests)))
        batch.error = error;
    for (; requests-- && !batch.error; words += SEND_WORDS + words[SEND_SGES] * SGE_WORDS) {
        struct ibv_send_wr *wr = batch_add_send(&batch, words[OPCODE], words[FLAGS], words[WR_ID],
                                                at_least_one(words[SEND_SGES]));
        bool invalidates = wr->opcode == IBV_WR_LOCAL_INV || wr->opcode == IBV_WR_SEND_WITH_INV;
        wr->imm_data = invalidates ? words[KEY] : htonl(words[IMMEDIATE]); /* They share a field. */
        set_target(wr, words, queue->datagrams);
        copy_sges(wr->sg_list, words + SEND_SGES);
    }
    return batch_finish(&batch);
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
    int error = batch_begin(&batch, queue, false);
    if (error)
        return error;
    if ((error = check_recvs(queue, words, requests)))
        batch.error = error;
    for (; requests-- && !batch.error; words += RECV_WORDS + words[RECV_SGES] * SGE_WORDS) {
        struct ibv_recv_wr *wr =
            batch_add_recv(&batch, words[RECV_ID], at_least_one(words[RECV_SGES]));
        copy_sges(wr->sg_list, words + RECV_SGES);
    }
    return batch_finish(&batch);
}

int kernel_send_inline(struct kernel_queue *queue, const char *data, size_t length, uint64_t wr_id,
                       bool signaled)
{
    if (queue->datagrams)
        return -EDESTADDRREQ;
    if (length > queue->slot_size)
        return -EMSGSIZE;
    struct batch batch;
    int error = batch_begin(&batch, queue, true);
    if (error)
        return error;
    batch_add_inline(&batch, data, length, wr_id, signaled);
    return batch_finish(&batch);
}

int kernel_post_spans(struct kernel_queue *queue, int opcode, uint64_t local, uint32_t lkey,
                      uint64_t remote, uint32_t rkey, const int64_t *spans, size_t count,
                      uint64_t wr_id)
{
    struct batch batch;
    int error = batch_begin(&batch, queue, true);
    if (error)
        return error;
    if ((error = check_opcode(queue, opcode)))
        batch.error = error;
    for (; count-- && !batch.error; spans += 3) {
        struct ibv_send_wr *wr =
            batch_add_send(&batch, opcode, count ? 0 : IBV_SEND_SIGNALED, wr_id, 1);
        *wr->sg_list = (struct ibv_sge){local + spans[0], spans[2], lkey};
        wr->wr.rdma.remote_addr = remote + spans[1];
        wr->wr.rdma.rkey = rkey;
    }
    return batch_finish(&batch);
}

int kernel_post_slots(struct kernel_queue *queue, uint64_t address, uint32_t size, uint32_t lkey,
                      size_t count, uint64_t wr_id)
{
    struct batch batch;
    int error = batch_begin(&batch, queue, false);
    if (error)
        return error;
    for (; count-- && !batch.error; address += size)
        *batch_add_recv(&batch, wr_id++, 1)->sg_list = (struct ibv_sge){address, size, lkey};
    return batch_finish(&batch);
}

int kernel_post_bind(struct kernel_queue *queue, struct ibv_mw *window, uint32_t rkey,
                     struct ibv_mr *region, uint64_t address, uint64_t length, unsigned access,
                     uint64_t wr_id, bool signaled)
{
    if (queue->datagrams)
        return -EOPNOTSUPP;
    struct batch batch;
    int error = batch_begin(&batch, queue, true);
    if (error)
        return error;
    struct ibv_send_wr *wr =
        batch_add_send(&batch, IBV_WR_BIND_MW, signaled ? IBV_SEND_SIGNALED : 0, wr_id, 0);
    wr->bind_mw = (__typeof__(wr->bind_mw)){window, rkey, {region, address, length, access}};
    return batch_finish(&batch);
}
