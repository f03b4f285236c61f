/* Two rings of records between two processes, and the socket by which each wakes the other.
 *
 * - Each side writes only its own ring. It maps the peer's for reading, and believes nothing in it:
 *   a count or a header is fetched once, and checked before it is used.
 * - Counts of bytes only rise. A record starts on a cache line, and never wraps round the ring.
 * - A side that is about to sleep empties its socket and then announces a nap. The peer rings once
 *   for each nap, with one byte. A side that is awake leaves that byte unread, so the socket stays
 *   ready and nothing more is sent. Thus the socket is ready, or will be, whenever there is work.
 * - Each side stores its count and then loads the other's naps, or stores its naps and then loads
 *   the other's counts, all in one total order. So either the sleeper sees the work or it is woken.
 */
#ifndef RDMACM_SHM_RING_H
#define RDMACM_SHM_RING_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    LINE = 64,
    CONTROL_SIZE = 64 * 1024, /* a whole number of pages on any CPU; only the first is touched */
    RING_SIZE = 512 * 1024,
    LARGEST_RECORD = 32 * 1024,
};

enum record_kind { RECORD_SEND = 1, RECORD_WRITE, RECORD_READ, RECORD_RESPONSE };

/* size bytes of payload follow. A message is cut into as many records as it needs. */
struct record {
    uint32_t kind, size;
    uint64_t address; /* of a WRITE's payload, or of a READ */
    uint32_t key;
    uint32_t length; /* of a READ, or of what is left of a SEND after this record */
    uint64_t reserved;
};

struct ring {
    union {
        /* What changes at different times lies apart, beyond the reach of prefetching. */
        struct {
            _Alignas(2 * LINE) _Atomic uint64_t written;
            _Alignas(2 * LINE) _Atomic uint64_t consumed; /* of the other ring */
            _Alignas(2 * LINE) _Atomic uint32_t naps;
            _Atomic uint32_t wants_room, cpu, fault;
        };
        char control[CONTROL_SIZE];
    };
    char records[RING_SIZE];
};

/* One side's private view of both rings. */
struct link {
    struct ring *ours;
    const struct ring *theirs;
    int socket;
    uint64_t written, published, room_until;
    uint64_t consumed, released, arrived;
    uint32_t nap_rung;
};

/* Returns a read-only descriptor of our new ring, or -errno. */
int link_open(struct link *link);
/* Returns 0 or an errno. */
int link_join(struct link *link, int socket, int peers_ring);
/* Tell the peer why, if there is one, and let go of both rings. */
void link_close(struct link *link, uint32_t fault);

/* Where the next record's payload goes, with *size cut to what fits. NULL if the ring is full, and
 * the peer will then wake us when it is not. */
char *link_reserve(struct link *link, uint32_t *size);
void link_commit(struct link *link, const struct record *record);
void link_publish(struct link *link);

/* Look for records, and say whether there are any. */
bool link_poll(struct link *link);
/* Copy out the next header, and return its payload, or NULL if the ring is corrupt. */
const char *link_peek(const struct link *link, struct record *record);
void link_consume(struct link *link, const struct record *record);

/* Announce a nap, or return false if the peer has gone. Then look at both rings once more, and take
 * every record that is found, since no byte may come for it. */
bool link_nap(struct link *link);
bool link_shares_cpu(const struct link *link);
/* Give our ring's pages back, unless the peer has yet to read some. Returns whether it did. */
bool link_trim(struct link *link);

static inline bool link_has_record(const struct link *link)
{
    return link->consumed != link->arrived;
}

static inline size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

#endif
