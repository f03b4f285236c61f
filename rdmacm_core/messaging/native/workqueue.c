/* A rail's send queue: what is posted, what that holds, and when it is free again.
 *
 * Requests retire in order, and a signalled completion accounts for all before it but READs:
 * Linux's siw completes a SEND or WRITE as soon as it is out, ahead of a READ that is not answered
 * yet. The last of each run of READs is signalled, and so are enough SENDs that room always comes
 * back.
 *
 * A frame goes inline if the device can take it so. Otherwise a short one goes from a slot that
 * belongs to its place in the queue, so that a control frame always fits, and a long one through
 * the ring behind those slots.
 */
#include "protocol.h"

#include <stdlib.h>
#include <string.h>

enum { SHORT_FRAME = HEADER_SIZE + TARGET_SIZE };

static struct posted *entry(const struct rail *rail, uint64_t id)
{
    return &rail->work.entries[id % rail->layout.send_depth];
}

static struct memory slice(struct memory memory, size_t offset, size_t length)
{
    memory.bytes += offset;
    memory.address += offset;
    memory.length = length;
    return memory;
}

bool work_init(struct rail *rail)
{
    struct work_queue *work = &rail->work;
    struct memory memory = rail->layout.send_ring;
    size_t slots = (size_t)rail->layout.send_depth * SHORT_FRAME;

    work->last = work->completed = work->retired = work->signaled = FIRST_SEND_ID;
    work->last_read = work->last_read_completed = FIRST_SEND_ID;
    if (memory.length)
        work->ring.memory = slice(memory, slots, memory.length - slots);
    return (work->entries = malloc(rail->layout.send_depth * sizeof *work->entries)) != NULL;
}

/* Places for messages and transfers. Control frames may take it below zero. */
int work_room(const struct rail *rail)
{
    return (int)rail->layout.send_depth - CONTROL_ROOM -
           (int)(rail->work.last - rail->work.retired);
}

/* Where length bytes would start, passing over the end of the ring if they do not fit there. */
static uint64_t ring_start(const struct ring *ring, size_t length)
{
    size_t left = ring->memory.length - ring->taken % ring->memory.length;

    return ring->taken + (left < length ? left : 0);
}

static bool ring_fits(const struct ring *ring, size_t length)
{
    return ring->taken == ring->freed ||
           ring_start(ring, length) + length - ring->freed <= ring->memory.length;
}

static struct memory ring_take(struct ring *ring, size_t length)
{
    uint64_t start = ring_start(ring, length);

    ring->taken = start + length;
    return slice(ring->memory, start % ring->memory.length, length);
}

static bool signal_due(const struct rail *rail)
{
    const struct work_queue *work = &rail->work;

    return !rail->terms.reads || work->last - work->signaled >= rail->layout.send_depth / 8 ||
           work->ring.taken - work->ring.signaled > work->ring.memory.length / 4;
}

void work_post(struct rail *rail, struct verbs_request *requests, const struct posted *held,
               int count)
{
    struct work_queue *work = &rail->work;

    for (int i = 0; i < count; i++) {
        struct posted *posted = entry(rail, requests[i].id = ++work->last);

        *posted = held ? held[i] : (struct posted){0};
        posted->length = requests[i].length;
        if ((posted->read = requests[i].opcode == VERBS_READ))
            work->last_read = work->last;
    }
    entry(rail, work->last)->ring_end = work->ring.taken;
    entry(rail, work->last)->staging_end = work->staging.taken;
    if ((requests[count - 1].signaled |= signal_due(rail))) {
        work->signaled = work->last;
        work->ring.signaled = work->ring.taken;
    }
    int error = broken(rail) ? 0 : rail->verbs.calls->post_send(rail->verbs.qp, requests, count);
    if (error)
        rail_fail(rail, CAUSE_VERB, -error);
    work->untransmitted = true;
}

static bool needs_ring(const struct rail *rail, size_t length)
{
    return length > rail->layout.max_inline && length > SHORT_FRAME;
}

bool work_fits(const struct rail *rail, size_t frame_length)
{
    return work_room(rail) > 0 &&
           (!needs_ring(rail, frame_length) || ring_fits(&rail->work.ring, frame_length));
}

/* Chooses where a frame is put together, and returns that place. */
static char *place_frame(struct rail *rail, struct verbs_request *request, size_t length)
{
    *request = (struct verbs_request){.opcode = VERBS_SEND, .length = length};
    if (length <= rail->layout.max_inline && rail->layout.max_inline) {
        request->inline_data = rail->frame;
        return rail->frame;
    }
    size_t slot = (rail->work.last + 1) % rail->layout.send_depth * SHORT_FRAME;
    struct memory place = needs_ring(rail, length) ? ring_take(&rail->work.ring, length)
                                                   : slice(rail->layout.send_ring, slot, length);
    request->address = place.address;
    request->lkey = place.lkey;
    return place.bytes;
}

void work_send(struct rail *rail, const struct frame *frame, struct buffers *buffers, size_t offset,
               size_t length)
{
    struct verbs_request request;
    size_t header = frame ? HEADER_SIZE : 0;
    char *bytes = place_frame(rail, &request, header + length);

    if (frame)
        frame_encode(frame, bytes);
    buffers_gather(buffers, offset, bytes + header, length);
    request.signaled = frame && frame->kind == FRAME_CLOSE;
    work_post(rail, &request, NULL, 1);
}

void work_send_frame(struct rail *rail, const struct frame *frame)
{
    struct part part = {.bytes = (char *)frame->body, .length = frame->length};
    struct buffers body = buffers_of(&part);

    work_send(rail, frame, &body, 0, part.length);
}

static void post_control(struct rail *rail, const struct control *control)
{
    char body[TARGET_SIZE];
    bool grants = control->kind == FRAME_GRANT;

    if (grants)
        target_encode(&control->window, body);
    work_send_frame(rail, &(struct frame){control->size, control->word, control->kind,
                                          control->credits, body, grants * sizeof body});
}

void work_control(struct rail *rail, struct control control)
{
    struct work_queue *work = &rail->work;

    if (broken(rail))
        return;
    if (work_room(rail) > -CONTROL_ROOM && !work->control_count)
        post_control(rail, &control);
    else if (work->control_count < MOST_WAITING_CONTROLS)
        work->controls[work->control_count++] = control;
    else
        violation(rail, "the peer keeps asking for answers that it does not read");
}

static void post_waiting_controls(struct rail *rail)
{
    struct work_queue *work = &rail->work;
    unsigned posted = 0;

    while (posted < work->control_count && work_room(rail) > -CONTROL_ROOM)
        post_control(rail, &work->controls[posted++]);
    work->control_count -= posted;
    for (unsigned i = 0; i < work->control_count; i++)
        work->controls[i] = work->controls[i + posted];
}

enum pool_state work_staging(struct rail *rail, size_t size, enum notice notice)
{
    struct work_queue *work = &rail->work;
    bool too_small = work->staging_state == POOL_PRESENT && work->staging.memory.length < size;
    bool insists = work->staging_state == POOL_DENIED && notice == NOTICE_NEEDS_STAGING;

    if (too_small && work->staging.taken != work->staging.freed)
        return POOL_WANTED;
    if (too_small || insists || work->staging_state == POOL_ABSENT) {
        work->staging_state = POOL_WANTED;
        rail_notice(rail, notice, size);
    }
    return work->staging_state;
}

void work_provide(struct rail *rail, const struct memory *pool)
{
    rail->work.staging_state = pool ? POOL_PRESENT : POOL_DENIED;
    rail->work.staging.memory = pool ? *pool : (struct memory){0};
}

struct memory work_stage(struct rail *rail, size_t length)
{
    struct ring *staging = &rail->work.staging;
    bool fits = rail->work.staging_state == POOL_PRESENT && length <= staging->memory.length &&
                ring_fits(staging, length);

    return fits ? ring_take(staging, length) : (struct memory){0};
}

bool work_rest(struct rail *rail, bool only_ask)
{
    struct work_queue *work = &rail->work;
    bool idle = work->staging.taken == work->staging.freed && work->staging_state != POOL_WANTED;

    if (idle && !only_ask)
        work->staging_state = POOL_ABSENT;
    return idle;
}

static void release(struct rail *rail, struct posted *posted)
{
    struct work_queue *work = &rail->work;

    if (posted->key)
        rail->verbs.calls->revoke(rail->verbs.pd, posted->key);
    free(posted->copy);
    work->ring.freed = larger(work->ring.freed, posted->ring_end);
    work->staging.freed = larger(work->staging.freed, posted->staging_end);
    if (posted->send)
        send_on_release(rail->m, posted->send);
}

static void retire(struct rail *rail)
{
    struct posted *posted = entry(rail, ++rail->work.retired);

    if (posted->bounce)
        memcpy(posted->sink, posted->bounce, posted->length);
    release(rail, posted);
    rail->counters.retired++;
}

void work_complete(struct rail *rail, uint64_t id)
{
    struct work_queue *work = &rail->work;

    if (id > work->retired && entry(rail, id)->read) {
        work->last_read_completed = id;
        rail->counters.answers++;
    }
    if (id > work->completed)
        work->completed = id;
    while (work->retired < work->completed &&
           (!entry(rail, work->retired + 1)->read || work->retired < work->last_read_completed))
        retire(rail);
    post_waiting_controls(rail);
    batches_retire(rail);
    confirm_retire(rail);
}

void work_copy_lent(struct rail *rail, struct operation *send)
{
    const struct work_queue *work = &rail->work;

    for (uint64_t id = work->retired + 1; send->requests && work->entries && id <= work->last;
         id++) {
        struct posted *posted = entry(rail, id);

        if (posted->send != send || !posted->key)
            continue;
        if (!(posted->copy = malloc(posted->length)))
            return fail(rail->m, CAUSE_NO_MEMORY);
        rail->verbs.calls->move(rail->verbs.pd, posted->key, posted->copy, posted->length, false);
        posted->send = NULL;
        send->requests--;
    }
}

/* They do not count as retired, since the peer may have none of them. */
void work_release(struct rail *rail)
{
    struct work_queue *work = &rail->work;

    for (uint64_t id = work->retired + 1; work->entries && id <= work->last; id++)
        release(rail, entry(rail, id));
    free(work->entries);
    work->entries = NULL;
}
