/* The ways in which a connection ends. They are here because QPs and dead processes cause some. */
#include "standin.h"

enum { REJ_TIMEOUT = 4, REJ_CONSUMER = 28, SIDR_REJECT = 2, REJ_DATA = 148, SIDR_REP_DATA = 136 };

bool is_iwarp(const struct cm_id *id)
{
    return id->ibv.verbs && profile_of(id->ibv.verbs)->link == IWARP;
}

bool is_datagram(const struct cm_id *id)
{
    return id->ibv.qp_type == IBV_QPT_UD;
}

struct rdma_cm_event *raise_cm_event(struct cm_id *id, enum rdma_cm_event_type type, int status,
                                     const void *data, size_t length, size_t field)
{
    struct cm_event *event = allocate(sizeof *event);
    event->ibv = (struct rdma_cm_event){.id = &id->ibv, .event = type, .status = status};
    if (length)
        memcpy(event->data, data, length);
    if ((event->ibv.param.conn.private_data_len = is_iwarp(id) ? length : field))
        event->ibv.param.conn.private_data = event->data;
    deliver_mail(&((struct event_channel *)id->ibv.channel)->mailbox, event);
    return &event->ibv;
}

/* Ends both ids, and returns the peer if it is to be told. A child hears nothing until it accepts.
 */
static struct cm_id *part(struct cm_id *id)
{
    struct cm_id *peer = find_object(ID, id->peer);
    id->state = ENDED;
    if (!peer || peer->state == ENDED)
        return NULL;
    bool hears = peer->state != REQUEST_RECEIVED;
    peer->state = ENDED;
    return hears ? peer : NULL;
}

void reject_peer(struct cm_id *id, const void *data, size_t length)
{
    int reason = id->state == REQUEST_SENT ? REJ_TIMEOUT : REJ_CONSUMER;
    struct cm_id *peer = part(id);
    if (peer && is_datagram(peer))
        raise_cm_event(peer, RDMA_CM_EVENT_UNREACHABLE, SIDR_REJECT, data, length, SIDR_REP_DATA);
    else if (peer)
        raise_cm_event(peer, RDMA_CM_EVENT_REJECTED,
                       is_iwarp(peer) ? -profile_of(peer->ibv.verbs)->reject_error : reason, data,
                       length, REJ_DATA);
}

static struct queue_pair *release_qp(struct cm_id *id)
{
    struct queue_pair *qp = find_object(QP, id->ours.qp_num);
    if (qp)
        qp->id = 0;
    return qp;
}

static void close_stream(struct cm_id *id, bool abruptly)
{
    struct cm_id *ends[] = {id, part(id)};
    for (int end = 0; end < 2 && ends[end]; end++) {
        struct queue_pair *qp = release_qp(ends[end]);
        raise_cm_event(ends[end], RDMA_CM_EVENT_DISCONNECTED, abruptly && end ? -ECONNRESET : 0,
                       NULL, 0, 0);
        if (qp && qp->attr.qp_state != IBV_QPS_ERR && (end || !abruptly))
            stop_qp(qp);
    }
}

void abort_stream(struct queue_pair *qp)
{
    struct cm_id *id = find_object(ID, qp->id);
    if (id && id->state == CONNECTED)
        close_stream(id, true);
}

static void finish_disconnect(struct cm_id *id)
{
    if (id->state != DISCONNECT_RECEIVED)
        raise_cm_event(id, RDMA_CM_EVENT_DISCONNECTED, 0, NULL, 0, 0);
    raise_cm_event(id, RDMA_CM_EVENT_TIMEWAIT_EXIT, 0, NULL, 0, 0);
    id->state = ENDED;
}

void disconnect_id(struct cm_id *id)
{
    struct cm_id *peer = find_object(ID, id->peer);
    if (id->state == CONNECTED && is_iwarp(id)) {
        struct queue_pair *qp = find_object(QP, id->ours.qp_num);
        if (qp) /* What TCP has taken goes before the FIN. */
            land_flight(qp);
        if (id->state == CONNECTED)
            close_stream(id, false);
    } else if (id->state == CONNECTED && peer && peer->state == CONNECTED) {
        id->state = DISCONNECT_SENT;
        peer->state = DISCONNECT_RECEIVED;
        raise_cm_event(peer, RDMA_CM_EVENT_DISCONNECTED, 0, NULL, 0, 0);
    } else if (id->state == CONNECTED || id->state == DISCONNECT_RECEIVED) {
        finish_disconnect(id);
        if (peer && peer->state == DISCONNECT_SENT)
            finish_disconnect(peer);
    }
}

void abandon_id(struct cm_id *id)
{
    if (id->state >= REQUEST_SENT && id->state < CONNECTED)
        reject_peer(id, NULL, 0);
    else if (id->state == CONNECTED && is_iwarp(id))
        close_stream(id, true);
    else
        disconnect_id(id);
}
