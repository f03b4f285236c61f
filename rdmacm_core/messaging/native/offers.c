/* Large messages, outward: we offer one, and write it into the windows that the peer grants.
 *
 * The peer decides which rail gets which part, and grants a part again if its rail is lost. So each
 * rail only fills its own windows, in order, and nothing here knows what the message still lacks.
 */
#include "protocol.h"

#include <stdlib.h>

/* Below 8 KiB, a copy costs less than a WRITE of its own. */
#define WORTH_GATHERING ((struct run_limits){8 << 10, 64 << 10})

void offer_send(struct rail *rail, struct operation *send)
{
    struct messenger *m = rail->m;
    struct grants *grants = &rail->grants;
    struct frame frame = {.kind = FRAME_OFFER, .word = m->window_limit, .size = send->buffers.size};

    m->offers.last = next_offer(m->offers.last);
    if (grants->has_ahead)
        grants->open[grants->count++] = grants->ahead;
    grants->has_ahead = false;
    stream_send(rail, frame, NULL, 0, 0);
}

/* The next two give the adapter a way to the request's bytes, which begin with the piece. */
static bool lend(struct rail *rail, struct operation *send, size_t offset,
                 struct verbs_request *request, struct posted *held)
{
    struct part piece = buffers_piece(&send->buffers, offset, request->length);

    if (piece.length == request->length) {
        held->send = send;
    } else if ((piece.bytes = held->copy = malloc(request->length))) {
        buffers_gather(&send->buffers, offset, piece.bytes, request->length);
    } else {
        fail(rail->m, CAUSE_NO_MEMORY);
        return false;
    }
    int64_t key = rail->verbs.calls->open_source(rail->verbs.pd, piece.bytes, request->length);
    if (key < 0) {
        free(held->copy);
        rail_fail(rail, CAUSE_VERB, -key);
        return false;
    }
    request->address = (uintptr_t)piece.bytes;
    request->lkey = held->key = key;
    return true;
}

static bool show_or_stage(struct rail *rail, struct operation *send, size_t offset,
                          struct verbs_request *request, struct posted *held)
{
    struct part piece = buffers_piece(&send->buffers, offset, request->length);
    const struct key *key = piece.length == request->length ? key_for(rail, piece, 0) : NULL;

    if (key) {
        request->address = address_for(key, piece);
        request->lkey = key->lkey;
        held->send = send;
        return true;
    }
    struct memory staged = work_stage(rail, request->length);
    buffers_gather(&send->buffers, offset, staged.bytes, staged.length);
    request->address = staged.address;
    request->lkey = staged.lkey;
    return staged.length;
}

bool offer_post(struct rail *rail, struct operation *send, size_t offset,
                struct verbs_request request)
{
    struct posted held = {0};

    if (!(movable(rail) ? lend : show_or_stage)(rail, send, offset, &request, &held))
        return false;
    send->requests += held.send != NULL;
    request.signaled = true;
    work_post(rail, &request, &held, 1);
    rail->counters.bytes_sent += request.length;
    return true;
}

/* How much the next WRITE carries: a piece of one part, or a run of parts copied together. */
static size_t piece_length(struct rail *rail, struct buffers *buffers, size_t offset, size_t limit)
{
    struct part piece = buffers_piece(buffers, offset, limit);

    if (movable(rail))
        return buffers_run(buffers, offset, limit, WORTH_GATHERING);
    if (key_for(rail, piece, 0))
        return piece.length;
    if (work_staging(rail, STAGED_AT_ONCE, NOTICE_NEEDS_STAGING) != POOL_PRESENT)
        return 0;
    limit = smaller(limit, rail->work.staging.memory.length / STAGED_AT_ONCE);
    return buffers_run(buffers, offset, limit, ANY_RUN);
}

static void answer(struct rail *rail, uint32_t written)
{
    struct grants *grants = &rail->grants;

    work_control(rail, (struct control){.kind = FRAME_WRITTEN, .word = written});
    grants->open[0] = grants->open[1];
    grants->count--;
    grants->filled = 0;
}

/* Post one WRITE. If that fills the window, it is added to written. */
static bool fill(struct rail *rail, struct operation *send, size_t *written)
{
    struct grants *grants = &rail->grants;
    struct grant grant = grants->open[0];

    if (!grant.window.length || grant.window.length > rail->m->window_limit ||
        grant.window.address > UINT64_MAX - grant.window.length ||
        grant.offset >= send->buffers.size) {
        violation(rail, "the peer granted a window that is empty, too large or wraps");
        return false;
    }
    size_t offset = grant.offset + grants->filled;
    size_t left = smaller(grant.window.length - grants->filled, send->buffers.size - offset);
    struct verbs_request write = {.opcode = VERBS_WRITE,
                                  .length = piece_length(rail, &send->buffers, offset,
                                                         smaller(left, rail->layout.max_request)),
                                  .remote_address = grant.window.address + grants->filled,
                                  .rkey = grant.window.rkey};
    if (!write.length || !offer_post(rail, send, offset, write))
        return false;
    grants->last_write = rail->work.last;
    grants->filled += write.length;
    if (write.length == left) {
        *written += grants->filled;
        answer(rail, grants->filled);
    }
    return true;
}

size_t offer_fill(struct messenger *m, struct operation *send)
{
    size_t written = 0;

    EACH_RAIL (rail, m)
        while (rail->grants.count && usable(rail) && work_room(rail) > 0 &&
               fill(rail, send, &written))
            ;
    return written;
}

void offer_decline(struct messenger *m)
{
    EACH_RAIL (rail, m)
        while (rail->grants.count && rail->state < RAIL_LOST)
            answer(rail, 0);
}

/* The peer takes its windows back when the ABORT comes. */
bool offer_drained(struct messenger *m)
{
    bool drained = !fence_pending(m);

    EACH_RAIL (rail, m) {
        const struct work_queue *work = &rail->work;
        uint64_t last_write = rail->grants.last_write;

        if (rail == m->stream.rail || !usable(rail))
            continue;
        if (rail->terms.reads && work->last_read < last_write && work_room(rail) > 0)
            confirm_post(rail, rail->terms.probe);
        drained &= (rail->terms.reads ? work->last_read_completed : work->retired) >= last_write;
    }
    return drained;
}

void offer_on_grant(struct rail *rail, uint32_t number, struct grant grant)
{
    struct messenger *m = rail->m;
    struct grants *grants = &rail->grants;

    if (grants->has_ahead || grants->count == MOST_WINDOWS) {
        violation(rail, "the peer granted too many windows");
    } else if (number == next_offer(m->offers.last)) {
        grants->ahead = grant;
        grants->has_ahead = true;
    } else if (m->sender.head.state >= OUTGOING_OFFERED && number == m->offers.last) {
        grants->open[grants->count++] = grant;
    } else { /* for a message that was cancelled meanwhile */
        work_control(rail, (struct control){.kind = FRAME_WRITTEN});
    }
}

/* An older number may come late, on another rail. */
void offer_on_received(struct messenger *m, uint32_t number)
{
    if (number == m->offers.last)
        m->offers.received = number;
}
