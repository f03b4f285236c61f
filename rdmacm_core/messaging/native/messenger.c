/* A Messenger's life: its states, its completions, flushing and closing. See messenger.h. */
#include "protocol.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct messenger *messenger_create(struct host *host, const struct verbs_handles *verbs,
                                   const struct layout *layout)
{
    struct messenger *m = malloc(sizeof *m + layout->max_inline);

    if (!m)
        return NULL;
    *m = (struct messenger){.host = host, .verbs = *verbs, .layout = *layout};
    struct operations *queues[] = {&m->sends,   &m->receives, &m->peeks,  &m->transfers,
                                   &m->flushes, &m->probes,   &m->posted, &m->farewell};
    for (size_t i = 0; i < sizeof queues / sizeof *queues; i++)
        TAILQ_INIT(queues[i]);
    TAILQ_INIT(&m->receiver.inbox);
    if (!work_init(m)) {
        free(m);
        return NULL;
    }
    receive_repost(m);
    return m;
}

void messenger_destroy(struct messenger *m)
{
    messenger_end(m);
    for (struct message *message; (message = TAILQ_FIRST(&m->receiver.inbox)); free(message))
        TAILQ_REMOVE(&m->receiver.inbox, message, link);
    free(m);
}

/* Whether the cause says only that the fabric is gone, so that what came before it still counts. */
static bool merely_lost(const struct messenger *m)
{
    return m->cause.kind == CAUSE_COMPLETION || m->cause.kind == CAUSE_VERB ||
           m->cause.kind == CAUSE_HOST;
}

static bool unexplained(const struct messenger *m)
{
    return merely_lost(m) && (m->cause.kind != CAUSE_COMPLETION || m->cause.code == VERBS_FLUSHED);
}

/* What is found while the completions are drained happened first, and so replaces a bare loss. */
void fail(struct messenger *m, enum cause_kind kind, int code)
{
    bool explains = kind != CAUSE_HOST && kind != CAUSE_VERB;

    if (m->state != MESSENGER_ENDED &&
        (!failed(m) || (unexplained(m) && explains) || kind == CAUSE_NO_MEMORY))
        m->cause = (struct cause){.kind = kind, .code = code};
}

void violation(struct messenger *m, const char *format, ...)
{
    va_list arguments;

    m->cause.kind = CAUSE_VIOLATION;
    va_start(arguments, format);
    vsnprintf(m->cause.text, sizeof m->cause.text, format, arguments);
    va_end(arguments);
}

static void finish_all(struct messenger *m, struct operations *queue)
{
    for (struct operation *first; (first = TAILQ_FIRST(queue));) {
        m->dropped_send |= queue == &m->sends && first->detached;
        finish(m, first, OUTCOME_ENDED);
    }
}

void messenger_end(struct messenger *m)
{
    if (m->state == MESSENGER_ENDED)
        return;
    fail(m, CAUSE_HOST, 0);
    m->state = MESSENGER_ENDED;
    work_release(m);
    intake_release(m);
    free(m->receiver.fragments);
    struct operations *queues[] = {&m->posted, &m->sends,   &m->receives,  &m->peeks,
                                   &m->probes, &m->flushes, &m->transfers, &m->farewell};
    for (size_t i = 0; i < sizeof queues / sizeof *queues; i++)
        finish_all(m, queues[i]);
    m->host->notice(m->host, NOTICE_ENDED, 0);
}

static void handle(struct messenger *m, const struct verbs_completion *completion)
{
    if (completion->status)
        fail(m, CAUSE_COMPLETION, completion->status);
    else if (completion->id > FIRST_SEND_ID && completion->id <= m->work.last)
        work_complete(m, completion->id);
    else if (completion->id == m->receiver.slots_used % m->layout.slot_count &&
             completion->length <= m->layout.slot_size)
        receive_on_slot(m, completion->length);
    else
        fail(m, CAUSE_VERB, EIO);
}

static bool handle_completions(struct messenger *m)
{
    struct verbs_completion completions[VERBS_BATCH];
    int count = m->verbs.calls->poll(m->verbs.cq, completions, VERBS_BATCH);

    if (count < 0)
        fail(m, CAUSE_VERB, -count);
    for (int i = 0; i < count && (!failed(m) || merely_lost(m)); i++)
        handle(m, &completions[i]);
    return count > 0;
}

static bool earlier_is_unposted(const struct operations *queue, const struct operation *flush)
{
    return !TAILQ_EMPTY(queue) && TAILQ_FIRST(queue)->serial < flush->serial;
}

/* A READ is answered after all that was posted before it, by the peer's adapter alone. Without READ
 * every request is signalled, and the transport promises that a completion is as good. */
static void post_probes(struct messenger *m)
{
    struct operation *first;

    while ((first = TAILQ_FIRST(&m->flushes)) && !earlier_is_unposted(&m->sends, first) &&
           !earlier_is_unposted(&m->transfers, first))
        enqueue(&m->probes, first);
    if (TAILQ_EMPTY(&m->probes) || work_room(m) <= 0)
        return;
    struct verbs_request probe = {.opcode = VERBS_READ,
                                  .address = m->layout.probe_sink.address,
                                  .lkey = m->layout.probe_sink.lkey,
                                  .length = m->terms.probe_length,
                                  .remote_address = m->terms.probe_address,
                                  .rkey = m->terms.probe_key,
                                  .signaled = true};
    if (m->terms.reads)
        work_post(m, &probe, NULL, 1);
    while ((first = TAILQ_FIRST(&m->probes))) {
        first->last_request = m->work.last;
        first->covers = m->counters.messages_sent + m->writes;
        settle(m, first);
    }
}

static bool unconfirmed(const struct messenger *m)
{
    bool answered = (uint32_t)m->counters.messages_sent == m->sender.peer_has && !m->writes;

    return !answered && m->counters.messages_sent + m->writes > m->confirmed;
}

/* Confirm first: once the peer has our CLOSE, it may go without answering anything. */
static void say_goodbye(struct messenger *m, struct operation *farewell)
{
    if (!TAILQ_EMPTY(&m->sends) || m->open_transfers || work_room(m) <= 0)
        return;
    if (unconfirmed(m) && !farewell->covers) {
        struct operation *flush = operation_create(OPERATION_FLUSH, 0);

        if (!flush)
            return fail(m, CAUSE_NO_MEMORY, 0);
        farewell->covers = m->counters.messages_sent + m->writes;
        flush->detached = true;
        enqueue(&m->probes, flush);
        post_probes(m);
    }
    if (unconfirmed(m))
        return;
    if (!m->layout.raw) {
        bool abrupt = farewell->kind == OPERATION_CLOSE_ABRUPTLY;

        work_control(m, (struct control){.kind = FRAME_CLOSE, .word = abrupt});
        farewell->last_request = m->work.last + m->work.control_count;
    }
    settle(m, farewell);
}

/* Post whatever can go. Every call from the host that changes anything ends with this. */
void advance(struct messenger *m)
{
    if (m->state == MESSENGER_ENDED)
        return;
    if (!failed(m)) {
        intake_advance(m);
        transfer_advance(m);
        send_advance(m);
        post_probes(m);
        receive_advance(m);
    }
    if (!failed(m) && !TAILQ_EMPTY(&m->farewell))
        say_goodbye(m, TAILQ_FIRST(&m->farewell));
    while (merely_lost(m) && handle_completions(m))
        ;
    if (failed(m))
        messenger_end(m);
}

bool messenger_poll(struct messenger *m)
{
    if (m->state == MESSENGER_ENDED)
        return false;
    bool any = handle_completions(m);
    if (any || failed(m))
        advance(m);
    return any;
}

void messenger_transmit(struct messenger *m)
{
    if (m->work.untransmitted && m->verbs.calls->transmit && m->state != MESSENGER_ENDED)
        m->verbs.calls->transmit(m->verbs.qp);
    m->work.untransmitted = false;
}

void messenger_meet(struct messenger *m, const struct terms *terms)
{
    m->terms = *terms;
    m->sender.credits = terms->credits;
    m->sender.payload_size = smaller(terms->slot_size, m->layout.max_frame) - HEADER_SIZE;
}

void messenger_open(struct messenger *m, const struct proof *proof)
{
    if (m->state != MESSENGER_CONNECTING)
        return;
    m->state = MESSENGER_OPEN;
    m->opened = true;
    if (proof) {
        struct memory part = {.bytes = (char *)proof->bytes, .length = sizeof proof->bytes};

        work_send(m, &(struct frame){.kind = FRAME_COMMIT},
                  &(struct buffers){.parts = &part, .count = 1}, 0, part.length);
    }
    advance(m);
}

void messenger_set_receive_limit(struct messenger *m, uint64_t limit)
{
    m->receiver.limit = limit;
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

/* Sends that were taken as a copy, or are committed, still go. Everything else is given up. */
static void give_up_all(struct messenger *m, struct operations *queue)
{
    for (struct operation *each = TAILQ_FIRST(queue), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (each->kind != OPERATION_SEND || !(each->detached || queue == &m->posted))
            give_up(m, each, OUTCOME_ENDED);
    }
}

static void start_close(struct messenger *m, struct operation *farewell)
{
    struct operations *queues[] = {&m->posted, &m->probes,   &m->flushes, &m->transfers,
                                   &m->sends,  &m->receives, &m->peeks};

    m->state = MESSENGER_CLOSING;
    for (size_t i = 0; i < sizeof queues / sizeof *queues; i++)
        give_up_all(m, queues[i]);
    enqueue(&m->farewell, farewell);
}

void messenger_start(struct messenger *m, struct operation *operation)
{
    operation->serial = ++m->serials;
    m->open_transfers += operation->kind == OPERATION_TRANSFER;
    if (operation->kind == OPERATION_RECEIVE || operation->kind == OPERATION_PEEK)
        receive_start(m, operation);
    else if (m->state >= MESSENGER_CLOSING)
        finish(m, operation, OUTCOME_ENDED);
    else if (is_close(operation))
        start_close(m, operation);
    else if (operation->kind == OPERATION_SEND)
        send_start(m, operation);
    else if (operation->kind == OPERATION_TRANSFER)
        transfer_start(m, operation);
    else
        enqueue(operation->kind == OPERATION_FLUSH ? &m->flushes : &m->probes, operation);
    advance(m);
}

void messenger_announce_abort(struct messenger *m)
{
    if (m->state == MESSENGER_OPEN && !m->layout.raw && work_room(m) > 0) {
        work_control(m, (struct control){.kind = FRAME_CLOSE, .word = 1});
        messenger_transmit(m);
    }
}

void messenger_lose(struct messenger *m)
{
    fail(m, CAUSE_HOST, 0);
    advance(m);
}

void want_rest(struct messenger *m)
{
    if (!m->restless)
        m->host->notice(m->host, NOTICE_WANTS_REST, 0);
    m->restless = true;
}

void messenger_provide(struct messenger *m, enum notice asked, const struct memory *pool)
{
    if (m->state == MESSENGER_ENDED)
        return;
    if (asked == NOTICE_WANTS_WINDOWS) {
        intake_provide(m, pool);
    } else {
        m->work.staging_state = pool ? POOL_PRESENT : POOL_DENIED;
        m->work.staging.memory = pool ? *pool : (struct memory){0};
    }
    want_rest(m);
    advance(m);
}

bool messenger_rest(struct messenger *m)
{
    struct work_queue *work = &m->work;
    uint64_t activity = m->receiver.slots_used + m->counters.messages_sent;
    bool quiet = activity == m->activity_at_rest;

    m->activity_at_rest = activity;
    if (m->state == MESSENGER_ENDED)
        return true;
    if (!quiet || !TAILQ_EMPTY(&m->sends) || work->staging.taken != work->staging.freed ||
        work->staging_state == POOL_WANTED || !intake_rest(m))
        return false;
    work->staging_state = POOL_ABSENT;
    if (m->verbs.calls->discard_slots)
        m->verbs.calls->discard_slots(m->verbs.qp, m->layout.slots.bytes, m->layout.slots.length);
    m->receiver.slots_at_rest = m->receiver.slots_used;
    m->restless = false;
    return true;
}

enum messenger_state messenger_state(const struct messenger *m)
{
    return m->state;
}

bool messenger_opened(const struct messenger *m)
{
    return m->opened;
}

struct proof messenger_proof(const struct messenger *m)
{
    return m->proof;
}

const struct cause *messenger_cause(const struct messenger *m)
{
    return &m->cause;
}

struct counters messenger_counters(const struct messenger *m)
{
    return m->counters;
}

uint64_t messenger_completions(const struct messenger *m)
{
    return m->counters.answers + m->counters.retired;
}

bool messenger_in_doubt(const struct messenger *m)
{
    /* Only its CLOSE shows that a peer has gone: a cut link can look like any other ending. */
    bool peer_left = m->cause.kind == CAUSE_PEER_CLOSED || m->cause.kind == CAUSE_PEER_ABORTED;

    return !peer_left && (m->dropped_send || !TAILQ_EMPTY(&m->sends) || unconfirmed(m));
}

bool messenger_busy(const struct messenger *m)
{
    return !TAILQ_EMPTY(&m->sends) || m->open_transfers || !TAILQ_EMPTY(&m->posted) ||
           !TAILQ_EMPTY(&m->farewell);
}
