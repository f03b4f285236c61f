/* The stream: the frames that take a credit, which reach the peer once and in order.
 *
 * It uses one rail at a time. A rail is ordered, so frames need no numbers: both sides count them.
 * Where rails may rejoin, each frame is kept in its rail's log until its credit comes back. If the
 * rail is lost, the peer's count says which of them to send again, and nothing else goes until
 * then.
 */
#include "protocol.h"

#include <stdlib.h>

struct logged_frame {
    STAILQ_ENTRY(logged_frame) link;
    struct frame frame;
    char bytes[];
};

/* A rail that joins starts with no credits, or joining would be a way past a full inbox. */
void stream_meet(struct rail *rail)
{
    rail->log.credits = rail->terms.number ? 0 : rail->terms.credits;
    rail->log.payload_size = smaller(rail->terms.slot_size, rail->layout.max_frame) - HEADER_SIZE;
}

struct rail *stream_caught_up(const struct messenger *m)
{
    return usable(m->stream.rail) && STAILQ_EMPTY(&m->stream.replay) ? m->stream.rail : NULL;
}

static bool takes(const struct rail *rail, size_t length)
{
    return rail->log.credits &&
           work_fits(rail, HEADER_SIZE + smaller(length, rail->log.payload_size));
}

struct rail *stream_ready(const struct messenger *m, size_t length)
{
    struct rail *rail = stream_caught_up(m);

    return rail && takes(rail, length) ? rail : NULL;
}

static void keep(struct rail *rail, struct frame frame, struct buffers *payload, size_t offset,
                 size_t length)
{
    struct logged_frame *logged = malloc(sizeof *logged + length);

    if (!logged)
        return fail(rail->m, CAUSE_NO_MEMORY);
    logged->frame = frame;
    logged->frame.body = logged->bytes;
    logged->frame.length = length;
    buffers_gather(payload, offset, logged->bytes, length);
    STAILQ_INSERT_TAIL(&rail->log.frames, logged, link);
    rail->log.count++;
}

void stream_send(struct rail *rail, struct frame frame, struct buffers *payload, size_t offset,
                 size_t length)
{
    if (rail->m->rejoins)
        keep(rail, frame, payload, offset, length);
    rail->log.credits--;
    rail->counters.bytes_sent += frame.kind == FRAME_REVOKED ? 0 : length;
    frame.credits = credits_to_return(rail);
    work_send(rail, &frame, payload, offset, length);
}

static void drop_first(struct logged_frames *frames)
{
    struct logged_frame *first = STAILQ_FIRST(frames);

    STAILQ_REMOVE_HEAD(frames, link);
    free(first);
}

static void drop_received(struct log *log, uint32_t left)
{
    for (; log->count > left; log->count--, log->dropped++)
        drop_first(&log->frames);
}

bool stream_on_credits(struct rail *rail, uint32_t credits)
{
    if ((rail->log.credits += credits) > rail->terms.credits)
        return false;
    drop_received(&rail->log, rail->terms.credits - rail->log.credits);
    return true;
}

bool stream_rewind(struct rail *rail, uint32_t streamed)
{
    struct log *log = &rail->log;
    struct logged_frames *replay = &rail->m->stream.replay;
    uint32_t received = streamed - log->dropped;

    if (received > log->count)
        return false;
    drop_received(log, log->count - received);
    STAILQ_CONCAT(&log->frames, replay);
    STAILQ_CONCAT(replay, &log->frames);
    log->count = 0;
    return true;
}

static bool ranks_before(const struct rail *one, const struct rail *other)
{
    return one->terms.rank != other->terms.rank ? one->terms.rank < other->terms.rank
                                                : one->terms.number < other->terms.number;
}

static struct rail *choose_rail(struct messenger *m)
{
    struct rail *best = NULL;

    EACH_RAIL (rail, m) {
        if (rail->log.count)
            return NULL;
        if (usable(rail) && (!best || ranks_before(rail, best)))
            best = rail;
    }
    return best;
}

/* This rail's slots may be smaller than those that the frame was made for. */
static void replay_first(struct rail *rail)
{
    struct logged_frames *replay = &rail->m->stream.replay;
    struct frame *rest = &STAILQ_FIRST(replay)->frame, frame = *rest;
    size_t room = rail->log.payload_size;
    struct part part = {.bytes = (char *)rest->body, .length = smaller(rest->length, room)};
    struct buffers payload = buffers_of(&part);

    if (rest->kind == FRAME_REVOKED)
        part.length -= part.length % ID_SIZE;
    else if (rest->kind == FRAME_DATA && part.length < rest->length)
        frame = (struct frame){.kind = FRAME_BEGIN, .size = rest->length};
    stream_send(rail, frame, &payload, 0, part.length);
    *rest = (struct frame){.kind = rest->kind == FRAME_REVOKED ? FRAME_REVOKED : FRAME_MORE,
                           .body = rest->body + part.length,
                           .length = rest->length - part.length};
    if (!rest->length)
        drop_first(replay);
}

void stream_advance(struct messenger *m)
{
    struct stream *stream = &m->stream;

    if (!stream->rail)
        stream->rail = choose_rail(m);
    while (!STAILQ_EMPTY(&stream->replay) && usable(stream->rail) &&
           takes(stream->rail, STAILQ_FIRST(&stream->replay)->frame.length))
        replay_first(stream->rail);
}

void stream_free(struct logged_frames *frames)
{
    while (!STAILQ_EMPTY(frames))
        drop_first(frames);
}
