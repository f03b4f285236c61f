/* Flushes, probes and closing: all that learns what the peer has.
 *
 * A READ is answered after all that was posted before it on its rail, by the peer's adapter alone.
 * Without READ every request is signalled, and the transport promises that a completion is as good.
 * Only the stream's rail is asked, since WRITEs on any other are done only once they are proven.
 */
#include "protocol.h"

uint64_t confirm_post(struct rail *rail, struct target target)
{
    struct verbs_request probe = {.opcode = VERBS_READ,
                                  .address = rail->layout.probe_sink.address,
                                  .lkey = rail->layout.probe_sink.lkey,
                                  .length = target.length,
                                  .remote_address = target.address,
                                  .rkey = target.rkey,
                                  .signaled = true};

    if (rail->terms.reads)
        work_post(rail, &probe, NULL, 1);
    return rail->work.last;
}

void rail_probe(struct rail *rail)
{
    rail->probes.wanted = true;
    advance(rail->m);
}

void confirm_start(struct messenger *m, struct operation *operation)
{
    struct confirmations *confirmations = &m->confirmations;

    enqueue(is_close(operation)                  ? &confirmations->farewell
            : operation->kind == OPERATION_FLUSH ? &confirmations->flushes
                                                 : &confirmations->probes,
            operation);
}

static uint64_t to_confirm(const struct messenger *m)
{
    return m->counters.messages_sent + m->confirmations.writes;
}

bool unconfirmed(const struct messenger *m)
{
    bool answered =
        (uint32_t)m->counters.messages_sent == m->sender.peer_has && !m->confirmations.writes;

    return !answered && to_confirm(m) > m->confirmations.confirmed;
}

void confirm_retire(struct rail *rail)
{
    struct messenger *m = rail->m;
    struct confirmations *confirmations = &m->confirmations;
    struct operation *first;

    while ((first = TAILQ_FIRST(&rail->probes.answered_by)) &&
           first->last_request <= rail->work.retired) {
        confirmations->confirmed = larger(confirmations->confirmed, first->covers);
        finish(m, first, OUTCOME_DONE);
    }
    if (rail->probes.close_request && rail->probes.close_request <= rail->work.retired) {
        fail(m, CAUSE_HOST);
        finish_all(m, &confirmations->farewell, OUTCOME_DONE);
    }
}

void confirm_on_loss(struct rail *rail)
{
    while (!TAILQ_EMPTY(&rail->probes.answered_by))
        enqueue(&rail->m->confirmations.probes, TAILQ_FIRST(&rail->probes.answered_by));
}

static bool follows_open_work(const struct messenger *m, const struct operation *flush)
{
    const struct operation *send = TAILQ_FIRST(&m->sender.sends);
    const struct transfer *transfer = TAILQ_FIRST(&m->transfers.open);

    return (send && send->serial < flush->serial) ||
           (transfer && transfer->operation->serial < flush->serial);
}

static void post_probes(struct messenger *m)
{
    struct confirmations *confirmations = &m->confirmations;
    struct operation *first;

    while ((first = TAILQ_FIRST(&confirmations->flushes)) && !follows_open_work(m, first))
        enqueue(&confirmations->probes, first);
    struct rail *rail = TAILQ_EMPTY(&confirmations->probes) ? NULL : stream_caught_up(m);
    if (!rail || work_room(rail) <= 0)
        return;
    uint64_t request = confirm_post(rail, rail->terms.probe);
    while ((first = TAILQ_FIRST(&confirmations->probes))) {
        first->last_request = request;
        first->covers = to_confirm(m);
        enqueue(&rail->probes.answered_by, first);
    }
    if (!broken(rail))
        confirm_retire(rail);
}

/* It goes on every rail, since any may be dead. Its count keeps it from overtaking a message. */
static void send_close(struct messenger *m, bool abrupt, uint64_t messages)
{
    EACH_RAIL (rail, m) {
        if (!usable(rail) || rail->probes.close_request || work_room(rail) <= 0)
            continue;
        work_control(rail, (struct control){.kind = FRAME_CLOSE, .word = abrupt, .size = messages});
        rail->probes.close_request = rail->work.last;
        m->confirmations.said_goodbye = true;
    }
}

/* Confirm first: once the peer has our CLOSE, it may go without answering anything. */
static void say_goodbye(struct messenger *m, struct operation *farewell)
{
    if (!TAILQ_EMPTY(&m->sender.sends) || m->transfers.count)
        return;
    if (unconfirmed(m) && !farewell->covers) {
        struct operation *flush = operation_create(OPERATION_FLUSH, 0);

        if (!flush)
            return fail(m, CAUSE_NO_MEMORY);
        farewell->covers = to_confirm(m);
        flush->detached = true;
        enqueue(&m->confirmations.probes, flush);
        post_probes(m);
    }
    if (unconfirmed(m) || failed(m))
        return;
    if (!m->raw)
        return send_close(m, farewell->kind == OPERATION_CLOSE_ABRUPTLY, m->counters.messages_sent);
    fail(m, CAUSE_HOST);
    finish(m, farewell, OUTCOME_DONE);
}

void messenger_announce_abort(struct messenger *m)
{
    if (!m->raw) {
        send_close(m, true, 0);
        messenger_transmit(m);
    }
}

static void heed_farewell(struct messenger *m)
{
    const struct confirmations *confirmations = &m->confirmations;

    if (!m->rejoins || m->counters.messages_received >= confirmations->peer_sent)
        fail(m, confirmations->peer_farewell);
}

void confirm_on_close(struct messenger *m, const struct frame *frame)
{
    m->confirmations.peer_farewell = frame->word ? CAUSE_PEER_ABORTED : CAUSE_PEER_CLOSED;
    m->confirmations.peer_sent = frame->size;
    heed_farewell(m);
}

void confirm_advance(struct messenger *m)
{
    EACH_RAIL (rail, m) {
        if (rail->probes.wanted && rail->committed && !broken(rail) && work_room(rail) > 0) {
            rail->probes.wanted = false;
            rail->probes.request = confirm_post(rail, rail->terms.probe);
        }
    }
    post_probes(m);
    if (m->confirmations.peer_farewell)
        heed_farewell(m);
    if (!TAILQ_EMPTY(&m->confirmations.farewell))
        say_goodbye(m, TAILQ_FIRST(&m->confirmations.farewell));
}

bool confirm_pending(const struct messenger *m)
{
    const struct confirmations *confirmations = &m->confirmations;
    const struct rail *rail = m->stream.rail;

    return !TAILQ_EMPTY(&confirmations->farewell) || !TAILQ_EMPTY(&confirmations->probes) ||
           (rail && !TAILQ_EMPTY(&rail->probes.answered_by));
}
