/* Carries what engines have to say to the Python service, since C never calls Python. */
#include "core.h"

#include <stdlib.h>
#include <sys/eventfd.h>

struct event {
    struct event *next;
    uint64_t serial;
    uint32_t code, detail;
    bool async;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct event *first, **last = &first;
static int bell = -1;

static void enqueue(struct event raised)
{
    struct event *event = NULL;

    pthread_mutex_lock(&lock);
    if (bell >= 0 && (event = malloc(sizeof *event))) {
        if (!first)
            eventfd_write(bell, 1);
        *event = raised;
        *last = event;
        last = &event->next;
    }
    pthread_mutex_unlock(&lock);
}

void events_notify(uint64_t serial, uint32_t code, uint32_t detail)
{
    enqueue((struct event){.serial = serial, .code = code, .detail = detail});
}

void events_raise(struct soft_qp *qp, uint32_t code, uint32_t detail)
{
    events_notify(qp->serial, code, detail);
}

void events_raise_async(uint64_t serial, enum soft_async_event event)
{
    enqueue((struct event){.serial = serial, .code = event, .async = true});
}

void events_raise_for_qp(struct soft_qp *qp, enum soft_async_event event)
{
    events_raise_async(qp->serial, event);
}

int soft_events_take(uint64_t *out)
{
    eventfd_t rings;

    pthread_mutex_lock(&lock);
    struct event *event = first;
    if (event) {
        out[0] = event->serial;
        out[1] = event->code;
        out[2] = event->detail;
        out[3] = event->async;
        if (!(first = event->next)) {
            last = &first;
            eventfd_read(bell, &rings);
        }
    }
    pthread_mutex_unlock(&lock);
    bool found = event != NULL;
    free(event);
    return found;
}

void soft_events_ring(int fd)
{
    eventfd_t rings;

    pthread_mutex_lock(&lock);
    if (first)
        eventfd_read(bell, &rings);
    bell = fd;
    for (struct event *event; (event = first); free(event))
        first = event->next;
    last = &first;
    pthread_mutex_unlock(&lock);
}

void events_after_fork(void)
{
    pthread_mutex_init(&lock, NULL);
    first = NULL;
    last = &first;
    bell = -1;
}
