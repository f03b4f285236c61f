/* Sending: runs of equal packets go to the kernel in one call, which cuts them apart (GSO). */
#include "udp_link.h"

#include <netinet/udp.h>

#define MAX_SEGMENTS 64    /* the limit of older kernels */
#define USUAL_HOP_LIMIT 64 /* for traces only: the route sets the real one */

static bool is_multicast(const uint8_t *gid)
{
    return gid_is_ipv4(gid) ? gid[12] >> 4 == 0xe : gid[0] == 0xff;
}

/* A sender may say that it understands ECN, but only the network may set the mark. */
static uint8_t unmarked(uint8_t traffic_class)
{
    return traffic_class - ((traffic_class & IB_ECN_MARK) == IB_ECN_MARK);
}

static void add_option(struct msghdr *message, int level, int type, const void *value, size_t size)
{
    struct cmsghdr *option = (void *)((char *)message->msg_control + message->msg_controllen);
    *option = (struct cmsghdr){.cmsg_len = CMSG_LEN(size), .cmsg_level = level, .cmsg_type = type};
    memcpy(CMSG_DATA(option), value, size);
    message->msg_controllen += CMSG_SPACE(size);
}

/* Returns 0 or an errno. */
static int send_outgoing(struct udp_link *udp)
{
    bool ipv4 = gid_is_ipv4(udp->path.gid);
    if (ipv4 != gid_is_ipv4(udp->own.gid))
        return EAFNOSUPPORT;
    union address to = {
        .v6 = {.sin6_family = ipv4 ? AF_INET : AF_INET6, .sin6_port = htons(ROCE_PORT)}};
    if (ipv4) {
        memcpy(&to.v4.sin_addr, udp->path.gid + 12, 4);
    } else {
        memcpy(&to.v6.sin6_addr, udp->path.gid, 16);
        to.v6.sin6_scope_id = udp->scope;
    }
    _Alignas(struct cmsghdr) char options[2 * CMSG_SPACE(sizeof(int))] = {0};
    struct msghdr message = {
        .msg_name = &to,
        .msg_namelen = ipv4 ? sizeof to.v4 : sizeof to.v6,
        .msg_iov = &(struct iovec){udp->outgoing, udp->outgoing_length},
        .msg_iovlen = 1,
        .msg_control = options,
    };
    if (udp->segment_count > 1)
        add_option(&message, SOL_UDP, UDP_SEGMENT, &(uint16_t){udp->segment_size},
                   sizeof(uint16_t));
    if (udp->path.traffic_class)
        add_option(&message, ipv4 ? SOL_IP : SOL_IPV6, ipv4 ? IP_TOS : IPV6_TCLASS,
                   &(int){unmarked(udp->path.traffic_class)}, sizeof(int));
    return sendmsg(udp->own.fd, &message, MSG_DONTWAIT) < 0 ? errno : 0;
}

void roce_flush(struct ib_link *link)
{
    struct udp_link *udp = (struct udp_link *)link;
    if (!udp->segment_count)
        return;
    int error = send_outgoing(udp);
    /* An ICMP error about an earlier packet fails the next send, to whichever peer. */
    for (int tries = 0; error && tries < 3 && roce_receive_errors(udp); tries++)
        error = send_outgoing(udp);
    if (error == EIO && udp->segment_count > 1)
        udp->segments = false; /* the route cannot do it; RC sends these again, singly */
    if (error) {
        bool full = error == EAGAIN || error == ENOBUFS || error == ENOMEM;
        link->counters[full ? IB_DROPPED_CONGESTED : IB_DROPPED_UNREACHABLE] += udp->segment_count;
    }
    udp->outgoing_length = udp->segment_count = 0;
}

static bool continues_run(const struct udp_link *udp, const struct ib_path *path, size_t size)
{
    return udp->segments && udp->segment_count < MAX_SEGMENTS && size <= udp->segment_size &&
           udp->outgoing_length == udp->segment_count * udp->segment_size &&
           udp->outgoing_length + size <= MAX_DATAGRAM && !memcmp(path, &udp->path, sizeof *path) &&
           !is_multicast(path->gid);
}

void roce_send(struct ib_link *link, const struct ib_path *path, const struct iovec *pieces,
               int count, size_t length)
{
    struct udp_link *udp = (struct udp_link *)link;
    size_t size = length + IB_ICRC_SIZE;
    if (!udp->segment_count || !continues_run(udp, path, size)) {
        roce_flush(link);
        udp->path = *path;
        udp->segment_size = size;
    }
    struct envelope envelope = {
        .source = udp->own.gid,
        .destination = path->gid,
        .source_port = ROCE_PORT,
        .id = udp->segment_count++,
        .traffic_class = unmarked(path->traffic_class),
        .hop_limit = USUAL_HOP_LIMIT,
    };
    uint8_t headers[MAX_HEADERS], masked[MAX_MASKED_HEADERS];
    uint8_t *payload = udp->outgoing + udp->outgoing_length;
    udp->outgoing_length += size;
    roce_headers(headers, &envelope, size);
    put_le(payload + length, IB_ICRC_SIZE,
           udp->engine->icrc_gather(masked, roce_mask(masked, headers), pieces, count, payload));
    roce_trace(link, headers, payload, size);
}
