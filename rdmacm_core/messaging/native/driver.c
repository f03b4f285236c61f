/* See driver.h. To the progress thread a driver is one more engine, whose lock is ours. */
#define _GNU_SOURCE
#include "driver.h"

#include <errno.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "../../soft/native/soft.h"
#include "burst.h"
#include "readiness.h"
#include "watch.h"

/* How long callers may pass over a large message, in case the next of them is a receive. */
#define OFFER_PATIENCE_NS 2000000
#define CALLS_BEFORE_A_QUESTION 4
#define ROUNDS_IN_A_TURN 8
#define GIVE_WAY_EVERY_NS 2000000

struct waiter {
    LIST_ENTRY(waiter) link;
    const struct operation *operation;
    _Atomic uint32_t woken; /* a futex, since a signal does not end the wait on a condition */
};

/* The engine for the queues that stand aside. Its lock is taken before the driver's. */
struct aside {
    struct soft_engine engine;
    struct driver *driver;
};

struct driver {
    struct soft_engine engine;
    struct host host;
    struct messenger *messenger;
    struct queues queues;
    struct aside *aside;
    bool disarranged; /* a rail has changed its state since the queues were placed */
    uint64_t serial;
    unsigned generation;
    unsigned sleepers; /* callers that may block, whether or not they do just now */
    unsigned eager_calls;
    bool end_untold;
    bool unfinished; /* the last pump left work that nothing else will report */
    struct waiter *leader;
    LIST_HEAD(, waiter) followers;
    uint64_t offer_since, gave_way_at;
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
        queues_wake(&driver->queues);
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
    if (operation->noticed && driver->serial)
        progress->notify(driver->serial, NOTICE_DONE, 0);
}

static void on_notice(struct host *host, void *context, enum notice notice, uint64_t size)
{
    struct driver *driver = of_host(host);
    const struct queue *queue = context;

    driver->disarranged |= notice == NOTICE_RAIL_CHANGED || notice == NOTICE_ENDED;
    if (notice == NOTICE_RAIL_CHANGED && driver->leader)
        wake(driver, driver->leader);
    if (notice == NOTICE_ENDED && driver->sleepers)
        driver->end_untold = true;
    else if (driver->serial)
        progress->notify(queue ? queue->serial : driver->serial, notice, smaller(size, UINT32_MAX));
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

/* Whether a round moves a long transfer's bytes with this thread, and not only posts them. */
static bool rounds_are_long(const struct driver *driver)
{
    return driver->queues.transmitters && messenger_has_backlog(driver->messenger);
}

static bool turn_is_over(const struct driver *driver, unsigned rounds)
{
    return rounds_are_long(driver) ||
           (rounds >= ROUNDS_IN_A_TURN && queues_can_wake(&driver->queues));
}

/* Send what is posted, and handle what has completed, until neither is left or the turn is over.
 * A long transfer may complete as fast as it is posted, and would keep the caller and the lock. */
static void pump(struct driver *driver)
{
    struct messenger *m = driver->messenger;
    unsigned rounds = 0;

    burst_note_transmit(&driver->burst);
    driver->unfinished = false;
    do
        messenger_transmit(m);
    while (messenger_poll(m) && !(driver->unfinished = turn_is_over(driver, ++rounds)));
}

/* Never under a leader, whose wake-up it could undo. */
static void arm(struct driver *driver, bool for_loop)
{
    if (!driver->leader)
        queue_arm(driver->queues.front, for_loop);
}

static int bring_forward(struct driver *driver, struct queue *queue)
{
    watch_leave_set(&driver->watch);
    queues_bring_forward(&driver->queues, queue);
    driver->disarranged = true;
    arm(driver, false);
    return -progress->api->engine_watch(&driver->engine, driver->queues.front->doorbell);
}

/* Keep the rail with the most news in front, and the others aside. One that cannot be watched is
 * lost, and the last such error is returned. */
static int arrange(struct driver *driver)
{
    struct queues *queues = &driver->queues;

    for (int last = 0, error;;) {
        struct queue *queue = messenger_front(driver->messenger);

        if (!driver->leader && (queue ? queue != queues->front : queues->front->rail != NULL)) {
            if ((error = bring_forward(driver, queue)))
                last = error, rail_lose(queue->rail);
        } else if (driver->disarranged) {
            driver->disarranged = false;
            LIST_FOREACH (queue, &queues->all, link)
                if ((error = queues_place(queues, queue)))
                    last = error, rail_lose(queue->rail);
        } else {
            return last;
        }
    }
}

static void run_in_background(struct driver *driver, bool takes_in)
{
    queues_attend(&driver->queues, true);
    pump(driver);
    if (takes_in)
        messenger_take_in(driver->messenger);
    pump(driver);
    if (takes_in)
        arm(driver, false);
    arrange(driver);
    if (driver->unfinished)
        queues_wake(&driver->queues);
    queues_attend(&driver->queues, false);
    readiness_update(&driver->readiness, driver->messenger);
}

/* The progress thread comes with woken for the doorbell, and without for a reminder. */
static bool on_progress(struct soft_engine *engine, bool woken)
{
    struct driver *driver = (struct driver *)engine;

    driver->reminded &= woken;
    if (woken && driver->leader)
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

struct driver *driver_create(bool raw, uint64_t max_message_size, uint64_t serial)
{
    static const struct soft_engine_ops ops = {.progress = on_progress, .release = release};
    struct driver *driver = malloc(sizeof *driver);

    if (!driver)
        return NULL;
    *driver = (struct driver){.host = {on_news, on_notice, driver_now},
                              .serial = serial,
                              .generation = *progress->generation,
                              .watch.descriptor = -1};
    queues_init(&driver->queues);
    readiness_init(&driver->readiness);
    progress->api->engine_init(&driver->engine, &ops, false);
    if ((driver->messenger = messenger_create(&driver->host, raw, max_message_size)))
        return driver;
    driver_put(driver);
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
    queues_attend(&driver->queues, true);
    return driver->messenger;
}

/* Whether something depends on the Messenger's being driven before the caller is next here. */
static bool cannot_wait(const struct driver *driver)
{
    return driver->readiness.descriptor >= 0 || driver->eager_calls ||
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
    struct queues *queues = &driver->queues;

    take_in_if_overdue(driver);
    arrange(driver);
    if (driver->leader) {
        if (leaves_work(driver))
            wake(driver, driver->leader);
    } else if (!queues->front->calls->wait) {
        if (!returns && messenger_has_offer(driver->messenger))
            messenger_take_in(driver->messenger);
        if (queues->transmitters)
            messenger_transmit(driver->messenger);
        if (driver->unfinished)
            queues_wake(queues);
    } else if (!LIST_EMPTY(&driver->followers)) {
        wake(driver, LIST_FIRST(&driver->followers));
    } else {
        if (!returns && cannot_wait(driver)) {
            progress->api->hand_back(&driver->engine);
            queue_hand_back(queues->front);
        } else {
            progress->renew_lease(&driver->engine);
        }
        if (leaves_work(driver))
            queues_wake(queues);
    }
    driver->eager_calls -= driver->eager_calls && !returns;
    queues_attend(queues, false);
    unlock(driver);
}

void driver_leave(struct driver *driver)
{
    pump(driver);
    depart(driver, false);
}

/* The lock is not fair, so a leader that takes turn after turn would keep all others out. Giving
 * way after each would cost a WRITE on two rails 6%. */
static bool is_time_to_give_way(struct driver *driver)
{
    if (!driver->unfinished || driver_now() - driver->gave_way_at < GIVE_WAY_EVERY_NS)
        return false;
    driver->gave_way_at = driver_now();
    return true;
}

static int lead(struct driver *driver, struct waiter *waiter, uint64_t nanoseconds, bool spin)
{
    struct queue *front = driver->queues.front;
    bool gives_way = is_time_to_give_way(driver);

    driver->leader = waiter;
    unlock(driver);
    if (gives_way)
        progress->give_way(&driver->engine);
    int error = front->calls->wait(front->cq, nanoseconds, spin);
    lock(driver);
    driver->leader = NULL;
    if (error && error != -EINTR)
        rail_lose(front->rail);
    return error;
}

static bool may_lead(struct driver *driver)
{
    arrange(driver);
    return driver->queues.front->calls->wait && !driver->leader;
}

static int follow(struct driver *driver, struct waiter *waiter, uint64_t nanoseconds)
{
    struct timespec timeout = {nanoseconds / 1000000000, nanoseconds % 1000000000};

    if (driver->unfinished && driver->leader)
        wake(driver, driver->leader);
    else if (driver->unfinished)
        queues_wake(&driver->queues);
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
        !driver->queues.front->calls->transmit || driver->engine.fd < 0 ||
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
        if (may_lead(driver))
            error = driver->unfinished
                        ? lead(driver, &waiter, 0, false)
                        : lead(driver, &waiter, sleep, patience >= PATIENCE_SPIN && left);
        else if (sleep && !has_news(driver, operation))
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
        on_notice(&driver->host, NULL, NOTICE_ENDED, 0);
    }
}

static void poll_once(struct driver *driver)
{
    struct waiter waiter = {0};

    if (may_lead(driver))
        lead(driver, &waiter, 0, false);
    pump(driver);
}

size_t driver_wait(struct driver *driver, struct operation *operation, enum patience patience,
                   uint64_t deadline)
{
    struct messenger *m = driver_enter(driver);
    bool is_new = !operation->serial;
    /* Whoever begins a close sees it through, and so needs no word of an end that comes at once. */
    bool sleeps = patience == PATIENCE_SLEEP || (is_new && is_close(operation));

    driver->sleepers += sleeps;
    if (is_new && operation->kind == OPERATION_TRANSFER && !messenger_busy(m))
        poll_once(driver); /* for the news that one of its tokens has been revoked */
    if (is_new)
        messenger_start(m, operation);
    if (is_new && operation->kind == OPERATION_TRANSFER && rounds_are_long(driver))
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

void driver_notice_when_done(struct driver *driver, struct operation *operation)
{
    driver_enter(driver);
    operation->noticed = true;
    depart(driver, false);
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

void driver_expect_question(struct driver *driver)
{
    driver_enter(driver);
    driver->eager_calls = CALLS_BEFORE_A_QUESTION;
    driver_leave(driver);
}

struct status driver_status(struct driver *driver)
{
    lock(driver);
    struct status status = messenger_status(driver->messenger);
    unlock(driver);
    return status;
}

struct rail_status driver_rail_status(struct driver *driver, const struct queue *queue)
{
    lock(driver);
    struct rail_status status = rail_status(queue->rail);
    unlock(driver);
    return status;
}

static bool on_aside(struct soft_engine *engine, bool woken)
{
    struct driver *driver = ((struct aside *)engine)->driver;
    struct queue *queue;

    (void)woken;
    progress->give_way(&driver->engine);
    driver_enter(driver);
    pump(driver);
    LIST_FOREACH (queue, &driver->queues.all, link)
        if (queue->aside)
            queue_arm(queue, false);
    depart(driver, false);
    return false;
}

static void release_aside(struct soft_engine *engine)
{
    driver_put(((struct aside *)engine)->driver);
    free(engine);
}

static void close_aside(struct driver *driver)
{
    struct soft_engine *engine = &driver->aside->engine;

    progress->api->enter(engine);
    progress->api->engine_watch(engine, -1);
    progress->api->leave(engine);
    progress->api->engine_put(engine);
    driver->aside = NULL;
    if (driver->queues.aside >= 0)
        close(driver->queues.aside);
    driver->queues.aside = -1;
}

static int open_aside(struct driver *driver)
{
    static const struct soft_engine_ops ops = {.progress = on_aside, .release = release_aside};
    struct aside *aside = driver->aside = malloc(sizeof *aside);

    if (!aside)
        return -ENOMEM;
    driver_get(aside->driver = driver);
    progress->api->engine_init(&aside->engine, &ops, false);
    progress->api->enter(&aside->engine);
    int set = driver->queues.aside = epoll_create1(EPOLL_CLOEXEC);
    int error = set < 0 ? errno : progress->api->engine_watch(&aside->engine, set);
    progress->api->leave(&aside->engine);
    if (error)
        close_aside(driver);
    return -error;
}

int driver_add_rail(struct driver *driver, struct queue *queue, const struct verbs_handles *verbs,
                    const struct layout *layout)
{
    int error = driver->aside || LIST_EMPTY(&driver->queues.all) ? 0 : open_aside(driver);

    if (error)
        return error;
    struct messenger *m = driver_enter(driver);
    queue->calls = verbs->calls;
    queue->cq = verbs->cq;
    driver->disarranged = true;
    if (!(queue->rail = rail_create(m, queue, verbs, layout)))
        error = -ENOBUFS;
    else if (!(error = queues_add(&driver->queues, queue)))
        error = arrange(driver);
    depart(driver, false);
    if (error && queue->rail) {
        driver_lose_rail(driver, queue);
        driver_shut_rail(driver, queue);
    }
    return error;
}

/* Once it has returned, the queue is not in front. */
static void wait_out_leader(struct driver *driver, const struct queue *queue)
{
    while (driver->leader && driver->queues.front == queue) {
        wake(driver, driver->leader);
        unlock(driver);
        sched_yield();
        lock(driver);
    }
    arrange(driver);
}

void driver_lose_rail(struct driver *driver, struct queue *queue)
{
    driver_enter(driver);
    rail_lose(queue->rail);
    wait_out_leader(driver, queue);
    driver_leave(driver);
}

void driver_shut_rail(struct driver *driver, struct queue *queue)
{
    driver_enter(driver);
    queues_remove(&driver->queues, queue);
    rail_shut(queue->rail);
    queue->rail = NULL;
    driver_leave(driver);
}

void driver_end(struct driver *driver)
{
    lock(driver);
    driver->serial = 0;
    messenger_end(driver->messenger);
    wait_out_leader(driver, driver->queues.front);
    driver->unfinished = false;
    watch_leave_poller(&driver->watch);
    unlock(driver);
    if (driver->aside)
        close_aside(driver);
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
                 uint64_t token)
{
    driver_enter(driver);
    pump(driver);
    arrange(driver);
    int descriptor = queues_descriptor(&driver->queues);
    arm(driver, descriptor >= 0);
    int result = has_news(driver, operation)
                     ? 1
                     : watch_add(&driver->watch, driver, operation, poller, descriptor, token);
    if (descriptor < 0)
        queue_hand_back(driver->queues.front);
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
