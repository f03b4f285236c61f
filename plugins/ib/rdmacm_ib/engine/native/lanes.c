/* Datagrams to other ports' sockets, without loss while their readers keep up.
 *
 * A Unix socket queues only about ten datagrams, and only a connected sender can wait for room. So
 * each destination gets a socket and a backlog of its own, and a stopped peer delays nobody else.
 */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "local_link.h"

#define MAX_BACKLOG (8 << 20)
#define SEND_BUFFER (1 << 20)
#define IDLE_TIME (100 * MILLISECOND)

static void note_use(struct local_link *local, struct lane *lane)
{
    lane->used_at = local->link.adapter->now;
    ib_adapter_wake_at(local->link.adapter, lane->used_at + IDLE_TIME);
}

static void set_blocked(struct local_link *local, struct lane *lane, bool blocked)
{
    struct epoll_event event = {.events = blocked ? EPOLLOUT : 0};
    epoll_ctl(local->link.epoll, EPOLL_CTL_MOD, lane->fd, &event);
    local->blocked_lanes += blocked ? 1 : -1;
}

static void remove_parcel(struct local_link *local, struct lane *lane)
{
    struct parcel *parcel = STAILQ_FIRST(&lane->backlog);
    STAILQ_REMOVE_HEAD(&lane->backlog, in_lane);
    if (!(lane->backlog_bytes -= parcel->length))
        set_blocked(local, lane, false);
    free(parcel);
    note_use(local, lane);
}

static void close_lane(struct local_link *local, struct lane *lane)
{
    while (lane->backlog_bytes) {
        local->link.counters[IB_DROPPED_CONGESTED]++;
        remove_parcel(local, lane);
    }
    if (lane->lid)
        ib_link_close(&local->link, lane->fd);
    lane->lid = lane->used_at = 0;
}

static struct sockaddr_un address_of(const struct local_link *local, uint16_t lid)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/%04x", local->folder, lid);
    return address;
}

/* With no descriptor for a lane, a port's own socket serves. It cannot wait for room. */
static bool send_without_lane(struct local_link *local, uint16_t lid, const uint8_t *bytes,
                              size_t length)
{
    struct sockaddr_un address = address_of(local, lid);
    return sendto(local->sockets[0], bytes, length, MSG_DONTWAIT | MSG_NOSIGNAL,
                  (struct sockaddr *)&address, sizeof address) >= 0;
}

/* NULL, with errno, if it cannot be opened. The lane that has been idle longest makes room. */
static struct lane *lane_to(struct local_link *local, uint16_t lid)
{
    struct lane *lane = local->lanes;
    for (struct lane *other = lane; other < local->lanes + MAX_LANES; other++) {
        if (other->lid == lid)
            return other;
        if (other->used_at < lane->used_at)
            lane = other;
    }
    struct sockaddr_un address = address_of(local, lid);
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return NULL;
    setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){SEND_BUFFER}, sizeof(int));
    int error = connect(fd, (struct sockaddr *)&address, sizeof address)
                    ? errno
                    : ib_link_watch(&local->link, fd, 0);
    if (error) {
        ib_link_close(&local->link, fd);
        errno = error;
        return NULL;
    }
    close_lane(local, lane);
    *lane = (struct lane){.lid = lid, .fd = fd};
    STAILQ_INIT(&lane->backlog);
    return lane;
}

static enum ib_counter queue(struct local_link *local, struct lane *lane, const uint8_t *bytes,
                             size_t length)
{
    struct parcel *parcel;
    if (lane->backlog_bytes + length > MAX_BACKLOG || !(parcel = malloc(sizeof *parcel + length)))
        return IB_DROPPED_CONGESTED;
    parcel->length = length;
    memcpy(parcel->bytes, bytes, length);
    STAILQ_INSERT_TAIL(&lane->backlog, parcel, in_lane);
    if (!lane->backlog_bytes)
        set_blocked(local, lane, true);
    lane->backlog_bytes += length;
    return IB_SENT;
}

enum ib_counter ib_lane_send(struct local_link *local, uint16_t lid, const uint8_t *bytes,
                             size_t length)
{
    /* The second try is for a LID that has a new owner since the lane was opened. */
    for (int tries = 0; lid && tries < 2; tries++) {
        struct lane *lane = lane_to(local, lid);
        if (!lane && (errno == EMFILE || errno == ENFILE) &&
            send_without_lane(local, lid, bytes, length))
            return IB_SENT;
        if (!lane)
            return errno == ENOENT || errno == ECONNREFUSED ? IB_DROPPED_UNREACHABLE
                                                            : IB_DROPPED_CONGESTED;
        note_use(local, lane);
        if (!lane->backlog_bytes && send(lane->fd, bytes, length, MSG_NOSIGNAL) >= 0)
            return IB_SENT;
        if (lane->backlog_bytes || errno == EAGAIN)
            return queue(local, lane, bytes, length);
        if (errno == ENOBUFS || errno == ENOMEM)
            return IB_DROPPED_CONGESTED;
        close_lane(local, lane);
    }
    return IB_DROPPED_UNREACHABLE;
}

void ib_lanes_flood(struct local_link *local, const uint8_t *bytes, size_t length)
{
    DIR *folder = opendir(local->folder);
    if (!folder) {
        local->link.counters[IB_DROPPED_UNREACHABLE]++;
        return;
    }
    for (struct dirent *entry; (entry = readdir(folder));) {
        const char *name = entry->d_name;
        if (strspn(name, "0123456789abcdef") == 4 && !name[4] &&
            ib_lane_send(local, strtoul(name, NULL, 16), bytes, length) == IB_DROPPED_CONGESTED)
            local->link.counters[IB_DROPPED_CONGESTED]++;
    }
    closedir(folder);
}

bool ib_lanes_drain(struct local_link *local)
{
    bool moved = false;
    for (struct lane *lane = local->lanes; local->blocked_lanes && lane < local->lanes + MAX_LANES;
         lane++)
        while (lane->backlog_bytes) {
            const struct parcel *parcel = STAILQ_FIRST(&lane->backlog);
            if (send(lane->fd, parcel->bytes, parcel->length, MSG_NOSIGNAL) >= 0)
                remove_parcel(local, lane);
            else if (errno == EAGAIN)
                break;
            else
                close_lane(local, lane);
            moved = true;
        }
    return moved;
}

uint64_t ib_lanes_tick(struct ib_link *link)
{
    struct local_link *local = (struct local_link *)link;
    uint64_t soonest = 0;
    for (struct lane *lane = local->lanes; lane < local->lanes + MAX_LANES; lane++) {
        if (!lane->lid || lane->backlog_bytes)
            continue;
        if (lane->used_at + IDLE_TIME <= link->adapter->now)
            close_lane(local, lane);
        else
            soonest = earlier(soonest, lane->used_at + IDLE_TIME);
    }
    return soonest;
}

void ib_lanes_close(struct local_link *local)
{
    for (int i = 0; i < MAX_LANES; i++)
        close_lane(local, &local->lanes[i]);
}
