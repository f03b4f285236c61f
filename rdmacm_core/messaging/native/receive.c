/* Frames, inward: a rail's receive slots and credits, and the meaning of each frame.
 *
 * The peer may have as many frames unanswered as we gave it credits. A slot is posted again before
 * its credit goes back, so a SEND never finds the queue empty. A CREDIT returns at least half of
 * them, so at most two are on the way: that bound, like those on the other control frames, is why
 * they need no credit themselves. While the inbox is full, no credit goes back.
 */
#include "protocol.h"

#include <stdlib.h>
#include <string.h>

enum { SLOTS_WORTH_A_REST = 8 }; /* fewer touch too few pages to be worth giving back */

void receive_meet(struct rail *rail)
{
    if (rail->terms.number)
        rail->slots.owed = rail->layout.credits;
}

/* Slots are used in a ring, so the spent ones lie in at most two runs. */
void receive_repost(struct rail *rail)
{
    struct slots *slots = &rail->slots;
    const struct layout *layout = &rail->layout;
    uint64_t spent;

    while (!broken(rail) && (spent = slots->used + layout->slot_count - slots->posted)) {
        uint64_t first = slots->posted % layout->slot_count;
        uint32_t count = smaller(spent, layout->slot_count - first);
        int error = rail->verbs.calls->post_recv(
            rail->verbs.qp, layout->slots.address + first * layout->slot_size, layout->slot_size,
            layout->slots.lkey, count, first);

        slots->posted += count;
        if (error)
            rail_fail(rail, CAUSE_VERB, -error);
    }
}

static uint16_t release_credits(struct rail *rail, uint32_t least)
{
    uint32_t owed = rail->slots.owed;

    if (owed < least || !inbox_has_room(rail->m, 0) || !usable(rail))
        return 0;
    receive_repost(rail);
    rail->slots.owed = 0;
    return owed;
}

uint16_t credits_to_return(struct rail *rail)
{
    return release_credits(rail, (rail->layout.credits + 3) / 4);
}

void receive_advance(struct rail *rail)
{
    uint16_t credits;

    if (rail->m->raw && inbox_has_room(rail->m, 0))
        receive_repost(rail);
    else if (!rail->m->raw && (credits = release_credits(rail, (rail->layout.credits + 1) / 2)))
        work_control(rail, (struct control){.kind = FRAME_CREDIT, .credits = credits});
}

void receive_rest(struct rail *rail)
{
    const struct memory *slots = &rail->layout.slots;

    if (rail->verbs.calls->discard_slots && rail->state < RAIL_LOST)
        rail->verbs.calls->discard_slots(rail->verbs.qp, slots->bytes, slots->length);
    rail->slots.used_at_rest = rail->slots.used;
}

static void deliver_copy(struct rail *rail, const char *bytes, size_t length)
{
    struct message *message = message_create(rail->m, length);

    if (message) {
        memcpy(message->bytes, bytes, length);
        rail->counters.bytes_received += length;
        inbox_deliver(rail->m, message);
    }
}

static void out_of_place(struct rail *rail, const struct frame *frame)
{
    violation(rail, "the peer sent a message of kind %d that is cut or out of place", frame->kind);
}

static void add_fragment(struct rail *rail, const struct frame *frame)
{
    struct receiver *receiver = &rail->m->receiver;
    struct message *message = receiver->fragments;

    if (frame->length > message->size - receiver->fragments_size)
        return violation(rail, "the peer's fragments are longer than their message");
    memcpy(message->bytes + receiver->fragments_size, frame->body, frame->length);
    rail->counters.bytes_received += frame->length;
    if ((receiver->fragments_size += frame->length) == message->size) {
        receiver->fragments = NULL;
        inbox_deliver(rail->m, message);
    }
}

static void on_new_message(struct rail *rail, const struct frame *frame)
{
    struct messenger *m = rail->m;
    struct receiver *receiver = &m->receiver;
    uint64_t size = frame->kind == FRAME_DATA ? frame->length : frame->size;

    if (receiver->fragments || m->intake.message.state != INCOMING_NONE) {
        out_of_place(rail, frame);
    } else if (size > m->max_message_size) {
        violation(rail, "the peer began a message of %llu bytes; max_message_size is %llu",
                  (unsigned long long)size, (unsigned long long)m->max_message_size);
    } else if (frame->kind == FRAME_DATA) {
        m->sender.peer_has = frame->word ? frame->word : m->sender.peer_has;
        deliver_copy(rail, frame->body, frame->length);
    } else if (frame->kind == FRAME_BEGIN) {
        receiver->fragments_size = 0;
        if ((receiver->fragments = message_create(m, size)))
            add_fragment(rail, frame);
    } else if (!size || frame->word < SMALLEST_WINDOW || !rail->terms.writes) {
        violation(rail, "the peer made an offer that cannot be taken");
    } else {
        intake_on_offer(rail, size, smaller(frame->word, m->window_limit));
    }
}

static void on_streamed(struct rail *rail, const struct frame *frame)
{
    struct messenger *m = rail->m;
    struct receiver *receiver = &m->receiver;

    receiver->rail = rail;
    rail->slots.streamed++;
    if (++rail->slots.owed > rail->layout.credits) {
        violation(rail, "the peer sent more than its credits allow");
    } else if (frame->kind == FRAME_DATA || frame->kind == FRAME_BEGIN ||
               frame->kind == FRAME_OFFER) {
        on_new_message(rail, frame);
    } else if (frame->kind == FRAME_MORE && receiver->fragments) {
        add_fragment(rail, frame);
    } else if (frame->kind == FRAME_ABORT) {
        free(receiver->fragments);
        receiver->fragments = NULL;
        intake_discard(m);
    } else if (frame->kind == FRAME_REVOKED) {
        keys_on_revoked(m, frame);
    } else {
        out_of_place(rail, frame);
    }
}

static void on_control(struct rail *rail, const struct frame *frame)
{
    struct messenger *m = rail->m;

    receive_repost(rail); /* before we answer, since the answer lets the peer send another */
    if (frame->kind == FRAME_GRANT && frame->length >= TARGET_SIZE)
        offer_on_grant(rail, frame->word, (struct grant){target_decode(frame->body), frame->size});
    else if (frame->kind == FRAME_WRITTEN && rail->windows.count)
        intake_on_written(rail, frame->word);
    else if (frame->kind == FRAME_CLOSE)
        confirm_on_close(m, frame);
    else if (frame->kind == FRAME_ASK)
        answers_on_ask(rail, frame);
    else if (frame->kind == FRAME_KEYS)
        keys_on_answers(rail, frame);
    else if (frame->kind == FRAME_RECEIVED && m->rejoins)
        offer_on_received(m, frame->word);
    else if ((frame->kind == FRAME_FENCE || frame->kind == FRAME_FENCED) && m->rejoins)
        fence_on_frame(rail, frame);
    else if (frame->kind != FRAME_CREDIT)
        out_of_place(rail, frame);
}

/* A client with one rail for good does not wait to be admitted. */
static bool is_open(const struct rail *rail)
{
    return rail->state == RAIL_UP || (rail->state == RAIL_COMMITTED && !rail->m->rejoins);
}

static void on_opening(struct rail *rail, const struct frame *frame)
{
    receive_repost(rail);
    if (frame->kind == FRAME_CLOSE && !rail->m->established)
        confirm_on_close(rail->m, frame);
    else if (!rail_on_greeting(rail, frame))
        out_of_place(rail, frame);
}

void receive_on_slot(struct rail *rail, size_t length)
{
    struct slots *slots = &rail->slots;
    const struct layout *layout = &rail->layout;
    const char *bytes =
        layout->slots.bytes + slots->used++ % layout->slot_count * layout->slot_size;
    struct frame frame;

    rail->counters.answers++;
    if (rail->verbs.calls->discard_slots && slots->used - slots->used_at_rest >= SLOTS_WORTH_A_REST)
        want_rest(rail->m);
    if (rail->m->raw)
        deliver_copy(rail, bytes, length);
    else if (!frame_decode(&frame, bytes, length))
        violation(rail, "the peer sent a message with no header");
    else if (!stream_on_credits(rail, frame.credits))
        violation(rail, "the peer returned more credits than it gave");
    else if (!is_open(rail))
        on_opening(rail, &frame);
    else
        (frame.kind >= FRAME_COMMIT ? on_control : on_streamed)(rail, &frame);
}
