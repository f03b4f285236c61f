/* Messages, outward: whole, in fragments, or by an offer.
 *
 * Only the head of the queue of sends makes progress, so messages never interleave. A message is
 * committed when its last request is posted. Until then it can be cancelled: its grants are
 * answered with nothing, and an ABORT goes before the next message. From then on it will arrive.
 *
 * Where rails may rejoin, an offered message stays at the head until the peer has all of it, since
 * any window may be granted again. That also keeps the next message from overtaking it.
 */
#include "protocol.h"

enum {
    LARGEST_FRAGMENTED = 32 * 1024
}; /* above this, a window costs less than copying fragments */

bool messenger_can_send(const struct messenger *m)
{
    const struct rail *rail = stream_caught_up(m);

    return TAILQ_EMPTY(&m->sender.sends) && rail && work_room(rail) > 0 &&
           (m->raw || rail->log.credits > m->sender.owes_abort);
}

void send_start(struct messenger *m, struct operation *send)
{
    if (send->buffers.size > m->peer_max_message_size) {
        send->size = m->peer_max_message_size;
        finish(m, send, OUTCOME_TOO_LARGE);
    } else {
        enqueue(&m->sender.sends, send);
    }
}

enum outcome messenger_send_copy(struct messenger *m, struct buffers *message, size_t *limit)
{
    struct operation *send;

    if (m->state >= MESSENGER_CLOSING)
        return OUTCOME_ENDED;
    if (message->size > (*limit = m->peer_max_message_size))
        return OUTCOME_TOO_LARGE;
    if (!messenger_can_send(m)) {
        m->counters.credit_waits++;
        return OUTCOME_WOULD_BLOCK;
    }
    if (!(send = operation_create_copy(message)))
        return OUTCOME_NO_MEMORY;
    messenger_start(m, send);
    return m->state == MESSENGER_ENDED ? OUTCOME_ENDED : OUTCOME_DONE;
}

/* It has its verdict, and is done once the adapters have let go of its buffers. */
static void settle(struct messenger *m, struct operation *send)
{
    if (send->requests || failed(m))
        enqueue(&m->sender.posted, send);
    else
        finish(m, send, send->verdict);
}

void send_on_release(struct messenger *m, struct operation *send)
{
    if (!--send->requests && send->queue == &m->sender.posted && m->state != MESSENGER_ENDED)
        finish(m, send, send->verdict);
}

static void leave_head(struct messenger *m)
{
    offer_decline(m);
    m->sender.head = (struct outgoing){0};
}

static void commit(struct messenger *m, struct operation *send)
{
    bool awaits_receipt = m->rejoins && m->sender.head.state == OUTGOING_OFFERED;

    if (m->rejoins ? failed(m) : !usable(m->stream.rail))
        return; /* its last request was refused */
    m->counters.messages_sent++;
    m->counters.bytes_sent += send->buffers.size;
    if (awaits_receipt) {
        m->sender.head.state = OUTGOING_COMMITTED;
    } else {
        leave_head(m);
        settle(m, send);
    }
}

/* Each step from here to send_advance returns whether it got anywhere. */
static bool send_fragment(struct rail *rail, struct operation *send)
{
    struct messenger *m = rail->m;
    struct outgoing *head = &m->sender.head;
    size_t size = send->buffers.size, length = smaller(size - head->sent, rail->log.payload_size);
    struct frame frame = {.kind = FRAME_MORE};

    if (!stream_ready(m, length))
        return false;
    if (length == size)
        frame = (struct frame){.kind = FRAME_DATA, .word = m->counters.messages_received};
    else if (head->state == OUTGOING_NEW)
        frame = (struct frame){.kind = FRAME_BEGIN, .size = size};
    stream_send(rail, frame, &send->buffers, head->sent, length);
    head->state = OUTGOING_FRAGMENTS;
    if ((head->sent += length) == size)
        commit(m, send);
    return true;
}

static bool send_offer(struct rail *rail, struct operation *send)
{
    if (!stream_ready(rail->m, 0))
        return false;
    rail->m->sender.head.state = OUTGOING_OFFERED;
    offer_send(rail, send);
    return true;
}

static bool send_windows(struct messenger *m, struct operation *send)
{
    struct outgoing *head = &m->sender.head;

    if (head->state == OUTGOING_COMMITTED && m->offers.received == m->offers.last) {
        leave_head(m);
        settle(m, send);
        return true;
    }
    size_t written = offer_fill(m, send);
    /* A window that is granted again counts twice, which can only commit the message early. */
    if ((head->sent += written) >= send->buffers.size && head->state == OUTGOING_OFFERED)
        commit(m, send);
    return written;
}

static bool send_abort(struct messenger *m)
{
    struct rail *rail = offer_drained(m) ? stream_ready(m, 0) : NULL;

    if (rail) {
        m->sender.owes_abort = false;
        stream_send(rail, (struct frame){.kind = FRAME_ABORT}, NULL, 0, 0);
    }
    return rail != NULL;
}

static bool send_framed(struct messenger *m, struct operation *send)
{
    struct outgoing *head = &m->sender.head;
    bool may_stream = answers_revoke(m) && (!m->sender.owes_abort || send_abort(m));
    struct rail *rail = stream_caught_up(m);

    if (send && head->state >= OUTGOING_OFFERED)
        return send_windows(m, send);
    if (!send || !rail)
        return false;
    m->counters.credit_waits += !rail->log.credits && !head->starved;
    if ((head->starved = !rail->log.credits) || !may_stream)
        return false;
    size_t size = send->buffers.size;
    if (head->state == OUTGOING_FRAGMENTS || size <= rail->log.payload_size || !rail->terms.writes)
        return send_fragment(rail, send);
    if (!movable(rail) && buffers_registered(&send->buffers))
        return send_offer(rail, send);
    if (size <= LARGEST_FRAGMENTED)
        return send_fragment(rail, send);
    enum pool_state staging =
        movable(rail) ? POOL_PRESENT : work_staging(rail, STAGED_AT_ONCE, NOTICE_WANTS_STAGING);
    if (staging == POOL_WANTED)
        return false;
    return (staging == POOL_PRESENT ? send_offer : send_fragment)(rail, send);
}

static bool send_raw(struct messenger *m, struct operation *send)
{
    struct rail *rail = m->stream.rail;

    if (!send || !usable(rail) || work_room(rail) <= 0)
        return false;
    size_t size = send->buffers.size;
    if (size <= rail->layout.max_frame) {
        if (!work_fits(rail, size))
            return false;
        work_send(rail, NULL, &send->buffers, 0, size);
        rail->counters.bytes_sent += size;
    } else {
        struct part piece = buffers_piece(&send->buffers, 0, size);
        bool direct = movable(rail) || (piece.length == size && key_for(rail, piece, 0));
        enum pool_state staging =
            direct ? POOL_PRESENT : work_staging(rail, size, NOTICE_WANTS_STAGING);

        if (staging == POOL_DENIED) {
            work_rest(rail, false); /* so that the next send asks again */
            m->dropped |= send->detached;
            finish(m, send, OUTCOME_NO_MEMORY);
            return true;
        }
        if (staging == POOL_WANTED ||
            !offer_post(rail, send, 0,
                        (struct verbs_request){.opcode = VERBS_SEND, .length = size}))
            return false;
    }
    commit(m, send);
    return true;
}

void send_advance(struct messenger *m)
{
    while (!failed(m) && (m->raw ? send_raw : send_framed)(m, TAILQ_FIRST(&m->sender.sends)))
        ;
}

/* It will arrive, but its caller cannot wait for that. */
static void go_on_from_copy(struct messenger *m, struct operation *send)
{
    struct operation *copy = operation_create_copy(&send->buffers);

    if (!copy)
        return fail(m, CAUSE_NO_MEMORY);
    copy->serial = send->serial;
    copy->queue = &m->sender.sends;
    TAILQ_INSERT_AFTER(copy->queue, send, copy, link);
}

void send_cancel(struct messenger *m, struct operation *send, enum outcome why)
{
    struct sender *sender = &m->sender;
    bool is_head = send == TAILQ_FIRST(&sender->sends);

    if (is_head && sender->head.state == OUTGOING_COMMITTED) {
        go_on_from_copy(m, send);
    } else if (send->queue == &sender->sends) {
        send->verdict = why;
        sender->owes_abort |= is_head && sender->head.state != OUTGOING_NEW;
        if (is_head)
            leave_head(m);
    }
    EACH_RAIL (rail, m)
        work_copy_lent(rail, send);
    settle(m, send);
}
