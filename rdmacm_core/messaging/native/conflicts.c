/* Keeps transfers that touch the same bytes in order.
 *
 * Transfers are posted one after another, so a span can conflict only with the batches that are
 * still under way, of which there are few. It waits until those are done. Spans of one transfer
 * have no order among themselves.
 */
#include "protocol.h"

#include <stdlib.h>

enum end { LOCAL, REMOTE };

struct range {
    uint64_t start, end;
};

/* The bytes that a batch touches at each end, as sorted ranges that do not meet. */
struct footprint {
    unsigned counts[2];
    struct range *ranges[2];
    struct range storage[];
};

static struct range range_of(struct span span, enum end end)
{
    const struct pair *pair = span.pair;
    uint64_t start = end == LOCAL ? pair->region->place + pair->offset + span.offset
                                  : pair->remote_place + span.remote_offset;

    return (struct range){start, start + span.length};
}

static int compare_starts(const void *one, const void *other)
{
    const struct range *first = one, *second = other;

    return (first->start > second->start) - (first->start < second->start);
}

/* Ranges that overlap count as equal. */
static int compare_ranges(const void *one, const void *other)
{
    const struct range *first = one, *second = other;

    return (first->start >= second->end) - (first->end <= second->start);
}

static unsigned merge(struct range *ranges, unsigned count)
{
    unsigned kept = 0;

    qsort(ranges, count, sizeof *ranges, compare_starts);
    for (unsigned i = 0; i < count; i++) {
        if (kept && ranges[i].start <= ranges[kept - 1].end)
            ranges[kept - 1].end = larger(ranges[kept - 1].end, ranges[i].end);
        else
            ranges[kept++] = ranges[i];
    }
    return kept;
}

static struct footprint *footprint_of(const struct batch *batch)
{
    unsigned count = batch->count;
    struct footprint *footprint = malloc(sizeof *footprint + 2 * count * sizeof(struct range));

    for (enum end end = LOCAL; footprint && end <= REMOTE; end++) {
        struct range *ranges = footprint->ranges[end] = footprint->storage + end * count;

        for (unsigned i = 0; i < count; i++)
            ranges[i] = range_of(batch->spans[i], end);
        footprint->counts[end] = merge(ranges, count);
    }
    return footprint;
}

/* With no memory to find out, it might. */
static bool touches(struct batch *batch, struct span span, enum end end)
{
    struct range range = range_of(span, end);

    if (!batch->footprint && !(batch->footprint = footprint_of(batch)))
        return true;
    return bsearch(&range, batch->footprint->ranges[end], batch->footprint->counts[end],
                   sizeof range, compare_ranges) != NULL;
}

/* A lone rail keeps its own order, but for a WRITE behind a READ, and for memory that is relaxed.
 */
static bool may_be_overtaken(const struct rail *rail, const struct batch *batch,
                             const struct transfer *later)
{
    if (batch->transfer == later)
        return false;
    if (rail->m->rejoins)
        return true;
    if (batch->transfer->opcode == VERBS_WRITE)
        return batch->witnessed;
    return later->opcode == VERBS_WRITE || rail->layout.relaxed || rail->layout.exposes_sinks;
}

bool conflicts_possible(const struct messenger *m, const struct transfer *transfer)
{
    const struct batch *batch;

    EACH_RAIL (rail, m)
        TAILQ_FOREACH (batch, &rail->bulk.batches, link)
            if (may_be_overtaken(rail, batch, transfer))
                return true;
    return false;
}

/* Lost batches need no look, since nothing new is posted while there are any. */
bool conflicts(struct messenger *m, const struct transfer *transfer, struct span span)
{
    bool reads = transfer->opcode == VERBS_READ;
    struct batch *batch;

    EACH_RAIL (rail, m) {
        TAILQ_FOREACH (batch, &rail->bulk.batches, link) {
            bool earlier_reads = batch->transfer->opcode == VERBS_READ;

            if (may_be_overtaken(rail, batch, transfer) &&
                (((reads || earlier_reads) && touches(batch, span, LOCAL)) ||
                 (!(reads && earlier_reads) && touches(batch, span, REMOTE))))
                return true;
        }
    }
    return false;
}
