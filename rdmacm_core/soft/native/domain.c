/* Protection domains: the only place where a key and an address become a pointer.
 *
 * Engines hold the lock for reading while they touch a region, so once revoke or move has taken
 * it for writing, nothing touches the old memory again. The same holds for binding and
 * invalidating a window.
 *
 * Regions and windows share one table. The upper 24 bits of a key find its entry, and all 32 must
 * then match, so a window's old keys die as each bind changes the low 8.
 */
#include "core.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>

#define MOST_KEYS (1 << 23) /* half of what there are, so that a free one is soon drawn */

struct region {
    struct region *next;
    uint32_t key, access;
    uint64_t address, length;
    char *_Atomic memory;     /* NULL in a region at address 0, until it is moved or written */
    uint64_t mapped;          /* the size of that memory, if we mapped it ourselves */
    _Atomic uint64_t written; /* no peer has written beyond this offset */
    uint32_t windows;         /* how many are bound to it */

    /* A window has no memory, but opens part of its parent to one QP. */
    bool is_window;
    struct region *parent; /* NULL while it is free */
    uint64_t qp_serial;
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

/* Keys are random, so they serve as the hash. */
static struct region **find(struct soft_pd *pd, uint32_t key)
{
    struct region **link = &pd->buckets[key >> 8 & (pd->bucket_count - 1)];

    while (*link && (*link)->key >> 8 != key >> 8)
        link = &(*link)->next;
    return link;
}

static struct region *lookup(struct soft_pd *pd, uint32_t key)
{
    struct region *region = pd->closed ? NULL : *find(pd, key);

    return region && region->key == key ? region : NULL;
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

    if (pd->region_count >= MOST_KEYS)
        return -ENOMEM;
    while (!(key >> 8) || *find(pd, key)) {
        if (pd->random_left)
            key = pd->random[--pd->random_left];
        else if (getrandom(pd->random, sizeof pd->random, 0) == sizeof pd->random)
            pd->random_left = sizeof pd->random / sizeof key;
        else if (errno != EINTR)
            return -errno;
    }
    return key;
}

static int64_t add_entry(struct soft_pd *pd, const struct region *model)
{
    if (!handle_usable(pd))
        return -EBADF;
    struct region *region = malloc(sizeof *region);
    if (!region)
        return -ENOMEM;
    pthread_rwlock_wrlock(&pd->lock);
    int64_t key = pd->closed ? -EBADF : unused_key(pd);
    if (key > 0) {
        *region = *model;
        region->key = key;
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

int64_t soft_pd_register(void *pd, uint64_t address, uint64_t length, uint32_t access)
{
    return add_entry(pd, &(struct region){.access = access,
                                          .address = address,
                                          .length = length,
                                          .memory = (char *)(uintptr_t)address});
}

int64_t soft_pd_alloc_window(void *pd)
{
    return add_entry(pd, &(struct region){.is_window = true});
}

static void unmap(struct region *region)
{
    if (region->mapped)
        munmap(region->memory, region->mapped);
    region->mapped = 0;
}

static int move(struct region *region, char *memory, uint64_t length, bool written_only)
{
    if (!memory && length && region->written)
        return -EBUSY;
    region->length = length < region->length ? length : region->length;
    uint64_t kept =
        written_only && region->written < region->length ? region->written : region->length;
    if (memory && memory == region->memory)
        return 0;
    if (kept && region->memory)
        memmove(memory, region->memory, kept);
    else if (kept)
        memset(memory, 0, kept);
    unmap(region);
    region->memory = memory;
    return 0;
}

int soft_pd_move(void *handle, uint32_t key, uint64_t memory, uint64_t length, int written_only)
{
    struct soft_pd *pd = handle;

    if (!handle_usable(pd))
        return -EBADF;
    pthread_rwlock_wrlock(&pd->lock);
    struct region *region = *find(pd, key);
    int error = region ? move(region, (char *)(uintptr_t)memory, length, written_only) : -EBADF;
    pthread_rwlock_unlock(&pd->lock);
    return error;
}

static void unbind(struct region *window)
{
    if (window->parent)
        window->parent->windows--;
    window->parent = NULL;
}

static void unbind_all_from(struct soft_pd *pd, struct region *region)
{
    for (uint32_t i = 0; region->windows && i < pd->bucket_count; i++)
        for (struct region *entry = pd->buckets[i]; entry; entry = entry->next)
            if (entry->parent == region)
                unbind(entry);
}

void soft_pd_revoke(void *handle, uint32_t key)
{
    struct soft_pd *pd = handle;

    if (!handle_usable(pd))
        return;
    pthread_rwlock_wrlock(&pd->lock);
    struct region **link = find(pd, key), *region = *link;
    if (region) {
        unbind(region);
        unbind_all_from(pd, region);
        unmap(region);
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

/* Only subtractions of checked values, so that nothing can wrap. */
static bool covers(const struct region *region, uint64_t address, uint64_t length)
{
    return address >= region->address && length <= region->length &&
           address - region->address <= region->length - length;
}

/* Engines may race here, since they hold the lock only for reading. */
static bool give_memory(struct region *region)
{
    char *none = NULL, *memory = mmap(NULL, region->length, PROT_READ | PROT_WRITE,
                                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (memory == MAP_FAILED)
        return false;
    if (atomic_compare_exchange_strong(&region->memory, &none, memory))
        region->mapped = region->length;
    else
        munmap(memory, region->length);
    return true;
}

/* qp is the one whose peer sent the key, or NULL where a window's key will not do. */
static enum soft_fault resolve(struct soft_pd *pd, const struct soft_qp *qp, uint32_t key,
                               uint64_t address, uint64_t length, enum soft_access access,
                               void **memory)
{
    static char nothing;

    if (memory)
        *memory = &nothing;
    if (!length)
        return SOFT_FAULT_NONE;
    struct region *entry = lookup(pd, key), *region = entry;
    if (entry && entry->is_window)
        region = qp && qp->serial == entry->qp_serial ? entry->parent : NULL;
    if (!region)
        return SOFT_FAULT_KEY;
    if ((entry->access & access) != access)
        return SOFT_FAULT_ACCESS;
    /* A move may have cut the region short under its window. */
    if (!covers(entry, address, length) || !covers(region, address, length))
        return SOFT_FAULT_BOUNDS;
    if (memory && !region->memory && !give_memory(region))
        return SOFT_FAULT_ACCESS;
    if (memory)
        *memory = region->memory + (address - region->address);
    if (memory && access & SOFT_REMOTE_WRITE)
        note_written(region, address - region->address + length);
    return SOFT_FAULT_NONE;
}

enum soft_fault pd_resolve(struct soft_pd *pd, uint32_t key, uint64_t address, uint64_t length,
                           enum soft_access access, void **memory)
{
    return resolve(pd, NULL, key, address, length, access, memory);
}

enum soft_fault pd_resolve_remote(struct soft_qp *qp, uint32_t key, uint64_t address,
                                  uint64_t length, enum soft_access access, void **memory)
{
    return resolve(qp->pd, qp, key, address, length, access, memory);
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

/* bind_window has checked the rights, which it packs with the rest into an atomic's fields. */
static bool bind_window(struct soft_qp *qp, const struct soft_wr *wr)
{
    uint64_t address = wr->remote_address, length = wr->compare_add;
    struct region *window = *find(qp->pd, wr->rkey), *region = lookup(qp->pd, wr->imm_data);

    if (!window || !window->is_window || window->parent || !region ||
        !(region->access & SOFT_MW_BIND) || !covers(region, address, length))
        return false;
    window->key = wr->rkey;
    window->access = wr->swap;
    window->address = address;
    window->length = length;
    window->qp_serial = qp->serial;
    window->parent = region;
    region->windows++;
    return true;
}

/* As on an adapter, a region's key cannot be invalidated. */
static enum soft_fault invalidate(struct soft_qp *qp, uint32_t key, bool for_peer)
{
    struct region *entry = lookup(qp->pd, key);

    if (!entry)
        return SOFT_FAULT_KEY;
    if (!entry->is_window || (for_peer && entry->qp_serial != qp->serial))
        return SOFT_FAULT_ACCESS;
    unbind(entry);
    return SOFT_FAULT_NONE;
}

enum soft_status pd_execute_local(struct soft_qp *qp, struct soft_wr *wr)
{
    enum { EXECUTED = 1 << 30 }; /* an engine that sends again passes over the request again */

    if (wr->flags & EXECUTED)
        return SOFT_SUCCESS;
    pthread_rwlock_wrlock(&qp->pd->lock);
    bool done = wr->opcode == SOFT_BIND_MW ? bind_window(qp, wr) : !invalidate(qp, wr->rkey, false);
    pthread_rwlock_unlock(&qp->pd->lock);
    if (!done)
        return wr->opcode == SOFT_BIND_MW ? SOFT_MW_BIND_ERR : SOFT_LOC_QP_OP_ERR;
    wr->flags |= EXECUTED;
    return SOFT_SUCCESS;
}

enum soft_fault pd_invalidate_remote(struct soft_qp *qp, uint32_t key)
{
    pthread_rwlock_wrlock(&qp->pd->lock);
    enum soft_fault fault = invalidate(qp, key, true);
    pthread_rwlock_unlock(&qp->pd->lock);
    return fault;
}
