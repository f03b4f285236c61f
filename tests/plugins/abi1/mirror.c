/* An engine whose one QP is its own peer. soft.h beside it is ABI 1 as released: never edit that.
 */
#include "soft.h"

#include <stdlib.h>
#include <string.h>

static const struct soft_api *soft;

static enum soft_status copy(struct soft_qp *qp, const struct soft_wr *wr)
{
    struct iovec from[SOFT_MAX_SGE], to[SOFT_MAX_SGE];

    if (soft->map(qp->pd, wr, 0, wr->length, SOFT_LOCAL_READ, from) != 1)
        return SOFT_LOC_PROT_ERR;
    if (wr->opcode == SOFT_WRITE) {
        if (soft->resolve(qp->pd, wr->rkey, wr->remote_address, wr->length, SOFT_REMOTE_WRITE,
                          &to->iov_base))
            return SOFT_REM_ACCESS_ERR;
    } else if (soft->map(qp->pd, soft->claim_recv(qp), 0, wr->length, SOFT_LOCAL_WRITE, to) != 1) {
        return SOFT_REM_INV_REQ_ERR;
    }
    memcpy(to->iov_base, from->iov_base, wr->length);
    return SOFT_SUCCESS;
}

static void transmit(struct soft_engine *engine, struct soft_qp *qp)
{
    (void)engine;
    while (qp->sq.head < qp->sq.tail) {
        const struct soft_wr *wr = soft_queue_at(&qp->sq, qp->sq.head);

        soft->pd_hold(qp->pd);
        enum soft_status status = copy(qp, wr);
        soft->pd_release(qp->pd);
        if (!status && wr->opcode == SOFT_SEND_WITH_IMM)
            soft->complete_recv(qp, &(struct soft_wc){.opcode = SOFT_WC_RECV,
                                                      .byte_len = wr->length,
                                                      .flags = SOFT_WC_WITH_IMM,
                                                      .imm_data = wr->imm_data});
        soft->complete_send(qp, status);
        if (status) {
            soft->qp_fail(qp);
            soft->qp_event(qp, status, 42);
        }
    }
}

static bool progress(struct soft_engine *engine, bool woken)
{
    (void)engine, (void)woken;
    return false;
}

static void forget(struct soft_engine *engine, struct soft_qp *qp)
{
    (void)engine, (void)qp;
}

static void release(struct soft_engine *engine)
{
    free(engine);
}

/* The engine's own state follows the core's, which must therefore never grow. */
struct mirror {
    struct soft_engine base;
    uint8_t own[64];
};

void *mirror_create(const struct soft_api *api)
{
    static const struct soft_engine_ops ops = {progress, transmit, forget, forget, release};

    if (api->version != SOFT_ABI_VERSION)
        return NULL;
    struct mirror *mirror = calloc(1, sizeof *mirror);
    soft = api;
    memset(mirror->own, 0x5A, sizeof mirror->own);
    soft->engine_init(&mirror->base, &ops, false);
    return mirror;
}

/* Returns whether the core left the engine's own state alone. */
bool mirror_put(struct mirror *mirror)
{
    bool intact = true;

    for (size_t i = 0; i < sizeof mirror->own; i++)
        intact &= mirror->own[i] == 0x5A;
    soft->engine_put(&mirror->base);
    return intact;
}
