/* See frames.h. All fields are big-endian.
 *
 * With the kind any earlier, or the header any shorter, Wireshark takes our frames for broken
 * RPC-over-RDMA. */
#include "frames.h"

enum { ANSWER_LIVE = 8, ANSWER_REACHABLE = 16 }; /* beside the access */

static void put(char *bytes, int size, uint64_t value)
{
    for (; size--; value >>= 8)
        bytes[size] = (char)value;
}

static uint64_t get(const char *bytes, int size)
{
    uint64_t value = 0;

    for (int i = 0; i < size; i++)
        value = value << 8 | (uint8_t)bytes[i];
    return value;
}

void frame_encode(const struct frame *frame, char *header)
{
    put(header, 8, frame->size);
    put(header + 8, 4, frame->word);
    put(header + 12, 1, frame->kind);
    put(header + 13, 1, 0);
    put(header + 14, 2, frame->credits);
}

bool frame_decode(struct frame *frame, const char *bytes, size_t length)
{
    if (length < HEADER_SIZE)
        return false;
    *frame = (struct frame){.size = get(bytes, 8),
                            .word = get(bytes + 8, 4),
                            .kind = get(bytes + 12, 1),
                            .credits = get(bytes + 14, 2),
                            .body = bytes + HEADER_SIZE,
                            .length = length - HEADER_SIZE};
    return true;
}

void target_encode(const struct target *target, char *bytes)
{
    put(bytes, 8, target->address);
    put(bytes + 8, 4, target->rkey);
    put(bytes + 12, 4, target->length);
}

struct target target_decode(const char *bytes)
{
    return (struct target){get(bytes, 8), get(bytes + 8, 4), get(bytes + 12, 4)};
}

void id_encode(uint64_t id, char *bytes)
{
    put(bytes, ID_SIZE, id);
}

uint64_t id_decode(const char *bytes)
{
    return get(bytes, ID_SIZE);
}

void answer_encode(const struct answer *answer, char *bytes)
{
    put(bytes, 4,
        answer->access | ANSWER_LIVE * answer->live | ANSWER_REACHABLE * answer->reachable);
    put(bytes + 4, 4, answer->rkey);
    put(bytes + 8, 8, answer->address);
    put(bytes + 16, 8, answer->length);
    put(bytes + 24, 8, answer->place);
    target_encode(&answer->witness, bytes + 32);
}

struct answer answer_decode(const char *bytes)
{
    uint32_t flags = get(bytes, 4);

    return (struct answer){.live = flags & ANSWER_LIVE,
                           .reachable = flags & ANSWER_REACHABLE,
                           .access = flags & (ACCESS_REMOTE_READ | ACCESS_REMOTE_WRITE),
                           .rkey = get(bytes + 4, 4),
                           .address = get(bytes + 8, 8),
                           .length = get(bytes + 16, 8),
                           .place = get(bytes + 24, 8),
                           .witness = target_decode(bytes + 32)};
}
