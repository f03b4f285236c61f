/* libFuzzer target for the Messenger's frame parser, and all that a peer's frames can set going.
 *
 * An input is a byte of settings and then steps: a frame from the peer, a call of the user's, or
 * the fabric moving. A frame's numbers are drawn from those that matter, or are raw. */
#include <string.h>

#include "side.h"

enum setting { MOVABLE = 1, WRITES = 2, READS = 4, SMALL_INBOX = 8, NOT_OPEN = 16 };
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
    STEPS
};
enum { SLOT_SIZE = 64, MOST_CALLS = 8, LARGEST = 70000 };

static const uint8_t *input, *input_end;
static struct side side, nobody;
static struct operation *calls[MOST_CALLS];

static uint8_t next(void)
{
    return input < input_end ? *input++ : 0;
}

static uint64_t number(void)
{
    static const uint64_t telling[] = {0,    1,     2,       5,       63,      64,         4096,
                                       8192, 40000, LARGEST, 1 << 17, 1 << 22, UINT32_MAX, -1};

    return telling[next() % (sizeof telling / sizeof *telling)];
}

static void put(uint8_t *bytes, int size, uint64_t value)
{
    for (; size--; value >>= 8)
        bytes[size] = value;
}

static void inject(bool raw)
{
    uint8_t frame[SLOT_SIZE] = {0};
    size_t length = raw ? next() % (SLOT_SIZE + 1) : 16;

    for (size_t i = 0; raw && i < length; i++)
        frame[i] = next();
    if (!raw) {
        uint8_t shape = next();

        frame[12] = shape % 10 < 5 ? 1 + shape % 10 : 11 + shape % 10;
        frame[15] = shape >= 240;
        put(frame, 8, number());
        put(frame + 8, 4, number());
        if (frame[12] == 18) {
            put(frame + 16, 8, number());
            put(frame + 28, 4, number());
        }
        length += frame[12] == 18 ? 16 : frame[12] <= 3 ? next() % 49 : 0;
    }
    if (!side.port.failed)
        port_inject(&side.port, frame, length);
    messenger_poll(side.m);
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

        operation->parts[i] = (struct memory){.bytes = calloc(1, length + 1), .length = length};
        operation->buffers.count++;
        operation->buffers.size += length;
    }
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

static void take(enum step step)
{
    struct operation *chosen = step == CANCEL ? calls[next() % MOST_CALLS] : NULL;

    if (step == FRAME || step == RAW_FRAME)
        inject(step == RAW_FRAME);
    else if (step == SEND || step == RECEIVE)
        start(step == SEND ? OPERATION_SEND : OPERATION_RECEIVE);
    else if (chosen)
        messenger_cancel(side.m, chosen);
    else if (step == TAKE_IN)
        messenger_take_in(side.m);
    else if (step == PROVIDE)
        side_provide(&side, 8192, next() & 1);
    else if (step == REST)
        side_rest(&side);
    else if (step == CLOSE)
        start(OPERATION_CLOSE);
    while (step == COMPLETE && (port_send(&side.port) || port_deliver(&side.port)))
        ;
    messenger_poll(side.m);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    input = data;
    input_end = data + size;
    uint8_t settings = next();
    struct habits habits = {
        .movable = settings & MOVABLE, .send_depth = 16, .max_inline = SLOT_SIZE};
    struct layout layout = {.slot_size = SLOT_SIZE,
                            .slot_count = 12,
                            .max_frame = SLOT_SIZE,
                            .max_request = 1 << 17,
                            .max_message_size = LARGEST};

    nobody.port.failed = true; /* so what we send goes nowhere */
    side_init(&side, &nobody, habits, layout);
    side_meet(&side, &layout, settings & WRITES, settings & READS);
    messenger_set_receive_limit(side.m, settings & SMALL_INBOX ? 100 : 1 << 20);
    if (!(settings & NOT_OPEN))
        messenger_open(side.m, NULL);
    while (input < input_end) {
        take(next() % STEPS);
        collect();
    }
    messenger_end(side.m);
    collect();
    side_free(&side);
    return 0;
}
