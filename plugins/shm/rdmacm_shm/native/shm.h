/* One connection over shared memory: the verbs, as records in the rings of ring.h.
 *
 * A SEND or WRITE completes once it is in the ring, and a READ once its response has been placed.
 * Records are taken in order and never wait, so the two directions cannot block each other. The
 * peer never sees our regions: each byte is copied through a ring, after the core's checks.
 */
#ifndef RDMACM_SHM_H
#define RDMACM_SHM_H

#include "ring.h"
#include "soft.h"

#include "calls.h"

enum { MOST_READS = 128 };

/* What is left to send of the response to one of the peer's READs. */
struct response {
    uint64_t address;
    uint32_t key, length;
};

struct connection {
    struct soft_engine engine;
    struct soft_qp *qp; /* NULL before the start and after the end */
    struct link link;
    uint32_t ird, ord;
    bool ended;
    struct shm_ending ending;

    uint64_t next_request; /* in the send queue; those before it are in the ring */
    uint32_t request_offset, reads_outstanding;
    struct response responses[MOST_READS];
    uint64_t responses_queued, responses_sent;

    uint32_t receive_offset, response_offset; /* into the SEND and the response now arriving */

    bool in_transfer; /* part of a WRITE or READ has passed since this was last cleared */
    uint64_t awake_until;
    uint64_t trimmed_at, written_at_last_look;
    bool trim_wanted;
};

extern const struct soft_api *soft;

/* Both need the domain held. Receiving stops once it has taken that many bytes of the ring. */
enum shm_fault shm_receive(struct connection *conn, uint64_t enough);
enum shm_fault shm_transmit(struct connection *conn);
bool shm_has_output(const struct connection *conn);
/* Complete the requests that are in the ring, up to the oldest READ. */
void shm_retire(struct connection *conn);

static inline enum shm_fault fault_of(enum soft_fault fault)
{
    return fault ? FAULT_KEY + (fault - SOFT_FAULT_KEY) : FAULT_NONE;
}

#endif
