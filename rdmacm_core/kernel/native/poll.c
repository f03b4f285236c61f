/* Polling, and waiting for completions.
 *
 * Only `arm` reads the completion channel or the bell, and it always asks for the next event and
 * looks at the queue afterwards. So any number of threads can wait without losing a wake-up.
 */
#include "kernel.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <time.h>

enum { SPIN_NANOSECONDS = 50000, MOST_MISSES = 8, PEEKED = 4 };

void cq_ring(struct kernel_cq *cq)
{
    if (!cq->rung)
        eventfd_write(cq->bell, 1);
    cq->rung = true;
}

static int take_from_provider(struct kernel_cq *cq, struct ibv_wc *out, int most)
{
    int count, news = 0;
    while (!news && (count = cq->channel->context->ops.poll_cq(cq->cq, most, out)) > 0)
        for (int index = 0; index < count; index++)
            if (ledger_settle(cq, &out[index]))
                out[news++] = out[index];
    if (news)
        gpus_flush(cq->gpus);
    return news ? news : count < 0 ? -EIO : 0;
}

/* Our own flushes follow all that the provider holds, so they need one more look at its queue. */
static int take_new(struct kernel_cq *cq, struct ibv_wc *out, int most)
{
    int count = take_from_provider(cq, out, most);
    if (count > 0 || !__atomic_load_n(&cq->owes, __ATOMIC_SEQ_CST))
        return count;
    ledger_note_debts(cq);
    count = take_from_provider(cq, out, most);
    int flushed = count > 0 ? 0 : ledger_flush(cq, out, most);
    if (count > 0 || flushed == most)
        __atomic_store_n(&cq->owes, true, __ATOMIC_SEQ_CST);
    return flushed ? flushed : count;
}

/* Takes up to `most` completions for later, and returns how many. */
static int keep(struct kernel_cq *cq, int most)
{
    if (cq->kept_end + most > cq->kept_room) {
        struct ibv_wc *larger = realloc(cq->kept, (2 * cq->kept_end + most) * sizeof *larger);
        if (!larger)
            return -ENOMEM;
        cq->kept = larger;
        cq->kept_room = 2 * cq->kept_end + most;
    }
    int count = take_new(cq, cq->kept + cq->kept_end, most);
    cq->kept_end += count > 0 ? count : 0;
    return count;
}

/* Whether there is something to take, or a failure. */
static int peek(struct kernel_cq *cq)
{
    return cq->kept_end ? 1 : keep(cq, PEEKED);
}

void cq_keep_all(struct kernel_cq *cq)
{
    while (keep(cq, KERNEL_BATCH) > 0)
        cq_ring(cq);
}

static int take(struct kernel_cq *cq, struct ibv_wc *out, int most)
{
    int kept = 0;
    while (kept < most && cq->kept_first < cq->kept_end)
        out[kept++] = cq->kept[cq->kept_first++];
    if (cq->kept_first == cq->kept_end)
        cq->kept_first = cq->kept_end = 0;
    int count = most > kept ? take_new(cq, out + kept, most - kept) : 0;
    return count >= 0 ? kept + count : kept ? kept : count;
}

static int ask_for_event(struct kernel_cq *cq, bool solicited_only)
{
    struct ibv_cq *which;
    void *context;

    while (!cq->verbs->ibv_get_cq_event(cq->channel, &which, &context))
        cq->verbs->ibv_ack_cq_events(which, 1);
    if (cq->channel->context->ops.req_notify_cq(cq->cq, solicited_only))
        return -EIO;
    /* siw arms with a plain store, which must be visible before we look at the queue. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    return 0;
}

static void set_bell(struct kernel_cq *cq, bool ringing)
{
    eventfd_t rings;

    if (ringing || (cq->woken && cq->sleepers)) {
        cq_ring(cq);
    } else if (cq->rung) {
        eventfd_read(cq->bell, &rings);
        cq->rung = false;
    }
}

static int arm(struct kernel_cq *cq)
{
    int result = ask_for_event(cq, false);
    if (!result)
        result = peek(cq);
    if (result < 0)
        return result;
    set_bell(cq, cq->kept_end);
    return 0;
}

static int64_t nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Each spin in vain doubles the number of waits that go without one. */
static int peek_spinning(struct kernel_cq *cq)
{
    if (cq->skips) {
        cq->skips--;
        return 0;
    }
    int count = 0;
    for (int64_t end = nanoseconds() + SPIN_NANOSECONDS; !count && nanoseconds() < end;)
        count = peek(cq);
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
    if (!result && spin && (result = peek_spinning(cq)) > 0)
        result = take(cq, out, most);
    guard_leave(&cq->guard);
    return result;
}

/* Gives up the guard, and does not take it back. -EINTR for a signal. */
static int leave_and_sleep(struct kernel_cq *cq, uint64_t duration)
{
    struct pollfd fds[] = {{cq->channel->fd, POLLIN, 0}, {cq->bell, POLLIN, 0}};
    struct timespec timeout = {duration / 1000000000, duration % 1000000000};

    __atomic_add_fetch(&cq->sleepers, 1, __ATOMIC_SEQ_CST);
    guard_leave(&cq->guard);
    int result = ppoll(fds, 2, &timeout, NULL) < 0 && errno == EINTR ? -EINTR : 0;
    __atomic_sub_fetch(&cq->sleepers, 1, __ATOMIC_SEQ_CST);
    return result;
}

static int take_or_stop(struct kernel_cq *cq, struct ibv_wc *out, int most)
{
    int count = take(cq, out, most);
    if (count || !cq->woken)
        return count;
    cq->woken = false;
    return -EINTR;
}

int kernel_cq_sleep(struct kernel_cq *cq, struct ibv_wc *out, int most, double seconds)
{
    int result = guard_enter(&cq->guard);
    if (result)
        return result;
    if (!(result = arm(cq)) && !(result = take_or_stop(cq, out, most))) {
        leave_and_sleep(cq, seconds * 1e9);
        if ((result = guard_enter(&cq->guard)))
            return result;
        result = take_or_stop(cq, out, most);
    }
    guard_leave(&cq->guard);
    return result;
}

int cq_wait(void *queue, uint64_t duration, bool spin)
{
    struct kernel_cq *cq = queue;
    int result = guard_enter(&cq->guard), interrupted = 0;
    if (result)
        return result;
    if (!cq->woken && !(result = peek(cq)) && spin)
        result = peek_spinning(cq);
    if (!result && !cq->woken && duration && !(result = arm(cq)) && !cq->kept_end) {
        interrupted = leave_and_sleep(cq, duration);
        if ((result = guard_enter(&cq->guard)))
            return result;
    }
    cq->woken = false;
    guard_leave(&cq->guard);
    return result < 0 ? result : interrupted;
}

int cq_rearm(struct kernel_cq *cq)
{
    int result = guard_enter(&cq->guard);
    if (!result) {
        cq->woken = cq->woken && cq->sleepers;
        result = arm(cq);
        guard_leave(&cq->guard);
    }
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

int kernel_cq_arm_solicited(struct kernel_cq *cq)
{
    int result = guard_enter(&cq->guard);
    if (result)
        return result;
    if (!(result = ask_for_event(cq, true)))
        set_bell(cq, __atomic_load_n(&cq->owes, __ATOMIC_SEQ_CST));
    guard_leave(&cq->guard);
    return result;
}

int kernel_cq_wake(struct kernel_cq *cq)
{
    int result = guard_enter(&cq->guard);
    if (!result) {
        cq->woken = true;
        cq_ring(cq);
        guard_leave(&cq->guard);
    }
    return result;
}

void kernel_cq_detach(struct kernel_cq *cq)
{
    if (guard_enter(&cq->guard))
        return;
    cq->guard.attached = false;
    free(cq->ledgers);
    free(cq->kept);
    cq_ring(cq);
    guard_leave(&cq->guard);
    while (__atomic_load_n(&cq->sleepers, __ATOMIC_SEQ_CST))
        sched_yield();
}
