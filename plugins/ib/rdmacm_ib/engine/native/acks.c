/* The RC requester's receiving half: acknowledgements, responses, and what their absence means.
 *
 * Recovery is go-back-N. The QP's own timeout, half a second by default, is far too slow to mend a
 * lost NAK or a lost last packet, so it only counts retries. Long before it, a probe sends the
 * oldest packet again and asks for an ACK. The window doubles each round trip until the first
 * loss, halves with every loss, and then grows by a packet per round trip.
 */
#include "engine.h"

#define CALM_PROBE (40 * MILLISECOND) /* well above the responder's ACK delay */
#define LOSSY_PROBE MILLISECOND
#define SLOWEST_PROBE (1000 * MILLISECOND)
#define MEMORY 1024 /* packets for which a loss is remembered */
#define MIN_WINDOW 4
#define ENDLESS_RNR_RETRY 7

/* The codes rise by turns by a half and by a third, from 20 us at 2. Code 0 stands for 32. */
static uint64_t rnr_delay(unsigned code)
{
    if (code == 1)
        return 10000;
    code = code ? code : 32;
    return (code % 2 ? 15000ull : 10000ull) << code / 2;
}

static void schedule_probe(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    uint64_t delay = 3 * r->round_trip + (r->lossy_for ? LOSSY_PROBE : CALM_PROBE);
    delay = LESSER(delay << LESSER(r->probes, 10), SLOWEST_PROBE);
    /* QPs that overflowed a buffer together must not all try again together. */
    uint32_t scatter = (qp->core->qp_num + r->probes) * 2654435761u >> 24;
    r->probe_at = qp->adapter->now + delay + delay * scatter / 512;
    ib_wake_at(qp, earlier(r->probe_at, r->timeout_at));
}

void ib_requester_start_timers(struct ib_qp *qp)
{
    qp->requester.timeout_at = qp->route.timeout ? qp->adapter->now + qp->route.timeout : 0;
    schedule_probe(qp);
}

static void stop_timers(struct requester *r)
{
    r->timeout_at = r->probe_at = r->probes = r->retries = 0;
}

static void note_loss(struct requester *r)
{
    r->window = r->threshold = GREATER(r->window / 2, MIN_WINDOW);
    r->lossy_for = r->asking_for = MEMORY;
}

static void go_back(struct ib_qp *qp)
{
    note_loss(&qp->requester);
    qp->requester.probing = false;
    ib_requester_seek(qp, qp->requester.unacked);
    if (qp->requester.probe_at)
        schedule_probe(qp);
}

static void open_window(struct requester *r, uint32_t acked)
{
    if (r->window < r->threshold) {
        r->window = LESSER(r->window + acked, r->threshold);
    } else if ((r->growth += acked) >= r->window) {
        r->growth = 0;
        r->window = LESSER(r->window + 1, r->max_window);
    }
    r->lossy_for -= LESSER(acked, r->lossy_for);
    r->asking_for -= LESSER(acked, r->asking_for);
}

/* Everything before `end` is done, fetched data included. */
static void advance(struct ib_qp *qp, uint32_t end)
{
    struct requester *r = &qp->requester;
    struct soft_queue *sq = &qp->core->sq;
    open_window(r, end - r->unacked);
    r->unacked = end;
    while (sq->head < sq->tail && qp->core->state == SOFT_RTS) {
        uint32_t packets = packets_in(qp, soft_queue_at(sq, sq->head)->length);
        if (end - r->head_psn < packets)
            break;
        r->head_psn += packets;
        qp->adapter->core->complete_send(qp->core, SOFT_SUCCESS);
    }
    while (r->reads_done != r->reads_begun &&
           !psn_before(end, r->read_ends[r->reads_done % MAX_READS]))
        r->reads_done++;
    if (r->timed_at && psn_before(r->timed_psn, end)) {
        uint64_t sample = qp->adapter->now - r->timed_at;
        r->round_trip = r->round_trip ? (7 * r->round_trip + sample) / 8 : sample;
        r->timed_at = 0;
    }

    if (psn_before(r->next, end)) {
        /* More has arrived than we sent again. If nothing was ever lost, the peer was just slow. */
        ib_requester_seek(qp, r->lossy_for ? end : r->unsent);
    } else if (r->probing && r->probes && end != r->unsent) {
        note_loss(r);
    }
    r->probing = r->rereading = false;
    r->rnr_retries = r->resume_at = 0;
    stop_timers(r);
    if (end != r->unsent)
        ib_requester_start_timers(qp);
}

/* The peer has executed everything before `end`. False if we lack data that it fetched for us. */
static bool acknowledge(struct ib_qp *qp, uint32_t end)
{
    struct requester *r = &qp->requester;
    const struct soft_queue *sq = &qp->core->sq;
    uint32_t reach = r->head_psn;
    for (uint64_t index = sq->head; index < sq->tail && psn_before(reach, end); index++) {
        const struct soft_wr *wr = soft_queue_at(sq, index);
        if (wr_fetches(wr))
            break;
        reach += packets_in(qp, wr->length);
    }
    if (psn_before(end, reach))
        reach = end;
    if (psn_before(r->unacked, reach))
        advance(qp, reach);
    return r->unacked == end;
}

/* Every later response shows the same gap, so ask only once. */
static void reread(struct ib_qp *qp)
{
    drop(qp->adapter, IB_DROPPED_OUT_OF_SEQUENCE);
    if (!qp->requester.rereading)
        go_back(qp);
    qp->requester.rereading = true;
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

static void receive_rnr(struct ib_qp *qp, unsigned code)
{
    struct requester *r = &qp->requester;
    if (r->resume_at)
        return drop(qp->adapter, IB_DROPPED_DUPLICATE);
    if (r->rnr_retry != ENDLESS_RNR_RETRY && r->rnr_retries++ >= r->rnr_retry)
        return ib_requester_fail(qp, SOFT_RNR_RETRY_EXC_ERR, "the peer has no receive posted");
    stop_timers(r);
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
    bool fatal = kind == KIND_NAK && packet->syndrome != NAK_SEQUENCE;
    bool in_order = acknowledge(qp, psn + is_ack);
    if (qp->core->state != SOFT_RTS)
        return;
    if (!in_order && !fatal)
        reread(qp);
    else if (kind == KIND_RNR)
        receive_rnr(qp, packet->syndrome & SYNDROME_VALUE);
    else if (kind != KIND_ACK)
        receive_nak(qp, packet->syndrome);
    else if (!is_ack)
        receive_data(qp, packet, psn);
    ib_requester_send(qp);
}

/* The path has changed: send all that is unacknowledged again, with a full count of retries. */
void ib_requester_restart(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    stop_timers(r);
    r->probing = r->rereading = false;
    ib_requester_seek(qp, r->unacked);
    ib_requester_send(qp);
}

static void probe(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    r->probes++;
    r->probing = true;
    r->rereading = false;
    r->asking_for = MEMORY; /* Linux acknowledges only when asked */
    ib_requester_seek(qp, r->unacked);
    schedule_probe(qp);
    ib_requester_send(qp);
}

uint64_t ib_requester_tick(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    uint64_t now = qp->adapter->now;
    if (qp->core->state != SOFT_RTS)
        return 0;
    if (r->resume_at && r->resume_at <= now) {
        r->resume_at = 0;
        ib_requester_send(qp);
    } else if (r->timeout_at && r->timeout_at <= now) {
        if (r->retries++ < r->retry_count) {
            r->timeout_at = qp->route.timeout ? now + qp->route.timeout : 0;
            probe(qp);
        } else if (!ib_qp_migrate(qp)) {
            ib_requester_fail(qp, SOFT_RETRY_EXC_ERR, "the peer has stopped acknowledging packets");
        }
    } else if (r->probe_at && r->probe_at <= now) {
        probe(qp);
    }
    return qp->core->state == SOFT_RTS ? earlier(r->resume_at, earlier(r->probe_at, r->timeout_at))
                                       : 0;
}
