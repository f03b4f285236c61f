/* libFuzzer target for the Messenger's frame parser, and all that a peer's frames can set going.
 *
 * An input is a byte of settings and then steps: a frame from the peer, a call of the user's, the
 * fabric moving, or a rail that joins or is lost. A frame's numbers are drawn from those that
 * matter, or are raw. */
#include <string.h>

#include "frames.h"
#include "side.h"

enum setting { MOVABLE = 1, WRITES = 2, READS = 4, SMALL_INBOX = 8, NOT_OPEN = 16, REJOINS = 32 };
enum step {
    FRAME,
    RAW_FRAME,
    SEND,
    RECEIVE,
    CANCEL,
    TAKE_IN,
    COMPLETE,
    PROVIDE,
    REST,
    CLOSE,
    TRANSFER,
    REVOKE,
    JOIN,
    SWITCH,
    SHUT,
    STEPS
};
enum { SLOT_SIZE = 64, CREDITS = 4, MOST_CALLS = 8, MOST_ENDS = 6, LARGEST = 70000, EXPORT_ID = 1 };

static const uint8_t *input, *input_end;
static uint8_t settings;
static struct side side;
static struct end ends[MOST_ENDS], nobody;
static unsigned end_count, current; /* frames come by the current one */
static struct operation *calls[MOST_CALLS];
static char memory[8192];
static struct block block = {.side = &side, .bytes = memory, .length = sizeof memory};
static struct exports *exports;

static uint8_t next(void)
{
    return input < input_end ? *input++ : 0;
}

static uint64_t number(void)
{
    static const uint64_t telling[] = {0,       1,       2,          5,     63,
                                       64,      4096,    8192,       40000, LARGEST,
                                       1 << 17, 1 << 22, UINT32_MAX, -1,    1UL << 32};

    return telling[next() % (sizeof telling / sizeof *telling)];
}

/* Returns the length of a body that suits the kind. */
static size_t draw_body(uint8_t kind, char *body)
{
    if (kind == FRAME_GRANT) {
        uint64_t address = number();

        target_encode(&(struct target){address, 0, number()}, body);
        return TARGET_SIZE;
    }
    if (kind == FRAME_ASK || kind == FRAME_REVOKED) {
        id_encode(number(), body);
        return ID_SIZE;
    }
    if (kind == FRAME_KEYS) {
        uint8_t flags = ~next();
        struct answer answer = {.live = flags & 1, .reachable = flags & 8, .access = flags & 6};

        answer.length = number();
        answer.address = number();
        answer.place = number();
        answer.witness.length = number();
        answer_encode(&answer, body);
        return ANSWER_SIZE;
    }
    return kind <= FRAME_MORE ? next() % (SLOT_SIZE - HEADER_SIZE + 1) : 0;
}

static void inject(bool raw)
{
    enum { STREAMED = FRAME_REVOKED, KINDS = STREAMED + FRAME_FENCED - FRAME_COMMIT + 1 };
    char bytes[SLOT_SIZE] = {0};
    size_t length = raw ? next() % (SLOT_SIZE + 1) : HEADER_SIZE;

    for (size_t i = 0; raw && i < length; i++)
        bytes[i] = next();
    if (!raw) {
        uint8_t shape = next(), index = shape % KINDS;
        struct frame frame = {.kind =
                                  index < STREAMED ? 1 + index : FRAME_COMMIT + index - STREAMED,
                              .credits = shape >= 238 ? CREDITS : shape >= 221};

        frame.size = number();
        frame.word = number();
        frame_encode(&frame, bytes);
        length += draw_body(frame.kind, bytes + HEADER_SIZE);
    }
    if (!ends[current].port.failed)
        port_inject(&ends[current].port, bytes, length);
}

static void free_call(struct operation **call)
{
    struct operation *operation = *call;

    if (operation->kind == OPERATION_RECEIVE && operation->outcome == OUTCOME_DONE)
        CHECK(operation->size <= (operation->elastic ? LARGEST : operation->buffers.size));
    for (size_t i = 0; i < operation->buffers.count; i++)
        free(operation->parts[i].bytes);
    operation_free(operation);
    *call = NULL;
}

static struct transfer *draw_transfer(uint8_t shape)
{
    struct transfer *transfer = transfer_create(1, 0, 0);
    uint64_t length = number() % (sizeof memory + 1);

    transfer->spans.pairs[0] = (struct pair){.region = region_get(block.region),
                                             .length = length,
                                             .remote_length = length,
                                             .rkey = 1 + !!(shape & 32)};
    spans_check(&transfer->spans);
    transfer->opcode = shape & 8 ? VERBS_READ : VERBS_WRITE;
    transfer->held = shape & 16;
    return transfer;
}

static void start(enum operation_kind kind)
{
    uint8_t shape = next();
    struct operation **call = &calls[shape % MOST_CALLS];

    if (*call)
        return;
    struct operation *operation = *call = operation_create(kind, 2);
    operation->elastic = kind == OPERATION_RECEIVE && shape & 8;
    for (int i = 0; kind <= OPERATION_RECEIVE && !operation->elastic && i <= !!(shape & 16); i++) {
        size_t length = number() % (LARGEST + 1);

        operation->parts[i] = (struct part){.bytes = calloc(1, length + 1), .length = length};
        operation->buffers.count++;
        operation->buffers.size += length;
    }
    if (kind == OPERATION_TRANSFER)
        operation->transfer = draw_transfer(shape);
    messenger_start(side.m, operation);
}

static void collect(void)
{
    for (struct operation **call = calls; call < calls + MOST_CALLS; call++) {
        size_t wanted = *call ? messenger_wanted(side.m, *call) : 0;

        if (wanted)
            messenger_lend(side.m, *call, malloc(wanted), wanted);
        if (*call && (*call)->outcome != OUTCOME_PENDING)
            free_call(call);
    }
}

/* We are the listener, so with open the peer's COMMIT is in. */
static void add_rail(bool open)
{
    struct end *end = &ends[current = end_count++];
    char commit[HEADER_SIZE];

    end_open(end, &side, 0, &nobody);
    rail_meet(end->rail, &(struct terms){.number = current,
                                         .credits = CREDITS,
                                         .slot_size = SLOT_SIZE,
                                         .writes = settings & WRITES,
                                         .reads = settings & READS,
                                         .max_message_size = LARGEST,
                                         .rejoins = settings & REJOINS});
    frame_encode(&(struct frame){.kind = FRAME_COMMIT}, commit);
    if (open)
        port_inject(&end->port, commit, sizeof commit);
}

static void take(enum step step)
{
    struct operation *chosen = step == CANCEL ? calls[next() % MOST_CALLS] : NULL;
    struct end *end = &ends[current];

    if (step == FRAME || step == RAW_FRAME)
        inject(step == RAW_FRAME);
    else if (step == SEND || step == RECEIVE)
        start(step == SEND ? OPERATION_SEND : OPERATION_RECEIVE);
    else if (step == CLOSE || step == TRANSFER)
        start(step == CLOSE ? OPERATION_CLOSE : OPERATION_TRANSFER);
    else if (chosen)
        messenger_cancel(side.m, chosen);
    else if (step == TAKE_IN)
        messenger_take_in(side.m);
    else if (step == PROVIDE)
        end_provide(end, 8192, next() & 1);
    else if (step == REST)
        side_rest(&side);
    else if (step == REVOKE && exports_withdraw(exports, EXPORT_ID))
        messenger_revoke(side.m, EXPORT_ID);
    else if (step == JOIN && settings & REJOINS && end_count < MOST_ENDS &&
             messenger_state(side.m) == MESSENGER_OPEN)
        add_rail(next() % 8);
    else if (step == SWITCH)
        current = next() % end_count;
    else if (step == SHUT)
        end_shut(end);
    while (step == COMPLETE && (port_send(&end->port) || port_deliver(&end->port)))
        ;
}

static void tend(void)
{
    messenger_poll(side.m);
    for (struct end *end = ends; end < ends + end_count; end++)
        if (end->rail)
            rail_admit(end->rail);
    collect();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    input = data;
    input_end = data + size;
    settings = next();
    struct habits habits = {
        .movable = settings & MOVABLE, .send_depth = 16, .max_inline = SLOT_SIZE};
    struct layout layout = {.slot_size = SLOT_SIZE,
                            .slot_count = CREDITS + SPARE_SLOTS + SPARE_SLOTS_TO_REJOIN,
                            .credits = CREDITS,
                            .max_frame = SLOT_SIZE,
                            .max_request = 1 << 17,
                            .transfer_budget = 8192};

    nobody.port = (struct port){.adapter = side.adapters, .failed = true}; /* it takes nothing */
    side_init(&side, false, LARGEST);
    side_add_device(&side, 0, habits, layout);
    block_register(&block, ACCESS_LOCAL_WRITE | ACCESS_REMOTE_READ, 1);
    exports_add(exports = exports_create(), EXPORT_ID, block.region, ACCESS_REMOTE_READ);
    messenger_serve(side.m, exports, 1);
    messenger_set_receive_limit(side.m, settings & SMALL_INBOX ? 100 : 1 << 20);
    end_count = 0;
    add_rail(!(settings & NOT_OPEN));
    for (tend(); input < input_end; tend())
        take(next() % STEPS);
    messenger_end(side.m);
    collect();
    block_deregister(&block, false);
    side_free(&side);
    exports_put(exports);
    for (struct end *end = ends; end < ends + end_count; end++)
        port_clear_wire(&end->port);
    return 0;
}
