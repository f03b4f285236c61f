/* Completion queues, and the caller that waits on one.
 *
 * The caller drives the engine of the queue's first QP itself: it spins briefly, then sleeps on
 * that engine's descriptor. Other engines reach it through the progress thread and the bell.
 */
#include "core.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define SPIN_NS 200000 /* since the engine last had work: enough for a peer to wake and answer */
#define LONGEST_SPIN_NS 1000000
#define POLLS_PER_YIELD 16    /* on a core of our own, where a yield only delays the next poll */
#define SWITCH_NS 5000        /* a yield that takes longer has let another thread run */
#define SLOW_YIELD_NS 1000000 /* somebody took a whole time slice, and sleeping is quicker */
#define SHORTEST_PAUSE_NS UINT64_C(4000000)
#define LONGEST_PAUSE_NS UINT64_C(1000000000)
#define MOST_SKIPPED_SPINS 255

struct soft_cq {
    struct handle handle;
    pthread_mutex_t lock;
    struct soft_wc *ring;
    uint32_t capacity, head;
    atomic_uint count;
    struct soft_engine *engine;
    int engine_users, pollers, sleepers;
    int bell, descriptor; /* an eventfd, and an epoll set with it and the engine; -1 until needed */
    bool rung, nudged, overflowed;
    bool doorbell;         /* the progress thread watches the bell for a Messenger */
    atomic_int attendants; /* callers inside that Messenger, which will poll before they leave */
    bool awaits_solicited; /* until one comes, other completions leave the descriptor alone */
    atomic_bool woken, closed, shares_core;
    unsigned spins_to_skip, spin_backoff;
};

void *soft_cq_create(void)
{
    struct soft_cq *cq = calloc(1, sizeof *cq);

    if (cq) {
        handle_init(&cq->handle);
        pthread_mutex_init(&cq->lock, NULL);
        cq->bell = cq->descriptor = -1;
    }
    return cq;
}

int cq_epoll(const struct soft_cq *cq)
{
    return cq->descriptor;
}

static bool bell_wanted(const struct soft_cq *cq)
{
    if (cq->sleepers)
        return cq->count || cq->woken || cq->nudged || cq->closed;
    /* A caller inside poll is about to take what it produces, so spare the system call. */
    if (cq->doorbell)
        return (cq->count || cq->woken) && !cq->attendants;
    return cq->count && cq->descriptor >= 0 && !cq->pollers && !cq->awaits_solicited;
}

static void unlock(struct soft_cq *cq)
{
    if (!cq->rung && cq->bell >= 0 && bell_wanted(cq))
        cq->rung = !eventfd_write(cq->bell, 1);
    if (cq->closed && !cq->sleepers && cq->bell >= 0) {
        close(cq->bell);
        cq->bell = -1;
    }
    pthread_mutex_unlock(&cq->lock);
}

/* Make the bell if need be, and silence it unless it has a reason to ring. */
static int prepare_bell(struct soft_cq *cq)
{
    eventfd_t rings;

    if (cq->closed)
        return -EBADF;
    if (cq->bell < 0 && (cq->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return -errno;
    if (cq->rung && !bell_wanted(cq)) {
        eventfd_read(cq->bell, &rings);
        cq->rung = false;
    }
    return 0;
}

/* The ring grows instead of overflowing: it never holds more than the user posted. */
static bool grow(struct soft_cq *cq)
{
    uint32_t capacity = cq->capacity ? 2 * cq->capacity : 16;
    struct soft_wc *ring = malloc(capacity * sizeof *ring);

    if (!ring)
        return false;
    for (uint32_t i = 0; i < cq->count; i++)
        ring[i] = cq->ring[(cq->head + i) & (cq->capacity - 1)];
    free(cq->ring);
    cq->ring = ring;
    cq->capacity = capacity;
    cq->head = 0;
    return true;
}

void cq_push(struct soft_cq *cq, const struct soft_wc *wc)
{
    pthread_mutex_lock(&cq->lock);
    if (wc->status || wc->flags & SOFT_WC_SOLICITED)
        cq->awaits_solicited = false;
    if (cq->count == cq->capacity && !grow(cq)) {
        cq->overflowed = true;
        cq->nudged = true;
    } else if (!cq->closed) {
        cq->ring[(cq->head + cq->count++) & (cq->capacity - 1)] = *wc;
    }
    unlock(cq);
}

static int take(struct soft_cq *cq, struct soft_batch *batch, int most)
{
    int taken = 0;

    if (cq->closed || cq->overflowed)
        return cq->closed ? -EBADF : -ENOMEM;
    for (; taken < most && cq->count; cq->count--)
        batch->completions[taken++] = cq->ring[cq->head++ & (cq->capacity - 1)];
    return batch->count = taken;
}

void soft_cq_give_back(void *handle, void *taken)
{
    struct soft_cq *cq = handle;
    struct soft_batch *batch = taken;

    if (!handle_usable(cq))
        return;
    pthread_mutex_lock(&cq->lock);
    for (; batch->count && (cq->count < cq->capacity || grow(cq)); cq->count++)
        cq->ring[--cq->head & (cq->capacity - 1)] = batch->completions[--batch->count];
    unlock(cq);
}

void cq_nudge(struct soft_cq *cq)
{
    pthread_mutex_lock(&cq->lock);
    cq->nudged = true;
    unlock(cq);
}

void soft_cq_wake(void *handle)
{
    struct soft_cq *cq = handle;

    if (handle_usable(cq)) {
        pthread_mutex_lock(&cq->lock);
        cq->woken = true;
        unlock(cq);
    }
}

/* Both are called with the engine's lock. */
void cq_adopt(struct soft_cq *cq, struct soft_engine *engine)
{
    pthread_mutex_lock(&cq->lock);
    if (!cq->engine || cq->engine == engine) {
        cq->engine = engine;
        cq->engine_users++;
    }
    unlock(cq);
}

void cq_disown(struct soft_cq *cq, struct soft_engine *engine)
{
    pthread_mutex_lock(&cq->lock);
    if (cq->engine == engine && !--cq->engine_users) {
        engine_remove_watcher(engine, cq);
        cq->engine = NULL;
    }
    unlock(cq);
}

static struct soft_engine *borrow_engine(struct soft_cq *cq)
{
    if (cq->engine)
        engine_get(cq->engine);
    return cq->engine;
}

/* A caller that spins gives the time, and takes the lease whether or not there is work. */
static bool drive(struct soft_engine *engine, uint64_t spinning_at, bool woken)
{
    if (!engine)
        return false;
    engine_enter(engine);
    bool worked = engine->ops->progress(engine, woken);
    if (spinning_at)
        progress_lease_from(engine, spinning_at);
    else if (worked && !engine->shared)
        progress_renew_lease(engine);
    engine_leave(engine);
    return worked;
}

/* While other work wants our core, each yield gives it a time slice: then no queue should spin. */
static _Atomic uint64_t crowded_until, crowded_for;

static void note_crowding(uint64_t now)
{
    bool still = now - crowded_until < 10 * SHORTEST_PAUSE_NS;
    uint64_t pause = still ? 4 * crowded_for : SHORTEST_PAUSE_NS;

    crowded_for = pause < LONGEST_PAUSE_NS ? pause : LONGEST_PAUSE_NS;
    crowded_until = now + crowded_for;
}

/* Lets a peer that shares our core answer. */
static void give_way(struct soft_cq *cq, uint64_t now)
{
    sched_yield();
    uint64_t back = monotonic_ns();
    atomic_store_explicit(&cq->shares_core, back - now > SWITCH_NS && back - now <= SLOW_YIELD_NS,
                          memory_order_relaxed);
    if (back - now > SLOW_YIELD_NS)
        note_crowding(back);
}

/* Returns whether it paid. */
static bool spin(struct soft_cq *cq, struct soft_engine *engine)
{
    uint64_t began = monotonic_ns(), worked_at = began, now = began;

    if (cq->shares_core && began >= crowded_until)
        give_way(cq, began); /* the answer is unlikely to have come without it */
    for (unsigned polls = 1;; polls++) {
        bool worked = drive(engine, now, false);
        if (cq->count || cq->woken || cq->closed)
            return true;
        now = monotonic_ns();
        if (worked)
            worked_at = now;
        if (now < crowded_until)
            return true; /* not this queue's fault */
        if (now - worked_at > SPIN_NS || now - began > LONGEST_SPIN_NS)
            return worked_at != began;
        if (!worked && (cq->shares_core || polls % POLLS_PER_YIELD == 0))
            give_way(cq, now);
    }
}

/* A send often completes as it is posted, which says nothing of what has come meanwhile. */
static bool next_is_a_send(const struct soft_cq *cq)
{
    return cq->ring[cq->head & (cq->capacity - 1)].opcode < SOFT_WC_RECV;
}

int soft_cq_poll(void *handle, void *batch, int most, int may_spin)
{
    struct soft_cq *cq = handle;
    struct soft_engine *engine = NULL;

    if (!handle_usable(cq))
        return -EBADF;
    pthread_mutex_lock(&cq->lock);
    if (!cq->closed && (!cq->count || (may_spin && next_is_a_send(cq)))) {
        bool waits = may_spin && !cq->count, spins = waits && !cq->spins_to_skip, paid = false;

        cq->spins_to_skip -= waits && !spins;
        engine = borrow_engine(cq);
        cq->pollers++;
        unlock(cq);
        if (spins)
            paid = spin(cq, engine);
        else
            drive(engine, 0, !may_spin);
        pthread_mutex_lock(&cq->lock);
        cq->pollers--;
        if (spins) {
            cq->spins_to_skip = paid ? 0 : cq->spin_backoff;
            cq->spin_backoff =
                paid ? cq->spin_backoff / 2 : (2 * cq->spin_backoff + 1) & MOST_SKIPPED_SPINS;
        }
    }
    int taken = take(cq, batch, most);
    unlock(cq);
    if (engine)
        engine_put(engine);
    return taken;
}

/* One caller sleeps on an engine's descriptor, and runs it for any others, its followers. */
static bool lead(struct soft_engine *engine, struct soft_cq *cq, struct pollfd *watch)
{
    engine_enter(engine);
    bool leads = !engine->sleeper;
    if (leads) {
        engine->sleeper = cq;
        engine->sleeper_events = engine_events(engine);
        *watch = (struct pollfd){engine->fd, POLLIN | (engine->wants_write ? POLLOUT : 0), 0};
    } else {
        engine->followers++;
    }
    engine_leave(engine);
    return leads;
}

static void resign(struct soft_engine *engine, bool led, bool ready)
{
    engine_enter(engine);
    if (led) {
        engine->sleeper = NULL;
        if (ready) {
            engine->ops->progress(engine, true);
            progress_renew_lease(engine);
        }
        if (engine->followers)
            engine_hand_back(engine);
        else if (!engine->parked)
            engine_arm(engine);
    } else {
        engine->followers--;
    }
    engine_leave(engine);
}

/* Sleep once. The CQ's lock is held before and after. */
static int nap(struct soft_cq *cq, uint64_t nanoseconds)
{
    struct timespec timeout = {nanoseconds / 1000000000, nanoseconds % 1000000000};
    int error = prepare_bell(cq);

    if (error)
        return error;
    struct pollfd watches[2] = {{cq->bell, POLLIN, 0}, {-1, 0, 0}};
    struct soft_engine *engine = borrow_engine(cq);
    cq->sleepers++;
    unlock(cq);
    bool leads = engine && lead(engine, cq, &watches[1]);
    if (ppoll(watches, 2, &timeout, NULL) < 0)
        error = -errno;
    pthread_mutex_lock(&cq->lock);
    cq->sleepers--;
    cq->pollers++;
    cq->nudged &= !leads && cq->sleepers;
    unlock(cq);
    if (engine) {
        resign(engine, leads, watches[1].revents);
        engine_put(engine);
    }
    pthread_mutex_lock(&cq->lock);
    cq->pollers--;
    return error;
}

int soft_cq_sleep(void *handle, void *batch, int most, double seconds)
{
    struct soft_cq *cq = handle;
    uint64_t now = monotonic_ns(), deadline = now + (uint64_t)(seconds * 1e9);
    int result;

    if (!handle_usable(cq))
        return -EBADF;
    pthread_mutex_lock(&cq->lock);
    while (!(result = take(cq, batch, most)) && now < deadline) {
        if (atomic_exchange(&cq->woken, false)) {
            result = -EINTR;
            break;
        }
        if ((result = nap(cq, deadline - now))) {
            result = result == -EINTR ? 0 : result; /* let Python run its signal handlers */
            break;
        }
        now = monotonic_ns();
    }
    unlock(cq);
    return result;
}

int cq_wait(void *handle, uint64_t nanoseconds, bool spin)
{
    struct soft_cq *cq = handle;
    struct soft_batch nothing;
    int error = soft_cq_poll(cq, &nothing, 0, spin);

    if (!error && nanoseconds && !cq->count) {
        uint64_t now = monotonic_ns(), deadline = now + nanoseconds;

        pthread_mutex_lock(&cq->lock);
        for (; !error && !cq->count && !cq->woken && now < deadline; now = monotonic_ns())
            error = nap(cq, deadline - now);
        unlock(cq);
    }
    if (cq->woken)
        cq->woken = false;
    return error;
}

bool cq_is_empty(const struct soft_cq *cq)
{
    return !cq->count;
}

int cq_take(struct soft_cq *cq, struct soft_batch *batch, int most)
{
    pthread_mutex_lock(&cq->lock);
    int taken = take(cq, batch, most);
    unlock(cq);
    return taken;
}

int cq_doorbell(void *handle)
{
    struct soft_cq *cq = handle;

    pthread_mutex_lock(&cq->lock);
    cq->doorbell = true;
    cq->woken = false;
    int result = prepare_bell(cq);
    result = result ? result : cq->bell;
    unlock(cq);
    return result;
}

void cq_attend(void *handle, bool present)
{
    struct soft_cq *cq = handle;

    if (present) {
        cq->attendants++;
    } else if (!--cq->attendants && (cq->count || cq->woken)) {
        pthread_mutex_lock(&cq->lock);
        unlock(cq);
    }
}

void cq_hand_back(void *handle)
{
    struct soft_cq *cq = handle;

    pthread_mutex_lock(&cq->lock);
    struct soft_engine *engine = borrow_engine(cq);
    unlock(cq);
    if (engine) {
        engine_enter(engine);
        engine_hand_back(engine);
        engine_leave(engine);
        engine_put(engine);
    }
}

static int make_descriptor(struct soft_cq *cq)
{
    int error = prepare_bell(cq);

    if (error || cq->descriptor >= 0)
        return error;
    int fd = epoll_create1(EPOLL_CLOEXEC);
    if (fd < 0)
        return -errno;
    if (epoll_ctl(fd, EPOLL_CTL_ADD, cq->bell, &(struct epoll_event){.events = EPOLLIN})) {
        error = -errno;
        close(fd);
        return error;
    }
    cq->descriptor = fd;
    return 0;
}

int soft_cq_descriptor(void *handle)
{
    struct soft_cq *cq = handle;

    if (!handle_usable(cq))
        return -EBADF;
    pthread_mutex_lock(&cq->lock);
    int result = cq->descriptor >= 0 ? 0 : make_descriptor(cq);
    result = result ? result : cq->descriptor;
    unlock(cq);
    return result;
}

static int arm(void *handle, bool solicited_only)
{
    struct soft_cq *cq = handle;

    if (!handle_usable(cq))
        return -EBADF;
    pthread_mutex_lock(&cq->lock);
    cq->awaits_solicited = solicited_only;
    int error = make_descriptor(cq);
    struct soft_engine *engine = error ? NULL : borrow_engine(cq);
    unlock(cq);
    if (!engine)
        return error;
    engine_enter(engine);
    pthread_mutex_lock(&cq->lock);
    if (solicited_only)
        engine_remove_watcher(engine, cq); /* its descriptor is ready for any message */
    bool watching =
        !solicited_only && !cq->closed && cq->engine == engine && engine_add_watcher(engine, cq);
    unlock(cq);
    if (!watching || engine->wants_write)
        engine_hand_back(engine);
    engine_leave(engine);
    engine_put(engine);
    return 0;
}

int soft_cq_arm(void *cq)
{
    return arm(cq, false);
}

int soft_cq_arm_solicited(void *cq)
{
    return arm(cq, true);
}

void soft_cq_close(void *handle)
{
    struct soft_cq *cq = handle;

    if (!handle_usable(cq))
        return;
    pthread_mutex_lock(&cq->lock);
    bool first = !atomic_exchange(&cq->closed, true);
    struct soft_engine *engine = first ? borrow_engine(cq) : NULL;
    unlock(cq);
    if (engine) {
        engine_enter(engine);
        engine_remove_watcher(engine, cq);
        engine_leave(engine);
        engine_put(engine);
    }
    pthread_mutex_lock(&cq->lock);
    if (first && cq->descriptor >= 0) {
        close(cq->descriptor);
        cq->descriptor = -1;
    }
    unlock(cq);
}

void soft_cq_put(void *handle)
{
    struct soft_cq *cq = handle;

    if (handle_put(cq)) {
        soft_cq_close(cq);
        pthread_mutex_destroy(&cq->lock);
        free(cq->ring);
        free(cq);
    }
}
