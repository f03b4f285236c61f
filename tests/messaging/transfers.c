/* A user's transfers. Some have memory of their own, which is freed at both ends the moment that
 * they are done. The others share an arena, which must end up as if they had run one by one. */
#include <string.h>

#include "user.h"

enum { OWN_SIZE = 100000, ARENA_SIZE = 3000, SHIFT = 1000, NOTICE_SIZE = 12 };

#define ANY_ACCESS (ACCESS_LOCAL_WRITE | ACCESS_REMOTE_READ | ACCESS_REMOTE_WRITE)

/* The first device can reach everything, and the second not always, as with a GPU's memory. */
static unsigned draw_devices(void)
{
    return draw(8) ? 3 : 1;
}

static void register_local(struct block *block)
{
    block_register(block, ACCESS_LOCAL_WRITE | PICK(0, ACCESS_REMOTE_WRITE), draw_devices());
}

static void export_open(struct export *export)
{
    static _Atomic uint64_t ids;

    block_register(&export->block, ANY_ACCESS, draw_devices());
    export->id = ++ids * 0x10001 % (UINT64_C(1) << 47);
    CHECK(exports_add(domain, export->id, export->block.region, ANY_ACCESS));
}

static void export_end(struct user *owner, struct export *export, bool excused)
{
    for (uint64_t name; export->id && (name = exports_withdraw(domain, export->id));) {
        CHECK(name == owner->name);
        messenger_revoke(owner->side.m, export->id);
    }
    export->id = 0;
    block_deregister(&export->block, excused);
}

static struct pair pair_of(const struct block *local, const struct export *remote)
{
    return (struct pair){.region = region_get(local->region),
                         .length = local->length,
                         .remote_length = remote->block.length,
                         .remote_address =
                             world.raw ? 0x1000 : remote->id >> 32 << TOKEN_OFFSET_BITS,
                         .rkey = world.raw ? remote->block.keys[0] : (uint32_t)remote->id};
}

void arena_open(struct user *user)
{
    struct arena *arena = &user->arena;

    fill(arena->local = malloc(ARENA_SIZE), ARENA_SIZE);
    fill(arena->remote = malloc(ARENA_SIZE), ARENA_SIZE);
    arena->model = memcpy(malloc(2 * ARENA_SIZE), arena->local, ARENA_SIZE);
    memcpy(arena->model + ARENA_SIZE, arena->remote, ARENA_SIZE);
    for (int i = 0; i < PAIRS; i++) {
        arena->regions[i] = (struct block){
            .side = &user->side, .bytes = arena->local + i * SHIFT, .length = ARENA_SIZE - SHIFT};
        arena->exports[i].block = (struct block){.side = &user->peer->side,
                                                 .bytes = arena->remote + i * SHIFT,
                                                 .length = ARENA_SIZE - SHIFT};
        register_local(&arena->regions[i]);
        export_open(&arena->exports[i]);
    }
}

/* What a transfer that did not finish may have changed is unknown, and so are copies of that. */
void arena_check(struct user *user)
{
    struct arena *arena = &user->arena;
    bool unknown[2 * ARENA_SIZE] = {0};

    for (struct movement *each = arena->log; each < arena->log + arena->logged; each++) {
        for (size_t i = 0; i < each->row_count; i++) {
            const int64_t *row = each->rows[i];
            size_t local = row[0] * SHIFT + row[1], remote = ARENA_SIZE + row[0] * SHIFT + row[2];
            size_t from = each->reads ? remote : local, to = each->reads ? local : remote;

            memcpy(arena->model + to, arena->model + from, row[3]);
            for (int64_t at = 0; at < row[3]; at++)
                unknown[to + at] = unknown[from + at] || each->outcome != OUTCOME_DONE;
        }
        totals[MODELLED_TRANSFERS]++;
    }
    for (size_t at = 0; at < ARENA_SIZE; at++) {
        CHECK(unknown[at] || arena->model[at] == arena->local[at]);
        CHECK(unknown[ARENA_SIZE + at] || arena->model[ARENA_SIZE + at] == arena->remote[at]);
    }
}

void arena_close(struct user *user)
{
    struct arena *arena = &user->arena;

    for (int i = 0; i < PAIRS; i++) {
        block_deregister(&arena->regions[i], false);
        export_end(user->peer, &arena->exports[i], false);
    }
    free(arena->local);
    free(arena->remote);
    free(arena->model);
}

/* The spans of one transfer never meet. In the arena all are in one pair, since those overlap. */
static void draw_rows(struct movement *movement, size_t size, bool in_arena)
{
    size_t count = movement->row_count = draw(in_arena ? 6 : MOST_SPANS + 1);
    size_t pair = world.raw ? 0 : draw(PAIRS); /* a raw token does not tell where its bytes lie */

    for (size_t i = 0, stride = size / (count + !count); i < count; i++) {
        size_t length = draw(stride + 1);
        int64_t row[] = {in_arena ? pair : draw(PAIRS), i * stride + draw(stride - length + 1),
                         (count - 1 - i) * stride + draw(stride - length + 1), length};

        memcpy(movement->rows[i], row, sizeof row);
    }
}

static void add_notice(struct call *call)
{
    char bytes[NOTICE_SIZE];
    struct part part = {.bytes = bytes, .length = sizeof bytes};
    struct buffers notice = buffers_of(&part);

    fill(bytes, sizeof bytes);
    call->operation->transfer->notify = operation_create_copy(&notice);
    call->notice = record_of(&notice, sizeof bytes);
}

void start_transfer(struct user *user, bool in_arena)
{
    struct arena *arena = &user->arena;
    struct call *call = world.reads ? new_call(user, OPERATION_TRANSFER) : NULL;
    size_t size = in_arena ? ARENA_SIZE - SHIFT : PICK(2000, 20000, OWN_SIZE);

    if (!call)
        return;
    CHECK(arena->logged < MOST_LOGGED);
    struct movement *movement = call->movement =
        in_arena ? &arena->log[arena->logged++] : &call->own;
    draw_rows(movement, size, in_arena);
    struct transfer *transfer = call->operation->transfer =
        transfer_create(PAIRS, movement->row_count, 4);
    for (int i = 0; i < PAIRS && !in_arena; i++) {
        block_allocate(&call->blocks[i], &user->side, size);
        block_allocate(&call->exports[i].block, &user->peer->side, size);
        register_local(&call->blocks[i]);
        export_open(&call->exports[i]);
    }
    for (int i = 0; i < PAIRS; i++)
        transfer->spans.pairs[i] = in_arena ? pair_of(&arena->regions[i], &arena->exports[i])
                                            : pair_of(&call->blocks[i], &call->exports[i]);
    memcpy(transfer->spans.rows, movement->rows, movement->row_count * sizeof *movement->rows);
    CHECK(spans_check(&transfer->spans) == movement->row_count);
    transfer->opcode = (movement->reads = draw(2)) ? VERBS_READ : VERBS_WRITE;
    if ((transfer->held = call->held = draw(4)) && draw(2) && !user->closing)
        add_notice(call);
    messenger_start(user->side.m, call->operation);
}

void revoke_under_transfer(struct user *user)
{
    struct call *call = &user->calls[draw(MOST_CALLS / 3)];

    if (call->operation && call->exports[0].id && !world.raw) {
        call->revoked = true;
        export_end(user->peer, &call->exports[0], true);
    }
}

static void check_moved(const struct call *call)
{
    for (size_t i = 0; i < call->own.row_count; i++) {
        const int64_t *row = call->own.rows[i];

        CHECK(!memcmp(call->blocks[row[0]].bytes + row[1],
                      call->exports[row[0]].block.bytes + row[2], row[3]));
    }
    totals[TRANSFERS]++;
}

void conclude_transfer(struct user *user, struct call *call)
{
    enum outcome outcome = call->movement->outcome = call->operation->outcome;
    /* A plain WRITE on a lone rail is done when its source is free, and may land after that. */
    bool may_be_on_its_way = !call->held && !call->movement->reads && !world.rejoins;

    CHECK(outcome <= OUTCOME_ENDED || (outcome == OUTCOME_STALE && call->revoked));
    totals[CANCELLED_TRANSFERS] += outcome == OUTCOME_CANCELLED;
    totals[STALE_TRANSFERS] += outcome == OUTCOME_STALE;
    if (call->movement != &call->own)
        return;
    if (outcome == OUTCOME_DONE && !may_be_on_its_way && !call->revoked)
        check_moved(call);
    /* When a connection ends, what is already on the wire is beyond recall. */
    if ((outcome == OUTCOME_DONE && may_be_on_its_way) ||
        messenger_state(user->side.m) == MESSENGER_ENDED)
        cables_drain(user);
    for (int i = 0; i < PAIRS; i++) {
        export_end(user->peer, &call->exports[i], false);
        free(call->exports[i].block.bytes);
    }
}
