/* Between the engine and a link. The engine knows a packet from its BTH to its padding; the link
 * adds and checks everything around that. A link may live in another extension, so it reaches the
 * engine only through ib_engine_api. Every call either way is made with the engine's lock held.
 */
#ifndef RDMACM_IB_LINK_H
#define RDMACM_IB_LINK_H

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "soft.h"
#include "values.h"

#define IB_LINK_ABI_VERSION 1
#define IB_MAX_PACKET (IB_MAX_HEADER + IB_MAX_MTU)

/* On a link with no LIDs, these bits of a sender's traffic class say that it met congestion. */
#define IB_ECN_MARK 3

struct ib_adapter;
struct ib_link;

struct ib_port {
    uint8_t gid[16];
    uint16_t lid, pkey_count, pkeys[IB_MAX_PKEYS];
    uint32_t mtu;
    bool active;
};

/* What the link learnt from the headers that it took off. */
struct ib_arrival {
    struct ib_path sender;
    bool multicast;
    uint8_t group[16];
    uint8_t grh[IB_GRH_SIZE]; /* if sender.is_global */
};

struct ib_link_ops {
    /* Hand the descriptors to ib_link_watch. Returns 0 or an errno. */
    int (*start)(struct ib_link *link);
    /* Queue a packet, which may be lost. The link computes its CRC over a copy, since the
     * owner of memory that a peer reads is free to change it meanwhile. */
    void (*send)(struct ib_link *link, const struct ib_path *path, const struct iovec *pieces,
                 int count, size_t length);
    void (*flush)(struct ib_link *link);
    /* Deliver a bounded number of packets, and say whether there were any. */
    bool (*receive)(struct ib_link *link, bool woken);
    void (*free)(struct ib_link *link);
    /* May be NULL. Do what is due, and return the next deadline, or 0. */
    uint64_t (*tick)(struct ib_link *link);
};

struct ib_link {
    const struct ib_link_ops *ops;
    uint32_t buffer_size; /* what a peer can be expected to queue, in bytes of kernel memory */
    bool has_lids;

    /* Set by the engine before start. */
    const struct soft_api *core;
    struct soft_engine *engine;
    struct ib_adapter *adapter;
    const struct ib_port *ports; /* port n is ports[n - 1] */
    uint64_t *counters;
    int epoll;
};

struct ib_engine_api {
    uint32_t version; /* a link refuses a table that is not IB_LINK_ABI_VERSION */
    void (*deliver)(struct ib_adapter *adapter, const struct ib_arrival *arrival,
                    const uint8_t *bytes, size_t length);
    /* No adapter is at the end of this path. The bytes are the start of what was sent. */
    void (*returned)(struct ib_adapter *adapter, const struct ib_path *path, const uint8_t *bytes,
                     size_t length);
    /* The ICRC of the link's own headers (up to 56 bytes, already masked), and then of a packet
     * from its BTH on. */
    uint32_t (*icrc)(const uint8_t *masked, size_t masked_length, const uint8_t *bytes,
                     size_t length);
    /* The four bytes, little-endian, whose change altered an ICRC by `difference`, given that
     * they begin `distance` bytes before its end. */
    uint32_t (*icrc_solve)(uint32_t difference, size_t distance);
    /* As icrc, in one pass with copying the packet together. The first piece has the whole BTH. */
    uint32_t (*icrc_gather)(const uint8_t *masked, size_t masked_length, const struct iovec *pieces,
                            int count, uint8_t *to);
};

static inline int ib_link_watch(struct ib_link *link, int fd, uint32_t events)
{
    struct epoll_event event = {.events = events};
    link->core->keep_from_children(fd, true);
    return epoll_ctl(link->epoll, EPOLL_CTL_ADD, fd, &event) ? errno : 0;
}

static inline void ib_link_close(struct ib_link *link, int fd)
{
    epoll_ctl(link->epoll, EPOLL_CTL_DEL, fd, NULL);
    link->core->keep_from_children(fd, false);
    close(fd);
}

static inline void ib_gather(uint8_t *to, const struct iovec *pieces, int count)
{
    for (int i = 0; i < count; to += pieces[i++].iov_len)
        memcpy(to, pieces[i].iov_base, pieces[i].iov_len);
}

static inline uint64_t get_be(const uint8_t *from, int size)
{
    uint64_t value = 0;
    for (int i = 0; i < size; i++)
        value = value << 8 | from[i];
    return value;
}

static inline void put_be(uint8_t *to, int size, uint64_t value)
{
    for (; size--; value >>= 8)
        to[size] = (uint8_t)value;
}

/* CRCs are the only little-endian fields. */
static inline uint32_t get_le(const uint8_t *from, int size)
{
    return __builtin_bswap32((uint32_t)get_be(from, size)) >> (32 - 8 * size);
}

static inline void put_le(uint8_t *to, int size, uint32_t value)
{
    for (int i = 0; i < size; i++, value >>= 8)
        to[i] = (uint8_t)value;
}

#endif
