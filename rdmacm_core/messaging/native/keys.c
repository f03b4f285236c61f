/* The peer's keys, as one rail knows them.
 *
 * A token names an export, and not a key. The first transfer that needs one on a rail asks the
 * peer's Messenger, and the answer is kept until the peer revokes it. A rail has one ASK unanswered
 * at most. Anything here may be forgotten at any time, and is then asked for again.
 */
#define _GNU_SOURCE
#include "protocol.h"

#include <search.h>
#include <stdlib.h>

enum { MOST_KEYS = 1 << 20 };

struct remote_key {
    uint64_t id;
    enum { KEY_WANTED, KEY_ASKED, KEY_ANSWERED } state;
    STAILQ_ENTRY(remote_key) link;
    struct answer answer;
};

static uint64_t export_id(const struct pair *pair)
{
    return pair->remote_address >> TOKEN_OFFSET_BITS << 32 | pair->rkey;
}

static uint64_t export_offset(const struct pair *pair)
{
    return pair->remote_address & ((UINT64_C(1) << TOKEN_OFFSET_BITS) - 1);
}

static struct remote_key *find(struct rail *rail, uint64_t id)
{
    struct remote_key **node = tfind(&id, &rail->keyring.tree, compare_ids);

    return node ? *node : NULL;
}

void keys_init(struct rail *rail)
{
    rail->keyring.tree = NULL;
    rail->keyring.answered = 0;
    rail->keyring.stamp = ++rail->m->serials;
    STAILQ_INIT(&rail->keyring.wanted);
}

void keys_forget(struct rail *rail)
{
    tdestroy(rail->keyring.tree, free);
    keys_init(rail);
}

void keys_want(struct rail *rail, const struct transfer *transfer)
{
    struct keyring *keyring = &rail->keyring;

    if (keyring->answered >= MOST_KEYS + transfer->spans.pair_count)
        keys_forget(rail);
    for (size_t i = 0; !rail->m->raw && i < transfer->spans.pair_count; i++) {
        uint64_t id = export_id(&transfer->spans.pairs[i]);

        if (find(rail, id))
            continue;
        struct remote_key *key = malloc(sizeof *key);
        if (key)
            *key = (struct remote_key){.id = id, .state = KEY_WANTED};
        if (!key || !tsearch(key, &keyring->tree, compare_ids)) {
            free(key);
            return fail(rail->m, CAUSE_NO_MEMORY);
        }
        STAILQ_INSERT_TAIL(&keyring->wanted, key, link);
    }
}

/* Sets *answer to be about the pair's first byte. */
static enum outcome look_up(struct rail *rail, const struct transfer *transfer, struct pair *pair,
                            struct answer *answer)
{
    uint32_t access = transfer->opcode == VERBS_READ ? ACCESS_REMOTE_READ : ACCESS_REMOTE_WRITE;
    uint64_t offset = export_offset(pair);

    if (rail->m->raw) {
        pair->remote_place = pair->remote_address;
        *answer =
            (struct answer){.reachable = true, .address = pair->remote_address, .rkey = pair->rkey};
        return OUTCOME_DONE;
    }
    const struct remote_key *key = find(rail, export_id(pair));
    if (!key)
        keys_want(rail, transfer);
    if (!key || key->state != KEY_ANSWERED)
        return OUTCOME_PENDING;
    *answer = key->answer;
    if (!answer->live)
        return OUTCOME_STALE;
    if (!(answer->access & access))
        return OUTCOME_FORBIDDEN;
    if (offset > answer->length || pair->remote_length > answer->length - offset)
        return OUTCOME_OUTSIDE;
    answer->address += offset;
    pair->remote_place = answer->place + offset;
    return OUTCOME_DONE;
}

enum outcome keys_check(struct rail *rail, const struct transfer *transfer, struct pair *pair)
{
    return look_up(rail, transfer, pair, &(struct answer){0});
}

static enum outcome find_route(struct rail *rail, const struct transfer *transfer,
                               struct pair *pair)
{
    const struct layout *layout = &rail->layout;
    bool reads = transfer->opcode == VERBS_READ;
    uint32_t access = !reads ? 0 : layout->exposes_sinks ? ACCESS_REMOTE_WRITE : ACCESS_LOCAL_WRITE;
    const struct key *local = region_key(pair->region, layout->device, access);
    bool bounces = !local && reads && layout->exposes_sinks && pair->region->on_host;
    struct answer answer;

    if (!local && !bounces)
        return OUTCOME_UNREACHABLE;
    enum outcome outcome = look_up(rail, transfer, pair, &answer);
    if (outcome != OUTCOME_DONE || !answer.reachable)
        return outcome == OUTCOME_DONE ? OUTCOME_UNREACHABLE : outcome;
    pair->route = (struct route){.stamp = rail->keyring.stamp,
                                 .address = local ? local->address + pair->offset : 0,
                                 .lkey = local ? local->lkey : 0,
                                 .remote_address = answer.address,
                                 .rkey = answer.rkey,
                                 .witness = reads ? (struct target){0} : answer.witness,
                                 .bounces = bounces};
    return OUTCOME_DONE;
}

enum outcome keys_route(struct rail *rail, const struct transfer *transfer, struct pair *pair)
{
    return pair->route.stamp == rail->keyring.stamp ? OUTCOME_DONE
                                                    : find_route(rail, transfer, pair);
}

void keys_ask(struct rail *rail)
{
    struct keyring *keyring = &rail->keyring;
    size_t most = smaller(rail->log.payload_size / ANSWER_SIZE, MOST_ASKED);
    char body[MOST_ASKED * ID_SIZE];
    struct remote_key *key;

    if (keyring->asked_count || STAILQ_EMPTY(&keyring->wanted) || !usable(rail) ||
        !work_fits(rail, HEADER_SIZE + most * ID_SIZE))
        return;
    while (keyring->asked_count < most && (key = STAILQ_FIRST(&keyring->wanted))) {
        STAILQ_REMOVE_HEAD(&keyring->wanted, link);
        key->state = KEY_ASKED;
        id_encode(key->id, body + keyring->asked_count * ID_SIZE);
        keyring->asked[keyring->asked_count++] = key->id;
    }
    work_send_frame(
        rail,
        &(struct frame){.kind = FRAME_ASK, .body = body, .length = keyring->asked_count * ID_SIZE});
}

void keys_on_answers(struct rail *rail, const struct frame *frame)
{
    struct keyring *keyring = &rail->keyring;

    if (!keyring->asked_count || frame->length != keyring->asked_count * ANSWER_SIZE)
        return violation(rail, "the peer sent keys that were not asked for");
    for (unsigned i = 0; i < keyring->asked_count; i++) {
        struct remote_key *key = find(rail, keyring->asked[i]);
        struct answer answer = answer_decode(frame->body + i * ANSWER_SIZE);

        if (larger(answer.address, answer.place) > UINT64_MAX - answer.length ||
            answer.witness.length > 1 || answer.witness.address == UINT64_MAX)
            return violation(rail, "the peer sent a key that wraps, or a witness that is too long");
        if (key && key->state == KEY_ASKED) { /* or it has been revoked meanwhile */
            key->state = KEY_ANSWERED;
            key->answer = answer;
            keyring->answered++;
        }
    }
    keyring->asked_count = 0;
}

static void drop(struct rail *rail, uint64_t id)
{
    struct remote_key *key = find(rail, id);

    if (key && key->state != KEY_WANTED) {
        rail->keyring.answered -= key->state == KEY_ANSWERED;
        rail->keyring.stamp = ++rail->m->serials;
        tdelete(key, &rail->keyring.tree, compare_ids);
        free(key);
    }
}

void keys_on_revoked(struct messenger *m, const struct frame *frame)
{
    for (size_t at = 0; at + ID_SIZE <= frame->length; at += ID_SIZE)
        EACH_RAIL (rail, m)
            drop(rail, id_decode(frame->body + at));
}
