/* The adapter: one engine for all its QPs, its ports, and one timer.
 *
 * QPs move their deadlines with every packet, so the timer descriptor is set only when a deadline
 * comes sooner than it. When it fires, each timed QP does what is due and names its next deadline.
 */
#include <stdlib.h>
#include <sys/timerfd.h>

#include "engine.h"

static void set_timer(struct ib_adapter *adapter, uint64_t at)
{
    adapter->timer_at = at = (at + TIMER_GRAIN - 1) / TIMER_GRAIN * TIMER_GRAIN;
    struct itimerspec when = {.it_value = {at / 1000000000, at % 1000000000}};
    timerfd_settime(adapter->timer, TFD_TIMER_ABSTIME, &when, NULL);
}

void ib_adapter_wake_at(struct ib_adapter *adapter, uint64_t deadline)
{
    if (!adapter->timer_at || deadline + TIMER_GRAIN <= adapter->timer_at)
        set_timer(adapter, deadline);
}

void ib_wake_at(struct ib_qp *qp, uint64_t deadline)
{
    struct ib_adapter *adapter = qp->adapter;
    if (!qp->timed)
        LIST_INSERT_HEAD(&adapter->timed, qp, in_timed);
    qp->timed = true;
    ib_adapter_wake_at(adapter, deadline);
}

void ib_defer(struct ib_qp *qp)
{
    if (!qp->deferred) {
        qp->deferred = true;
        qp->next_deferred = qp->adapter->deferred;
        qp->adapter->deferred = qp;
    }
}

static uint64_t tick(struct ib_qp *qp)
{
    if (qp->type == IB_UC)
        return ib_unreliable_tick(qp);
    uint64_t deadline = ib_responder_tick(qp);
    return earlier(deadline, ib_requester_tick(qp));
}

static void run_timers(struct ib_adapter *adapter)
{
    uint64_t soonest = 0;
    for (struct ib_qp *qp = LIST_FIRST(&adapter->timed), *next; qp; qp = next) {
        next = LIST_NEXT(qp, in_timed);
        uint64_t deadline = tick(qp);
        if (!deadline) {
            LIST_REMOVE(qp, in_timed);
            qp->timed = false;
        }
        soonest = earlier(soonest, deadline);
    }
    if (adapter->link->ops->tick)
        soonest = earlier(soonest, adapter->link->ops->tick(adapter->link));
    set_timer(adapter, soonest);
}

void ib_transmit(struct ib_adapter *adapter, const struct ib_path *path,
                 const struct ib_packet *packet, const struct iovec *payload, int count)
{
    static uint8_t padding[3];
    if (!adapter->link || !adapter->ports[path->port - 1].active)
        return drop(adapter, IB_DROPPED_PORT_DOWN);
    uint8_t header[IB_MAX_HEADER];
    struct iovec pieces[SOFT_MAX_SGE + 2];
    size_t header_length = ib_packet_emit(packet, header), pad = -packet->length & 3;
    int used = 0;
    pieces[used++] = (struct iovec){header, header_length};
    for (int i = 0; i < count; i++)
        if (payload[i].iov_len)
            pieces[used++] = payload[i];
    if (pad)
        pieces[used++] = (struct iovec){padding, pad};
    adapter->counters[IB_SENT]++;
    adapter->link->ops->send(adapter->link, path, pieces, used,
                             header_length + packet->length + pad);
}

/* Every way into the engine ends here, so nothing is left queued while it is unlocked. */
static void flush(struct ib_adapter *adapter)
{
    for (struct ib_qp *qp; (qp = adapter->deferred);) {
        adapter->deferred = qp->next_deferred;
        qp->deferred = false;
        ib_requester_flush(qp);
        ib_responder_flush(qp);
    }
    if (adapter->link)
        adapter->link->ops->flush(adapter->link);
}

void ib_adapter_enter(struct ib_adapter *adapter)
{
    adapter->core->enter(&adapter->engine);
    adapter->now = adapter->core->now();
}

void ib_adapter_leave(struct ib_adapter *adapter)
{
    flush(adapter);
    adapter->core->leave(&adapter->engine);
}

bool ib_adapter_progress(struct soft_engine *engine, bool woken)
{
    struct ib_adapter *adapter = (struct ib_adapter *)engine;
    if (!adapter->link)
        return false;
    adapter->now = adapter->core->now();
    ib_responder_release_ack(adapter);
    bool worked = adapter->link->ops->receive(adapter->link, woken);
    if (adapter->timer_at && adapter->timer_at <= adapter->now) {
        run_timers(adapter);
        worked = true;
    }
    flush(adapter);
    return worked;
}

static void transmit(struct soft_engine *engine, struct soft_qp *core_qp)
{
    struct ib_adapter *adapter = (struct ib_adapter *)engine;
    struct ib_qp *qp = core_qp->context;
    adapter->now = adapter->core->now();
    if (qp->type == IB_UD)
        ib_datagram_send(qp);
    else if (qp->type == IB_UC)
        ib_unreliable_send(qp);
    else
        ib_requester_send(qp);
    ib_responder_replied(qp);
    flush(adapter);
}

/* The error state itself silences a QP. Its peer should still learn what has arrived. */
static void stop(struct soft_engine *engine, struct soft_qp *core_qp)
{
    struct ib_qp *qp = core_qp->context;
    if (qp)
        ib_qp_let_go(qp);
    if (qp && qp->responder.ack_at) {
        ib_responder_acknowledge(qp);
        flush((struct ib_adapter *)engine);
    }
}

static void detach(struct soft_engine *engine, struct soft_qp *core_qp)
{
    (void)engine;
    if (core_qp->context)
        ib_qp_detach(core_qp->context);
}

static void release(struct soft_engine *engine)
{
    free(engine);
}

static const struct soft_engine_ops ops = {ib_adapter_progress, transmit, stop, detach, release};

const struct ib_engine_api *ib_engine_api(void)
{
    static const struct ib_engine_api api = {
        IB_LINK_ABI_VERSION, ib_deliver, ib_returned, ib_icrc, ib_icrc_solve, ib_icrc_gather,
    };
    return &api;
}

struct ib_adapter *ib_adapter_new(const void *core_api, int port_count)
{
    const struct soft_api *core = core_api;
    struct ib_adapter *adapter;
    if (core->version != SOFT_ABI_VERSION || !(adapter = calloc(1, sizeof *adapter)))
        return NULL;
    adapter->core = core;
    adapter->epoll = adapter->timer = adapter->bell = -1;
    adapter->port_count = port_count;
    for (int i = 0; i < port_count; i++)
        adapter->ports[i].active = true;
    core->engine_init(&adapter->engine, &ops, true);
    return adapter;
}

static int start(struct ib_adapter *adapter, struct ib_link *link)
{
    if ((link->epoll = adapter->epoll = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (adapter->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)) < 0)
        return errno;
    int error = ib_link_watch(link, adapter->timer, EPOLLIN);
    if (!error)
        error = link->ops->start(link);
    return error ? error : adapter->core->engine_watch(&adapter->engine, adapter->epoll);
}

int ib_adapter_start(struct ib_adapter *adapter, struct ib_link *link, int bell)
{
    ib_adapter_enter(adapter);
    link->core = adapter->core;
    link->engine = &adapter->engine;
    link->adapter = adapter;
    link->ports = adapter->ports;
    link->counters = adapter->counters;
    adapter->link = link;
    adapter->bell = bell;
    int error = start(adapter, link);
    ib_adapter_leave(adapter);
    return error;
}

void ib_adapter_stop(struct ib_adapter *adapter)
{
    ib_adapter_enter(adapter);
    if (adapter->link) {
        adapter->core->engine_watch(&adapter->engine, -1);
        if (adapter->timer >= 0)
            ib_link_close(adapter->link, adapter->timer);
        adapter->timer = -1; /* before the link's last acts can set it */
        adapter->link->ops->free(adapter->link);
        if (adapter->epoll >= 0)
            close(adapter->epoll);
    }
    adapter->link = NULL;
    adapter->epoll = adapter->bell = -1;
    adapter->timer_at = adapter->mad_count = 0;
    adapter->rung = false;
    ib_adapter_leave(adapter);
}

void ib_adapter_put(struct ib_adapter *adapter)
{
    ib_adapter_stop(adapter); /* an interpreter that exits collects open adapters too */
    adapter->core->engine_put(&adapter->engine);
}

void ib_port_set(struct ib_adapter *adapter, int number, const char *gid, uint16_t lid,
                 uint32_t mtu, const uint16_t *pkeys, int pkey_count)
{
    struct ib_port *port = &adapter->ports[number - 1];
    ib_adapter_enter(adapter);
    *port =
        (struct ib_port){.lid = lid, .pkey_count = pkey_count, .mtu = mtu, .active = port->active};
    memcpy(port->gid, gid, sizeof port->gid);
    memcpy(port->pkeys, pkeys, pkey_count * sizeof *pkeys);
    ib_adapter_leave(adapter);
}

void ib_port_activate(struct ib_adapter *adapter, int number, bool active)
{
    struct ib_qp *qp;
    ib_adapter_enter(adapter);
    adapter->ports[number - 1].active = active;
    for (int i = 0; i < QP_BUCKETS && !active; i++)
        LIST_FOREACH (qp, &adapter->buckets[i], in_bucket)
            if (qp->route.path.port == number)
                ib_qp_migrate(qp);
    ib_adapter_leave(adapter);
}

void ib_counters_read(struct ib_adapter *adapter, uint64_t *values)
{
    ib_adapter_enter(adapter);
    memcpy(values, adapter->counters, sizeof adapter->counters);
    ib_adapter_leave(adapter);
}
