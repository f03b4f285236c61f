/* The completion queues of a Messenger's rails, as its driver waits on them. Its lock guards them.
 *
 * One is in front: callers spin and sleep on it, and an event loop watches it, just as if there
 * were no other. The rest stand aside, with their doorbells in one epoll set that the progress
 * thread always watches. So a spare rail costs a message nothing.
 */
#ifndef RDMACM_MESSAGING_QUEUES_H
#define RDMACM_MESSAGING_QUEUES_H

#include "messenger.h"

struct queue {
    LIST_ENTRY(queue) link;
    struct rail *rail;
    uint64_t serial; /* under which its notices go to the service */
    const struct verbs *calls;
    void *cq;
    int doorbell, descriptor; /* or -1 */
    bool aside;
};

struct queues {
    LIST_HEAD(, queue) all;
    struct queue *front; /* with no rail left, one that has no verbs */
    int aside;           /* the epoll set, or -1 */
    unsigned attendants, transmitters;
};

void queues_init(struct queues *queues);
/* These two give a negative errno on failure. */
int queues_add(struct queues *queues, struct queue *queue);
/* Put the queue in the set or out of it, as its rail and its place demand. */
int queues_place(struct queues *queues, struct queue *queue);
void queues_remove(struct queues *queues, struct queue *queue);
/* With NULL, none is in front. The one that was is left to be placed. */
void queues_bring_forward(struct queues *queues, struct queue *queue);
/* A caller has come or gone. */
void queues_attend(struct queues *queues, bool present);
/* Have somebody drive the Messenger soon. That takes a queue that can be waited on. */
void queues_wake(struct queues *queues);
bool queues_can_wake(const struct queues *queues);
/* What an event loop can watch to drive the front itself, or -1. */
int queues_descriptor(struct queues *queues);
/* Quiet the doorbell until there is something to poll. A queue that fails loses its rail. */
void queue_arm(struct queue *queue, bool for_loop);
void queue_hand_back(struct queue *queue);

#endif
