/* An operation's life: made, moved from queue to queue, and finished. */
#include "protocol.h"

#include <stdlib.h>

static struct operation *allocate(enum operation_kind kind, size_t parts, size_t extra)
{
    struct operation *operation = malloc(sizeof *operation + parts * sizeof(struct part) + extra);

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
        send->parts[0] = (struct part){.bytes = (char *)&send->parts[1], .length = message->size};
        send->buffers = buffers_of(send->parts);
        send->detached = true;
        buffers_gather(message, 0, send->parts[0].bytes, message->size);
    }
    return send;
}

void operation_free(struct operation *operation)
{
    for (size_t i = 0; i < operation->buffers.count; i++)
        region_put(operation->parts[i].region);
    transfer_free(operation->transfer);
    free(operation->message);
    free(operation);
}

void dequeue(struct operation *operation)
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

void finish_all(struct messenger *m, struct operations *queue, enum outcome outcome)
{
    while (!TAILQ_EMPTY(queue))
        finish(m, TAILQ_FIRST(queue), outcome);
}
