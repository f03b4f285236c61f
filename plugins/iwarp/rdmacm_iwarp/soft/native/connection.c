/* A connection's life, and the engine operations that the core calls. */
#include "iwarp.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

const struct soft_api *soft;

static struct iwarp *of_engine(struct soft_engine *engine)
{
    return (struct iwarp *)engine;
}

static struct iwarp *enter(void *qp)
{
    struct soft_engine *engine = ((struct soft_qp *)qp)->engine;

    soft->enter(engine);
    return of_engine(engine);
}

/* Returns false if the connection had ended already. */
static bool shut(struct iwarp *conn, enum iwarp_ending ending, uint32_t detail)
{
    if (conn->ending)
        return false;
    conn->ending = ending;
    conn->ending_detail = detail;
    conn->base.wants_write = false;
    if (conn->fd >= 0) {
        soft->engine_watch(&conn->base, -1);
        shutdown(conn->fd, SHUT_WR);
        iwarp_trace_segment(&conn->flow, 0, 0x11, NULL, 0);
        conn->fd = -1;
    }
    return true;
}

/* A local fault has its completion. Any other Terminate is told to the device's listeners. */
static void report_terminate(struct iwarp *conn, enum iwarp_ending ending, uint32_t detail)
{
    if (ending == ENDED_TERMINATE_RECEIVED) {
        soft->async_event(conn->qp, SOFT_QP_FATAL);
        return;
    }
    switch (FAULT_LOCAL | detail) {
    case FAULT_LOCAL:
        break;
    case FAULT_INVALID_STAG:
    case FAULT_BOUNDS:
    case FAULT_ACCESS:
    case FAULT_CANNOT_INVALIDATE:
    case FAULT_TAGGED_STAG:
    case FAULT_TAGGED_BOUNDS:
        soft->async_event(conn->qp, SOFT_QP_ACCESS_ERR);
        break;
    case FAULT_CRC:
    case FAULT_LENGTH:
        soft->async_event(conn->qp, SOFT_QP_FATAL);
        break;
    default:
        soft->async_event(conn->qp, SOFT_QP_REQ_ERR);
    }
}

void iwarp_end(struct iwarp *conn, enum iwarp_ending ending, uint32_t detail)
{
    if (shut(conn, ending, detail)) {
        if (ending == ENDED_TERMINATE_SENT || ending == ENDED_TERMINATE_RECEIVED)
            report_terminate(conn, ending, detail);
        soft->qp_fail(conn->qp);
        soft->qp_event(conn->qp, ending, detail);
    }
}

static bool progress(struct soft_engine *engine, bool woken)
{
    struct iwarp *conn = of_engine(engine);

    (void)woken;
    bool received = iwarp_receive(conn);
    return (received || engine->wants_write) && (iwarp_transmit(conn) || received);
}

static void transmit(struct soft_engine *engine, struct soft_qp *qp)
{
    (void)qp;
    iwarp_transmit(of_engine(engine));
}

static void stop(struct soft_engine *engine, struct soft_qp *qp)
{
    (void)qp;
    shut(of_engine(engine), ENDED_LOCALLY, 0);
}

static void detach(struct soft_engine *engine, struct soft_qp *qp)
{
    (void)qp;
    of_engine(engine)->qp = NULL;
}

static void release(struct soft_engine *engine)
{
    struct iwarp *conn = of_engine(engine);

    free(conn->unsent);
    free(conn->responses);
    free(conn->carry);
    free(conn->traced);
    free(conn);
}

bool iwarp_init(const void *api)
{
    soft = api;
    crc32c_init();
    return soft->version == SOFT_ABI_VERSION;
}

void *iwarp_create(void)
{
    static const struct soft_engine_ops ops = {progress, transmit, stop, detach, release};
    struct iwarp *conn = calloc(1, sizeof *conn);

    if (conn) {
        soft->engine_init(&conn->base, &ops, false);
        conn->fd = -1;
        conn->send_msn = conn->read_msn = conn->sent.send_msn = conn->sent.read_msn = 1;
    }
    return conn;
}

void iwarp_put(void *engine)
{
    soft->engine_put(engine);
}

static int start(struct iwarp *conn, struct soft_qp *qp, int fd)
{
    const struct iwarp_terms *terms = &conn->terms;

    conn->responses = malloc((terms->ird + 1) * sizeof *conn->responses);
    if (conn->flow.address_size)
        conn->traced = malloc(LARGEST_FPDU);
    if (!conn->responses)
        return ENOMEM;
    int error = soft->engine_watch(&conn->base, fd);
    if (error)
        return error;
    conn->qp = qp;
    conn->fd = fd;
    qp->state = SOFT_RTS;
    conn->sent.ready = terms->initiator ? terms->ready : READY_NONE;
    conn->awaits_ready_read = terms->initiator && terms->ready == READY_READ;
    conn->awaits_ready_send = !terms->initiator && terms->ready == READY_SEND;
    iwarp_measure_segment(conn);
    iwarp_transmit(conn);
    return 0;
}

int iwarp_start(void *qp, int fd, const struct iwarp_terms *terms, const struct iwarp_flow *flow)
{
    struct iwarp *conn = enter(qp);
    int error = EINVAL;

    if (!conn->ending && !conn->responses) {
        conn->terms = *terms;
        if (flow)
            conn->flow = *flow;
        error = start(conn, qp, fd);
    }
    soft->leave(&conn->base);
    return error;
}

bool iwarp_nudge(void *qp)
{
    struct iwarp *conn = enter(qp);
    bool unheard = conn->fd >= 0 && !conn->heard;

    if (unheard && !conn->sent.offset && !conn->sent.ready) {
        conn->sent.ready = READY_WRITE;
        iwarp_transmit(conn);
    }
    soft->leave(&conn->base);
    return unheard;
}

void iwarp_speak_first(void *qp)
{
    struct iwarp *conn = enter(qp);

    conn->heard = true;
    iwarp_transmit(conn);
    soft->leave(&conn->base);
}

uint64_t iwarp_ending(void *qp)
{
    struct iwarp *conn = enter(qp);
    uint64_t ending = (uint64_t)conn->ending << 32 | conn->ending_detail;

    soft->leave(&conn->base);
    return ending;
}
