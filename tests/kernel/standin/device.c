/* Devices, their attributes and their asynchronous events. */
#include "standin.h"

#include <stddef.h>
#include <sys/eventfd.h>

#undef ibv_query_port

struct async_event {
    struct node node;
    struct ibv_async_event ibv;
};

struct device *device_named(const char *name)
{
    struct device *device = world->devices;
    while (device && strcmp(device->ibv.name, name))
        device = device->next;
    return device;
}

const struct profile *profile_of(const struct ibv_context *context)
{
    return ((struct device *)context->device)->profile;
}

struct ibv_device **ibv_get_device_list(int *count)
{
    ENTER(NULL);
    struct ibv_device **list = calloc(64, sizeof *list);
    *count = 0;
    for (struct device *device = world->devices; device; device = device->next)
        list[(*count)++] = &device->ibv;
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

struct context *open_context(struct device *device)
{
    struct context *context = new_object(CONTEXT, sizeof *context);
    context->mailbox.fd = -1;
    context->ibv.device = &device->ibv;
    context->ibv.num_comp_vectors = VECTORS;
    context->ibv.ops = (struct ibv_context_ops){.poll_cq = poll_cq,
                                                .req_notify_cq = req_notify_cq,
                                                .post_send = post_send,
                                                .post_recv = post_recv,
                                                .post_srq_recv = post_srq_recv};
    if (device->profile->windows) {
        context->ibv.ops.alloc_mw = alloc_window;
        context->ibv.ops.dealloc_mw = dealloc_window;
    }
    open_mailbox(&context->mailbox);
    context->ibv.async_fd = context->mailbox.fd;
    context->ibv.cmd_fd = eventfd(0, EFD_CLOEXEC);
    return context;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    ENTER(NULL);
    return &open_context((struct device *)device)->ibv;
}

int ibv_close_device(struct ibv_context *context)
{
    ENTER(-1);
    close(context->cmd_fd);
    close_mailbox(&((struct context *)context)->mailbox);
    return destroy_object(context);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    ENTER(errno);
    const struct profile *profile = profile_of(context);
    unsigned windows = IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    *attr = (struct ibv_device_attr){
        .vendor_id = profile->vendor,
        .device_cap_flags = (profile->windows ? windows : 0) |
                            (profile->invalidate ? IBV_DEVICE_MEM_MGT_EXTENSIONS : 0),
        .max_qp = SLOTS,
        .max_qp_wr = profile->max_depth,
        .max_sge = MIN(profile->send_sges, profile->recv_sges),
        .max_sge_rd = profile->read_sges,
        .max_cq = SLOTS,
        .max_cqe = 1 << 20,
        .max_mr = SLOTS,
        .max_pd = SLOTS,
        .max_mw = profile->windows ? SLOTS : 0,
        .max_qp_rd_atom = profile->reads_in,
        .max_qp_init_rd_atom = profile->reads_out,
        .atomic_cap = profile->atomics ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE,
        .max_mcast_grp = profile->multicast ? 1024 : 0,
        .max_ah = profile->datagrams ? SLOTS : 0,
        .max_srq = profile->shared_queues ? SLOTS : 0,
        .max_srq_wr = profile->shared_queues ? profile->max_depth : 0,
        .max_srq_sge = profile->shared_queues ? profile->recv_sges : 0,
        .phys_port_cnt = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t, struct _compat_ibv_port_attr *out)
{
    ENTER(errno);
    struct ibv_port_attr *attr = (struct ibv_port_attr *)out;
    attr->state = IBV_PORT_ACTIVE;
    attr->max_mtu = IBV_MTU_4096;
    attr->active_mtu = IBV_MTU_2048;
    attr->max_msg_sz = profile_of(context)->max_message;
    return 0;
}

void raise_async_event(struct ibv_context *context, enum ibv_event_type type, void *element)
{
    struct async_event *event = allocate(sizeof *event);
    event->ibv.event_type = type;
    event->ibv.element.qp = element;
    deliver_mail(&((struct context *)context)->mailbox, event);
}

void withdraw_async_events(struct ibv_context *context, void *element)
{
    withdraw_mail(&((struct context *)context)->mailbox, offsetof(struct async_event, ibv.element),
                  element);
}

static uint32_t *unacknowledged_count(const struct ibv_async_event *event)
{
    switch (event->event_type) {
    case IBV_EVENT_CQ_ERR:
        return &((struct completion_queue *)event->element.cq)->unacknowledged_async;
    case IBV_EVENT_SRQ_LIMIT_REACHED:
        return &((struct shared_queue *)event->element.srq)->unacknowledged_async;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
        return &((struct queue_pair *)event->element.qp)->unacknowledged_async;
    default:
        return NULL;
    }
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *out)
{
    ENTER(-1);
    struct async_event *event = take_mail(&((struct context *)context)->mailbox);
    if (!event)
        return -1;
    *out = event->ibv;
    release(event);
    uint32_t *count = unacknowledged_count(out);
    if (count)
        ++*count;
    if (count && header_of(out->element.qp)->kind == QP &&
        ((struct queue_pair *)out->element.qp)->flush_pending)
        flush_qp((struct queue_pair *)out->element.qp);
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    LOCKED;
    uint32_t *count = unacknowledged_count(event);
    if (count)
        --*count;
}

/* The real library waits for other threads to acknowledge. Only a wait in vain is a violation. */
void await_acknowledgement(const uint32_t *unacknowledged)
{
    for (int64_t end = now() + INT64_C(5000) * MILLISECOND; *unacknowledged && now() < end;) {
        world_leave(NULL);
        usleep(1000);
        world_enter();
    }
    if (*unacknowledged)
        violation("an object was destroyed before its events were acknowledged");
}
