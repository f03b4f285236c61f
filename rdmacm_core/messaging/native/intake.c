/* Large messages, inward: where the one on offer goes, and which rail gets a window for which part.
 *
 * It goes to the buffers of the oldest receive if it can, and otherwise to memory of our own, for
 * the inbox. It changes between the two when a receive comes or gives up, and takes what has
 * arrived with it.
 *
 * Each of its bytes is in one of three places: received, in an open window, or ungranted. Those of
 * a lost rail's windows become ungranted again, as gaps. Where keys can move, one window is granted
 * ahead for the next message, which saves its sender a round trip.
 */
#include "protocol.h"

#include <stdlib.h>

enum { LARGEST_AHEAD = 2 << 20 };

/* The windows that the message on offer has open. */
#define EACH_WINDOW(rail, window, m)                                                               \
    EACH_RAIL (rail, m)                                                                            \
        for (unsigned index = 0; index < rail->windows.count; index++)                             \
            if (window_serves(window = window_at(rail, index)))

static struct buffers *destination(struct incoming *incoming)
{
    return incoming->receive ? &incoming->receive->buffers : &incoming->own;
}

/* Whether the destination is memory that nobody has written yet. */
static bool is_fresh(const struct incoming *incoming)
{
    return !incoming->receive || incoming->receive->elastic;
}

/* Open windows are left out, since the peer may be writing them. Their keys take them along. */
static void copy_received(struct messenger *m, struct buffers *to, struct buffers *from)
{
    size_t furthest = m->intake.message.furthest;
    struct window *window;

    for (size_t offset = 0; offset < furthest;) {
        size_t end = furthest, next = furthest;

        EACH_WINDOW (rail, window, m) {
            if (window->offset >= offset && window->offset < end) {
                end = window->offset;
                next = end + window->length;
            }
        }
        buffers_copy(to, from, offset, end - offset);
        offset = next;
    }
}

/* Have the message go to this receive, or with NULL to memory of our own. */
static void redirect(struct messenger *m, struct operation *receive, const struct window *answered)
{
    struct incoming *incoming = &m->intake.message;
    struct buffers *from = destination(incoming);
    struct message *left = incoming->message;
    struct window *window;

    if (!receive) {
        if (!(incoming->message = message_create(m, incoming->size)))
            return;
        incoming->part = (struct part){.bytes = incoming->message->bytes, .length = incoming->size};
        incoming->own = buffers_of(&incoming->part);
    }
    incoming->receive = receive;
    copy_received(m, destination(incoming), from);
    EACH_WINDOW (rail, window, m)
        if (window->key)
            window_place(rail, window, destination(incoming), is_fresh(incoming),
                         window == answered);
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
           receive && receive == TAILQ_FIRST(&m->inbox.receives) && !messenger_has_message(m);
}

size_t messenger_wanted(const struct messenger *m, const struct operation *receive)
{
    bool wants = receive->elastic && !receive->buffers.count && could_land_in(m, receive);

    return wants ? m->intake.message.size : 0;
}

bool messenger_awaits_buffer(const struct messenger *m)
{
    const struct operation *first = TAILQ_FIRST(&m->inbox.receives);

    return first && messenger_wanted(m, first);
}

void messenger_lend(struct messenger *m, struct operation *receive, void *bytes, size_t length)
{
    receive->parts[0] = (struct part){.bytes = bytes, .length = length};
    receive->buffers = buffers_of(receive->parts);
    advance(m);
}

static void land_in_receive(struct messenger *m)
{
    struct operation *receive = TAILQ_FIRST(&m->inbox.receives);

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

static struct rail *choose_rail(struct messenger *m, uint64_t *share)
{
    struct candidate candidates[MOST_RAILS];
    struct rail *front = m->receiver.rail;
    unsigned count = 0;

    *share = m->intake.message.ungranted;
    if (usable(front) && pace_is_brief(front, INWARD, *share))
        return front->windows.count < MOST_WINDOWS ? front : NULL;
    EACH_RAIL (rail, m)
        if (usable(rail) && rail->terms.writes && rail->windows.pool_state != POOL_WANTED)
            candidates[count++] = (struct candidate){rail, rail->windows.count < MOST_WINDOWS};
    return pace_choose(candidates, count, INWARD, WHOLE_DUE, *share, share);
}

static bool grant_next(struct messenger *m)
{
    struct incoming *incoming = &m->intake.message;
    struct gap rest = {.offset = incoming->granted, .length = incoming->size - incoming->granted};
    struct gap *gap = SLIST_EMPTY(&incoming->gaps) ? &rest : SLIST_FIRST(&incoming->gaps);
    uint64_t share;
    struct rail *rail = choose_rail(m, &share);

    if (!rail)
        return false;
    size_t limit = smaller(smaller(gap->length, share), incoming->window_limit);
    size_t length = window_grant(rail, m->intake.offers, destination(incoming), gap->offset, limit,
                                 is_fresh(incoming));
    pace_begin(rail, INWARD, length);
    incoming->ungranted -= length;
    gap->offset += length;
    if (gap == &rest) {
        incoming->granted = rest.offset;
    } else if (!(gap->length -= length)) {
        SLIST_REMOVE_HEAD(&incoming->gaps, link);
        free(gap);
    }
    return length;
}

static bool wants_windows(const struct incoming *incoming)
{
    bool draining = incoming->receive && incoming->receive->verdict != OUTCOME_DONE;

    return incoming->state == INCOMING_ADMITTED && incoming->ungranted && !incoming->declined &&
           !draining;
}

/* It goes on the rail that the next OFFER will come by. Nothing may be granted behind it there, so
 * where a lost rail could leave gaps it waits until this message is whole. */
static void grant_ahead(struct messenger *m)
{
    struct intake *intake = &m->intake;
    const struct incoming *incoming = &intake->message;
    struct rail *rail = m->receiver.rail;
    bool all_granted = incoming->state == INCOMING_NONE || (incoming->state == INCOMING_ADMITTED &&
                                                            !incoming->ungranted && !m->rejoins);

    if (!all_granted || !usable(rail) || !movable(rail) || rail->windows.count == MOST_WINDOWS ||
        !inbox_has_room(m, incoming->message ? incoming->size : 0))
        return;
    window_grant_ahead(rail, next_offer(intake->offers),
                       smaller(intake->ahead_due, pace_step(rail, INWARD)),
                       intake->offers - intake->offers_at_rest > 1);
    intake->ahead_due = 0;
}

void intake_advance(struct messenger *m)
{
    struct operation *first = TAILQ_FIRST(&m->inbox.receives);

    if (first && first->verdict != OUTCOME_DONE && intake_withdraw(m, first))
        finish(m, first, first->verdict);
    land_in_receive(m);
    while (wants_windows(&m->intake.message) && grant_next(m))
        ;
    if (m->intake.ahead_due)
        grant_ahead(m);
}

void intake_on_offer(struct rail *rail, size_t size, uint32_t window_limit)
{
    struct messenger *m = rail->m;
    struct intake *intake = &m->intake;
    struct window *last = rail->windows.count ? window_at(rail, rail->windows.count - 1) : NULL;

    intake->offers = next_offer(intake->offers);
    intake->message = (struct incoming){
        .state = INCOMING_OFFERED, .size = size, .ungranted = size, .window_limit = window_limit};
    if (last && last->state == WINDOW_AHEAD) {
        last->state = WINDOW_UNPLACED;
        last->length = intake->message.granted = smaller(last->length, size);
        intake->message.ungranted -= last->length;
        pace_begin(rail, INWARD, last->length);
    }
    intake->ahead_due = movable(rail) ? smaller(window_limit, LARGEST_AHEAD) : 0;
    want_rest(m);
    land_in_receive(m);
    if (messenger_awaits_buffer(m))
        m->host->news(m->host, TAILQ_FIRST(&m->inbox.receives));
}

static void complete(struct rail *rail)
{
    struct messenger *m = rail->m;
    struct incoming whole = m->intake.message;

    m->intake.message = (struct incoming){0};
    m->intake.completed = m->intake.offers;
    if (m->rejoins)
        work_control(usable(m->receiver.rail) ? m->receiver.rail : rail,
                     (struct control){.kind = FRAME_RECEIVED, .word = m->intake.completed});
    if (!whole.receive)
        return inbox_deliver(m, whole.message);
    whole.receive->covers = ++m->counters.messages_received;
    m->counters.bytes_received += whole.receive->size = whole.size;
    finish(m, whole.receive, OUTCOME_DONE);
}

void intake_on_written(struct rail *rail, uint32_t length)
{
    struct messenger *m = rail->m;
    struct incoming *incoming = &m->intake.message;
    struct window *window = window_at(rail, 0);
    bool serves = window_serves(window);

    if (serves && length && length != window->length)
        return violation(rail, "the peer reports a length that it was not granted");
    if (length && window->state == WINDOW_UNPLACED)
        redirect(m, NULL, window);
    if (failed(m))
        return;
    window_pop(rail);
    if (!serves)
        return;
    pace_end(rail, INWARD, window->length, length);
    incoming->declined |= !length;
    if (!length)
        return;
    if (window->state == WINDOW_BOUNCED)
        buffers_scatter(destination(incoming), window->offset, window->bounce.bytes, length);
    rail->counters.bytes_received += length;
    incoming->furthest = larger(incoming->furthest, window->offset + length);
    if ((incoming->received += length) == incoming->size)
        complete(rail);
}

void intake_on_shut(struct rail *rail)
{
    struct incoming *incoming = &rail->m->intake.message;

    for (unsigned i = 0; i < rail->windows.count; i++) {
        const struct window *window = window_at(rail, i);

        if (!window_serves(window))
            continue;
        struct gap *gap = malloc(sizeof *gap);
        if (!gap)
            return fail(rail->m, CAUSE_NO_MEMORY);
        *gap = (struct gap){.offset = window->offset, .length = window->length};
        SLIST_INSERT_HEAD(&incoming->gaps, gap, link);
        incoming->ungranted += gap->length;
    }
}

void intake_discard(struct messenger *m)
{
    struct incoming *incoming = &m->intake.message;
    struct window *window;

    EACH_WINDOW (rail, window, m) {
        pace_end(rail, INWARD, window->length, false);
        window_discard(rail, window);
    }
    for (struct gap *gap; (gap = SLIST_FIRST(&incoming->gaps)); free(gap))
        SLIST_REMOVE_HEAD(&incoming->gaps, link);
    free(incoming->message);
    *incoming = (struct incoming){0};
}

bool intake_withdraw(struct messenger *m, struct operation *receive)
{
    struct window *window;

    if (m->intake.message.receive != receive)
        return true;
    EACH_WINDOW (rail, window, m)
        if (window->state == WINDOW_REGION)
            return false;
    m->intake.message.withdrawn = true;
    redirect(m, NULL, NULL);
    return m->cause.kind != CAUSE_NO_MEMORY;
}
