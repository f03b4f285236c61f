/* Between an adapter and its owner's memory, where `delays_writes` holds writes back.
 *
 * A write to a relaxed region or to device memory waits for as long as ibv_reg_mr(3) and PCIe let
 * it, and a relaxed one passes all that wait. Host and device memory are separate targets. What
 * waits for one lands when the adapter reads from that target, or when a key or the QP is
 * destroyed. Host memory also gets it before a strictly ordered write, which a completion is.
 */
#include "standin.h"

struct late_write {
    struct node node;
    struct ibv_pd *pd;
    uint32_t qp_num;
    int process;
    struct spot spot;
    size_t length;
    char data[];
};

enum { ANY_QP = 0 };

static void land(int process, const struct ibv_pd *pd, uint32_t qp_num, bool on_device)
{
    for (uint32_t left = world->late_writes.length; left--;) {
        struct late_write *write = pop(&world->late_writes);
        if (write->process != process || (pd && write->pd != pd) ||
            (qp_num && write->qp_num != qp_num) || write->spot.on_device != on_device) {
            push(&world->late_writes, write);
            continue;
        }
        copy_to(process, write->spot.host, write->data, write->length);
        release(write);
    }
}

void land_before_completion(const struct queue_pair *qp)
{
    land(header_of(qp)->process, qp->ibv.pd, qp->ibv.qp_num, false);
}

void land_all_writes(const struct ibv_pd *pd)
{
    land(header_of(pd)->process, pd, ANY_QP, false);
    land(header_of(pd)->process, pd, ANY_QP, true);
}

void standin_flush_device_memory(void)
{
    LOCKED;
    world->counters.device_flushes++;
    land(this_process, NULL, ANY_QP, true);
}

static void hold_back(struct queue_pair *qp, struct spot spot, const char *data, size_t length)
{
    struct fifo *waiting = &world->late_writes;
    struct late_write *write = allocate(sizeof *write + length);
    *write =
        (struct late_write){{0}, qp->ibv.pd, qp->ibv.qp_num, header_of(qp)->process, spot, length};
    memcpy(write->data, data, length);
    if (spot.relaxed && waiting->first) {
        write->node.next = waiting->first;
        waiting->first = &write->node;
        waiting->length++;
    } else {
        push(waiting, write);
    }
}

bool move(struct queue_pair *qp, struct spot spot, char *data, size_t length, bool writes)
{
    int owner = header_of(qp)->process;
    if (!spot.host)
        return false;
    count_bytes((uintptr_t)spot.host, length);
    if (writes && world->settings.delays_writes && (spot.relaxed || spot.on_device)) {
        hold_back(qp, spot, data, length);
        return true;
    }
    land(owner, qp->ibv.pd, writes ? qp->ibv.qp_num : ANY_QP, spot.on_device);
    if (writes ? copy_to(owner, spot.host, data, length)
               : copy_from(owner, spot.host, data, length))
        return true;
    if (owner == this_process)
        violation("memory was unmapped while it was registered");
    return false;
}
