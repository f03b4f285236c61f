/* UC queue pairs: RC's SENDs and WRITEs with no acknowledgement.
 *
 * A request is complete once its last packet is out. The responder never answers. It drops the rest
 * of a message that has lost a packet or that it cannot serve, and keeps the receive for the next.
 */
#include "engine.h"

void ib_unreliable_send(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    struct soft_queue *sq = &qp->core->sq;
    for (int sent = 0; qp->core->state == SOFT_RTS && sq->head < sq->tail; sent++) {
        if (sent == BURST || !pace_allows(qp, r->paced_until))
            return ib_wake_at(qp, qp->adapter->now);
        struct soft_wr *wr = soft_queue_at(sq, sq->head);
        if (soft_is_local(wr)) {
            if (!ib_requester_execute(qp, wr))
                return;
        } else {
            if (!ib_requester_send_data(qp, wr, r->next - r->head_psn, r->next, false))
                return;
            r->next++;
            pace(qp, &r->paced_until, ib_congestion_gap(qp, false));
        }
        if (r->next - r->head_psn == wr_packets(qp, wr)) {
            r->head_psn = r->next;
            qp->adapter->core->complete_send(qp->core, SOFT_SUCCESS);
        }
    }
}

uint64_t ib_unreliable_tick(struct ib_qp *qp)
{
    ib_unreliable_send(qp);
    return qp->core->sq.head < qp->core->sq.tail ? qp->adapter->now : 0;
}

static void drop_message(struct ib_qp *qp, enum ib_counter reason)
{
    qp->responder.arriving = 0;
    drop(qp->adapter, reason);
}

void ib_unreliable_receive(struct ib_qp *qp, const struct ib_packet *packet)
{
    struct responder *r = &qp->responder;
    if (ib_traits[packet->opcode] & IS_FIRST)
        r->arriving = 0;
    else if (!r->arriving || packet->psn != (r->expected & MASK_24))
        return drop_message(qp, IB_DROPPED_OUT_OF_SEQUENCE);
    r->expected = packet->psn + 1;
    if (ib_flaw_in(qp, packet))
        return drop_message(qp, IB_DROPPED_REFUSED);

    struct verdict verdict = ib_place(qp, packet);
    if (verdict.nak)
        drop_message(qp, verdict.nak == KIND_RNR ? IB_DROPPED_NO_RECEIVE : IB_DROPPED_REFUSED);
    if (verdict.completed)
        ib_qp_fail(qp, verdict.why);
}
