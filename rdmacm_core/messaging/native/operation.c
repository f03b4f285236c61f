/* An operation's life: made, moved from queue to queue, and finished. */
#include "protocol.h"

#include <stdlib.h>

static struct operation *allocate(enum operation_kind kind, size_t parts, size_t extra)
{
    struct operation *operation = malloc(sizeof *operation + parts * sizeof(struct memory) + extra);

    if (operation)
        *operation = (struct operation){
            .kind = kind, .verdict = OUTCOME_DONE, .buffers = {.parts = operation->parts}};
    return operation;
}

struct operation *operation_create(enum operation_kind kind, size_t parts)
{
    return allocate(kind, parts, 0);
}

struct operation *operation_create_copy(struct buffers *message)
{
    struct operation *send = allocate(OPERATION_SEND, 1, message->size);

    if (send) {
        send->parts[0] = (struct memory){.bytes = (char *)&send->parts[1], .length = message->size};
        send->buffers.count = 1;
        send->buffers.size = message->size;
        send->detached = true;
        buffers_gather(message, 0, send->parts[0].bytes, message->size);
    }
    return send;
}

void operation_free(struct operation *operation)
{
    transfer_free(operation->transfer);
    free(operation->message);
    free(operation);
}

static void dequeue(struct operation *operation)
{
    if (operation->queue)
        TAILQ_REMOVE(operation->queue, operation, link);
    operation->queue = NULL;
}

void enqueue(struct operations *queue, struct operation *operation)
{
    dequeue(operation);
    TAILQ_INSERT_TAIL(queue, operation, link);
    operation->queue = queue;
}

void finish(struct messenger *m, struct operation *operation, enum outcome outcome)
{
    dequeue(operation);
    if (operation->transfer)
        transfer_finished(m, operation, outcome);
    if (operation->detached) {
        operation_free(operation);
    } else {
        m->host->news(m->host, operation);
        /* Last, since its holder may now free it without asking. */
        atomic_store_explicit(&operation->outcome, outcome, memory_order_release);
    }
}

static void conclude(struct messenger *m, struct operation *operation)
{
    if (operation->covers > m->confirmed)
        m->confirmed = operation->covers;
    if (is_close(operation))
        fail(m, CAUSE_HOST, 0);
    finish(m, operation, operation->verdict);
}

void settle(struct messenger *m, struct operation *operation)
{
    if (operation->last_request <= m->work.retired && !failed(m))
        return conclude(m, operation);
    dequeue(operation);
    struct operation *before = TAILQ_LAST(&m->posted, operations);
    while (before && before->last_request > operation->last_request)
        before = TAILQ_PREV(before, operations, link);
    if (before)
        TAILQ_INSERT_AFTER(&m->posted, before, operation, link);
    else
        TAILQ_INSERT_HEAD(&m->posted, operation, link);
    operation->queue = &m->posted;
}

void finish_retired(struct messenger *m)
{
    struct operation *first;

    while ((first = TAILQ_FIRST(&m->posted)) && first->last_request <= m->work.retired)
        conclude(m, first);
}
