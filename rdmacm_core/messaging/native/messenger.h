/* The Messenger: one side of a connection's message protocol, and its transfers, over one rail or
 * several. docs/internals/protocol.md has the frames.
 *
 * It has no socket, clock, thread or lock. Its host calls in, one call at a time, and it reaches
 * each rail only through a table of verbs. These hold between any two calls:
 *
 *  - It is in one state, and once that is ENDED it has one cause, the first, and uses no verb.
 *  - Once an operation is done, neither we nor the peer touch its buffers again. The one exception
 *    is registered memory when the Messenger ends: the host must close the queue pairs before it
 *    lets go of that.
 *  - A message arrives once, whole or not at all, and in the order in which the sends were started.
 *  - Transfers that touch the same bytes take effect in the order in which they were started, and
 *    their notices go in that order.
 *  - If the two sides agreed that rails may rejoin, all of this outlasts the loss of any rail, and
 *    only the host gives up. Otherwise the Messenger ends with its one rail, and keeps no copies.
 *  - The peer can make us hold only what the layouts allow, and a violation ends the connection.
 *  - Plain buffers are never shown to an adapter that cannot give them back at once. There, large
 *    messages are copied through two pools that the host registers when it is asked to.
 */
#ifndef RDMACM_MESSAGING_MESSENGER_H
#define RDMACM_MESSAGING_MESSENGER_H

#include <stdatomic.h>
#include <sys/queue.h>

#include "../../verbs/native/verbs.h"
#include "buffers.h"
#include "exports.h"
#include "spans.h"

enum {
    MOST_RAILS = 64, /* with those that are joining, and those whose loss is not settled yet */
    MOST_OPEN_TRANSFERS = 1 << 20,
};

enum messenger_state { MESSENGER_CONNECTING, MESSENGER_OPEN, MESSENGER_CLOSING, MESSENGER_ENDED };

enum rail_state {
    RAIL_CONNECTING,
    RAIL_COMMITTED, /* the client has committed, and the listener has yet to admit it */
    RAIL_UP,
    RAIL_LOST, /* we post and poll no more; the host is to close its queue pair */
    RAIL_SHUT, /* the host has, and the peer is to learn how far we got */
};

enum cause_kind {
    CAUSE_NONE,
    CAUSE_PEER_CLOSED,
    CAUSE_PEER_ABORTED,
    CAUSE_VIOLATION,  /* the text says which rule the peer broke */
    CAUSE_COMPLETION, /* the code is its status */
    CAUSE_VERB,       /* the code is an errno */
    CAUSE_NO_MEMORY,
    CAUSE_FENCED, /* the peer has given the rail up */
    CAUSE_HOST,   /* the host has a cause of its own */
};

struct cause {
    enum cause_kind kind;
    int code;
    char text[112];
};

enum outcome {
    OUTCOME_PENDING,
    OUTCOME_DONE,
    OUTCOME_CANCELLED,
    OUTCOME_ENDED, /* the connection is closing, or has ended */
    OUTCOME_TOO_LARGE,
    OUTCOME_BUFFER_TOO_SMALL,
    OUTCOME_WOULD_BLOCK,
    OUTCOME_NO_MEMORY,
    OUTCOME_TOO_MANY,
    /* With these, the operation's size is the index of the pair that is at fault. */
    OUTCOME_STALE,       /* the peer has no such export */
    OUTCOME_FORBIDDEN,   /* the export lacks the access */
    OUTCOME_OUTSIDE,     /* the token runs past its export */
    OUTCOME_UNREACHABLE, /* no rail can carry it */
};

enum operation_kind {
    OPERATION_SEND,
    OPERATION_RECEIVE,
    OPERATION_PEEK,  /* done when there is a message, which it leaves */
    OPERATION_FLUSH, /* done when the peer has all that was started before it */
    OPERATION_PROBE, /* done when the peer's adapter has answered */
    OPERATION_TRANSFER,
    OPERATION_CLOSE, /* done when the peer has all, and knows that we closed in good order */
    OPERATION_CLOSE_ABRUPTLY, /* likewise, but it is told that we did not */
};

/* What the Messenger asks of its host. It goes on with whatever else it can meanwhile. */
enum notice {
    NOTICE_ENDED,
    NOTICE_DONE,        /* from the driver alone, for an operation that nobody waits on */
    NOTICE_WANTS_REST,  /* call messenger_rest now and then, until it returns true */
    NOTICE_WANTS_WATCH, /* look for rails that fall silent, until messenger_unwatch returns true */
    /* The rest are about one rail. */
    NOTICE_RAIL_CHANGED,
    NOTICE_WANTS_WINDOWS, /* call rail_provide */
    NOTICE_WANTS_STAGING, /* likewise, with at least the size given, or deny it */
    NOTICE_NEEDS_STAGING, /* likewise, but there is no other way */
    NOTICE_POSTED,        /* from the rings alone: drain them */
};

struct message {
    TAILQ_ENTRY(message) link;
    uint64_t serial;
    size_t size;
    char bytes[];
};

struct transfer {
    enum verbs_opcode opcode;
    bool held; /* it outlives its call: it is done only once the peer has it, and close waits */
    struct spans spans;
    struct operation *notify;

    /* The Messenger's own. */
    struct operation *operation;
    TAILQ_ENTRY(transfer) open, notifying;
    size_t pairs_checked;
    uint32_t batches, losses, lost_with;
    bool unproven; /* the last of its WRITEs has no probe behind it */
};

TAILQ_HEAD(operations, operation);

struct operation {
    TAILQ_ENTRY(operation) link;
    struct operations *queue;
    enum operation_kind kind;
    _Atomic enum outcome outcome;
    enum outcome verdict; /* what it will come to, once the adapter has let go */
    bool detached;        /* nobody holds it, so it is freed when it is done */
    bool elastic;         /* a receive that takes a message of any size */
    bool listed, noticed; /* these and the token are the host's own */
    uint64_t token;
    uint64_t serial, last_request, covers;
    uint32_t requests; /* that are posted, and use its buffers */
    size_t size;       /* of the message received, or the limit that it broke */
    struct buffers buffers;
    struct message *message; /* a received message that is not in the buffers, for the holder */
    struct transfer *transfer;
    struct part parts[];
};

static inline bool is_close(const struct operation *operation)
{
    return operation->kind >= OPERATION_CLOSE;
}

/* Memory of the host's own, which one rail's adapter knows by this address and these keys. */
struct memory {
    char *bytes;
    size_t length;
    uint64_t address;
    uint32_t lkey, rkey;
};

/* How our end of a rail is sized, and how its device behaves. */
struct layout {
    struct memory slots, send_ring, probe_sink; /* the ring is empty if it is not needed */
    uint32_t slot_size, slot_count, credits, send_depth;
    uint32_t max_inline;      /* longer frames go through the ring */
    uint32_t max_frame;       /* with its header */
    uint32_t max_request;     /* the most bytes in one WRITE or READ */
    uint32_t transfer_budget; /* the most bytes of transfers that are posted at a time */
    uint32_t device;          /* which of a region's keys are this rail's */
    bool relaxed;             /* the answers to two READs may land in either order */
    bool exposes_sinks;       /* the key of a READ's destination travels, and lets the peer write */
};

/* What a rail's handshake settled. */
struct terms {
    uint32_t number; /* the same at both ends, and never used twice; the first rail's is 0 */
    uint32_t rank;   /* messages take the rail with the lowest */
    uint32_t credits, slot_size;
    bool writes, reads;
    struct target probe;
    /* Of these two, only the first rail's count. */
    uint64_t max_message_size;
    bool rejoins;
};

/* What the client's COMMIT carries for the listener to check. */
struct proof {
    char bytes[16];
};

struct status {
    enum messenger_state state;
    struct cause cause;
    bool in_doubt; /* the peer may lack something that was sent or written */
    bool busy;     /* something is under way that needs the peer */
    struct counters {
        uint64_t messages_sent, messages_received, bytes_sent, bytes_received;
        uint64_t bytes_read, bytes_written, credit_waits;
    } counters;
};

struct rail_status {
    enum rail_state state;
    struct cause cause;
    bool committed, was_up; /* whatever has become of it since */
    struct proof proof;
    bool probing;  /* the last rail_probe has not been answered */
    bool unproven; /* the peer has answered nothing behind the last request */
    struct rail_counters {
        uint64_t answers; /* receives, and READs that were answered: each shows a live peer */
        uint64_t retired; /* send requests */
        uint64_t bytes_sent, bytes_received;
    } counters;
};

struct messenger;
struct rail;

struct host {
    /* The operation is about to be done, or is a receive that would like messenger_lend. */
    void (*news)(struct host *host, struct operation *operation);
    /* context is the one that the notice's rail was made with, or NULL. */
    void (*notice)(struct host *host, void *context, enum notice notice, uint64_t size);
    /* In nanoseconds. It is asked only while several rails share the work. */
    uint64_t (*now)(void);
};

/* messenger.c. With raw, a message is one SEND, and a token holds an adapter's own key. */
struct messenger *messenger_create(struct host *host, bool raw, uint64_t max_message_size);
void messenger_destroy(struct messenger *m);
/* Until this is called, the peer gets no more than its first credits. */
void messenger_set_receive_limit(struct messenger *m, uint64_t limit);
/* Handle the completions that there are, and post what can go. False if nothing had completed. */
bool messenger_poll(struct messenger *m);
void messenger_transmit(struct messenger *m);
void messenger_start(struct messenger *m, struct operation *operation);
/* Give up at once if that can be, or else when the adapter lets go. It may yet succeed. */
void messenger_cancel(struct messenger *m, struct operation *operation);
void messenger_end(struct messenger *m);
/* If nothing has happened since the last call, let go of spare memory and all pools. */
bool messenger_rest(struct messenger *m);
/* True, and the watch is over, if nothing depends on a rail's being alive. */
bool messenger_unwatch(struct messenger *m);
enum messenger_state messenger_state(const struct messenger *m);
struct status messenger_status(const struct messenger *m);
uint64_t messenger_completions(const struct messenger *m);
/* Whether a send, a transfer, a flush or a failover is under way. */
bool messenger_busy(const struct messenger *m);
/* The context of the rail on which news is most likely to come, or NULL if none is left. */
void *messenger_front(const struct messenger *m);

/* rail.c. A rail is the host's from rail_create, which may give NULL, until rail_shut. */
struct rail *rail_create(struct messenger *m, void *context, const struct verbs_handles *verbs,
                         const struct layout *layout);
void rail_meet(struct rail *rail, const struct terms *terms);
/* For a client: tell the listener that this attempt is the one. */
void rail_commit(struct rail *rail, const struct proof *proof);
/* For a listener that has checked the proof, and with raw framing for both: use the rail. */
void rail_admit(struct rail *rail);
/* Its queue pair has failed, and takes nothing more. What it took before is handled first. */
void rail_lose(struct rail *rail);
/* The queue pair of a lost rail is closed, so that nothing more can come or go by it. */
void rail_shut(struct rail *rail);
/* Answer a notice that asked for a pool. NULL denies it. */
void rail_provide(struct rail *rail, enum notice asked, const struct memory *pool);
enum rail_state rail_state(const struct rail *rail);
struct rail_status rail_status(const struct rail *rail);

/* confirm.c */
/* Have the peer's adapter answer on this rail. */
void rail_probe(struct rail *rail);
/* Tell the peer, if that needs no waiting, that it owes us nothing more. */
void messenger_announce_abort(struct messenger *m);

/* operation.c. Both return NULL if there is no memory. A part owns a reference to its region. */
struct operation *operation_create(enum operation_kind kind, size_t parts);
struct operation *operation_create_copy(struct buffers *message);
void operation_free(struct operation *operation);

/* send.c */
bool messenger_can_send(const struct messenger *m);
/* Send a copy in the background, if it can start now. Sets the limit that it is too large for. */
enum outcome messenger_send_copy(struct messenger *m, struct buffers *message, size_t *limit);

/* inbox.c */
bool messenger_has_message(const struct messenger *m);
/* Return a received message to its place in the inbox. */
void messenger_give_back(struct messenger *m, struct operation *receive);

/* intake.c */
/* Whether a large message waits that messenger_take_in would start on. */
bool messenger_has_offer(const struct messenger *m);
/* Let it come into the inbox. This is the host's call, since a receive may be about to start. */
void messenger_take_in(struct messenger *m);
/* The size of a large message that could go straight to this elastic receive, or 0. */
size_t messenger_wanted(const struct messenger *m, const struct operation *receive);
bool messenger_awaits_buffer(const struct messenger *m);
void messenger_lend(struct messenger *m, struct operation *receive, void *bytes, size_t length);

/* transfer.c. The pairs are zeroed, and each owns a reference to its region. */
struct transfer *transfer_create(size_t pair_count, size_t row_count, size_t columns);
/* Whether spans are waiting for their turn to be posted. */
bool messenger_has_backlog(const struct messenger *m);
/* Until this is called, and again after each loss, what no rail can reach waits for one that can.
 */
void messenger_expect_no_rail(struct messenger *m);

/* answers.c */
/* Answer the peer from this table too, under this name: the connection's, and its domain's. */
void messenger_serve(struct messenger *m, struct exports *exports, uint64_t name);
/* Tell the peer, ahead of any later message, that an export which it asked for has ended. */
void messenger_revoke(struct messenger *m, uint64_t id);

#endif
