/* The bytes of frames. docs/internals/protocol.md says what each kind means. */
#ifndef RDMACM_MESSAGING_FRAMES_H
#define RDMACM_MESSAGING_FRAMES_H

#include <stddef.h>

#include "exports.h"

enum frame_kind {
    /* These take a credit, and make up the stream. */
    FRAME_DATA = 1,
    FRAME_BEGIN,
    FRAME_MORE,
    FRAME_OFFER,
    FRAME_ABORT,
    FRAME_REVOKED,
    /* These do not, since the protocol itself bounds each. They concern the rail that has them. */
    FRAME_COMMIT = 16,
    FRAME_CREDIT,
    FRAME_GRANT,
    FRAME_WRITTEN,
    FRAME_CLOSE,
    FRAME_ASK,
    FRAME_KEYS,
    FRAME_JOINED,
    FRAME_RECEIVED,
    FRAME_FENCE,
    FRAME_FENCED,
};

enum {
    HEADER_SIZE = 16,
    TARGET_SIZE = 16,
    ID_SIZE = 8,
    ANSWER_SIZE = 48,
    /* Receives beyond the credits: two each for CREDIT, GRANT and WRITTEN, and one each for CLOSE,
     * ASK and KEYS. COMMIT or JOINED needs none, since it comes before any that answers ours. */
    SPARE_SLOTS = 9,
    SPARE_SLOTS_TO_REJOIN = 4, /* two more for RECEIVED, and one each for FENCE and FENCED */
};

struct frame {
    uint64_t size;
    uint32_t word;
    uint8_t kind;
    uint16_t credits;
    const char *body;
    size_t length;
};

void frame_encode(const struct frame *frame, char *header);
bool frame_decode(struct frame *frame, const char *bytes, size_t length);
void target_encode(const struct target *target, char *bytes);
struct target target_decode(const char *bytes);
void id_encode(uint64_t id, char *bytes);
uint64_t id_decode(const char *bytes);
void answer_encode(const struct answer *answer, char *bytes);
struct answer answer_decode(const char *bytes);

#endif
