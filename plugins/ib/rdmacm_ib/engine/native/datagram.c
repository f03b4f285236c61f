/* UD queue pairs and multicast groups. */
#include "engine.h"

#define CONTROLLED_QKEY 0x80000000u /* in a request, it stands for the QP's own Q_Key */

static enum soft_status send_one(struct ib_qp *qp, const struct soft_wr *wr)
{
    struct ib_adapter *adapter = qp->adapter;
    struct ib_path path;
    memcpy(&path, wr->destination, sizeof path);
    if (!path.port || (wr->opcode != SOFT_SEND && wr->opcode != SOFT_SEND_WITH_IMM))
        return SOFT_LOC_QP_OP_ERR;
    path.port = qp->route.path.port;
    if (wr->length > adapter->ports[path.port - 1].mtu)
        return SOFT_LOC_LEN_ERR;
    struct ib_packet packet = {
        .opcode = wr->opcode == SOFT_SEND ? OP_UD_SEND : OP_UD_SEND_IMM,
        .solicited = wr->flags & SOFT_SOLICITED,
        .pkey = pkey_at(adapter, path.port, qp->route.pkey_index),
        .dest_qp = wr->remote_qpn,
        .psn = qp->requester.next++,
        .qkey = wr->remote_qkey & CONTROLLED_QKEY ? qp->qkey : wr->remote_qkey,
        .source_qp = qp->core->qp_num,
        .immediate = wr->imm_data,
        .length = wr->length,
    };
    struct iovec pieces[SOFT_MAX_SGE];
    adapter->core->pd_hold(qp->core->pd);
    int count = adapter->core->map(qp->core->pd, wr, 0, wr->length, SOFT_LOCAL_READ, pieces);
    if (count >= 0)
        ib_transmit(adapter, &path, &packet, pieces, count);
    adapter->core->pd_release(qp->core->pd);
    return count < 0 ? SOFT_LOC_PROT_ERR : SOFT_SUCCESS;
}

void ib_datagram_send(struct ib_qp *qp)
{
    struct soft_queue *sq = &qp->core->sq;
    while (qp->core->state == SOFT_RTS && sq->head < sq->tail) {
        enum soft_status status = send_one(qp, soft_queue_at(sq, sq->head));
        qp->adapter->core->complete_send(qp->core, status);
        if (status)
            ib_qp_fail(
                qp, "a datagram must be a SEND with a destination, within its region and the MTU");
    }
}

void ib_datagram_receive(struct ib_qp *qp, const struct ib_arrival *arrival,
                         const struct ib_packet *packet)
{
    struct ib_adapter *adapter = qp->adapter;
    const struct ib_path *sender = &arrival->sender;
    if (qp->core->state != SOFT_RTR && qp->core->state != SOFT_RTS)
        return drop(adapter, IB_DROPPED_QP_STATE);
    if (sender->port != qp->route.path.port)
        return drop(adapter, IB_DROPPED_WRONG_ADDRESS);
    if (!pkeys_match(packet->pkey, pkey_at(adapter, sender->port, qp->route.pkey_index)))
        return drop(adapter, IB_DROPPED_BAD_PKEY);
    if (packet->qkey != qp->qkey)
        return drop(adapter, IB_DROPPED_BAD_QKEY);
    const struct soft_wr *wr = adapter->core->claim_recv(qp->core);
    if (!wr)
        return drop(adapter, IB_DROPPED_NO_RECEIVE);

    struct soft_wc wc = {
        .opcode = SOFT_WC_RECV,
        .byte_len = IB_GRH_SIZE + packet->length,
        .flags = (sender->is_global ? SOFT_WC_GRH : 0) |
                 (packet->opcode == OP_UD_SEND_IMM ? SOFT_WC_WITH_IMM : 0) |
                 (packet->solicited ? SOFT_WC_SOLICITED : 0),
        .imm_data = packet->immediate,
        .src_qp = packet->source_qp,
        .slid = sender->lid,
        .sl = sender->sl,
        .pkey_index = qp->route.pkey_index,
    };
    if (wc.byte_len > wr->length)
        wc.status = SOFT_LOC_LEN_ERR;
    else if (!ib_qp_place(qp, wr, 0, arrival->grh, sender->is_global ? IB_GRH_SIZE : 0) ||
             !ib_qp_place(qp, wr, IB_GRH_SIZE, packet->payload, packet->length))
        wc.status = SOFT_LOC_PROT_ERR;
    adapter->core->complete_recv(qp->core, &wc);
    if (wc.status)
        ib_qp_fail(qp,
                   "a receive must lie in a writable region, and hold 40 bytes and the datagram");
}

static int find_group(const struct ib_qp *qp, const void *gid)
{
    for (uint32_t i = 0; i < qp->group_count; i++)
        if (!memcmp(qp->groups[i], gid, 16))
            return i;
    return -1;
}

void ib_multicast_receive(struct ib_adapter *adapter, const struct ib_arrival *arrival,
                          const struct ib_packet *packet)
{
    struct ib_qp *qp;
    bool wanted = false;
    LIST_FOREACH (qp, &adapter->members, in_members)
        if (packet->dest_qp == MASK_24 && qp->route.path.port == arrival->sender.port &&
            find_group(qp, arrival->group) >= 0) {
            ib_datagram_receive(qp, arrival, packet);
            wanted = true;
        }
    if (!wanted)
        drop(adapter, IB_DROPPED_NO_GROUP);
}

int ib_qp_join(void *core_qp, const char *gid)
{
    struct soft_qp *core = core_qp;
    struct ib_adapter *adapter = (struct ib_adapter *)core->engine;
    ib_adapter_enter(adapter);
    struct ib_qp *qp = core->context;
    int error = !qp ? EINVAL : qp->group_count == MAX_GROUPS ? ENOBUFS : 0;
    if (!error) {
        if (!qp->group_count)
            LIST_INSERT_HEAD(&adapter->members, qp, in_members);
        memcpy(qp->groups[qp->group_count++], gid, 16);
    }
    ib_adapter_leave(adapter);
    return error;
}

void ib_qp_leave(void *core_qp, const char *gid)
{
    struct soft_qp *core = core_qp;
    struct ib_adapter *adapter = (struct ib_adapter *)core->engine;
    ib_adapter_enter(adapter);
    struct ib_qp *qp = core->context;
    int at = qp ? find_group(qp, gid) : -1;
    if (at >= 0) {
        memmove(qp->groups[at], qp->groups[--qp->group_count], 16);
        if (!qp->group_count)
            LIST_REMOVE(qp, in_members);
    }
    ib_adapter_leave(adapter);
}
