/* See ring.h. */
#define _GNU_SOURCE
#include "ring.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

/* Counts are shared this often within a run of records, so that the two sides copy at once. */
#define PUBLISH_EVERY (8 * 1024)
#define RELEASE_EVERY (32 * 1024)

static struct ring *map(int fd, int protection)
{
    void *ring = mmap(NULL, sizeof(struct ring), protection, MAP_SHARED, fd, 0);

    if (ring == MAP_FAILED)
        return NULL;
    madvise(ring, sizeof(struct ring), MADV_DONTFORK);
    return ring;
}

/* A peer that could write to the file could stall inside the call, holding a lock that link_trim
 * needs. With no permissions left, another user cannot open it anew. */
static int reopen_for_reading(int fd)
{
    char path[32];

    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    int reader = open(path, O_RDONLY | O_CLOEXEC);
    if (reader < 0)
        return -errno;
    fchmod(fd, 0);
    return reader;
}

int link_open(struct link *link)
{
    int fd = memfd_create("rdmacm-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING);

    if (fd < 0)
        return -errno;
    bool made = !ftruncate(fd, sizeof(struct ring)) &&
                !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) &&
                (link->ours = map(fd, PROT_READ | PROT_WRITE));
    int result = made ? reopen_for_reading(fd) : -errno;
    close(fd);
    if (made)
        link->ours->naps = 1;
    link->room_until = RING_SIZE;
    return result;
}

/* Touching a page is fatal if its file has shrunk, or is one of huge pages and there are none. */
static bool is_safe_to_map(int fd)
{
    int seals = fcntl(fd, F_GET_SEALS);
    struct statfs system;
    struct stat file;

    return seals >= 0 && seals & F_SEAL_SHRINK && !fstatfs(fd, &system) &&
           system.f_type == TMPFS_MAGIC && !fstat(fd, &file) && file.st_size == sizeof(struct ring);
}

int link_join(struct link *link, int socket, int peers_ring)
{
    if (!is_safe_to_map(peers_ring))
        return EPROTO;
    if (!(link->theirs = map(peers_ring, PROT_READ)))
        return errno;
    link->socket = socket;
    return 0;
}

void link_close(struct link *link, uint32_t fault)
{
    if (link->theirs) {
        link->ours->fault = fault;
        shutdown(link->socket, SHUT_RDWR);
        munmap((void *)link->theirs, sizeof(struct ring));
    }
    if (link->ours)
        munmap(link->ours, sizeof(struct ring));
    link->theirs = link->ours = NULL;
}

static void wake_peer(struct link *link)
{
    uint32_t nap = link->theirs->naps;

    /* If the socket is full it is ready already, and if it is closed we shall read of that. */
    if (nap != link->nap_rung && send(link->socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) > 0)
        link->nap_rung = nap;
}

static uint32_t span_of(const struct record *record)
{
    return (sizeof *record + record->size + LINE - 1) & -LINE;
}

/* A count that cannot be right leaves no room, which stalls only the peer that wrote it. */
static bool find_room(struct link *link)
{
    uint64_t consumed = link->theirs->consumed & -(uint64_t)LINE;

    if (link->written - consumed <= RING_SIZE)
        link->room_until = consumed + RING_SIZE;
    return link->room_until != link->written;
}

static void want_room(struct link *link, bool wanted)
{
    if (atomic_load_explicit(&link->ours->wants_room, memory_order_relaxed) != wanted)
        link->ours->wants_room = wanted;
}

char *link_reserve(struct link *link, uint32_t *size)
{
    uint32_t at = link->written % RING_SIZE;

    if (link->room_until - link->written < LARGEST_RECORD) {
        want_room(link, !find_room(link));
        if (link->room_until == link->written && !find_room(link))
            return NULL;
    }
    size_t room = smaller(link->room_until - link->written, RING_SIZE - at);
    *size = smaller(*size, smaller(room, LARGEST_RECORD) - sizeof(struct record));
    return link->ours->records + at + sizeof(struct record);
}

void link_commit(struct link *link, const struct record *record)
{
    memcpy(link->ours->records + link->written % RING_SIZE, record, sizeof *record);
    link->written += span_of(record);
    if (link->written - link->published >= PUBLISH_EVERY)
        link_publish(link);
}

static void note_cpu(struct link *link)
{
    uint32_t cpu = sched_getcpu();

    if (atomic_load_explicit(&link->ours->cpu, memory_order_relaxed) != cpu)
        link->ours->cpu = cpu;
}

void link_publish(struct link *link)
{
    if (link->published != link->written) {
        link->ours->written = link->published = link->written;
        note_cpu(link);
        wake_peer(link);
    }
}

bool link_poll(struct link *link)
{
    link->arrived = link->theirs->written;
    return link_has_record(link);
}

const char *link_peek(const struct link *link, struct record *record)
{
    uint64_t waiting = link->arrived - link->consumed;
    uint32_t at = link->consumed % RING_SIZE;
    const char *start = link->theirs->records + at;

    *record = *(const volatile struct record *)start;
    if (waiting > RING_SIZE || record->size > LARGEST_RECORD ||
        span_of(record) > smaller(waiting, RING_SIZE - at))
        return NULL;
    return start + sizeof *record;
}

void link_consume(struct link *link, const struct record *record)
{
    link->consumed += span_of(record);
    if (!link_has_record(link) || link->consumed - link->released >= RELEASE_EVERY) {
        link->ours->consumed = link->released = link->consumed;
        if (link->theirs->wants_room) {
            note_cpu(link);
            wake_peer(link);
        }
    }
}

bool link_nap(struct link *link)
{
    char rings[64];
    ssize_t count = recv(link->socket, rings, sizeof rings, MSG_DONTWAIT);

    if (!count || (count < 0 && errno != EAGAIN && errno != EINTR))
        return false;
    if (count > 0) /* Otherwise the last nap is unanswered, and still stands. */
        link->ours->naps++;
    return true;
}

bool link_shares_cpu(const struct link *link)
{
    return link->theirs->cpu == (uint32_t)sched_getcpu();
}

bool link_trim(struct link *link)
{
    if (link->theirs->consumed != link->written)
        return false;
    madvise(link->ours->records, RING_SIZE, MADV_REMOVE);
    return true;
}
