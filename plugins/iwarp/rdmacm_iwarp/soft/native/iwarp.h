/* One iWARP connection after MPA start-up: FPDUs (RFC 5044), DDP (RFC 5041) and RDMAP (RFC 5040).
 *
 *   FPDU      length:16  segment  padding to 4  CRC32C:32
 *   tagged    ddp:8 rdmap:8  stag:32  offset:64                  payload
 *   untagged  ddp:8 rdmap:8  stag:32  queue:32 msn:32 offset:32  payload
 *
 * An untagged segment's STag is the one that a SEND invalidates, and otherwise zero.
 */
#ifndef RDMACM_IWARP_H
#define RDMACM_IWARP_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <endian.h>
#include <string.h>

#include "soft.h"

#include "calls.h"

enum {
    TAGGED_HEADER = 2 + 14, /* both with the FPDU's length field */
    UNTAGGED_HEADER = 2 + 18,
    READ_REQUEST_SIZE = 28,
    LARGEST_FPDU = 2 + 65535 + 3 + 4,
    CACHE_LINE = 64,
};

enum { DDP_TAGGED = 0x80, DDP_LAST = 0x40, DDP_VERSION = 0x01, RDMAP_VERSION = 0x40 };

enum rdmap_opcode {
    RDMAP_WRITE,
    RDMAP_READ_REQUEST,
    RDMAP_READ_RESPONSE,
    RDMAP_SEND,
    RDMAP_SEND_INVALIDATE,
    RDMAP_SEND_SOLICITED,
    RDMAP_SEND_SOLICITED_INVALIDATE,
    RDMAP_TERMINATE,
};

enum ddp_queue { QUEUE_SEND, QUEUE_READ_REQUEST, QUEUE_TERMINATE };

/* A Terminate's layer:4, error type:4 and code:8 (RFC 5040, 4.8), and a bit to be non-zero. */
enum fault {
    NO_FAULT,
    FAULT_LOCAL = 0x10000,
    FAULT_INVALID_STAG = 0x10100,
    FAULT_BOUNDS = 0x10101,
    FAULT_ACCESS = 0x10102,
    FAULT_RDMAP_VERSION = 0x10205,
    FAULT_OPCODE = 0x10206,
    FAULT_STREAM = 0x10207,
    FAULT_CANNOT_INVALIDATE = 0x10209,
    FAULT_TAGGED_STAG = 0x11100,
    FAULT_TAGGED_BOUNDS = 0x11101,
    FAULT_TAGGED_VERSION = 0x11104,
    FAULT_QUEUE = 0x11201,
    FAULT_NO_BUFFER = 0x11202,
    FAULT_MSN = 0x11203,
    FAULT_OFFSET = 0x11204,
    FAULT_TOO_LONG = 0x11205,
    FAULT_UNTAGGED_VERSION = 0x11206,
    FAULT_CRC = 0x12002,
    FAULT_LENGTH = 0x12003,
};

/* READ responses are matched with the oldest request and not looked up, so this names no region
 * and tells the peer nothing. */
#define SINK_STAG 0x100

struct read_request {
    uint64_t sink_offset, source_offset;
    uint32_t sink_stag, source_stag, size;
    void *source; /* where it was on arrival: only for prefetching */
};

/* How far sending has got. A copy is kept for each frame of a batch, to fall back to. */
struct cursor {
    uint64_t request, response; /* the next of the send queue, and of the peer's READs */
    uint32_t offset;            /* into the message under way */
    uint32_t send_msn, read_msn;
    bool responding;        /* the message under way, or else the last one, is a READ response */
    enum iwarp_ready ready; /* a zero-length message of our own that goes first */
};

/* The segment whose payload is arriving. */
struct segment {
    uint8_t header[UNTAGGED_HEADER];
    bool active;
    uint32_t size, placed, crc;
};

struct iwarp {
    struct soft_engine base;
    struct soft_qp *qp;
    int fd; /* -1 before the start and after the end */
    struct iwarp_terms terms;
    bool heard; /* a responder may send only after its first FPDU has come */
    enum iwarp_ending ending;
    uint32_t ending_detail;

    struct cursor sent;
    uint32_t largest_segment;
    uint8_t *unsent; /* the rest of a frame that the socket took only part of */
    uint32_t unsent_at, unsent_size;
    struct read_request *responses; /* a ring of ird + 1 */
    uint64_t responses_queued;
    uint32_t reads_answered;
    bool awaits_ready_read, awaits_ready_send;

    struct segment segment;
    uint32_t send_msn, read_msn, send_offset, response_offset;
    bool holds_domain;

    /* The stage is the thread's. Between calls, what is left of it waits in the carry. */
    uint32_t staged_at, staged_end;
    uint32_t read_size; /* beyond the shortest */
    uint8_t *stage, *carry;

    struct iwarp_flow flow;
    uint8_t *traced; /* the FPDU now arriving, when tracing */
    uint32_t traced_size;
};

extern const struct soft_api *soft;

/* Start with ~0, and invert the result. */
extern uint32_t (*crc32c)(uint32_t crc, const void *data, size_t size);
/* The same, while it prefetches what the caller touches next. Scattered blocks are seldom in the
 * cache, and fetching one takes longer than its CRC. next need not be valid. */
extern uint32_t (*crc32c_before)(uint32_t crc, const void *data, size_t size, const void *next);
void crc32c_init(void);

bool iwarp_receive(struct iwarp *conn);
bool iwarp_transmit(struct iwarp *conn);
void iwarp_retire(struct iwarp *conn);
void iwarp_measure_segment(struct iwarp *conn);
/* header, if any, is that of the segment at fault; a READ request's body must follow it. */
void iwarp_terminate(struct iwarp *conn, enum fault fault, const uint8_t *header);
void iwarp_end(struct iwarp *conn, enum iwarp_ending ending, uint32_t detail);

enum fault segment_check(struct iwarp *conn);
enum fault segment_map(struct iwarp *conn, struct iovec *pieces, int *count);
const void *segment_guess_place(struct iwarp *conn, const uint8_t *fpdu, const uint8_t *before);
enum fault segment_finish(struct iwarp *conn);
enum fault segment_control(struct iwarp *conn, const uint8_t *body);

void iwarp_trace_sent(struct iwarp *conn, const struct iovec *pieces, int count);
void iwarp_trace_received(struct iwarp *conn, const struct iovec *pieces, size_t size);

/* Releasing the domain waits for every store to land, so a run of frames shares one hold. */
static inline void hold_domain(struct iwarp *conn, bool hold)
{
    if (hold != conn->holds_domain)
        (hold ? soft->pd_hold : soft->pd_release)(conn->qp->pd);
    conn->holds_domain = hold;
}

/* Only for prefetching: nothing has checked it. */
static inline void *first_byte(const struct soft_wr *wr)
{
    return wr->num_sge ? (void *)(uintptr_t)wr->sge->address : NULL;
}

static inline size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline uint32_t get16(const uint8_t *at)
{
    return at[0] << 8 | at[1];
}

static inline uint32_t get32(const uint8_t *at)
{
    return get16(at) << 16 | get16(at + 2);
}

static inline uint64_t get64(const uint8_t *at)
{
    return (uint64_t)get32(at) << 32 | get32(at + 4);
}

static inline void put16(uint8_t *at, uint32_t value)
{
    at[0] = value >> 8;
    at[1] = value;
}

static inline void put32(uint8_t *at, uint32_t value)
{
    put16(at, value >> 16);
    put16(at + 2, value);
}

static inline void put64(uint8_t *at, uint64_t value)
{
    put32(at, value >> 32);
    put32(at + 4, value);
}

static inline uint32_t header_size(const uint8_t *fpdu)
{
    return fpdu[2] & DDP_TAGGED ? TAGGED_HEADER : UNTAGGED_HEADER;
}

static inline uint32_t padding_of(const uint8_t *fpdu)
{
    return -(2 + get16(fpdu)) & 3;
}

static inline uint32_t fpdu_size(const uint8_t *fpdu)
{
    return 2 + get16(fpdu) + padding_of(fpdu) + 4;
}

static inline enum rdmap_opcode opcode_of(const uint8_t *fpdu)
{
    return fpdu[3] & 0xF;
}

#endif
