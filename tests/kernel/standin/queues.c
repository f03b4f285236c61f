/* Posting to work queues, completing their requests, and flushing them. */
#include "standin.h"

enum { POST_COST = 500 };

static struct request *new_request(uint64_t wr_id, const struct ibv_sge *list, int sges,
                                   size_t inline_room)
{
    struct request *request = allocate(sizeof *request + sges * sizeof *list + inline_room);
    request->wr.wr_id = wr_id;
    request->wr.num_sge = sges;
    for (int index = 0; index < sges; index++) {
        request->sges[index] = list[index];
        request->length += list[index].length;
    }
    return request;
}

static enum ibv_wc_opcode completion_opcode(enum ibv_wr_opcode opcode)
{
    switch (opcode) {
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
        return IBV_WC_RDMA_WRITE;
    case IBV_WR_RDMA_READ:
        return IBV_WC_RDMA_READ;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
        return IBV_WC_COMP_SWAP;
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        return IBV_WC_FETCH_ADD;
    case IBV_WR_BIND_MW:
        return IBV_WC_BIND_MW;
    case IBV_WR_LOCAL_INV:
        return IBV_WC_LOCAL_INV;
    default:
        return IBV_WC_SEND;
    }
}

static void complete_send(struct queue_pair *qp, struct request *request, enum ibv_wc_status status,
                          enum announcement announcement)
{
    struct ibv_wc wc = {.wr_id = request->wr.wr_id,
                        .status = status,
                        .opcode = completion_opcode(request->wr.opcode),
                        .qp_num = qp->ibv.qp_num};
    bool signalled = status || qp->signals_all || request->wr.send_flags & IBV_SEND_SIGNALED;
    uint32_t units = qp->unsignalled_units + request->units;
    if (wc.opcode != IBV_WC_SEND && wc.opcode != IBV_WC_RDMA_WRITE)
        wc.byte_len = request->length;
    release(request);
    qp->unsignalled_units = signalled ? 0 : units;
    if (!signalled)
        return;
    land_before_completion(qp);
    complete(qp->ibv.send_cq, wc, &qp->used, units, announcement);
}

void finish_send(struct queue_pair *qp, enum ibv_wc_status status)
{
    qp->progress = 0;
    complete_send(qp, pop(&qp->sends), status, ORDINARY);
}

struct request *take_receive(struct queue_pair *qp)
{
    struct shared_queue *srq = (struct shared_queue *)qp->ibv.srq;
    if (!qp->landing)
        qp->landing = pop(srq ? &srq->queue.requests : &qp->receives.requests);
    if (srq && srq->queue.requests.length < srq->limit) {
        srq->limit = 0;
        raise_async_event(srq->ibv.context, IBV_EVENT_SRQ_LIMIT_REACHED, srq);
    }
    return qp->landing;
}

void finish_receive(struct queue_pair *qp, struct ibv_wc wc, enum announcement announcement)
{
    struct shared_queue *srq = (struct shared_queue *)qp->ibv.srq;
    wc.wr_id = qp->landing->wr.wr_id;
    wc.qp_num = qp->ibv.qp_num;
    release(qp->landing);
    qp->landing = NULL;
    land_before_completion(qp);
    complete(qp->ibv.recv_cq, wc, srq ? &srq->queue.used : &qp->receives.used, 1, announcement);
}

void flush_qp(struct queue_pair *qp)
{
    qp->flush_pending = false;
    while (qp->sends.first)
        finish_send(qp, IBV_WC_WR_FLUSH_ERR);
    while (qp->landing || (qp->landing = pop(&qp->receives.requests)))
        finish_receive(qp, (struct ibv_wc){.status = IBV_WC_WR_FLUSH_ERR}, ORDINARY);
}

static void enter_error_state(struct queue_pair *qp)
{
    if (qp->ibv.srq && qp->attr.qp_state != IBV_QPS_ERR)
        raise_async_event(qp->ibv.context, IBV_EVENT_QP_LAST_WQE_REACHED, qp);
    qp->attr.qp_state = IBV_QPS_ERR;
    abort_stream(qp);
}

void stop_qp(struct queue_pair *qp)
{
    enter_error_state(qp);
    flush_qp(qp);
}

void break_qp(struct queue_pair *qp, enum ibv_event_type event)
{
    if (qp->attr.qp_state == IBV_QPS_ERR)
        return;
    raise_async_event(qp->ibv.context, event, qp);
    enter_error_state(qp);
    if (!(qp->flush_pending = qp->profile->flushes_on_event))
        flush_qp(qp);
}

static int refusal(const struct queue_pair *qp)
{
    enum late_post habit = qp->profile->late_post;
    bool refuses = habit == REFUSED ? qp->attr.qp_state == IBV_QPS_ERR
                                    : habit == REFUSED_ONCE_SET && qp->ibv.state == IBV_QPS_ERR;
    return refuses ? qp->profile->late_error : 0;
}

/* Whether a request that a failed QP has taken will ever complete. */
static bool flushes_late_post(const struct queue_pair *qp, uint32_t used_before)
{
    if (qp->profile->late_post == FLUSHED_IF_IDLE)
        return qp->ibv.state == IBV_QPS_ERR && !used_before;
    return qp->profile->late_post != REFUSED_ONCE_SET;
}

static enum announcement late_announcement(const struct queue_pair *qp)
{
    return qp->profile->late_post == FLUSHED_QUIETLY ? QUIET : ORDINARY;
}

static bool has_opcode(const struct queue_pair *qp, enum ibv_wr_opcode opcode)
{
    const struct profile *profile = qp->profile;
    bool connected = qp->ibv.qp_type != IBV_QPT_UD, reliable = qp->ibv.qp_type == IBV_QPT_RC;
    switch (opcode) {
    case IBV_WR_SEND:
        return true;
    case IBV_WR_SEND_WITH_IMM:
        return profile->send_immediate;
    case IBV_WR_RDMA_WRITE:
        return connected;
    case IBV_WR_RDMA_WRITE_WITH_IMM:
        return connected && profile->write_immediate;
    case IBV_WR_RDMA_READ:
        return reliable;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        return reliable && profile->atomics;
    case IBV_WR_SEND_WITH_INV:
        return reliable && profile->invalidate;
    case IBV_WR_BIND_MW:
    case IBV_WR_LOCAL_INV:
        return connected && profile->windows;
    default:
        return false;
    }
}

static void note_request(const struct request *request)
{
    const struct ibv_send_wr *wr = &request->wr;
    struct ibv_sge first = wr->num_sge ? request->sges[0] : (struct ibv_sge){0};
    enum ibv_wc_opcode kind = completion_opcode(wr->opcode);
    world->counters.sends += kind == IBV_WC_SEND;
    world->counters.writes += kind == IBV_WC_RDMA_WRITE;
    world->counters.reads += kind == IBV_WC_RDMA_READ;
    uint64_t words[] = {world->counters.posts, wr->opcode, wr->send_flags,  first.addr,
                        request->length,       first.lkey, wr->wr.rdma.rkey};
    record("ibv_post_send", words, sizeof words);
}

static int add_send(struct queue_pair *qp, const struct ibv_send_wr *wr, uint32_t used_before)
{
    const struct profile *profile = qp->profile;
    bool reads = wr->opcode == IBV_WR_RDMA_READ;
    bool inlined = wr->send_flags & IBV_SEND_INLINE && !profile->ignores_inline && !reads;
    uint32_t most_sges = MIN(qp->attr.cap.max_send_sge, reads ? profile->read_sges : UINT32_MAX);
    if (qp->attr.qp_state < IBV_QPS_RTS || !has_opcode(qp, wr->opcode) ||
        (uint32_t)wr->num_sge > most_sges)
        return EINVAL;
    uint32_t inline_room = inlined ? qp->attr.cap.max_inline_data : 0;
    struct request *request = new_request(wr->wr_id, wr->sg_list, wr->num_sge, inline_room);
    request->wr = *wr;
    request->units = profile->units_of(wr->num_sge, inlined ? request->length : 0);
    if ((inlined && request->length > inline_room) || qp->used + request->units > qp->room) {
        release(request);
        return profile->full_error;
    }
    if (inlined) {
        char *end = request->inline_data = (char *)&request->sges[wr->num_sge];
        for (const struct ibv_sge *sge = wr->sg_list; sge < wr->sg_list + wr->num_sge; sge++)
            end = mempcpy(end, (void *)sge->addr, sge->length);
    }
    if (qp->ibv.qp_type == IBV_QPT_UD)
        request->path = ((struct address_handle *)wr->wr.ud.ah)->attr;
    if (wr->opcode == IBV_WR_BIND_MW) {
        request->wr.bind_mw.mw = (void *)(uintptr_t)wr->bind_mw.mw->rkey;
        request->wr.bind_mw.bind_info.mr = (void *)(uintptr_t)wr->bind_mw.bind_info.mr->lkey;
    }
    note_request(request);
    qp->used += request->units;
    if (qp->attr.qp_state != IBV_QPS_ERR || qp->flush_pending)
        push(&qp->sends, request);
    else if (flushes_late_post(qp, used_before))
        complete_send(qp, request, IBV_WC_WR_FLUSH_ERR, late_announcement(qp));
    else
        release(request);
    return 0;
}

int post_send(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    charge(POST_COST);
    LOCKED;
    struct queue_pair *qp = (struct queue_pair *)ibv;
    uint32_t used_before = qp->used;
    int error = refusal(qp);
    world->counters.posts++;
    while (wr && !error && !(error = add_send(qp, wr, used_before)))
        wr = wr->next;
    *bad = wr;
    schedule(qp);
    for (bool waiting; world->settings.keeps_up && run_adapter(&waiting);)
        continue;
    return error;
}

static int add_receive(const struct profile *profile, struct receive_queue *queue,
                       const struct ibv_recv_wr *wr)
{
    if ((uint32_t)wr->num_sge > queue->max_sge)
        return EINVAL;
    if (queue->used == queue->room)
        return profile->full_error;
    queue->used++;
    world->counters.receives++;
    push(&queue->requests, new_request(wr->wr_id, wr->sg_list, wr->num_sge, 0));
    return 0;
}

int post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    LOCKED;
    struct queue_pair *qp = (struct queue_pair *)ibv;
    uint32_t used_before = qp->receives.used;
    int error = qp->attr.qp_state == IBV_QPS_RESET ? EINVAL : refusal(qp);
    while (wr && !error && !(error = add_receive(qp->profile, &qp->receives, wr)))
        wr = wr->next;
    *bad = wr;
    if (qp->attr.qp_state != IBV_QPS_ERR || qp->flush_pending)
        return error;
    if (!flushes_late_post(qp, used_before))
        release_all(&qp->receives.requests);
    while ((qp->landing = pop(&qp->receives.requests)))
        finish_receive(qp, (struct ibv_wc){.status = IBV_WC_WR_FLUSH_ERR}, late_announcement(qp));
    return error;
}

int post_srq_recv(struct ibv_srq *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    LOCKED;
    struct receive_queue *queue = &((struct shared_queue *)ibv)->queue;
    int error = 0;
    while (wr && !(error = add_receive(profile_of(ibv->context), queue, wr)))
        wr = wr->next;
    *bad = wr;
    return error;
}
