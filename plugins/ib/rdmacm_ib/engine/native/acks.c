/* The RC requester's receiving half: acknowledgements and responses.
 *
 * Responses are placed strictly in order; those that come after a gap wait in a reorder buffer.
 * What a batch of packets calls for is sent at its end, by when mere reordering has often mended
 * itself. After a loss the requester goes back N, unless recovery.c can do better with this peer.
 */
#include <stdlib.h>

#include "engine.h"

#define ENDLESS_RNR_RETRY 7
#define MAX_OFFERS 8 /* polls to a peer that has answered none */

/* The codes rise by turns by a half and by a third, from 20 us at 2. Code 0 stands for 32. */
static uint64_t rnr_delay(unsigned code)
{
    if (code == 1)
        return 10000;
    code = code ? code : 32;
    return (code % 2 ? 15000ull : 10000ull) << code / 2;
}

void ib_requester_note_loss(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    r->lossy_for = r->asking_for = LOSS_MEMORY;
    if (r->recovery.fates)
        return;
    ib_congestion_halve(qp);
    if (r->recovery.offers < MAX_OFFERS) {
        r->recovery.offers++;
        r->recovery.poll_due = true;
    }
}

static void go_back(struct ib_qp *qp)
{
    ib_requester_note_loss(qp);
    qp->requester.probing = false;
    ib_requester_seek(qp, qp->requester.unacked);
    if (qp->requester.probe_at)
        ib_retries_schedule_probe(qp);
}

/* Everything before `end` is done, fetched data included. */
static void advance(struct ib_qp *qp, uint32_t end)
{
    struct requester *r = &qp->requester;
    struct soft_queue *sq = &qp->core->sq;
    uint32_t acked = end - r->unacked;
    ib_congestion_acked(qp, acked);
    ib_recovery_forget(qp, r->unacked, end);
    r->lossy_for -= LESSER(acked, r->lossy_for);
    r->asking_for -= LESSER(acked, r->asking_for);
    r->unacked = end;
    r->answered = psn_later(r->answered, end);
    r->recovery.horizon = psn_later(r->recovery.horizon, end);
    while (sq->head < sq->tail && qp->core->state == SOFT_RTS) {
        uint32_t packets = wr_packets(qp, soft_queue_at(sq, sq->head));
        if (end - r->head_psn < packets || sq->head >= r->reached)
            break;
        r->head_psn += packets;
        qp->adapter->core->complete_send(qp->core, SOFT_SUCCESS);
    }
    while (r->reads_done != r->reads_begun &&
           !psn_before(end, r->read_ends[r->reads_done % MAX_READS]))
        r->reads_done++;
    ib_requester_set_fetching(qp, r->reads_done != r->reads_begun);

    if (psn_before(r->next, end)) {
        /* More has arrived than we sent again. If nothing was ever lost, the peer was just slow. */
        ib_requester_seek(qp, r->lossy_for ? end : r->unsent);
    } else if (r->probing && r->probes && end != r->unsent) {
        ib_requester_note_loss(qp);
    }
    if (r->index < sq->head) /* it was at a local request */
        ib_requester_seek(qp, r->next);
    r->probing = r->lacks_data = r->rereading = false;
    r->rnr_retries = r->resume_at = r->recovery.futile_rounds = 0;
    ib_retries_stop(qp);
    if (end != r->unsent)
        ib_retries_start(qp);
}

/* Retire what the peer has executed, as far as the first request whose data we lack. */
static void retire_answered(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    const struct soft_queue *sq = &qp->core->sq;
    uint32_t reach = r->head_psn, end = r->answered;
    for (uint64_t index = sq->head; index < sq->tail && psn_before(reach, end); index++) {
        const struct soft_wr *wr = soft_queue_at(sq, index);
        if (wr_fetches(wr))
            break;
        reach += wr_packets(qp, wr);
    }
    if (psn_before(end, reach))
        reach = end;
    if (psn_before(r->unacked, reach))
        advance(qp, reach);
}

static void receive_data(struct ib_qp *qp, const struct ib_packet *packet, uint32_t psn)
{
    const struct soft_wr *wr = soft_queue_at(&qp->core->sq, qp->core->sq.head);
    uint32_t offset = (psn - qp->requester.head_psn) * qp->mtu;
    bool atomic = packet->opcode == OP_ATOMIC_ACK;
    uint32_t length = atomic ? sizeof packet->original : packet->length;
    if (!wr_fetches(wr) || atomic == (wr->opcode == SOFT_READ) ||
        length != LESSER(qp->mtu, wr->length - offset))
        ib_requester_fail(qp, SOFT_BAD_RESP_ERR, "the peer's response does not fit the request");
    else if (!ib_qp_place(qp, wr, offset,
                          atomic ? (const void *)&packet->original : packet->payload, length))
        ib_requester_fail(qp, SOFT_LOC_PROT_ERR,
                          "the region of a READ or atomic was closed under it");
    else
        advance(qp, psn + 1);
}

/* The peer has executed everything before `end`. */
void ib_requester_acknowledged(struct ib_qp *qp, uint32_t end)
{
    struct requester *r = &qp->requester;
    r->answered = psn_later(r->answered, end);
    if (r->timed_at && psn_before(r->timed_psn, psn_later(r->answered, r->recovery.horizon))) {
        ib_congestion_round_trip(qp, qp->adapter->now - r->timed_at);
        r->timed_at = 0;
    }
    while (qp->core->state == SOFT_RTS) {
        if (r->unacked != r->answered)
            retire_answered(qp);
        struct early_packet *next = ib_reorder_take(qp, &r->early, r->unacked);
        if (!next)
            break;
        receive_data(qp, &next->packet, next->psn);
        free(next);
    }
    ib_defer(qp);
}

static void receive_rnr(struct ib_qp *qp, unsigned code)
{
    struct requester *r = &qp->requester;
    if (r->resume_at)
        return drop(qp->adapter, IB_DROPPED_DUPLICATE);
    if (r->rnr_retry != ENDLESS_RNR_RETRY && r->rnr_retries++ >= r->rnr_retry)
        return ib_requester_fail(qp, SOFT_RNR_RETRY_EXC_ERR, "the peer has no receive posted");
    ib_retries_stop(qp);
    ib_recovery_forget(qp, r->unacked, r->unsent);
    ib_requester_seek(qp, r->unacked);
    r->probing = true;
    r->resume_at = qp->adapter->now + rnr_delay(code);
    ib_wake_at(qp, r->resume_at);
}

static void receive_nak(struct ib_qp *qp, uint8_t syndrome)
{
    switch (syndrome) {
    case NAK_SEQUENCE:
        return go_back(qp);
    case NAK_INVALID_REQUEST:
        return ib_requester_fail(qp, SOFT_REM_INV_REQ_ERR,
                                 "the peer found a request invalid: too long for its receive, "
                                 "misaligned, or of a kind that its QP does not allow");
    case NAK_ACCESS:
        return ib_requester_fail(qp, SOFT_REM_ACCESS_ERR,
                                 "the peer refused access: a wrong key, range or permission");
    case NAK_OPERATION:
        return ib_requester_fail(qp, SOFT_REM_OP_ERR, "the peer could not carry out a request");
    default:
        return ib_requester_fail(qp, SOFT_BAD_RESP_ERR, "the peer sent a NAK with an unknown code");
    }
}

void ib_requester_receive(struct ib_qp *qp, const struct ib_packet *packet)
{
    struct requester *r = &qp->requester;
    uint32_t psn = psn_extend(packet->psn, r->unacked);
    unsigned kind = packet->syndrome & SYNDROME_KIND;
    if (qp->core->state != SOFT_RTS)
        return drop(qp->adapter, IB_DROPPED_QP_STATE);
    if (psn_before(psn, r->unacked))
        return drop(qp->adapter, IB_DROPPED_DUPLICATE);
    if (!psn_before(psn, r->unsent))
        return drop(qp->adapter, IB_DROPPED_OUT_OF_SEQUENCE);

    bool is_ack = packet->opcode == OP_ACK && kind == KIND_ACK;
    bool has_data = packet->opcode != OP_ACK && kind == KIND_ACK;
    bool fatal = kind == KIND_NAK && packet->syndrome != NAK_SEQUENCE;
    ib_requester_acknowledged(qp, psn + is_ack);
    if (qp->core->state != SOFT_RTS || psn_before(psn, r->unacked))
        return;
    if (psn != r->unacked && !fatal) {
        r->lacks_data = true;
        if (has_data && !ib_reorder_keep(qp, &r->early, psn, packet))
            drop(qp->adapter, IB_DROPPED_OUT_OF_SEQUENCE);
    } else if (is_ack) {
        r->lacks_data = true;
    } else if (has_data) {
        receive_data(qp, packet, psn);
        ib_requester_acknowledged(qp, psn + 1);
    } else if (kind == KIND_RNR) {
        receive_rnr(qp, packet->syndrome & SYNDROME_VALUE);
    } else {
        receive_nak(qp, packet->syndrome);
    }
}

void ib_requester_flush(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    if (qp->core->state != SOFT_RTS)
        return;
    if (r->recovery.fates) {
        ib_recovery_mend(qp);
    } else if (r->lacks_data && !r->rereading) {
        go_back(qp);
        r->rereading = true; /* every later response shows the same gap */
    }
    ib_requester_send(qp);
}
