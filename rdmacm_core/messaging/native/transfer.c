/* Transfers: READs or WRITEs of many spans, posted in the order in which they were started.
 *
 * Only a bounded amount is ever posted: transfer_budget bytes, in at most three quarters of the
 * send queue. So a message always finds room and waits behind little, and cancelling needs only to
 * stop posting and let that amount drain. A READ has drained when it completes. A WRITE may
 * complete before it arrives, so it has drained when a READ behind it has been answered.
 */
#include "protocol.h"

#include <stdlib.h>

enum { BATCHES_IN_FLIGHT = 4 }; /* so that the wire stays busy while we hear of the first */

struct span {
    const struct pair *pair;
    uint64_t offset, remote_offset, length;
};

struct transfer *transfer_create(size_t pair_count, size_t span_count, size_t columns)
{
    struct transfer *transfer = malloc(sizeof *transfer + pair_count * sizeof(struct pair) +
                                       span_count * columns * sizeof(int64_t));

    if (transfer) {
        *transfer = (struct transfer){
            .pair_count = pair_count, .span_count = span_count, .columns = columns};
        transfer->pairs = (struct pair *)(transfer + 1);
        transfer->spans = (int64_t *)(transfer->pairs + pair_count);
    }
    return transfer;
}

void transfer_free(struct transfer *transfer)
{
    if (transfer)
        free(transfer->notify);
    free(transfer);
}

static bool lies_within(const int64_t *numbers, const struct pair *pair)
{
    uint64_t length = numbers[2];

    return (numbers[0] | numbers[1] | numbers[2]) >= 0 && numbers[0] + length <= pair->length &&
           numbers[1] + length <= pair->remote_length;
}

size_t transfer_check(const struct transfer *transfer)
{
    struct pair shortest = {.length = UINT64_MAX, .remote_length = UINT64_MAX};
    size_t index = 0;

    for (size_t i = 0; i < transfer->pair_count; i++) {
        shortest.length = smaller(shortest.length, transfer->pairs[i].length);
        shortest.remote_length = smaller(shortest.remote_length, transfer->pairs[i].remote_length);
    }
    for (; index < transfer->span_count; index++) {
        const int64_t *row = transfer->spans + index * transfer->columns;

        if (transfer->columns == 3 ? !lies_within(row, &shortest)
                                   : (uint64_t)row[0] >= transfer->pair_count ||
                                         !lies_within(row + 1, &transfer->pairs[row[0]]))
            break;
    }
    return index;
}

static size_t span_total(const struct transfer *transfer)
{
    if (transfer->columns == 4)
        return transfer->span_count;
    return transfer->pair_count * (transfer->columns ? transfer->span_count : 1);
}

static struct span span_at(const struct transfer *transfer, size_t index)
{
    if (!transfer->columns)
        return (struct span){&transfer->pairs[index], 0, 0, transfer->pairs[index].length};
    if (transfer->columns == 4) {
        const int64_t *row = transfer->spans + 4 * index;

        return (struct span){&transfer->pairs[row[0]], row[1], row[2], row[3]};
    }
    const int64_t *row = transfer->spans + 3 * (index % transfer->span_count);
    return (struct span){&transfer->pairs[index / transfer->span_count], row[0], row[1], row[2]};
}

void transfer_start(struct messenger *m, struct operation *operation)
{
    const struct operation *notify = operation->transfer->notify;

    enqueue(&m->transfers, operation);
    if (m->open_transfers > MOST_OPEN_TRANSFERS) {
        finish(m, operation, OUTCOME_TOO_MANY);
    } else if (notify && notify->buffers.size > m->terms.max_message_size) {
        operation->size = m->terms.max_message_size;
        finish(m, operation, OUTCOME_TOO_LARGE);
    }
}

bool messenger_has_backlog(const struct messenger *m)
{
    return !TAILQ_EMPTY(&m->transfers);
}

/* Post up to that many requests and bytes. */
static void post_batch(struct messenger *m, struct operation *operation, int most, uint64_t bytes)
{
    struct transfer *transfer = operation->transfer;
    struct verbs_request requests[VERBS_BATCH];
    struct posted held[VERBS_BATCH];
    int count = 0;

    while (count < most && bytes && transfer->next < span_total(transfer)) {
        struct span span = span_at(transfer, transfer->next);
        uint64_t done = transfer->next_offset;
        uint32_t length = smaller(span.length - done, smaller(bytes, m->layout.max_request));

        if (length) {
            held[count] = (struct posted){.of_transfer = true};
            requests[count++] = (struct verbs_request){
                .opcode = transfer->opcode,
                .address = span.pair->address + span.offset + done,
                .remote_address = span.pair->remote_address + span.remote_offset + done,
                .length = length,
                .lkey = span.pair->lkey,
                .rkey = span.pair->rkey};
        }
        bytes -= length;
        transfer->bytes += length;
        if ((transfer->next_offset += length) == span.length) {
            transfer->next++;
            transfer->next_offset = 0;
        }
    }
    if (count) {
        requests[count - 1].signaled = true;
        work_post(m, requests, held, count);
        operation->last_request = m->work.last;
        m->writes += transfer->opcode == VERBS_WRITE;
    }
}

/* Nothing more of it will be posted. */
static void drain(struct messenger *m, struct operation *operation)
{
    const struct transfer *transfer = operation->transfer;

    if (transfer->opcode == VERBS_WRITE && transfer->confirmed && transfer->bytes)
        enqueue(&m->probes, operation);
    else
        settle(m, operation);
}

void transfer_advance(struct messenger *m)
{
    const struct work_queue *work = &m->work;
    int share = (m->layout.send_depth - CONTROL_ROOM) * 3 / 4;
    int batch = smaller((share + BATCHES_IN_FLIGHT - 1) / BATCHES_IN_FLIGHT, VERBS_BATCH);
    uint64_t batch_bytes = m->layout.transfer_budget / BATCHES_IN_FLIGHT;
    struct operation *first;

    while ((first = TAILQ_FIRST(&m->transfers)) && !failed(m) && work_room(m) >= batch &&
           (int)work->transfer_requests + batch <= share &&
           work->transfer_bytes + batch_bytes <= m->layout.transfer_budget) {
        post_batch(m, first, batch, batch_bytes);
        if (first->transfer->next == span_total(first->transfer))
            drain(m, first);
    }
}

void transfer_cancel(struct messenger *m, struct operation *operation, enum outcome why)
{
    struct transfer *transfer = operation->transfer;
    bool drains_already = operation->queue != &m->transfers && transfer->confirmed;

    if (operation->verdict != OUTCOME_DONE)
        return;
    operation->verdict = why;
    transfer->confirmed = true;
    if (!drains_already)
        drain(m, operation);
}

void transfer_finished(struct messenger *m, struct operation *operation, enum outcome outcome)
{
    struct transfer *transfer = operation->transfer;
    bool reads = transfer->opcode == VERBS_READ;

    m->open_transfers--;
    if (outcome == OUTCOME_DONE)
        *(reads ? &m->counters.bytes_read : &m->counters.bytes_written) += transfer->bytes;
    if (outcome == OUTCOME_DONE && transfer->notify) {
        transfer->notify->serial = ++m->serials;
        enqueue(&m->sends, transfer->notify);
        transfer->notify = NULL;
    }
    transfer_free(transfer);
    operation->transfer = NULL;
}
