/* How much a QP may have under way, and how fast it may send.
 *
 * The window doubles each round trip until the first sign of congestion. With a peer that goes back
 * N every loss is such a sign, since it wastes a window. With selective repeat a stray loss is
 * cheap, so loss counts only when it is heavy, or when the round trip shows that a queue has grown.
 *
 * On a long path a window is spread over the round trip. A CNP halves the rate of all that the QP
 * sends, READ responses included, and the rate then creeps back up, much as in DCQCN.
 */
#include "engine.h"

#define MIN_WINDOW 4
#define FIRST_WINDOW 64
#define NEAR_WINDOW 256 /* on a short path, more only empties the caches */
#define FAR_WINDOW (SPAN / 2)
#define LONG_PATH MILLISECOND
#define HEAVY_LOSS 12 /* one packet in so many */

#define CNP_INTERVAL 50000
#define SHORTEST_REACTION MILLISECOND
#define LONGEST_GAP MILLISECOND

void ib_congestion_start(struct ib_qp *qp)
{
    struct congestion *c = &qp->congestion;
    /* The kernel charges a socket about twice a packet's size for it. */
    uint32_t room = qp->adapter->link ? qp->adapter->link->buffer_size / (2 * qp->mtu + 256) : 0;
    c->threshold = c->room = GREATER(room, MIN_WINDOW);
    c->window = LESSER(c->room, FIRST_WINDOW);
}

static bool is_far(const struct congestion *c)
{
    return c->shortest_trip >= LONG_PATH;
}

static bool is_queueing(const struct congestion *c)
{
    return c->round_trip > c->shortest_trip * 3 / 2 + MILLISECOND;
}

void ib_congestion_acked(struct ib_qp *qp, uint32_t packets)
{
    struct congestion *c = &qp->congestion;
    c->delivered += packets;
    if (c->window < c->threshold) {
        c->window = LESSER(c->window + packets, c->threshold);
    } else if ((c->growth += packets) >= c->window) {
        c->growth = 0;
        c->window += 1 + (qp->selective && !is_queueing(c) ? c->window / 8 : 0);
    }
    c->window = LESSER(c->window, LESSER(c->room, is_far(c) ? FAR_WINDOW : NEAR_WINDOW));
}

static void shrink(struct congestion *c, uint32_t window)
{
    c->window = c->threshold = GREATER(window, MIN_WINDOW);
}

void ib_congestion_halve(struct ib_qp *qp)
{
    shrink(&qp->congestion, qp->congestion.window / 2);
}

void ib_congestion_round_trip(struct ib_qp *qp, uint64_t sample)
{
    struct congestion *c = &qp->congestion;
    c->round_trip = c->round_trip ? (7 * c->round_trip + sample) / 8 : sample;
    c->shortest_trip = earlier(c->shortest_trip, sample);
    bool heavy = c->lost > 2 && c->lost * HEAVY_LOSS > GREATER(c->delivered, c->window);
    if (heavy || (c->lost && is_queueing(c)))
        shrink(c, c->window * 7 / 10);
    c->lost = c->delivered = 0;
}

/* A packet of the peer's has met congestion on its way. */
void ib_congestion_marked(struct ib_qp *qp)
{
    static uint8_t reserved[CNP_SIZE];
    struct congestion *c = &qp->congestion;
    if (c->notified_at && qp->adapter->now - c->notified_at < CNP_INTERVAL)
        return;
    c->notified_at = qp->adapter->now;
    struct ib_packet packet = {
        .opcode = OP_CNP,
        .pkey = pkey_at(qp->adapter, qp->route.path.port, qp->route.pkey_index),
        .dest_qp = qp->dest_qp,
        .length = CNP_SIZE,
    };
    qp->adapter->counters[IB_CNP_SENT]++;
    ib_transmit(qp->adapter, &qp->route.path, &packet, &(struct iovec){reserved, CNP_SIZE}, 1);
}

/* A change of rate shows only after this long. */
static uint64_t reaction_time(const struct congestion *c)
{
    return GREATER(c->round_trip, SHORTEST_REACTION);
}

/* About the engine's own speed, 4 bytes a nanosecond. */
static uint64_t shortest_gap(const struct ib_qp *qp)
{
    return qp->mtu / 4;
}

static void recover_rate(struct ib_qp *qp)
{
    struct congestion *c = &qp->congestion;
    for (; c->gap && c->gap_changed_at + reaction_time(c) <= qp->adapter->now;
         c->gap_changed_at += reaction_time(c))
        c->gap = c->gap > shortest_gap(qp) ? c->gap - c->gap / 16 : 0;
}

void ib_congestion_notified(struct ib_qp *qp)
{
    struct congestion *c = &qp->congestion;
    qp->adapter->counters[IB_CNP_RECEIVED]++;
    if (c->slowed_at && qp->adapter->now - c->slowed_at < reaction_time(c))
        return;
    recover_rate(qp);
    uint64_t by_window = c->window ? c->round_trip / c->window : 0;
    uint64_t present = GREATER(c->gap, GREATER(by_window, shortest_gap(qp)));
    c->gap = LESSER(2 * present, LONGEST_GAP);
    c->slowed_at = c->gap_changed_at = qp->adapter->now;
}

/* The time that one packet takes at the present rate. The window binds requests alone. */
uint64_t ib_congestion_gap(struct ib_qp *qp, bool windowed)
{
    struct congestion *c = &qp->congestion;
    recover_rate(qp);
    /* Twice the window's own rate, so that pacing never keeps the window from growing. */
    uint64_t spread = windowed && is_far(c) ? c->shortest_trip / (2 * c->window) : 0;
    return GREATER(c->gap, spread);
}
