/* The lock around each verbs object, and the loading of libraries. */
#include "kernel.h"

#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>

_Static_assert(sizeof(pthread_mutex_t) <= offsetof(struct kernel_guard, generation), "mutex size");

static unsigned generation;

static void count_fork(void)
{
    generation++;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, count_fork);
}

void kernel_attach(struct kernel_guard *guard)
{
    pthread_mutex_init((pthread_mutex_t *)guard, NULL);
    guard->generation = generation;
    guard->attached = true;
}

int guard_enter(struct kernel_guard *guard)
{
    /* First, since a thread that the child lacks may hold the mutex. */
    if (guard->generation != generation)
        return -ECHILD;
    pthread_mutex_lock((pthread_mutex_t *)guard);
    if (guard->attached)
        return 0;
    guard_leave(guard);
    return -EBADF;
}

void guard_leave(struct kernel_guard *guard)
{
    pthread_mutex_unlock((pthread_mutex_t *)guard);
}

void *kernel_open(const char *name)
{
    return dlopen(name, RTLD_NOW | RTLD_LOCAL);
}

const char *kernel_file_of(void *symbol)
{
    Dl_info info;
    return dladdr(symbol, &info) ? info.dli_fname : "";
}

int kernel_memory_file(const char *name)
{
    return memfd_create(name, MFD_CLOEXEC);
}
