/* What the files of the Messenger share with each other and not with its host. */
#ifndef RDMACM_MESSAGING_PROTOCOL_H
#define RDMACM_MESSAGING_PROTOCOL_H

#include "messenger.h"

enum frame_kind {
    /* These take a credit. */
    FRAME_DATA = 1,
    FRAME_BEGIN,
    FRAME_MORE,
    FRAME_OFFER,
    FRAME_ABORT,
    /* These do not, since the protocol itself bounds each. */
    FRAME_COMMIT = 16,
    FRAME_CREDIT,
    FRAME_GRANT,
    FRAME_WRITTEN,
    FRAME_CLOSE,
};

enum {
    HEADER_SIZE = 16,
    GRANT_SIZE = 16,
    SMALLEST_WINDOW = 64,
    MOST_WINDOWS = 2, /* GRANTs that may be unanswered at once */
    SPARE_SLOTS = 8,  /* two each for CREDIT, GRANT and WRITTEN, then COMMIT and CLOSE */
    CONTROL_ROOM = 8, /* places in the send queue that only control frames take */
    MOST_WAITING_CONTROLS = 32,
};

/* A failed completion has no opcode, so ids tell sends from receives. */
#define FIRST_SEND_ID (UINT64_C(1) << 24)

struct frame {
    uint64_t size;
    uint32_t word;
    uint8_t kind;
    uint16_t credits;
    const char *body;
    size_t length;
};

struct grant {
    uint64_t address;
    uint32_t rkey, length;
};

struct control {
    uint32_t word;
    uint16_t credits;
    uint8_t kind;
    struct grant grant;
};

/* Memory that is taken at one end and freed at the other. The positions never wrap. */
struct ring {
    struct memory memory;
    uint64_t taken, freed, signaled;
};

enum pool_state { POOL_ABSENT, POOL_WANTED, POOL_PRESENT, POOL_DENIED };

/* What a posted request holds until it retires. */
struct posted {
    void *copy;
    uint64_t lender; /* the serial of the send whose buffer the key leads to */
    uint64_t ring_end, staging_end;
    uint32_t key, length;
    bool read, of_transfer;
};

struct work_queue {
    struct posted *entries;
    uint64_t last, completed, last_read_completed, retired; /* ids */
    uint64_t signaled;
    uint32_t transfer_requests;
    uint64_t transfer_bytes;
    bool untransmitted;
    struct ring ring, staging;
    enum pool_state staging_state;
    struct control controls[MOST_WAITING_CONTROLS];
    unsigned control_count;
};

/* The head of the queue of sends, as far as it has got. */
struct outgoing {
    enum { OUTGOING_NEW, OUTGOING_FRAGMENTS, OUTGOING_OFFERED } state;
    size_t offset;
    struct grant grants[MOST_WINDOWS];
    uint32_t grant_count, filled;
    bool starved;
};

struct sender {
    struct outgoing message;
    uint32_t credits, offers, payload_size;
    uint32_t peer_has; /* how many of our messages the peer has said that it has, in 32 bits */
    struct grant ahead;
    bool has_ahead, owes_abort;
};

struct receiver {
    TAILQ_HEAD(messages, message) inbox;
    uint64_t inbox_size, limit;
    uint64_t slots_used, slots_posted, slots_at_rest;
    uint32_t owed;
    struct message *fragments;
    size_t fragments_size;
};

struct window {
    enum {
        WINDOW_AHEAD,     /* for an OFFER that has not come */
        WINDOW_UNPLACED,  /* for a message that has no destination yet */
        WINDOW_DIRECT,    /* a key of ours leads to the destination */
        WINDOW_REGION,    /* the caller's own key does, which we cannot take back */
        WINDOW_BOUNCED,   /* it is copied to the destination when it is answered */
        WINDOW_DISCARDED, /* its message was given up */
    } state;
    uint32_t key, length;
    size_t offset;
    struct memory bounce;
};

/* The large message that the peer has on offer. */
struct incoming {
    enum {
        INCOMING_NONE,
        INCOMING_OFFERED,  /* it has no destination */
        INCOMING_HELD,     /* it has one for what came ahead, and gets no more windows yet */
        INCOMING_ADMITTED, /* it gets windows */
    } state;
    size_t size, granted, received;
    uint32_t window_limit;
    struct operation *receive; /* its destination is this one's buffers, or else the message */
    struct message *message;
    struct memory part;
    struct buffers own;
    bool withdrawn; /* it has left one receive, and is not worth copying to another */
};

struct intake {
    struct incoming message;
    struct window windows[MOST_WINDOWS];
    unsigned first, count;
    uint32_t offers, offers_at_rest;
    uint32_t ahead_due; /* the size of the window to grant ahead, or 0 */
    enum pool_state pool_state;
};

struct messenger {
    struct host *host;
    struct verbs_handles verbs;
    struct layout layout;
    struct terms terms;
    enum messenger_state state;
    struct cause cause; /* it may be set before the end, while completions are drained */
    struct counters counters;
    struct proof proof;

    /* Operations, by what they wait for. */
    struct operations sends, receives, peeks, transfers;
    struct operations flushes; /* for earlier sends and transfers to be posted */
    struct operations probes;  /* for a READ to be posted behind them */
    struct operations posted;  /* for their last request to retire, in that order */
    struct operations farewell;
    uint64_t serials;
    uint32_t open_transfers;

    struct work_queue work;
    struct sender sender;
    struct receiver receiver;
    struct intake intake;

    uint64_t writes, confirmed; /* batches of WRITEs; those and messages that the peer has */
    bool opened, dropped_send, restless;
    uint64_t activity_at_rest;
    char frame[]; /* where an inline frame is put together */
};

static inline uint32_t next_offer(uint32_t number)
{
    return number % UINT32_MAX + 1;
}

static inline bool movable(const struct messenger *m)
{
    return m->verbs.calls->move != NULL;
}

/* A failure only notes its cause. The call that met it ends the Messenger on its way out. */
static inline bool failed(const struct messenger *m)
{
    return m->cause.kind != CAUSE_NONE;
}

/* messenger.c */
void fail(struct messenger *m, enum cause_kind kind, int code);
void violation(struct messenger *m, const char *format, ...) __attribute__((format(printf, 2, 3)));
void advance(struct messenger *m);
void want_rest(struct messenger *m);

/* operation.c */
void enqueue(struct operations *queue, struct operation *operation);
void finish(struct messenger *m, struct operation *operation, enum outcome outcome);
/* Finish it, with its verdict, when its last request has retired. */
void settle(struct messenger *m, struct operation *operation);
void finish_retired(struct messenger *m);

/* frames.c */
void frame_encode(const struct frame *frame, char *header);
bool frame_decode(struct frame *frame, const char *bytes, size_t length);
void grant_encode(const struct grant *grant, char *bytes);
struct grant grant_decode(const char *bytes);

/* workqueue.c */
bool work_init(struct messenger *m);
int work_room(const struct messenger *m);
/* Number the requests and post them. held says what each holds, or is NULL. */
void work_post(struct messenger *m, struct verbs_request *requests, const struct posted *held,
               int count);
bool work_fits(const struct messenger *m, size_t frame_length);
/* SEND a frame whose payload is in the buffers, or with no frame the payload alone. */
void work_send(struct messenger *m, const struct frame *frame, struct buffers *buffers,
               size_t offset, size_t length);
void work_control(struct messenger *m, struct control control);
/* Room in the staging pool until the next request retires. Its length is 0 if there is none. */
struct memory work_stage(struct messenger *m, size_t length);
void work_complete(struct messenger *m, uint64_t id);
/* Let the requests that use this send's buffers carry on from copies. */
void work_copy_lent(struct messenger *m, const struct operation *send);
void work_release(struct messenger *m);

/* send.c */
void send_start(struct messenger *m, struct operation *send);
void send_advance(struct messenger *m);
void send_cancel(struct messenger *m, struct operation *send, enum outcome why);
void send_on_grant(struct messenger *m, uint32_t number, struct grant grant);

/* receive.c */
struct message *message_create(struct messenger *m, size_t size);
void receive_start(struct messenger *m, struct operation *receive);
void receive_on_slot(struct messenger *m, size_t length);
void receive_advance(struct messenger *m);
void receive_repost(struct messenger *m);
void deliver(struct messenger *m, struct message *message);
bool inbox_has_room(const struct messenger *m, size_t promised);
/* The credits that may go with the next frame. */
uint16_t credits_to_return(struct messenger *m);

/* windows.c */
void intake_on_offer(struct messenger *m, size_t size, uint32_t window_limit);
void intake_on_written(struct messenger *m, uint32_t length);
void intake_advance(struct messenger *m);
void intake_discard(struct messenger *m);
/* False if the receive's buffers cannot be given back yet. */
bool intake_withdraw(struct messenger *m, struct operation *receive);
void intake_provide(struct messenger *m, const struct memory *pool);
bool intake_rest(struct messenger *m);
void intake_release(struct messenger *m);

/* transfer.c */
void transfer_free(struct transfer *transfer);
void transfer_start(struct messenger *m, struct operation *operation);
void transfer_advance(struct messenger *m);
void transfer_cancel(struct messenger *m, struct operation *operation, enum outcome why);
void transfer_finished(struct messenger *m, struct operation *operation, enum outcome outcome);

#endif
