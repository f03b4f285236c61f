/* An engine's life, and its place in the epoll sets of the progress thread and of its CQs. */
#include "core.h"

#include <errno.h>
#include <sys/epoll.h>
#include <time.h>

uint64_t monotonic_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

void engine_init(struct soft_engine *engine, const struct soft_engine_ops *ops, bool shared)
{
    *engine = (struct soft_engine){.ops = ops, .references = 1, .shared = shared, .fd = -1};
    pthread_mutex_init(&engine->lock, NULL);
}

void engine_get(struct soft_engine *engine)
{
    atomic_fetch_add(&engine->references, 1);
}

void engine_put(struct soft_engine *engine)
{
    if (atomic_fetch_sub(&engine->references, 1) == 1) {
        pthread_mutex_destroy(&engine->lock);
        engine->ops->release(engine);
    }
}

uint32_t engine_events(const struct soft_engine *engine)
{
    return EPOLLIN | (engine->wants_write ? EPOLLOUT : 0);
}

void engine_arm(struct soft_engine *engine)
{
    if (engine->fd >= 0 && engine_events(engine) & ~engine->armed_events) {
        engine->armed_events = engine_events(engine);
        progress_arm(engine->fd, engine->armed_events);
    }
}

/* End a caller's lease early: nobody else may be looking at the descriptor. */
void engine_hand_back(struct soft_engine *engine)
{
    engine->driven_at = 0;
    if (!engine->sleeper)
        engine_arm(engine);
}

void engine_enter(struct soft_engine *engine)
{
    if (pthread_mutex_trylock(&engine->lock)) {
        engine->waiting++;
        pthread_mutex_lock(&engine->lock);
        engine->waiting--;
    }
}

/* Whoever sleeps on the descriptor must learn that the engine now waits to write. */
void engine_leave(struct soft_engine *engine)
{
    if (engine->wants_write) {
        if (engine->armed_events)
            engine_arm(engine);
        if (engine->sleeper && !(engine->sleeper_events & EPOLLOUT)) {
            engine->sleeper_events |= EPOLLOUT;
            cq_nudge(engine->sleeper);
        }
    }
    pthread_mutex_unlock(&engine->lock);
}

static int tell_watcher(struct soft_engine *engine, struct soft_cq *cq, int operation)
{
    struct epoll_event event = {.events = EPOLLIN};

    return cq && engine->fd >= 0 ? epoll_ctl(cq_epoll(cq), operation, engine->fd, &event) : 0;
}

static void tell_watchers(struct soft_engine *engine, int operation)
{
    /* A watcher that misses out is still rung by the progress thread, only later. */
    for (int i = 0; i < 2; i++)
        tell_watcher(engine, engine->watchers[i], operation);
}

bool engine_add_watcher(struct soft_engine *engine, struct soft_cq *cq)
{
    if (engine->watchers[0] == cq || engine->watchers[1] == cq)
        return true;
    int slot = engine->watchers[0] != NULL;
    if (engine->shared || engine->watchers[slot] || tell_watcher(engine, cq, EPOLL_CTL_ADD))
        return false;
    engine->watchers[slot] = cq;
    return true;
}

void engine_remove_watcher(struct soft_engine *engine, struct soft_cq *cq)
{
    for (int i = 0; i < 2; i++) {
        if (engine->watchers[i] == cq) {
            tell_watcher(engine, cq, EPOLL_CTL_DEL);
            engine->watchers[i] = NULL;
        }
    }
}

int engine_watch(struct soft_engine *engine, int fd)
{
    if (engine->fd >= 0) {
        tell_watchers(engine, EPOLL_CTL_DEL);
        progress_remove(engine->fd);
    }
    engine->fd = -1;
    engine->armed_events = 0;
    if (engine->sleeper)
        cq_nudge(engine->sleeper);
    if (fd < 0)
        return 0;
    int error = progress_add(engine, fd);
    if (!error) {
        engine->fd = fd;
        engine->armed_events = engine_events(engine);
        tell_watchers(engine, EPOLL_CTL_ADD);
    }
    return error;
}
