/* Selective repeat, between two of these engines. docs/internals/loss-recovery.md has the packets.
 *
 * RC itself can only go back N, which sends a window again for each loss. So after a loss a
 * requester sends a POLL, which other makes ignore. An engine that gets a POLL or a REPORT knows
 * its peer, and from then on keeps the requests that follow a gap. A REPORT lists them, and takes
 * the place of a NAK. It never overtakes a READ's response, so it also shows which data was lost.
 *
 * No timer decides that a packet is lost. The first copy is lost when something later has arrived.
 * Further copies are followed by a POLL with a new round number, and are lost if the REPORT that
 * echoes this number still lacks them. Each REPORT replaces the last: a responder may drop what it
 * holds at any time.
 */
#include <stdlib.h>

#include "engine.h"

#define EAGER_ROUNDS 4 /* with no progress; after them only the probes poll, ever more slowly */

static struct fate *fate_of(const struct ib_qp *qp, uint32_t psn)
{
    return &qp->requester.recovery.fates[psn % SPAN];
}

/* Whether the packet or, for a READ or atomic, its response has yet to arrive. */
bool ib_recovery_lacks(const struct ib_qp *qp, const struct soft_wr *wr, uint32_t psn)
{
    const struct requester *r = &qp->requester;
    if (ib_reorder_peek(&r->early, psn))
        return false;
    if (psn_before(psn, r->answered))
        return wr_fetches(wr);
    return !r->recovery.fates || !fate_of(qp, psn)->held;
}

void ib_recovery_resent(struct ib_qp *qp, uint32_t psn, uint32_t packets)
{
    struct recovery *recovery = &qp->requester.recovery;
    if (!recovery->fates)
        return;
    for (uint32_t i = 0; i < packets; i++)
        fate_of(qp, psn + i)->round = recovery->round + 1;
    recovery->poll_due |= recovery->futile_rounds < EAGER_ROUNDS;
}

void ib_recovery_forget(struct ib_qp *qp, uint32_t psn, uint32_t end)
{
    for (; qp->requester.recovery.fates && psn != end; psn++)
        *fate_of(qp, psn) = (struct fate){0};
}

static bool is_lost(const struct ib_qp *qp, const struct soft_wr *wr, uint32_t psn)
{
    return fate_of(qp, psn)->round <= qp->requester.recovery.reported_round &&
           ib_recovery_lacks(qp, wr, psn);
}

/* Send again what is known to be lost, up to a window of it. */
void ib_recovery_mend(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    uint32_t end = psn_later(r->answered, r->recovery.horizon), start = r->head_psn, resent = 0;
    uint64_t index = qp->core->sq.head;
    if (psn_before(r->next, end))
        end = r->next;
    for (uint32_t psn = r->unacked, run; psn_before(psn, end) && resent < qp->congestion.window;
         psn += run) {
        const struct soft_wr *wr;
        while (psn - start >= wr_packets(qp, (wr = soft_queue_at(&qp->core->sq, index)))) {
            start += wr_packets(qp, wr);
            index++;
        }
        run = 1;
        if (!is_lost(qp, wr, psn))
            continue;
        uint32_t longest =
            wr_fetches(wr) ? LESSER(rest_of_chunk(qp, wr, psn - start), end - psn) : 1;
        while (run < longest && is_lost(qp, wr, psn + run))
            run++;
        if (!ib_requester_resend(qp, wr, psn - start, psn, run))
            return;
        resent += run;
        /* One lost request for a whole chunk is one loss. */
        qp->congestion.lost += psn_before(psn, r->answered) && run < longest ? run : 1;
        ib_requester_note_loss(qp);
    }
}

void ib_recovery_poll(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    struct ib_packet packet = {
        .opcode = OP_POLL,
        .round = ++r->recovery.round,
        .horizon = r->unsent,
        .source_qp = qp->core->qp_num,
    };
    r->recovery.poll_due = false;
    ib_qp_send(qp, &packet, NULL, 0);
}

/* Bit n of the payload is set if the request with PSN expected + n is held. */
void ib_recovery_report(struct ib_qp *qp)
{
    const struct responder *r = &qp->responder;
    uint8_t held[SPAN / 8] = {0};
    uint32_t count = LESSER(psn_later(r->horizon, r->expected) - r->expected, SPAN);
    for (uint32_t at = 0, covered = 0; at < count; at++) {
        const struct ib_packet *early = ib_reorder_peek(&r->early, r->expected + at);
        if (early)
            covered =
                at + (early->opcode == OP_READ_REQUEST ? packets_in(qp, early->dma_length) : 1);
        held[at / 8] |= (at < covered) << at % 8;
    }
    struct ib_packet packet = {
        .opcode = OP_REPORT,
        .psn = r->expected,
        .round = r->round,
        .horizon = r->expected + count,
        .source_qp = qp->core->qp_num,
        .length = (count + 7) / 8,
    };
    ib_qp_send(qp, &packet, &(struct iovec){held, packet.length}, 1);
}

/* Tell whoever polls a QP that has ended, or never was, that it need not wait. */
void ib_recovery_disown(struct ib_adapter *adapter, const struct ib_path *sender,
                        const struct ib_packet *poll)
{
    if (poll->opcode != OP_POLL)
        return;
    struct ib_packet packet = {
        .opcode = OP_GONE,
        .pkey = poll->pkey,
        .dest_qp = poll->source_qp,
        .round = poll->round,
        .source_qp = poll->dest_qp,
    };
    ib_transmit(adapter, sender, &packet, NULL, 0);
}

static void receive_poll(struct ib_qp *qp, const struct ib_packet *packet)
{
    struct responder *r = &qp->responder;
    uint32_t horizon = psn_extend(packet->horizon, r->expected);
    r->round = GREATER(r->round, packet->round);
    if (horizon - r->expected <= SPAN)
        r->horizon = psn_later(r->horizon, horizon);
    r->report_owed = true;
    ib_defer(qp);
}

/* Whatever went back N before the first report may still be under way. */
static bool begin_selecting(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    if (!(r->recovery.fates = calloc(SPAN, sizeof *r->recovery.fates)))
        return false;
    ib_recovery_resent(qp, r->unacked, r->unsent - r->unacked);
    qp->congestion.threshold = qp->congestion.room;
    r->probing = false;
    return true;
}

static void receive_report(struct ib_qp *qp, const struct ib_packet *packet)
{
    struct requester *r = &qp->requester;
    struct recovery *recovery = &r->recovery;
    uint32_t expected = psn_extend(packet->psn, r->unacked);
    uint32_t count = (packet->horizon - packet->psn) & MASK_24;
    if (psn_before(expected, r->answered) || packet->round < recovery->reported_round)
        return drop(qp->adapter, IB_DROPPED_DUPLICATE);
    if (psn_before(r->unsent, expected) || count > r->unsent - expected ||
        count > 8 * packet->length || packet->round > recovery->round)
        return drop(qp->adapter, IB_DROPPED_MALFORMED);
    if (!recovery->fates && !begin_selecting(qp))
        return;
    for (uint32_t at = 0; at < count; at++)
        fate_of(qp, expected + at)->held = packet->payload[at / 8] >> at % 8 & 1;
    recovery->futile_rounds += packet->round != recovery->reported_round;
    recovery->reported_round = packet->round;
    recovery->horizon = psn_later(recovery->horizon, expected + count);
    ib_requester_acknowledged(qp, expected);
}

void ib_recovery_receive(struct ib_qp *qp, const struct ib_packet *packet)
{
    if (packet->source_qp != qp->dest_qp)
        return drop(qp->adapter, IB_DROPPED_WRONG_ADDRESS);
    if (packet->opcode == OP_GONE) {
        qp->requester.peer_gone = true;
        return;
    }
    qp->selective = true;
    if (packet->opcode == OP_POLL)
        receive_poll(qp, packet);
    else if (qp->core->state == SOFT_RTS)
        receive_report(qp, packet);
    else
        drop(qp->adapter, IB_DROPPED_QP_STATE);
}
