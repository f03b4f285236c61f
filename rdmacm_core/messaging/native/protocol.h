/* What the files of the Messenger share with each other and not with its host.
 *
 *   messages out   send.c and offers.c, into stream.c
 *   messages in    receive.c, and intake.c with windows.c, into inbox.c
 *   transfers      transfer.c, batches.c and conflicts.c; keys.c asks what answers.c tells
 *   rails          rail.c, workqueue.c, fence.c and pace.c
 *   the whole      messenger.c, operation.c and confirm.c
 *
 * Each struct below is changed only by the file that it names.
 */
#ifndef RDMACM_MESSAGING_PROTOCOL_H
#define RDMACM_MESSAGING_PROTOCOL_H

#include "frames.h"
#include "messenger.h"

enum {
    SMALLEST_WINDOW = 64,
    MOST_WINDOWS = 2, /* GRANTs that may be unanswered on a rail */
    CONTROL_ROOM = 8, /* places in the send queue that only control frames take */
    MOST_WAITING_CONTROLS = 32,
    MOST_ASKED = 64,    /* ids in one ASK */
    STAGED_AT_ONCE = 4, /* pieces in the staging pool, so that copying and sending overlap */
};

/* A failed completion has no opcode, so ids tell sends from receives. */
#define FIRST_SEND_ID (UINT64_C(1) << 24)

/* A frame that takes no credit, and is no longer than a GRANT. */
struct control {
    uint64_t size;
    uint32_t word;
    uint16_t credits;
    uint8_t kind;
    struct target window;
};

/* Memory that is taken at one end and freed at the other. The positions never wrap. */
struct ring {
    struct memory memory;
    uint64_t taken, freed, signaled;
};

enum pool_state { POOL_ABSENT, POOL_WANTED, POOL_PRESENT, POOL_DENIED };

/* What a posted request holds until it retires. */
struct posted {
    struct operation *send; /* whose buffers it uses */
    void *copy;             /* of those, which it owns */
    char *bounce, *sink;    /* where a READ lands, and where that is then copied */
    uint64_t ring_end, staging_end;
    uint32_t key, length;
    bool read;
};

/* workqueue.c */
struct work_queue {
    struct posted *entries;
    uint64_t last, completed, retired, signaled, last_read, last_read_completed; /* ids */
    bool untransmitted;
    struct ring ring, staging;
    enum pool_state staging_state;
    struct control controls[MOST_WAITING_CONTROLS];
    unsigned control_count;
};

/* receive.c */
struct slots {
    uint64_t used, posted, used_at_rest;
    uint32_t owed;     /* credits */
    uint32_t streamed; /* how many frames of the stream have come */
};

STAILQ_HEAD(logged_frames, logged_frame);

/* stream.c */
struct log {
    uint32_t credits, payload_size;
    struct logged_frames frames;
    uint32_t count, dropped; /* frames that are in it, and that were before those */
};

struct grant {
    struct target window;
    uint64_t offset; /* in the message */
};

/* offers.c */
struct grants {
    struct grant open[MOST_WINDOWS], ahead;
    uint32_t count, filled;
    bool has_ahead;
    uint64_t last_write;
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

/* windows.c */
struct windows {
    struct window ring[MOST_WINDOWS];
    unsigned first, count;
    enum pool_state pool_state;
};

/* keys.c */
struct keyring {
    void *tree;
    size_t answered;
    uint64_t stamp; /* changes whenever a key is dropped, and is no other rail's */
    STAILQ_HEAD(, remote_key) wanted;
    uint64_t asked[MOST_ASKED];
    unsigned asked_count;
};

/* answers.c */
struct questions {
    uint64_t ids[MOST_ASKED];
    unsigned count;
};

/* Some spans of one transfer, which are posted together and are done together. */
struct batch {
    TAILQ_ENTRY(batch) link;
    struct transfer *transfer;
    uint64_t last_request, bytes;
    bool witnessed;              /* its WRITEs may land in any order */
    struct footprint *footprint; /* conflicts.c makes it when it is first needed */
    unsigned first, count;       /* the spans before first have been posted again */
    struct span spans[];
};

TAILQ_HEAD(batches, batch);

/* batches.c */
struct bulk {
    struct batches batches;
    uint32_t requests;
    uint64_t bytes;
    struct batch *unprobed; /* the first that waits for a probe to be posted */
    struct target witness;  /* which is to read this */
    uint64_t unprobed_requests, unprobed_bytes;
};

enum direction { INWARD, OUTWARD };

/* pace.c */
struct pace {
    uint64_t queued, since;
    uint64_t bytes, nanoseconds; /* of the recent past */
};

/* confirm.c */
struct probes {
    struct operations answered_by; /* flushes and pings, in the order of their READs */
    bool wanted;                   /* by the host */
    uint64_t request, close_request;
};

/* fence.c */
struct fence {
    bool heard;   /* the peer has shut it too */
    bool settled; /* what it carried has been taken up again */
    uint32_t streamed_to_peer;
    /* As the carrier of other rails' fences. */
    bool asking, owing;
    uint32_t asked, owed;
};

struct rail {
    TAILQ_ENTRY(rail) link;
    struct messenger *m;
    void *context;
    struct verbs_handles verbs;
    struct layout layout;
    struct terms terms;
    enum rail_state state;
    struct cause cause; /* it is set before the loss, while completions are drained */
    bool met, committed, awaits_joined, was_up;
    struct proof proof;
    struct rail_counters counters;

    struct work_queue work;
    struct slots slots;
    struct log log;
    struct grants grants;
    struct windows windows;
    struct bulk bulk;
    struct pace pace[2];
    struct probes probes;
    struct fence fence;
    struct keyring keyring;
    struct questions questions;
    char frame[]; /* where an inline frame is put together */
};

/* stream.c */
struct stream {
    struct rail *rail; /* NULL until it is known how far the peer got on the last one */
    struct logged_frames replay;
};

/* send.c */
struct sender {
    struct operations sends;
    struct operations posted; /* that wait only for the adapter to let go */
    struct outgoing {
        enum { OUTGOING_NEW, OUTGOING_FRAGMENTS, OUTGOING_OFFERED, OUTGOING_COMMITTED } state;
        size_t sent;
        bool starved;
    } head;
    uint32_t peer_has; /* how many of our messages the peer has said that it has, in 32 bits */
    bool owes_abort;
};

/* offers.c */
struct offers {
    uint32_t last, received; /* numbers */
};

/* inbox.c */
struct inbox {
    TAILQ_HEAD(messages, message) messages;
    uint64_t size, limit;
    struct operations receives, peeks;
};

/* receive.c */
struct receiver {
    struct rail *rail; /* that the peer's stream came by last */
    struct message *fragments;
    size_t fragments_size;
};

/* Part of a message that was granted on a rail that has been lost. */
struct gap {
    SLIST_ENTRY(gap) link;
    size_t offset, length;
};

/* The large message that the peer has on offer. */
struct incoming {
    enum {
        INCOMING_NONE,
        INCOMING_OFFERED,  /* it has no destination */
        INCOMING_HELD,     /* it has one for what came ahead, and gets no more windows yet */
        INCOMING_ADMITTED, /* it gets windows */
    } state;
    size_t size, received;
    size_t granted, ungranted; /* the offset that windows have reached; the bytes that lack one */
    size_t furthest;           /* nothing has been received beyond it */
    SLIST_HEAD(, gap) gaps;
    uint32_t window_limit;
    struct operation *receive; /* its destination is this one's buffers, or else the message */
    struct message *message;
    struct part part;
    struct buffers own;
    bool withdrawn; /* it has left one receive, and is not worth copying to another */
    bool declined;  /* its ABORT is on the way */
};

/* intake.c */
struct intake {
    struct incoming message;
    uint32_t offers, offers_at_rest, completed; /* numbers */
    uint32_t ahead_due;                         /* the size of the window to grant ahead, or 0 */
};

/* transfer.c */
struct transfers {
    TAILQ_HEAD(, transfer) open, notifying;
    struct operations unposted;
    uint32_t count;
    bool expects_rail;
};

/* answers.c */
struct exporter {
    struct asker askers[2];
    char *revoked; /* ids, encoded */
    size_t revoked_count, revoked_room;
};

/* confirm.c */
struct confirmations {
    struct operations flushes, probes, farewell;
    uint64_t writes, confirmed; /* batches of WRITEs with no probe; those and messages, confirmed */
    bool said_goodbye;
    enum cause_kind peer_farewell; /* which ends us once we have this many messages */
    uint64_t peer_sent;
};

struct messenger {
    struct host *host;
    bool raw, rejoins;
    bool established; /* a rail has been up */
    uint64_t max_message_size, peer_max_message_size;
    uint32_t window_limit;
    enum messenger_state state;
    struct cause cause; /* it is set before the end, by a call that is still on its way out */
    struct counters counters;
    uint64_t serials, completions;
    bool dropped, restless, watched;
    uint64_t activity_at_rest;

    TAILQ_HEAD(, rail) rails;
    unsigned rail_count, rails_up;

    struct stream stream;
    struct sender sender;
    struct offers offers;
    struct receiver receiver;
    struct intake intake;
    struct inbox inbox;
    struct transfers transfers;
    struct batches lost_batches; /* batches.c */
    struct exporter exporter;
    struct confirmations confirmations;
};

#define EACH_RAIL(each, m)                                                                         \
    for (struct rail *each = TAILQ_FIRST(&(m)->rails); each; each = TAILQ_NEXT(each, link))

static inline uint32_t next_offer(uint32_t number)
{
    return number % UINT32_MAX + 1;
}

static inline bool movable(const struct rail *rail)
{
    return rail->verbs.calls->move != NULL;
}

/* A failure only notes its cause. The call that met it acts on that on its way out. */
static inline bool failed(const struct messenger *m)
{
    return m->cause.kind != CAUSE_NONE;
}

static inline bool broken(const struct rail *rail)
{
    return rail->cause.kind != CAUSE_NONE || failed(rail->m);
}

static inline bool usable(const struct rail *rail)
{
    return rail && rail->state == RAIL_UP && !broken(rail);
}

/* The key by which an adapter can be shown a piece of a message, and the piece's address there. */
static inline const struct key *key_for(const struct rail *rail, struct part piece, uint32_t access)
{
    return movable(rail) ? NULL : region_key(piece.region, rail->layout.device, access);
}

static inline uint64_t address_for(const struct key *key, struct part piece)
{
    return key->address + ((uintptr_t)piece.bytes - piece.region->place);
}

/* messenger.c */
void fail(struct messenger *m, enum cause_kind kind);
void advance(struct messenger *m);
void want_rest(struct messenger *m);
void want_watch(struct messenger *m);

/* operation.c */
void enqueue(struct operations *queue, struct operation *operation);
void dequeue(struct operation *operation);
void finish(struct messenger *m, struct operation *operation, enum outcome outcome);
void finish_all(struct messenger *m, struct operations *queue, enum outcome outcome);

/* rail.c */
void rail_notice(struct rail *rail, enum notice notice, uint64_t size);
void rail_fail(struct rail *rail, enum cause_kind kind, int code);
void violation(struct rail *rail, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool rail_poll(struct rail *rail);
/* Whether the frame, a COMMIT or a JOINED, was in its place. */
bool rail_on_greeting(struct rail *rail, const struct frame *frame);
/* Drain and give up the rails that have failed. False if there were none. */
bool rails_note_losses(struct messenger *m);
/* Let go of all that it holds, for good. */
void rail_release(struct rail *rail);
void rail_free(struct rail *rail);

/* workqueue.c */
bool work_init(struct rail *rail);
int work_room(const struct rail *rail);
/* Number the requests and post them. held says what each holds, or is NULL. */
void work_post(struct rail *rail, struct verbs_request *requests, const struct posted *held,
               int count);
bool work_fits(const struct rail *rail, size_t frame_length);
/* SEND a frame whose payload is in the buffers, or with no frame the payload alone. */
void work_send(struct rail *rail, const struct frame *frame, struct buffers *buffers, size_t offset,
               size_t length);
/* Likewise, for a frame that has its own body. */
void work_send_frame(struct rail *rail, const struct frame *frame);
void work_control(struct rail *rail, struct control control);
/* Asks for a staging pool of at least that size, with that notice, if there is none. */
enum pool_state work_staging(struct rail *rail, size_t size, enum notice notice);
void work_provide(struct rail *rail, const struct memory *pool);
/* Room in that pool until the next request retires. Its length is 0 if there is none. */
struct memory work_stage(struct rail *rail, size_t length);
/* Let go of the pool, if it can be. With only_ask, say whether it can. */
bool work_rest(struct rail *rail, bool only_ask);
void work_complete(struct rail *rail, uint64_t id);
/* Let the requests that use this send's buffers carry on from copies, where keys can move. */
void work_copy_lent(struct rail *rail, struct operation *send);
void work_release(struct rail *rail);

/* stream.c */
/* The rail that can take the stream's next frame, with that much payload, or NULL. */
struct rail *stream_ready(const struct messenger *m, size_t length);
/* The stream's rail, if all that went before has been posted there; or NULL. */
struct rail *stream_caught_up(const struct messenger *m);
void stream_send(struct rail *rail, struct frame frame, struct buffers *payload, size_t offset,
                 size_t length);
void stream_meet(struct rail *rail);
/* False if the peer never gave that many. */
bool stream_on_credits(struct rail *rail, uint32_t credits);
void stream_advance(struct messenger *m);
/* Send again what the peer did not get on a lost rail. False if it claims what was not sent. */
bool stream_rewind(struct rail *rail, uint32_t streamed);
void stream_free(struct logged_frames *frames);

/* send.c */
void send_start(struct messenger *m, struct operation *send);
void send_advance(struct messenger *m);
void send_cancel(struct messenger *m, struct operation *send, enum outcome why);
/* One of the requests that used its buffers does so no more. */
void send_on_release(struct messenger *m, struct operation *send);

/* offers.c */
void offer_send(struct rail *rail, struct operation *send);
/* Post the request, for that part of the send. False if the staging pool has no room. */
bool offer_post(struct rail *rail, struct operation *send, size_t offset,
                struct verbs_request request);
/* Fill the windows that there is room for. Returns the bytes that it has reported as written. */
size_t offer_fill(struct messenger *m, struct operation *send);
void offer_decline(struct messenger *m);
/* Whether no WRITE of an offer that was given up can land after the stream's next frame. */
bool offer_drained(struct messenger *m);
void offer_on_grant(struct rail *rail, uint32_t number, struct grant grant);
void offer_on_received(struct messenger *m, uint32_t number);

/* receive.c */
void receive_meet(struct rail *rail);
void receive_on_slot(struct rail *rail, size_t length);
void receive_advance(struct rail *rail);
void receive_repost(struct rail *rail);
void receive_rest(struct rail *rail);
/* The credits that may go with the next frame. */
uint16_t credits_to_return(struct rail *rail);

/* inbox.c */
struct message *message_create(struct messenger *m, size_t size);
void inbox_start(struct messenger *m, struct operation *receive);
void inbox_deliver(struct messenger *m, struct message *message);
bool inbox_has_room(const struct messenger *m, size_t promised);

/* intake.c */
void intake_on_offer(struct rail *rail, size_t size, uint32_t window_limit);
void intake_on_written(struct rail *rail, uint32_t length);
void intake_advance(struct messenger *m);
void intake_discard(struct messenger *m);
/* False if the receive's buffers cannot be given back yet. */
bool intake_withdraw(struct messenger *m, struct operation *receive);
/* Its windows will never be answered. */
void intake_on_shut(struct rail *rail);

/* windows.c */
struct window *window_at(struct rail *rail, unsigned index);
bool window_serves(const struct window *window);
/* Grant up to limit bytes of the destination, and return how many. 0 if there is no pool yet. */
size_t window_grant(struct rail *rail, uint32_t number, struct buffers *to, size_t offset,
                    size_t limit, bool fresh);
void window_grant_ahead(struct rail *rail, uint32_t number, size_t length, bool streaming);
/* Point its key at the destination. If the peer has answered it, all of it comes along. */
void window_place(struct rail *rail, struct window *window, struct buffers *to, bool fresh,
                  bool answered);
void window_discard(struct rail *rail, struct window *window);
void window_pop(struct rail *rail);
void windows_provide(struct rail *rail, const struct memory *pool);
bool windows_rest(struct rail *rail, bool only_ask);
void windows_release(struct rail *rail);

/* transfer.c */
void transfer_free(struct transfer *transfer);
void transfer_start(struct messenger *m, struct operation *operation);
void transfer_advance(struct messenger *m);
void transfer_cancel(struct messenger *m, struct operation *operation, enum outcome why);
/* Cancel it for a fault of one of its pairs. */
void transfer_refuse(struct messenger *m, struct transfer *transfer, const struct pair *pair,
                     enum outcome why);
/* Finish it, if nothing of it is left to post or to wait for. */
void transfer_settle(struct messenger *m, struct transfer *transfer);
void transfer_finished(struct messenger *m, struct operation *operation, enum outcome outcome);

/* batches.c */
/* Post one batch of the transfer, or of those that were lost. False if none can go now. */
bool batch_post(struct messenger *m, struct transfer *transfer);
bool batch_repost(struct messenger *m);
/* Post the probe that the latest batches wait for. */
void batches_probe(struct rail *rail);
void batches_retire(struct rail *rail);
/* Both ends have shut the rail, so its batches can go again. */
void batches_recover(struct rail *rail);
void batches_drop_lost(struct messenger *m, struct transfer *transfer);
void batches_free(struct batches *batches);

/* conflicts.c */
/* Whether any batch that is under way could take effect after one of this transfer. */
bool conflicts_possible(const struct messenger *m, const struct transfer *transfer);
/* Whether such a batch touches bytes of the span, and one of the two changes them. */
bool conflicts(struct messenger *m, const struct transfer *transfer, struct span span);

/* keys.c. The outcomes are DONE, PENDING while the peer is asked, or a pair's fault. */
void keys_init(struct rail *rail);
void keys_want(struct rail *rail, const struct transfer *transfer);
/* Whether the peer has the pair's export, and allows the transfer there. */
enum outcome keys_check(struct rail *rail, const struct transfer *transfer, struct pair *pair);
/* Likewise, and then fill in the pair's route. UNREACHABLE holds for this rail alone. */
enum outcome keys_route(struct rail *rail, const struct transfer *transfer, struct pair *pair);
void keys_ask(struct rail *rail);
void keys_on_answers(struct rail *rail, const struct frame *frame);
void keys_on_revoked(struct messenger *m, const struct frame *frame);
void keys_forget(struct rail *rail);

/* answers.c */
void answers_on_ask(struct rail *rail, const struct frame *frame);
void answers_send(struct rail *rail);
/* Send the revocations that wait. False if some still do. */
bool answers_revoke(struct messenger *m);
void answers_release(struct messenger *m);

/* pace.c */
/* Rates are only estimates, so a transfer gives a rail half of its due at a time. A message gives
 * the whole, since each of its windows costs a round trip. */
enum portion { WHOLE_DUE = 1, HALF_DUE = 2 };

struct candidate {
    struct rail *rail;
    bool has_room;
};

/* Whether the rail would be through with this much too soon for sharing it to pay. */
bool pace_is_brief(const struct rail *rail, enum direction direction, uint64_t bytes);
/* The most that the rail should be given before it is known how much more there is. */
uint64_t pace_step(const struct rail *rail, enum direction direction);
/* The rail that is to take some of the bytes that are left, and how many; or NULL, to wait. */
struct rail *pace_choose(const struct candidate *candidates, unsigned count,
                         enum direction direction, enum portion portion, uint64_t left,
                         uint64_t *share);
void pace_begin(struct rail *rail, enum direction direction, uint64_t bytes);
void pace_end(struct rail *rail, enum direction direction, uint64_t bytes, bool moved);

/* confirm.c */
/* Post a READ behind all that is posted, and return the request whose end proves that. */
uint64_t confirm_post(struct rail *rail, struct target target);
void confirm_start(struct messenger *m, struct operation *operation);
void confirm_advance(struct messenger *m);
void confirm_retire(struct rail *rail);
void confirm_on_loss(struct rail *rail);
void confirm_on_close(struct messenger *m, const struct frame *frame);
bool confirm_pending(const struct messenger *m);
bool unconfirmed(const struct messenger *m);

/* fence.c */
void fence_on_shut(struct rail *rail);
void fence_on_frame(struct rail *carrier, const struct frame *frame);
void fence_advance(struct rail *carrier);
/* Whether something may still come or go by a rail that is lost. */
bool fence_pending(const struct messenger *m);

#endif
