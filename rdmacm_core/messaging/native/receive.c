/* Messages, inward: receive slots, credits, the meaning of each frame, and the inbox.
 *
 * The peer may have as many frames unanswered as we gave it credits. A slot is posted again before
 * its credit goes back, so a SEND never finds the queue empty. A CREDIT returns at least half of
 * them, so at most two are on the way: that bound, like those on the other control frames, is why
 * they need no credit themselves. While the inbox is full, no credit goes back.
 */
#include "protocol.h"

#include <stdlib.h>
#include <string.h>

enum {
    MESSAGE_OVERHEAD = 64, /* counted for each queued message, so that empty ones are bounded too */
    SLOTS_WORTH_A_REST = 8, /* fewer touch too few pages to be worth giving back */
};

static uint32_t credits_given(const struct messenger *m)
{
    return m->layout.slot_count - SPARE_SLOTS;
}

bool inbox_has_room(const struct messenger *m, size_t promised)
{
    return m->receiver.inbox_size + promised < m->receiver.limit;
}

bool messenger_has_message(const struct messenger *m)
{
    return !TAILQ_EMPTY(&m->receiver.inbox);
}

/* Slots are used in a ring, so the spent ones lie in at most two runs. */
void receive_repost(struct messenger *m)
{
    struct receiver *receiver = &m->receiver;
    const struct layout *layout = &m->layout;
    uint64_t spent;

    while (!failed(m) &&
           (spent = receiver->slots_used + layout->slot_count - receiver->slots_posted)) {
        uint64_t first = receiver->slots_posted % layout->slot_count;
        uint32_t count = smaller(spent, layout->slot_count - first);
        int error = m->verbs.calls->post_recv(m->verbs.qp,
                                              layout->slots.address + first * layout->slot_size,
                                              layout->slot_size, layout->slots.lkey, count, first);

        receiver->slots_posted += count;
        if (error)
            fail(m, CAUSE_VERB, -error);
    }
}

static uint16_t release_credits(struct messenger *m, uint32_t least)
{
    uint32_t owed = m->receiver.owed;

    if (owed < least || !inbox_has_room(m, 0))
        return 0;
    receive_repost(m);
    m->receiver.owed = 0;
    return owed;
}

uint16_t credits_to_return(struct messenger *m)
{
    return release_credits(m, (credits_given(m) + 3) / 4);
}

void receive_advance(struct messenger *m)
{
    uint16_t credits;

    if (m->layout.raw && inbox_has_room(m, 0))
        receive_repost(m);
    else if (!m->layout.raw && (credits = release_credits(m, (credits_given(m) + 1) / 2)))
        work_control(m, (struct control){.kind = FRAME_CREDIT, .credits = credits});
}

struct message *message_create(struct messenger *m, size_t size)
{
    struct message *message = malloc(sizeof *message + size);

    if (message)
        message->size = size;
    else
        fail(m, CAUSE_NO_MEMORY, 0);
    return message;
}

/* Hand the oldest messages to the oldest receives. */
static void match(struct messenger *m)
{
    struct receiver *receiver = &m->receiver;
    struct message *message;
    struct operation *receive;

    while ((message = TAILQ_FIRST(&receiver->inbox)) && (receive = TAILQ_FIRST(&m->receives))) {
        if (!intake_withdraw(m, receive))
            return;
        receive->size = message->size;
        if (!receive->elastic && message->size > receive->buffers.size) {
            finish(m, receive, OUTCOME_BUFFER_TOO_SMALL);
            continue;
        }
        TAILQ_REMOVE(&receiver->inbox, message, link);
        receiver->inbox_size -= message->size + MESSAGE_OVERHEAD;
        receive->message = message;
        finish(m, receive, OUTCOME_DONE);
    }
    while (message && (receive = TAILQ_FIRST(&m->peeks)))
        finish(m, receive, OUTCOME_DONE);
}

void deliver(struct messenger *m, struct message *message)
{
    message->serial = ++m->counters.messages_received;
    m->counters.bytes_received += message->size;
    m->receiver.inbox_size += message->size + MESSAGE_OVERHEAD;
    TAILQ_INSERT_TAIL(&m->receiver.inbox, message, link);
    match(m);
}

void messenger_give_back(struct messenger *m, struct operation *receive)
{
    struct message *message = receive->message, *later;

    receive->message = NULL;
    receive->outcome = OUTCOME_CANCELLED;
    if (!message && (message = message_create(m, receive->size))) {
        buffers_gather(&receive->buffers, 0, message->bytes, message->size);
        message->serial = receive->covers;
    }
    if (message) {
        for (later = TAILQ_FIRST(&m->receiver.inbox); later && later->serial < message->serial;)
            later = TAILQ_NEXT(later, link);
        if (later)
            TAILQ_INSERT_BEFORE(later, message, link);
        else
            TAILQ_INSERT_TAIL(&m->receiver.inbox, message, link);
        m->receiver.inbox_size += message->size + MESSAGE_OVERHEAD;
        match(m);
    }
    advance(m);
}

void receive_start(struct messenger *m, struct operation *receive)
{
    bool satisfied = messenger_has_message(m);

    enqueue(receive->kind == OPERATION_PEEK ? &m->peeks : &m->receives, receive);
    match(m);
    if (!satisfied && m->state >= MESSENGER_CLOSING)
        finish(m, receive, OUTCOME_ENDED);
}

static void deliver_copy(struct messenger *m, const char *bytes, size_t length)
{
    struct message *message = message_create(m, length);

    if (message) {
        memcpy(message->bytes, bytes, length);
        deliver(m, message);
    }
}

static void out_of_place(struct messenger *m, const struct frame *frame)
{
    violation(m, "the peer sent a message of kind %d that is cut or out of place", frame->kind);
}

static void add_fragment(struct messenger *m, const struct frame *frame)
{
    struct receiver *receiver = &m->receiver;
    struct message *message = receiver->fragments;

    if (frame->length > message->size - receiver->fragments_size)
        return violation(m, "the peer's fragments are longer than their message");
    memcpy(message->bytes + receiver->fragments_size, frame->body, frame->length);
    if ((receiver->fragments_size += frame->length) == message->size) {
        receiver->fragments = NULL;
        deliver(m, message);
    }
}

static void on_new_message(struct messenger *m, const struct frame *frame)
{
    struct receiver *receiver = &m->receiver;
    uint64_t size = frame->kind == FRAME_DATA ? frame->length : frame->size;

    if (m->state == MESSENGER_CONNECTING || receiver->fragments ||
        m->intake.message.state != INCOMING_NONE) {
        out_of_place(m, frame);
    } else if (size > m->layout.max_message_size) {
        violation(m, "the peer began a message of %llu bytes; max_message_size is %llu",
                  (unsigned long long)size, (unsigned long long)m->layout.max_message_size);
    } else if (frame->kind == FRAME_DATA) {
        m->sender.peer_has = frame->word ? frame->word : m->sender.peer_has;
        deliver_copy(m, frame->body, frame->length);
    } else if (frame->kind == FRAME_BEGIN) {
        receiver->fragments_size = 0;
        if ((receiver->fragments = message_create(m, size)))
            add_fragment(m, frame);
    } else if (!size || frame->word < SMALLEST_WINDOW || !m->terms.writes) {
        violation(m, "the peer made an offer that cannot be taken");
    } else {
        intake_on_offer(m, size, smaller(frame->word, m->layout.max_request));
    }
}

static void on_credited(struct messenger *m, const struct frame *frame)
{
    struct receiver *receiver = &m->receiver;

    if (++receiver->owed > credits_given(m)) {
        violation(m, "the peer sent more than its credits allow");
    } else if (frame->kind == FRAME_DATA || frame->kind == FRAME_BEGIN ||
               frame->kind == FRAME_OFFER) {
        on_new_message(m, frame);
    } else if (frame->kind == FRAME_MORE && receiver->fragments) {
        add_fragment(m, frame);
    } else if (frame->kind == FRAME_ABORT) {
        free(receiver->fragments);
        receiver->fragments = NULL;
        intake_discard(m);
    } else {
        out_of_place(m, frame);
    }
}

static void on_control(struct messenger *m, const struct frame *frame)
{
    bool connecting = m->state == MESSENGER_CONNECTING;
    bool grants = frame->kind == FRAME_GRANT && frame->length >= GRANT_SIZE && !connecting;
    struct grant grant = grants ? grant_decode(frame->body) : (struct grant){0};

    receive_repost(m); /* before we answer, since the answer lets the peer send another */
    if (frame->kind == FRAME_COMMIT && connecting) {
        memcpy(&m->proof, frame->body, smaller(frame->length, sizeof m->proof));
        m->state = MESSENGER_OPEN;
        m->opened = true;
        m->host->notice(m->host, NOTICE_OPEN, 0);
    } else if (grants) {
        send_on_grant(m, frame->word, grant);
    } else if (frame->kind == FRAME_WRITTEN && m->intake.count) {
        intake_on_written(m, frame->word);
    } else if (frame->kind == FRAME_CLOSE) {
        fail(m, frame->word ? CAUSE_PEER_ABORTED : CAUSE_PEER_CLOSED, 0);
    } else if (frame->kind != FRAME_CREDIT) {
        out_of_place(m, frame);
    }
}

void receive_on_slot(struct messenger *m, size_t length)
{
    struct receiver *receiver = &m->receiver;
    const struct layout *layout = &m->layout;
    const char *bytes =
        layout->slots.bytes + receiver->slots_used++ % layout->slot_count * layout->slot_size;
    struct frame frame;

    m->counters.answers++;
    if (m->verbs.calls->discard_slots &&
        receiver->slots_used - receiver->slots_at_rest >= SLOTS_WORTH_A_REST)
        want_rest(m);
    if (layout->raw)
        deliver_copy(m, bytes, length);
    else if (!frame_decode(&frame, bytes, length))
        violation(m, "the peer sent a message with no header");
    else if ((m->sender.credits += frame.credits) > m->terms.credits)
        violation(m, "the peer returned more credits than it gave");
    else
        (frame.kind >= FRAME_COMMIT ? on_control : on_credited)(m, &frame);
}
