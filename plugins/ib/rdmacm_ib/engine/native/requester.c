/* The RC requester's sending half: work requests become packets, as far as the window allows.
 * acks.c has the other half.
 *
 * Nothing holds back a READ's response, so a long READ is asked for in chunks that fit the window.
 * Chunks start at fixed places, because a repeated request must lie within its original.
 */
#include "engine.h"

#define MAX_WINDOW 256
#define FIRST_WINDOW 64
#define MAX_READ_CHUNK 60
/* With a shorter timeout than this there is no time to wait for an ACK that we did not ask for. */
#define PATIENT_TIMEOUT (100 * MILLISECOND)

void ib_requester_start(struct ib_qp *qp, uint32_t psn)
{
    struct requester *r = &qp->requester;
    r->head_psn = r->unacked = r->next = r->unsent = r->index_psn = r->asked_psn = psn;
    r->index = r->asked_index = qp->core->sq.head;
    /* The kernel charges a socket about twice a packet's size for it. */
    uint32_t room = qp->adapter->link ? qp->adapter->link->buffer_size / (2 * qp->mtu + 256) : 0;
    r->threshold = r->max_window = LESSER(GREATER(room, 4), MAX_WINDOW);
    r->window = LESSER(r->max_window, FIRST_WINDOW);
    r->read_chunk = LESSER(r->max_window / 2, MAX_READ_CHUNK);
}

/* Carry on from a PSN between unacked and unsent. */
void ib_requester_seek(struct ib_qp *qp, uint32_t psn)
{
    struct requester *r = &qp->requester;
    const struct soft_queue *sq = &qp->core->sq;
    r->next = r->asked_psn = psn;
    r->index_psn = r->head_psn;
    for (r->index = sq->head; r->index < sq->tail; r->index++) {
        uint32_t packets = packets_in(qp, soft_queue_at(sq, r->index)->length);
        if (psn - r->index_psn < packets)
            break;
        r->index_psn += packets;
    }
    r->timed_at = 0; /* an ACK could now be for either copy */
}

/* End the oldest work request with an error, and the QP with it. */
void ib_requester_fail(struct ib_qp *qp, enum soft_status status, const char *why)
{
    qp->adapter->core->complete_send(qp->core, status);
    ib_qp_fail(qp, why);
}

/* Completions keep their order, so a faulty request waits until it is the oldest. Returns 0. */
static uint32_t refuse(struct ib_qp *qp, enum soft_status status, const char *why)
{
    if (qp->requester.index == qp->core->sq.head)
        ib_requester_fail(qp, status, why);
    return 0;
}

static uint32_t refuse_buffer(struct ib_qp *qp)
{
    return refuse(qp, SOFT_LOC_PROT_ERR,
                  "a request's buffer is outside its region, the region "
                  "is closed, or it lacks the permission");
}

static bool is_mapped(struct ib_qp *qp, const struct soft_wr *wr)
{
    const struct soft_api *core = qp->adapter->core;
    struct iovec pieces[SOFT_MAX_SGE];
    enum soft_access access = wr_fetches(wr) ? SOFT_LOCAL_WRITE : SOFT_LOCAL_READ;
    core->pd_hold(qp->core->pd);
    int count = core->map(qp->core->pd, wr, 0, wr->length, access, pieces);
    core->pd_release(qp->core->pd);
    return count >= 0;
}

/* An ACK costs both sides a system call, so ask only when someone is waiting for it. */
static bool needs_ack(const struct ib_qp *qp, const struct soft_wr *wr, bool last)
{
    const struct requester *r = &qp->requester;
    if (r->probing || r->next - r->asked_psn >= r->window / 4 ||
        r->next + 1 - r->unacked >= r->window)
        return true;
    return last && (wr->flags & SOFT_SIGNALED || r->asking_for ||
                    r->index - r->asked_index >= qp->core->sq.capacity / 4 ||
                    (qp->route.timeout && qp->route.timeout < PATIENT_TIMEOUT));
}

/* These two return how many PSNs they used, or 0 to stop. `done` packets of wr lie before next. */
static uint32_t send_data(struct ib_qp *qp, const struct soft_wr *wr, uint32_t done)
{
    const struct soft_api *core = qp->adapter->core;
    struct requester *r = &qp->requester;
    uint32_t offset = done * qp->mtu, length = LESSER(qp->mtu, wr->length - offset);
    bool last = offset + length == wr->length;
    if (!done && !last && !is_mapped(qp, wr))
        return refuse_buffer(qp);

    bool write = wr->opcode == SOFT_WRITE || wr->opcode == SOFT_WRITE_WITH_IMM;
    bool immediate = wr->opcode == SOFT_SEND_WITH_IMM || wr->opcode == SOFT_WRITE_WITH_IMM;
    int position = last ? (done ? AT_LAST : AT_ONLY) + immediate : done ? AT_MIDDLE : AT_FIRST;
    struct ib_packet packet = {
        .opcode = (write ? OP_WRITE : OP_SEND) + position,
        .ack_request = needs_ack(qp, wr, last),
        .psn = r->next,
        .address = wr->remote_address,
        .rkey = wr->rkey,
        .dma_length = wr->length,
        .immediate = wr->imm_data,
        .length = length,
    };
    struct iovec pieces[SOFT_MAX_SGE];
    core->pd_hold(qp->core->pd);
    int count = length ? core->map(qp->core->pd, wr, offset, length, SOFT_LOCAL_READ, pieces) : 0;
    if (count >= 0)
        ib_qp_send(qp, &packet, pieces, count);
    core->pd_release(qp->core->pd);
    if (count < 0)
        return refuse_buffer(qp);
    if (packet.ack_request) {
        r->asked_psn = r->next;
        r->asked_index = r->index;
    }
    return 1;
}

static uint32_t send_fetch(struct ib_qp *qp, const struct soft_wr *wr, uint32_t done)
{
    struct requester *r = &qp->requester;
    uint32_t offset = done * qp->mtu;
    uint32_t length = LESSER((r->read_chunk - done % r->read_chunk) * qp->mtu, wr->length - offset);
    uint32_t packets = packets_in(qp, length);
    if (r->next != r->unacked && r->next + packets - r->unacked > r->window)
        return 0;
    if (r->next == r->unsent) {
        if (!r->max_reads)
            return refuse(qp, SOFT_LOC_QP_OP_ERR,
                          "a READ or atomic needs an initiator depth above 0");
        if (wr->opcode != SOFT_READ && wr->length != 8)
            return refuse(qp, SOFT_LOC_LEN_ERR, "an atomic needs a buffer of 8 bytes");
        if (!done && wr->length && !is_mapped(qp, wr))
            return refuse_buffer(qp);
        if (r->reads_begun - r->reads_done >= r->max_reads)
            return 0;
        r->read_ends[r->reads_begun++ % MAX_READS] = r->next + packets;
    }
    bool swap = wr->opcode == SOFT_COMPARE_AND_SWAP;
    struct ib_packet packet = {
        .opcode = wr->opcode == SOFT_READ ? OP_READ_REQUEST
                  : swap                  ? OP_COMPARE_SWAP
                                          : OP_FETCH_ADD,
        .ack_request = true,
        .psn = r->next,
        .address = wr->remote_address + offset,
        .rkey = wr->rkey,
        .dma_length = length,
        .swap_add = swap ? wr->swap : wr->compare_add,
        .compare = swap ? wr->compare_add : 0,
    };
    ib_qp_send(qp, &packet, NULL, 0);
    r->asked_psn = r->next;
    return packets;
}

void ib_requester_send(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    const struct soft_queue *sq = &qp->core->sq;
    while (qp->core->state == SOFT_RTS && !r->resume_at && r->index < sq->tail &&
           r->next - r->unacked < (r->probing ? 1 : r->window)) {
        const struct soft_wr *wr = soft_queue_at(sq, r->index);
        uint32_t done = r->next - r->index_psn;
        bool fresh = r->next == r->unsent;
        if (wr->flags & SOFT_FENCE && fresh && !done && r->reads_begun != r->reads_done)
            return;
        uint32_t used = wr_fetches(wr) ? send_fetch(qp, wr, done) : send_data(qp, wr, done);
        if (!used)
            return;

        if (!fresh) {
            r->retransmits++;
            qp->adapter->counters[IB_RETRANSMITTED]++;
        } else if (!r->timed_at && r->asked_psn == r->next) {
            r->timed_psn = r->next;
            r->timed_at = qp->adapter->now;
        }
        r->next += used;
        if (fresh)
            r->unsent = r->next;
        if (done + used == packets_in(qp, wr->length)) {
            r->index++;
            r->index_psn = r->next;
        }
        if (!r->probe_at)
            ib_requester_start_timers(qp);
    }
}
