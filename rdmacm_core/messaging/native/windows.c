/* Large messages, inward: the peer writes them into windows that we grant, two at a time.
 *
 * The message goes to the buffers of the oldest receive if it can, and otherwise to memory of our
 * own, for the inbox. It changes between the two when a receive comes or gives up, and takes what
 * has arrived with it.
 *
 * Where keys can move, a window leads straight to the destination, and its key dies with its
 * answer. One more is granted ahead for the next message, which saves its sender a round trip.
 * Where they cannot, the windows are the two halves of a pool that is registered once and copied
 * from, unless the destination is a region that the peer may write.
 */
#include "protocol.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    LARGEST_AHEAD = 2 << 20,
    SMALL_PART = 128 << 10, /* below this, a copy costs less than a window of its own */
    LONGEST_RUN = 512 << 10 /* such a copy stays in the cache */
};

static struct window *window_at(struct messenger *m, unsigned index)
{
    return &m->intake.windows[(m->intake.first + index) % MOST_WINDOWS];
}

static struct buffers *destination(struct incoming *incoming)
{
    return incoming->receive ? &incoming->receive->buffers : &incoming->own;
}

static void unmap_bounce(struct window *window)
{
    if (window->bounce.length)
        munmap(window->bounce.bytes, window->bounce.length);
    window->bounce = (struct memory){0};
}

/* It is kept for the next window, since fresh pages cost more than a copy. */
static bool map_bounce(struct window *window, size_t length)
{
    if (window->bounce.length < length) {
        void *bytes =
            mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

        if (bytes == MAP_FAILED)
            return false;
        unmap_bounce(window);
        window->bounce = (struct memory){.bytes = bytes, .length = length};
    }
    return true;
}

static void revoke_key(struct messenger *m, struct window *window)
{
    if (window->key)
        m->verbs.calls->revoke(m->verbs.pd, window->key);
    window->key = 0;
}

/* Point a window's key at the destination. If the peer has answered it, all of it comes along. */
static void place(struct messenger *m, struct window *window, bool answered)
{
    struct incoming *incoming = &m->intake.message;
    struct memory piece = buffers_piece(destination(incoming), window->offset, window->length);

    if (piece.length < window->length) {
        if (!map_bounce(window, window->length))
            return fail(m, CAUSE_NO_MEMORY, 0);
        piece = window->bounce;
    } else {
        if (m->verbs.calls->prefault)
            m->verbs.calls->prefault(piece.bytes, piece.length);
        /* Or a peer that writes nothing would have us deliver old contents of the heap. */
        if (!answered && (!incoming->receive || incoming->receive->elastic))
            memset(piece.bytes, 0, piece.length);
    }
    window->state = piece.bytes == window->bounce.bytes ? WINDOW_BOUNCED : WINDOW_DIRECT;
    m->verbs.calls->move(m->verbs.pd, window->key, piece.bytes, window->length, !answered);
}

static bool serves_message(const struct window *window)
{
    return window->state != WINDOW_AHEAD && window->state != WINDOW_DISCARDED;
}

/* Have the message go to this receive, or with NULL to memory of our own. */
static void redirect(struct messenger *m, struct operation *receive, const struct window *answered)
{
    struct incoming *incoming = &m->intake.message;
    struct buffers *from = destination(incoming);
    struct message *left = incoming->message;

    if (!receive) {
        if (!(incoming->message = message_create(m, incoming->size)))
            return;
        incoming->part =
            (struct memory){.bytes = incoming->message->bytes, .length = incoming->size};
        incoming->own = (struct buffers){&incoming->part, 1, incoming->size, 0, 0};
    }
    incoming->receive = receive;
    buffers_copy(destination(incoming), from, incoming->received);
    for (unsigned i = 0; i < m->intake.count; i++) {
        struct window *window = window_at(m, i);

        if (window->key && serves_message(window))
            place(m, window, window == answered);
    }
    if (receive && !failed(m)) {
        free(left);
        incoming->message = NULL;
    }
    if (incoming->state == INCOMING_OFFERED)
        incoming->state = INCOMING_HELD;
}

static bool could_land_in(const struct messenger *m, const struct operation *receive)
{
    const struct incoming *incoming = &m->intake.message;

    return incoming->state != INCOMING_NONE && !incoming->receive && !incoming->withdrawn &&
           receive && receive == TAILQ_FIRST(&m->receives) && !messenger_has_message(m);
}

size_t messenger_wanted(const struct messenger *m, const struct operation *receive)
{
    bool wants = receive->elastic && !receive->buffers.count && could_land_in(m, receive);

    return wants ? m->intake.message.size : 0;
}

bool messenger_awaits_buffer(const struct messenger *m)
{
    return !TAILQ_EMPTY(&m->receives) && messenger_wanted(m, TAILQ_FIRST(&m->receives));
}

void messenger_lend(struct messenger *m, struct operation *receive, void *bytes, size_t length)
{
    receive->parts[0] = (struct memory){.bytes = bytes, .length = length};
    receive->buffers.count = 1;
    receive->buffers.size = length;
    advance(m);
}

static void land_in_receive(struct messenger *m)
{
    struct operation *receive = TAILQ_FIRST(&m->receives);

    if (could_land_in(m, receive) && m->intake.message.size <= receive->buffers.size) {
        redirect(m, receive, NULL);
        m->intake.message.state = INCOMING_ADMITTED;
    }
}

bool messenger_has_offer(const struct messenger *m)
{
    const struct incoming *incoming = &m->intake.message;

    return (incoming->state == INCOMING_OFFERED || incoming->state == INCOMING_HELD) &&
           inbox_has_room(m, 0);
}

void messenger_take_in(struct messenger *m)
{
    if (!messenger_has_offer(m))
        return;
    if (m->intake.message.state == INCOMING_OFFERED)
        redirect(m, NULL, NULL);
    m->intake.message.state = INCOMING_ADMITTED;
    advance(m);
}

static bool has_pool(struct messenger *m)
{
    if (m->intake.pool_state == POOL_ABSENT) {
        m->intake.pool_state = POOL_WANTED;
        m->host->notice(m->host, NOTICE_WANTS_WINDOWS, 0);
    }
    return m->intake.pool_state == POOL_PRESENT;
}

void intake_provide(struct messenger *m, const struct memory *pool)
{
    for (int i = 0; i < MOST_WINDOWS; i++) {
        struct memory *half = &m->intake.windows[i].bounce;

        *half = *pool;
        half->length /= MOST_WINDOWS;
        half->bytes += i * half->length;
        half->address += i * half->length;
    }
    m->intake.pool_state = POOL_PRESENT;
}

static bool open_key(struct messenger *m, struct window *window)
{
    int64_t key = m->verbs.calls->open_window(m->verbs.pd, window->length);

    if (key < 0)
        fail(m, CAUSE_VERB, -key);
    window->key = key < 0 ? 0 : key;
    return key >= 0;
}

static void send_grant(struct messenger *m, uint32_t number, struct grant grant)
{
    m->intake.count++;
    work_control(m, (struct control){.kind = FRAME_GRANT, .word = number, .grant = grant});
}

static bool grant_next(struct messenger *m)
{
    struct incoming *incoming = &m->intake.message;
    struct window *window = window_at(m, m->intake.count);
    struct buffers *to = destination(incoming);
    size_t limit = smaller(incoming->size - incoming->granted, incoming->window_limit);
    struct memory piece = buffers_piece(to, window->offset = incoming->granted, limit);

    if (movable(m)) {
        size_t run = buffers_run(to, window->offset, smaller(limit, LONGEST_RUN), SMALL_PART);

        window->length = run ? run : piece.length;
        if (!open_key(m, window))
            return false;
        place(m, window, false);
        piece = (struct memory){.rkey = window->key};
    } else if (piece.registered) {
        window->state = WINDOW_REGION;
        window->length = piece.length;
    } else if (has_pool(m)) {
        piece = window->bounce;
        window->state = WINDOW_BOUNCED;
        window->length = buffers_run(to, window->offset, smaller(limit, piece.length), SIZE_MAX);
    } else {
        return false;
    }
    incoming->granted += window->length;
    send_grant(m, m->intake.offers, (struct grant){piece.address, piece.rkey, window->length});
    return true;
}

static void grant_ahead(struct messenger *m)
{
    struct intake *intake = &m->intake;
    struct window *window = window_at(m, intake->count);

    window->state = WINDOW_AHEAD;
    window->length = intake->ahead_due;
    intake->ahead_due = 0;
    if (!open_key(m, window))
        return;
    /* Only a stream gets spare memory at once. A lone message may be the last for a long time. */
    if (intake->offers - intake->offers_at_rest > 1 && map_bounce(window, window->length))
        m->verbs.calls->move(m->verbs.pd, window->key, window->bounce.bytes, window->length, true);
    send_grant(m, next_offer(intake->offers), (struct grant){0, window->key, window->length});
}

static bool draining(const struct incoming *incoming)
{
    return incoming->receive && incoming->receive->verdict != OUTCOME_DONE;
}

void intake_advance(struct messenger *m)
{
    struct intake *intake = &m->intake;
    struct incoming *incoming = &intake->message;
    struct operation *first = TAILQ_FIRST(&m->receives);

    if (first && first->verdict != OUTCOME_DONE && intake_withdraw(m, first))
        finish(m, first, first->verdict);
    land_in_receive(m);
    while (incoming->state == INCOMING_ADMITTED && incoming->granted < incoming->size &&
           intake->count < MOST_WINDOWS && !draining(incoming) && !failed(m) && grant_next(m))
        ;
    bool all_granted = incoming->state == INCOMING_NONE || (incoming->state == INCOMING_ADMITTED &&
                                                            incoming->granted == incoming->size);
    if (intake->ahead_due && all_granted && intake->count < MOST_WINDOWS && !failed(m) &&
        inbox_has_room(m, incoming->message ? incoming->size : 0))
        grant_ahead(m);
}

void intake_on_offer(struct messenger *m, size_t size, uint32_t window_limit)
{
    struct intake *intake = &m->intake;
    struct window *last = intake->count ? window_at(m, intake->count - 1) : NULL;

    intake->offers = next_offer(intake->offers);
    intake->message =
        (struct incoming){.state = INCOMING_OFFERED, .size = size, .window_limit = window_limit};
    if (last && last->state == WINDOW_AHEAD) {
        last->state = WINDOW_UNPLACED;
        last->offset = 0;
        last->length = intake->message.granted = smaller(last->length, size);
    }
    intake->ahead_due = movable(m) ? smaller(window_limit, LARGEST_AHEAD) : 0;
    want_rest(m);
    land_in_receive(m);
    if (messenger_awaits_buffer(m))
        m->host->news(m->host, TAILQ_FIRST(&m->receives));
}

static void complete(struct messenger *m)
{
    struct incoming whole = m->intake.message;

    m->intake.message = (struct incoming){0};
    if (!whole.receive)
        return deliver(m, whole.message);
    whole.receive->covers = ++m->counters.messages_received;
    m->counters.bytes_received += whole.receive->size = whole.size;
    finish(m, whole.receive, OUTCOME_DONE);
}

void intake_on_written(struct messenger *m, uint32_t length)
{
    struct incoming *incoming = &m->intake.message;
    struct window *window = window_at(m, 0);
    bool serves = serves_message(window);

    if (serves && length && length != window->length)
        return violation(m, "the peer reports a length that it was not granted");
    if (length && window->state == WINDOW_UNPLACED)
        redirect(m, NULL, window);
    if (m->cause.kind == CAUSE_NO_MEMORY)
        return;
    revoke_key(m, window);
    m->intake.first++;
    m->intake.count--;
    if (!serves)
        return;
    if (!length)
        return intake_discard(m);
    if (window->state == WINDOW_BOUNCED)
        buffers_scatter(destination(incoming), window->offset, window->bounce.bytes, length);
    if ((incoming->received += length) == incoming->size)
        complete(m);
}

void intake_discard(struct messenger *m)
{
    for (unsigned i = 0; i < m->intake.count; i++) {
        struct window *window = window_at(m, i);

        if (serves_message(window)) {
            revoke_key(m, window);
            window->state = WINDOW_DISCARDED;
        }
    }
    free(m->intake.message.message);
    m->intake.message = (struct incoming){0};
}

bool intake_withdraw(struct messenger *m, struct operation *receive)
{
    if (m->intake.message.receive != receive)
        return true;
    for (unsigned i = 0; i < m->intake.count; i++)
        if (window_at(m, i)->state == WINDOW_REGION)
            return false;
    m->intake.message.withdrawn = true;
    redirect(m, NULL, NULL);
    return m->cause.kind != CAUSE_NO_MEMORY;
}

bool intake_rest(struct messenger *m)
{
    struct intake *intake = &m->intake;

    if (intake->message.state != INCOMING_NONE || intake->pool_state == POOL_WANTED)
        return false;
    for (unsigned i = 0; i < intake->count; i++) {
        struct window *window = window_at(m, i);

        if (window->state != WINDOW_AHEAD ||
            m->verbs.calls->move(m->verbs.pd, window->key, NULL, window->length, true))
            return false;
    }
    for (int i = 0; movable(m) && i < MOST_WINDOWS; i++)
        unmap_bounce(&intake->windows[i]);
    intake->pool_state = POOL_ABSENT;
    intake->offers_at_rest = intake->offers;
    return true;
}

void intake_release(struct messenger *m)
{
    for (int i = 0; movable(m) && i < MOST_WINDOWS; i++) {
        revoke_key(m, &m->intake.windows[i]);
        unmap_bounce(&m->intake.windows[i]);
    }
    m->intake.count = 0;
    intake_discard(m);
}
