/* A libibverbs and librdmacm that behave as the providers of real adapters do, at their strictest.
 *
 * All objects live in one shared mapping, the world, under one lock, so a forked peer is on the
 * same fabric. Each process has a thread, its adapter, which carries out that process's send queues
 * after the post has returned, and reaches the peer's memory without the peer's help. Objects name
 * each other by number wherever one can be destroyed first.
 */
#pragma once

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/ib.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "control.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { PAGE = 4096, SLOTS = 1 << 15, PROCESSES = 64, VECTORS = 8, MILLISECOND = 1000000 };

/* profiles.c */

enum link { INFINIBAND, ROCE, IWARP };

/* What becomes of a request that is posted to a failed QP. */
enum late_post {
    FLUSHED,
    FLUSHED_IF_IDLE, /* Only if the caller set ERR and the queue was empty; otherwise lost. */
    FLUSHED_QUIETLY, /* With no event on the completion channel. */
    REFUSED,
    REFUSED_ONCE_SET /* Refused once the caller has set ERR, and lost before that. */
};

/* A send queue has `room` units, and a request takes as many as `units_of` says. */
struct geometry {
    uint32_t room, bytes;
};

struct profile {
    const char *name;
    uint32_t vendor;
    enum link link;
    uint32_t max_inline, send_sges, recv_sges, read_sges, reads_in, reads_out, max_depth;
    uint32_t max_message;
    bool ignores_inline, atomics, send_immediate, write_immediate, invalidate, windows;
    bool shared_queues, datagrams, multicast, unreliable, dmabuf, ece;
    /* Fills in what the provider reports, and returns no room if it refuses. */
    struct geometry (*size_send_queue)(struct ibv_qp_cap *cap);
    uint32_t (*units_of)(uint32_t sges, uint32_t inline_bytes);
    uint32_t (*size_cq)(uint32_t asked);
    int full_error, late_error;
    enum late_post late_post;
    bool flushes_on_event; /* A QP that the adapter fails is flushed when its event is read. */
    bool lacks_solicited;
    bool remembers_arming; /* Arming is skipped until the last event has been read. */
    /* iWARP only. */
    bool ready_to_receive; /* The passive side may send first. */
    bool ignores_accepted_depths, hides_request_depths, swaps_established_depths;
    bool exchanges_no_depths, lacks_ipv6;
    int closed_port_error, reject_error;
};

const struct profile *profile_named(const char *name);

/* world.c */

enum kind { FREE, CONTEXT, PD, MR, MW, COMP_CHANNEL, CQ, SRQ, QP, AH, EVENT_CHANNEL, ID };

struct node {
    struct node *next;
};

struct fifo {
    struct node *first, *last;
    uint32_t length;
};

/* It lies just before the struct that the caller gets. */
struct header {
    uint32_t number, users;
    int process;
    enum kind kind;
};

/* A descriptor that is readable while its queue holds something. */
struct mailbox {
    struct fifo queue;
    int fd, process;
    bool rung;
};

struct device {
    struct ibv_device ibv;
    const struct profile *profile;
    struct context *cm_contexts[PROCESSES];
    struct device *next;
};

struct address {
    uint8_t host[16];
    struct device *device;
    int port;
    struct address *next;
};

struct process {
    pid_t pid;
    pthread_mutex_t life; /* Its adapter holds it, so the others learn of its death. */
    sem_t doorbell;
    bool has_mail;
    int64_t pinned;
};

struct world {
    pthread_mutex_t lock;
    struct standin_counters counters;
    struct standin_settings settings;
    struct device *devices;
    struct address *addresses;
    struct process processes[PROCESSES];
    struct fifo journal, scripts, watched, late_writes;
    uint8_t kinds[SLOTS];
    void *objects[SLOTS];
    uint32_t next_number;
    uint16_t next_port;
    struct node *spare[32];
    char *unused;
};

extern struct world *world;
extern int this_process;

int world_enter(void);
void world_leave(int *unused);
/* Holds the world's lock until the end of the block. */
#define LOCKED __attribute__((cleanup(world_leave))) int locked = world_enter()
/* Obeys the test's script for the calling function, and then locks. */
#define ENTER(failed)                                                                              \
    int scripted = obey_script(__func__);                                                          \
    if (scripted)                                                                                  \
        return errno = scripted, failed;                                                           \
    LOCKED
#define FOR_EACH(type, name, kind)                                                                 \
    for (type *name = next_object(kind, NULL); name; name = next_object(kind, name))

int obey_script(const char *function);
void record(const char *name, const void *data, size_t size);
void violation(const char *what);
void charge(int64_t nanoseconds);
void count_bytes(uintptr_t start, size_t length);
int64_t now(void);

void *allocate(size_t size);
void release(void *memory);
void push(struct fifo *fifo, void *node);
void *pop(struct fifo *fifo);
void release_all(struct fifo *fifo);

void *new_object(enum kind kind, size_t size);
struct header *header_of(const void *object);
void *find_object(enum kind kind, uint32_t number);
void *next_object(enum kind kind, void *after);
void forget_object(void *object);
int destroy_object(void *object);

void open_mailbox(struct mailbox *mailbox);
void deliver_mail(struct mailbox *mailbox, void *node);
void *take_mail(struct mailbox *mailbox);
/* Drops the mail whose pointer at `offset` is `subject`. */
void withdraw_mail(struct mailbox *mailbox, size_t offset, const void *subject);
void close_mailbox(struct mailbox *mailbox);

void kick(int process);
void bury_the_dead(void);

/* device.c. Each kind that gets mail starts with its public struct, and then has its mailbox. */

struct context {
    struct ibv_context ibv;
    struct mailbox mailbox;
};

struct device *device_named(const char *name);
const struct profile *profile_of(const struct ibv_context *context);
struct context *open_context(struct device *device);
void raise_async_event(struct ibv_context *context, enum ibv_event_type type, void *element);
/* Before an object is destroyed. */
void withdraw_async_events(struct ibv_context *context, void *element);
void await_acknowledgement(const uint32_t *unacknowledged);

/* memory.c */

struct region {
    struct ibv_mr ibv;
    uint64_t iova;
    char *host; /* Where its owner has it mapped. */
    unsigned access;
    bool on_device, hidden_from_children;
    bool disclosed; /* An iWARP READ has carried its key to a peer. */
};

/* A place in registered memory. `host` is the owner's pointer to it, or NULL if there is none. */
struct spot {
    char *host;
    bool relaxed, on_device;
};

struct window {
    struct ibv_mw ibv;
    struct region *region; /* NULL while it is not bound. */
    uint64_t start, length;
    unsigned access;
    uint32_t key, qp_num;
};

struct queue_pair;

int pin(int64_t bytes);
void unpin(int64_t bytes);
void disclose_key(uint32_t key);
/* The start of a range, if the key opens it on this QP. */
struct spot local_range(struct queue_pair *qp, uint32_t key, uint64_t address, uint64_t length,
                        unsigned access);
struct spot remote_range(struct queue_pair *qp, uint32_t key, uint64_t address, uint64_t length,
                         unsigned access);
bool copy_from(int process, const char *theirs, void *ours, size_t length);
bool copy_to(int process, char *theirs, const void *ours, size_t length);
bool bind_window(struct queue_pair *qp, const struct ibv_send_wr *wr);
bool invalidate_window(struct queue_pair *qp, uint32_t key);
struct ibv_mw *alloc_window(struct ibv_pd *pd, enum ibv_mw_type type);
int dealloc_window(struct ibv_mw *mw);

/* bus.c */

/* Moves bytes between the adapter and the memory of the QP's owner. */
bool move(struct queue_pair *qp, struct spot spot, char *data, size_t length, bool writes);
void land_before_completion(const struct queue_pair *qp);
void land_all_writes(const struct ibv_pd *pd);

/* completions.c */

struct comp_channel {
    struct ibv_comp_channel ibv;
    struct mailbox mailbox;
};

struct completion_queue {
    struct ibv_cq ibv;
    struct fifo entries;
    enum { UNARMED, ARMED_FOR_SOLICITED, ARMED } arming, believed_arming;
    uint32_t unacknowledged_events, unacknowledged_async;
    bool overrun;
};

enum announcement { QUIET, ORDINARY, SOLICITED };

/* Polling it takes `units` from `*used`. */
void complete(struct ibv_cq *cq, struct ibv_wc wc, uint32_t *used, uint32_t units,
              enum announcement announcement);
void discard_completions(struct ibv_cq *cq, uint32_t qp_num);
int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *out);
int req_notify_cq(struct ibv_cq *cq, int solicited_only);

/* pairs.c and queues.c */

enum { OFFERED_ECE = 0x30000002 };

struct request {
    struct node node;
    struct ibv_send_wr wr;
    struct ibv_ah_attr path; /* Of a datagram. */
    uint32_t units;
    uint64_t length;
    char *inline_data;
    struct ibv_sge sges[];
};

struct receive_queue {
    struct fifo requests;
    uint32_t used, room, max_sge;
};

struct shared_queue {
    struct ibv_srq ibv;
    struct receive_queue queue;
    uint32_t limit, unacknowledged_async;
};

/* The part of a request that has left memory and not yet arrived. */
struct flight {
    struct request *request; /* A copy, without its scatter list. */
    char *data;
    uint64_t offset, length;
    bool found_no_receive;
};

struct queue_pair {
    struct ibv_qp ibv; /* Its `state` is the last that the caller set. */
    struct ibv_qp_attr attr;
    const struct profile *profile;
    bool signals_all, flush_pending, awaits_first_message, scheduled, told_established;
    struct fifo sends;
    uint32_t used, room, unsignalled_units;
    struct receive_queue receives;
    struct request *landing; /* The receive that a SEND is filling. */
    struct flight flight;
    uint64_t progress; /* The bytes of the first request that are dealt with. */
    int64_t stuck_since, pinned;
    uint32_t id, unacknowledged_async, groups;
    union ibv_gid group[4];
    struct ibv_ece ece;
};

struct address_handle {
    struct ibv_ah ibv;
    struct ibv_ah_attr attr;
};

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
struct request *take_receive(struct queue_pair *qp);
void finish_receive(struct queue_pair *qp, struct ibv_wc wc, enum announcement announcement);
void finish_send(struct queue_pair *qp, enum ibv_wc_status status);
void flush_qp(struct queue_pair *qp);
/* The QP enters the error state and is flushed. */
void stop_qp(struct queue_pair *qp);
/* The same by the adapter's doing, announced by an asynchronous event. */
void break_qp(struct queue_pair *qp, enum ibv_event_type event);

/* wire.c */

void schedule(struct queue_pair *qp);
void forget_schedule(void);
/* Takes a step on each of this process's QPs. Returns whether any moved, and sets `*waiting`. */
bool run_adapter(bool *waiting);
void land_flight(struct queue_pair *qp);
void drop_flight(struct queue_pair *qp);

/* connections.c */

enum id_state {
    IDLE,
    LISTENING,
    REQUEST_SENT,
    REQUEST_RECEIVED,
    REPLY_SENT,
    REPLY_RECEIVED,
    CONNECTED,
    DISCONNECT_SENT,
    DISCONNECT_RECEIVED,
    ENDED
};

struct event_channel {
    struct rdma_event_channel ibv;
    struct mailbox mailbox;
};

struct cm_event {
    struct node node;
    struct rdma_cm_event ibv;
    char data[256];
};

struct cm_id {
    struct rdma_cm_id ibv;
    enum id_state state;
    struct ibv_sa_path_rec path;
    struct rdma_conn_param ours; /* What this side asked for or accepted. */
    struct ibv_ece local_ece, remote_ece;
    uint32_t peer, remote_qp_num, psn, remote_psn, unacknowledged;
    uint8_t tos, ack_timeout;
    bool bound, has_route, reuses_address, has_tos, has_ack_timeout;
};

/* The event is already queued; the caller fills in the rest. `data` is padded to `field` bytes. */
struct rdma_cm_event *raise_cm_event(struct cm_id *id, enum rdma_cm_event_type type, int status,
                                     const void *data, size_t length, size_t field);
bool is_iwarp(const struct cm_id *id);
bool is_datagram(const struct cm_id *id);
void reject_peer(struct cm_id *id, const void *data, size_t length);
void disconnect_id(struct cm_id *id);
/* Tells the peer whatever Linux does when an id is destroyed. */
void abandon_id(struct cm_id *id);
/* On iWARP a QP that fails or is destroyed takes its TCP connection along. */
void abort_stream(struct queue_pair *qp);

/* cm_addresses.c */

struct cm_id *find_listener(const struct cm_id *client);
struct cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space);
int attach_to_device(struct cm_id *id);
void set_path(struct cm_id *id, struct ibv_sa_path_rec path);
void describe_path(const struct cm_id *id, struct ibv_ah_attr *attr);
