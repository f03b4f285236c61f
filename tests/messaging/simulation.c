/* Runs two Messengers against each other from seeds: simulation FIRST_SEED COUNT
 *
 * Each seed draws the habits of both adapters and the sizes of both sides, and then a schedule of
 * sends, receives, transfers, cancels, closes and failures, between steps of the wire. A call's
 * memory is freed, at both ends, the moment that it is done. At the end, what each side received
 * must be what the other's calls said that it had sent. It prints what happened in all the runs. */
#include <inttypes.h>
#include <string.h>

#include "side.h"

enum { MOST_CALLS = 24, MOST_PARTS = 4, MOST_MESSAGES = 1024, STEPS = 600, LARGEST = 150000 };
enum { PAIRS = 2, PAIR_SIZE = 20000, MOST_SPANS = 30, NOTICE_SIZE = 12 };

enum fate { FATE_OPEN, FATE_SENT, FATE_UNSENT, FATE_IN_DOUBT };

struct record {
    size_t size;
    uint64_t hash;
    enum fate fate;
};

struct call {
    struct operation *operation;
    struct memory memory[MOST_PARTS], remote[PAIRS];
    struct record *record, notice;
    int64_t spans[MOST_SPANS][4];
    size_t span_count;
    bool reads, cancelled, confirmed;
};

struct user {
    struct side side;
    struct user *peer;
    struct call calls[MOST_CALLS];
    struct record sent[MOST_MESSAGES], received[MOST_MESSAGES];
    size_t sent_count, taken;
    bool closing, confirmed_close;
};

static struct {
    long messages, large, cancelled_sends, withdrawn, transfers, cancelled_transfers, closes, cuts;
} totals;
static struct user users[2];
static uint64_t state;
static bool writes, reads;

static uint64_t draw(uint64_t below)
{
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % below;
}

#define PICK(...) ((size_t[]){__VA_ARGS__})[draw(sizeof((size_t[]){__VA_ARGS__}) / sizeof(size_t))]

/* Random bytes, cheaply: a stretch of one long random text. */
static void fill(char *bytes, size_t size)
{
    static char text[2 * LARGEST];

    for (uint64_t i = 0, x = 1; !text[sizeof text - 1]; i++)
        text[i] = (char)((x = x * 6364136223846793005u + 1) >> 56) | (i + 1 == sizeof text);
    memcpy(bytes, text + draw(LARGEST), size);
}

static struct record record_of(struct buffers *buffers, size_t size)
{
    uint64_t *words = calloc(size / 8 + 1, 8), hash = 0;

    buffers_gather(buffers, 0, words, size);
    for (size_t i = 0; i <= size / 8; i++)
        hash = (hash ^ words[i]) * 1099511628211u + 1;
    free(words);
    return (struct record){size, hash, FATE_OPEN};
}

static struct buffers whole(struct memory *memory)
{
    return (struct buffers){.parts = memory, .count = 1, .size = memory->length};
}

static struct memory allocate(struct user *user, size_t size, bool registered)
{
    char *bytes = malloc(size + !size);

    fill(bytes, size);
    return registered ? port_register(&user->side.port, bytes, size)
                      : (struct memory){.bytes = bytes, .length = size};
}

static void give_up_memory(struct user *user, struct memory *memory, int count)
{
    for (; count--; memory++) {
        if (memory->registered)
            port_deregister(&user->side.port, memory->lkey);
        free(memory->bytes);
    }
}

static struct call *new_call(struct user *user, enum operation_kind kind)
{
    for (struct call *call = user->calls; call < user->calls + MOST_CALLS; call++) {
        if (!call->operation) {
            *call = (struct call){.operation = operation_create(kind, MOST_PARTS)};
            return call;
        }
    }
    return NULL;
}

static void cut_into_parts(struct user *user, struct call *call, size_t size)
{
    struct buffers *buffers = &call->operation->buffers;

    buffers->size = size;
    for (size_t left = PICK(1, 1, 2, MOST_PARTS); left--; buffers->count++) {
        size_t length = left ? smaller(PICK(0, 3, 5000, draw(size + 1)), size) : size;
        bool registered = !user->side.port.habits.movable && !draw(3);

        size -= length;
        call->memory[buffers->count] = allocate(user, length, registered);
        buffers->parts[buffers->count] = call->memory[buffers->count];
    }
}

static struct record *note_send(struct user *user, struct record record)
{
    CHECK(user->sent_count < MOST_MESSAGES);
    user->sent[user->sent_count] = record;
    return &user->sent[user->sent_count++];
}

static size_t draw_size(void)
{
    return PICK(0, 8, 8, 40, 300, 3000, 32768, 32769, 8 + draw(LARGEST - 8));
}

static void start_send(struct user *user)
{
    struct call *call = new_call(user, OPERATION_SEND);

    if (call) {
        cut_into_parts(user, call, draw_size());
        struct buffers *buffers = &call->operation->buffers;
        call->record = note_send(user, record_of(buffers, buffers->size));
        messenger_start(user->side.m, call->operation);
    }
}

static void send_copy(struct user *user)
{
    struct memory memory = allocate(user, draw_size(), false);
    struct buffers buffers = whole(&memory);
    struct record *record = note_send(user, record_of(&buffers, buffers.size));
    size_t limit;
    enum outcome outcome = messenger_send_copy(user->side.m, &buffers, &limit);

    record->fate = outcome == OUTCOME_DONE    ? FATE_SENT
                   : outcome == OUTCOME_ENDED ? FATE_IN_DOUBT
                                              : FATE_UNSENT;
    free(memory.bytes);
}

static void start_receive(struct user *user, bool elastic)
{
    struct call *call = new_call(user, OPERATION_RECEIVE);

    if (call && !(call->operation->elastic = elastic))
        cut_into_parts(user, call, PICK(100, 40000, LARGEST, LARGEST));
    if (call)
        messenger_start(user->side.m, call->operation);
}

static void start_transfer(struct user *user)
{
    struct call *call = reads ? new_call(user, OPERATION_TRANSFER) : NULL;

    if (!call)
        return;
    call->span_count = draw(MOST_SPANS + 1);
    struct transfer *transfer = call->operation->transfer =
        transfer_create(PAIRS, call->span_count, 4);
    for (int i = 0; i < PAIRS; i++) {
        struct memory local = call->memory[i] = allocate(user, PAIR_SIZE, true);
        struct memory remote = call->remote[i] = allocate(user->peer, PAIR_SIZE, true);

        transfer->pairs[i] = (struct pair){local.address, remote.address, PAIR_SIZE,
                                           PAIR_SIZE,     local.lkey,     remote.rkey};
    }
    for (size_t i = 0, stride = PAIR_SIZE / (call->span_count + !call->span_count);
         i < call->span_count; i++) {
        int64_t span[] = {draw(PAIRS), i * stride, (call->span_count - 1 - i) * stride,
                          draw(stride + 1)};

        memcpy(call->spans[i], span, sizeof span);
    }
    memcpy(transfer->spans, call->spans, call->span_count * sizeof *call->spans);
    CHECK(transfer_check(transfer) == call->span_count);
    transfer->opcode = (call->reads = draw(2)) ? VERBS_READ : VERBS_WRITE;
    transfer->confirmed = call->confirmed = call->reads || draw(4);
    if (call->confirmed && draw(2)) {
        char bytes[NOTICE_SIZE];
        struct memory memory = {.bytes = bytes, .length = sizeof bytes};
        struct buffers notice = whole(&memory);

        fill(bytes, sizeof bytes);
        transfer->notify = operation_create_copy(&notice);
        call->notice = record_of(&notice, sizeof bytes);
    }
    messenger_start(user->side.m, call->operation);
}

static void start_other(struct user *user, enum operation_kind kind)
{
    struct call *call = new_call(user, kind);

    if (call) {
        user->closing |= is_close(call->operation);
        messenger_start(user->side.m, call->operation);
    }
}

/* A notice takes its place among the messages at the moment when its transfer ends. */
static void on_news(struct side *side, struct operation *operation)
{
    struct user *user = (struct user *)side;

    for (struct call *call = user->calls; call < user->calls + MOST_CALLS; call++)
        if (call->operation == operation && call->notice.size)
            call->record = note_send(user, call->notice);
}

static void note_received(struct user *user, struct operation *receive)
{
    struct message *message = receive->message;
    struct memory memory = {.bytes = message ? message->bytes : NULL, .length = receive->size};
    struct buffers copy = whole(&memory);
    uint64_t serial = message ? message->serial : receive->covers;
    struct record *record = &user->received[serial - 1];

    CHECK(record->fate == FATE_OPEN &&
          (receive->elastic || receive->size <= receive->buffers.size));
    *record = record_of(message ? &copy : &receive->buffers, receive->size);
    record->fate = FATE_SENT;
    user->taken++;
    totals.large += receive->size > 32768;
}

static void check_transfer(const struct call *call)
{
    for (size_t i = 0; i < call->span_count; i++) {
        const int64_t *span = call->spans[i];

        CHECK(!memcmp(call->memory[span[0]].bytes + span[1], call->remote[span[0]].bytes + span[2],
                      span[3]));
    }
    totals.transfers++;
}

static void conclude(struct user *user, struct call *call, bool settling)
{
    struct operation *operation = call->operation;
    enum outcome outcome = operation->outcome;
    bool done = outcome == OUTCOME_DONE;

    CHECK(outcome != OUTCOME_CANCELLED || call->cancelled);
    if (call->record) {
        bool in_doubt = outcome == OUTCOME_ENDED && operation->kind == OPERATION_SEND;

        call->record->fate = done ? FATE_SENT : in_doubt ? FATE_IN_DOUBT : FATE_UNSENT;
    }
    if (operation->kind == OPERATION_RECEIVE && done && !settling && !draw(8)) {
        messenger_give_back(user->side.m, operation);
        totals.withdrawn++;
    } else if (operation->kind == OPERATION_RECEIVE && done) {
        note_received(user, operation);
    } else if (operation->kind == OPERATION_TRANSFER && done && call->confirmed) {
        check_transfer(call);
    }
    user->confirmed_close |= is_close(operation) && done;
    totals.closes += is_close(operation) && done;
    totals.cancelled_sends += operation->kind == OPERATION_SEND && outcome == OUTCOME_CANCELLED;
    totals.cancelled_transfers += call->remote[0].bytes && outcome == OUTCOME_CANCELLED;
    /* When a connection ends, what is already on the wire is beyond recall. */
    if (outcome == OUTCOME_ENDED && call->remote[0].bytes && user->side.port.failed)
        port_fail(&user->peer->side.port);
    give_up_memory(user, call->memory, MOST_PARTS);
    if (done && call->remote[0].bytes && !call->confirmed)
        while (port_send(&user->side.port) || port_deliver(&user->side.port))
            ; /* a plain WRITE is done when its source is free, and may land after that */
    give_up_memory(user->peer, call->remote, PAIRS);
    operation_free(operation);
    call->operation = NULL;
}

static bool collect(struct user *user, bool settling)
{
    bool any = false;

    for (struct call *call = user->calls; call < user->calls + MOST_CALLS; call++) {
        size_t wanted;

        if (call->operation && call->operation->outcome != OUTCOME_PENDING) {
            conclude(user, call, settling);
            any = true;
        } else if (call->operation && (wanted = messenger_wanted(user->side.m, call->operation)) &&
                   (settling || draw(2))) {
            call->memory[0] = allocate(user, wanted, false);
            messenger_lend(user->side.m, call->operation, call->memory[0].bytes, wanted);
            any = true;
        }
    }
    return any;
}

static void cancel_one(struct user *user)
{
    for (int tries = 0; tries < 4; tries++) {
        struct call *call = &user->calls[draw(MOST_CALLS / 3)];

        if (call->operation && !is_close(call->operation)) {
            call->cancelled = true;
            return messenger_cancel(user->side.m, call->operation);
        }
    }
}

static void move_wire(struct user *user, bool (*step)(struct port *))
{
    for (size_t count = PICK(1, 1, 3, 40); count-- && step(&user->side.port);)
        ;
}

static void act(struct user *user, bool may_end)
{
    struct messenger *m = user->side.m;
    uint64_t choice = draw(1000);

    if (choice < 200)
        move_wire(user, port_send);
    else if (choice < 400)
        move_wire(user, port_deliver);
    else if (choice < 600)
        messenger_poll(m);
    else if (choice < 680)
        start_send(user);
    else if (choice < 700)
        send_copy(user);
    else if (choice < 790)
        start_receive(user, draw(2));
    else if (choice < 815)
        start_transfer(user);
    else if (choice < 830)
        start_other(user, PICK(OPERATION_FLUSH, OPERATION_PROBE, OPERATION_PEEK));
    else if (choice < 880)
        cancel_one(user);
    else if (choice < 910)
        messenger_take_in(m);
    else if (choice < 960)
        side_provide(&user->side, PICK(8192, 65536), !user->side.layout.raw && !draw(4));
    else if (choice < 996 || !may_end)
        side_rest(&user->side);
    else if (choice < 999)
        start_other(user, PICK(OPERATION_CLOSE, OPERATION_CLOSE_ABRUPTLY));
    else
        port_fail(&user->side.port), totals.cuts++;
    collect(user, false);
}

static bool is_idle(const struct user *user, enum operation_kind kind)
{
    for (const struct call *call = user->calls; call < user->calls + MOST_CALLS; call++)
        if (call->operation && call->operation->kind == kind)
            return false;
    return true;
}

/* A user who now only receives, on a wire that now moves. Returns whether anything did. */
static bool settle_down(struct user *user)
{
    struct side *side = &user->side;
    struct messenger *m = side->m;
    bool moved = port_send(&side->port) | port_deliver(&side->port) | messenger_poll(m) |
                 side_provide(side, 65536, false) | messenger_has_offer(m);

    messenger_take_in(m);
    if (messenger_has_message(m)) {
        struct operation *receive = operation_create(OPERATION_RECEIVE, 1);

        receive->elastic = true;
        messenger_start(m, receive);
        if (receive->outcome == OUTCOME_DONE)
            note_received(user, receive);
        moved |= receive->outcome == OUTCOME_DONE;
        messenger_cancel(m, receive);
        operation_free(receive);
    }
    const struct port *peer = &user->peer->side.port;
    if (!moved && peer->failed && !peer->wire.first && messenger_state(m) != MESSENGER_ENDED) {
        messenger_lose(m);
        moved = true;
    }
    return collect(user, true) || moved;
}

static void check_arrivals(const struct user *sender)
{
    const struct user *receiver = sender->peer;
    const struct record *arrived = receiver->received, *end = arrived + receiver->taken;
    bool lives = messenger_state(sender->side.m) == MESSENGER_OPEN;
    bool promised =
        lives || (sender->confirmed_close && (reads || sender->side.port.habits.acknowledged) &&
                  !receiver->closing);

    CHECK(receiver->taken == messenger_counters(receiver->side.m).messages_received);
    for (const struct record *sent = sender->sent; sent < sender->sent + sender->sent_count;
         sent++) {
        bool matches = arrived < end && arrived->size == sent->size && arrived->hash == sent->hash;

        if (sent->fate == FATE_SENT)
            CHECK(matches || (arrived == end && !promised));
        if (matches && (sent->fate == FATE_SENT || (sent->fate == FATE_IN_DOUBT && sent->size)))
            arrived++;
    }
    CHECK(arrived == end);
    totals.messages += receiver->taken;
}

static void set_up(struct user *user, struct user *peer, bool raw, bool acknowledged)
{
    uint32_t slot_size = raw ? 40000 : PICK(64, 256, 4160), max_frame = raw ? 256 : slot_size;
    bool movable = draw(2);
    struct habits habits = {.movable = movable,
                            .acknowledged = acknowledged,
                            .refuses_posts = draw(2),
                            .waits_for_receive = raw,
                            .send_depth = PICK(16, 60, 128),
                            .max_inline = movable ? max_frame : PICK(0, 24, 64)};
    struct layout layout = {.raw = raw,
                            .slot_size = slot_size,
                            .slot_count = 8 + PICK(2, 3, 32),
                            .max_frame = max_frame,
                            .max_request = PICK(4096, 50000, 4 << 20),
                            .transfer_budget = PICK(2048, 1 << 20),
                            .max_message_size = PICK(LARGEST, LARGEST, 100000)};

    memset(user, 0, sizeof *user);
    side_init(&user->side, &peer->side, habits, layout);
    user->side.on_news = on_news;
    user->peer = peer;
}

static void run(uint64_t seed)
{
    state = seed * 0x9E3779B97F4A7C15u;
    bool raw = !draw(8), acknowledged = draw(2), may_end = draw(2);

    reads = draw(8);
    writes = reads || draw(2);
    for (int i = 0; i < 2; i++)
        set_up(&users[i], &users[!i], raw, acknowledged);
    for (int i = 0; i < 2; i++) {
        side_meet(&users[i].side, &users[!i].side.layout, writes, reads);
        messenger_set_receive_limit(users[i].side.m, raw ? 1 << 30 : PICK(1, 50000, 64 << 20));
    }
    messenger_open(users[0].side.m, raw ? NULL : &(struct proof){0});
    if (raw)
        messenger_open(users[1].side.m, NULL);
    while (port_send(&users[0].side.port) | port_deliver(&users[0].side.port))
        messenger_poll(users[1].side.m);
    for (int step = 0; step < STEPS; step++)
        act(&users[draw(2)], may_end);
    while (settle_down(&users[0]) | settle_down(&users[1]))
        ;
    for (struct user *user = users; user < users + 2; user++) {
        const struct cause *cause = messenger_cause(user->side.m);

        CHECK(cause->kind != CAUSE_VIOLATION && (may_end || cause->kind == CAUSE_NONE));
        CHECK(is_idle(user, OPERATION_SEND) && is_idle(user, OPERATION_TRANSFER));
        CHECK(is_idle(user, OPERATION_FLUSH) && is_idle(user, OPERATION_PROBE));
        CHECK(!user->closing || messenger_state(user->side.m) == MESSENGER_ENDED);
        check_arrivals(user);
    }
    for (struct user *user = users; user < users + 2; user++) {
        messenger_end(user->side.m);
        collect(user, true);
    }
    side_free(&users[0].side);
    side_free(&users[1].side);
}

int main(int count, char **arguments)
{
    CHECK(count == 3);
    uint64_t first = strtoull(arguments[1], NULL, 10), seeds = strtoull(arguments[2], NULL, 10);

    for (uint64_t seed = first; seed < first + seeds; seed++) {
        fprintf(stderr, "seed %" PRIu64 "\n", seed);
        run(seed);
    }
    printf("messages %ld\nlarge %ld\ncancelled_sends %ld\nwithdrawn %ld\ntransfers %ld\n"
           "cancelled_transfers %ld\ncloses %ld\ncuts %ld\n",
           totals.messages, totals.large, totals.cancelled_sends, totals.withdrawn,
           totals.transfers, totals.cancelled_transfers, totals.closes, totals.cuts);
    return 0;
}
