/* The bytes of a frame's header and of a GRANT. All fields are big-endian.
 *
 * With the kind any earlier, or the header any shorter, Wireshark takes our frames for broken
 * RPC-over-RDMA. */
#include "protocol.h"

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

void grant_encode(const struct grant *grant, char *bytes)
{
    put(bytes, 8, grant->address);
    put(bytes + 8, 4, grant->rkey);
    put(bytes + 12, 4, grant->length);
}

struct grant grant_decode(const char *bytes)
{
    return (struct grant){get(bytes, 8), get(bytes + 8, 4), get(bytes + 12, 4)};
}
