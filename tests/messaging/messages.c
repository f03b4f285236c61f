/* The messages that a user sends and receives, and the check that they are the same. */
#include <string.h>

#include "user.h"

struct record record_of(struct buffers *buffers, size_t size)
{
    uint64_t *words = calloc(size / 8 + 1, 8), hash = 0;

    buffers_gather(buffers, 0, words, size);
    for (size_t i = 0; i <= size / 8; i++)
        hash = (hash ^ words[i]) * 1099511628211u + 1;
    free(words);
    return (struct record){size, hash, FATE_OPEN};
}

static void cut_into_parts(struct user *user, struct call *call, size_t size)
{
    struct buffers *buffers = &call->operation->buffers;

    buffers->size = size;
    for (size_t left = PICK(1, 1, 2, MOST_PARTS); left--; buffers->count++) {
        size_t length = left ? smaller(PICK(0, 3, 5000, draw(size + 1)), size) : size;
        struct block *block = &call->blocks[buffers->count];

        size -= length;
        block_allocate(block, &user->side, length);
        if (!draw(3))
            block_register(block, ACCESS_LOCAL_WRITE | ACCESS_REMOTE_WRITE, 1 + draw(3));
        buffers->parts[buffers->count] =
            (struct part){block->bytes, length, block->region ? region_get(block->region) : NULL};
    }
}

struct record *note_send(struct user *user, struct record record)
{
    CHECK(user->sent_count < MOST_MESSAGES);
    user->sent[user->sent_count] = record;
    return &user->sent[user->sent_count++];
}

static size_t draw_size(void)
{
    return PICK(0, 8, 8, 40, 300, 3000, 32768, 32769, 8 + draw(LARGEST - 8));
}

void start_send(struct user *user)
{
    struct call *call = new_call(user, OPERATION_SEND);

    if (call) {
        cut_into_parts(user, call, draw_size());
        struct buffers *buffers = &call->operation->buffers;
        call->record = note_send(user, record_of(buffers, buffers->size));
        messenger_start(user->side.m, call->operation);
    }
}

void send_copy(struct user *user)
{
    struct part part = {.length = draw_size()};
    fill(part.bytes = malloc(part.length + 1), part.length);
    struct buffers buffers = buffers_of(&part);
    struct record *record = note_send(user, record_of(&buffers, buffers.size));
    size_t limit;
    enum outcome outcome = messenger_send_copy(user->side.m, &buffers, &limit);

    record->fate = outcome == OUTCOME_DONE    ? FATE_SENT
                   : outcome == OUTCOME_ENDED ? FATE_IN_DOUBT
                                              : FATE_UNSENT;
    free(part.bytes);
}

void start_receive(struct user *user, bool elastic)
{
    struct call *call = new_call(user, OPERATION_RECEIVE);

    if (call && !(call->operation->elastic = elastic))
        cut_into_parts(user, call, PICK(100, 40000, LARGEST, LARGEST));
    if (call)
        messenger_start(user->side.m, call->operation);
}

void note_received(struct user *user, struct operation *receive)
{
    struct message *message = receive->message;
    struct part part = {.bytes = message ? message->bytes : NULL, .length = receive->size};
    struct buffers copy = buffers_of(&part);
    uint64_t serial = message ? message->serial : receive->covers;
    struct record *record = &user->received[serial - 1];

    CHECK(record->fate == FATE_OPEN &&
          (receive->elastic || receive->size <= receive->buffers.size));
    *record = record_of(message ? &copy : &receive->buffers, receive->size);
    record->fate = FATE_SENT;
    user->taken++;
    totals[LARGE] += receive->size > 32768;
}

void check_arrivals(const struct user *sender)
{
    const struct user *receiver = sender->peer;
    const struct record *arrived = receiver->received, *end = arrived + receiver->taken;
    bool lives = messenger_state(sender->side.m) == MESSENGER_OPEN;
    bool promised = lives || (sender->confirmed_close && (world.reads || world.acknowledged) &&
                              !receiver->closing);

    CHECK(receiver->taken == messenger_status(receiver->side.m).counters.messages_received);
    for (const struct record *sent = sender->sent; sent < sender->sent + sender->sent_count;
         sent++) {
        bool matches = arrived < end && arrived->size == sent->size && arrived->hash == sent->hash;

        if (sent->fate == FATE_SENT)
            CHECK(matches || (arrived == end && !promised));
        if (matches && (sent->fate == FATE_SENT || (sent->fate == FATE_IN_DOUBT && sent->size)))
            arrived++;
    }
    CHECK(arrived == end);
    totals[MESSAGES] += receiver->taken;
}
