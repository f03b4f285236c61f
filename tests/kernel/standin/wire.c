/* The adapter at work: it carries out each send queue in order, a piece at a time.
 *
 * A SEND or WRITE is fetched in one step and placed in a later one. InfiniBand and RoCE complete it
 * once it is placed. iWARP completes it once it is fetched, so it can still be lost after that.
 */
#include "standin.h"

enum { PIECE = (256 << 10) - 16, GRH = 40, DATAGRAM_MTU = 2048, ENDLESS_RNR_RETRIES = 7 };
/* How long a requester tries. A peer that is not ready yet gets longer, for a loaded machine. */
static const int64_t RETRY_TIME = 100 * MILLISECOND, START_TIME = INT64_C(20000) * MILLISECOND;

enum outcome { IDLE_NOW, MOVED, WAITING };

static uint32_t scheduled[SLOTS], scheduled_count;

void schedule(struct queue_pair *qp)
{
    if (!qp->scheduled && scheduled_count < SLOTS)
        scheduled[scheduled_count++] = qp->ibv.qp_num;
    qp->scheduled = true;
    kick(this_process);
}

void forget_schedule(void)
{
    scheduled_count = 0;
}

void drop_flight(struct queue_pair *qp)
{
    release(qp->flight.request);
    release(qp->flight.data);
    qp->flight = (struct flight){0};
}

static bool on_iwarp(const struct queue_pair *qp)
{
    return qp->profile->link == IWARP;
}

static bool is_write(const struct ibv_send_wr *wr)
{
    return wr->opcode == IBV_WR_RDMA_WRITE || wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static bool is_read_like(const struct ibv_send_wr *wr)
{
    return wr->opcode == IBV_WR_RDMA_READ || wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ||
           wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

static bool move_list(struct queue_pair *qp, const struct request *request, uint64_t offset,
                      char *data, uint64_t length, unsigned access)
{
    for (const struct ibv_sge *sge = request->sges; length; sge++) {
        if (offset >= sge->length) {
            offset -= sge->length;
            continue;
        }
        uint64_t part = MIN(length, sge->length - offset);
        struct spot spot = local_range(qp, sge->lkey, sge->addr, sge->length, access);
        spot.host = spot.host ? spot.host + offset : NULL;
        if (!move(qp, spot, data, part, access))
            return false;
        data += part;
        length -= part;
        offset = 0;
    }
    return true;
}

static enum outcome fail(struct queue_pair *qp, enum ibv_wc_status status)
{
    if (qp->sends.first)
        finish_send(qp, status);
    stop_qp(qp);
    return MOVED;
}

/* The responder refuses. With no event, its own error is in a completion. */
static enum outcome refuse(struct queue_pair *qp, struct queue_pair *peer,
                           enum ibv_wc_status status, int event)
{
    bool answered = qp->ibv.qp_type == IBV_QPT_RC;
    if (qp->ibv.qp_type == IBV_QPT_UC && event) /* It drops the message, and carries on. */
        return MOVED;
    if (answered && !(on_iwarp(qp) && qp->flight.request))
        fail(qp, status);
    if (event && peer->attr.qp_state != IBV_QPS_ERR)
        break_qp(peer, event);
    else if (event)
        raise_async_event(peer->ibv.context, event, peer);
    else
        stop_qp(peer);
    return MOVED;
}

static enum outcome retry(struct queue_pair *qp, int64_t patience, enum ibv_wc_status status)
{
    if (!qp->stuck_since)
        qp->stuck_since = now();
    return now() - qp->stuck_since > patience ? fail(qp, status) : WAITING;
}

static bool is_receiving(const struct queue_pair *qp)
{
    return qp->attr.qp_state == IBV_QPS_RTR || qp->attr.qp_state == IBV_QPS_RTS;
}

/* The QP that hears this one. If there is none, `*outcome` says what became of the request. */
static struct queue_pair *reach_peer(struct queue_pair *qp, enum outcome *outcome)
{
    struct queue_pair *peer = find_object(QP, qp->attr.dest_qp_num);
    if (peer && is_receiving(peer) && peer->attr.dest_qp_num == qp->ibv.qp_num &&
        peer->attr.rq_psn == qp->attr.sq_psn && peer->ibv.qp_type == qp->ibv.qp_type) {
        if (peer->attr.qp_state == IBV_QPS_RTR && !peer->told_established)
            raise_async_event(peer->ibv.context, IBV_EVENT_COMM_EST, peer);
        peer->told_established = true;
        peer->awaits_first_message = false;
        return peer;
    }
    bool starting = peer && peer->attr.qp_state == IBV_QPS_INIT;
    *outcome = qp->ibv.qp_type == IBV_QPT_UC
                   ? MOVED
                   : retry(qp, starting ? START_TIME : RETRY_TIME, IBV_WC_RETRY_EXC_ERR);
    return NULL;
}

/* Only iWARP looks at the key of an empty READ or WRITE, and only to refuse zero. */
static bool may_touch(struct queue_pair *peer, uint32_t key, uint64_t address, uint64_t length,
                      unsigned access)
{
    if (!on_iwarp(peer) && !(peer->attr.qp_access_flags & access))
        return false;
    return length ? remote_range(peer, key, address, length, access).host != NULL
                  : key || !on_iwarp(peer);
}

static void announce_arrival(struct queue_pair *peer, const struct request *request,
                             struct ibv_wc wc)
{
    const struct ibv_send_wr *wr = &request->wr;
    wc.opcode = is_write(wr) ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV;
    wc.byte_len += request->length;
    wc.imm_data = 0xA5A5A5A5;
    if (wr->opcode != IBV_WR_SEND) {
        wc.wc_flags |= wr->opcode == IBV_WR_SEND_WITH_INV ? IBV_WC_WITH_INV : IBV_WC_WITH_IMM;
        wc.imm_data = wr->imm_data;
    }
    finish_receive(peer, wc, wr->send_flags & IBV_SEND_SOLICITED ? SOLICITED : ORDINARY);
}

static enum outcome lack_receive(struct queue_pair *qp, struct queue_pair *peer)
{
    world->counters.receiver_not_ready += !qp->flight.found_no_receive;
    qp->flight.found_no_receive = true;
    if (qp->ibv.qp_type == IBV_QPT_UC || on_iwarp(qp))
        return refuse(qp, peer, IBV_WC_REM_OP_ERR, IBV_EVENT_QP_FATAL);
    if (qp->attr.rnr_retry == ENDLESS_RNR_RETRIES)
        return WAITING;
    return retry(qp, qp->attr.rnr_retry * MILLISECOND, IBV_WC_RNR_RETRY_EXC_ERR);
}

static enum outcome fail_receive(struct queue_pair *qp, struct queue_pair *peer,
                                 enum ibv_wc_status theirs, enum ibv_wc_status ours)
{
    finish_receive(peer, (struct ibv_wc){.status = theirs}, ORDINARY);
    return refuse(qp, peer, ours, 0);
}

static enum outcome place(struct queue_pair *qp)
{
    enum outcome outcome;
    struct flight *flight = &qp->flight;
    struct request *request = flight->request;
    struct ibv_send_wr *wr = &request->wr;
    bool last = flight->offset + flight->length == request->length;
    bool consumes = !is_write(wr) || (last && wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM);
    struct queue_pair *peer = reach_peer(qp, &outcome);
    if (!peer)
        return outcome;
    if (consumes && !take_receive(peer))
        return lack_receive(qp, peer);
    if (is_write(wr)) {
        uint32_t key = wr->wr.rdma.rkey;
        uint64_t address = wr->wr.rdma.remote_addr;
        if (!may_touch(peer, key, address, request->length, IBV_ACCESS_REMOTE_WRITE))
            return refuse(qp, peer, IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR);
        if (flight->length)
            move(peer, remote_range(peer, key, address + flight->offset, flight->length, 0),
                 flight->data, flight->length, true);
    } else if (request->length > peer->landing->length) {
        return fail_receive(qp, peer, IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR);
    } else if (!move_list(peer, peer->landing, flight->offset, flight->data, flight->length,
                          IBV_ACCESS_LOCAL_WRITE)) {
        return fail_receive(qp, peer, IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR);
    } else if (last && wr->opcode == IBV_WR_SEND_WITH_INV &&
               !invalidate_window(peer, wr->invalidate_rkey)) {
        return refuse(qp, peer, IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR);
    }
    if (last && consumes)
        announce_arrival(peer, request, (struct ibv_wc){0});
    return MOVED;
}

static enum outcome land(struct queue_pair *qp)
{
    enum outcome outcome = place(qp);
    if (outcome == WAITING)
        return outcome;
    bool last = qp->flight.offset + qp->flight.length == qp->flight.request->length;
    drop_flight(qp);
    if (last && !on_iwarp(qp) && qp->attr.qp_state == IBV_QPS_RTS)
        finish_send(qp, IBV_WC_SUCCESS);
    return outcome;
}

void land_flight(struct queue_pair *qp)
{
    if (qp->flight.request && qp->attr.qp_state == IBV_QPS_RTS)
        land(qp);
}

static bool fetch(struct queue_pair *qp, struct request *request, char *data, uint64_t length)
{
    if (!request->inline_data)
        return move_list(qp, request, qp->progress, data, length, 0);
    count_bytes(0, length);
    memcpy(data, request->inline_data, length);
    return true;
}

static enum outcome launch(struct queue_pair *qp, struct request *request)
{
    uint64_t length = MIN(PIECE, request->length - qp->progress);
    char *data = allocate(length);
    if (!fetch(qp, request, data, length)) {
        release(data);
        return fail(qp, IBV_WC_LOC_PROT_ERR);
    }
    struct request *copy = memcpy(allocate(sizeof *copy), request, sizeof *copy);
    qp->flight = (struct flight){copy, data, qp->progress, length, false};
    qp->progress += length;
    if (on_iwarp(qp) && qp->progress == request->length)
        finish_send(qp, IBV_WC_SUCCESS);
    return MOVED;
}

/* How many READs and atomics a real adapter would now have on the wire. */
static unsigned reads_under_way(const struct queue_pair *qp)
{
    unsigned count = 0;
    for (struct node *node = qp->sends.first; node && count < qp->attr.max_rd_atomic;
         node = node->next)
        count += is_read_like(&((struct request *)node)->wr);
    return count;
}

static enum outcome read_piece(struct queue_pair *qp, struct queue_pair *peer,
                               struct request *request)
{
    static char data[PIECE];
    uint32_t key = request->wr.wr.rdma.rkey;
    uint64_t address = request->wr.wr.rdma.remote_addr;
    uint64_t length = MIN(PIECE, request->length - qp->progress);
    /* iWARP's response is a write to the key that the request has carried to the peer. */
    unsigned sink = on_iwarp(qp) ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_LOCAL_WRITE;
    if (!may_touch(peer, key, address, request->length, IBV_ACCESS_REMOTE_READ))
        return refuse(qp, peer, IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR);
    if (on_iwarp(qp) && request->wr.num_sge && !request->sges[0].lkey)
        return fail(qp, IBV_WC_LOC_PROT_ERR);
    for (int index = 0; on_iwarp(qp) && index < request->wr.num_sge; index++)
        disclose_key(request->sges[index].lkey);
    if (length && !move(peer, remote_range(peer, key, address + qp->progress, length, 0), data,
                        length, false))
        return fail(qp, IBV_WC_RETRY_EXC_ERR);
    if (!move_list(qp, request, qp->progress, data, length, sink))
        return fail(qp, IBV_WC_LOC_PROT_ERR);
    if ((qp->progress += length) == request->length)
        finish_send(qp, IBV_WC_SUCCESS);
    return MOVED;
}

static enum outcome do_atomic(struct queue_pair *qp, struct queue_pair *peer,
                              struct request *request)
{
    __auto_type atomic = &request->wr.wr.atomic;
    uint64_t old = 0, new;
    if (request->length != sizeof old)
        return fail(qp, IBV_WC_LOC_LEN_ERR);
    if (atomic->remote_addr % sizeof old)
        return refuse(qp, peer, IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR);
    if (!may_touch(peer, atomic->rkey, atomic->remote_addr, sizeof old, IBV_ACCESS_REMOTE_ATOMIC))
        return refuse(qp, peer, IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR);
    struct spot word = remote_range(peer, atomic->rkey, atomic->remote_addr, sizeof old, 0);
    word.relaxed = false;
    move(peer, word, (char *)&old, sizeof old, false);
    if (request->wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        new = old + atomic->compare_add;
    else
        new = old == atomic->compare_add ? atomic->swap : old;
    move(peer, word, (char *)&new, sizeof new, true);
    if (!move_list(qp, request, 0, (char *)&old, sizeof old, IBV_ACCESS_LOCAL_WRITE))
        return fail(qp, IBV_WC_LOC_PROT_ERR);
    finish_send(qp, IBV_WC_SUCCESS);
    return MOVED;
}

static enum outcome ask(struct queue_pair *qp, struct request *request)
{
    enum outcome outcome;
    if (!qp->attr.max_rd_atomic)
        return WAITING;
    struct queue_pair *peer = reach_peer(qp, &outcome);
    if (!peer)
        return outcome;
    if (qp->attr.max_rd_atomic > peer->attr.max_dest_rd_atomic &&
        reads_under_way(qp) > peer->attr.max_dest_rd_atomic)
        return refuse(qp, peer, IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR);
    return (request->wr.opcode == IBV_WR_RDMA_READ ? read_piece : do_atomic)(qp, peer, request);
}

static bool is_addressed(const struct queue_pair *qp, const struct request *request)
{
    for (uint32_t index = 0; index < qp->groups; index++)
        if (!memcmp(&qp->group[index], &request->path.grh.dgid, sizeof(union ibv_gid)))
            return true;
    return qp->ibv.qp_num == request->wr.wr.ud.remote_qpn;
}

static enum outcome send_datagram(struct queue_pair *qp, struct request *request)
{
    char packet[GRH + DATAGRAM_MTU] = {0x60};
    struct ibv_wc wc = {.byte_len = GRH, .src_qp = qp->ibv.qp_num, .wc_flags = IBV_WC_GRH};
    if (request->length > DATAGRAM_MTU)
        return fail(qp, IBV_WC_LOC_LEN_ERR);
    if (!fetch(qp, request, packet + GRH, request->length))
        return fail(qp, IBV_WC_LOC_PROT_ERR);
    FOR_EACH (struct queue_pair, peer, QP) {
        if (peer->ibv.qp_type != IBV_QPT_UD || !is_receiving(peer) ||
            !is_addressed(peer, request) || peer->attr.qkey != request->wr.wr.ud.remote_qkey ||
            !take_receive(peer))
            continue;
        uint64_t length = GRH + request->length;
        if (length <= peer->landing->length &&
            move_list(peer, peer->landing, 0, packet, length, IBV_ACCESS_LOCAL_WRITE))
            announce_arrival(peer, request, wc);
        else
            finish_receive(peer, (struct ibv_wc){.status = IBV_WC_LOC_LEN_ERR}, ORDINARY);
    }
    if (qp->sends.first)
        finish_send(qp, IBV_WC_SUCCESS);
    return MOVED;
}

static enum outcome change_window(struct queue_pair *qp, const struct ibv_send_wr *wr)
{
    bool binds = wr->opcode == IBV_WR_BIND_MW;
    if (binds ? !bind_window(qp, wr) : !invalidate_window(qp, wr->invalidate_rkey))
        return fail(qp, IBV_WC_MW_BIND_ERR);
    finish_send(qp, IBV_WC_SUCCESS);
    return MOVED;
}

static enum outcome step(struct queue_pair *qp)
{
    struct request *request = (struct request *)qp->sends.first;
    if (qp->attr.qp_state != IBV_QPS_RTS)
        return IDLE_NOW;
    if (qp->flight.request)
        return land(qp);
    if (!request)
        return IDLE_NOW;
    if (request->wr.opcode == IBV_WR_BIND_MW || request->wr.opcode == IBV_WR_LOCAL_INV)
        return change_window(qp, &request->wr);
    if (qp->awaits_first_message)
        return WAITING;
    if (request->length > qp->profile->max_message)
        return fail(qp, IBV_WC_LOC_LEN_ERR);
    if (qp->ibv.qp_type == IBV_QPT_UD)
        return send_datagram(qp, request);
    return is_read_like(&request->wr) ? ask(qp, request) : launch(qp, request);
}

bool run_adapter(bool *waiting)
{
    bool moved = *waiting = false;
    for (uint32_t index = 0; index < scheduled_count && !world->settings.paused;) {
        struct queue_pair *qp = find_object(QP, scheduled[index]);
        enum outcome outcome = qp ? step(qp) : IDLE_NOW;
        moved |= outcome == MOVED;
        *waiting |= outcome == WAITING;
        if (qp && outcome != WAITING)
            qp->stuck_since = 0;
        if (qp && outcome == IDLE_NOW)
            qp->scheduled = false;
        if (outcome == IDLE_NOW)
            scheduled[index] = scheduled[--scheduled_count];
        else
            index++;
    }
    return moved;
}
