/* librdmacm: channels, ids, options, addresses and routes. */
#include "standin.h"

#include <stddef.h>

enum { FIRST_PORT = 32768, PORTS = 28000, LID = 42, PRIMARY_PATH = 0x2B };

struct rdma_event_channel *rdma_create_event_channel(void)
{
    ENTER(NULL);
    struct event_channel *channel = new_object(EVENT_CHANNEL, sizeof *channel);
    open_mailbox(&channel->mailbox);
    channel->ibv.fd = channel->mailbox.fd;
    return &channel->ibv;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
    LOCKED;
    close_mailbox(&((struct event_channel *)channel)->mailbox);
    destroy_object(channel);
}

/* A request counts against its listener. */
static struct cm_id *subject_of(const struct rdma_cm_event *event)
{
    return (struct cm_id *)(event->listen_id ? event->listen_id : event->id);
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **out)
{
    ENTER(-1);
    struct cm_event *event = take_mail(&((struct event_channel *)channel)->mailbox);
    if (!event)
        return -1;
    *out = &event->ibv;
    subject_of(*out)->unacknowledged++;
    return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
    LOCKED;
    subject_of(event)->unacknowledged--;
    release((char *)event - offsetof(struct cm_event, ibv));
    return 0;
}

struct cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space)
{
    struct cm_id *id = new_object(ID, sizeof *id);
    bool datagrams = space == RDMA_PS_UDP || space == RDMA_PS_IPOIB;
    id->ibv = (struct rdma_cm_id){
        .channel = channel, .ps = space, .qp_type = datagrams ? IBV_QPT_UD : IBV_QPT_RC};
    id->psn = header_of(id)->number * 7919 % (1 << 24);
    header_of(id)->process = header_of(channel)->process;
    header_of(channel)->users++;
    return id;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **out, void *context,
                   enum rdma_port_space space)
{
    ENTER(-1);
    *out = &new_id(channel, space)->ibv;
    (*out)->context = context;
    return 0;
}

static void destroy_id(struct cm_id *id)
{
    struct mailbox *mailbox = &((struct event_channel *)id->ibv.channel)->mailbox;
    abandon_id(id);
    id->state = ENDED;
    for (struct node *node = mailbox->queue.first; node;) {
        struct rdma_cm_event *event = &((struct cm_event *)node)->ibv;
        node = node->next;
        if (event->listen_id == &id->ibv) { /* A request that nobody has fetched. */
            destroy_id((struct cm_id *)event->id);
            node = mailbox->queue.first;
        }
    }
    withdraw_mail(mailbox, offsetof(struct cm_event, ibv.id), id);
    await_acknowledgement(&id->unacknowledged);
    header_of(id->ibv.channel)->users--;
    destroy_object(id);
}

int rdma_destroy_id(struct rdma_cm_id *id)
{
    ENTER(-1);
    destroy_id((struct cm_id *)id);
    return 0;
}

static void host_of(const struct sockaddr *address, uint8_t host[16])
{
    const struct in_addr *v4 = &((struct sockaddr_in *)address)->sin_addr;
    memset(host, 0, 16);
    if (address->sa_family != AF_INET) { /* A GID lies where an IPv6 address does. */
        memcpy(host, &((struct sockaddr_in6 *)address)->sin6_addr, 16);
    } else if (v4->s_addr) {
        memset(host + 10, 0xFF, 2);
        memcpy(host + 12, v4, 4);
    }
}

static __be16 *port_of(const struct sockaddr *address)
{
    if (address->sa_family == AF_IB)
        return (__be16 *)&((struct sockaddr_ib *)address)->sib_sid + 3;
    return &((struct sockaddr_in *)address)->sin_port;
}

static size_t size_of(const struct sockaddr *address)
{
    return address->sa_family == AF_INET    ? sizeof(struct sockaddr_in)
           : address->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6)
                                            : sizeof(struct sockaddr_ib);
}

static bool is_wildcard(const uint8_t host[16])
{
    return !memcmp(host, &in6addr_any, 16);
}

static bool covers(const struct cm_id *id, enum rdma_port_space space,
                   const struct sockaddr *address)
{
    const struct sockaddr *own = &id->ibv.route.addr.src_addr;
    uint8_t ours[16], theirs[16];
    host_of(own, ours);
    host_of(address, theirs);
    return id->bound && id->ibv.ps == space && *port_of(own) == *port_of(address) &&
           (is_wildcard(ours) || is_wildcard(theirs) || !memcmp(ours, theirs, 16));
}

static bool is_taken(const struct cm_id *id, bool may_share)
{
    FOR_EACH (struct cm_id, other, ID)
        if (other != id && covers(other, id->ibv.ps, &id->ibv.route.addr.src_addr) &&
            !(may_share && other->reuses_address))
            return true;
    return false;
}

struct cm_id *find_listener(const struct cm_id *client)
{
    FOR_EACH (struct cm_id, id, ID)
        if (id->state == LISTENING && covers(id, client->ibv.ps, &client->ibv.route.addr.dst_addr))
            return id;
    return NULL;
}

int attach_to_device(struct cm_id *id)
{
    uint8_t *host = id->ibv.route.addr.addr.ibaddr.sgid.raw;
    host_of(&id->ibv.route.addr.src_addr, host);
    if (is_wildcard(host))
        return 0;
    struct address *address = world->addresses;
    while (address && memcmp(address->host, host, 16))
        address = address->next;
    if (!address || !address->device)
        return errno = ENODEV, -1;
    /* As in librdmacm, a context stays open for good. A listener has opened its children's. */
    int process = header_of(id)->process;
    struct context **context = &address->device->cm_contexts[process];
    if (!*context && process != this_process)
        return errno = ENODEV, -1;
    if (!*context)
        *context = open_context(address->device);
    id->ibv.verbs = &(*context)->ibv;
    id->ibv.port_num = address->port;
    id->ibv.route.addr.addr.ibaddr.pkey = 0xFFFF;
    return 0;
}

int rdma_bind_addr(struct rdma_cm_id *ibv, struct sockaddr *address)
{
    ENTER(-1);
    struct cm_id *id = (struct cm_id *)ibv;
    struct sockaddr *own = &ibv->route.addr.src_addr;
    record(__func__, address, size_of(address));
    if (id->bound)
        return errno = EINVAL, -1;
    bury_the_dead();
    memcpy(&ibv->route.addr.src_storage, address, size_of(address));
    if (attach_to_device(id))
        return -1;
    if (*port_of(own) && is_taken(id, id->reuses_address))
        return errno = EADDRINUSE, -1;
    if (!*port_of(own)) {
        do
            *port_of(own) = htons(FIRST_PORT + world->next_port++ % PORTS);
        while (is_taken(id, false));
    }
    id->bound = true;
    return 0;
}

int rdma_listen(struct rdma_cm_id *ibv, int)
{
    ENTER(-1);
    struct cm_id *id = (struct cm_id *)ibv;
    if (!id->bound || id->state != IDLE)
        return errno = EINVAL, -1;
    if (is_iwarp(id) && profile_of(ibv->verbs)->lacks_ipv6 &&
        ibv->route.addr.src_addr.sa_family != AF_INET)
        return errno = EAFNOSUPPORT, -1;
    if (is_taken(id, false))
        return errno = EADDRINUSE, -1;
    record(__func__, &ibv->route.addr.src_addr, size_of(&ibv->route.addr.src_addr));
    id->reuses_address = false;
    id->state = LISTENING;
    return 0;
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *, struct sockaddr *destination, int)
{
    ENTER(-1);
    if (!id->verbs)
        return errno = EINVAL, -1;
    memcpy(&id->route.addr.dst_storage, destination, size_of(destination));
    host_of(destination, id->route.addr.addr.ibaddr.dgid.raw);
    bool found = world->settings.neighbours_answer;
    raise_cm_event((struct cm_id *)id,
                   found ? RDMA_CM_EVENT_ADDR_RESOLVED : RDMA_CM_EVENT_ADDR_ERROR,
                   found ? 0 : -ETIMEDOUT, NULL, 0, 0);
    return 0;
}

void set_path(struct cm_id *id, struct ibv_sa_path_rec path)
{
    id->path = path;
    id->ibv.route.path_rec = &id->path;
    id->ibv.route.num_paths = 1;
}

/* Linux resolves a route once, by either means. */
static int finish_route(struct cm_id *id, struct ibv_sa_path_rec path)
{
    if (!id->ibv.route.addr.dst_addr.sa_family || id->has_route)
        return errno = EINVAL, -1;
    id->has_route = true;
    if (!is_iwarp(id))
        set_path(id, path);
    raise_cm_event(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0, NULL, 0, 0);
    return 0;
}

int rdma_resolve_route(struct rdma_cm_id *ibv, int)
{
    ENTER(-1);
    struct cm_id *id = (struct cm_id *)ibv;
    uint8_t tos = id->has_tos ? id->tos : world->settings.default_tos;
    return finish_route(id, (struct ibv_sa_path_rec){.dgid = ibv->route.addr.addr.ibaddr.dgid,
                                                     .sgid = ibv->route.addr.addr.ibaddr.sgid,
                                                     .dlid = htons(LID),
                                                     .slid = htons(LID),
                                                     .hop_limit = 63,
                                                     .traffic_class = tos,
                                                     .reversible = 1,
                                                     .numb_path = 1,
                                                     .pkey = 0xFFFF,
                                                     .sl = tos >> 5,
                                                     .mtu_selector = 2,
                                                     .mtu = IBV_MTU_2048,
                                                     .rate_selector = 2,
                                                     .rate = IBV_RATE_100_GBPS,
                                                     .packet_life_time_selector = 2,
                                                     .packet_life_time = 16});
}

static int install_path(struct cm_id *id, const struct ibv_path_data *data, size_t size)
{
    const struct ibv_path_record *path = &data->path;
    record("rdma_set_path", data, size);
    if (size != sizeof *data || data->flags != PRIMARY_PATH)
        return errno = EINVAL, -1;
    uint32_t flow_and_hops = ntohl(path->flowlabel_hoplimit);
    return finish_route(id,
                        (struct ibv_sa_path_rec){.dgid = path->dgid,
                                                 .sgid = path->sgid,
                                                 .dlid = path->dlid,
                                                 .slid = path->slid,
                                                 .flow_label = htonl(flow_and_hops >> 8),
                                                 .hop_limit = flow_and_hops,
                                                 .traffic_class = path->tclass,
                                                 .pkey = path->pkey,
                                                 .sl = ntohs(path->qosclass_sl) & 0xF,
                                                 .mtu = path->mtu & 0x3F,
                                                 .rate = path->rate & 0x3F,
                                                 .packet_life_time = path->packetlifetime & 63});
}

int rdma_set_option(struct rdma_cm_id *ibv, int level, int name, void *value, size_t size)
{
    ENTER(-1);
    struct cm_id *id = (struct cm_id *)ibv;
    if (level == RDMA_OPTION_IB)
        return install_path(id, value, size);
    if (name == RDMA_OPTION_ID_ACK_TIMEOUT && world->settings.old_system)
        return errno = ENOSYS, -1;
    bool is_byte = name == RDMA_OPTION_ID_TOS || name == RDMA_OPTION_ID_ACK_TIMEOUT;
    if (size != (is_byte ? 1 : sizeof(int)))
        return errno = EINVAL, -1;
    int number = is_byte ? *(uint8_t *)value : *(int *)value;
    record(__func__, (uint64_t[]){name, number}, 16);
    if (name == RDMA_OPTION_ID_TOS)
        id->tos = number, id->has_tos = true;
    else if (name == RDMA_OPTION_ID_ACK_TIMEOUT)
        id->ack_timeout = number, id->has_ack_timeout = true;
    else if (name == RDMA_OPTION_ID_REUSEADDR)
        id->reuses_address = number;
    return 0;
}

void describe_path(const struct cm_id *id, struct ibv_ah_attr *attr)
{
    const struct ibv_sa_path_rec *path = &id->path;
    *attr = (struct ibv_ah_attr){
        .grh = {path->dgid, ntohl(path->flow_label), 0, path->hop_limit, path->traffic_class},
        .dlid = ntohs(path->dlid),
        .sl = path->sl,
        .static_rate = path->rate,
        .is_global = profile_of(id->ibv.verbs)->link == ROCE,
        .port_num = id->ibv.port_num};
}

int rdma_join_multicast_ex(struct rdma_cm_id *ibv, struct rdma_cm_join_mc_attr_ex *attr,
                           void *context)
{
    ENTER(-1);
    struct cm_id *id = (struct cm_id *)ibv;
    if (!ibv->verbs || !is_datagram(id))
        return errno = EINVAL, -1;
    struct rdma_ud_param *group =
        &raise_cm_event(id, RDMA_CM_EVENT_MULTICAST_JOIN, 0, NULL, 0, 0)->param.ud;
    *group = (struct rdma_ud_param){
        .private_data = context,
        .ah_attr = {.dlid = 0xC001, .is_global = 1, .port_num = ibv->port_num},
        .qp_num = 0xFFFFFF,
        .qkey = RDMA_UDP_QKEY};
    host_of(attr->addr, group->ah_attr.grh.dgid.raw);
    group->ah_attr.grh.dgid.raw[0] = 0xFF;
    return 0;
}

int rdma_leave_multicast(struct rdma_cm_id *, struct sockaddr *)
{
    ENTER(-1);
    return 0;
}
