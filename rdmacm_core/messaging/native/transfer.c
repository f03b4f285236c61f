/* Transfers: READs or WRITEs of many spans, posted in the order in which they were started.
 *
 * A transfer is checked against the peer's exports, posted in batches, and done when the last of
 * those is. Only a bounded amount is ever posted, so a message waits behind little, and cancelling
 * needs only to stop posting and let that amount drain. One with a notice is also not done before
 * the earlier ones that have one, which keeps the notices in order.
 */
#include "protocol.h"

#include <stdlib.h>
#include <string.h>

struct transfer *transfer_create(size_t pair_count, size_t row_count, size_t columns)
{
    size_t pairs_size = pair_count * sizeof(struct pair);
    struct transfer *transfer =
        malloc(sizeof *transfer + pairs_size + row_count * columns * sizeof(int64_t));

    if (transfer) {
        struct pair *pairs = memset(transfer + 1, 0, pairs_size);

        *transfer = (struct transfer){
            .spans = {.pairs = pairs,
                      .rows = (int64_t *)(pairs + pair_count),
                      .pair_count = pair_count,
                      .row_count = row_count,
                      .columns = columns},
        };
    }
    return transfer;
}

void transfer_free(struct transfer *transfer)
{
    if (!transfer)
        return;
    for (size_t i = 0; i < transfer->spans.pair_count; i++)
        region_put(transfer->spans.pairs[i].region);
    free(transfer->notify);
    free(transfer);
}

/* The keys are asked for now, so that the answers have come when its turn does. */
static void want_keys(struct messenger *m, const struct transfer *transfer)
{
    enum direction direction = transfer->opcode == VERBS_READ ? INWARD : OUTWARD;
    struct rail *front = m->stream.rail;

    if (usable(front) && pace_is_brief(front, direction, transfer->spans.bytes))
        return keys_want(front, transfer);
    EACH_RAIL (rail, m)
        if (usable(rail))
            keys_want(rail, transfer);
}

void transfer_start(struct messenger *m, struct operation *operation)
{
    struct transfers *transfers = &m->transfers;
    struct transfer *transfer = operation->transfer;

    if (transfers->count == MOST_OPEN_TRANSFERS)
        return finish(m, operation, OUTCOME_TOO_MANY);
    if (transfer->notify && transfer->notify->buffers.size > m->peer_max_message_size) {
        operation->size = m->peer_max_message_size;
        return finish(m, operation, OUTCOME_TOO_LARGE);
    }
    transfer->operation = operation;
    transfers->count++;
    TAILQ_INSERT_TAIL(&transfers->open, transfer, open);
    if (transfer->notify)
        TAILQ_INSERT_TAIL(&transfers->notifying, transfer, notifying);
    enqueue(&transfers->unposted, operation);
    if (transfer->spans.bytes)
        want_keys(m, transfer);
}

bool messenger_has_backlog(const struct messenger *m)
{
    return !TAILQ_EMPTY(&m->transfers.unposted);
}

void messenger_expect_no_rail(struct messenger *m)
{
    m->transfers.expects_rail = false;
    advance(m);
}

static bool drained(const struct transfer *transfer)
{
    return !transfer->operation->queue && !transfer->batches;
}

static void finish_notifying(struct messenger *m)
{
    struct transfer *first;

    while ((first = TAILQ_FIRST(&m->transfers.notifying)) && drained(first))
        finish(m, first->operation, OUTCOME_DONE);
}

void transfer_settle(struct messenger *m, struct transfer *transfer)
{
    if (transfer->notify)
        finish_notifying(m);
    else if (drained(transfer))
        finish(m, transfer->operation, transfer->operation->verdict);
}

/* Whether there is more of it to post, if only a probe behind its WRITEs. */
static bool has_more(const struct transfer *transfer)
{
    if (transfer->operation->verdict != OUTCOME_DONE)
        return transfer->unproven;
    return transfer->spans.bytes_left || (transfer->unproven && transfer->held);
}

/* Whether all of its tokens are good. If one is not, it may be gone. */
static bool passes_check(struct messenger *m, struct transfer *transfer)
{
    struct spans *spans = &transfer->spans;
    struct rail *asked = usable(m->stream.rail) ? m->stream.rail : NULL;

    EACH_RAIL (rail, m)
        asked = !asked && usable(rail) ? rail : asked;
    for (; transfer->pairs_checked < spans->pair_count; transfer->pairs_checked++) {
        struct pair *pair = &spans->pairs[transfer->pairs_checked];
        enum outcome outcome = asked ? keys_check(asked, transfer, pair) : OUTCOME_PENDING;

        if (outcome != OUTCOME_DONE && outcome != OUTCOME_PENDING)
            transfer_refuse(m, transfer, pair, outcome);
        if (outcome != OUTCOME_DONE)
            return false;
    }
    return true;
}

/* Returns whether it got anywhere. */
static bool post_next(struct messenger *m)
{
    struct operation *first = TAILQ_FIRST(&m->transfers.unposted);

    if (!TAILQ_EMPTY(&m->lost_batches))
        return batch_repost(m);
    if (!first)
        return false;
    if (has_more(first->transfer))
        return (passes_check(m, first->transfer) && batch_post(m, first->transfer)) ||
               first != TAILQ_FIRST(&m->transfers.unposted);
    dequeue(first);
    transfer_settle(m, first->transfer);
    return true;
}

void transfer_advance(struct messenger *m)
{
    if (!m->transfers.count)
        return;
    while (!failed(m) && post_next(m))
        ;
    EACH_RAIL (rail, m) {
        batches_probe(rail);
        keys_ask(rail);
    }
}

void transfer_cancel(struct messenger *m, struct operation *operation, enum outcome why)
{
    struct transfer *transfer = operation->transfer;
    bool had_notice = transfer->notify != NULL;

    if (operation->verdict != OUTCOME_DONE)
        return;
    operation->verdict = why;
    if (had_notice)
        TAILQ_REMOVE(&m->transfers.notifying, transfer, notifying);
    free(transfer->notify);
    transfer->notify = NULL;
    batches_drop_lost(m, transfer);
    dequeue(operation);
    if (has_more(transfer)) {
        TAILQ_INSERT_HEAD(&m->transfers.unposted, operation, link);
        operation->queue = &m->transfers.unposted;
    }
    transfer_settle(m, transfer);
    if (had_notice)
        finish_notifying(m);
}

void transfer_refuse(struct messenger *m, struct transfer *transfer, const struct pair *pair,
                     enum outcome why)
{
    transfer->operation->size = pair - transfer->spans.pairs;
    transfer_cancel(m, transfer->operation, why);
}

void transfer_finished(struct messenger *m, struct operation *operation, enum outcome outcome)
{
    struct transfer *transfer = operation->transfer;
    bool reads = transfer->opcode == VERBS_READ;

    if (transfer->operation) {
        m->transfers.count--;
        TAILQ_REMOVE(&m->transfers.open, transfer, open);
        if (transfer->notify)
            TAILQ_REMOVE(&m->transfers.notifying, transfer, notifying);
    }
    if (outcome == OUTCOME_DONE)
        *(reads ? &m->counters.bytes_read : &m->counters.bytes_written) += transfer->spans.bytes;
    if (outcome == OUTCOME_DONE && transfer->notify) {
        transfer->notify->serial = operation->serial; /* so that a later flush covers it */
        send_start(m, transfer->notify);
        transfer->notify = NULL;
    }
    transfer_free(transfer);
    operation->transfer = NULL;
}
