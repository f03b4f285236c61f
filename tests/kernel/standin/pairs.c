/* Making, moving and destroying queue pairs, shared receive queues and address handles. */
#include "standin.h"

enum { QP_COST = MILLISECOND /* A guess. */ };

static int64_t receive_bytes(const struct receive_queue *queue)
{
    int64_t bytes = 64;
    while (bytes < queue->room * 16 * MAX(queue->max_sge, 1))
        bytes *= 2;
    return bytes;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
    ENTER(NULL);
    struct receive_queue queue = {.room = init->attr.max_wr, .max_sge = init->attr.max_sge};
    if (!profile_of(pd->context)->shared_queues)
        return errno = EOPNOTSUPP, NULL;
    if (pin(receive_bytes(&queue)))
        return NULL;
    struct shared_queue *srq = new_object(SRQ, sizeof *srq);
    srq->ibv = (struct ibv_srq){.context = pd->context, .srq_context = init->srq_context, .pd = pd};
    srq->queue = queue;
    header_of(pd)->users++;
    return &srq->ibv;
}

int ibv_modify_srq(struct ibv_srq *ibv, struct ibv_srq_attr *attr, int mask)
{
    ENTER(errno);
    struct shared_queue *srq = (struct shared_queue *)ibv;
    if (mask != IBV_SRQ_LIMIT || attr->srq_limit > srq->queue.room)
        return EINVAL;
    srq->limit = attr->srq_limit;
    return 0;
}

int ibv_destroy_srq(struct ibv_srq *ibv)
{
    ENTER(errno);
    struct shared_queue *srq = (struct shared_queue *)ibv;
    if (!header_of(srq)->users) {
        withdraw_async_events(ibv->context, srq);
        await_acknowledgement(&srq->unacknowledged_async);
        release_all(&srq->queue.requests);
        unpin(receive_bytes(&srq->queue));
        header_of(ibv->pd)->users--;
    }
    return destroy_object(srq);
}

static void count_user(const struct ibv_qp *qp, int change)
{
    header_of(qp->pd)->users += change;
    header_of(qp->send_cq)->users += change;
    header_of(qp->recv_cq)->users += change;
    if (qp->srq)
        header_of(qp->srq)->users += change;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
    charge(QP_COST);
    ENTER(NULL);
    const struct profile *profile = profile_of(pd->context);
    struct ibv_qp_cap cap = init->cap;
    record(__func__, &cap, sizeof cap);
    if (init->qp_type != IBV_QPT_RC && !(init->qp_type == IBV_QPT_UD && profile->datagrams) &&
        !(init->qp_type == IBV_QPT_UC && profile->unreliable))
        return errno = EOPNOTSUPP, NULL;
    if (cap.max_inline_data > profile->max_inline || cap.max_send_sge > profile->send_sges ||
        cap.max_recv_sge > profile->recv_sges ||
        MAX(cap.max_send_wr, cap.max_recv_wr) > profile->max_depth)
        return errno = EINVAL, NULL;
    struct geometry geometry = profile->size_send_queue(&cap);
    struct receive_queue receives = {.room = init->srq ? 0 : cap.max_recv_wr,
                                     .max_sge = cap.max_recv_sge};
    int64_t bytes = geometry.bytes + receive_bytes(&receives);
    if (!geometry.room)
        return errno = EINVAL, NULL;
    if (pin(bytes))
        return NULL;
    struct queue_pair *qp = new_object(QP, sizeof *qp);
    *qp = (struct queue_pair){.ibv = {.context = pd->context,
                                      .qp_context = init->qp_context,
                                      .pd = pd,
                                      .send_cq = init->send_cq,
                                      .recv_cq = init->recv_cq,
                                      .srq = init->srq,
                                      .qp_num = header_of(qp)->number,
                                      .qp_type = init->qp_type},
                              .attr.cap = init->cap = cap,
                              .profile = profile,
                              .signals_all = init->sq_sig_all,
                              .room = geometry.room,
                              .receives = receives,
                              .pinned = bytes,
                              .ece = {profile->vendor, OFFERED_ECE, 0}};
    count_user(&qp->ibv, 1);
    world->counters.queue_pairs++;
    return &qp->ibv;
}

/* Providers drop the completions of a QP that is reset or destroyed. */
static void empty_qp(struct queue_pair *qp)
{
    abort_stream(qp);
    drop_flight(qp);
    land_all_writes(qp->ibv.pd);
    discard_completions(qp->ibv.send_cq, qp->ibv.qp_num);
    discard_completions(qp->ibv.recv_cq, qp->ibv.qp_num);
    release_all(&qp->sends);
    release_all(&qp->receives.requests);
    release(qp->landing);
    qp->landing = NULL;
    qp->used = qp->unsignalled_units = qp->receives.used = qp->progress = 0;
    qp->attr.qp_state = IBV_QPS_RESET;
}

int ibv_destroy_qp(struct ibv_qp *ibv)
{
    ENTER(errno);
    struct queue_pair *qp = (struct queue_pair *)ibv;
    if (qp->groups)
        return EBUSY;
    empty_qp(qp);
    withdraw_async_events(ibv->context, qp);
    await_acknowledgement(&qp->unacknowledged_async);
    count_user(ibv, -1);
    unpin(qp->pinned);
    return destroy_object(qp);
}

/* Linux's table of transitions: the attributes that a step must have, and those that it may. */
static bool is_allowed(const struct queue_pair *qp, enum ibv_qp_state to, int mask)
{
    enum ibv_qp_state from = qp->attr.qp_state;
    bool datagrams = qp->ibv.qp_type == IBV_QPT_UD, reliable = qp->ibv.qp_type == IBV_QPT_RC;
    int access = datagrams ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS, needed = 0, optional = 0;
    if (to == IBV_QPS_INIT && from <= IBV_QPS_INIT) {
        optional = IBV_QP_PKEY_INDEX | IBV_QP_PORT | access;
        needed = from == IBV_QPS_RESET ? optional : 0;
    } else if (to == IBV_QPS_RTR && from == IBV_QPS_INIT) {
        optional = IBV_QP_PKEY_INDEX | access | (datagrams ? 0 : IBV_QP_ALT_PATH);
        needed = (datagrams ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
                 (reliable ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
    } else if (to == IBV_QPS_RTS && (from == IBV_QPS_RTR || from == IBV_QPS_RTS)) {
        optional = IBV_QP_CUR_STATE | access | (reliable ? IBV_QP_MIN_RNR_TIMER : 0);
        int retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        if (from == IBV_QPS_RTR)
            needed = IBV_QP_SQ_PSN | (reliable ? retries | IBV_QP_MAX_QP_RD_ATOMIC : 0);
    } else if (to != IBV_QPS_ERR && to != IBV_QPS_RESET) {
        return false;
    }
    return (mask & needed) == needed && !(mask & ~(needed | optional | IBV_QP_STATE));
}

int ibv_modify_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask)
{
    ENTER(errno);
    struct queue_pair *qp = (struct queue_pair *)ibv;
    enum ibv_qp_state to = mask & IBV_QP_STATE ? attr->qp_state : qp->attr.qp_state;
    bool iwarp = qp->profile->link == IWARP;
    record(__func__, attr, sizeof *attr);
    if ((!iwarp && !is_allowed(qp, to, mask)) ||
        (mask & IBV_QP_MAX_QP_RD_ATOMIC && attr->max_rd_atomic > qp->profile->reads_out) ||
        (mask & IBV_QP_MAX_DEST_RD_ATOMIC && attr->max_dest_rd_atomic > qp->profile->reads_in))
        return EINVAL;
    if (to == IBV_QPS_RTR && qp->profile->link == ROCE && world->settings.slow_neighbours)
        return world->settings.slow_neighbours--, ETIMEDOUT;
#define TAKE(bit, field) qp->attr.field = mask & bit ? attr->field : qp->attr.field
    TAKE(IBV_QP_ACCESS_FLAGS, qp_access_flags);
    TAKE(IBV_QP_QKEY, qkey);
    TAKE(IBV_QP_DEST_QPN, dest_qp_num);
    TAKE(IBV_QP_RQ_PSN, rq_psn);
    TAKE(IBV_QP_SQ_PSN, sq_psn);
    TAKE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic);
    TAKE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
    TAKE(IBV_QP_RNR_RETRY, rnr_retry);
    ibv->state = to;
    if (to == IBV_QPS_ERR)
        stop_qp(qp);
    else if (to == IBV_QPS_RESET)
        empty_qp(qp);
    else if (!iwarp || !qp->id) /* Only its connection moves a connected iWARP QP. */
        qp->attr.qp_state = to;
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int, struct ibv_qp_init_attr *init)
{
    ENTER(errno);
    *attr = ((struct queue_pair *)qp)->attr;
    init->cap = attr->cap;
    return 0;
}

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    ENTER(errno);
    if (!profile_of(qp->context)->ece)
        return errno = EOPNOTSUPP;
    *ece = ((struct queue_pair *)qp)->ece;
    if (world->settings.firmware_lacks_ece)
        ece->options = 0;
    return 0;
}

/* The QP keeps the options that both it and the caller have, and says which those are. */
int ibv_set_ece(struct ibv_qp *ibv, struct ibv_ece *ece)
{
    ENTER(errno);
    struct queue_pair *qp = (struct queue_pair *)ibv;
    if (!qp->profile->ece || !ece->vendor_id || world->settings.firmware_lacks_ece)
        return errno = EOPNOTSUPP;
    if (ece->comp_mask || ece->vendor_id != qp->ece.vendor_id || ibv->state > IBV_QPS_INIT)
        return errno = EINVAL;
    ece->options = qp->ece.options &= ece->options;
    record(__func__, (uint64_t[]){ibv->qp_num, ece->options}, 16);
    return 0;
}

int ibv_attach_mcast(struct ibv_qp *ibv, const union ibv_gid *gid, uint16_t)
{
    ENTER(errno);
    struct queue_pair *qp = (struct queue_pair *)ibv;
    if (!qp->profile->multicast || qp->groups == sizeof qp->group / sizeof *gid)
        return EINVAL;
    qp->group[qp->groups++] = *gid;
    return 0;
}

int ibv_detach_mcast(struct ibv_qp *ibv, const union ibv_gid *gid, uint16_t)
{
    ENTER(errno);
    struct queue_pair *qp = (struct queue_pair *)ibv;
    for (uint32_t index = 0; index < qp->groups; index++) {
        if (!memcmp(&qp->group[index], gid, sizeof *gid)) {
            qp->group[index] = qp->group[--qp->groups];
            return 0;
        }
    }
    return EINVAL;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    ENTER(NULL);
    if (!attr->port_num || (profile_of(pd->context)->link == ROCE && !attr->is_global))
        return errno = EINVAL, NULL;
    struct address_handle *ah = new_object(AH, sizeof *ah);
    *ah = (struct address_handle){{.context = pd->context, .pd = pd}, *attr};
    header_of(pd)->users++;
    return &ah->ibv;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    ENTER(errno);
    header_of(ah->pd)->users--;
    return destroy_object(ah);
}

int ibv_init_ah_from_wc(struct ibv_context *, uint8_t port, struct ibv_wc *wc, struct ibv_grh *grh,
                        struct ibv_ah_attr *attr)
{
    *attr = (struct ibv_ah_attr){.dlid = wc->slid, .sl = wc->sl, .port_num = port};
    if ((attr->is_global = wc->wc_flags & IBV_WC_GRH))
        attr->grh.dgid = grh->sgid;
    return 0;
}
