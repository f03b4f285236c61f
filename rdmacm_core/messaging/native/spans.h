/* What a transfer moves: pairs of regions, and spans of them. */
#ifndef RDMACM_MESSAGING_SPANS_H
#define RDMACM_MESSAGING_SPANS_H

#include <stddef.h>

#include "regions.h"

/* How one rail reaches the first bytes of a pair. */
struct route {
    uint64_t stamp; /* that of the rail's keys when this was looked up */
    uint64_t address, remote_address;
    uint32_t lkey, rkey;
    struct target witness;
    bool bounces; /* READs land in the staging pool, and are copied */
};

struct pair {
    struct region *region;
    uint64_t offset, length;
    uint64_t remote_address, remote_length; /* these and the rkey are the token's */
    uint32_t rkey;
    uint64_t remote_place; /* as a region's place */
    struct route route;
};

struct span {
    struct pair *pair;
    uint64_t offset, remote_offset, length;
};

/* With 0 columns, each pair whole; with 3, each row in every pair; with 4, each row in the pair
 * that its first number names. The last three are the local offset, the remote offset and the
 * length. */
struct spans {
    struct pair *pairs;
    int64_t *rows;
    size_t pair_count, row_count, columns;
    size_t next; /* of all the spans, once the rows are applied to the pairs */
    uint64_t next_offset;
    uint64_t bytes, bytes_left;
};

/* Count the bytes. Returns the first row that leaves its regions, or row_count if none does. */
size_t spans_check(struct spans *spans);
/* What is left of the next span that is not empty. There must be bytes left. */
struct span spans_peek(struct spans *spans);
void spans_take(struct spans *spans, struct span peeked, uint64_t length);

#endif
