/* See driver.h. To the progress thread a driver is one more engine, whose lock is ours. */
#define _GNU_SOURCE
#include "driver.h"

#include <errno.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "../../soft/native/soft.h"
#include "burst.h"
#include "readiness.h"
#include "watch.h"

/* How long callers may pass over a large message, in case the next of them is a receive. */
#define OFFER_PATIENCE_NS 2000000

struct waiter {
    LIST_ENTRY(waiter) link;
    const struct operation *operation;
    _Atomic uint32_t woken; /* a futex, since a signal does not end the wait on a condition */
};

struct driver {
    struct soft_engine engine;
    struct host host;
    struct messenger *messenger;
    struct verbs_handles verbs; /* its calls are the empty table once the backend is let go */
    uint64_t serial;
    unsigned generation;
    unsigned sleepers; /* callers that may block, whether or not they do just now */
    bool end_untold;
    bool unfinished; /* the last pump left work that nothing else will report */
    struct waiter *leader;
    LIST_HEAD(, waiter) followers;
    uint64_t offer_since;
    struct burst burst;
    bool reminded; /* the progress thread will come for sends that are held back */
    struct readiness readiness;
    struct watch watch;
};

static const struct progress_calls *progress;

void driver_init(const struct progress_calls *calls)
{
    progress = calls;
}

uint64_t driver_now(void)
{
    return progress->api->now();
}

static struct driver *of_host(struct host *host)
{
    return (struct driver *)((char *)host - offsetof(struct driver, host));
}

static bool ended(const struct driver *driver)
{
    return messenger_state(driver->messenger) == MESSENGER_ENDED;
}

static void wake(struct driver *driver, struct waiter *waiter)
{
    if (atomic_exchange(&waiter->woken, true))
        return;
    if (waiter == driver->leader)
        driver->verbs.calls->wake(driver->verbs.cq);
    else
        syscall(SYS_futex, &waiter->woken, FUTEX_WAKE_PRIVATE, 1);
}

static void on_news(struct host *host, struct operation *operation)
{
    struct driver *driver = of_host(host);
    struct waiter *waiter;

    if (driver->leader && driver->leader->operation == operation)
        wake(driver, driver->leader);
    LIST_FOREACH (waiter, &driver->followers, link)
        if (waiter->operation == operation)
            wake(driver, waiter);
    watch_remove(&driver->watch, operation, true);
    readiness_note_news(&driver->readiness, operation);
}

static void on_notice(struct host *host, enum notice notice, uint64_t size)
{
    struct driver *driver = of_host(host);

    if (notice == NOTICE_ENDED && driver->sleepers)
        driver->end_untold = true;
    else if (driver->serial)
        progress->notify(driver->serial, notice, smaller(size, UINT32_MAX));
}

static void lock(struct driver *driver)
{
    progress->api->enter(&driver->engine);
}

static void unlock(struct driver *driver)
{
    readiness_update(&driver->readiness, driver->messenger);
    progress->api->leave(&driver->engine);
}

static bool takes_turns(const struct driver *driver)
{
    return driver->verbs.calls->transmit && messenger_has_backlog(driver->messenger);
}

/* Send what is posted, and handle what has completed, until neither is left. A long WRITE may
 * complete as fast as it is sent, so that gets one round, or it would keep the caller and the lock.
 */
static void pump(struct driver *driver)
{
    struct messenger *m = driver->messenger;

    burst_note_transmit(&driver->burst);
    driver->unfinished = false;
    do
        messenger_transmit(m);
    while (messenger_poll(m) && !(driver->unfinished = takes_turns(driver)));
}

static void attend(struct driver *driver, bool present)
{
    if (driver->verbs.calls->attend)
        driver->verbs.calls->attend(driver->verbs.cq, present);
}

/* Never under a leader, whose wake-up it could undo. */
static void arm(struct driver *driver, bool for_loop)
{
    if (driver->verbs.calls->arm && !driver->leader && !ended(driver) &&
        driver->verbs.calls->arm(driver->verbs.cq, for_loop))
        messenger_lose(driver->messenger);
}

static void run_in_background(struct driver *driver, bool takes_in)
{
    attend(driver, true);
    pump(driver);
    if (takes_in)
        messenger_take_in(driver->messenger);
    pump(driver);
    if (takes_in)
        arm(driver, false);
    if (driver->unfinished)
        driver->verbs.calls->wake(driver->verbs.cq);
    attend(driver, false);
    readiness_update(&driver->readiness, driver->messenger);
}

/* The progress thread comes with woken for the doorbell, and without for a reminder. */
static bool on_progress(struct soft_engine *engine, bool woken)
{
    struct driver *driver = (struct driver *)engine;

    driver->reminded &= woken;
    if (ended(driver))
        progress->api->engine_watch(engine, -1);
    else if (woken && driver->leader)
        progress->renew_lease(engine);
    else
        run_in_background(driver, woken);
    return false;
}

static void release(struct soft_engine *engine)
{
    struct driver *driver = (struct driver *)engine;

    readiness_close(&driver->readiness);
    if (driver->messenger)
        messenger_destroy(driver->messenger);
    free(driver);
}

struct driver *driver_create(const struct verbs_handles *verbs, const struct layout *layout,
                             uint64_t serial)
{
    static const struct soft_engine_ops ops = {.progress = on_progress, .release = release};
    struct driver *driver = malloc(sizeof *driver);

    if (!driver)
        return NULL;
    *driver = (struct driver){.host = {on_news, on_notice},
                              .verbs = *verbs,
                              .serial = serial,
                              .generation = *progress->generation,
                              .watch.descriptor = -1};
    readiness_init(&driver->readiness);
    progress->api->engine_init(&driver->engine, &ops, false);
    int error = (driver->messenger = messenger_create(&driver->host, verbs, layout)) ? 0 : ENOMEM;
    if (!error && verbs->calls->doorbell) {
        int doorbell = verbs->calls->doorbell(verbs->cq);

        lock(driver);
        arm(driver, false);
        error = doorbell < 0 ? -doorbell : progress->api->engine_watch(&driver->engine, doorbell);
        unlock(driver);
    }
    if (!error)
        return driver;
    driver_put(driver);
    errno = error;
    return NULL;
}

bool driver_inherited(const struct driver *driver)
{
    return driver->generation != *progress->generation;
}

void driver_get(struct driver *driver)
{
    driver->engine.references++;
}

void driver_put(struct driver *driver)
{
    progress->api->engine_put(&driver->engine);
}

struct messenger *driver_enter(struct driver *driver)
{
    lock(driver);
    attend(driver, true);
    return driver->messenger;
}

/* Whether something depends on the Messenger's being driven before the caller is next here. */
static bool cannot_wait(const struct driver *driver)
{
    return driver->readiness.descriptor >= 0 ||
           messenger_state(driver->messenger) == MESSENGER_CONNECTING ||
           (messenger_busy(driver->messenger) && !driver->watch.operations);
}

static void take_in_if_overdue(struct driver *driver)
{
    if (!messenger_has_offer(driver->messenger)) {
        driver->offer_since = 0;
    } else if (!driver->offer_since) {
        driver->offer_since = driver_now();
    } else if (driver_now() - driver->offer_since > OFFER_PATIENCE_NS) {
        messenger_take_in(driver->messenger);
        pump(driver);
    }
}

static bool leaves_work(const struct driver *driver)
{
    return driver->unfinished || messenger_has_offer(driver->messenger);
}

/* A caller that returns is one whose wait was cut short, only to look for a signal or a buffer. */
static void depart(struct driver *driver, bool returns)
{
    const struct verbs *calls = driver->verbs.calls;

    take_in_if_overdue(driver);
    if (!calls->wait) {
        if (!returns && messenger_has_offer(driver->messenger))
            messenger_take_in(driver->messenger);
    } else if (driver->leader) {
        if (leaves_work(driver))
            wake(driver, driver->leader);
    } else if (!LIST_EMPTY(&driver->followers)) {
        wake(driver, LIST_FIRST(&driver->followers));
    } else if (!ended(driver)) {
        if (!returns && cannot_wait(driver)) {
            progress->api->hand_back(&driver->engine);
            if (calls->hand_back)
                calls->hand_back(driver->verbs.cq);
        } else {
            progress->renew_lease(&driver->engine);
        }
        if (leaves_work(driver))
            calls->wake(driver->verbs.cq);
    }
    attend(driver, false);
    unlock(driver);
}

void driver_leave(struct driver *driver)
{
    pump(driver);
    depart(driver, false);
}

static int lead(struct driver *driver, struct waiter *waiter, uint64_t nanoseconds, bool spin)
{
    const struct verbs *calls = driver->verbs.calls;

    driver->leader = waiter;
    unlock(driver);
    int error = calls->wait(driver->verbs.cq, nanoseconds, spin);
    lock(driver);
    driver->leader = NULL;
    if (error && error != -EINTR)
        messenger_lose(driver->messenger);
    return error;
}

static int follow(struct driver *driver, struct waiter *waiter, uint64_t nanoseconds)
{
    struct timespec timeout = {nanoseconds / 1000000000, nanoseconds % 1000000000};

    if (driver->unfinished)
        wake(driver, driver->leader);
    LIST_INSERT_HEAD(&driver->followers, waiter, link);
    unlock(driver);
    bool slept = !syscall(SYS_futex, &waiter->woken, FUTEX_WAIT_PRIVATE, 0, &timeout);
    int error = slept || errno != EINTR ? 0 : -EINTR;
    lock(driver);
    LIST_REMOVE(waiter, link);
    return error;
}

/* Whether a send that has just been posted may wait, for a tenth of a millisecond at most. */
static bool holds_back(struct driver *driver, const struct operation *operation)
{
    if (operation->kind != OPERATION_SEND || operation->outcome != OUTCOME_DONE ||
        !driver->verbs.calls->transmit || driver->engine.fd < 0 ||
        !burst_holds(&driver->burst, operation->buffers.size) ||
        !messenger_can_send(driver->messenger))
        return false;
    return driver->reminded = driver->reminded || progress->remind(&driver->engine);
}

static void note_end_of_call(struct driver *driver, const struct operation *operation)
{
    if (operation->kind == OPERATION_RECEIVE && operation->outcome == OUTCOME_DONE)
        driver->offer_since = 0;
    if (operation->kind == OPERATION_SEND && operation->outcome == OUTCOME_DONE)
        driver->readiness.send_refused = false;
    burst_note_call(&driver->burst, operation->kind == OPERATION_SEND);
}

static bool has_news(const struct driver *driver, const struct operation *operation)
{
    return operation->outcome != OUTCOME_PENDING || messenger_wanted(driver->messenger, operation);
}

static void wait_for(struct driver *driver, struct operation *operation, enum patience patience,
                     uint64_t deadline)
{
    struct waiter waiter = {.operation = operation};
    bool last_look = patience == PATIENCE_NONE;

    pump(driver);
    while (!has_news(driver, operation)) {
        if (patience != PATIENCE_NONE && messenger_has_offer(driver->messenger)) {
            messenger_take_in(driver->messenger);
            pump(driver);
            continue;
        }
        if (last_look)
            break;
        uint64_t now = driver_now(), left = deadline > now ? deadline - now : 0;
        uint64_t sleep = patience == PATIENCE_SLEEP ? left : 0;
        uint64_t handled = messenger_completions(driver->messenger);
        int error = 0;

        atomic_store_explicit(&waiter.woken, false, memory_order_relaxed);
        if (driver->verbs.calls->wait && !driver->leader)
            error = driver->unfinished
                        ? lead(driver, &waiter, 0, false)
                        : lead(driver, &waiter, sleep, patience >= PATIENCE_SPIN && left);
        else if (sleep)
            error = follow(driver, &waiter, sleep);
        pump(driver);
        if (driver->unfinished)
            pump(driver); /* the peer should not wait for new READs while we look at the socket */
        /* Spinning goes on for as long as it gets somewhere, since the next step may be as near. */
        bool moved =
            patience == PATIENCE_SPIN && handled != messenger_completions(driver->messenger);
        last_look = error || !left || !(sleep || moved);
    }
}

/* A caller that learns of the end from its own operation needs no thread woken to tell it. */
static void stop_sleeping(struct driver *driver, const struct operation *operation)
{
    driver->end_untold &= operation->outcome != OUTCOME_ENDED && !is_close(operation);
    if (!--driver->sleepers && driver->end_untold) {
        driver->end_untold = false;
        on_notice(&driver->host, NOTICE_ENDED, 0);
    }
}

size_t driver_wait(struct driver *driver, struct operation *operation, enum patience patience,
                   uint64_t deadline)
{
    struct messenger *m = driver_enter(driver);
    bool is_new = !operation->serial, sleeps = patience == PATIENCE_SLEEP;

    driver->sleepers += sleeps;
    if (is_new)
        messenger_start(m, operation);
    if (is_new && operation->kind == OPERATION_TRANSFER && takes_turns(driver))
        driver->unfinished = true; /* its caller is not kept for even the first round */
    else if (!is_new || !holds_back(driver, operation))
        wait_for(driver, operation, patience, deadline);
    note_end_of_call(driver, operation);
    size_t wanted = operation->outcome == OUTCOME_PENDING ? messenger_wanted(m, operation) : 0;
    if (sleeps)
        stop_sleeping(driver, operation);
    depart(driver, operation->outcome == OUTCOME_PENDING && !operation->listed);
    return wanted;
}

static void poll_once(struct driver *driver)
{
    struct waiter waiter = {0};

    if (driver->verbs.calls->wait && !driver->leader && !ended(driver))
        lead(driver, &waiter, 0, false);
    pump(driver);
}

void driver_poll(struct driver *driver)
{
    driver_enter(driver);
    poll_once(driver);
    depart(driver, false);
}

enum outcome driver_send_copy(struct driver *driver, struct buffers *message, size_t *limit)
{
    struct messenger *m = driver_enter(driver);

    if (!messenger_can_send(m))
        poll_once(driver);
    enum outcome outcome = messenger_send_copy(m, message, limit);
    driver->readiness.send_refused = outcome == OUTCOME_WOULD_BLOCK;
    driver_leave(driver);
    return outcome;
}

void driver_enlist(struct driver *driver, struct operation *transfer)
{
    driver_enter(driver);
    readiness_list(&driver->readiness, transfer);
    depart(driver, false);
}

void driver_unlist(struct driver *driver, struct operation *transfer)
{
    lock(driver);
    readiness_unlist(&driver->readiness, transfer);
    unlock(driver);
}

uint64_t driver_next_finished(struct driver *driver)
{
    lock(driver);
    struct operation *first = TAILQ_FIRST(&driver->readiness.finished);
    uint64_t serial = first ? first->serial : 0;
    if (first)
        readiness_unlist(&driver->readiness, first);
    unlock(driver);
    return serial;
}

void driver_drop(struct driver *driver, struct operation *operation)
{
    struct messenger *m = driver_enter(driver);

    readiness_unlist(&driver->readiness, operation);
    watch_remove(&driver->watch, operation, false);
    if (operation->kind != OPERATION_TRANSFER && !is_close(operation))
        messenger_cancel(m, operation);
    if (operation->outcome == OUTCOME_PENDING && operation->kind == OPERATION_RECEIVE)
        messenger_end(m); /* nothing else would keep us from the buffers that it is giving up */
    if (operation->outcome == OUTCOME_PENDING)
        operation->detached = true;
    else
        operation_free(operation);
    driver_leave(driver);
}

void driver_end(struct driver *driver)
{
    static const struct verbs nothing;

    lock(driver);
    driver->serial = 0;
    messenger_end(driver->messenger);
    while (driver->leader) {
        unlock(driver);
        sched_yield();
        lock(driver);
    }
    driver->verbs.calls = &nothing;
    driver->unfinished = false;
    progress->api->engine_watch(&driver->engine, -1);
    watch_leave_poller(&driver->watch);
    unlock(driver);
}

struct status driver_status(struct driver *driver)
{
    const struct messenger *m = driver->messenger;

    lock(driver);
    struct status status = {messenger_state(m),  *messenger_cause(m),   messenger_counters(m),
                            messenger_opened(m), messenger_in_doubt(m), messenger_proof(m)};
    unlock(driver);
    return status;
}

int driver_descriptor(struct driver *driver)
{
    driver_enter(driver);
    int result = readiness_open(&driver->readiness);
    driver_leave(driver);
    return result;
}

void driver_close_descriptor(struct driver *driver)
{
    lock(driver);
    readiness_close(&driver->readiness);
    unlock(driver);
}

int driver_watch(struct driver *driver, struct operation *operation, struct poller *poller,
                 int descriptor, uint64_t token)
{
    driver_enter(driver);
    pump(driver);
    arm(driver, descriptor >= 0);
    int result = has_news(driver, operation)
                     ? 1
                     : watch_add(&driver->watch, driver, operation, poller, descriptor, token);
    if (descriptor < 0 && driver->verbs.calls->hand_back)
        driver->verbs.calls->hand_back(driver->verbs.cq);
    depart(driver, true);
    return result;
}

void driver_on_readable(struct driver *driver)
{
    driver_enter(driver);
    if (driver->watch.operations && !ended(driver)) {
        poll_once(driver);
        if (driver->watch.operations && !messenger_awaits_buffer(driver->messenger)) {
            messenger_take_in(driver->messenger);
            pump(driver);
        }
        arm(driver, true);
    } else { /* It was left in the set between waits, which is cheaper, until now. */
        watch_leave_set(&driver->watch);
    }
    depart(driver, true);
}
