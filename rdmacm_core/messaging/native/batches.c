/* Batches: how a transfer's spans are dealt out to the rails, and dealt again if a rail is lost.
 *
 * A rail has at most transfer_budget bytes of them, in three quarters of its send queue. A batch of
 * READs is done when it completes. A WRITE may complete before it arrives, so a batch of those is
 * done when a probe behind it has been answered. Only on a rail that has no other, into memory that
 * keeps its order, may the probe be left out: there all that follows lands later anyway.
 *
 * A lost rail's batches stay with it until both ends have shut it. Then they go before all others.
 */
#include "protocol.h"

#include <stdlib.h>
#include <string.h>

enum {
    BATCHES_IN_FLIGHT = 4, /* so that the wire stays busy while we hear of the first */
    MOST_LOSSES = 64,      /* in a row: a transfer that breaks every rail is given up */
};

#define UNPROBED UINT64_MAX

/* What is being put together. Its spans come from a lost batch, or else from the transfer. */
struct draft {
    struct transfer *transfer;
    struct batch *lost;
    struct target witness;
    uint64_t bytes;
    int count;
    struct span spans[VERBS_BATCH];
    struct verbs_request requests[VERBS_BATCH];
    struct posted held[VERBS_BATCH];
};

static enum direction direction_of(const struct transfer *transfer)
{
    return transfer->opcode == VERBS_READ ? INWARD : OUTWARD;
}

static int share_of_queue(const struct rail *rail)
{
    return (rail->layout.send_depth - CONTROL_ROOM) * 3 / 4;
}

static int most_requests(const struct rail *rail)
{
    return smaller((share_of_queue(rail) + BATCHES_IN_FLIGHT - 1) / BATCHES_IN_FLIGHT, VERBS_BATCH);
}

static uint64_t most_bytes(const struct rail *rail)
{
    return rail->layout.transfer_budget / BATCHES_IN_FLIGHT;
}

/* With a place for a probe on either side of it. */
static bool has_room(const struct rail *rail)
{
    return work_room(rail) >= most_requests(rail) + 2 &&
           (int)rail->bulk.requests + most_requests(rail) <= share_of_queue(rail) &&
           rail->bulk.bytes + most_bytes(rail) <= rail->layout.transfer_budget;
}

static uint64_t bytes_left(const struct draft *draft)
{
    const struct transfer *transfer = draft->transfer;

    if (transfer->operation->verdict != OUTCOME_DONE)
        return 0;
    return draft->lost ? draft->lost->bytes : transfer->spans.bytes_left;
}

static struct span peek(const struct draft *draft)
{
    return draft->lost ? draft->lost->spans[draft->lost->first]
                       : spans_peek(&draft->transfer->spans);
}

static void take(struct draft *draft, struct span peeked, uint64_t length)
{
    struct batch *lost = draft->lost;

    if (!lost)
        return spans_take(&draft->transfer->spans, peeked, length);
    lost->spans[lost->first] = (struct span){peeked.pair, peeked.offset + length,
                                             peeked.remote_offset + length, peeked.length - length};
    lost->first += length == peeked.length;
    lost->bytes -= length;
}

static bool same_target(struct target one, struct target other)
{
    return one.length == other.length && one.rkey == other.rkey && one.address == other.address;
}

/* Have the READ land in the staging pool. That may cut it short; false if there is no room. */
static bool bounce(struct rail *rail, struct span span, struct verbs_request *read,
                   struct posted *held)
{
    if (work_staging(rail, STAGED_AT_ONCE, NOTICE_NEEDS_STAGING) != POOL_PRESENT)
        return false;
    size_t most = rail->work.staging.memory.length / STAGED_AT_ONCE;
    struct memory staged = work_stage(rail, smaller(read->length, most));
    read->address = staged.address;
    read->lkey = staged.lkey;
    read->length = staged.length;
    held->bounce = staged.bytes;
    held->sink = (char *)(uintptr_t)(span.pair->region->place + span.pair->offset + span.offset);
    return staged.length;
}

/* Add the next span, or as much of it as may go. False if none of it can just now. */
static bool add_span(struct rail *rail, struct draft *draft, uint64_t limit, bool wary)
{
    struct transfer *transfer = draft->transfer;
    struct span peeked = peek(draft), span = peeked;
    const struct route *route = &span.pair->route;
    struct verbs_request *request = &draft->requests[draft->count];
    struct posted *held = &draft->held[draft->count];

    span.length = smaller(span.length, smaller(limit, rail->layout.max_request));
    if (keys_route(rail, transfer, span.pair) != OUTCOME_DONE ||
        (draft->count && !same_target(route->witness, draft->witness)) ||
        (wary && conflicts(rail->m, transfer, span)))
        return false;
    *held = (struct posted){0};
    *request = (struct verbs_request){.opcode = transfer->opcode,
                                      .address = route->address + span.offset,
                                      .remote_address = route->remote_address + span.remote_offset,
                                      .length = span.length,
                                      .lkey = route->lkey,
                                      .rkey = route->rkey};
    if (route->bounces && !bounce(rail, span, request, held))
        return false;
    take(draft, peeked, span.length = request->length);
    draft->witness = route->witness;
    draft->bytes += span.length;
    draft->spans[draft->count++] = span;
    return true;
}

void batches_probe(struct rail *rail)
{
    struct bulk *bulk = &rail->bulk;

    if (!bulk->unprobed || !usable(rail))
        return;
    uint64_t request = confirm_post(rail, bulk->witness.length ? bulk->witness : rail->terms.probe);
    for (struct batch *batch = bulk->unprobed; batch; batch = TAILQ_NEXT(batch, link))
        if (batch->last_request == UNPROBED)
            batch->last_request = request;
    bulk->unprobed = NULL;
}

/* Small batches share a probe. A full one has its own, so that room comes back steadily. */
static void await_probe(struct rail *rail, struct batch *batch, struct target witness)
{
    struct bulk *bulk = &rail->bulk;

    batch->last_request = UNPROBED;
    bulk->witness = witness;
    if (!bulk->unprobed) {
        bulk->unprobed = batch;
        bulk->unprobed_requests = bulk->unprobed_bytes = 0;
    }
    bulk->unprobed_requests += batch->count;
    bulk->unprobed_bytes += batch->bytes;
    if ((int)bulk->unprobed_requests >= most_requests(rail) ||
        bulk->unprobed_bytes >= most_bytes(rail))
        batches_probe(rail);
}

static bool needs_probe(const struct rail *rail, const struct draft *draft)
{
    const struct transfer *transfer = draft->transfer;
    bool last = !bytes_left(draft) && (transfer->held || !draft->count);

    return transfer->opcode == VERBS_WRITE && rail->terms.reads &&
           (rail->m->rejoins || draft->witness.length || last);
}

static void post(struct rail *rail, struct draft *draft)
{
    struct transfer *transfer = draft->transfer;
    struct bulk *bulk = &rail->bulk;
    struct batch *batch = malloc(sizeof *batch + draft->count * sizeof *batch->spans);
    bool writes = transfer->opcode == VERBS_WRITE, probed = needs_probe(rail, draft);

    if (!batch)
        return fail(rail->m, CAUSE_NO_MEMORY);
    if (probed && !same_target(draft->witness, bulk->witness))
        batches_probe(rail);
    if (draft->count) {
        draft->requests[draft->count - 1].signaled = true;
        work_post(rail, draft->requests, draft->held, draft->count);
    }
    *batch = (struct batch){.transfer = transfer,
                            .last_request = rail->work.last,
                            .bytes = draft->bytes,
                            .witnessed = draft->witness.length,
                            .count = draft->count};
    memcpy(batch->spans, draft->spans, draft->count * sizeof *batch->spans);
    TAILQ_INSERT_TAIL(&bulk->batches, batch, link);
    bulk->requests += batch->count;
    bulk->bytes += batch->bytes;
    pace_begin(rail, direction_of(transfer), batch->bytes);
    transfer->batches++;
    transfer->unproven = writes && !probed && rail->terms.reads;
    rail->m->confirmations.writes += transfer->unproven;
    rail->counters.bytes_sent += writes ? batch->bytes : 0;
    if (probed)
        await_probe(rail, batch, draft->witness);
}

/* The rail for the next span, and its share of what is left. Without one, *verdict says why not. */
static struct rail *choose_rail(struct messenger *m, const struct draft *draft, uint64_t *share,
                                enum outcome *verdict)
{
    const struct transfer *transfer = draft->transfer;
    struct pair *pair = peek(draft).pair;
    struct rail *front = m->stream.rail;
    struct candidate candidates[MOST_RAILS];
    unsigned count = 0;

    *share = bytes_left(draft);
    if (usable(front) && pace_is_brief(front, direction_of(transfer), *share) &&
        (*verdict = keys_route(front, transfer, pair)) != OUTCOME_UNREACHABLE)
        return *verdict == OUTCOME_DONE && has_room(front) ? front : NULL;
    EACH_RAIL (rail, m) {
        *verdict = usable(rail) ? keys_route(rail, transfer, pair) : OUTCOME_UNREACHABLE;
        if (*verdict == OUTCOME_DONE || *verdict == OUTCOME_PENDING)
            candidates[count++] =
                (struct candidate){rail, *verdict == OUTCOME_DONE && has_room(rail)};
        else if (*verdict != OUTCOME_UNREACHABLE)
            return NULL;
    }
    bool waits = count || m->transfers.expects_rail || !m->rails_up || fence_pending(m);
    *verdict = waits ? OUTCOME_PENDING : OUTCOME_UNREACHABLE;
    return pace_choose(candidates, count, direction_of(transfer), HALF_DUE, *share, share);
}

static bool post_some(struct messenger *m, struct transfer *transfer, struct batch *lost)
{
    struct draft draft; /* too large to zero for each batch */
    enum outcome verdict = OUTCOME_DONE;
    uint64_t limit = 0;
    struct rail *rail = m->stream.rail;

    memset(&draft, 0, offsetof(struct draft, spans));
    draft.transfer = transfer;
    draft.lost = lost;
    if (bytes_left(&draft))
        rail = choose_rail(m, &draft, &limit, &verdict);
    if (verdict != OUTCOME_DONE && verdict != OUTCOME_PENDING) {
        transfer_refuse(m, transfer, peek(&draft).pair, verdict);
        return true;
    }
    if (!usable(rail) || !has_room(rail))
        return false;
    /* All that is under way was checked against what was lost, while that was under way too. */
    bool wary = !lost && conflicts_possible(m, transfer);
    limit = smaller(limit, most_bytes(rail));
    while (draft.count < most_requests(rail) && draft.bytes < limit && bytes_left(&draft) &&
           add_span(rail, &draft, limit - draft.bytes, wary))
        ;
    if (!draft.count && bytes_left(&draft))
        return false;
    post(rail, &draft);
    return true;
}

bool batch_post(struct messenger *m, struct transfer *transfer)
{
    return post_some(m, transfer, NULL);
}

static void drop(struct batches *batches, struct batch *batch)
{
    TAILQ_REMOVE(batches, batch, link);
    batch->transfer->batches--;
    free(batch->footprint);
    free(batch);
}

bool batch_repost(struct messenger *m)
{
    struct batch *lost = TAILQ_FIRST(&m->lost_batches);

    if (lost->bytes)
        return post_some(m, lost->transfer, lost);
    struct transfer *transfer = lost->transfer;
    drop(&m->lost_batches, lost);
    transfer_settle(m, transfer);
    return true;
}

void batches_retire(struct rail *rail)
{
    struct bulk *bulk = &rail->bulk;
    struct batch *first;

    while ((first = TAILQ_FIRST(&bulk->batches)) && first->last_request <= rail->work.retired) {
        struct transfer *transfer = first->transfer;

        bulk->requests -= first->count;
        bulk->bytes -= first->bytes;
        rail->counters.bytes_received += transfer->opcode == VERBS_READ ? first->bytes : 0;
        pace_end(rail, direction_of(transfer), first->bytes, true);
        transfer->losses = 0;
        drop(&bulk->batches, first);
        transfer_settle(rail->m, transfer);
    }
}

void batches_recover(struct rail *rail)
{
    struct messenger *m = rail->m;
    struct batch *first;

    while ((first = TAILQ_FIRST(&rail->bulk.batches))) {
        struct transfer *transfer = first->transfer;

        if (transfer->operation->verdict != OUTCOME_DONE) {
            drop(&rail->bulk.batches, first);
            transfer_settle(m, transfer);
            continue;
        }
        TAILQ_REMOVE(&rail->bulk.batches, first, link);
        TAILQ_INSERT_TAIL(&m->lost_batches, first, link);
        transfer->losses += transfer->lost_with != rail->terms.number + 1;
        transfer->lost_with = rail->terms.number + 1;
        if (transfer->losses >= MOST_LOSSES)
            transfer_refuse(m, transfer, first->spans[0].pair, OUTCOME_UNREACHABLE);
    }
}

void batches_drop_lost(struct messenger *m, struct transfer *transfer)
{
    for (struct batch *each = TAILQ_FIRST(&m->lost_batches), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (each->transfer == transfer)
            drop(&m->lost_batches, each);
    }
}

void batches_free(struct batches *batches)
{
    while (!TAILQ_EMPTY(batches))
        drop(batches, TAILQ_FIRST(batches));
}
