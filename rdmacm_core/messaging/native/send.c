/* Messages, outward: whole, in fragments, or written into windows that the peer grants.
 *
 * Only the head of the queue of sends makes progress, so messages never interleave. A message is
 * committed when its last request is posted. Until then it can be cancelled: its grants are
 * answered with nothing, and an ABORT goes before the next message. From then on it will arrive.
 */
#include "protocol.h"

#include <stdlib.h>

enum {
    LARGEST_FRAGMENTED = 32 * 1024, /* above this, a window costs less than copying fragments */
    SMALL_PART = 8 * 1024,          /* below this, a copy costs less than a WRITE of its own */
    LONGEST_RUN = 64 * 1024,
    STAGED_AT_ONCE = 4, /* pieces in the staging pool, so that copying and writing overlap */
};

bool messenger_can_send(const struct messenger *m)
{
    return TAILQ_EMPTY(&m->sends) && work_room(m) > 0 &&
           (m->layout.raw || m->sender.credits > m->sender.owes_abort);
}

void send_start(struct messenger *m, struct operation *send)
{
    if (send->buffers.size > m->terms.max_message_size) {
        send->size = m->terms.max_message_size;
        finish(m, send, OUTCOME_TOO_LARGE);
    } else {
        enqueue(&m->sends, send);
    }
}

enum outcome messenger_send_copy(struct messenger *m, struct buffers *message, size_t *limit)
{
    struct operation *send;

    if (m->state >= MESSENGER_CLOSING)
        return OUTCOME_ENDED;
    if (message->size > (*limit = m->terms.max_message_size))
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

static void decline_grants(struct messenger *m)
{
    for (; m->sender.message.grant_count; m->sender.message.grant_count--)
        work_control(m, (struct control){.kind = FRAME_WRITTEN});
}

static void commit(struct messenger *m, struct operation *send)
{
    if (failed(m))
        return; /* its last request was refused */
    decline_grants(m);
    m->sender.message = (struct outgoing){0};
    m->counters.messages_sent++;
    m->counters.bytes_sent += send->buffers.size;
    settle(m, send);
}

static void send_credited(struct messenger *m, struct frame frame, struct buffers *payload,
                          size_t length)
{
    m->sender.credits--;
    frame.credits = credits_to_return(m);
    work_send(m, &frame, payload, m->sender.message.offset, length);
}

/* Each step from here to send_advance returns whether it got anywhere. */
static bool send_fragment(struct messenger *m, struct operation *send)
{
    struct outgoing *message = &m->sender.message;
    size_t size = send->buffers.size;
    size_t length = smaller(size - message->offset, m->sender.payload_size);
    struct frame frame = {.kind = FRAME_MORE};

    if (!work_fits(m, HEADER_SIZE + length))
        return false;
    if (length == size)
        frame = (struct frame){.kind = FRAME_DATA, .word = m->counters.messages_received};
    else if (message->state == OUTGOING_NEW)
        frame = (struct frame){.kind = FRAME_BEGIN, .size = size};
    send_credited(m, frame, &send->buffers, length);
    message->state = OUTGOING_FRAGMENTS;
    if ((message->offset += length) == size)
        commit(m, send);
    return true;
}

static bool offer(struct messenger *m, struct operation *send)
{
    struct sender *sender = &m->sender;
    struct frame frame = {
        .kind = FRAME_OFFER, .word = m->layout.max_request, .size = send->buffers.size};

    sender->offers = next_offer(sender->offers);
    sender->message.state = OUTGOING_OFFERED;
    if (sender->has_ahead)
        sender->message.grants[sender->message.grant_count++] = sender->ahead;
    sender->has_ahead = false;
    send_credited(m, frame, NULL, 0);
    return true;
}

/* Asks for a pool of at least that size, if there is none. */
static enum pool_state staging_for(struct messenger *m, size_t size)
{
    struct work_queue *work = &m->work;
    bool too_small = work->staging_state == POOL_PRESENT && work->staging.memory.length < size;

    if (too_small && work->staging.taken != work->staging.freed)
        return POOL_WANTED;
    if (too_small || work->staging_state == POOL_ABSENT) {
        work->staging_state = POOL_WANTED;
        m->host->notice(m->host, NOTICE_WANTS_STAGING, size);
    }
    return work->staging_state;
}

/* Gives the adapter a way to the next length bytes, which are in the piece unless it is shorter. */
static bool expose(struct messenger *m, struct operation *send, struct memory *piece, size_t length,
                   struct posted *held)
{
    size_t offset = m->sender.message.offset;
    bool whole = piece->length == length;

    if (whole && piece->registered)
        return true;
    if (!movable(m))
        *piece = work_stage(m, length);
    else if (!whole)
        *piece = (struct memory){.bytes = held->copy = malloc(length), .length = length};
    if (!piece->bytes) {
        if (movable(m))
            fail(m, CAUSE_NO_MEMORY, 0);
        return false;
    }
    if (!movable(m) || !whole) {
        buffers_gather(&send->buffers, offset, piece->bytes, length);
        piece->registered = false;
    }
    if (movable(m)) {
        int64_t key = m->verbs.calls->open_source(m->verbs.pd, piece->bytes, length);

        if (key < 0) {
            free(held->copy);
            fail(m, CAUSE_VERB, -key);
            return false;
        }
        piece->address = (uintptr_t)piece->bytes;
        piece->lkey = held->key = key;
        held->lender = whole ? send->serial : 0;
    }
    return true;
}

static bool post_piece(struct messenger *m, struct operation *send, struct verbs_request request)
{
    struct memory piece = buffers_piece(&send->buffers, m->sender.message.offset, request.length);
    struct posted held = {0};

    if (!expose(m, send, &piece, request.length, &held))
        return false;
    request.address = piece.address;
    request.lkey = piece.lkey;
    request.signaled = true;
    work_post(m, &request, &held, 1);
    if (held.lender || piece.registered)
        send->last_request = request.id;
    m->sender.message.offset += request.length;
    return true;
}

/* How much the next WRITE carries: a piece of one part, or a run of parts copied together. */
static size_t piece_length(struct messenger *m, struct operation *send, size_t limit)
{
    size_t offset = m->sender.message.offset;
    struct memory piece = buffers_piece(&send->buffers, offset, limit);

    if (piece.registered)
        return piece.length;
    if (!movable(m)) {
        limit = smaller(limit, m->work.staging.memory.length / STAGED_AT_ONCE);
        return buffers_run(&send->buffers, offset, limit, SIZE_MAX);
    }
    size_t run = buffers_run(&send->buffers, offset, smaller(limit, LONGEST_RUN), SMALL_PART);
    return run ? run : piece.length;
}

static bool fill_window(struct messenger *m, struct operation *send)
{
    struct outgoing *message = &m->sender.message;
    struct grant grant = message->grants[0];

    if (!message->grant_count)
        return false;
    if (!grant.length || grant.length > m->layout.max_request ||
        grant.address > UINT64_MAX - grant.length) {
        violation(m, "the peer granted a window that is empty, too large or wraps");
        return false;
    }
    size_t left = smaller(grant.length - message->filled, send->buffers.size - message->offset);
    struct verbs_request write = {.opcode = VERBS_WRITE,
                                  .length = piece_length(m, send, left),
                                  .remote_address = grant.address + message->filled,
                                  .rkey = grant.rkey};
    if (!post_piece(m, send, write))
        return false;
    message->filled += write.length;
    if (write.length == left) {
        work_control(m, (struct control){.kind = FRAME_WRITTEN, .word = message->filled});
        message->grants[0] = message->grants[1];
        message->grant_count--;
        message->filled = 0;
    }
    if (message->offset == send->buffers.size)
        commit(m, send);
    return true;
}

static bool send_framed(struct messenger *m, struct operation *send)
{
    struct outgoing *message = &m->sender.message;
    size_t size = send->buffers.size;

    if (message->state == OUTGOING_OFFERED)
        return fill_window(m, send);
    m->counters.credit_waits += !m->sender.credits && !message->starved;
    if ((message->starved = !m->sender.credits))
        return false;
    if (message->state == OUTGOING_FRAGMENTS || size <= m->sender.payload_size || !m->terms.writes)
        return send_fragment(m, send);
    if (buffers_registered(&send->buffers))
        return offer(m, send);
    if (size <= LARGEST_FRAGMENTED)
        return send_fragment(m, send);
    enum pool_state staging = movable(m) ? POOL_PRESENT : staging_for(m, STAGED_AT_ONCE);
    if (staging == POOL_WANTED)
        return false;
    return staging == POOL_PRESENT ? offer(m, send) : send_fragment(m, send);
}

static bool send_raw(struct messenger *m, struct operation *send)
{
    size_t size = send->buffers.size;

    if (size <= m->layout.max_frame) {
        if (!work_fits(m, size))
            return false;
        work_send(m, NULL, &send->buffers, 0, size);
    } else {
        struct memory piece = buffers_piece(&send->buffers, 0, size);
        bool direct = movable(m) || (piece.registered && piece.length == size);
        enum pool_state staging = direct ? POOL_PRESENT : staging_for(m, size);

        if (staging == POOL_DENIED) {
            m->work.staging_state = POOL_ABSENT;
            m->dropped_send |= send->detached;
            finish(m, send, OUTCOME_NO_MEMORY);
            return true;
        }
        if (staging == POOL_WANTED ||
            !post_piece(m, send, (struct verbs_request){.opcode = VERBS_SEND, .length = size}))
            return false;
    }
    commit(m, send);
    return true;
}

void send_advance(struct messenger *m)
{
    struct sender *sender = &m->sender;

    while (!failed(m) && work_room(m) > 0) {
        struct operation *send = TAILQ_FIRST(&m->sends);

        if (sender->owes_abort && sender->credits) {
            sender->owes_abort = false;
            send_credited(m, (struct frame){.kind = FRAME_ABORT}, NULL, 0);
        } else if (!send || !(m->layout.raw ? send_raw : send_framed)(m, send)) {
            break;
        }
    }
}

void send_cancel(struct messenger *m, struct operation *send, enum outcome why)
{
    if (send == TAILQ_FIRST(&m->sends)) {
        decline_grants(m);
        m->sender.owes_abort |= m->sender.message.state != OUTGOING_NEW;
        m->sender.message = (struct outgoing){0};
    }
    if (send->queue == &m->sends)
        send->verdict = why;
    if (movable(m)) {
        work_copy_lent(m, send);
        send->last_request = failed(m) ? send->last_request : 0;
    }
    settle(m, send);
}

void send_on_grant(struct messenger *m, uint32_t number, struct grant grant)
{
    struct sender *sender = &m->sender;
    struct outgoing *message = &sender->message;

    if (sender->has_ahead || message->grant_count == MOST_WINDOWS) {
        violation(m, "the peer granted too many windows");
    } else if (number == next_offer(sender->offers)) {
        sender->ahead = grant;
        sender->has_ahead = true;
    } else if (message->state == OUTGOING_OFFERED && number == sender->offers) {
        message->grants[message->grant_count++] = grant;
    } else { /* for a message that was cancelled meanwhile */
        work_control(m, (struct control){.kind = FRAME_WRITTEN});
    }
}
