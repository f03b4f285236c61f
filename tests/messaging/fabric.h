/* A scripted table of verbs: queue pairs and the wires between them, which move only when told.
 *
 * It is as strict as an adapter. It reads memory late, through the keys as they then are, and it
 * aborts when a queue overflows, a SEND finds no receive, or a key is bad with no excuse. Memory is
 * reached by plain pointers, so AddressSanitizer sees any use of what has been given back. */
#ifndef FABRIC_H
#define FABRIC_H

#include <stdio.h>
#include <stdlib.h>

#include "messenger.h"

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), abort()))

enum { MOST_KEYS = 4096, QUEUE_SIZE = 256 };

struct habits {
    bool movable;
    bool acknowledged;  /* a SEND or WRITE completes when it arrives, and not when it leaves */
    bool refuses_posts; /* once it has failed */
    bool waits_for_receive;
    bool reads_late; /* a READ's bytes are fetched when its answer leaves, behind later WRITEs */
    uint32_t send_depth, max_inline;
};

struct table_entry {
    char *bytes, *own;
    uint64_t address, length, written;
    uint32_t number;  /* 0 while it is free */
    uint32_t excused; /* a number that was revoked while the peer might use it */
    bool relaxed;     /* WRITEs land in reverse, at the next SEND or READ of something */
};

/* A device, with one protection domain. */
struct adapter {
    struct habits habits;
    struct table_entry keys[MOST_KEYS];
    uint32_t keys_made, keys_open;
};

struct packet {
    struct packet *next;
    struct verbs_request request;
    bool response;
    char bytes[];
};

struct packets {
    struct packet *first, *last;
};

struct port {
    struct port *peer;
    struct adapter *adapter;
    struct packets unsent, wire;
    struct packet *unlanded;
    uint64_t last_polled_send;
    struct verbs_request receives[QUEUE_SIZE];
    struct verbs_completion completions[2 * QUEUE_SIZE];
    uint32_t receive_head, receive_tail, completion_head, completion_tail;
    bool failed;
};

/* Registers memory of the caller's. Its address for the adapter is not the pointer. */
struct memory adapter_register(struct adapter *adapter, void *bytes, size_t length, bool relaxed);
/* With excused, a peer that still uses the key only breaks its queue pair. */
void adapter_deregister(struct adapter *adapter, uint32_t key, bool excused);

void port_init(struct port *port, struct port *peer, struct adapter *adapter);
struct verbs_handles port_handles(struct port *port);
/* Put the oldest request on the wire; let the oldest packet arrive. False if there was none. */
bool port_send(struct port *port);
bool port_deliver(struct port *port);
/* Have these bytes arrive as a SEND, as if from a peer. False if no receive is posted. */
bool port_inject(struct port *port, const void *bytes, size_t length);
/* Flush the queue pair. What is on the wire from it may still arrive. */
void port_fail(struct port *port);
void port_clear_wire(struct port *port);

#endif
