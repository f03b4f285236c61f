/* Polling, and waiting for completions.
 *
 * Only `arm` reads the completion channel or the bell, and it always asks for the next event and
 * looks at the queue afterwards. So any number of threads can wait without losing a wake-up.
 */
#include "kernel.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <time.h>

enum { SPIN_NANOSECONDS = 50000, MOST_MISSES = 8 };

static void ring(struct kernel_cq *cq)
{
    if (!cq->rung)
        eventfd_write(cq->bell, 1);
    cq->rung = true;
}

static int take(struct kernel_cq *cq, struct ibv_wc *out, int most)
{
    int kept = cq->peeked;
    if (kept)
        *out = cq->first;
    cq->peeked = false;
    int count =
        most > kept ? cq->channel->context->ops.poll_cq(cq->cq, most - kept, out + kept) : 0;
    return count >= 0 ? kept + count : kept ? kept : -EIO;
}

static int arm(struct kernel_cq *cq)
{
    struct ibv_cq *which;
    void *context;
    eventfd_t rings;

    while (!cq->verbs->ibv_get_cq_event(cq->channel, &which, &context))
        cq->verbs->ibv_ack_cq_events(which, 1);
    if (cq->channel->context->ops.req_notify_cq(cq->cq, 0))
        return -EIO;
    /* siw arms with a plain store, which must be visible before we look at the queue. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    int count = cq->peeked ? 1 : take(cq, &cq->first, 1);
    if (count < 0)
        return count;
    cq->peeked = count;
    if (cq->peeked || cq->backlog || (cq->woken && cq->sleepers)) {
        ring(cq);
    } else if (cq->rung) {
        eventfd_read(cq->bell, &rings);
        cq->rung = false;
    }
    return 0;
}

static int64_t nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Each spin in vain doubles the number of waits that go without one. */
static int take_spinning(struct kernel_cq *cq, struct ibv_wc *out, int most)
{
    if (cq->skips) {
        cq->skips--;
        return 0;
    }
    int count = 0;
    for (int64_t end = nanoseconds() + SPIN_NANOSECONDS; !count && nanoseconds() < end;)
        count = take(cq, out, most);
    cq->misses = count ? 0 : cq->misses + (cq->misses < MOST_MISSES);
    cq->skips = (1u << cq->misses) - 1;
    return count;
}

int kernel_cq_poll(struct kernel_cq *cq, struct ibv_wc *out, int most, bool spin)
{
    int result = guard_enter(&cq->guard);
    if (result)
        return result;
    result = take(cq, out, most);
    if (!result && spin && !cq->backlog)
        result = take_spinning(cq, out, most);
    guard_leave(&cq->guard);
    return result;
}

static int take_or_stop(struct kernel_cq *cq, struct ibv_wc *out, int most)
{
    int count = take(cq, out, most);
    if (count || cq->backlog)
        return count ? count : -EAGAIN;
    if (!cq->woken)
        return 0;
    cq->woken = false;
    return -EINTR;
}

int kernel_cq_sleep(struct kernel_cq *cq, struct ibv_wc *out, int most, double seconds)
{
    int result = guard_enter(&cq->guard);
    if (result)
        return result;
    if (!(result = arm(cq)) && !(result = take_or_stop(cq, out, most))) {
        struct pollfd fds[] = {{cq->channel->fd, POLLIN, 0}, {cq->bell, POLLIN, 0}};
        struct timespec timeout = {(time_t)seconds, (seconds - (time_t)seconds) * 1e9};
        __atomic_add_fetch(&cq->sleepers, 1, __ATOMIC_SEQ_CST);
        guard_leave(&cq->guard);
        ppoll(fds, 2, &timeout, NULL);
        __atomic_sub_fetch(&cq->sleepers, 1, __ATOMIC_SEQ_CST);
        if ((result = guard_enter(&cq->guard)))
            return result;
        result = take_or_stop(cq, out, most);
    }
    guard_leave(&cq->guard);
    return result;
}

int kernel_cq_arm(struct kernel_cq *cq)
{
    int result = guard_enter(&cq->guard);
    if (!result) {
        result = arm(cq);
        guard_leave(&cq->guard);
    }
    return result;
}

int kernel_cq_wake(struct kernel_cq *cq)
{
    int result = guard_enter(&cq->guard);
    if (!result) {
        cq->woken = true;
        ring(cq);
        guard_leave(&cq->guard);
    }
    return result;
}

void kernel_cq_set_backlog(struct kernel_cq *cq, bool backlog)
{
    if (!guard_enter(&cq->guard)) {
        if ((cq->backlog = backlog))
            ring(cq);
        guard_leave(&cq->guard);
    }
}

void kernel_cq_detach(struct kernel_cq *cq)
{
    if (guard_enter(&cq->guard))
        return;
    cq->guard.attached = false;
    ring(cq);
    guard_leave(&cq->guard);
    while (__atomic_load_n(&cq->sleepers, __ATOMIC_SEQ_CST))
        sched_yield();
}
