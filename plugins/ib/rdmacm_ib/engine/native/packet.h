/* Opcodes and acknowledgement codes (IBTA volume 1, chapter 9). */
#ifndef RDMACM_IB_PACKET_H
#define RDMACM_IB_PACKET_H

#include "values.h"

enum ib_opcode {
    OP_SEND = 0x00, /* these two are followed by their other positions */
    OP_WRITE = 0x06,
    OP_READ_REQUEST = 0x0c,
    OP_READ_FIRST,
    OP_READ_MIDDLE,
    OP_READ_LAST,
    OP_READ_ONLY,
    OP_ACK,
    OP_ATOMIC_ACK,
    OP_COMPARE_SWAP,
    OP_FETCH_ADD,
    OP_SEND_LAST_INV = 0x16,
    OP_SEND_ONLY_INV,
    OP_UNKNOWN_REQUEST = 0x1f, /* reserved; it stands for every RC request that we cannot read */
    OP_UC = 0x20,              /* added to a SEND's or WRITE's */
    OP_UD_SEND = 0x64,
    OP_UD_SEND_IMM,
    OP_CNP = 0x81,
    OP_POLL = 0xda, /* from the manufacturers' range, which an RC QP of another make ignores */
    OP_REPORT,
    OP_GONE,
};

/* What to add to OP_SEND or OP_WRITE. */
enum ib_position { AT_FIRST, AT_MIDDLE, AT_LAST, AT_LAST_IMM, AT_ONLY, AT_ONLY_IMM };

enum ib_trait {
    HAS_DETH = 1 << 0,
    HAS_RETH = 1 << 1,
    HAS_ATOMIC = 1 << 2,
    HAS_AETH = 1 << 3,
    HAS_ORIGINAL = 1 << 4,
    HAS_IMMEDIATE = 1 << 5,
    HAS_PAYLOAD = 1 << 6,
    IS_FIRST = 1 << 7,
    IS_LAST = 1 << 8,
    IS_SEND = 1 << 9,
    IS_WRITE = 1 << 10,
    IS_RESPONSE = 1 << 11,
    HAS_ROUND = 1 << 12,
    HAS_IETH = 1 << 13,
    IS_UC = 1 << 14,
};

/* Zero for an opcode that the engine lacks. */
extern const uint16_t ib_traits[256];

enum ib_syndrome {
    SYNDROME_KIND = 0x60,
    SYNDROME_VALUE = 0x1f,
    KIND_ACK = 0x00,
    KIND_RNR = 0x20,
    KIND_NAK = 0x60,
    ACK_WITHOUT_CREDITS = 0x1f,
    NAK_SEQUENCE = 0x60,
    NAK_INVALID_REQUEST,
    NAK_ACCESS,
    NAK_OPERATION,
};

#define CNP_SIZE 16 /* reserved bytes after its BTH */
#define MASK_24 0xffffffu

/* The engine counts PSNs in 32 bits. This is the one nearest `near` that the wire's 24 match. */
static inline uint32_t psn_extend(uint32_t wire, uint32_t near)
{
    return near + ((wire - near + 0x800000u) & MASK_24) - 0x800000u;
}

static inline bool psn_before(uint32_t a, uint32_t b)
{
    return (int32_t)(a - b) < 0;
}

static inline uint32_t psn_later(uint32_t a, uint32_t b)
{
    return psn_before(a, b) ? b : a;
}

#endif
