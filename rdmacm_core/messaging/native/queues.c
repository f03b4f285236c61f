/* See queues.h. */
#include "queues.h"

#include <errno.h>
#include <sys/epoll.h>

static const struct verbs no_verbs;
/* All Messengers share it, so nothing writes to it. */
static struct queue no_queue = {.calls = &no_verbs, .doorbell = -1, .descriptor = -1};

void queues_init(struct queues *queues)
{
    *queues = (struct queues){.front = &no_queue, .aside = -1};
}

int queues_add(struct queues *queues, struct queue *queue)
{
    queue->doorbell = queue->calls->doorbell ? queue->calls->doorbell(queue->cq) : -1;
    queue->descriptor = -1;
    LIST_INSERT_HEAD(&queues->all, queue, link);
    queues->transmitters += queue->calls->transmit != NULL;
    return queue->calls->doorbell && queue->doorbell < 0 ? queue->doorbell : 0;
}

static void leave_set(struct queues *queues, struct queue *queue)
{
    if (queue->aside)
        epoll_ctl(queues->aside, EPOLL_CTL_DEL, queue->doorbell, NULL);
    queue->aside = false;
}

int queues_place(struct queues *queues, struct queue *queue)
{
    if (queue == queues->front || queue->doorbell < 0 || rail_state(queue->rail) >= RAIL_LOST) {
        leave_set(queues, queue);
    } else if (!queue->aside) {
        struct epoll_event event = {.events = EPOLLIN};

        if (epoll_ctl(queues->aside, EPOLL_CTL_ADD, queue->doorbell, &event))
            return -errno;
        queue->aside = true;
        queue_arm(queue, false);
        queue_hand_back(queue);
    }
    return 0;
}

void queues_remove(struct queues *queues, struct queue *queue)
{
    leave_set(queues, queue);
    LIST_REMOVE(queue, link);
    queues->transmitters -= queue->calls->transmit != NULL;
}

static void attend(struct queue *queue, bool present)
{
    if (queue->calls->attend)
        queue->calls->attend(queue->cq, present);
}

void queues_bring_forward(struct queues *queues, struct queue *queue)
{
    if (queues->attendants)
        attend(queues->front, false);
    queues->front = queue ? queue : &no_queue;
    if (queue)
        leave_set(queues, queue);
    if (queues->attendants)
        attend(queues->front, true);
}

void queues_attend(struct queues *queues, bool present)
{
    if (present ? !queues->attendants++ : !--queues->attendants)
        attend(queues->front, present);
}

static const struct queue *wakeable(const struct queues *queues)
{
    const struct queue *queue = queues->front;

    if (!queue->calls->wake)
        for (queue = LIST_FIRST(&queues->all); queue && !queue->aside;)
            queue = LIST_NEXT(queue, link);
    return queue;
}

bool queues_can_wake(const struct queues *queues)
{
    return wakeable(queues);
}

void queues_wake(struct queues *queues)
{
    const struct queue *queue = wakeable(queues);

    if (queue)
        queue->calls->wake(queue->cq);
}

int queues_descriptor(struct queues *queues)
{
    struct queue *front = queues->front;

    if (front->descriptor < 0 && front->calls->descriptor)
        front->descriptor = front->calls->descriptor(front->cq);
    return front->descriptor < 0 ? -1 : front->descriptor;
}

void queue_arm(struct queue *queue, bool for_loop)
{
    if (queue->calls->arm && rail_state(queue->rail) < RAIL_LOST &&
        queue->calls->arm(queue->cq, for_loop))
        rail_lose(queue->rail);
}

void queue_hand_back(struct queue *queue)
{
    if (queue->calls->hand_back)
        queue->calls->hand_back(queue->cq);
}
