/* The RC requester's sending half: work requests become packets, as far as the window allows.
 * acks.c has the other half.
 *
 * Nothing holds back a READ's response, so a long READ is asked for in chunks that fit the window.
 * Chunks start at fixed places, because a repeated request must lie within its original.
 */
#include "engine.h"

#define MAX_READ_CHUNK 60

void ib_requester_start(struct ib_qp *qp, uint32_t psn)
{
    struct requester *r = &qp->requester;
    r->head_psn = r->unacked = r->next = r->unsent = r->index_psn = r->asked_psn = psn;
    r->answered = r->recovery.horizon = psn;
    r->index = r->reached = qp->core->sq.head;
    r->asked_index = r->index - 1;
    ib_congestion_start(qp);
    r->read_chunk = LESSER(qp->congestion.room / 2, MAX_READ_CHUNK);
}

void ib_requester_set_fetching(struct ib_qp *qp, bool fetching)
{
    qp->adapter->fetching += fetching - qp->requester.fetching;
    qp->requester.fetching = fetching;
}

/* Carry on from a PSN between unacked and unsent. */
void ib_requester_seek(struct ib_qp *qp, uint32_t psn)
{
    struct requester *r = &qp->requester;
    const struct soft_queue *sq = &qp->core->sq;
    r->next = r->asked_psn = psn;
    r->index_psn = r->head_psn;
    for (r->index = sq->head; r->index < sq->tail; r->index++) {
        uint32_t packets = wr_packets(qp, soft_queue_at(sq, r->index));
        if (psn - r->index_psn < packets || r->index >= r->reached)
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

/* Completions keep their order, so a faulty request waits until it is the oldest. Returns false. */
static bool refuse(struct ib_qp *qp, const struct soft_wr *wr, enum soft_status status,
                   const char *why)
{
    if (wr == soft_queue_at(&qp->core->sq, qp->core->sq.head))
        ib_requester_fail(qp, status, why);
    return false;
}

static bool refuse_buffer(struct ib_qp *qp, const struct soft_wr *wr)
{
    return refuse(qp, wr, SOFT_LOC_PROT_ERR,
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

/* Packets that the peer has reported, or reported lost, have left the network. */
static uint32_t in_flight(const struct requester *r)
{
    uint32_t from = r->recovery.fates ? psn_later(r->answered, r->recovery.horizon) : r->unacked;
    return psn_before(from, r->next) ? r->next - from : 0;
}

/* An ACK costs both sides a system call, so ask only when someone is waiting for it. */
static bool needs_ack(const struct ib_qp *qp, const struct soft_wr *wr, bool last)
{
    const struct requester *r = &qp->requester;
    uint32_t window = qp->congestion.window;
    if (r->probing || r->next - r->asked_psn >= window / 4 || in_flight(r) + 1 >= window)
        return true;
    return last && (wr->flags & SOFT_SIGNALED || r->asking_for ||
                    r->index - r->asked_index >= qp->core->sq.capacity / 4 || !acks_may_wait(qp));
}

static uint8_t opcode_for(const struct soft_wr *wr, bool first, bool last)
{
    if (last && wr->opcode == SOFT_SEND_WITH_INV)
        return first ? OP_SEND_ONLY_INV : OP_SEND_LAST_INV;
    bool write = wr->opcode == SOFT_WRITE || wr->opcode == SOFT_WRITE_WITH_IMM;
    bool immediate = wr->opcode == SOFT_SEND_WITH_IMM || wr->opcode == SOFT_WRITE_WITH_IMM;
    int position = last ? (first ? AT_ONLY : AT_LAST) + immediate : first ? AT_FIRST : AT_MIDDLE;
    return (write ? OP_WRITE : OP_SEND) + position;
}

/* Ask for an ACK with an empty duplicate, which any responder answers and none executes. */
void ib_requester_ask(struct ib_qp *qp)
{
    struct ib_packet packet = {
        .opcode = OP_WRITE + AT_ONLY, .ack_request = true, .psn = qp->requester.unacked - 1};
    ib_qp_send(qp, &packet, NULL, 0);
}

/* Bind or invalidate a window. */
bool ib_requester_execute(struct ib_qp *qp, struct soft_wr *wr)
{
    enum soft_status status = qp->adapter->core->execute_local(qp->core, wr);
    return !status ||
           refuse(
               qp, wr, status,
               wr->opcode == SOFT_BIND_MW
                   ? "a window that is bound must be free, and lie in an open region with MW_BIND"
                   : "only the present key of a window can be invalidated");
}

/* In what follows, `done` packets of wr lie before the one at hand. */
bool ib_requester_send_data(struct ib_qp *qp, const struct soft_wr *wr, uint32_t done, uint32_t psn,
                            bool ask)
{
    const struct soft_api *core = qp->adapter->core;
    uint32_t offset = done * qp->mtu, length = LESSER(qp->mtu, wr->length - offset);
    bool last = offset + length == wr->length;
    if (!done && !last && !is_mapped(qp, wr))
        return refuse_buffer(qp, wr);

    struct ib_packet packet = {
        .opcode = opcode_for(wr, !done, last) + (qp->type == IB_UC ? OP_UC : 0),
        .solicited = last && wr->flags & SOFT_SOLICITED && wr->opcode != SOFT_WRITE,
        .ack_request = ask,
        .psn = psn,
        .address = wr->remote_address,
        .rkey = wr->rkey,
        .dma_length = wr->length,
        .immediate = wr->opcode == SOFT_SEND_WITH_INV ? wr->rkey : wr->imm_data,
        .length = length,
    };
    struct iovec pieces[SOFT_MAX_SGE];
    core->pd_hold(qp->core->pd);
    int count = length ? core->map(qp->core->pd, wr, offset, length, SOFT_LOCAL_READ, pieces) : 0;
    if (count >= 0)
        ib_qp_send(qp, &packet, pieces, count);
    core->pd_release(qp->core->pd);
    return count >= 0 || refuse_buffer(qp, wr);
}

static void send_fetch(struct ib_qp *qp, const struct soft_wr *wr, uint32_t done, uint32_t psn,
                       uint32_t packets)
{
    uint32_t offset = done * qp->mtu;
    bool swap = wr->opcode == SOFT_COMPARE_AND_SWAP;
    struct ib_packet packet = {
        .opcode = wr->opcode == SOFT_READ ? OP_READ_REQUEST
                  : swap                  ? OP_COMPARE_SWAP
                                          : OP_FETCH_ADD,
        .ack_request = true,
        .psn = psn,
        .address = wr->remote_address + offset,
        .rkey = wr->rkey,
        .dma_length = LESSER(packets * qp->mtu, wr->length - offset),
        .swap_add = swap ? wr->swap : wr->compare_add,
        .compare = swap ? wr->compare_add : 0,
    };
    ib_qp_send(qp, &packet, NULL, 0);
}

static void count_resent(struct ib_qp *qp, uint32_t psn, uint32_t packets)
{
    qp->requester.retransmits++;
    qp->adapter->counters[IB_RETRANSMITTED]++;
    ib_recovery_resent(qp, psn, packets);
}

/* Send one packet again out of turn. It asks for `packets` of a READ's response. */
bool ib_requester_resend(struct ib_qp *qp, const struct soft_wr *wr, uint32_t done, uint32_t psn,
                         uint32_t packets)
{
    if (wr_fetches(wr))
        send_fetch(qp, wr, done, psn, packets);
    else if (!ib_requester_send_data(qp, wr, done, psn, false))
        return false;
    count_resent(qp, psn, packets);
    return true;
}

/* All the adapter's READs are answered into one socket, so its QPs share the room there. */
static bool fetch_fits(const struct ib_qp *qp, uint32_t packets)
{
    const struct requester *r = &qp->requester;
    uint32_t from = r->recovery.fates ? r->answered : r->unacked;
    uint32_t share = qp->congestion.room / GREATER(qp->adapter->fetching, 1);
    return !psn_before(from, r->next) ||
           r->next + packets - from <= LESSER(qp->congestion.window, share);
}

static bool begin_fetch(struct ib_qp *qp, const struct soft_wr *wr, uint32_t done, uint32_t packets)
{
    struct requester *r = &qp->requester;
    if (!r->max_reads)
        return refuse(qp, wr, SOFT_LOC_QP_OP_ERR,
                      "a READ or atomic needs an initiator depth above 0");
    if (wr->opcode != SOFT_READ && wr->length != 8)
        return refuse(qp, wr, SOFT_LOC_LEN_ERR, "an atomic needs a buffer of 8 bytes");
    if (!done && wr->length && !is_mapped(qp, wr))
        return refuse_buffer(qp, wr);
    if (r->reads_begun - r->reads_done >= r->max_reads)
        return false;
    r->read_ends[r->reads_begun++ % MAX_READS] = r->next + packets;
    ib_requester_set_fetching(qp, true);
    return true;
}

static bool is_fenced(const struct requester *r, const struct soft_wr *wr)
{
    return wr->flags & SOFT_FENCE && r->reads_begun != r->reads_done;
}

/* A local request takes effect in its turn to be sent, and completes after those before it. */
static bool pass_local(struct ib_qp *qp, struct soft_wr *wr)
{
    struct requester *r = &qp->requester;
    if (r->index < r->reached)
        return true;
    if (is_fenced(r, wr) || !ib_requester_execute(qp, wr))
        return false;
    if (r->index == qp->core->sq.head) {
        qp->adapter->core->complete_send(qp->core, SOFT_SUCCESS);
    } else if (wr->flags & SOFT_SIGNALED) {
        if (r->asked_index + 1 != r->index)
            ib_requester_ask(qp);
        r->asked_index = r->index;
    }
    return true;
}

static void pass_request(struct requester *r)
{
    r->index++;
    r->index_psn = r->next;
    r->reached = GREATER(r->reached, r->index);
}

/* Send the packet at `next`. Returns how many PSNs it used, or 0 if it must wait. */
static uint32_t send_next(struct ib_qp *qp, const struct soft_wr *wr, uint32_t done)
{
    struct requester *r = &qp->requester;
    bool fresh = r->next == r->unsent, fetches = wr_fetches(wr);
    if (!fresh && !ib_recovery_lacks(qp, wr, r->next))
        return 1;
    uint32_t packets = fetches ? rest_of_chunk(qp, wr, done) : 1;
    if (r->next + packets - r->unacked > SPAN || (fresh && !done && is_fenced(r, wr)))
        return 0;
    if (!pace_allows(qp, r->paced_until)) {
        ib_wake_at(qp, r->send_at = r->paced_until - PACING_SLACK);
        return 0;
    }

    bool asks = fetches || needs_ack(qp, wr, done + 1 == wr_packets(qp, wr));
    if (!fetches) {
        if (!ib_requester_send_data(qp, wr, done, r->next, asks))
            return 0;
    } else if (fetch_fits(qp, packets) && (!fresh || begin_fetch(qp, wr, done, packets))) {
        send_fetch(qp, wr, done, r->next, packets);
    } else {
        return 0;
    }
    pace(qp, &r->paced_until, packets * ib_congestion_gap(qp, true));
    if (asks) {
        r->asked_psn = r->next;
        r->asked_index = r->index - (done + packets < wr_packets(qp, wr));
    }
    if (!fresh) {
        count_resent(qp, r->next, packets);
    } else if (asks && !r->timed_at) {
        r->timed_psn = r->next;
        r->timed_at = qp->adapter->now;
    }
    return packets;
}

void ib_requester_send(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    const struct soft_queue *sq = &qp->core->sq;
    while (qp->core->state == SOFT_RTS && !r->resume_at && r->index < sq->tail &&
           (r->probing ? r->next == r->unacked : in_flight(r) < qp->congestion.window)) {
        struct soft_wr *wr = soft_queue_at(sq, r->index);
        if (soft_is_local(wr)) {
            if (!pass_local(qp, wr))
                break;
            pass_request(r);
            continue;
        }
        uint32_t done = r->next - r->index_psn, used = send_next(qp, wr, done);
        if (!used)
            break;
        r->next += used;
        r->unsent = psn_later(r->unsent, r->next);
        if (done + used == wr_packets(qp, wr))
            pass_request(r);
        if (!r->probe_at)
            ib_retries_start(qp);
    }
    if (r->recovery.poll_due && qp->core->state == SOFT_RTS)
        ib_recovery_poll(qp);
}
