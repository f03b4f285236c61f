/* The transport headers, from the BTH on. Lengths are checked here, once. */
#include "packet.h"

#include "exports.h"
#include "link.h"

#define BECN 0x40
#define IS_ONLY (IS_FIRST | IS_LAST)
#define SEND (IS_SEND | HAS_PAYLOAD)
#define WRITE (IS_WRITE | HAS_PAYLOAD)
#define READ_DATA (IS_RESPONSE | HAS_PAYLOAD)

/* clang-format off */
#define SENDS_AND_WRITES(base, kind) \
    [base + OP_SEND + AT_FIRST] = kind | SEND | IS_FIRST, \
    [base + OP_SEND + AT_MIDDLE] = kind | SEND, \
    [base + OP_SEND + AT_LAST] = kind | SEND | IS_LAST, \
    [base + OP_SEND + AT_LAST_IMM] = kind | SEND | IS_LAST | HAS_IMMEDIATE, \
    [base + OP_SEND + AT_ONLY] = kind | SEND | IS_ONLY, \
    [base + OP_SEND + AT_ONLY_IMM] = kind | SEND | IS_ONLY | HAS_IMMEDIATE, \
    [base + OP_WRITE + AT_FIRST] = kind | WRITE | IS_FIRST | HAS_RETH, \
    [base + OP_WRITE + AT_MIDDLE] = kind | WRITE, \
    [base + OP_WRITE + AT_LAST] = kind | WRITE | IS_LAST, \
    [base + OP_WRITE + AT_LAST_IMM] = kind | WRITE | IS_LAST | HAS_IMMEDIATE, \
    [base + OP_WRITE + AT_ONLY] = kind | WRITE | IS_ONLY | HAS_RETH, \
    [base + OP_WRITE + AT_ONLY_IMM] = kind | WRITE | IS_ONLY | HAS_RETH | HAS_IMMEDIATE
/* clang-format on */

const uint16_t ib_traits[256] = {
    SENDS_AND_WRITES(0, 0),
    SENDS_AND_WRITES(OP_UC, IS_UC),
    [OP_SEND_LAST_INV] = SEND | IS_LAST | HAS_IETH,
    [OP_SEND_ONLY_INV] = SEND | IS_ONLY | HAS_IETH,
    [OP_READ_REQUEST] = IS_ONLY | HAS_RETH,
    [OP_READ_FIRST] = READ_DATA | IS_FIRST | HAS_AETH,
    [OP_READ_MIDDLE] = READ_DATA,
    [OP_READ_LAST] = READ_DATA | IS_LAST | HAS_AETH,
    [OP_READ_ONLY] = READ_DATA | IS_ONLY | HAS_AETH,
    [OP_ACK] = IS_RESPONSE | IS_ONLY | HAS_AETH,
    [OP_ATOMIC_ACK] = IS_RESPONSE | IS_ONLY | HAS_AETH | HAS_ORIGINAL,
    [OP_COMPARE_SWAP] = IS_ONLY | HAS_ATOMIC,
    [OP_FETCH_ADD] = IS_ONLY | HAS_ATOMIC,
    [OP_UD_SEND] = SEND | IS_ONLY | HAS_DETH,
    [OP_UD_SEND_IMM] = SEND | IS_ONLY | HAS_DETH | HAS_IMMEDIATE,
    [OP_CNP] = HAS_PAYLOAD,
    [OP_POLL] = HAS_ROUND,
    [OP_REPORT] = HAS_ROUND | HAS_PAYLOAD,
    [OP_GONE] = HAS_ROUND,
};

static size_t header_length(unsigned traits)
{
    return IB_BTH_SIZE + (traits & HAS_DETH ? 8 : 0) + (traits & HAS_RETH ? 16 : 0) +
           (traits & HAS_ATOMIC ? 28 : 0) + (traits & HAS_AETH ? 4 : 0) +
           (traits & HAS_ORIGINAL ? 8 : 0) + (traits & (HAS_IMMEDIATE | HAS_IETH) ? 4 : 0) +
           (traits & HAS_ROUND ? 12 : 0);
}

static inline uint64_t pull(const uint8_t **at, int size)
{
    *at += size;
    return get_be(*at - size, size);
}

static inline void push(uint8_t **at, int size, uint64_t value)
{
    put_be(*at, size, value);
    *at += size;
}

enum ib_counter ib_packet_parse(struct ib_packet *packet, const uint8_t *bytes, size_t length)
{
    if (length < IB_BTH_SIZE)
        return IB_DROPPED_MALFORMED;
    *packet = (struct ib_packet){
        .opcode = bytes[0],
        .solicited = bytes[1] & 0x80,
        .migrated = bytes[1] & 0x40,
        .pkey = get_be(bytes + 2, 2),
        .dest_qp = get_be(bytes + 5, 3),
        .ack_request = bytes[8] & 0x80,
        .psn = get_be(bytes + 9, 3),
    };
    unsigned traits = ib_traits[bytes[0]];
    if (length % 4 || bytes[1] & 0x0f /* the version */)
        return IB_DROPPED_MALFORMED;
    if (!traits)
        return IB_DROPPED_BAD_OPCODE;
    size_t overhead = header_length(traits) + (bytes[1] >> 4 & 3);
    if (length < overhead || length - overhead > (traits & HAS_PAYLOAD ? IB_MAX_MTU : 0))
        return IB_DROPPED_MALFORMED;

    packet->length = length - overhead;
    const uint8_t *at = bytes + IB_BTH_SIZE;
    if (traits & HAS_DETH) {
        packet->qkey = pull(&at, 4);
        packet->source_qp = pull(&at, 4) & MASK_24;
    }
    if (traits & (HAS_RETH | HAS_ATOMIC)) {
        packet->address = pull(&at, 8);
        packet->rkey = pull(&at, 4);
    }
    if (traits & HAS_RETH)
        packet->dma_length = pull(&at, 4);
    if (traits & HAS_ATOMIC) {
        packet->swap_add = pull(&at, 8);
        packet->compare = pull(&at, 8);
    }
    if (traits & HAS_AETH) {
        packet->syndrome = pull(&at, 1);
        packet->msn = pull(&at, 3);
    }
    if (traits & HAS_ORIGINAL)
        packet->original = pull(&at, 8);
    if (traits & (HAS_IMMEDIATE | HAS_IETH))
        packet->immediate = pull(&at, 4);
    if (traits & HAS_ROUND) {
        packet->round = pull(&at, 4);
        packet->horizon = pull(&at, 4) & MASK_24;
        packet->source_qp = pull(&at, 4) & MASK_24;
    }
    packet->payload = at;
    return IB_RECEIVED;
}

size_t ib_packet_emit(const struct ib_packet *packet, uint8_t *header)
{
    unsigned traits = ib_traits[packet->opcode];
    uint8_t *at = header;
    push(&at, 1, packet->opcode);
    push(&at, 1, packet->solicited << 7 | packet->migrated << 6 | (-packet->length & 3) << 4);
    push(&at, 2, packet->pkey);
    push(&at, 1, packet->opcode == OP_CNP ? BECN : 0);
    push(&at, 3, packet->dest_qp);
    push(&at, 1, packet->ack_request << 7);
    push(&at, 3, packet->psn);
    if (traits & HAS_DETH) {
        push(&at, 4, packet->qkey);
        push(&at, 4, packet->source_qp);
    }
    if (traits & (HAS_RETH | HAS_ATOMIC)) {
        push(&at, 8, packet->address);
        push(&at, 4, packet->rkey);
    }
    if (traits & HAS_RETH)
        push(&at, 4, packet->dma_length);
    if (traits & HAS_ATOMIC) {
        push(&at, 8, packet->swap_add);
        push(&at, 8, packet->compare);
    }
    if (traits & HAS_AETH) {
        push(&at, 1, packet->syndrome);
        push(&at, 3, packet->msn);
    }
    if (traits & HAS_ORIGINAL)
        push(&at, 8, packet->original);
    if (traits & (HAS_IMMEDIATE | HAS_IETH))
        push(&at, 4, packet->immediate);
    if (traits & HAS_ROUND) {
        push(&at, 4, packet->round);
        push(&at, 4, packet->horizon & MASK_24);
        push(&at, 4, packet->source_qp);
    }
    return at - header;
}
