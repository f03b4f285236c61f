/* Receiving: a datagram may be a run of equal packets that the kernel left joined (GRO).
 *
 * Our socket is the last queue on the path, and no pause frame protects it. So while it is nearly
 * full we mark what we take from it as a switch would, and the engine tells the senders to slow.
 */
#include "udp_link.h"

#include <netinet/udp.h>
#include <time.h>

#include <linux/errqueue.h>
#include <linux/sock_diag.h>

#define ERRORS_PER_TURN 64
#define TURNS_PER_LOOK 4 /* at the socket's backlog */

/* Returns the UDP port. */
static uint16_t gid_of(const union address *address, uint8_t *gid)
{
    if (address->any.sa_family == AF_INET6) {
        memcpy(gid, &address->v6.sin6_addr, 16);
        return ntohs(address->v6.sin6_port);
    }
    memcpy(gid, "\0\0\0\0\0\0\0\0\0\0\xff\xff", 12);
    memcpy(gid + 12, &address->v4.sin_addr, 4);
    return ntohs(address->v4.sin_port);
}

void roce_receive_packet(struct udp_link *udp, const struct envelope *envelope,
                         const uint8_t *payload, size_t size)
{
    struct ib_link *link = &udp->link;
    if (size < IB_BTH_SIZE + IB_ICRC_SIZE || size > IB_MAX_PACKET + IB_ICRC_SIZE || size % 4) {
        link->counters[IB_DROPPED_MALFORMED]++;
        return;
    }
    uint8_t headers[MAX_HEADERS];
    size_t length = size - IB_ICRC_SIZE;
    roce_headers(headers, envelope, size);
    bool intact = roce_icrc_check(udp->engine, headers, payload, length,
                                  get_le(payload + length, IB_ICRC_SIZE));
    if (memcmp(envelope->source, udp->own.gid, 16))
        roce_trace(link, headers, payload, size);
    if (!intact) {
        link->counters[IB_DROPPED_BAD_CRC]++;
        return;
    }

    struct ib_arrival arrival = {
        .sender = {.port = 1,
                   .is_global = true,
                   .traffic_class = envelope->traffic_class,
                   .hop_limit = 255},
        .multicast = envelope->destination != udp->own.gid,
    };
    if (udp->backlogged && !(payload[0] >> 6)) /* RC and UC */
        arrival.sender.traffic_class |= IB_ECN_MARK;
    memcpy(arrival.sender.gid, envelope->source, 16);
    memcpy(arrival.group, envelope->destination, 16);
    /* The IP header stands in for the GRH, at its end. */
    size_t ip_size = ip_header_size(headers);
    if (ip_size == 20)
        roce_ip_checksum(headers);
    memcpy(arrival.grh + IB_GRH_SIZE - ip_size, headers, ip_size);
    udp->engine->deliver(link->adapter, &arrival, payload, length);
}

static void receive_datagram(struct udp_link *udp, const struct receiver *receiver,
                             struct msghdr *message, size_t length)
{
    uint8_t source[16];
    struct envelope envelope = {
        .source = source,
        .destination = receiver->gid,
        .source_port = gid_of(message->msg_name, source),
    };
    size_t segment_size = length;
    for (struct cmsghdr *option = CMSG_FIRSTHDR(message); option;
         option = CMSG_NXTHDR(message, option)) {
        int value = *CMSG_DATA(option), type = option->cmsg_type;
        if (option->cmsg_len == CMSG_LEN(sizeof value))
            memcpy(&value, CMSG_DATA(option), sizeof value);
        if (option->cmsg_level == SOL_UDP && type == UDP_GRO && value > 0)
            segment_size = value;
        else if (type == (option->cmsg_level == SOL_IP ? IP_TOS : IPV6_TCLASS))
            envelope.traffic_class = value;
        else if (type == (option->cmsg_level == SOL_IP ? IP_TTL : IPV6_HOPLIMIT))
            envelope.hop_limit = value;
    }
    const uint8_t *payload = message->msg_iov->iov_base;
    do {
        size_t size = length < segment_size ? length : segment_size;
        roce_receive_packet(udp, &envelope, payload, size);
        envelope.id++; /* a good guess, which spares solving for it */
        payload += size;
        length -= size;
    } while (length);
}

/* Returns how many datagrams there were, or -1 with errno. */
static int receive_from(struct udp_link *udp, const struct receiver *receiver)
{
    struct mmsghdr messages[DATAGRAMS_PER_TURN];
    struct {
        _Alignas(struct cmsghdr) char options[3 * CMSG_SPACE(sizeof(int))];
        union address source;
        struct iovec buffer;
    } parts[DATAGRAMS_PER_TURN];
    for (int i = 0; i < DATAGRAMS_PER_TURN; i++) {
        parts[i].buffer = (struct iovec){udp->incoming[i], sizeof udp->incoming[i]};
        messages[i].msg_hdr = (struct msghdr){
            .msg_name = &parts[i].source,
            .msg_namelen = sizeof parts[i].source,
            .msg_iov = &parts[i].buffer,
            .msg_iovlen = 1,
            .msg_control = parts[i].options,
            .msg_controllen = sizeof parts[i].options,
        };
    }
    int count = recvmmsg(receiver->fd, messages, DATAGRAMS_PER_TURN, MSG_DONTWAIT, NULL);
    for (int i = 0; i < count; i++)
        receive_datagram(udp, receiver, &messages[i].msg_hdr, messages[i].msg_len);
    return count;
}

bool roce_receive_errors(struct udp_link *udp)
{
    int count = 0;
    for (; count < ERRORS_PER_TURN; count++) {
        uint8_t quoted[512];
        union address destination = {0};
        struct sock_extended_err error = {0};
        _Alignas(struct cmsghdr) char options[256];
        struct msghdr message = {
            .msg_name = &destination,
            .msg_namelen = sizeof destination,
            .msg_iov = &(struct iovec){quoted, sizeof quoted},
            .msg_iovlen = 1,
            .msg_control = options,
            .msg_controllen = sizeof options,
        };
        ssize_t length = recvmsg(udp->own.fd, &message, MSG_ERRQUEUE | MSG_DONTWAIT);
        if (length < 0)
            break;
        for (struct cmsghdr *option = CMSG_FIRSTHDR(&message); option;
             option = CMSG_NXTHDR(&message, option))
            if (option->cmsg_type == (option->cmsg_level == SOL_IP ? IP_RECVERR : IPV6_RECVERR))
                memcpy(&error, CMSG_DATA(option), sizeof error);
        struct ib_path path = {.port = 1, .is_global = true};
        gid_of(&destination, path.gid);
        if (error.ee_errno == ECONNREFUSED && length > IB_ICRC_SIZE)
            udp->engine->returned(udp->link.adapter, &path, quoted, length - IB_ICRC_SIZE);
        else if (error.ee_origin != SO_EE_ORIGIN_LOCAL) /* the failed send counts those */
            udp->link.counters[IB_DROPPED_UNREACHABLE]++;
    }
    return count;
}

static void watch_backlog(struct udp_link *udp, bool full_turn)
{
    uint32_t memory[SK_MEMINFO_VARS];
    udp->full_turns = full_turn ? udp->full_turns + 1 : 0;
    if (!full_turn)
        udp->backlogged = false;
    else if (udp->full_turns % TURNS_PER_LOOK == 0 &&
             !getsockopt(udp->own.fd, SOL_SOCKET, SO_MEMINFO, memory, &(socklen_t){sizeof memory}))
        udp->backlogged = memory[SK_MEMINFO_RMEM_ALLOC] > memory[SK_MEMINFO_RCVBUF] / 4 * 3;
}

bool roce_receive(struct ib_link *link, bool woken)
{
    struct udp_link *udp = (struct udp_link *)link;
    int count = receive_from(udp, &udp->own);
    bool worked = count > 0;
    watch_backlog(udp, count == DATAGRAMS_PER_TURN);
    if (count < 0 && (errno != EAGAIN || woken))
        worked = roce_receive_errors(udp);
    for (int i = 0; i < udp->group_count; i++)
        worked |= receive_from(udp, &udp->groups[i]) > 0;
    return worked;
}
