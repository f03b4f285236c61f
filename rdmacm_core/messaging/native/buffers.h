/* A message's bytes as they lie in a caller's buffers, reached by their offset in the message. */
#ifndef RDMACM_MESSAGING_BUFFERS_H
#define RDMACM_MESSAGING_BUFFERS_H

#include <stddef.h>

#include "regions.h"

struct part {
    char *bytes;
    size_t length;
    struct region *region; /* that it lies in, if an adapter may be shown it */
};

struct buffers {
    struct part *parts;
    size_t count, size;
    size_t current, current_offset; /* where the last look-up ended, since the next is near it */
};

/* Which parts are worth copying together: those shorter than small, up to longest in all. */
struct run_limits {
    size_t small, longest;
};

#define ANY_RUN ((struct run_limits){SIZE_MAX, SIZE_MAX})

static inline uint64_t smaller(uint64_t one, uint64_t other)
{
    return one < other ? one : other;
}

static inline uint64_t larger(uint64_t one, uint64_t other)
{
    return one > other ? one : other;
}

static inline struct buffers buffers_of(struct part *only)
{
    return (struct buffers){.parts = only, .count = 1, .size = only->length};
}

/* From offset to the end of the part that holds it, or limit bytes if that is less. */
struct part buffers_piece(struct buffers *buffers, size_t offset, size_t limit);
/* The length of that piece; or of a run of small parts that are in no region, if one starts there.
 */
size_t buffers_run(struct buffers *buffers, size_t offset, size_t limit, struct run_limits limits);
bool buffers_registered(const struct buffers *buffers);
void buffers_gather(struct buffers *from, size_t offset, void *to, size_t length);
void buffers_scatter(struct buffers *to, size_t offset, const void *from, size_t length);
void buffers_copy(struct buffers *to, struct buffers *from, size_t offset, size_t length);

#endif
