/* RoCEv2 from an ordinary UDP socket: the IB engine's link for IP networks. */
#ifndef RDMACM_ROCE_UDP_LINK_H
#define RDMACM_ROCE_UDP_LINK_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <netinet/in.h>
#include <sys/socket.h>

#include "link.h"

#include "exports.h"

#define ROCE_PORT 4791
#define UDP_HEADER_SIZE 8
#define MAX_HEADERS (40 + UDP_HEADER_SIZE)
#define MAX_MASKED_HEADERS (8 + MAX_HEADERS)
#define MAX_DATAGRAM 65507
#define DATAGRAMS_PER_TURN 4
#define MAX_LINK_GROUPS 64

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* What the IP and UDP headers of a packet say. The socket neither shows nor takes the headers. */
struct envelope {
    const uint8_t *source, *destination; /* GIDs */
    uint16_t source_port, id;
    uint8_t traffic_class, hop_limit;
};

struct receiver {
    int fd;
    uint8_t gid[16];
};

struct udp_link {
    struct ib_link link;
    const struct ib_engine_api *engine;
    uint32_t scope;
    struct receiver own, groups[MAX_LINK_GROUPS];
    int group_count;
    unsigned full_turns; /* in a row, that left datagrams in the socket */
    bool backlogged;

    /* Packets for one path that the kernel will cut apart: all the same size but for the last. */
    bool segments;
    struct ib_path path;
    size_t outgoing_length, segment_size;
    int segment_count;
    uint8_t outgoing[MAX_DATAGRAM];

    uint8_t incoming[DATAGRAMS_PER_TURN][1 << 16];
};

static inline bool gid_is_ipv4(const uint8_t *gid)
{
    return !memcmp(gid, "\0\0\0\0\0\0\0\0\0\0\xff\xff", 12);
}

static inline size_t ip_header_size(const uint8_t *headers)
{
    return headers[0] >> 4 == 4 ? 20 : 40;
}

/* headers.c. `length` is that of the UDP payload, ICRC included. */
void roce_headers(uint8_t *headers, const struct envelope *envelope, size_t length);
size_t roce_mask(uint8_t *masked, const uint8_t *headers);
void roce_ip_checksum(uint8_t *headers);
void roce_trace(const struct ib_link *link, uint8_t *headers, const uint8_t *payload,
                size_t length);

/* send.c */
void roce_send(struct ib_link *link, const struct ib_path *path, const struct iovec *pieces,
               int count, size_t length);
void roce_flush(struct ib_link *link);

/* receive.c */
bool roce_receive(struct ib_link *link, bool woken);
void roce_receive_packet(struct udp_link *udp, const struct envelope *envelope,
                         const uint8_t *payload, size_t length);
/* Take what ICMP has reported, and say whether there was anything. */
bool roce_receive_errors(struct udp_link *udp);

#endif
