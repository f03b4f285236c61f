/* Completion queues and their channels. A queue's slots are freed only by polling. */
#include "standin.h"

#include <stddef.h>

enum { ENTRY_BYTES = 64 };

struct entry {
    struct node node;
    struct ibv_wc wc;
    uint32_t *used, units;
};

struct notice {
    struct node node;
    struct completion_queue *cq;
};

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    ENTER(NULL);
    struct comp_channel *channel = new_object(COMP_CHANNEL, sizeof *channel);
    open_mailbox(&channel->mailbox);
    channel->ibv = (struct ibv_comp_channel){.context = context, .fd = channel->mailbox.fd};
    if (channel->ibv.fd >= 0)
        return &channel->ibv;
    destroy_object(channel);
    return NULL;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    ENTER(errno);
    if (!header_of(channel)->users)
        close_mailbox(&((struct comp_channel *)channel)->mailbox);
    return destroy_object(channel);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *cq_context,
                             struct ibv_comp_channel *channel, int vector)
{
    ENTER(NULL);
    if (depth < 1 || vector < 0 || vector >= VECTORS)
        return errno = EINVAL, NULL;
    if (vector && world->settings.one_interrupt)
        return errno = ENOSPC, NULL;
    depth = profile_of(context)->size_cq(depth);
    if (pin(depth * ENTRY_BYTES))
        return NULL;
    struct completion_queue *cq = new_object(CQ, sizeof *cq);
    cq->ibv = (struct ibv_cq){
        .context = context, .channel = channel, .cq_context = cq_context, .cqe = depth};
    if (channel)
        header_of(channel)->users++;
    record(__func__, (uint64_t[]){depth, vector}, 16);
    return &cq->ibv;
}

int ibv_destroy_cq(struct ibv_cq *ibv)
{
    ENTER(errno);
    struct completion_queue *cq = (struct completion_queue *)ibv;
    struct comp_channel *channel = (struct comp_channel *)ibv->channel;
    if (header_of(cq)->users)
        return destroy_object(cq);
    withdraw_async_events(ibv->context, cq);
    if (channel) {
        withdraw_mail(&channel->mailbox, offsetof(struct notice, cq), cq);
        header_of(channel)->users--;
    }
    await_acknowledgement(&cq->unacknowledged_async);
    await_acknowledgement(&cq->unacknowledged_events);
    release_all(&cq->entries);
    unpin(ibv->cqe * ENTRY_BYTES);
    return destroy_object(cq);
}

static void overrun(struct completion_queue *cq)
{
    cq->overrun = true;
    raise_async_event(cq->ibv.context, IBV_EVENT_CQ_ERR, cq);
    FOR_EACH (struct queue_pair, qp, QP)
        if (qp->ibv.send_cq == &cq->ibv || qp->ibv.recv_cq == &cq->ibv)
            break_qp(qp, IBV_EVENT_QP_FATAL);
}

void complete(struct ibv_cq *ibv, struct ibv_wc wc, uint32_t *used, uint32_t units,
              enum announcement announcement)
{
    struct completion_queue *cq = (struct completion_queue *)ibv;
    if (!cq->overrun && cq->entries.length == (uint32_t)ibv->cqe)
        overrun(cq);
    if (cq->overrun)
        return;
    struct entry *entry = allocate(sizeof *entry);
    *entry = (struct entry){.wc = wc, .used = used, .units = units};
    if (wc.status) {
        memset(&entry->wc, 0xA5, sizeof wc);
        entry->wc.wr_id = wc.wr_id;
        entry->wc.status = wc.status;
        entry->wc.qp_num = wc.qp_num;
    }
    push(&cq->entries, entry);
    bool urgent = announcement == SOLICITED || wc.status;
    if (announcement == QUIET || cq->arming < (urgent ? ARMED_FOR_SOLICITED : ARMED))
        return;
    cq->arming = UNARMED;
    struct notice *notice = allocate(sizeof *notice);
    notice->cq = cq;
    deliver_mail(&((struct comp_channel *)ibv->channel)->mailbox, notice);
}

void discard_completions(struct ibv_cq *cq, uint32_t qp_num)
{
    struct fifo *entries = &((struct completion_queue *)cq)->entries;
    for (uint32_t left = entries->length; left--;) {
        struct entry *entry = pop(entries);
        if (entry->wc.qp_num == qp_num) {
            *entry->used -= entry->units;
            release(entry);
        } else {
            push(entries, entry);
        }
    }
}

int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *out)
{
    LOCKED;
    struct fifo *entries = &((struct completion_queue *)cq)->entries;
    bool waiting;
    int count = 0;
    if (!entries->first) /* A caller that spins must not keep its adapter from the core. */
        run_adapter(&waiting);
    while (count < most && entries->first) {
        struct entry *entry = pop(entries);
        out[count++] = entry->wc;
        *entry->used -= entry->units;
        release(entry);
    }
    return count;
}

int req_notify_cq(struct ibv_cq *ibv, int solicited_only)
{
    LOCKED;
    struct completion_queue *cq = (struct completion_queue *)ibv;
    if (solicited_only && profile_of(ibv->context)->lacks_solicited)
        return -EOPNOTSUPP;
    unsigned wanted = solicited_only ? ARMED_FOR_SOLICITED : ARMED;
    if (!profile_of(ibv->context)->remembers_arming || wanted > cq->believed_arming)
        cq->believed_arming = cq->arming = MAX(wanted, cq->arming);
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
    ENTER(-1);
    struct notice *notice = take_mail(&((struct comp_channel *)channel)->mailbox);
    if (!notice)
        return -1;
    notice->cq->unacknowledged_events++;
    notice->cq->believed_arming = UNARMED;
    *cq = &notice->cq->ibv;
    *cq_context = notice->cq->ibv.cq_context;
    release(notice);
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
    LOCKED;
    ((struct completion_queue *)cq)->unacknowledged_events -= count;
}
