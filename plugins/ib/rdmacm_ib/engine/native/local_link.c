/* InfiniBand's own framing: LRH, an optional GRH, the transport's bytes, ICRC and VCRC. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "local_link.h"

#define LRH_SIZE 8
#define VCRC_SIZE 2
#define TRAILER_SIZE (IB_ICRC_SIZE + VCRC_SIZE)
#define NEXT_IS_BTH 2 /* the LRH's next-header field */
#define NEXT_IS_GRH 3
#define GRH_NEXT_IS_BTH 0x1b
#define FIRST_MULTICAST_LID 0xc000
#define DATAGRAMS_PER_TURN 4

static size_t routing_size(const uint8_t *frame)
{
    return LRH_SIZE + ((frame[1] & 3) == NEXT_IS_GRH ? IB_GRH_SIZE : 0);
}

static size_t frame_size(const uint8_t *frame)
{
    return (get_be(frame + 4, 2) & 0x7ff) * 4 + VCRC_SIZE;
}

/* The ICRC leaves out what a switch may change, and with a GRH also what a router may. */
static void mask_routing(uint8_t *masked, const uint8_t *frame)
{
    size_t routing = routing_size(frame);
    memcpy(masked, frame, routing);
    masked[0] |= 0xf0;
    if (routing > LRH_SIZE) {
        memset(masked, 0xff, LRH_SIZE);
        put_be(masked + LRH_SIZE, 4, get_be(frame + LRH_SIZE, 4) | 0x0fffffff);
        masked[LRH_SIZE + 7] = 0xff;
    }
}

static uint32_t frame_icrc(const uint8_t *frame, size_t size)
{
    uint8_t masked[LRH_SIZE + IB_GRH_SIZE];
    size_t routing = routing_size(frame);
    mask_routing(masked, frame);
    return ib_icrc(masked, routing, frame + routing, size - routing - TRAILER_SIZE);
}

static void trace(const struct ib_link *link, const uint8_t *frame, size_t size)
{
    if (link->core->tracing())
        link->core->trace(SOFT_LINK_INFINIBAND, &(struct iovec){(void *)frame, size}, 1);
}

static void flush(struct ib_link *link)
{
    struct local_link *local = (struct local_link *)link;
    size_t length = local->outgoing_length;
    local->outgoing_length = 0;
    if (!length)
        return;
    if (local->path.lid >= FIRST_MULTICAST_LID)
        return ib_lanes_flood(local, local->outgoing, length);
    enum ib_counter fate = ib_lane_send(local, local->path.lid, local->outgoing, length);
    for (const uint8_t *frame = local->outgoing;
         fate != IB_SENT && frame < local->outgoing + length; frame += frame_size(frame)) {
        size_t routing = routing_size(frame);
        if (fate == IB_DROPPED_UNREACHABLE)
            ib_returned(link->adapter, &local->path, frame + routing,
                        frame_size(frame) - routing - TRAILER_SIZE);
        else
            link->counters[fate]++;
    }
}

size_t ib_local_link_frame(uint8_t *frame, const struct ib_port *port, const struct ib_path *path,
                           const struct iovec *pieces, int count, size_t length)
{
    size_t routing = LRH_SIZE + (path->is_global ? IB_GRH_SIZE : 0);
    size_t size = routing + length + TRAILER_SIZE;
    frame[0] = 0; /* virtual lane and version */
    frame[1] = path->sl << 4 | (path->is_global ? NEXT_IS_GRH : NEXT_IS_BTH);
    put_be(frame + 2, 2, path->lid);
    put_be(frame + 4, 2, size / 4);
    put_be(frame + 6, 2, port->lid);
    if (path->is_global) {
        uint8_t *grh = frame + LRH_SIZE;
        put_be(grh, 4, 6u << 28 | path->traffic_class << 20 | path->flow_label);
        put_be(grh + 4, 2, length + IB_ICRC_SIZE);
        grh[6] = GRH_NEXT_IS_BTH;
        grh[7] = path->hop_limit;
        memcpy(grh + 8, port->gid, 16);
        memcpy(grh + 24, path->gid, 16);
    }
    uint8_t masked[LRH_SIZE + IB_GRH_SIZE];
    mask_routing(masked, frame);
    put_le(frame + size - TRAILER_SIZE, IB_ICRC_SIZE,
           ib_icrc_gather(masked, routing, pieces, count, frame + routing));
    put_le(frame + size - VCRC_SIZE, VCRC_SIZE, ib_crc(IB_VCRC, 0, frame, size - VCRC_SIZE));
    return size;
}

static void send_packet(struct ib_link *link, const struct ib_path *path,
                        const struct iovec *pieces, int count, size_t length)
{
    struct local_link *local = (struct local_link *)link;
    if (local->outgoing_length + LRH_SIZE + IB_GRH_SIZE + length + TRAILER_SIZE > DATAGRAM_SIZE ||
        memcmp(path, &local->path, sizeof *path))
        flush(link);
    local->path = *path;
    uint8_t *frame = local->outgoing + local->outgoing_length;
    size_t size =
        ib_local_link_frame(frame, &link->ports[path->port - 1], path, pieces, count, length);
    local->outgoing_length += size;
    trace(link, frame, size);
}

static bool is_own(const struct local_link *local, uint16_t lid)
{
    for (int i = 0; i < local->socket_count; i++)
        if (local->link.ports[i].lid == lid)
            return true;
    return false;
}

static void receive_frame(struct local_link *local, int number, const uint8_t *frame, size_t size)
{
    struct ib_link *link = &local->link;
    const struct ib_port *port = &link->ports[number - 1];
    size_t routing = routing_size(frame);
    uint16_t destination = get_be(frame + 2, 2);
    struct ib_arrival arrival = {
        .sender = {.lid = get_be(frame + 6, 2), .port = number, .sl = frame[1] >> 4},
        .multicast = destination >= FIRST_MULTICAST_LID,
    };
    if (!is_own(local, arrival.sender.lid))
        trace(link, frame, size);
    if (get_le(frame + size - VCRC_SIZE, VCRC_SIZE) !=
            ib_crc(IB_VCRC, 0, frame, size - VCRC_SIZE) ||
        get_le(frame + size - TRAILER_SIZE, IB_ICRC_SIZE) != frame_icrc(frame, size))
        return drop(link->adapter, IB_DROPPED_BAD_CRC);
    if (routing > LRH_SIZE) {
        const uint8_t *grh = memcpy(arrival.grh, frame + LRH_SIZE, IB_GRH_SIZE);
        arrival.sender.is_global = true;
        arrival.sender.traffic_class = get_be(grh, 2) >> 4;
        arrival.sender.flow_label = get_be(grh, 4) & 0xfffff;
        arrival.sender.hop_limit = 255;
        memcpy(arrival.sender.gid, grh + 8, 16);
        memcpy(arrival.group, grh + 24, 16);
    }
    if (!arrival.multicast &&
        (destination != port->lid || (routing > LRH_SIZE && memcmp(arrival.group, port->gid, 16))))
        return drop(link->adapter, IB_DROPPED_WRONG_ADDRESS);
    ib_deliver(link->adapter, &arrival, frame + routing, size - routing - TRAILER_SIZE);
}

void ib_local_link_unpack(struct local_link *local, int port, const uint8_t *bytes, size_t length)
{
    do {
        size_t size = length < LRH_SIZE ? 0 : frame_size(bytes);
        if (!size || size > length || (bytes[1] & 3) < NEXT_IS_BTH ||
            size < routing_size(bytes) + IB_BTH_SIZE + TRAILER_SIZE)
            return drop(local->link.adapter, IB_DROPPED_MALFORMED);
        receive_frame(local, port, bytes, size);
        bytes += size;
        length -= size;
    } while (length);
}

static bool receive(struct ib_link *link, bool woken)
{
    (void)woken;
    struct local_link *local = (struct local_link *)link;
    bool worked = ib_lanes_drain(local);
    for (int i = 0; i < local->socket_count; i++)
        for (int turn = 0; turn < DATAGRAMS_PER_TURN; turn++) {
            ssize_t length = recv(local->sockets[i], local->incoming, DATAGRAM_SIZE, MSG_DONTWAIT);
            if (length < 0)
                break;
            ib_local_link_unpack(local, i + 1, local->incoming, length);
            worked = true;
        }
    return worked;
}

static int start(struct ib_link *link)
{
    struct local_link *local = (struct local_link *)link;
    int error = 0;
    for (int i = 0; i < local->socket_count && !error; i++)
        error = ib_link_watch(link, local->sockets[i], EPOLLIN);
    return error;
}

static void free_link(struct ib_link *link)
{
    struct local_link *local = (struct local_link *)link;
    ib_lanes_close(local);
    for (int i = 0; i < local->socket_count; i++)
        ib_link_close(link, local->sockets[i]);
    free(local);
}

struct ib_link *ib_local_link_new(const char *folder, const int *sockets, int count)
{
    static const struct ib_link_ops ops = {start,   send_packet, flush,
                                           receive, free_link,   ib_lanes_tick};
    struct local_link *local = calloc(1, sizeof *local);
    if (!local)
        return NULL;
    local->link = (struct ib_link){.ops = &ops, .buffer_size = 1 << 20, .has_lids = true};
    snprintf(local->folder, sizeof local->folder, "%s", folder);
    memcpy(local->sockets, sockets, count * sizeof *sockets);
    local->socket_count = count;
    return &local->link;
}
