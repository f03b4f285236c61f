/* See poller.h. Its lock is taken after a driver's, never before. */
#include "poller.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "driver.h"

struct poller {
    atomic_int references;
    pthread_mutex_t lock;
    int epoll, bell;
    uint64_t *tokens;
    size_t first, count, reserved, capacity;
    bool rung, in_round; /* the loop is about to look, so it needs no bell */
};

struct poller *poller_create(void)
{
    struct poller *poller = malloc(sizeof *poller);

    if (!poller)
        return NULL;
    *poller = (struct poller){.references = 1, .lock = PTHREAD_MUTEX_INITIALIZER, .bell = -1};
    if ((poller->epoll = epoll_create1(EPOLL_CLOEXEC)) >= 0 &&
        (poller->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0 &&
        !poller_add(poller, poller->bell, NULL))
        return poller;
    int error = errno;
    poller_put(poller);
    errno = error;
    return NULL;
}

struct poller *poller_get(struct poller *poller)
{
    poller->references++;
    return poller;
}

void poller_put(struct poller *poller)
{
    if (--poller->references)
        return;
    if (poller->epoll >= 0)
        close(poller->epoll);
    if (poller->bell >= 0)
        close(poller->bell);
    free(poller->tokens);
    free(poller);
}

int poller_descriptor(const struct poller *poller)
{
    return poller->epoll;
}

int poller_add(struct poller *poller, int descriptor, struct driver *driver)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = driver};

    return epoll_ctl(poller->epoll, EPOLL_CTL_ADD, descriptor, &event) ? -errno : 0;
}

void poller_remove(struct poller *poller, int descriptor)
{
    epoll_ctl(poller->epoll, EPOLL_CTL_DEL, descriptor, NULL);
}

int poller_reserve(struct poller *poller)
{
    int error = 0;

    pthread_mutex_lock(&poller->lock);
    if (poller->count + poller->reserved == poller->capacity) {
        size_t capacity = 2 * poller->capacity + POLLER_BATCH;
        uint64_t *tokens = realloc(poller->tokens, capacity * sizeof *tokens);

        if (tokens) {
            poller->tokens = tokens;
            poller->capacity = capacity;
        } else {
            error = -ENOMEM;
        }
    }
    poller->reserved += !error;
    pthread_mutex_unlock(&poller->lock);
    return error;
}

void poller_forgo(struct poller *poller)
{
    pthread_mutex_lock(&poller->lock);
    poller->reserved--;
    pthread_mutex_unlock(&poller->lock);
}

void poller_report(struct poller *poller, uint64_t token)
{
    pthread_mutex_lock(&poller->lock);
    poller->reserved--;
    poller->tokens[poller->count++] = token;
    if (!poller->rung && !poller->in_round)
        poller->rung = !eventfd_write(poller->bell, 1);
    pthread_mutex_unlock(&poller->lock);
}

int poller_ready(struct poller *poller, struct driver *drivers[POLLER_BATCH])
{
    struct epoll_event events[POLLER_BATCH];
    int count = epoll_wait(poller->epoll, events, POLLER_BATCH, 0), found = 0;

    pthread_mutex_lock(&poller->lock);
    poller->in_round = true;
    pthread_mutex_unlock(&poller->lock);
    for (int i = 0; i < count; i++)
        if (events[i].data.ptr)
            driver_get(drivers[found++] = events[i].data.ptr);
    return found;
}

size_t poller_take(struct poller *poller, uint64_t tokens[POLLER_BATCH])
{
    eventfd_t rings;

    pthread_mutex_lock(&poller->lock);
    size_t taken = smaller(poller->count - poller->first, POLLER_BATCH);
    if (taken) {
        memcpy(tokens, poller->tokens + poller->first, taken * sizeof *tokens);
        poller->first += taken;
    } else {
        if (poller->rung)
            eventfd_read(poller->bell, &rings);
        poller->first = poller->count = 0;
        poller->rung = poller->in_round = false;
    }
    pthread_mutex_unlock(&poller->lock);
    return taken;
}
