/* The Messenger: one side of the message protocol (docs/protocol.md), and a connection's transfers.
 *
 * It has no socket, clock, thread or lock. Its host calls in, one call at a time, and it reaches
 * the fabric only through a table of verbs. These hold between any two calls:
 *
 *  - It is in one state, and once that is ENDED it has one cause, the first, and uses no verb.
 *  - An operation that is not done is in exactly one of its queues. One that is done is in none,
 *    and neither we nor the peer touch its buffers again. The one exception is registered memory
 *    when the Messenger ends: the host must close the queue pair before it lets go of that.
 *  - A message arrives whole or not at all, and in the order in which the sends were started.
 *  - The peer can make us hold only what the layout allows.
 *  - Plain buffers are never shown to an adapter that cannot give them back at once. There, large
 *    messages are copied through two pools that the host registers when it is asked to.
 */
#ifndef RDMACM_MESSAGING_MESSENGER_H
#define RDMACM_MESSAGING_MESSENGER_H

#include <stdatomic.h>
#include <sys/queue.h>

#include "buffers.h"
#include "verbs.h"

enum messenger_state { MESSENGER_CONNECTING, MESSENGER_OPEN, MESSENGER_CLOSING, MESSENGER_ENDED };

enum cause_kind {
    CAUSE_NONE,
    CAUSE_PEER_CLOSED,
    CAUSE_PEER_ABORTED,
    CAUSE_VIOLATION,  /* the text says which rule the peer broke */
    CAUSE_COMPLETION, /* the code is its status */
    CAUSE_VERB,       /* the code is an errno */
    CAUSE_NO_MEMORY,
    CAUSE_HOST, /* the host has a cause of its own */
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
    NOTICE_OPEN,
    NOTICE_ENDED,
    NOTICE_WANTS_WINDOWS, /* call messenger_provide */
    NOTICE_WANTS_STAGING, /* likewise, with at least the size given */
    NOTICE_WANTS_REST,    /* call messenger_rest now and then, until it returns true */
    NOTICE_POSTED,        /* from the rings alone: drain them */
};

struct message {
    TAILQ_ENTRY(message) link;
    uint64_t serial;
    size_t size;
    char bytes[];
};

struct pair {
    uint64_t address, remote_address, length, remote_length;
    uint32_t lkey, rkey;
};

/* What a transfer moves. With 0 columns, each pair whole; with 3, each span in every pair; with 4,
 * each span in the pair that its first number names. The last three are always the local offset,
 * the remote offset and the length. */
struct transfer {
    enum verbs_opcode opcode;
    bool confirmed; /* a WRITE is done only once the peer has it */
    struct pair *pairs;
    int64_t *spans;
    size_t pair_count, span_count, columns;
    struct operation *notify;
    size_t next; /* of all the spans, once they are applied to the pairs */
    uint64_t next_offset, bytes;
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
    bool listed;          /* this and the token are the host's own */
    uint64_t token;
    uint64_t serial, last_request, covers;
    size_t size; /* of the message received, or the limit that it broke */
    struct buffers buffers;
    struct message *message; /* a received message that is not in the buffers, for the holder */
    struct transfer *transfer;
    struct memory parts[];
};

static inline bool is_close(const struct operation *operation)
{
    return operation->kind >= OPERATION_CLOSE;
}

/* How this side is sized. */
struct layout {
    bool raw;
    struct memory slots, send_ring, probe_sink; /* registered; the ring is empty if not needed */
    uint32_t slot_size, slot_count, send_depth;
    uint32_t max_inline;      /* longer frames go through the ring */
    uint32_t max_frame;       /* with its header */
    uint32_t max_request;     /* the most bytes in one WRITE or READ */
    uint32_t transfer_budget; /* the most bytes of transfers that are posted at a time */
    uint64_t max_message_size;
};

/* What the handshake settled. */
struct terms {
    uint32_t credits, slot_size;
    uint64_t max_message_size;
    bool writes, reads;
    uint64_t probe_address;
    uint32_t probe_key, probe_length;
};

/* What the client's COMMIT carries for the listener to check. */
struct proof {
    char bytes[16];
};

struct counters {
    uint64_t messages_sent, messages_received, bytes_sent, bytes_received;
    uint64_t bytes_read, bytes_written, credit_waits;
    uint64_t answers; /* receives, and READs that were answered: each shows a live peer */
    uint64_t retired; /* send requests */
};

struct messenger;

struct host {
    /* The operation is about to be done, or is a receive that would like messenger_lend. */
    void (*news)(struct host *host, struct operation *operation);
    void (*notice)(struct host *host, enum notice notice, uint64_t size);
};

/* messenger.c */
struct messenger *messenger_create(struct host *host, const struct verbs_handles *verbs,
                                   const struct layout *layout);
void messenger_destroy(struct messenger *m);
void messenger_meet(struct messenger *m, const struct terms *terms);
/* The handshake is over. With a proof, tell the listener that this attempt is the one. */
void messenger_open(struct messenger *m, const struct proof *proof);
/* Until this is called, the peer gets no more than its first credits. */
void messenger_set_receive_limit(struct messenger *m, uint64_t limit);
/* Handle the completions that there are, and post what can go. False if nothing had completed. */
bool messenger_poll(struct messenger *m);
void messenger_transmit(struct messenger *m);
void messenger_start(struct messenger *m, struct operation *operation);
/* Give up at once if that can be, or else when the adapter lets go. It may yet succeed. */
void messenger_cancel(struct messenger *m, struct operation *operation);
/* Tell the peer, if that needs no waiting, that it owes us nothing more. */
void messenger_announce_abort(struct messenger *m);
/* The fabric is gone: end, once the completions that came before have been handled. */
void messenger_lose(struct messenger *m);
void messenger_end(struct messenger *m);
/* Answer a notice that asked for a pool. Staging may be denied, with NULL. */
void messenger_provide(struct messenger *m, enum notice asked, const struct memory *pool);
/* If nothing has happened since the last call, let go of spare memory and both pools. */
bool messenger_rest(struct messenger *m);
enum messenger_state messenger_state(const struct messenger *m);
/* Whether the handshake was ever completed. */
bool messenger_opened(const struct messenger *m);
struct proof messenger_proof(const struct messenger *m);
const struct cause *messenger_cause(const struct messenger *m);
struct counters messenger_counters(const struct messenger *m);
uint64_t messenger_completions(const struct messenger *m);
/* Whether the peer may lack something that was sent or written. */
bool messenger_in_doubt(const struct messenger *m);
/* Whether a send or a transfer is under way. */
bool messenger_busy(const struct messenger *m);

/* operation.c. Both return NULL if there is no memory. */
struct operation *operation_create(enum operation_kind kind, size_t parts);
struct operation *operation_create_copy(struct buffers *message);
void operation_free(struct operation *operation);

/* send.c */
bool messenger_can_send(const struct messenger *m);
/* Send a copy in the background, if it can start now. Sets the limit that it is too large for. */
enum outcome messenger_send_copy(struct messenger *m, struct buffers *message, size_t *limit);

/* receive.c */
bool messenger_has_message(const struct messenger *m);
/* Return a received message to its place in the inbox. */
void messenger_give_back(struct messenger *m, struct operation *receive);

/* windows.c */
/* Whether a large message waits that messenger_take_in would start on. */
bool messenger_has_offer(const struct messenger *m);
/* Let it come into the inbox. This is the host's call, since a receive may be about to start. */
void messenger_take_in(struct messenger *m);
/* The size of a large message that could go straight to this elastic receive, or 0. */
size_t messenger_wanted(const struct messenger *m, const struct operation *receive);
bool messenger_awaits_buffer(const struct messenger *m);
void messenger_lend(struct messenger *m, struct operation *receive, void *bytes, size_t length);

/* transfer.c */
enum { MOST_OPEN_TRANSFERS = 1 << 20 };
struct transfer *transfer_create(size_t pair_count, size_t span_count, size_t columns);
/* Whether spans are waiting for their turn to be posted. */
bool messenger_has_backlog(const struct messenger *m);
/* The index of the first span that leaves its regions, or span_count if none does. */
size_t transfer_check(const struct transfer *transfer);

#endif
