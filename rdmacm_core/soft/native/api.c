/* The function table that engines are given. */
#include "core.h"

static const struct soft_api table = {
    .version = SOFT_ABI_VERSION,
    .engine_init = engine_init,
    .engine_put = engine_put,
    .enter = engine_enter,
    .leave = engine_leave,
    .engine_watch = engine_watch,
    .keep_from_children = progress_keep_from_children,
    .pd_hold = pd_hold,
    .pd_release = pd_release,
    .resolve = pd_resolve,
    .map = pd_map,
    .complete_send = qp_complete_send,
    .claim_recv = qp_claim_recv,
    .complete_recv = qp_complete_recv,
    .qp_fail = qp_fail,
    .qp_event = events_raise,
    .now = monotonic_ns,
    .tracing = trace_enabled,
    .trace = trace_write,
    .hand_back = engine_hand_back,
    .resolve_remote = pd_resolve_remote,
    .execute_local = pd_execute_local,
    .invalidate = pd_invalidate_remote,
    .async_event = events_raise_for_qp,
};

const void *soft_api_table(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, progress_init);
    return &table;
}
