/* The RC responder: it executes requests in order, once each, and answers in the same order.
 *
 * Packets that ask for an ACK share one at the end of their batch, and the others one after
 * ACK_DELAY. But where the user has been answering each message at once, its ACK waits for that
 * reply, or for the user's next poll, and so needs no system call of its own.
 *
 * A request that we cannot serve always gets a NAK, and gets it again if it is repeated.
 */
#include <stdlib.h>

#include "engine.h"

#define ACK_DELAY (4 * MILLISECOND)
#define QUICK_REPLY 200000
#define HABIT 16 /* quick replies in a row, after which the next is counted on */

static void send_syndrome(struct ib_qp *qp, uint8_t syndrome, uint32_t psn)
{
    struct ib_packet packet = {
        .opcode = OP_ACK, .psn = psn, .syndrome = syndrome, .msn = qp->responder.msn};
    ib_qp_send(qp, &packet, NULL, 0);
}

static bool is_answering(const struct responder *r)
{
    return r->answers_done != r->answers_begun;
}

/* An ACK or NAK that overtook a READ's response would make the requester think that lost. */
void ib_responder_flush(struct ib_qp *qp)
{
    struct responder *r = &qp->responder;
    if (is_answering(r) || (qp->core->state != SOFT_RTR && qp->core->state != SOFT_RTS))
        return;
    bool not_ready = (r->owed & SYNDROME_KIND) == KIND_RNR;
    bool reports = r->report_owed || (r->owed && r->early.count);
    if (r->owed && (not_ready || !reports))
        send_syndrome(qp, r->owed, r->expected - (r->owed == ACK_WITHOUT_CREDITS));
    if (reports)
        ib_recovery_report(qp);
    if (r->owed || reports)
        r->owed = r->ack_at = r->report_owed = 0;
}

/* A NAK that is already owed acknowledges as much as an ACK would. */
void ib_responder_acknowledge(struct ib_qp *qp)
{
    if (!qp->responder.owed)
        qp->responder.owed = ACK_WITHOUT_CREDITS;
    ib_defer(qp);
}

/* A message has ended. */
static bool expects_reply(struct ib_qp *qp)
{
    struct responder *r = &qp->responder;
    if (r->message_at)
        r->quick_replies = 0;
    r->message_at = qp->adapter->now;
    return r->quick_replies == HABIT && acks_may_wait(qp);
}

void ib_responder_release_ack(struct ib_adapter *adapter)
{
    if (adapter->replier && adapter->replier->responder.ack_at)
        ib_responder_acknowledge(adapter->replier);
    adapter->replier = NULL;
}

void ib_responder_replied(struct ib_qp *qp)
{
    struct responder *r = &qp->responder;
    if (!r->message_at)
        return;
    bool quick = qp->adapter->now - r->message_at < QUICK_REPLY;
    r->quick_replies = quick ? LESSER(r->quick_replies + 1, HABIT) : 0;
    r->message_at = 0;
    /* An ACK that would soon go unasked may as well go now. */
    if (r->ack_at && r->ack_at < qp->adapter->now + ACK_DELAY / 2)
        ib_responder_acknowledge(qp);
    ib_responder_release_ack(qp->adapter);
}

void ib_responder_repeat_last_word(struct ib_qp *qp, const struct ib_packet *packet)
{
    const struct responder *r = &qp->responder;
    bool asks = packet->ack_request || packet->opcode == OP_POLL;
    if (r->last_word && asks && !(ib_traits[packet->opcode] & IS_RESPONSE))
        send_syndrome(qp, r->last_word, r->last_word_psn);
}

/* Have the requester go back to the expected PSN, and ignore what it sends until it has. */
static void ask_again(struct ib_qp *qp, uint8_t syndrome)
{
    qp->responder.owed = syndrome;
    qp->responder.refusing = true;
    ib_responder_acknowledge(qp);
}

/* End the QP. This and the functions that execute a request return whether it was executed. */
static bool refuse(struct ib_qp *qp, uint32_t psn, struct verdict verdict)
{
    struct responder *r = &qp->responder;
    drop(qp->adapter, IB_DROPPED_REFUSED);
    send_syndrome(qp, r->last_word = verdict.nak, r->last_word_psn = psn);
    if (!verdict.completed)
        qp->adapter->core->async_event(qp->core, verdict.nak == NAK_ACCESS ? SOFT_QP_ACCESS_ERR
                                                                           : SOFT_QP_REQ_ERR);
    ib_qp_fail(qp, verdict.why);
    return false;
}

static bool refuse_invalid(struct ib_qp *qp, const char *why)
{
    return refuse(qp, qp->responder.expected,
                  (struct verdict){.nak = NAK_INVALID_REQUEST, .why = why});
}

static bool send_read_response(struct ib_qp *qp, struct answer *answer)
{
    const struct soft_api *core = qp->adapter->core;
    struct iovec data = {.iov_len = LESSER(qp->mtu, answer->remaining)};
    bool last = data.iov_len == answer->remaining;
    struct ib_packet packet = {
        .opcode = answer->begun ? (last ? OP_READ_LAST : OP_READ_MIDDLE)
                                : (last ? OP_READ_ONLY : OP_READ_FIRST),
        .psn = answer->psn,
        .syndrome = ACK_WITHOUT_CREDITS,
        .msn = qp->responder.msn,
        .length = data.iov_len,
    };
    core->pd_hold(qp->core->pd);
    enum soft_fault fault =
        core->resolve_remote(qp->core, answer->rkey, answer->address_or_original, data.iov_len,
                             SOFT_REMOTE_READ, &data.iov_base);
    if (!fault)
        ib_qp_send(qp, &packet, &data, 1);
    core->pd_release(qp->core->pd);
    if (fault)
        return refuse(qp, answer->psn, ib_bad_access);
    answer->begun = true;
    answer->psn++;
    answer->address_or_original += data.iov_len;
    answer->remaining -= data.iov_len;
    return true;
}

static void send_answers(struct ib_qp *qp)
{
    struct responder *r = &qp->responder;
    for (int sent = 0; sent < BURST && is_answering(r) && pace_allows(qp, r->paced_until); sent++) {
        struct answer *answer = &r->answers[r->answers_done % MAX_ANSWERS];
        pace(qp, &r->paced_until, ib_congestion_gap(qp, false));
        if (answer->atomic) {
            struct ib_packet packet = {
                .opcode = OP_ATOMIC_ACK,
                .psn = answer->psn,
                .syndrome = ACK_WITHOUT_CREDITS,
                .msn = r->msn,
                .original = answer->address_or_original,
            };
            ib_qp_send(qp, &packet, NULL, 0);
        } else if (!send_read_response(qp, answer)) {
            return;
        }
        r->answers_done += !answer->remaining;
    }
    if (is_answering(r))
        ib_wake_at(qp, qp->adapter->now);
}

static void queue_answer(struct ib_qp *qp, struct answer answer)
{
    struct responder *r = &qp->responder;
    bool waiting = is_answering(r);
    r->answers[r->answers_begun++ % MAX_ANSWERS] = answer;
    if (!waiting)
        send_answers(qp);
}

static struct answer read_answer(const struct ib_packet *packet, uint32_t psn)
{
    return (struct answer){packet->address, psn, packet->rkey, packet->dma_length, false, false};
}

static bool execute_data(struct ib_qp *qp, const struct ib_packet *packet)
{
    struct responder *r = &qp->responder;
    struct verdict verdict = ib_place(qp, packet);
    if (verdict.nak != KIND_RNR)
        return !verdict.nak || refuse(qp, r->expected, verdict);
    drop(qp->adapter, IB_DROPPED_NO_RECEIVE);
    ib_reorder_clear(qp, &r->early);
    ask_again(qp, KIND_RNR | r->min_rnr_timer);
    return false;
}

static bool execute_atomic(struct ib_qp *qp, const struct ib_packet *packet, uint64_t *original)
{
    const struct soft_api *core = qp->adapter->core;
    struct responder *r = &qp->responder;
    void *memory = NULL;
    core->pd_hold(qp->core->pd);
    enum soft_fault fault = core->resolve_remote(qp->core, packet->rkey, packet->address, 8,
                                                 SOFT_REMOTE_ATOMIC, &memory);
    bool aligned = !((packet->address | (uintptr_t)memory) % 8);
    *original = packet->compare;
    if (!fault && aligned && packet->opcode == OP_FETCH_ADD)
        *original = atomic_fetch_add((_Atomic uint64_t *)memory, packet->swap_add);
    else if (!fault && aligned)
        atomic_compare_exchange_strong((_Atomic uint64_t *)memory, original, packet->swap_add);
    core->pd_release(qp->core->pd);
    if (fault)
        return refuse(qp, r->expected, ib_bad_access);
    if (!aligned)
        return refuse_invalid(qp, "the peer's atomic is not aligned to 8 bytes");
    r->atomics[r->atomics_done % MAX_READS].psn = r->expected;
    r->atomics[r->atomics_done++ % MAX_READS].original = *original;
    return true;
}

static void execute_fetch(struct ib_qp *qp, const struct ib_packet *packet, unsigned traits)
{
    struct responder *r = &qp->responder;
    struct answer answer = read_answer(packet, r->expected);
    answer.atomic = traits & HAS_ATOMIC;
    if (!answer.atomic &&
        !ib_permits(qp, packet->rkey, packet->address, packet->dma_length, SOFT_REMOTE_READ))
        refuse(qp, r->expected, ib_bad_access);
    else if (!answer.atomic || execute_atomic(qp, packet, &answer.address_or_original)) {
        r->expected += packets_in(qp, packet->dma_length);
        r->msn++;
        r->owed = r->ack_at = r->repeats = 0; /* the response acknowledges all before it */
        queue_answer(qp, answer);
    }
}

static void execute(struct ib_qp *qp, const struct ib_packet *packet, unsigned traits)
{
    struct responder *r = &qp->responder;
    const char *flaw = ib_flaw_in(qp, packet);
    if (flaw) {
        refuse_invalid(qp, flaw);
        return;
    }
    r->refusing = false;
    if (r->owed)
        r->owed = ACK_WITHOUT_CREDITS; /* a NAK that is not out yet is no longer true */
    if (!(traits & HAS_PAYLOAD))
        return execute_fetch(qp, packet, traits);

    if (!execute_data(qp, packet))
        return;
    r->expected++;
    r->msn += !!(traits & IS_LAST);
    bool reply_due = traits & IS_SEND && traits & IS_LAST && expects_reply(qp);
    if (packet->ack_request && reply_due && !qp->adapter->replier)
        qp->adapter->replier = qp;
    if (packet->ack_request && !(reply_due && qp->adapter->replier == qp))
        ib_responder_acknowledge(qp);
    else if (!r->ack_at)
        ib_wake_at(qp, r->ack_at = qp->adapter->now + ACK_DELAY);
}

/* A requester that goes back will also ask again for the answers that come after this one. */
static void answer_again(struct ib_qp *qp, struct answer answer)
{
    struct responder *r = &qp->responder;
    while (is_answering(r) && !qp->selective) {
        const struct answer *newest = &r->answers[(r->answers_begun - 1) % MAX_ANSWERS];
        if (!psn_before(answer.psn, newest->psn + packets_in(qp, newest->remaining)))
            break;
        r->answers_begun--;
    }
    if (r->answers_begun - r->answers_done < MAX_READS)
        queue_answer(qp, answer);
}

static void count_repeat(struct responder *r, uint32_t psn)
{
    if (r->repeats && r->repeated_psn == psn) {
        r->repeats++;
    } else if (r->repeats <= 1) {
        r->repeated_psn = psn;
        r->repeats = 1;
    }
}

/* A straggler may name a region that has rightly been closed since, so a NAK from here does not end
 * this QP. Only a requester that still waits for that PSN takes any notice of it. */
static void repeat(struct ib_qp *qp, const struct ib_packet *packet, unsigned traits, uint32_t psn)
{
    struct responder *r = &qp->responder;
    drop(qp->adapter, IB_DROPPED_DUPLICATE);
    if (!traits || traits & HAS_PAYLOAD) {
        ib_responder_acknowledge(qp);
    } else if (traits & HAS_ATOMIC) {
        for (uint32_t i = 0; i < LESSER(r->atomics_done, MAX_READS); i++)
            if (r->atomics[i].psn == psn)
                return answer_again(qp,
                                    (struct answer){r->atomics[i].original, psn, .atomic = true});
        send_syndrome(qp, NAK_INVALID_REQUEST, psn);
    } else if (!(r->access & SOFT_REMOTE_READ) ||
               packets_in(qp, packet->dma_length) > r->expected - psn) {
        send_syndrome(qp, NAK_INVALID_REQUEST, psn);
    } else if (!ib_permits(qp, packet->rkey, packet->address, packet->dma_length,
                           SOFT_REMOTE_READ)) {
        send_syndrome(qp, NAK_ACCESS, psn);
    } else {
        count_repeat(r, psn);
        answer_again(qp, read_answer(packet, psn));
    }
}

/* The peer hears at once of a new gap, and otherwise when it asks. */
static void keep_for_later(struct ib_qp *qp, const struct ib_packet *packet, uint32_t psn)
{
    struct responder *r = &qp->responder;
    uint32_t packets = packet->opcode == OP_READ_REQUEST ? packets_in(qp, packet->dma_length) : 1;
    if (psn - r->expected + packets > SPAN || !ib_reorder_keep(qp, &r->early, psn, packet))
        return drop(qp->adapter, IB_DROPPED_OUT_OF_SEQUENCE);
    if (packet->ack_request || psn_before(psn_later(r->horizon, r->expected), psn))
        ib_responder_acknowledge(qp);
    r->horizon = psn_later(r->horizon, psn + packets);
}

static void execute_in_order(struct ib_qp *qp, const struct ib_packet *packet)
{
    struct responder *r = &qp->responder;
    execute(qp, packet, ib_traits[packet->opcode]);
    for (struct early_packet *next; (next = ib_reorder_take(qp, &r->early, r->expected));) {
        execute(qp, &next->packet, ib_traits[next->packet.opcode]);
        ib_responder_acknowledge(qp);
        free(next);
    }
    r->horizon = psn_later(r->horizon, r->expected);
}

void ib_responder_receive(struct ib_qp *qp, const struct ib_packet *packet)
{
    struct responder *r = &qp->responder;
    uint32_t psn = psn_extend(packet->psn, r->expected);
    if (psn == r->expected)
        return execute_in_order(qp, packet);
    if (psn_before(psn, r->expected))
        return repeat(qp, packet, ib_traits[packet->opcode], psn);
    if (qp->selective && !r->refusing)
        return keep_for_later(qp, packet, psn);
    drop(qp->adapter, IB_DROPPED_OUT_OF_SEQUENCE);
    if (!r->refusing)
        ask_again(qp, NAK_SEQUENCE);
}

uint64_t ib_responder_tick(struct ib_qp *qp)
{
    struct responder *r = &qp->responder;
    if (qp->core->state != SOFT_RTR && qp->core->state != SOFT_RTS)
        return 0;
    send_answers(qp);
    if (r->ack_at && r->ack_at <= qp->adapter->now) {
        r->ack_at = 0;
        ib_responder_acknowledge(qp);
    }
    ib_responder_flush(qp);
    return is_answering(r) ? qp->adapter->now : r->ack_at;
}
