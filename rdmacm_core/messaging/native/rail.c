/* A rail's life: made, committed, up, lost and shut. fence.c sees to what comes after.
 *
 * Where rails may rejoin, a client uses one only after the listener's JOINED. So the peer knows
 * every rail that has carried anything, and one that is lost before it was up leaves nothing to
 * settle.
 */
#include "protocol.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct rail *rail_create(struct messenger *m, void *context, const struct verbs_handles *verbs,
                         const struct layout *layout)
{
    bool room = m->rail_count < MOST_RAILS && m->state != MESSENGER_ENDED;
    struct rail *rail = room ? malloc(sizeof *rail + layout->max_inline) : NULL;

    if (!rail)
        return NULL;
    *rail = (struct rail){.m = m, .context = context, .verbs = *verbs, .layout = *layout};
    STAILQ_INIT(&rail->log.frames);
    TAILQ_INIT(&rail->bulk.batches);
    TAILQ_INIT(&rail->probes.answered_by);
    keys_init(rail);
    if (!work_init(rail)) {
        free(rail);
        return NULL;
    }
    TAILQ_INSERT_TAIL(&m->rails, rail, link);
    m->rail_count++;
    receive_repost(rail);
    return rail;
}

void rail_notice(struct rail *rail, enum notice notice, uint64_t size)
{
    rail->m->host->notice(rail->m->host, rail->context, notice, size);
}

void rail_meet(struct rail *rail, const struct terms *terms)
{
    struct messenger *m = rail->m;

    rail->terms = *terms;
    rail->met = true;
    if (!terms->number) {
        m->peer_max_message_size = terms->max_message_size;
        m->rejoins = m->transfers.expects_rail = terms->rejoins;
        m->window_limit = rail->layout.max_request;
    }
    stream_meet(rail);
    receive_meet(rail);
}

static void note_commit(struct rail *rail)
{
    rail->state = RAIL_COMMITTED;
    rail->committed = true;
    if (rail->m->state == MESSENGER_CONNECTING)
        rail->m->state = MESSENGER_OPEN;
}

static void come_up(struct rail *rail)
{
    rail->state = RAIL_UP;
    rail->was_up = rail->m->established = true;
    rail->m->rails_up++;
}

void rail_commit(struct rail *rail, const struct proof *proof)
{
    if (rail->state != RAIL_CONNECTING)
        return;
    note_commit(rail);
    work_send_frame(
        rail, &(struct frame){.kind = FRAME_COMMIT, .body = proof->bytes, .length = sizeof *proof});
    if (rail->m->rejoins)
        rail->awaits_joined = true;
    else
        come_up(rail);
    advance(rail->m);
}

void rail_admit(struct rail *rail)
{
    struct messenger *m = rail->m;

    if (m->raw && rail->state == RAIL_CONNECTING)
        note_commit(rail);
    if (rail->state != RAIL_COMMITTED)
        return;
    come_up(rail);
    if (m->rejoins)
        work_control(rail, (struct control){.kind = FRAME_JOINED});
    advance(m);
}

bool rail_on_greeting(struct rail *rail, const struct frame *frame)
{
    if (frame->kind == FRAME_COMMIT && rail->state == RAIL_CONNECTING && rail->met) {
        memcpy(&rail->proof, frame->body, smaller(frame->length, sizeof rail->proof));
        note_commit(rail);
    } else if (frame->kind == FRAME_JOINED && rail->state == RAIL_COMMITTED &&
               rail->awaits_joined) {
        come_up(rail);
    } else {
        return false;
    }
    rail_notice(rail, NOTICE_RAIL_CHANGED, 0);
    return true;
}

/* What is found while the completions are drained happened first, and so replaces a bare loss. */
void rail_fail(struct rail *rail, enum cause_kind kind, int code)
{
    const struct cause *known = &rail->cause;
    bool bare = known->kind == CAUSE_HOST || known->kind == CAUSE_VERB ||
                (known->kind == CAUSE_COMPLETION && known->code == VERBS_FLUSHED);

    if (rail->state < RAIL_LOST && (!known->kind || (bare && kind == CAUSE_COMPLETION)))
        rail->cause = (struct cause){.kind = kind, .code = code};
}

/* It ends the connection, or a replay would bring down each rail in turn. But a rail that is still
 * joining may be a stranger's. */
void violation(struct rail *rail, const char *format, ...)
{
    struct messenger *m = rail->m;
    struct cause *cause = m->established && !rail->was_up ? &rail->cause : &m->cause;
    va_list arguments;

    if (failed(m))
        return;
    cause->kind = CAUSE_VIOLATION;
    va_start(arguments, format);
    vsnprintf(cause->text, sizeof cause->text, format, arguments);
    va_end(arguments);
}

static void handle(struct rail *rail, const struct verbs_completion *completion)
{
    if (completion->status)
        rail_fail(rail, CAUSE_COMPLETION, completion->status);
    else if (completion->id > FIRST_SEND_ID && completion->id <= rail->work.last)
        work_complete(rail, completion->id);
    else if (completion->id == rail->slots.used % rail->layout.slot_count &&
             completion->length <= rail->layout.slot_size)
        receive_on_slot(rail, completion->length);
    else
        rail_fail(rail, CAUSE_VERB, EIO);
}

static bool heeded(const struct rail *rail)
{
    return !failed(rail->m) && rail->cause.kind != CAUSE_VIOLATION;
}

bool rail_poll(struct rail *rail)
{
    struct verbs_completion completions[VERBS_BATCH];
    int count = rail->verbs.calls->poll(rail->verbs.cq, completions, VERBS_BATCH);

    if (count < 0)
        rail_fail(rail, CAUSE_VERB, -count);
    for (int i = 0; i < count && heeded(rail); i++, rail->m->completions++)
        handle(rail, &completions[i]);
    return count > 0;
}

static void stop_using(struct rail *rail)
{
    struct messenger *m = rail->m;

    m->rails_up -= rail->state == RAIL_UP;
    rail->state = RAIL_LOST;
    if (m->stream.rail == rail)
        m->stream.rail = NULL;
    if (m->receiver.rail == rail)
        m->receiver.rail = NULL;
}

/* Whether the connection goes on. A fault in our own memory would only recur on the next rail. */
static bool outlived(const struct rail *rail)
{
    const struct messenger *m = rail->m;
    bool ours = rail->cause.kind == CAUSE_COMPLETION &&
                (rail->cause.code == VERBS_TOO_LONG || rail->cause.code == VERBS_BAD_KEY);

    return m->rejoins && m->established && !(ours && rail->was_up) &&
           (m->rails_up || !m->confirmations.said_goodbye);
}

static void note_loss(struct rail *rail)
{
    struct messenger *m = rail->m;

    while (heeded(rail) && rail_poll(rail))
        ;
    stop_using(rail);
    if (!failed(m) && !outlived(rail))
        m->cause = rail->cause;
    if (failed(m))
        return;
    confirm_on_loss(rail);
    m->transfers.expects_rail |= rail->was_up;
    rail_notice(rail, NOTICE_RAIL_CHANGED, 0);
    want_watch(m);
}

bool rails_note_losses(struct messenger *m)
{
    /* Draining one can free others, so the caller comes again for the next. */
    EACH_RAIL (rail, m) {
        if (rail->cause.kind && rail->state < RAIL_LOST) {
            note_loss(rail);
            return true;
        }
    }
    return false;
}

void rail_lose(struct rail *rail)
{
    rail_fail(rail, CAUSE_HOST, 0);
    advance(rail->m);
}

void rail_release(struct rail *rail)
{
    if (rail->state < RAIL_LOST)
        stop_using(rail);
    work_release(rail);
    windows_release(rail);
    keys_forget(rail);
    batches_free(&rail->bulk.batches);
    stream_free(&rail->log.frames);
    finish_all(rail->m, &rail->probes.answered_by, OUTCOME_ENDED);
}

void rail_free(struct rail *rail)
{
    rail_release(rail);
    TAILQ_REMOVE(&rail->m->rails, rail, link);
    rail->m->rail_count--;
    free(rail);
}

void rail_shut(struct rail *rail)
{
    struct messenger *m = rail->m;

    if (m->state == MESSENGER_ENDED || !rail->was_up) {
        rail_free(rail);
    } else {
        rail->state = RAIL_SHUT;
        rail->context = NULL;
        work_release(rail);
        intake_on_shut(rail);
        windows_release(rail);
        fence_on_shut(rail);
    }
    advance(m);
}

void rail_provide(struct rail *rail, enum notice asked, const struct memory *pool)
{
    if (rail->state >= RAIL_LOST)
        return;
    (asked == NOTICE_WANTS_WINDOWS ? windows_provide : work_provide)(rail, pool);
    want_rest(rail->m);
    advance(rail->m);
}

enum rail_state rail_state(const struct rail *rail)
{
    return rail->state;
}

struct rail_status rail_status(const struct rail *rail)
{
    const struct work_queue *work = &rail->work;
    uint64_t proven = rail->terms.reads ? work->last_read_completed : work->retired;

    return (struct rail_status){
        .state = rail->state,
        .cause = rail->cause,
        .committed = rail->committed,
        .was_up = rail->was_up,
        .proof = rail->proof,
        .probing = rail->probes.wanted || rail->probes.request > work->retired,
        .unproven = work->last > proven,
        .counters = rail->counters,
    };
}
