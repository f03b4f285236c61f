/* What the RC requester makes of silence.
 *
 * The QP's own timeout, half a second by default, is far too slow to mend a lost NAK or a lost last
 * packet, so it only counts retries. Long before it, a probe asks the peer where it stands.
 *
 * A software peer also falls silent when its process is paused, which no adapter does. So within a
 * QP's patience a timeout costs no retry, unless there is a sign that waiting will not help: the
 * peer speaks and still takes nothing, it is known to be gone, or our own port is down.
 */
#include "engine.h"

#define CALM_PROBE (40 * MILLISECOND) /* well above the responder's ACK delay */
#define LOSSY_PROBE MILLISECOND
#define SLOWEST_PROBE (1000 * MILLISECOND)
#define WORRYING_PROBES 3
#define SMALLEST_MTU 256

void ib_retries_schedule_probe(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    /* A poll that was not needed costs next to nothing, unlike going back. */
    uint64_t trips = qp->congestion.round_trip * (r->recovery.fates ? 3 : 6) / 2;
    uint64_t delay = trips + (r->lossy_for ? LOSSY_PROBE : CALM_PROBE);
    delay = LESSER(delay << LESSER(r->probes, 10), SLOWEST_PROBE);
    /* QPs that overflowed a buffer together must not all try again together. */
    uint32_t scatter = (qp->core->qp_num + r->probes) * 2654435761u >> 24;
    r->probe_at = qp->adapter->now + delay + delay * scatter / 512;
    ib_wake_at(qp, earlier(r->probe_at, r->timeout_at));
}

void ib_retries_start(struct ib_qp *qp)
{
    qp->requester.stalled_since = qp->adapter->now;
    qp->requester.timeout_at = qp->route.timeout ? qp->adapter->now + qp->route.timeout : 0;
    ib_retries_schedule_probe(qp);
}

void ib_retries_stop(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    r->timeout_at = r->probe_at = r->probes = r->retries = 0;
    r->peer_heard = r->peer_gone = false;
}

/* The path has changed: send all that is unacknowledged again, with a full count of retries. */
void ib_requester_restart(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    ib_retries_stop(qp);
    r->probing = r->rereading = false;
    ib_requester_seek(qp, r->unacked);
    ib_requester_send(qp);
}

static void probe(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    r->probes++;
    if (r->recovery.fates) {
        r->recovery.poll_due = true;
    } else {
        r->probing = true;
        r->rereading = r->lacks_data = false;
        r->asking_for = LOSS_MEMORY; /* Linux acknowledges only when asked */
        ib_requester_seek(qp, r->unacked);
        if (r->probes >= WORRYING_PROBES) {
            r->recovery.poll_due = true;
            ib_requester_ask(qp); /* it shows whether small packets pass */
        }
    }
    ib_retries_schedule_probe(qp);
    ib_requester_send(qp);
}

static bool peer_may_be_paused(const struct ib_qp *qp)
{
    const struct requester *r = &qp->requester;
    return qp->adapter->now - r->stalled_since < qp->patience && !r->peer_heard && !r->peer_gone &&
           qp->migration == MIGRATED && qp->adapter->ports[qp->route.path.port - 1].active;
}

static void give_up(struct ib_qp *qp)
{
    const struct requester *r = &qp->requester;
    const struct soft_wr *wr = soft_queue_at(&qp->core->sq, qp->core->sq.head);
    bool large = wr->length - (r->unacked - r->head_psn) * qp->mtu > SMALLEST_MTU;
    bool narrow = large && r->probes > WORRYING_PROBES && r->peer_heard && !r->peer_gone;
    ib_requester_fail(qp, SOFT_RETRY_EXC_ERR,
                      narrow ? ib_qp_blame_mtu(qp) : "the peer has stopped acknowledging packets");
}

static void time_out(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    if (peer_may_be_paused(qp) || r->retries++ < r->retry_count) {
        r->peer_heard = false;
        r->timeout_at = qp->route.timeout ? qp->adapter->now + qp->route.timeout : 0;
        probe(qp);
    } else if (!ib_qp_migrate(qp)) {
        give_up(qp);
    }
}

static bool is_due(const struct ib_qp *qp, uint64_t deadline)
{
    return deadline && deadline <= qp->adapter->now;
}

uint64_t ib_requester_tick(struct ib_qp *qp)
{
    struct requester *r = &qp->requester;
    if (qp->core->state != SOFT_RTS)
        return 0;
    if (is_due(qp, r->resume_at)) {
        r->resume_at = 0;
        ib_requester_send(qp);
    } else if (is_due(qp, r->timeout_at)) {
        time_out(qp);
    } else if (is_due(qp, r->probe_at)) {
        probe(qp);
    }
    if (is_due(qp, r->send_at)) {
        r->send_at = 0;
        ib_requester_send(qp);
    }
    if (qp->core->state != SOFT_RTS)
        return 0;
    return earlier(earlier(r->resume_at, r->send_at), earlier(r->probe_at, r->timeout_at));
}
