/* From the link to a QP: the checks that every packet meets, and the faults that tests ask for. */
#include "engine.h"

static bool comes_by(const struct ib_adapter *adapter, const struct ib_path *sender,
                     const struct ib_path *path)
{
    if (sender->port != path->port)
        return false;
    return adapter->link->has_lids ? sender->lid == path->lid : !memcmp(sender->gid, path->gid, 16);
}

static void dispatch(struct ib_qp *qp, const struct ib_packet *packet)
{
    unsigned traits = ib_traits[packet->opcode];
    qp->requester.peer_heard = true;
    if (packet->opcode == OP_CNP)
        ib_congestion_notified(qp);
    else if (traits & IS_UC)
        ib_unreliable_receive(qp, packet);
    else if (traits & HAS_ROUND)
        ib_recovery_receive(qp, packet);
    else if (traits & IS_RESPONSE)
        ib_requester_receive(qp, packet);
    else
        ib_responder_receive(qp, packet);
}

static void receive_connected(struct ib_qp *qp, const struct ib_arrival *arrival,
                              const struct ib_packet *packet, bool marked)
{
    struct ib_adapter *adapter = qp->adapter;
    bool migrating =
        qp->migration != MIGRATED && packet->migrated &&
        comes_by(adapter, &arrival->sender, &qp->alternate.path) &&
        (qp->migration == ARMED || !comes_by(adapter, &arrival->sender, &qp->route.path));
    const struct route *route = migrating ? &qp->alternate : &qp->route;
    if (arrival->multicast || !comes_by(adapter, &arrival->sender, &route->path))
        return drop(adapter, IB_DROPPED_WRONG_ADDRESS);
    if (!pkeys_match(packet->pkey, pkey_at(adapter, route->path.port, route->pkey_index)))
        return drop(adapter, IB_DROPPED_BAD_PKEY);
    if (qp->core->state == SOFT_ERR) {
        ib_responder_repeat_last_word(qp, packet);
        ib_recovery_disown(adapter, &arrival->sender, packet);
        return drop(adapter, IB_DROPPED_QP_STATE);
    }
    if (packet->opcode == OP_CNP || packet->opcode == OP_GONE)
        return dispatch(qp, packet); /* their MigReq bit means nothing */

    if (migrating)
        ib_qp_migrate(qp);
    else if (qp->migration == REARM && !packet->migrated)
        qp->migration = ARMED;
    if (qp->core->state == SOFT_RTR && !qp->established) {
        qp->established = true;
        adapter->core->qp_event(qp->core, IB_EVENT_COMM_EST, 0);
    }
    if (marked)
        ib_congestion_marked(qp);
    dispatch(qp, packet);
}

/* Its sender would wait for an answer, so an RC request goes to its QP whatever is wrong with it.
 */
static bool is_rc_request(const uint8_t *bytes, size_t length)
{
    return length >= IB_BTH_SIZE && bytes[0] <= OP_UNKNOWN_REQUEST &&
           !(ib_traits[bytes[0]] & IS_RESPONSE);
}

/* The standard has a packet of another transport dropped with no answer. */
static bool suits(const struct ib_qp *qp, uint8_t opcode)
{
    unsigned traits = ib_traits[opcode];
    if (opcode == OP_CNP)
        return qp->type != IB_UD;
    return qp->type == (traits & HAS_DETH ? IB_UD : traits & IS_UC ? IB_UC : IB_RC);
}

static void receive(struct ib_adapter *adapter, const struct ib_arrival *arrival,
                    const uint8_t *bytes, size_t length)
{
    struct ib_packet packet;
    enum ib_counter verdict = ib_packet_parse(&packet, bytes, length);
    if (verdict != IB_RECEIVED) {
        if (!is_rc_request(bytes, length))
            return drop(adapter, verdict);
        packet.opcode = OP_UNKNOWN_REQUEST;
    }
    struct ib_arrival unmarked;
    bool marked =
        !adapter->link->has_lids && (arrival->sender.traffic_class & IB_ECN_MARK) == IB_ECN_MARK;
    if (marked) { /* a reply must not carry the mark back */
        unmarked = *arrival;
        unmarked.sender.traffic_class &= ~IB_ECN_MARK;
        arrival = &unmarked;
    }
    bool datagram = ib_traits[packet.opcode] & HAS_DETH;
    if (datagram && arrival->multicast)
        return ib_multicast_receive(adapter, arrival, &packet);
    if (datagram && packet.dest_qp == 1)
        return ib_mad_receive(adapter, &arrival->sender, &packet, false);

    struct ib_qp *qp = ib_qp_find(adapter, packet.dest_qp);
    if (!qp) {
        if (!arrival->multicast)
            ib_recovery_disown(adapter, &arrival->sender, &packet);
        return drop(adapter, IB_DROPPED_NO_QP);
    }
    if (!suits(qp, packet.opcode))
        drop(adapter, IB_DROPPED_BAD_OPCODE);
    else if (datagram)
        ib_datagram_receive(qp, arrival, &packet);
    else if (qp->core->state < SOFT_RTR)
        drop(adapter, IB_DROPPED_QP_STATE);
    else
        receive_connected(qp, arrival, &packet, marked);
}

/* Nobody is at that address, so its QPs are not merely paused. */
void ib_returned(struct ib_adapter *adapter, const struct ib_path *path, const uint8_t *bytes,
                 size_t length)
{
    struct ib_qp *qp;
    drop(adapter, IB_DROPPED_UNREACHABLE);
    ib_mad_returned(adapter, path, bytes, length);
    LIST_FOREACH (qp, &adapter->timed, in_timed)
        if (qp->requester.probe_at && comes_by(adapter, path, &qp->route.path))
            qp->requester.peer_gone = true;
}

static bool happens(struct impairment *impairment, double share)
{
    impairment->random = impairment->random * 6364136223846793005u + 1442695040888963407u;
    return (double)(impairment->random >> 40) < share * (1 << 24);
}

/* A delayed packet waits for the next one to overtake it. */
static void receive_impaired(struct ib_adapter *adapter, const struct ib_arrival *arrival,
                             const uint8_t *bytes, size_t length)
{
    struct impairment *impairment = &adapter->impairment;
    if (happens(impairment, impairment->loss))
        return drop(adapter, IB_DROPPED_IMPAIRED);
    if (!impairment->holding && length <= sizeof impairment->bytes &&
        happens(impairment, impairment->reordering)) {
        impairment->holding = true;
        impairment->arrival = *arrival;
        impairment->length = length;
        memcpy(impairment->bytes, bytes, length);
        return;
    }
    receive(adapter, arrival, bytes, length);
    if (impairment->holding)
        receive(adapter, &impairment->arrival, impairment->bytes, impairment->length);
    impairment->holding = false;
    if (happens(impairment, impairment->duplication))
        receive(adapter, arrival, bytes, length);
}

void ib_deliver(struct ib_adapter *adapter, const struct ib_arrival *arrival, const uint8_t *bytes,
                size_t length)
{
    adapter->counters[IB_RECEIVED]++;
    if (!adapter->ports[arrival->sender.port - 1].active)
        drop(adapter, IB_DROPPED_PORT_DOWN);
    else if (adapter->impairment.active)
        receive_impaired(adapter, arrival, bytes, length);
    else
        receive(adapter, arrival, bytes, length);
}

void ib_impair(struct ib_adapter *adapter, double loss, double duplication, double reordering,
               uint64_t seed)
{
    ib_adapter_enter(adapter);
    if (adapter->impairment.holding)
        drop(adapter, IB_DROPPED_IMPAIRED);
    adapter->impairment = (struct impairment){
        .active = loss + duplication + reordering > 0,
        .loss = loss,
        .duplication = duplication,
        .reordering = reordering,
        .random = seed * 0x9e3779b97f4a7c15u,
    };
    ib_adapter_leave(adapter);
}
