/* Runs two Messengers against each other from seeds: simulation FIRST_SEED COUNT THREADS
 *
 * Each seed draws the habits of the adapters and the sizes of both sides, and then a schedule of
 * sends, receives, transfers, cancels, revocations and closes, between steps of the wires. Rails
 * are cut, fall silent, deliver late and join. A call's memory is freed, at both ends, the moment
 * that it is done. At the end, what each side received must be what the other's calls said that it
 * had sent, and nothing may be left waiting. It prints the totals of user.h. */
#include <inttypes.h>
#include <pthread.h>
#include <string.h>

#include "frames.h"
#include "user.h"

enum { STEPS = 1200, MOST_THREADS = 8 };

_Atomic long totals[TOTAL_COUNT];
_Thread_local struct world world;
struct exports *domain;
static char text[2 * LARGEST];

uint64_t draw(uint64_t below)
{
    world.state = world.state * 6364136223846793005u + 1442695040888963407u;
    return (world.state >> 33) % below;
}

/* Random bytes, cheaply: a stretch of one long random text. */
void fill(char *bytes, size_t size)
{
    memcpy(bytes, text + draw(LARGEST), size);
}

void block_allocate(struct block *block, struct side *side, size_t size)
{
    *block = (struct block){.side = side, .bytes = malloc(size + !size), .length = size};
    fill(block->bytes, size);
}

struct call *new_call(struct user *user, enum operation_kind kind)
{
    for (struct call *call = user->calls; call < user->calls + MOST_CALLS; call++) {
        if (!call->operation) {
            *call = (struct call){.operation = operation_create(kind, MOST_PARTS)};
            return call;
        }
    }
    return NULL;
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
    bool finishes =
        operation->verdict == OUTCOME_DONE && messenger_state(side->m) < MESSENGER_ENDED;

    for (struct call *call = user->calls; call < user->calls + MOST_CALLS; call++) {
        if (call->operation == operation && call->notice.size) {
            call->record = note_send(user, call->notice);
            CHECK(!finishes || operation->serial > user->last_notice);
            user->last_notice = finishes ? operation->serial : user->last_notice;
        }
    }
}

static void conclude(struct user *user, struct call *call, bool settling)
{
    struct operation *operation = call->operation;
    enum outcome outcome = operation->outcome;
    bool done = outcome == OUTCOME_DONE;

    CHECK(outcome != OUTCOME_CANCELLED || call->cancelled);
    CHECK(outcome != OUTCOME_ENDED || messenger_state(user->side.m) >= MESSENGER_CLOSING);
    if (call->record) {
        bool in_doubt = outcome == OUTCOME_ENDED && operation->kind == OPERATION_SEND;

        call->record->fate = done ? FATE_SENT : in_doubt ? FATE_IN_DOUBT : FATE_UNSENT;
    }
    if (operation->kind == OPERATION_RECEIVE && done && !settling && !draw(8)) {
        messenger_give_back(user->side.m, operation);
        totals[WITHDRAWN]++;
    } else if (operation->kind == OPERATION_RECEIVE && done) {
        note_received(user, operation);
    } else if (operation->kind == OPERATION_TRANSFER) {
        conclude_transfer(user, call);
    }
    user->confirmed_close |= is_close(operation) && done;
    totals[CLOSES] += is_close(operation) && done;
    totals[CANCELLED_SENDS] += operation->kind == OPERATION_SEND && outcome == OUTCOME_CANCELLED;
    for (struct block *block = call->blocks; block < call->blocks + MOST_PARTS; block++) {
        block_deregister(block, false);
        free(block->bytes);
    }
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
            block_allocate(&call->blocks[0], &user->side, wanted);
            messenger_lend(user->side.m, call->operation, call->blocks[0].bytes, wanted);
            any = true;
        }
    }
    return any;
}

static void cancel_one(struct user *user)
{
    struct call *call = &user->calls[draw(MOST_CALLS)];

    if (call->operation && !is_close(call->operation)) {
        call->cancelled = true;
        messenger_cancel(user->side.m, call->operation);
    }
}

/* A busy user keeps all its calls waiting, and a calm one lets the wires catch up. */
static void act(struct user *user, unsigned calm)
{
    struct messenger *m = user->side.m;
    uint64_t choice = draw(1000);

    for (unsigned steps = draw(calm + 1); steps--;) {
        struct user *any = &world.users[draw(2)];

        if (draw(4))
            cables_step(any);
        else
            messenger_poll(any->side.m);
    }
    if (choice < 400)
        cables_step(user);
    else if (choice < 600)
        messenger_poll(m);
    else if (choice < 650)
        start_send(user);
    else if (choice < 665)
        send_copy(user);
    else if (choice < 725)
        start_receive(user, draw(2));
    else if (choice < 795)
        start_transfer(user, draw(4));
    else if (choice < 810)
        start_other(user, PICK(OPERATION_FLUSH, OPERATION_PROBE, OPERATION_PEEK));
    else if (choice < 870)
        cancel_one(user);
    else if (choice < 910)
        messenger_take_in(m);
    else if (choice < 950)
        cables_upset(user);
    else if (choice < 965 && world.rejoins)
        revoke_under_transfer(user);
    else if (choice < 999 || !world.may_end)
        side_rest(&user->side);
    else
        start_other(user, PICK(OPERATION_CLOSE, OPERATION_CLOSE_ABRUPTLY));
    collect(&world.users[0], false);
    collect(&world.users[1], false);
}

static bool is_idle(const struct user *user)
{
    for (const struct call *call = user->calls; call < user->calls + MOST_CALLS; call++)
        if (call->operation && call->operation->kind != OPERATION_RECEIVE &&
            call->operation->kind != OPERATION_PEEK)
            return false;
    return !messenger_busy(user->side.m);
}

/* A user who now only receives. Returns whether anything moved. */
static bool settle_down(struct user *user)
{
    struct messenger *m = user->side.m;
    bool moved = messenger_has_offer(m);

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
    return collect(user, true) || moved;
}

static void add_device(struct side *side, int device)
{
    uint32_t slot_size = world.raw ? 40000 : PICK(64, 256, 4160, 4160);
    uint32_t max_frame = world.raw ? 256 : slot_size, credits = PICK(2, 3, 32);
    bool movable = draw(2);
    struct habits habits = {.movable = movable,
                            .acknowledged = world.acknowledged,
                            .refuses_posts = draw(2),
                            .waits_for_receive = world.raw,
                            .reads_late = !world.acknowledged && draw(2),
                            .send_depth = PICK(16, 60, 128),
                            .max_inline = movable ? max_frame : PICK(0, 24, 64)};
    struct layout layout = {.slot_size = slot_size,
                            .slot_count =
                                credits + SPARE_SLOTS + SPARE_SLOTS_TO_REJOIN * world.rejoins,
                            .credits = credits,
                            .max_frame = max_frame,
                            .max_request = PICK(4096, 50000, 4 << 20),
                            .transfer_budget = PICK(8192, 1 << 20),
                            .relaxed = !movable && !world.raw && draw(2),
                            .exposes_sinks = !movable && !draw(3)};

    side_add_device(side, device, habits, layout);
}

static void set_up(uint64_t seed)
{
    world = (struct world){.state = seed * 0x9E3779B97F4A7C15u};
    world.users = calloc(2, sizeof *world.users);
    world.raw = !draw(10);
    world.rejoins = !world.raw && draw(3);
    world.reads = draw(8);
    world.writes = world.reads || draw(2);
    world.acknowledged = draw(2) || (world.rejoins && !world.reads);
    world.may_end = draw(2);
    for (int i = 0; i < 2; i++) {
        struct user *user = &world.users[i];

        side_init(&user->side, world.raw, LARGEST - 999);
        user->side.on_news = on_news;
        user->peer = &world.users[!i];
        messenger_serve(user->side.m, domain, user->name = 2 * seed + i + 1);
        for (int device = 0; device < DEVICES; device++)
            add_device(&user->side, device);
    }
    cables_open();
    for (struct user *user = world.users; user < world.users + 2; user++) {
        messenger_set_receive_limit(user->side.m, world.raw ? 1 << 30 : PICK(1, 50000, 64 << 20));
        arena_open(user);
    }
}

static void run(uint64_t seed)
{
    set_up(seed);
    struct user *users = world.users;
    for (unsigned step = 0, calm = PICK(0, 4, 16); step < STEPS; step++)
        act(&users[draw(2)], calm);
    while (settle_down(&users[0]) | settle_down(&users[1]) | cables_settle())
        ;
    for (struct user *user = users; user < users + 2; user++) {
        struct status status = messenger_status(user->side.m);

        CHECK(status.cause.kind != CAUSE_VIOLATION || !fprintf(stderr, "%s\n", status.cause.text));
        CHECK(status.cause.kind == CAUSE_NONE || users[0].closing || users[1].closing ||
              (world.may_end && !world.rejoins));
        CHECK(is_idle(user) && (!user->closing || status.state == MESSENGER_ENDED));
        check_arrivals(user);
        if (status.state == MESSENGER_OPEN)
            arena_check(user);
    }
    for (struct user *user = users; user < users + 2; user++)
        messenger_end(user->side.m);
    for (struct user *user = users; user < users + 2; user++) {
        collect(user, true);
        arena_close(user);
    }
    cables_close();
    free(users);
}

static _Atomic uint64_t next_seed;
static uint64_t end_seed;

static void *run_all(void *unused)
{
    for (uint64_t seed; (seed = next_seed++) < end_seed;) {
        fprintf(stderr, "seed %" PRIu64 "\n", seed);
        run(seed);
    }
    return unused;
}

int main(int count, char **arguments)
{
    pthread_t threads[MOST_THREADS];

    CHECK(count == 4);
    next_seed = strtoull(arguments[1], NULL, 10);
    end_seed = next_seed + strtoull(arguments[2], NULL, 10);
    size_t thread_count = smaller(strtoull(arguments[3], NULL, 10), MOST_THREADS);
    for (uint64_t i = 0, x = 1; i < sizeof text; i++)
        text[i] = (char)((x = x * 6364136223846793005u + 1) >> 56);
    domain = exports_create();
    for (size_t i = 0; i < thread_count; i++)
        CHECK(!pthread_create(&threads[i], NULL, run_all, NULL));
    for (size_t i = 0; i < thread_count; i++)
        pthread_join(threads[i], NULL);
    exports_put(domain);
    for (int i = 0; i < TOTAL_COUNT; i++)
        printf("%ld\n", totals[i]);
    return 0;
}
