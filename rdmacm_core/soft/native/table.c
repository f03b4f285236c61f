/* The soft backends as a Messenger sees them. The queue pair and its queue are that one's alone. */
#include "core.h"

#include <sys/mman.h>
#include <unistd.h>

#include "../../verbs/native/verbs.h"

#define WORTH_PREFAULTING (128 * 1024)

static int post_ranges(struct soft_qp *qp, const struct verbs_request *requests, int count)
{
    enum { SIZE = offsetof(struct soft_wr, sge) + sizeof(struct soft_sge) };
    _Alignas(struct soft_wr) char packed[VERBS_BATCH * SIZE];

    for (int i = 0; i < count; i++) {
        const struct verbs_request *request = &requests[i];
        struct soft_wr *wr = (struct soft_wr *)(packed + i * SIZE);

        *wr = (struct soft_wr){.wr_id = request->id,
                               .remote_address = request->remote_address,
                               .opcode = request->opcode,
                               .flags = request->signaled ? SOFT_SIGNALED : 0,
                               .rkey = request->rkey,
                               .length = request->length,
                               .num_sge = 1};
        wr->sge[0] = (struct soft_sge){request->address, request->length, request->lkey};
    }
    return soft_qp_post_send(qp, packed, count);
}

static int post_send(void *qp, const struct verbs_request *requests, int count)
{
    if (requests->inline_data)
        return soft_qp_send_inline(qp, requests->inline_data, requests->length, requests->id,
                                   requests->signaled);
    return post_ranges(qp, requests, count);
}

/* The queue pair is corked for good, so only this starts the engine. */
static void transmit(void *handle)
{
    struct soft_qp *qp = handle;

    engine_enter(qp->engine);
    if (qp->state == SOFT_RTS)
        qp->engine->ops->transmit(qp->engine, qp);
    engine_leave(qp->engine);
}

static int poll_queue(void *cq, struct verbs_completion *completions, int most)
{
    struct soft_batch batch;
    int count = cq_is_empty(cq) ? 0 : cq_take(cq, &batch, most);

    for (int i = 0; i < count; i++) {
        const struct soft_wc *wc = &batch.completions[i];

        completions[i] = (struct verbs_completion){wc->wr_id, wc->status, wc->byte_len};
    }
    return count;
}

static int64_t open_source(void *pd, const void *memory, size_t length)
{
    return soft_pd_register(pd, (uintptr_t)memory, length, SOFT_LOCAL_READ);
}

static int64_t open_window(void *pd, size_t length)
{
    return soft_pd_register(pd, 0, length, SOFT_LOCAL_WRITE | SOFT_REMOTE_WRITE);
}

static int move(void *pd, uint32_t key, void *memory, size_t length, bool written_only)
{
    return soft_pd_move(pd, key, (uintptr_t)memory, length, written_only);
}

/* One call for fresh pages is cheaper than a fault for each, but not free for resident ones. */
static void prefault(void *memory, size_t length)
{
    enum { POPULATE_WRITE = 23 }; /* Linux refuses it before 5.14, which does no harm */
    uintptr_t at = (uintptr_t)memory, page = getpagesize();
    uintptr_t start = at & -page, middle = (at + length / 2) & -page;
    unsigned char resident;

    if (length >= WORTH_PREFAULTING && !mincore((void *)middle, 1, &resident) && !(resident & 1))
        madvise((void *)start, at + length - start, POPULATE_WRITE);
}

static void discard_slots(void *handle, void *memory, size_t length)
{
    struct soft_qp *qp = handle;

    engine_enter(qp->engine);
    if (!qp->claimed && cq_is_empty(qp->recv_cq))
        madvise(memory, length, MADV_DONTNEED);
    engine_leave(qp->engine);
}

static int arm(void *cq, bool for_loop)
{
    int doorbell = cq_doorbell(cq);

    return doorbell < 0 ? doorbell : for_loop ? soft_cq_arm(cq) : 0;
}

const void *soft_verbs_table(void)
{
    static const struct verbs table = {
        .post_send = post_send,
        .post_recv = soft_qp_post_slots,
        .poll = poll_queue,
        .transmit = transmit,
        .open_source = open_source,
        .open_window = open_window,
        .move = move,
        .revoke = soft_pd_revoke,
        .prefault = prefault,
        .discard_slots = discard_slots,
        .wait = cq_wait,
        .wake = soft_cq_wake,
        .doorbell = cq_doorbell,
        .descriptor = soft_cq_descriptor,
        .arm = arm,
        .attend = cq_attend,
        .hand_back = cq_hand_back,
    };

    return &table;
}

const void *soft_progress_table(void)
{
    static struct progress_calls table = {.renew_lease = progress_renew_lease,
                                          .remind = progress_remind,
                                          .give_way = progress_give_way,
                                          .notify = events_notify,
                                          .generation = &soft_generation};

    table.api = soft_api_table();
    return &table;
}
