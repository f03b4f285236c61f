/* The engine's own types. Everything here is guarded by the adapter's lock. Times are in
 * nanoseconds of the core's clock, and a deadline of 0 is none. */
#ifndef RDMACM_IB_ENGINE_H
#define RDMACM_IB_ENGINE_H

#include <sys/queue.h>

#include "exports.h"
#include "link.h"
#include "packet.h"

#define MILLISECOND 1000000ull
#define MAX_READS 128 /* READs and atomics under way, each way */
#define MAX_GROUPS 16 /* of one QP */
#define MAX_MADS 4096
#define QP_BUCKETS 1024

#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

enum migration { MIGRATED, REARM, ARMED };

struct route {
    struct ib_path path;
    uint16_t pkey_index;
    uint64_t timeout;
};

struct requester {
    /* head_psn <= unacked <= next <= unsent. Going back moves only next. */
    uint32_t head_psn; /* where the oldest work request starts */
    uint32_t unacked, next, unsent;
    uint64_t index;     /* the work request that next lies in, */
    uint32_t index_psn; /* and where that starts */

    uint32_t window, threshold, max_window, growth, read_chunk; /* in packets */
    uint32_t asked_psn;                                         /* the last to ask for an ACK */
    uint64_t asked_index;
    uint32_t lossy_for, asking_for; /* packets until a loss, or a missing ACK, is forgotten */
    bool probing, rereading;

    uint32_t read_ends[MAX_READS], reads_begun, reads_done, max_reads;

    uint32_t retry_count, rnr_retry, retries, rnr_retries, probes;
    uint32_t timed_psn;
    uint64_t timed_at, round_trip;
    uint64_t timeout_at, probe_at, resume_at;
    uint64_t retransmits;
};

/* A READ or atomic whose response is not all out yet. */
struct answer {
    uint64_t address_or_original;
    uint32_t psn, rkey, remaining;
    bool atomic, begun;
};

struct responder {
    uint32_t expected, msn, access, min_rnr_timer;
    unsigned arriving; /* IS_SEND or IS_WRITE inside a message, else 0 */
    uint32_t placed, rkey, total;
    uint64_t address;

    uint8_t owed;  /* the syndrome to send once the answers are out, or 0 */
    bool refusing; /* a NAK for the expected PSN is owed or out */
    uint64_t ack_at;

    struct answer answers[MAX_READS];
    uint32_t answers_begun, answers_done;
    struct {
        uint32_t psn;
        uint64_t original;
    } atomics[MAX_READS]; /* so that a repeated one is not executed again */
    uint64_t atomics_done;
};

struct ib_qp {
    struct soft_qp *core;
    struct ib_adapter *adapter;
    LIST_ENTRY(ib_qp) in_bucket, in_timed, in_members;
    struct ib_qp *next_owing;
    bool datagram, timed, owing;
    uint32_t group_count;
    uint8_t groups[MAX_GROUPS][16];

    /* RESET clears everything from here on. */
    struct route route, alternate;
    enum migration migration;
    uint32_t dest_qp, qkey, mtu;
    bool established;
    const char *failure;
    struct requester requester;
    struct responder responder;
};

struct impairment {
    bool active, holding;
    double loss, duplication, reordering;
    uint64_t random;
    struct ib_arrival arrival;
    size_t length;
    uint8_t bytes[IB_MAX_PACKET];
};

struct ib_adapter {
    struct soft_engine engine; /* first, so that Python's pointer serves as either */
    const struct soft_api *core;
    struct ib_link *link; /* NULL while stopped */
    int epoll, timer, bell;
    uint64_t now, timer_at;

    int port_count;
    struct ib_port ports[IB_MAX_PORTS];
    uint64_t counters[IB_COUNTERS];
    struct impairment impairment;

    uint32_t last_number;
    LIST_HEAD(, ib_qp) buckets[QP_BUCKETS], timed, members;
    struct ib_qp *owing; /* QPs that acknowledge when this batch of packets is through */

    bool rung, collecting;
    uint32_t mad_psn, mad_head, mad_count;
    struct ib_mad mads[MAX_MADS];
};

static inline uint64_t earlier(uint64_t a, uint64_t b)
{
    return !a || (b && b < a) ? b : a;
}

static inline uint32_t packets_in(const struct ib_qp *qp, uint32_t length)
{
    return length ? (length - 1) / qp->mtu + 1 : 1;
}

static inline void drop(struct ib_adapter *adapter, enum ib_counter reason)
{
    adapter->counters[reason]++;
}

static inline uint16_t pkey_at(const struct ib_adapter *adapter, int port, uint32_t index)
{
    return index < IB_MAX_PKEYS ? adapter->ports[port - 1].pkeys[index] : 0;
}

/* The same partition, and at least one full member. */
static inline bool pkeys_match(uint16_t a, uint16_t b)
{
    return (a & 0x7fff) && !((a ^ b) & 0x7fff) && (a | b) & 0x8000;
}

/* adapter.c */
void ib_adapter_enter(struct ib_adapter *adapter);
void ib_adapter_leave(struct ib_adapter *adapter);
bool ib_adapter_progress(struct soft_engine *engine, bool woken);
void ib_adapter_wake_at(struct ib_adapter *adapter, uint64_t deadline);
void ib_wake_at(struct ib_qp *qp, uint64_t deadline);
void ib_transmit(struct ib_adapter *adapter, const struct ib_path *path,
                 const struct ib_packet *packet, const struct iovec *payload, int count);

/* receive.c */
void ib_deliver(struct ib_adapter *adapter, const struct ib_arrival *arrival, const uint8_t *bytes,
                size_t length);

/* qp.c */
struct ib_qp *ib_qp_find(struct ib_adapter *adapter, uint32_t number);
void ib_qp_detach(struct ib_qp *qp);
void ib_qp_fail(struct ib_qp *qp, const char *why);
bool ib_qp_migrate(struct ib_qp *qp);
void ib_qp_send(struct ib_qp *qp, struct ib_packet *packet, const struct iovec *payload, int count);
bool ib_qp_place(struct ib_qp *qp, const struct soft_wr *wr, uint32_t offset, const void *bytes,
                 uint32_t length);

/* requester.c and acks.c */
void ib_requester_start(struct ib_qp *qp, uint32_t psn);
void ib_requester_send(struct ib_qp *qp);
void ib_requester_seek(struct ib_qp *qp, uint32_t psn);
void ib_requester_fail(struct ib_qp *qp, enum soft_status status, const char *why);
void ib_requester_restart(struct ib_qp *qp);
void ib_requester_start_timers(struct ib_qp *qp);
void ib_requester_receive(struct ib_qp *qp, const struct ib_packet *packet);
uint64_t ib_requester_tick(struct ib_qp *qp);

static inline bool wr_fetches(const struct soft_wr *wr)
{
    return wr->opcode >= SOFT_READ;
}

/* responder.c */
void ib_responder_receive(struct ib_qp *qp, const struct ib_packet *packet);
void ib_responder_acknowledge(struct ib_qp *qp);
void ib_responder_flush(struct ib_qp *qp);
uint64_t ib_responder_tick(struct ib_qp *qp);

/* datagram.c */
void ib_datagram_send(struct ib_qp *qp);
void ib_datagram_receive(struct ib_qp *qp, const struct ib_arrival *arrival,
                         const struct ib_packet *packet);
void ib_multicast_receive(struct ib_adapter *adapter, const struct ib_arrival *arrival,
                          const struct ib_packet *packet);

/* mad.c */
void ib_mad_receive(struct ib_adapter *adapter, const struct ib_path *sender,
                    const struct ib_packet *packet, bool returned);
void ib_returned(struct ib_adapter *adapter, const struct ib_path *path, const uint8_t *bytes,
                 size_t length);

/* crc.c */
uint32_t ib_icrc(const uint8_t *masked, size_t masked_length, const uint8_t *bytes, size_t length);
uint32_t ib_icrc_solve(uint32_t difference, size_t distance);

#endif
