/* Decides which small sends wait to share a packet with the next.
 *
 * Sends that follow each other within microseconds, several times over, are a burst, and the rest
 * of it goes in batches. A send on its own, or one that follows a receive, always goes at once.
 */
#ifndef RDMACM_MESSAGING_BURST_H
#define RDMACM_MESSAGING_BURST_H

#include "driver.h"

enum { BURST_GAP_NS = 4000, BURST_START = 3, MOST_HELD = 32, MOST_HELD_BYTES = 32 * 1024 };

struct burst {
    uint32_t sends;   /* in a row, up to 2 */
    uint64_t last_at; /* when the last call ended, if there have been 2 */
    uint32_t length, held, held_bytes;
};

/* Whether a send that has just been posted may wait. */
static inline bool burst_holds(struct burst *burst, size_t size)
{
    bool close_behind = burst->sends == 2 && driver_now() - burst->last_at < BURST_GAP_NS;

    if (close_behind)
        burst->length++;
    else /* a long burst has more likely been preempted than come to its end */
        burst->length = burst->length > MOST_HELD ? BURST_START - 1 : 0;
    return burst->length >= BURST_START && size < MOST_HELD_BYTES && ++burst->held < MOST_HELD &&
           (burst->held_bytes += size) < MOST_HELD_BYTES;
}

/* A dialogue never has two sends in a row, and so is spared the clock. */
static inline void burst_note_call(struct burst *burst, bool was_send)
{
    if ((burst->sends = was_send ? smaller(burst->sends + 1, 2) : 0) == 2)
        burst->last_at = driver_now();
}

static inline void burst_note_transmit(struct burst *burst)
{
    burst->held = burst->held_bytes = 0;
}

#endif
