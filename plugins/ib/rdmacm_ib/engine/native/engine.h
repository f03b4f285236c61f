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
#define BURST 64      /* packets that no window holds back, so that other QPs get a turn */
#define MAX_MADS 4096
#define QP_BUCKETS 1024
#define MAX_ANSWERS (2 * MAX_READS) /* half of them for requests that are repeated */
#define SPAN 2048                   /* PSNs between the oldest unacknowledged and the newest */
/* With a shorter timeout than this there is no time for an ACK to be put off. */
#define PATIENT_TIMEOUT (100 * MILLISECOND)
#define LOSS_MEMORY 1024              /* packets for which a loss is remembered */
#define TIMER_GRAIN (MILLISECOND / 4) /* deadlines this close share one pass over the QPs */

#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

enum migration { MIGRATED, REARM, ARMED };

struct route {
    struct ib_path path;
    uint16_t pkey_index;
    uint64_t timeout;
};

/* Packets that came after a gap, each kept until its turn. */
struct reorder_buffer {
    struct early_packet **slots; /* by PSN modulo SPAN; NULL while it is empty */
    uint32_t count;
};

struct early_packet {
    uint32_t psn;
    struct ib_packet packet;
    uint8_t payload[];
};

/* Sizes are in packets. */
struct congestion {
    uint32_t window, threshold, growth, room;
    uint32_t delivered, lost; /* in this round trip */
    uint64_t round_trip, shortest_trip;
    uint64_t gap, gap_changed_at, slowed_at; /* between two packets, because of CNPs */
    uint64_t notified_at;
};

/* What the requester knows of one PSN. */
struct fate {
    uint32_t round; /* of the first poll after it was last sent again, or 0 */
    bool held;      /* by the peer, behind a gap */
};

struct recovery {
    struct fate *fates; /* by PSN modulo SPAN; NULL until the peer is known to repeat selectively */
    uint32_t horizon;   /* requests before this have arrived or are lost */
    uint32_t round, reported_round, futile_rounds, offers;
    bool poll_due;
};

struct requester {
    /* head_psn <= unacked <= next <= unsent. Going back moves only next. */
    uint32_t head_psn; /* where the oldest work request starts */
    uint32_t unacked, next, unsent;
    uint32_t answered;  /* the peer has executed all before this; its data may have been lost */
    uint64_t index;     /* the work request that next lies in, */
    uint32_t index_psn; /* and where that starts */
    uint64_t reached;   /* requests before this one have been sent whole, or executed */

    uint32_t asked_psn;             /* the last to ask for an ACK */
    uint64_t asked_index;           /* the last request whose end that covers */
    uint32_t lossy_for, asking_for; /* packets until a loss, or a missing ACK, is forgotten */
    bool probing, lacks_data, rereading, fetching;
    struct reorder_buffer early;
    struct recovery recovery;

    uint32_t read_ends[MAX_READS], reads_begun, reads_done, max_reads, read_chunk;

    uint32_t retry_count, rnr_retry, retries, rnr_retries, probes;
    bool peer_heard, peer_gone;
    uint32_t timed_psn;
    uint64_t timed_at, stalled_since, paced_until;
    uint64_t timeout_at, probe_at, resume_at, send_at;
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
    uint64_t ack_at, paced_until;
    uint64_t message_at; /* when the last one ended, until we reply */
    uint32_t quick_replies;
    uint8_t last_word; /* the NAK that ended the QP, or 0 */
    uint32_t last_word_psn;

    struct reorder_buffer early;
    uint32_t round, horizon; /* the peer's latest poll; how far its requests are known to reach */
    bool report_owed;
    uint32_t repeated_psn, repeats; /* the READ that the peer has asked for again and again */

    struct answer answers[MAX_ANSWERS];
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
    struct ib_qp *next_deferred;
    enum ib_qp_type type;
    bool timed, deferred;
    uint64_t patience; /* for how long the peer's silence costs no retry */
    uint32_t group_count;
    uint8_t groups[MAX_GROUPS][16];

    /* RESET clears everything from here on. */
    struct route route, alternate;
    enum migration migration;
    uint32_t dest_qp, qkey, mtu;
    bool established;
    bool selective; /* the peer is this engine too, so only what is lost is sent again */
    const char *failure;
    struct congestion congestion;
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

    LIST_HEAD(, ib_qp) buckets[QP_BUCKETS], timed, members;
    struct ib_qp *deferred; /* QPs with something to send when this batch of packets is through */
    struct ib_qp *replier;  /* holds back an ACK, to go with its user's reply */
    size_t early_bytes;     /* in all reorder buffers */
    uint32_t fetching;      /* QPs that await the data of a READ */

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

static inline bool acks_may_wait(const struct ib_qp *qp)
{
    return !qp->route.timeout || qp->route.timeout >= PATIENT_TIMEOUT;
}

/* Placing is bound by cache misses, so the next packet's lines are fetched while it is checked. */
static inline void prefetch_after(const void *memory, size_t length)
{
    for (size_t at = length; at < 2 * length; at += 64)
        __builtin_prefetch((const void *)((uintptr_t)memory + at), 0, 2);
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
void ib_defer(struct ib_qp *qp);
void ib_transmit(struct ib_adapter *adapter, const struct ib_path *path,
                 const struct ib_packet *packet, const struct iovec *payload, int count);

/* receive.c */
void ib_deliver(struct ib_adapter *adapter, const struct ib_arrival *arrival, const uint8_t *bytes,
                size_t length);
void ib_returned(struct ib_adapter *adapter, const struct ib_path *path, const uint8_t *bytes,
                 size_t length);

/* qp.c */
struct ib_qp *ib_qp_find(struct ib_adapter *adapter, uint32_t number);
void ib_qp_detach(struct ib_qp *qp);
void ib_qp_let_go(struct ib_qp *qp);
const char *ib_qp_blame_mtu(const struct ib_qp *qp);
void ib_qp_fail(struct ib_qp *qp, const char *why);
bool ib_qp_migrate(struct ib_qp *qp);
void ib_qp_send(struct ib_qp *qp, struct ib_packet *packet, const struct iovec *payload, int count);
bool ib_qp_place(struct ib_qp *qp, const struct soft_wr *wr, uint32_t offset, const void *bytes,
                 uint32_t length);

/* requester.c */
void ib_requester_start(struct ib_qp *qp, uint32_t psn);
void ib_requester_send(struct ib_qp *qp);
bool ib_requester_send_data(struct ib_qp *qp, const struct soft_wr *wr, uint32_t done, uint32_t psn,
                            bool ask);
bool ib_requester_execute(struct ib_qp *qp, struct soft_wr *wr);
void ib_requester_ask(struct ib_qp *qp);
bool ib_requester_resend(struct ib_qp *qp, const struct soft_wr *wr, uint32_t done, uint32_t psn,
                         uint32_t packets);
void ib_requester_seek(struct ib_qp *qp, uint32_t psn);
void ib_requester_fail(struct ib_qp *qp, enum soft_status status, const char *why);
void ib_requester_set_fetching(struct ib_qp *qp, bool fetching);

/* acks.c */
void ib_requester_receive(struct ib_qp *qp, const struct ib_packet *packet);
void ib_requester_acknowledged(struct ib_qp *qp, uint32_t end);
void ib_requester_note_loss(struct ib_qp *qp);
void ib_requester_flush(struct ib_qp *qp);

/* retries.c */
void ib_retries_start(struct ib_qp *qp);
void ib_retries_stop(struct ib_qp *qp);
void ib_retries_schedule_probe(struct ib_qp *qp);
void ib_requester_restart(struct ib_qp *qp);
uint64_t ib_requester_tick(struct ib_qp *qp);

/* recovery.c */
void ib_recovery_receive(struct ib_qp *qp, const struct ib_packet *packet);
bool ib_recovery_lacks(const struct ib_qp *qp, const struct soft_wr *wr, uint32_t psn);
void ib_recovery_resent(struct ib_qp *qp, uint32_t psn, uint32_t packets);
void ib_recovery_forget(struct ib_qp *qp, uint32_t psn, uint32_t end);
void ib_recovery_mend(struct ib_qp *qp);
void ib_recovery_poll(struct ib_qp *qp);
void ib_recovery_report(struct ib_qp *qp);
void ib_recovery_disown(struct ib_adapter *adapter, const struct ib_path *sender,
                        const struct ib_packet *packet);

/* reorder.c */
bool ib_reorder_keep(struct ib_qp *qp, struct reorder_buffer *buffer, uint32_t psn,
                     const struct ib_packet *packet);
const struct ib_packet *ib_reorder_peek(const struct reorder_buffer *buffer, uint32_t psn);
struct early_packet *ib_reorder_take(struct ib_qp *qp, struct reorder_buffer *buffer, uint32_t psn);
void ib_reorder_clear(struct ib_qp *qp, struct reorder_buffer *buffer);

/* congestion.c */
void ib_congestion_start(struct ib_qp *qp);
void ib_congestion_acked(struct ib_qp *qp, uint32_t packets);
void ib_congestion_round_trip(struct ib_qp *qp, uint64_t sample);
void ib_congestion_halve(struct ib_qp *qp);
void ib_congestion_marked(struct ib_qp *qp);
void ib_congestion_notified(struct ib_qp *qp);
uint64_t ib_congestion_gap(struct ib_qp *qp, bool windowed);

/* A sender may run this far ahead of its pace, since timers are coarse. */
#define PACING_SLACK (2 * TIMER_GRAIN)

static inline bool pace_allows(const struct ib_qp *qp, uint64_t paced_until)
{
    return paced_until <= qp->adapter->now + PACING_SLACK;
}

static inline void pace(struct ib_qp *qp, uint64_t *paced_until, uint64_t duration)
{
    *paced_until = GREATER(*paced_until, qp->adapter->now) + duration;
}

/* How many packets from the one after `done` a single READ request may ask for. */
static inline uint32_t rest_of_chunk(const struct ib_qp *qp, const struct soft_wr *wr,
                                     uint32_t done)
{
    uint32_t chunk = qp->requester.read_chunk;
    return LESSER(chunk - done % chunk, packets_in(qp, wr->length) - done);
}

static inline bool wr_fetches(const struct soft_wr *wr)
{
    return wr->opcode >= SOFT_READ && wr->opcode <= SOFT_FETCH_AND_ADD;
}

/* How many PSNs a work request takes. */
static inline uint32_t wr_packets(const struct ib_qp *qp, const struct soft_wr *wr)
{
    return soft_is_local(wr) ? 0 : packets_in(qp, wr->length);
}

/* placement.c */
struct verdict {
    uint8_t nak; /* 0 if the request was executed, and KIND_RNR if it found no receive */
    const char *why;
    bool completed; /* a receive has completed with the error */
};

extern const struct verdict ib_bad_access;
const char *ib_flaw_in(const struct ib_qp *qp, const struct ib_packet *packet);
bool ib_permits(struct ib_qp *qp, uint32_t rkey, uint64_t address, uint32_t length,
                enum soft_access access);
struct verdict ib_place(struct ib_qp *qp, const struct ib_packet *packet);

/* unreliable.c */
void ib_unreliable_send(struct ib_qp *qp);
void ib_unreliable_receive(struct ib_qp *qp, const struct ib_packet *packet);
uint64_t ib_unreliable_tick(struct ib_qp *qp);

/* responder.c */
void ib_responder_receive(struct ib_qp *qp, const struct ib_packet *packet);
void ib_responder_repeat_last_word(struct ib_qp *qp, const struct ib_packet *packet);
void ib_responder_acknowledge(struct ib_qp *qp);
void ib_responder_replied(struct ib_qp *qp);
void ib_responder_release_ack(struct ib_adapter *adapter);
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
void ib_mad_returned(struct ib_adapter *adapter, const struct ib_path *path, const uint8_t *bytes,
                     size_t length);

/* crc.c */
uint32_t ib_icrc(const uint8_t *masked, size_t masked_length, const uint8_t *bytes, size_t length);
uint32_t ib_icrc_gather(const uint8_t *masked, size_t masked_length, const struct iovec *pieces,
                        int count, uint8_t *to);
uint32_t ib_icrc_solve(uint32_t difference, size_t distance);

#endif
