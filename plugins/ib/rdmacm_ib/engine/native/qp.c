/* A queue pair's life: its number, its attributes, its paths and its end. */
#include <stdlib.h>

#include "engine.h"

#define HOPELESS_REPEATS 8

/* ibv_qp_attr_mask */
enum {
    SET_ACCESS = 1 << 3,
    SET_PKEY_INDEX = 1 << 4,
    SET_PORT = 1 << 5,
    SET_QKEY = 1 << 6,
    SET_PATH = 1 << 7,
    SET_PATH_MTU = 1 << 8,
    SET_TIMEOUT = 1 << 9,
    SET_RETRY_COUNT = 1 << 10,
    SET_RNR_RETRY = 1 << 11,
    SET_MAX_RD_ATOMIC = 1 << 13,
    SET_ALT_PATH = 1 << 14,
    SET_MIN_RNR_TIMER = 1 << 15,
    SET_MAX_DEST_RD_ATOMIC = 1 << 17,
    SET_MIGRATION = 1 << 18,
    SET_DEST_QP = 1 << 20,
};

_Static_assert(sizeof(struct ib_path) == sizeof((struct ib_qp_attr){0}.path), "see paths.py");

struct ib_qp *ib_qp_find(struct ib_adapter *adapter, uint32_t number)
{
    struct ib_qp *qp;
    LIST_FOREACH (qp, &adapter->buckets[number % QP_BUCKETS], in_bucket)
        if (qp->core->qp_num == number)
            break;
    return qp;
}

bool ib_qp_exists(struct ib_adapter *adapter, uint32_t number)
{
    ib_adapter_enter(adapter);
    bool exists = ib_qp_find(adapter, number);
    ib_adapter_leave(adapter);
    return exists;
}

bool ib_qp_attach(void *core_qp, enum ib_qp_type type)
{
    struct soft_qp *core = core_qp;
    struct ib_adapter *adapter = (struct ib_adapter *)core->engine;
    struct ib_qp *qp = calloc(1, sizeof *qp);
    if (!qp)
        return false;
    qp->core = core;
    qp->adapter = adapter;
    qp->type = type;
    ib_adapter_enter(adapter);
    core->context = qp;
    LIST_INSERT_HEAD(&adapter->buckets[core->qp_num % QP_BUCKETS], qp, in_bucket);
    ib_adapter_leave(adapter);
    return true;
}

/* Give back what a QP that has stopped takes from its adapter's shares. */
void ib_qp_let_go(struct ib_qp *qp)
{
    ib_reorder_clear(qp, &qp->requester.early);
    ib_reorder_clear(qp, &qp->responder.early);
    ib_requester_set_fetching(qp, false);
    if (qp->adapter->replier == qp)
        qp->adapter->replier = NULL;
}

static void reset(struct ib_qp *qp)
{
    ib_qp_let_go(qp);
    free(qp->requester.recovery.fates);
    memset(&qp->route, 0, sizeof *qp - offsetof(struct ib_qp, route));
}

void ib_qp_detach(struct ib_qp *qp)
{
    reset(qp);
    LIST_REMOVE(qp, in_bucket);
    if (qp->timed)
        LIST_REMOVE(qp, in_timed);
    if (qp->group_count)
        LIST_REMOVE(qp, in_members);
    qp->core->context = NULL;
    free(qp);
}

void ib_qp_fail(struct ib_qp *qp, const char *why)
{
    qp->failure = why;
    ib_qp_let_go(qp);
    qp->adapter->core->qp_fail(qp->core);
}

#define TOO_NARROW(mtu)                                                                            \
    "small packets get through and large ones do not, so a hop on the path cannot carry the MTU "  \
    "of " #mtu " bytes: set a smaller mtu"

const char *ib_qp_blame_mtu(const struct ib_qp *qp)
{
    static const char *const by_code[] = {TOO_NARROW(256), TOO_NARROW(512), TOO_NARROW(1024),
                                          TOO_NARROW(2048), TOO_NARROW(4096)};
    return by_code[__builtin_ctz(qp->mtu / 256)];
}

void ib_qp_send(struct ib_qp *qp, struct ib_packet *packet, const struct iovec *payload, int count)
{
    packet->pkey = pkey_at(qp->adapter, qp->route.path.port, qp->route.pkey_index);
    packet->dest_qp = qp->dest_qp;
    packet->migrated = qp->migration == MIGRATED;
    ib_transmit(qp->adapter, &qp->route.path, packet, payload, count);
}

/* Copy into a work request's buffers. False if a key, a range or a permission forbids it. */
bool ib_qp_place(struct ib_qp *qp, const struct soft_wr *wr, uint32_t offset, const void *bytes,
                 uint32_t length)
{
    const struct soft_api *core = qp->adapter->core;
    const uint8_t *from = bytes;
    struct iovec pieces[SOFT_MAX_SGE];
    core->pd_hold(qp->core->pd);
    int count = length ? core->map(qp->core->pd, wr, offset, length, SOFT_LOCAL_WRITE, pieces) : 0;
    for (int i = 0; i < count; from += pieces[i++].iov_len)
        if (pieces[i].iov_len)
            memcpy(pieces[i].iov_base, from, pieces[i].iov_len);
    core->pd_release(qp->core->pd);
    if (count == 1 && length == qp->mtu && offset + length < wr->length)
        prefetch_after(pieces->iov_base, length);
    return count >= 0;
}

/* Let the alternate path take over, if there is one. Unlike hardware, this works in REARM too, so
 * that a connection that has been idle since it was re-armed is protected. */
bool ib_qp_migrate(struct ib_qp *qp)
{
    uint32_t state = qp->core->state;
    if (qp->migration == MIGRATED || (state != SOFT_RTR && state != SOFT_RTS))
        return false;
    qp->route = qp->alternate;
    qp->alternate = (struct route){0};
    qp->migration = MIGRATED;
    qp->adapter->core->qp_event(qp->core, IB_EVENT_PATH_MIG, 0);
    if (qp->type == IB_UC)
        return true;
    /* The ACK carries MigReq, so the peer follows even if we have nothing else to send. */
    ib_responder_acknowledge(qp);
    if (state == SOFT_RTS)
        ib_requester_restart(qp);
    return true;
}

static uint64_t ack_timeout(uint32_t exponent)
{
    return exponent ? 4096ull << exponent : 0;
}

static const char *check(const struct ib_qp *qp, const struct ib_qp_attr *attr,
                         const struct ib_path *path, const struct ib_path *alternate)
{
    const struct ib_adapter *adapter = qp->adapter;
    uint32_t mask = attr->mask;
    uint32_t port = mask & SET_PORT ? attr->port : qp->route.path.port;
    if (mask & (SET_PORT | SET_PKEY_INDEX) && (port < 1 || port > (uint32_t)adapter->port_count))
        return "the adapter has no such port";
    if (mask & SET_PKEY_INDEX && attr->pkey_index >= adapter->ports[port - 1].pkey_count)
        return "pkey_index is outside the port's P_Key table";
    if ((mask & SET_PATH && !path->port) || (mask & SET_ALT_PATH && !alternate->port))
        return "the mask names a path that is not given";
    if (mask & SET_ALT_PATH && attr->alt_port && attr->alt_port != alternate->port)
        return "alt_port_num is not the alternate path's port";
    if (mask & SET_ALT_PATH &&
        attr->alt_pkey_index >= adapter->ports[alternate->port - 1].pkey_count)
        return "alt_pkey_index is outside the port's P_Key table";
    if (mask & SET_PATH_MTU && (attr->path_mtu < 1 || attr->path_mtu > 5 || qp->mtu))
        return "path_mtu is 1 to 5, and is set once";
    if (mask & SET_DEST_QP && attr->dest_qp > MASK_24)
        return "dest_qp_num has 24 bits";
    if ((mask & SET_MAX_RD_ATOMIC && attr->max_rd_atomic > MAX_READS) ||
        (mask & SET_MAX_DEST_RD_ATOMIC && attr->max_dest_rd_atomic > MAX_READS))
        return "a read depth is at most 128";
    if ((mask & SET_TIMEOUT && attr->timeout > 31) ||
        (mask & SET_ALT_PATH && attr->alt_timeout > 31) ||
        (mask & SET_MIN_RNR_TIMER && attr->min_rnr_timer > 31))
        return "a timer is 0 to 31";
    if ((mask & SET_RETRY_COUNT && attr->retry_count > 7) ||
        (mask & SET_RNR_RETRY && attr->rnr_retry > 7))
        return "a retry count is 0 to 7";
    if (mask & SET_MIGRATION && attr->migration > ARMED)
        return "path_mig_state is 0 to 2";
    if (mask & SET_MIGRATION && attr->migration != MIGRATED &&
        (qp->type == IB_UD || !(mask & SET_ALT_PATH || qp->alternate.path.port)))
        return "there is no alternate path to arm";
    return NULL;
}

static const char *modify(struct ib_qp *qp, const struct ib_qp_attr *attr)
{
    struct ib_path path, alternate;
    memcpy(&path, attr->path, sizeof path);
    memcpy(&alternate, attr->alt_path, sizeof alternate);
    const char *problem = check(qp, attr, &path, &alternate);
    if (problem)
        return problem;

    uint32_t mask = attr->mask, before = qp->core->state;
    if (mask & SET_ACCESS)
        qp->responder.access = attr->access;
    if (mask & SET_PKEY_INDEX)
        qp->route.pkey_index = attr->pkey_index;
    if (mask & SET_PORT)
        qp->route.path.port = attr->port;
    if (mask & SET_QKEY)
        qp->qkey = attr->qkey;
    if (mask & SET_PATH)
        qp->route.path = path;
    if (mask & SET_PATH_MTU)
        qp->mtu = 128u << attr->path_mtu;
    if (mask & SET_DEST_QP)
        qp->dest_qp = attr->dest_qp;
    if (mask & SET_TIMEOUT)
        qp->route.timeout = ack_timeout(attr->timeout);
    if (mask & SET_RETRY_COUNT)
        qp->requester.retry_count = attr->retry_count;
    if (mask & SET_RNR_RETRY)
        qp->requester.rnr_retry = attr->rnr_retry;
    if (mask & SET_MAX_RD_ATOMIC)
        qp->requester.max_reads = attr->max_rd_atomic;
    if (mask & SET_MIN_RNR_TIMER)
        qp->responder.min_rnr_timer = attr->min_rnr_timer;
    if (mask & SET_ALT_PATH)
        qp->alternate =
            (struct route){alternate, attr->alt_pkey_index, ack_timeout(attr->alt_timeout)};

    qp->core->state = attr->state;
    if (attr->state == SOFT_RESET)
        reset(qp);
    else if (attr->state == SOFT_RTR)
        qp->responder.expected = qp->responder.horizon = attr->rq_psn;
    else if (attr->state == SOFT_RTS && before == SOFT_RTR)
        ib_requester_start(qp, attr->sq_psn);

    if (mask & SET_MIGRATION && attr->state != SOFT_RESET) {
        if (attr->migration == MIGRATED)
            ib_qp_migrate(qp);
        qp->migration = attr->migration;
    }
    return NULL;
}

const char *ib_qp_modify(void *core_qp, uint32_t from_state, const struct ib_qp_attr *attr)
{
    struct soft_qp *core = core_qp;
    struct ib_adapter *adapter = (struct ib_adapter *)core->engine;
    ib_adapter_enter(adapter);
    const char *problem = core->context && core->state == from_state
                              ? modify(core->context, attr)
                              : "it is closed, or has just changed its state";
    ib_adapter_leave(adapter);
    return problem;
}

/* When a READ's data cannot pass it is the reader that gives up, but this side's user asks too. */
static const char *failure_of(const struct ib_qp *qp)
{
    bool unread = qp->core->state == SOFT_ERR && qp->responder.repeats >= HOPELESS_REPEATS;
    return qp->failure ? qp->failure : unread ? ib_qp_blame_mtu(qp) : NULL;
}

void ib_qp_query(void *core_qp, struct ib_qp_status *status)
{
    struct soft_qp *core = core_qp;
    struct ib_adapter *adapter = (struct ib_adapter *)core->engine;
    ib_adapter_enter(adapter);
    const struct ib_qp *qp = core->context;
    if (qp)
        *status = (struct ib_qp_status){qp->route.path, qp->migration, qp->requester.retransmits,
                                        failure_of(qp)};
    ib_adapter_leave(adapter);
}

void ib_qp_set_patience(void *core_qp, uint64_t nanoseconds)
{
    struct soft_qp *core = core_qp;
    struct ib_adapter *adapter = (struct ib_adapter *)core->engine;
    ib_adapter_enter(adapter);
    struct ib_qp *qp = core->context;
    if (qp)
        qp->patience = nanoseconds;
    ib_adapter_leave(adapter);
}
