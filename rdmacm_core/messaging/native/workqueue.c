/* The send queue: what is posted, what that holds, and when it is free again.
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

enum { SHORT_FRAME = HEADER_SIZE + GRANT_SIZE };

static struct posted *entry(const struct messenger *m, uint64_t id)
{
    return &m->work.entries[id % m->layout.send_depth];
}

static struct memory slice(struct memory memory, size_t offset, size_t length)
{
    memory.bytes += offset;
    memory.address += offset;
    memory.length = length;
    return memory;
}

bool work_init(struct messenger *m)
{
    struct work_queue *work = &m->work;
    struct memory memory = m->layout.send_ring;
    size_t slots = (size_t)m->layout.send_depth * SHORT_FRAME;

    work->last = work->completed = work->retired = work->signaled = FIRST_SEND_ID;
    if (memory.length)
        work->ring.memory = slice(memory, slots, memory.length - slots);
    return (work->entries = malloc(m->layout.send_depth * sizeof *work->entries)) != NULL;
}

/* Places for messages and transfers. Control frames may take it below zero. */
int work_room(const struct messenger *m)
{
    return (int)m->layout.send_depth - CONTROL_ROOM - (int)(m->work.last - m->work.retired);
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

static bool signal_due(const struct messenger *m)
{
    const struct work_queue *work = &m->work;

    return !m->terms.reads || work->last - work->signaled >= m->layout.send_depth / 8 ||
           work->ring.taken - work->ring.signaled > work->ring.memory.length / 4;
}

void work_post(struct messenger *m, struct verbs_request *requests, const struct posted *held,
               int count)
{
    struct work_queue *work = &m->work;

    for (int i = 0; i < count; i++) {
        struct posted *posted = entry(m, requests[i].id = ++work->last);

        *posted = held ? held[i] : (struct posted){0};
        posted->length = requests[i].length;
        posted->read = requests[i].opcode == VERBS_READ;
        posted->ring_end = work->ring.taken;
        posted->staging_end = work->staging.taken;
        work->transfer_requests += posted->of_transfer;
        work->transfer_bytes += posted->of_transfer ? posted->length : 0;
    }
    if ((requests[count - 1].signaled |= signal_due(m))) {
        work->signaled = work->last;
        work->ring.signaled = work->ring.taken;
    }
    int error = failed(m) ? 0 : m->verbs.calls->post_send(m->verbs.qp, requests, count);
    if (error)
        fail(m, CAUSE_VERB, -error);
    work->untransmitted = true;
}

static bool needs_ring(const struct messenger *m, size_t length)
{
    return length > m->layout.max_inline && length > SHORT_FRAME;
}

bool work_fits(const struct messenger *m, size_t frame_length)
{
    return work_room(m) > 0 &&
           (!needs_ring(m, frame_length) || ring_fits(&m->work.ring, frame_length));
}

/* Chooses where a frame is put together, and returns that place. */
static char *place_frame(struct messenger *m, struct verbs_request *request, size_t length)
{
    *request = (struct verbs_request){.opcode = VERBS_SEND, .length = length};
    if (length <= m->layout.max_inline && m->layout.max_inline) {
        request->inline_data = m->frame;
        return m->frame;
    }
    size_t slot = (m->work.last + 1) % m->layout.send_depth * SHORT_FRAME;
    struct memory place = needs_ring(m, length) ? ring_take(&m->work.ring, length)
                                                : slice(m->layout.send_ring, slot, length);
    request->address = place.address;
    request->lkey = place.lkey;
    return place.bytes;
}

void work_send(struct messenger *m, const struct frame *frame, struct buffers *buffers,
               size_t offset, size_t length)
{
    struct verbs_request request;
    size_t header = frame ? HEADER_SIZE : 0;
    char *bytes = place_frame(m, &request, header + length);

    if (frame)
        frame_encode(frame, bytes);
    buffers_gather(buffers, offset, bytes + header, length);
    work_post(m, &request, NULL, 1);
}

static void post_control(struct messenger *m, const struct control *control)
{
    struct verbs_request request;
    bool grants = control->kind == FRAME_GRANT;
    char *bytes = place_frame(m, &request, HEADER_SIZE + grants * GRANT_SIZE);

    frame_encode(
        &(struct frame){.word = control->word, .kind = control->kind, .credits = control->credits},
        bytes);
    if (grants)
        grant_encode(&control->grant, bytes + HEADER_SIZE);
    request.signaled = control->kind == FRAME_CLOSE;
    work_post(m, &request, NULL, 1);
}

void work_control(struct messenger *m, struct control control)
{
    struct work_queue *work = &m->work;

    if (work_room(m) > -CONTROL_ROOM && !work->control_count)
        post_control(m, &control);
    else if (work->control_count < MOST_WAITING_CONTROLS)
        work->controls[work->control_count++] = control;
    else
        violation(m, "the peer keeps asking for answers that it does not read");
}

static void post_waiting_controls(struct messenger *m)
{
    struct work_queue *work = &m->work;
    unsigned posted = 0;

    while (posted < work->control_count && work_room(m) > -CONTROL_ROOM)
        post_control(m, &work->controls[posted++]);
    work->control_count -= posted;
    for (unsigned i = 0; i < work->control_count; i++)
        work->controls[i] = work->controls[i + posted];
}

struct memory work_stage(struct messenger *m, size_t length)
{
    struct ring *staging = &m->work.staging;

    return ring_fits(staging, length) ? ring_take(staging, length) : (struct memory){0};
}

static void retire(struct messenger *m)
{
    struct work_queue *work = &m->work;
    struct posted *posted = entry(m, ++work->retired);

    if (posted->key)
        m->verbs.calls->revoke(m->verbs.pd, posted->key);
    free(posted->copy);
    work->ring.freed = posted->ring_end;
    work->staging.freed = posted->staging_end;
    work->transfer_requests -= posted->of_transfer;
    work->transfer_bytes -= posted->of_transfer ? posted->length : 0;
    m->counters.retired++;
}

void work_complete(struct messenger *m, uint64_t id)
{
    struct work_queue *work = &m->work;

    if (id > work->retired && entry(m, id)->read) {
        work->last_read_completed = id;
        m->counters.answers++;
    }
    if (id > work->completed)
        work->completed = id;
    while (work->retired < work->completed &&
           (!entry(m, work->retired + 1)->read || work->retired < work->last_read_completed))
        retire(m);
    post_waiting_controls(m);
    finish_retired(m);
}

void work_copy_lent(struct messenger *m, const struct operation *send)
{
    for (uint64_t id = m->work.retired + 1; id <= send->last_request; id++) {
        struct posted *posted = entry(m, id);

        if (posted->lender != send->serial)
            continue;
        if (!(posted->copy = malloc(posted->length)))
            return fail(m, CAUSE_NO_MEMORY, 0);
        m->verbs.calls->move(m->verbs.pd, posted->key, posted->copy, posted->length, false);
        posted->lender = 0;
    }
}

void work_release(struct messenger *m)
{
    uint64_t retired = m->counters.retired;

    while (m->work.retired < m->work.last)
        retire(m);
    m->counters.retired = retired;
    free(m->work.entries);
    m->work.entries = NULL;
}
