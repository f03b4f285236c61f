/* Our own account of each work queue, which makes every provider keep two promises.
 *
 * A queue holds no more requests than its `limit`, although some providers would take four times
 * as many. And every request of a failed QP completes, although some providers refuse a late one,
 * some lose it, and some flush it without an event. So a request that is posted after a known
 * failure is withheld from the provider, and we flush it, and any that the provider has lost.
 *
 * - The provider never sees a caller's id. It gets a token that names the ledger and the entry.
 * - Posters write `tail` and `committed` under the queue's guard, which is taken first. Pollers
 *   write `head` and `confirmed` under the completion queue's. Neither waits for the other.
 * - A ledger leaves its completion queue's table before its QP is destroyed, so a poller may use
 *   the QP of any ledger that it finds there.
 * - We flush only once the device has been stopped and its own completions have been taken.
 */
#include "kernel.h"

#include <errno.h>
#include <stdlib.h>

#define LOAD(field) __atomic_load_n(&(field), __ATOMIC_SEQ_CST)
#define STORE(field, value) __atomic_store_n(&(field), value, __ATOMIC_SEQ_CST)

enum { NUMBER_BITS = 24, SLOT_BITS = 20, TOKEN_TAG = 0xDA7C5 };
enum { NUMBER_MASK = (1 << NUMBER_BITS) - 1, SLOT_MASK = (1 << SLOT_BITS) - 1 };

struct ledger_entry {
    uint64_t wr_id;
    uint32_t number;
    bool signaled, withheld, reported;
};

static struct ledger_entry *entry_at(const struct kernel_ledger *ledger, uint64_t number)
{
    return &ledger->entries[number & ledger->mask];
}

/* rxe and siw let a queue run with no signalled request. What they have made room for is done. */
static void retire_unsignaled(struct kernel_ledger *ledger)
{
    if (LOAD(ledger->queue->phase) == KERNEL_FAILED || guard_enter(&ledger->cq->guard))
        return;
    uint64_t head = ledger->head;
    while (ledger->tail - head > ledger->limit / 2 && !entry_at(ledger, head)->signaled)
        head++;
    STORE(ledger->head, head);
    guard_leave(&ledger->cq->guard);
}

bool ledger_has_room(struct kernel_ledger *ledger)
{
    if (ledger->tail - LOAD(ledger->head) >= ledger->limit && ledger->queue->frees_early)
        retire_unsignaled(ledger);
    return ledger->tail - LOAD(ledger->head) < ledger->limit;
}

uint64_t ledger_add(struct kernel_ledger *ledger, uint64_t wr_id, bool signaled)
{
    uint32_t number = ledger->tail++ & NUMBER_MASK;
    *entry_at(ledger, number) = (struct ledger_entry){wr_id, number, signaled, false, false};
    return ((uint64_t)TOKEN_TAG << SLOT_BITS | ledger->slot) << NUMBER_BITS | number;
}

void ledger_commit(struct kernel_ledger *ledger, int taken, bool withhold)
{
    uint64_t end = ledger->committed + taken;
    for (; withhold && end < ledger->tail; end++)
        entry_at(ledger, end)->withheld = true;
    STORE(ledger->committed, ledger->tail = end);
}

void kernel_queue_start(struct kernel_queue *queue)
{
    if (LOAD(queue->phase) == KERNEL_UNCONNECTED)
        __sync_bool_compare_and_swap(&queue->phase, KERNEL_UNCONNECTED, KERNEL_READY);
}

/* It takes no guard, since both posters and pollers call it. */
static int stop(struct kernel_queue *queue, bool again)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_ERR};
    int result = 0;

    STORE(queue->phase, KERNEL_FAILED);
    if (again || !LOAD(queue->stopped)) {
        result = queue->verbs->ibv_modify_qp(queue->qp, &attr, IBV_QP_STATE);
        /* Some drivers refuse the move when the QP is in the error state already. */
        result = result == EINVAL ? 0 : -abs(result);
        STORE(queue->stopped, true);
    }
    STORE(queue->sends.cq->owes, true);
    if (queue->receives.cq)
        STORE(queue->receives.cq->owes, true);
    return result;
}

static bool is_open(const struct kernel_ledger *ledger)
{
    return LOAD(ledger->head) < LOAD(ledger->committed);
}

static void announce(struct kernel_ledger *ledger)
{
    if (ledger->entries && is_open(ledger) && !guard_enter(&ledger->cq->guard)) {
        cq_ring(ledger->cq);
        guard_leave(&ledger->cq->guard);
    }
}

int queue_fail(struct kernel_queue *queue, bool again)
{
    int result = stop(queue, again);
    announce(&queue->sends);
    announce(&queue->receives);
    return result;
}

int kernel_queue_fail(struct kernel_queue *queue)
{
    int result = guard_enter(&queue->guard);
    if (!result) {
        result = queue_fail(queue, false);
        guard_leave(&queue->guard);
    }
    return result;
}

/* A completion implies the unsignalled requests before it. siw may pass a signalled READ. */
static void retire(struct kernel_ledger *ledger)
{
    uint64_t head = ledger->head;
    while (head < ledger->confirmed &&
           (entry_at(ledger, head)->reported || !entry_at(ledger, head)->signaled))
        head++;
    __atomic_store_n(&ledger->head, head, __ATOMIC_RELEASE);
}

bool ledger_settle(struct kernel_cq *cq, struct ibv_wc *wc)
{
    bool tagged = wc->wr_id >> (NUMBER_BITS + SLOT_BITS) == TOKEN_TAG;
    uint32_t slot = wc->wr_id >> NUMBER_BITS & SLOT_MASK, number = wc->wr_id & NUMBER_MASK;
    struct kernel_ledger *ledger = tagged && slot < cq->ledger_slots ? cq->ledgers[slot] : NULL;
    if (!ledger || ledger->queue->qp->qp_num != wc->qp_num) /* A shared receive, or a closed QP. */
        return !tagged || (cq->serves_srq && !wc->status && wc->opcode & IBV_WC_RECV);
    struct kernel_queue *queue = ledger->queue;
    struct ledger_entry *entry = entry_at(ledger, number);
    if (wc->status && wc->status != IBV_WC_WR_FLUSH_ERR && !queue->first_status)
        queue->first_status = wc->status;
    /* An iWARP peer's first message may overtake the return of rdma_accept. */
    if (queue->iwarp && !wc->status)
        kernel_queue_start(queue);
    /* siw can fail a request and flush nothing else. */
    if ((wc->status && !queue->datagrams) || LOAD(queue->stopped))
        stop(queue, false);
    if (entry->number != number || entry->reported)
        return false;
    wc->wr_id = entry->wr_id;
    entry->reported = true;
    uint32_t ahead = (number - ledger->head) & NUMBER_MASK;
    if (ahead < ledger->limit && ledger->head + ahead >= ledger->confirmed)
        ledger->confirmed = ledger->head + ahead + 1;
    retire(ledger);
    return true;
}

void ledger_note_debts(struct kernel_cq *cq)
{
    STORE(cq->owes, false);
    for (uint32_t slot = 0; slot < cq->ledger_slots; slot++)
        if (cq->ledgers[slot])
            cq->ledgers[slot]->in_debt = LOAD(cq->ledgers[slot]->queue->stopped);
}

/* An unsignalled request that the provider took and has not flushed may well have succeeded. */
static int flush(struct kernel_ledger *ledger, struct ibv_wc *out, int most)
{
    const struct kernel_queue *queue = ledger->queue;
    int count = 0;
    for (; count < most && is_open(ledger); STORE(ledger->head, ledger->head + 1)) {
        struct ledger_entry *entry = entry_at(ledger, ledger->head);
        if (entry->reported || !(entry->signaled || entry->withheld))
            continue;
        if (queue->flushes_itself && !entry->withheld)
            break;
        entry->reported = true;
        out[count++] = (struct ibv_wc){
            .wr_id = entry->wr_id, .status = IBV_WC_WR_FLUSH_ERR, .qp_num = queue->qp->qp_num};
    }
    return count;
}

int ledger_flush(struct kernel_cq *cq, struct ibv_wc *out, int most)
{
    int count = 0;
    for (uint32_t slot = 0; slot < cq->ledger_slots; slot++)
        if (cq->ledgers[slot] && cq->ledgers[slot]->in_debt)
            count += flush(cq->ledgers[slot], out + count, most - count);
    return count;
}

static int enrol(struct kernel_cq *cq, struct kernel_ledger *ledger)
{
    uint32_t slot = 0;
    while (slot < cq->ledger_slots && cq->ledgers[slot])
        slot++;
    if (slot == cq->ledger_slots) {
        struct kernel_ledger **larger = realloc(cq->ledgers, (slot + 1) * sizeof *larger);
        if (!larger)
            return -ENOMEM;
        cq->ledgers = larger;
        cq->ledger_slots++;
    }
    cq->ledgers[ledger->slot = slot] = ledger;
    return 0;
}

static int open_ledger(struct kernel_queue *queue, struct kernel_ledger *ledger)
{
    int result = ledger->cq ? guard_enter(&ledger->cq->guard) : 0;
    if (result || !ledger->cq)
        return result;
    ledger->queue = queue;
    while (ledger->mask + 1 < ledger->limit)
        ledger->mask = 2 * ledger->mask + 1;
    struct ledger_entry *entries = calloc(ledger->mask + 1, sizeof *entries);
    if ((result = entries ? enrol(ledger->cq, ledger) : -ENOMEM))
        free(entries);
    else
        ledger->entries = entries;
    guard_leave(&ledger->cq->guard);
    return result;
}

int kernel_queue_open_ledgers(struct kernel_queue *queue)
{
    int result = open_ledger(queue, &queue->sends);
    return result ? result : open_ledger(queue, &queue->receives);
}

/* Providers drop the completions of a QP that is destroyed, so those are taken first. */
static void close_ledger(struct kernel_ledger *ledger)
{
    if (ledger->entries && !guard_enter(&ledger->cq->guard)) {
        if (is_open(ledger))
            cq_keep_all(ledger->cq);
        ledger->cq->ledgers[ledger->slot] = NULL;
        guard_leave(&ledger->cq->guard);
    }
    free(ledger->entries);
    ledger->entries = NULL;
}

void kernel_queue_detach(struct kernel_queue *queue)
{
    if (!guard_enter(&queue->guard)) {
        queue->guard.attached = false;
        close_ledger(&queue->sends);
        close_ledger(&queue->receives);
        guard_leave(&queue->guard);
    }
}

static void empty_ledger(struct kernel_ledger *ledger)
{
    if (ledger->entries && !guard_enter(&ledger->cq->guard)) {
        cq_keep_all(ledger->cq);
        STORE(ledger->head, ledger->tail);
        guard_leave(&ledger->cq->guard);
    }
}

void kernel_queue_reset(struct kernel_queue *queue)
{
    if (!guard_enter(&queue->guard)) {
        empty_ledger(&queue->sends);
        empty_ledger(&queue->receives);
        STORE(queue->stopped, false);
        STORE(queue->phase, KERNEL_UNCONNECTED);
        queue->first_status = 0;
        guard_leave(&queue->guard);
    }
}
