/* A connection's life, and the engine operations that the core calls. */
#include "shm.h"

#include <errno.h>
#include <stdlib.h>

/* More of a transfer is likely to follow, and waking for it would take longer than this. */
#define STAY_AWAKE_NS 50000
/* A caller that hears of each part soon can post more READs, or say where a message is to go. */
#define ENOUGH_WHILE_AWAKE (48 * 1024)
#define WORTH_TRIMMING (8 * 1024)

const struct soft_api *soft;

static struct connection *of_engine(struct soft_engine *engine)
{
    return (struct connection *)engine;
}

static struct connection *enter(void *qp)
{
    struct soft_engine *engine = ((struct soft_qp *)qp)->engine;

    soft->enter(engine);
    return of_engine(engine);
}

static void shut(struct connection *conn, struct shm_ending ending)
{
    if (conn->ended)
        return;
    conn->ended = true;
    conn->ending = ending;
    conn->qp = NULL;
    conn->engine.wants_write = false;
    soft->engine_watch(&conn->engine, -1);
    link_close(&conn->link, ending.by_peer ? FAULT_NONE : ending.fault);
}

static void end(struct connection *conn, struct shm_ending ending)
{
    struct soft_qp *qp = conn->qp;
    bool trespass = ending.fault >= FAULT_KEY && ending.fault <= FAULT_ACCESS;

    shut(conn, ending);
    if (ending.by_peer && ending.fault)
        soft->async_event(qp, SOFT_QP_FATAL);
    else if (ending.fault > FAULT_LOCAL) /* which has its completion */
        soft->async_event(qp, trespass ? SOFT_QP_ACCESS_ERR : SOFT_QP_REQ_ERR);
    soft->qp_fail(qp);
    soft->qp_event(qp, EVENT_ENDED, 0);
}

/* Take in what link_poll has found, and send what can be sent. Returns whether anything moved. */
static bool exchange(struct connection *conn, uint64_t enough)
{
    struct link *link = &conn->link;
    uint64_t before = link->written + link->consumed;

    soft->pd_hold(conn->qp->pd);
    enum shm_fault fault = shm_receive(conn, enough);
    if (!fault)
        fault = shm_transmit(conn);
    soft->pd_release(conn->qp->pd);
    if (fault) {
        end(conn, (struct shm_ending){.fault = fault});
        return true;
    }
    if (conn->in_transfer) {
        conn->in_transfer = false;
        conn->awake_until = soft->now() + STAY_AWAKE_NS;
    }
    if (!conn->trim_wanted && link->written - conn->trimmed_at > WORTH_TRIMMING) {
        conn->trim_wanted = true;
        soft->qp_event(conn->qp, EVENT_PAGES_IN_USE, 0);
    }
    return link->written + link->consumed != before;
}

static bool stays_awake(const struct connection *conn)
{
    return soft->now() < conn->awake_until && !link_shares_cpu(&conn->link);
}

static bool progress(struct soft_engine *engine, bool woken)
{
    struct connection *conn = of_engine(engine);

    if (!conn->qp)
        return false;
    bool naps = woken && !stays_awake(conn), gone = naps && !link_nap(&conn->link);
    bool due = link_poll(&conn->link) || engine->wants_write || shm_has_output(conn);
    bool worked = due && exchange(conn, naps ? RING_SIZE : ENOUGH_WHILE_AWAKE);
    if (gone && conn->qp) /* but only now, since what it sent before it went still counts */
        end(conn, (struct shm_ending){.by_peer = true, .fault = conn->link.theirs->fault});
    return worked || gone;
}

static void transmit(struct soft_engine *engine, struct soft_qp *qp)
{
    (void)qp;
    if (shm_has_output(of_engine(engine)))
        exchange(of_engine(engine), 0);
}

static void stop(struct soft_engine *engine, struct soft_qp *qp)
{
    (void)qp;
    shut(of_engine(engine), (struct shm_ending){0});
}

static void release(struct soft_engine *engine)
{
    free(of_engine(engine));
}

bool shm_init(const void *api)
{
    soft = api;
    return soft->version == SOFT_ABI_VERSION;
}

void *shm_create(void)
{
    static const struct soft_engine_ops ops = {.progress = progress,
                                               .transmit = transmit,
                                               .stop = stop,
                                               .detach = stop,
                                               .release = release};
    struct connection *conn = calloc(1, sizeof *conn);

    if (conn)
        soft->engine_init(&conn->engine, &ops, false);
    return conn;
}

void shm_put(void *engine)
{
    soft->engine_put(engine);
}

int shm_open_ring(void *qp)
{
    struct connection *conn = enter(qp);
    int result = conn->ended || conn->link.ours ? -EINVAL : link_open(&conn->link);

    soft->leave(&conn->engine);
    return result;
}

int shm_start(void *qp, int socket, int peers_ring, uint32_t ird, uint32_t ord)
{
    struct connection *conn = enter(qp);
    bool fits = conn->link.ours && !conn->link.theirs && ird <= MOST_READS;
    int error = fits ? link_join(&conn->link, socket, peers_ring) : EINVAL;

    if (!error && !(error = soft->engine_watch(&conn->engine, socket))) {
        conn->qp = qp;
        conn->qp->state = SOFT_RTS;
        conn->ird = ird;
        conn->ord = ord;
    }
    soft->leave(&conn->engine);
    return error;
}

bool shm_trim(void *qp)
{
    struct connection *conn = enter(qp);
    uint64_t written = conn->link.written;
    bool done = !conn->qp || (written == conn->written_at_last_look && link_trim(&conn->link));

    conn->written_at_last_look = written;
    if (done) {
        conn->trimmed_at = written;
        conn->trim_wanted = false;
    }
    soft->leave(&conn->engine);
    return done;
}

struct shm_ending shm_ending(void *qp)
{
    struct connection *conn = enter(qp);
    struct shm_ending ending = conn->ending;

    soft->leave(&conn->engine);
    return ending;
}
