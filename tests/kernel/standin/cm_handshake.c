/* librdmacm: connecting and accepting, for ids whose QP the caller moves itself. */
#include "standin.h"

enum { IP_HEADER = 36, REQ_DATA = 92, REP_DATA = 196, SIDR_REQ_DATA = 216, SIDR_REP_DATA = 136 };
enum { REJ_NO_LISTENER = 8, SIDR_NO_LISTENER = 1, MPA_DATA = 251 };

static int invalid(void)
{
    return errno = EINVAL, -1;
}

static bool fits_device(const struct cm_id *id, const struct rdma_conn_param *param)
{
    const struct profile *profile = profile_of(id->ibv.verbs);
    return is_datagram(id) || (param->responder_resources <= profile->reads_in &&
                               param->initiator_depth <= profile->reads_out &&
                               (!is_iwarp(id) || find_object(QP, param->qp_num)));
}

static size_t request_field(const struct cm_id *id)
{
    size_t header = id->ibv.route.addr.src_addr.sa_family == AF_IB ? 0 : IP_HEADER;
    return is_iwarp(id) ? MPA_DATA : (is_datagram(id) ? SIDR_REQ_DATA : REQ_DATA) - header;
}

/* An event shows the sender's depths from the receiver's viewpoint. */
static void pass_on(const struct cm_id *from, struct cm_id *to, struct rdma_cm_event *event)
{
    to->remote_qp_num = from->ours.qp_num;
    to->remote_psn = from->psn;
    to->remote_ece = from->local_ece;
    to->ours.rnr_retry_count = from->ours.rnr_retry_count;
    to->ours.responder_resources = from->ours.initiator_depth;
    to->ours.initiator_depth = from->ours.responder_resources;
    if (is_datagram(to))
        return;
    struct rdma_conn_param *param = &event->param.conn;
    param->responder_resources = to->ours.responder_resources;
    param->initiator_depth = to->ours.initiator_depth;
    if (!is_iwarp(to)) {
        param->qp_num = from->ours.qp_num;
        param->retry_count = from->ours.retry_count;
        param->rnr_retry_count = from->ours.rnr_retry_count;
        param->flow_control = from->ours.flow_control;
        param->srq = from->ours.srq;
    }
}

static void refuse_request(struct cm_id *id)
{
    id->state = ENDED;
    if (!world->settings.peer_answers)
        raise_cm_event(id, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT, NULL, 0, 0);
    else if (is_datagram(id))
        raise_cm_event(id, RDMA_CM_EVENT_UNREACHABLE, SIDR_NO_LISTENER, NULL, 0, 0);
    else
        raise_cm_event(id, RDMA_CM_EVENT_REJECTED,
                       is_iwarp(id) ? -profile_of(id->ibv.verbs)->closed_port_error
                                    : REJ_NO_LISTENER,
                       NULL, 0, 0);
}

static struct cm_id *new_child(struct cm_id *listener, struct cm_id *client)
{
    struct cm_id *child = new_id(listener->ibv.channel, listener->ibv.ps);
    struct ibv_sa_path_rec path = client->path;
    child->ibv.route.addr.src_storage = client->ibv.route.addr.dst_storage;
    child->ibv.route.addr.dst_storage = client->ibv.route.addr.src_storage;
    if (attach_to_device(child))
        violation("a request arrived for an address that no device has");
    path.sgid = client->path.dgid;
    path.dgid = child->ibv.route.addr.addr.ibaddr.dgid = client->path.sgid;
    if (!is_iwarp(child))
        set_path(child, path);
    child->state = REQUEST_RECEIVED;
    child->peer = header_of(client)->number;
    client->peer = header_of(child)->number;
    return child;
}

int rdma_connect(struct rdma_cm_id *ibv, struct rdma_conn_param *param)
{
    ENTER(-1);
    struct cm_id *id = (struct cm_id *)ibv;
    if (!id->has_route || id->state != IDLE || !fits_device(id, param) ||
        param->private_data_len > request_field(id))
        return invalid();
    record(__func__, param->private_data, param->private_data_len);
    bury_the_dead();
    id->ours = *param;
    id->state = REQUEST_SENT;
    struct cm_id *listener = find_listener(id);
    if (!listener || !world->settings.peer_answers) {
        refuse_request(id);
        return 0;
    }
    struct cm_id *child = new_child(listener, id);
    struct rdma_cm_event *event =
        raise_cm_event(child, RDMA_CM_EVENT_CONNECT_REQUEST, 0, param->private_data,
                       param->private_data_len, request_field(id));
    event->listen_id = &listener->ibv;
    pass_on(id, child, event);
    const struct profile *profile = profile_of(child->ibv.verbs);
    if (profile->hides_request_depths) {
        event->param.conn.initiator_depth = MIN(profile->reads_in, child->ours.responder_resources);
        event->param.conn.responder_resources = 0;
    } else if (profile->exchanges_no_depths) {
        event->param.conn.initiator_depth = profile->reads_in;
        event->param.conn.responder_resources = profile->reads_out;
    }
    return 0;
}

/* The driver moves an iWARP QP itself. */
static void start_stream(struct cm_id *id, struct cm_id *peer, const struct rdma_conn_param *reply)
{
    struct queue_pair *qp = find_object(QP, id->ours.qp_num);
    bool active = id->state == REQUEST_SENT;
    uint8_t in = id->ours.responder_resources, out = id->ours.initiator_depth;
    qp->id = header_of(id)->number;
    qp->attr.qp_state = IBV_QPS_RTS;
    qp->attr.dest_qp_num = peer->ours.qp_num;
    qp->attr.max_dest_rd_atomic = in;
    qp->attr.max_rd_atomic = out;
    qp->awaits_first_message = !active && !qp->profile->ready_to_receive;
    id->state = CONNECTED;
    struct rdma_conn_param *param =
        &raise_cm_event(id, RDMA_CM_EVENT_ESTABLISHED, 0, reply->private_data,
                        active ? reply->private_data_len : 0, 0)
             ->param.conn;
    param->initiator_depth = qp->profile->swaps_established_depths ? out : in;
    param->responder_resources = qp->profile->swaps_established_depths ? in : out;
}

static bool can_start(const struct cm_id *id)
{
    struct queue_pair *qp = find_object(QP, id->ours.qp_num);
    return qp && qp->attr.qp_state != IBV_QPS_ERR;
}

static int accept_stream(struct cm_id *id, struct cm_id *peer, const struct rdma_conn_param *param)
{
    id->ours.qp_num = param->qp_num;
    if (!can_start(id) || !can_start(peer)) {
        reject_peer(id, NULL, 0);
        return errno = ECONNRESET, -1;
    }
    if (!profile_of(id->ibv.verbs)->ignores_accepted_depths) {
        id->ours.responder_resources = param->responder_resources;
        id->ours.initiator_depth = MIN(param->initiator_depth, peer->ours.responder_resources);
    }
    peer->ours.initiator_depth = MIN(peer->ours.initiator_depth, id->ours.responder_resources);
    start_stream(id, peer, param);
    start_stream(peer, id, param);
    world_leave(NULL);
    obey_script("the end of rdma_accept"); /* The peer may be sending already. */
    world_enter();
    return 0;
}

int rdma_accept(struct rdma_cm_id *ibv, struct rdma_conn_param *param)
{
    ENTER(-1);
    struct cm_id *id = (struct cm_id *)ibv, *peer = find_object(ID, id->peer);
    size_t field = is_iwarp(id) ? MPA_DATA : is_datagram(id) ? SIDR_REP_DATA : REP_DATA;
    if (id->state != REQUEST_RECEIVED)
        return errno = is_iwarp(id) ? ECONNRESET : EINVAL, -1;
    if (!fits_device(id, param) || param->private_data_len > field)
        return invalid();
    if (is_iwarp(id))
        return accept_stream(id, peer, param);
    uint8_t rnr_retries = id->ours.rnr_retry_count; /* Each side sets the other's. */
    id->ours = *param;
    struct rdma_cm_event *event = raise_cm_event(
        peer, is_datagram(id) ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_RESPONSE, 0,
        param->private_data, param->private_data_len, field);
    pass_on(id, peer, event);
    id->ours.rnr_retry_count = rnr_retries;
    id->state = is_datagram(id) ? ENDED : REPLY_SENT;
    peer->state = is_datagram(id) ? ENDED : REPLY_RECEIVED;
    if (is_datagram(id)) {
        describe_path(peer, &event->param.ud.ah_attr);
        event->param.ud.qp_num = param->qp_num;
        event->param.ud.qkey = RDMA_UDP_QKEY;
    }
    return 0;
}

int rdma_establish(struct rdma_cm_id *ibv)
{
    ENTER(-1);
    struct cm_id *id = (struct cm_id *)ibv, *peer = find_object(ID, id->peer);
    if (id->state != REPLY_RECEIVED)
        return invalid();
    id->state = CONNECTED;
    if (peer && peer->state == REPLY_SENT) {
        peer->state = CONNECTED;
        raise_cm_event(peer, RDMA_CM_EVENT_ESTABLISHED, 0, NULL, 0, 0);
    }
    return 0;
}

int rdma_notify(struct rdma_cm_id *ibv, enum ibv_event_type event)
{
    ENTER(-1);
    struct cm_id *id = (struct cm_id *)ibv;
    if (event != IBV_EVENT_COMM_EST || id->state != REPLY_SENT)
        return errno = id->state == CONNECTED ? EISCONN : EINVAL, -1;
    id->state = CONNECTED;
    raise_cm_event(id, RDMA_CM_EVENT_ESTABLISHED, 0, NULL, 0, 0);
    return 0;
}

int rdma_reject(struct rdma_cm_id *ibv, const void *data, uint8_t length)
{
    ENTER(-1);
    struct cm_id *id = (struct cm_id *)ibv;
    if (is_iwarp(id) && id->state != REQUEST_RECEIVED && id->state != ENDED)
        violation("an iWARP id that holds no request was rejected");
    if (id->state < REQUEST_SENT || id->state >= CONNECTED)
        return invalid();
    reject_peer(id, data, length);
    return 0;
}

int rdma_disconnect(struct rdma_cm_id *id)
{
    ENTER(-1);
    disconnect_id((struct cm_id *)id);
    return 0;
}

int rdma_set_local_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
    ENTER(-1);
    if (!ece->vendor_id || ece->comp_mask)
        return invalid();
    ((struct cm_id *)id)->local_ece = *ece;
    return 0;
}

int rdma_get_remote_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
    ENTER(-1);
    *ece = ((struct cm_id *)id)->remote_ece;
    return 0;
}

int rdma_init_qp_attr(struct rdma_cm_id *ibv, struct ibv_qp_attr *attr, int *mask)
{
    ENTER(-1);
    struct cm_id *id = (struct cm_id *)ibv;
    enum ibv_qp_state state = attr->qp_state;
    bool knows_peer = id->remote_psn && id->state != ENDED;
    unsigned reads = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    if (!ibv->verbs || (!is_iwarp(id) && !is_datagram(id) && state != IBV_QPS_INIT && !knows_peer))
        return invalid();
    *attr = (struct ibv_qp_attr){.qp_state = state, .port_num = ibv->port_num};
    if (is_iwarp(id)) {
        attr->qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
        *mask = IBV_QP_PORT | (state == IBV_QPS_RTS ? 0 : IBV_QP_STATE | IBV_QP_ACCESS_FLAGS);
    } else if (is_datagram(id)) {
        attr->qkey = RDMA_UDP_QKEY;
        *mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
    } else if (state == IBV_QPS_INIT) {
        if (knows_peer)
            attr->qp_access_flags =
                IBV_ACCESS_REMOTE_WRITE | (id->ours.responder_resources ? reads : 0);
        *mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    } else if (state == IBV_QPS_RTR) {
        describe_path(id, &attr->ah_attr);
        attr->path_mtu = id->path.mtu;
        attr->dest_qp_num = id->remote_qp_num;
        attr->rq_psn = id->remote_psn;
        attr->max_dest_rd_atomic = id->ours.responder_resources;
        *mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    } else {
        attr->sq_psn = id->psn;
        attr->timeout = id->has_ack_timeout ? id->ack_timeout : id->path.packet_life_time + 1;
        attr->retry_cnt = 7;
        attr->rnr_retry = id->ours.rnr_retry_count;
        attr->max_rd_atomic = id->ours.initiator_depth;
        *mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    }
    return 0;
}
