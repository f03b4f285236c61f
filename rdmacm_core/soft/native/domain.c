/* Protection domains: the only place where a key and an address become a pointer.
 *
 * Engines hold the lock for reading while they touch a region, so once revoke or move has taken
 * it for writing, nothing touches the old memory again.
 */
#include "core.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

struct region {
    struct region *next;
    uint32_t key, access;
    uint64_t address, length;
    char *memory;
    _Atomic uint64_t written; /* no peer has written beyond this offset */
};

struct soft_pd {
    struct handle handle;
    pthread_rwlock_t lock;
    struct region **buckets;
    uint32_t bucket_count, region_count;
    uint32_t random[16], random_left;
    bool closed;
};

void *soft_pd_create(void)
{
    struct soft_pd *pd = calloc(1, sizeof *pd);
    pthread_rwlockattr_t attributes;

    if (!pd || !(pd->buckets = calloc(8, sizeof *pd->buckets))) {
        free(pd);
        return NULL;
    }
    handle_init(&pd->handle);
    pd->bucket_count = 8;
    pthread_rwlockattr_init(&attributes);
#ifdef __GLIBC__
    /* Busy peers must not be able to put off a revocation. */
    pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
#endif
    pthread_rwlock_init(&pd->lock, &attributes);
    pthread_rwlockattr_destroy(&attributes);
    return pd;
}

void soft_pd_close(void *handle)
{
    struct soft_pd *pd = handle;

    if (!handle_usable(pd))
        return;
    pthread_rwlock_wrlock(&pd->lock);
    pd->closed = true;
    pthread_rwlock_unlock(&pd->lock);
}

void soft_pd_put(void *handle)
{
    struct soft_pd *pd = handle;

    if (!handle_put(pd))
        return;
    pthread_rwlock_destroy(&pd->lock);
    free(pd->buckets);
    free(pd);
}

/* Keys are random, so their low bits serve as the hash. */
static struct region **find(struct soft_pd *pd, uint32_t key)
{
    struct region **link = &pd->buckets[key & (pd->bucket_count - 1)];

    while (*link && (*link)->key != key)
        link = &(*link)->next;
    return link;
}

static void grow(struct soft_pd *pd)
{
    uint32_t old_count = pd->bucket_count;
    struct region **old = pd->buckets, **larger = calloc(old_count * 2, sizeof *larger);

    if (!larger)
        return; /* longer chains still work */
    pd->buckets = larger;
    pd->bucket_count *= 2;
    for (uint32_t i = 0; i < old_count; i++) {
        for (struct region *region = old[i], *next; region; region = next) {
            next = region->next;
            region->next = NULL;
            *find(pd, region->key) = region;
        }
    }
    free(old);
}

static int64_t unused_key(struct soft_pd *pd)
{
    uint32_t key = 0;

    while (!key || *find(pd, key)) {
        if (pd->random_left)
            key = pd->random[--pd->random_left];
        else if (getrandom(pd->random, sizeof pd->random, 0) == sizeof pd->random)
            pd->random_left = sizeof pd->random / sizeof key;
        else if (errno != EINTR)
            return -errno;
    }
    return key;
}

int64_t soft_pd_register(void *handle, uint64_t address, uint64_t length, uint32_t access)
{
    struct soft_pd *pd = handle;

    if (!handle_usable(pd))
        return -EBADF;
    struct region *region = malloc(sizeof *region);
    if (!region)
        return -ENOMEM;
    pthread_rwlock_wrlock(&pd->lock);
    int64_t key = pd->closed ? -EBADF : unused_key(pd);
    if (key > 0) {
        char *memory = (char *)(uintptr_t)address;

        *region = (struct region){NULL, key, access, address, length, memory, 0};
        *find(pd, key) = region;
        handle_get(pd);
        if (++pd->region_count > pd->bucket_count)
            grow(pd);
    } else {
        free(region);
    }
    pthread_rwlock_unlock(&pd->lock);
    return key;
}

int soft_pd_move(void *handle, uint32_t key, uint64_t memory, uint64_t length, int written_only)
{
    struct soft_pd *pd = handle;

    if (!handle_usable(pd))
        return -EBADF;
    pthread_rwlock_wrlock(&pd->lock);
    struct region *region = *find(pd, key);
    if (region) {
        region->length = length < region->length ? length : region->length;
        bool partly = written_only && region->written < region->length;
        if (region->length)
            region->memory = memmove((char *)(uintptr_t)memory, region->memory,
                                     partly ? region->written : region->length);
    }
    pthread_rwlock_unlock(&pd->lock);
    return region ? 0 : -EBADF;
}

/* One call for fresh pages is cheaper than a fault for each, but not free for resident ones. */
void soft_prefault(uint64_t memory, uint64_t length)
{
    enum { POPULATE_WRITE = 23 }; /* Linux refuses it before 5.14, which does no harm */
    uintptr_t page = getpagesize(), start = memory & -page, middle = (memory + length / 2) & -page;
    unsigned char resident;

    if (!mincore((void *)middle, 1, &resident) && !(resident & 1))
        madvise((void *)start, memory + length - start, POPULATE_WRITE);
}

void soft_pd_revoke(void *handle, uint32_t key)
{
    struct soft_pd *pd = handle;

    if (!handle_usable(pd))
        return;
    pthread_rwlock_wrlock(&pd->lock);
    struct region **link = find(pd, key), *region = *link;
    if (region) {
        *link = region->next;
        pd->region_count--;
    }
    pthread_rwlock_unlock(&pd->lock);
    if (region)
        soft_pd_put(pd);
    free(region);
}

void pd_hold(struct soft_pd *pd)
{
    pthread_rwlock_rdlock(&pd->lock);
}

void pd_release(struct soft_pd *pd)
{
    pthread_rwlock_unlock(&pd->lock);
}

static void note_written(struct region *region, uint64_t end)
{
    uint64_t known = region->written;

    while (known < end && !atomic_compare_exchange_weak(&region->written, &known, end))
        ;
}

enum soft_fault pd_resolve(struct soft_pd *pd, uint32_t key, uint64_t address, uint64_t length,
                           enum soft_access access, void **memory)
{
    static char nothing;

    if (memory)
        *memory = &nothing;
    if (!length)
        return SOFT_FAULT_NONE;
    struct region *region = pd->closed ? NULL : *find(pd, key);
    if (!region)
        return SOFT_FAULT_KEY;
    if ((region->access & access) != access)
        return SOFT_FAULT_ACCESS;
    /* Only subtractions of checked values, so that nothing can wrap. */
    if (address < region->address || length > region->length ||
        address - region->address > region->length - length)
        return SOFT_FAULT_BOUNDS;
    if (memory)
        *memory = region->memory + (address - region->address);
    if (memory && access & SOFT_REMOTE_WRITE)
        note_written(region, address - region->address + length);
    return SOFT_FAULT_NONE;
}

int pd_map(struct soft_pd *pd, const struct soft_wr *wr, uint32_t offset, uint32_t length,
           enum soft_access access, struct iovec *pieces)
{
    int count = 0;

    if (offset > wr->length || length > wr->length - offset)
        return -1;
    if (wr->inline_data && length) {
        pieces[0] = (struct iovec){(char *)wr->inline_data + offset, length};
        return 1;
    }
    for (const struct soft_sge *sge = wr->sge; length && sge < wr->sge + wr->num_sge; sge++) {
        void *memory;

        if (offset >= sge->length) {
            offset -= sge->length;
            continue;
        }
        if (pd_resolve(pd, sge->lkey, sge->address, sge->length, access, &memory))
            return -1;
        uint32_t part = sge->length - offset < length ? sge->length - offset : length;
        pieces[count++] = (struct iovec){(char *)memory + offset, part};
        length -= part;
        offset = 0;
    }
    return length ? -1 : count;
}
