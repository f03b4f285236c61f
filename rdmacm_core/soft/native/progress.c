/* The progress thread, which runs the engines that no caller drives.
 *
 * A caller that polls an engine holds a short lease on it. So that its traffic does not wake this
 * thread as well, a watched engine is in one of three states:
 *
 *   armed    in our epoll set, for one shot
 *   parked   a caller had the lease when it last fired; we look again when the alarm rings
 *   neither  a caller has slept on its descriptor for a while, and arms it on leaving
 */
#include "core.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#define LEASE_NS 2000000
#define REMINDER_NS 100000
#define GIVE_WAY_NS 200000
#define MOST_REMINDERS 64
#define LINGER_MS 50 /* so that a loop of short connections does not restart the thread */

struct slot {
    struct soft_engine *engine;
    bool private; /* a forked child must not keep it */
};

unsigned soft_generation;

/* Taken after an engine's lock, never before. The descriptors are fixed while one is watched. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct slot *slots; /* by descriptor */
static int slot_count, watched, epoll_fd = -1, bell_fd = -1, alarm_fd = -1, reminder_fd = -1;
static struct soft_engine *reminders[MOST_REMINDERS];
static int reminder_count;
static bool sleeps_for_ever, used_lately;
static atomic_int parked_count;
static _Atomic uint64_t alarm_at;

static struct slot *slot_for(int fd)
{
    if (fd >= slot_count) {
        int count = 2 * fd + 64;
        struct slot *larger = realloc(slots, count * sizeof *slots);

        if (!larger)
            return NULL;
        memset(larger + slot_count, 0, (count - slot_count) * sizeof *slots);
        slots = larger;
        slot_count = count;
    }
    return &slots[fd];
}

static void close_descriptors(void)
{
    if (epoll_fd >= 0)
        close(epoll_fd);
    if (bell_fd >= 0)
        close(bell_fd);
    if (alarm_fd >= 0)
        close(alarm_fd);
    if (reminder_fd >= 0)
        close(reminder_fd);
    epoll_fd = bell_fd = alarm_fd = reminder_fd = -1;
}

static void set_alarm(uint64_t at)
{
    struct itimerspec when = {.it_value = {at / 1000000000, at % 1000000000}};

    alarm_at = at;
    timerfd_settime(alarm_fd, TFD_TIMER_ABSTIME, &when, NULL);
}

/* Putting off the alarm costs a busy caller far less than having this thread wake beside it. */
void progress_lease_from(struct soft_engine *engine, uint64_t now)
{
    engine->driven_at = now;
    if (engine->parked && engine->fd >= 0 && parked_count == 1 && now + LEASE_NS > alarm_at)
        set_alarm(now + 2 * LEASE_NS);
}

void progress_renew_lease(struct soft_engine *engine)
{
    progress_lease_from(engine, monotonic_ns());
}

static bool leased(const struct soft_engine *engine)
{
    return monotonic_ns() - engine->driven_at < LEASE_NS;
}

static void run(struct soft_engine *engine)
{
    engine->ops->progress(engine, true);
    engine_arm(engine);
}

bool progress_remind(struct soft_engine *engine)
{
    pthread_mutex_lock(&lock);
    bool room = reminder_count < MOST_REMINDERS;
    if (room) {
        if (!reminder_count)
            timerfd_settime(reminder_fd, 0, &(struct itimerspec){.it_value = {0, REMINDER_NS}},
                            NULL);
        engine_get(reminders[reminder_count++] = engine);
    }
    pthread_mutex_unlock(&lock);
    return room;
}

static void run_reminders(void)
{
    struct soft_engine *due[MOST_REMINDERS];

    pthread_mutex_lock(&lock);
    int count = reminder_count;
    memcpy(due, reminders, count * sizeof *due);
    reminder_count = 0;
    pthread_mutex_unlock(&lock);
    for (int i = 0; i < count; i++) {
        engine_enter(due[i]);
        due[i]->ops->progress(due[i], false);
        engine_leave(due[i]);
        engine_put(due[i]);
    }
}

/* The lock is not fair. During a long transfer we would have it again before a caller has woken. */
void progress_give_way(const struct soft_engine *engine)
{
    uint64_t end = engine->waiting ? monotonic_ns() + GIVE_WAY_NS : 0;

    while (end && engine->waiting && monotonic_ns() < end)
        sched_yield();
}

static void on_ready(int fd, struct soft_engine **parked)
{
    pthread_mutex_lock(&lock);
    struct soft_engine *engine = slots[fd].engine;
    if (engine)
        engine_get(engine);
    pthread_mutex_unlock(&lock);
    if (!engine)
        return;

    progress_give_way(engine);
    engine_enter(engine);
    if (engine->fd == fd) {
        engine->armed_events = 0;
        if (!engine->sleeper && !leased(engine)) {
            run(engine);
        } else if (!engine->parked) {
            engine_get(engine);
            engine->parked = true;
            parked_count++;
            engine->next_parked = *parked;
            *parked = engine;
        }
    }
    engine_leave(engine);
    engine_put(engine);
}

static void review(struct soft_engine **link)
{
    for (struct soft_engine *engine; (engine = *link);) {
        /* Whoever has the lock is driving it, and waiting would only take a core from them. */
        if (pthread_mutex_trylock(&engine->lock)) {
            link = &engine->next_parked;
            continue;
        }
        bool unattended = engine->fd >= 0 && !engine->armed_events;
        bool stays = engine->parked = unattended && leased(engine);
        if (stays)
            link = &engine->next_parked;
        else
            *link = engine->next_parked;
        parked_count -= !stays;
        if (!stays && unattended && !engine->sleeper)
            run(engine);
        engine_leave(engine);
        if (!stays)
            engine_put(engine);
    }
}

/* How long to sleep, or 0 once the thread has given up its descriptors and must end. */
static int next_timeout(bool any_parked, uint64_t *busy_at)
{
    uint64_t now = monotonic_ns();

    pthread_mutex_lock(&lock);
    if (watched || used_lately || any_parked)
        *busy_at = now;
    int timeout = any_parked || (watched && !used_lately) ? -1 : LINGER_MS;
    if (now - *busy_at >= LINGER_MS * UINT64_C(1000000)) {
        close_descriptors();
        timeout = 0;
    }
    used_lately = false;
    sleeps_for_ever = timeout < 0 && !any_parked;
    pthread_mutex_unlock(&lock);
    return timeout;
}

static void *serve(void *unused)
{
    struct soft_engine *parked = NULL;
    uint64_t busy_at = monotonic_ns();

    pthread_setname_np(pthread_self(), "rdmacm-progress");
    for (int timeout; (timeout = next_timeout(parked != NULL, &busy_at));) {
        struct epoll_event events[64];
        eventfd_t rings;
        bool alarm_pending = parked, rang = false;

        int count = epoll_wait(epoll_fd, events, 64, timeout);
        for (int i = 0; i < count; i++) {
            if (events[i].data.fd == bell_fd)
                eventfd_read(bell_fd, &rings);
            else if (events[i].data.fd == alarm_fd)
                rang = true;
            else if (events[i].data.fd == reminder_fd)
                run_reminders();
            else
                on_ready(events[i].data.fd, &parked);
        }
        if (rang)
            review(&parked);
        if (parked && (rang || !alarm_pending))
            set_alarm(monotonic_ns() + LEASE_NS);
    }
    return unused;
}

static int add(int fd, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.fd = fd};

    return fd < 0 ? -1 : epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event);
}

static int start(void)
{
    sigset_t all, before;
    pthread_t thread;
    int error;

    if ((epoll_fd = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        add(bell_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), EPOLLIN) ||
        add(alarm_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), EPOLLIN | EPOLLET) ||
        add(reminder_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), EPOLLIN | EPOLLET)) {
        error = errno;
    } else {
        /* Signals are for the application's threads. */
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        error = pthread_create(&thread, NULL, serve, NULL);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        if (!error)
            return pthread_detach(thread);
    }
    close_descriptors();
    return error;
}

int progress_add(struct soft_engine *engine, int fd)
{
    pthread_mutex_lock(&lock);
    struct slot *slot = slot_for(fd);
    int error = !slot ? ENOMEM : epoll_fd < 0 ? start() : 0;
    if (!error && add(fd, engine_events(engine) | EPOLLONESHOT))
        error = errno;
    if (!error) {
        slot->engine = engine;
        watched++;
    }
    pthread_mutex_unlock(&lock);
    return error;
}

void progress_remove(int fd)
{
    pthread_mutex_lock(&lock);
    epoll_ctl(epoll_fd, EPOLL_CTL_DEL, fd, NULL);
    slots[fd].engine = NULL;
    used_lately = true;
    if (!--watched && sleeps_for_ever)
        eventfd_write(bell_fd, 1);
    pthread_mutex_unlock(&lock);
}

void progress_arm(int fd, uint32_t events)
{
    struct epoll_event event = {.events = events | EPOLLONESHOT, .data.fd = fd};

    epoll_ctl(epoll_fd, EPOLL_CTL_MOD, fd, &event);
}

void progress_keep_from_children(int fd, bool keep)
{
    pthread_mutex_lock(&lock);
    struct slot *slot = slot_for(fd);
    if (slot)
        slot->private = keep;
    pthread_mutex_unlock(&lock);
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void in_parent(void)
{
    pthread_mutex_unlock(&lock);
}

/* Their owners may still close these numbers, so replace them instead of freeing them. */
static void in_child(void)
{
    close_descriptors();
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    for (int fd = 0; fd < slot_count; fd++) {
        if (slots[fd].engine || slots[fd].private)
            dup3(nothing, fd, O_CLOEXEC);
        slots[fd] = (struct slot){0};
    }
    close(nothing);
    watched = reminder_count = 0;
    parked_count = 0;
    soft_generation++;
    events_after_fork();
    pthread_mutex_unlock(&lock);
}

void progress_init(void)
{
    pthread_atfork(before_fork, in_parent, in_child);
}
