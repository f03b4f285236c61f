/* The link of a subnet on one machine: local_link.c frames packets, and lanes.c carries them. */
#ifndef RDMACM_IB_LOCAL_LINK_H
#define RDMACM_IB_LOCAL_LINK_H

#include <sys/un.h>

#include "engine.h"

#define DATAGRAM_SIZE 65536 /* it holds whole packets, back to back */
#define MAX_LANES 64

struct parcel {
    STAILQ_ENTRY(parcel) in_lane;
    size_t length;
    uint8_t bytes[];
};

/* The way to one LID. It is free while lid is 0. */
struct lane {
    uint16_t lid;
    int fd;
    uint64_t used_at;
    size_t backlog_bytes;
    STAILQ_HEAD(, parcel) backlog;
};

struct local_link {
    struct ib_link link;
    char folder[sizeof((struct sockaddr_un){0}.sun_path) - sizeof "/0000" + 1];
    int sockets[IB_MAX_PORTS], socket_count;
    struct lane lanes[MAX_LANES];
    int blocked_lanes;

    struct ib_path path; /* of the packets in `outgoing` */
    size_t outgoing_length;
    uint8_t outgoing[DATAGRAM_SIZE], incoming[DATAGRAM_SIZE];
};

/* Send or queue a datagram. Returns IB_SENT, or the reason why it is lost. */
enum ib_counter ib_lane_send(struct local_link *local, uint16_t lid, const uint8_t *bytes,
                             size_t length);
void ib_lanes_flood(struct local_link *local, const uint8_t *bytes, size_t length);
/* Send what is queued, and say whether anything went. */
bool ib_lanes_drain(struct local_link *local);
/* Close the lanes that have been idle for a while. */
uint64_t ib_lanes_tick(struct ib_link *link);
void ib_lanes_close(struct local_link *local);

/* Frame a packet from a port, and return the frame's size. */
size_t ib_local_link_frame(uint8_t *frame, const struct ib_port *port, const struct ib_path *path,
                           const struct iovec *pieces, int count, size_t length);
/* Check and deliver the packets of a datagram that came in by a port. */
void ib_local_link_unpack(struct local_link *local, int port, const uint8_t *bytes, size_t length);

#endif
