/* A Messenger's life, and the round in which each of its parts posts what it can. */
#include "protocol.h"

#include <stdlib.h>

struct messenger *messenger_create(struct host *host, bool raw, uint64_t max_message_size)
{
    struct messenger *m = malloc(sizeof *m);

    if (!m)
        return NULL;
    *m = (struct messenger){.host = host, .raw = raw, .max_message_size = max_message_size};
    struct operations *queues[] = {&m->sender.sends,         &m->sender.posted,
                                   &m->inbox.receives,       &m->inbox.peeks,
                                   &m->transfers.unposted,   &m->confirmations.flushes,
                                   &m->confirmations.probes, &m->confirmations.farewell};
    for (size_t i = 0; i < sizeof queues / sizeof *queues; i++)
        TAILQ_INIT(queues[i]);
    TAILQ_INIT(&m->rails);
    TAILQ_INIT(&m->inbox.messages);
    TAILQ_INIT(&m->transfers.open);
    TAILQ_INIT(&m->transfers.notifying);
    TAILQ_INIT(&m->lost_batches);
    STAILQ_INIT(&m->stream.replay);
    return m;
}

void messenger_destroy(struct messenger *m)
{
    messenger_end(m);
    while (!TAILQ_EMPTY(&m->rails))
        rail_free(TAILQ_FIRST(&m->rails));
    for (struct message *message; (message = TAILQ_FIRST(&m->inbox.messages)); free(message))
        TAILQ_REMOVE(&m->inbox.messages, message, link);
    free(m);
}

void fail(struct messenger *m, enum cause_kind kind)
{
    if (!failed(m))
        m->cause.kind = kind;
}

/* Whether the program has been told that this would be seen to, and has not taken that back. */
static bool promised(const struct operation *operation)
{
    return operation->transfer ? operation->transfer->held && operation->verdict == OUTCOME_DONE
                               : operation->kind == OPERATION_SEND && operation->detached;
}

static void drop(struct messenger *m, struct operation *operation)
{
    m->dropped |= promised(operation);
    finish(m, operation, OUTCOME_ENDED);
}

void messenger_end(struct messenger *m)
{
    if (m->state == MESSENGER_ENDED)
        return;
    fail(m, CAUSE_HOST);
    m->state = MESSENGER_ENDED;
    intake_discard(m);
    EACH_RAIL (rail, m)
        rail_release(rail);
    batches_free(&m->lost_batches);
    stream_free(&m->stream.replay);
    answers_release(m);
    free(m->receiver.fragments);
    while (!TAILQ_EMPTY(&m->transfers.open))
        drop(m, TAILQ_FIRST(&m->transfers.open)->operation);
    while (!TAILQ_EMPTY(&m->sender.sends))
        drop(m, TAILQ_FIRST(&m->sender.sends));
    struct operations *queues[] = {&m->sender.posted,         &m->inbox.receives,
                                   &m->inbox.peeks,           &m->confirmations.probes,
                                   &m->confirmations.flushes, &m->confirmations.farewell};
    for (size_t i = 0; i < sizeof queues / sizeof *queues; i++)
        finish_all(m, queues[i], OUTCOME_ENDED);
    m->host->notice(m->host, NULL, NOTICE_ENDED, 0);
}

/* What the peer waits for goes first, so that our own messages cannot crowd it out. */
static void post_all(struct messenger *m)
{
    EACH_RAIL (rail, m) {
        fence_advance(rail);
        answers_send(rail);
    }
    stream_advance(m);
    intake_advance(m);
    transfer_advance(m);
    send_advance(m);
    confirm_advance(m);
    EACH_RAIL (rail, m)
        receive_advance(rail);
}

/* Post whatever can go. Every call from the host that changes anything ends with this. */
void advance(struct messenger *m)
{
    while (!failed(m)) {
        post_all(m);
        if (!rails_note_losses(m))
            break;
    }
    if (failed(m))
        messenger_end(m);
}

bool messenger_poll(struct messenger *m)
{
    bool any = false;

    EACH_RAIL (rail, m)
        any |= rail->state < RAIL_LOST && !failed(m) && (rail_poll(rail) || broken(rail));
    if (any)
        advance(m);
    return any;
}

void messenger_transmit(struct messenger *m)
{
    EACH_RAIL (rail, m) {
        if (rail->work.untransmitted && rail->verbs.calls->transmit && rail->state < RAIL_LOST)
            rail->verbs.calls->transmit(rail->verbs.qp);
        rail->work.untransmitted = false;
    }
}

void messenger_set_receive_limit(struct messenger *m, uint64_t limit)
{
    m->inbox.limit = limit;
    advance(m);
}

static void give_up(struct messenger *m, struct operation *operation, enum outcome why)
{
    if (operation->kind == OPERATION_SEND)
        send_cancel(m, operation, why);
    else if (operation->kind == OPERATION_TRANSFER)
        transfer_cancel(m, operation, why);
    else if (operation->kind == OPERATION_RECEIVE && !intake_withdraw(m, operation))
        operation->verdict = why;
    else
        finish(m, operation, why);
}

void messenger_cancel(struct messenger *m, struct operation *operation)
{
    if (operation->outcome == OUTCOME_PENDING) {
        give_up(m, operation, OUTCOME_CANCELLED);
        advance(m);
    }
}

static void give_up_calls(struct messenger *m, struct operations *queue)
{
    for (struct operation *each = TAILQ_FIRST(queue), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (!promised(each))
            give_up(m, each, OUTCOME_ENDED);
    }
}

/* What has been promised still goes, and so do sends that are committed. Calls that wait fail. */
static void start_close(struct messenger *m, struct operation *farewell)
{
    struct operations *queues[] = {&m->confirmations.probes, &m->confirmations.flushes,
                                   &m->sender.sends, &m->inbox.receives, &m->inbox.peeks};

    m->state = MESSENGER_CLOSING;
    EACH_RAIL (rail, m)
        give_up_calls(m, &rail->probes.answered_by);
    for (size_t i = 0; i < sizeof queues / sizeof *queues; i++)
        give_up_calls(m, queues[i]);
    /* One that is not held has no notice, so its end finishes no other. */
    for (struct transfer *each = TAILQ_FIRST(&m->transfers.open), *next; each; each = next) {
        next = TAILQ_NEXT(each, open);
        if (!each->held)
            give_up(m, each->operation, OUTCOME_ENDED);
    }
    confirm_start(m, farewell);
}

void messenger_start(struct messenger *m, struct operation *operation)
{
    bool receives = operation->kind == OPERATION_RECEIVE || operation->kind == OPERATION_PEEK;

    operation->serial = ++m->serials;
    if (receives)
        inbox_start(m, operation);
    else if (m->state >= MESSENGER_CLOSING)
        finish(m, operation, OUTCOME_ENDED);
    else if (is_close(operation))
        start_close(m, operation);
    else if (operation->kind == OPERATION_SEND)
        send_start(m, operation);
    else if (operation->kind == OPERATION_TRANSFER)
        transfer_start(m, operation);
    else
        confirm_start(m, operation);
    if (!receives)
        want_watch(m);
    advance(m);
}

void want_rest(struct messenger *m)
{
    if (!m->restless)
        m->host->notice(m->host, NULL, NOTICE_WANTS_REST, 0);
    m->restless = true;
}

static bool rest_rails(struct messenger *m, bool only_ask)
{
    EACH_RAIL (rail, m)
        if (rail->state < RAIL_SHUT && !(work_rest(rail, only_ask) && windows_rest(rail, only_ask)))
            return false;
    return true;
}

bool messenger_rest(struct messenger *m)
{
    uint64_t activity = m->counters.messages_sent;

    EACH_RAIL (rail, m)
        activity += rail->slots.used + rail->work.staging.taken;
    bool quiet = activity == m->activity_at_rest;
    m->activity_at_rest = activity;
    if (m->state == MESSENGER_ENDED)
        return true;
    if (!quiet || !TAILQ_EMPTY(&m->sender.sends) || m->intake.message.state != INCOMING_NONE ||
        !rest_rails(m, true))
        return false;
    rest_rails(m, false);
    EACH_RAIL (rail, m)
        receive_rest(rail);
    m->intake.offers_at_rest = m->intake.offers;
    m->restless = false;
    return true;
}

void want_watch(struct messenger *m)
{
    if (m->rejoins && !m->watched)
        m->host->notice(m->host, NULL, NOTICE_WANTS_WATCH, 0);
    m->watched = true;
}

bool messenger_unwatch(struct messenger *m)
{
    bool needed = messenger_busy(m) || !STAILQ_EMPTY(&m->stream.replay);

    EACH_RAIL (rail, m)
        needed |= usable(rail) && rail_status(rail).unproven;
    m->watched = needed;
    return !needed;
}

enum messenger_state messenger_state(const struct messenger *m)
{
    return m->state;
}

static bool in_doubt(const struct messenger *m)
{
    /* Only its CLOSE shows that a peer has gone: a cut link can look like any other ending. */
    bool peer_left = m->cause.kind == CAUSE_PEER_CLOSED || m->cause.kind == CAUSE_PEER_ABORTED;
    bool open = !TAILQ_EMPTY(&m->sender.sends) || m->transfers.count;

    return !peer_left && (m->dropped || open || unconfirmed(m));
}

struct status messenger_status(const struct messenger *m)
{
    return (struct status){m->state, m->cause, in_doubt(m), messenger_busy(m), m->counters};
}

uint64_t messenger_completions(const struct messenger *m)
{
    return m->completions;
}

bool messenger_busy(const struct messenger *m)
{
    return !TAILQ_EMPTY(&m->sender.sends) || !TAILQ_EMPTY(&m->sender.posted) ||
           m->transfers.count || confirm_pending(m) || fence_pending(m);
}

void *messenger_front(const struct messenger *m)
{
    const struct rail *likely = m->receiver.rail ? m->receiver.rail : m->stream.rail;

    if (likely)
        return likely->context;
    EACH_RAIL (rail, m)
        if (rail->state < RAIL_LOST)
            return rail->context;
    return NULL;
}
