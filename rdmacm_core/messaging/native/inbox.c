/* The inbox: whole messages, and the receives that wait for them. */
#include "protocol.h"

#include <stdlib.h>

enum { MESSAGE_OVERHEAD = 64 }; /* counted for each message, so that empty ones are bounded too */

bool inbox_has_room(const struct messenger *m, size_t promised)
{
    return m->inbox.size + promised < m->inbox.limit;
}

bool messenger_has_message(const struct messenger *m)
{
    return !TAILQ_EMPTY(&m->inbox.messages);
}

struct message *message_create(struct messenger *m, size_t size)
{
    struct message *message = malloc(sizeof *message + size);

    if (message)
        message->size = size;
    else if (m->state != MESSENGER_ENDED)
        m->cause.kind = CAUSE_NO_MEMORY;
    return message;
}

/* Hand the oldest messages to the oldest receives. */
static void match(struct messenger *m)
{
    struct inbox *inbox = &m->inbox;
    struct message *message;
    struct operation *receive;

    while ((message = TAILQ_FIRST(&inbox->messages)) && (receive = TAILQ_FIRST(&inbox->receives))) {
        if (!intake_withdraw(m, receive))
            return;
        receive->size = message->size;
        if (!receive->elastic && message->size > receive->buffers.size) {
            finish(m, receive, OUTCOME_BUFFER_TOO_SMALL);
            continue;
        }
        TAILQ_REMOVE(&inbox->messages, message, link);
        inbox->size -= message->size + MESSAGE_OVERHEAD;
        receive->message = message;
        finish(m, receive, OUTCOME_DONE);
    }
    if (message)
        finish_all(m, &inbox->peeks, OUTCOME_DONE);
}

void inbox_deliver(struct messenger *m, struct message *message)
{
    message->serial = ++m->counters.messages_received;
    m->counters.bytes_received += message->size;
    m->inbox.size += message->size + MESSAGE_OVERHEAD;
    TAILQ_INSERT_TAIL(&m->inbox.messages, message, link);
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
        for (later = TAILQ_FIRST(&m->inbox.messages); later && later->serial < message->serial;)
            later = TAILQ_NEXT(later, link);
        if (later)
            TAILQ_INSERT_BEFORE(later, message, link);
        else
            TAILQ_INSERT_TAIL(&m->inbox.messages, message, link);
        m->inbox.size += message->size + MESSAGE_OVERHEAD;
        match(m);
    }
    advance(m);
}

void inbox_start(struct messenger *m, struct operation *receive)
{
    bool satisfied = messenger_has_message(m);

    enqueue(receive->kind == OPERATION_PEEK ? &m->inbox.peeks : &m->inbox.receives, receive);
    match(m);
    if (!satisfied && m->state >= MESSENGER_CLOSING)
        finish(m, receive, OUTCOME_ENDED);
}
