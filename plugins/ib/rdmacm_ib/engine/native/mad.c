/* QP 1, the UD queue pair for management datagrams. They wait in a ring until Python takes them,
 * and the bell is readable while any wait, unless the caller who received them is about to. */
#include <sys/eventfd.h>

#include "engine.h"

#define GSI_QPN 1
#define GSI_QKEY 0x80010000u

static void set_bell(struct ib_adapter *adapter)
{
    eventfd_t count;
    bool waiting = adapter->mad_count;
    if (waiting && !adapter->rung)
        eventfd_write(adapter->bell, 1);
    else if (!waiting && adapter->rung)
        eventfd_read(adapter->bell, &count);
    adapter->rung = waiting;
}

void ib_mad_receive(struct ib_adapter *adapter, const struct ib_path *sender,
                    const struct ib_packet *packet, bool returned)
{
    /* QP 1 is in every partition of its port. */
    const struct ib_port *port = &adapter->ports[sender->port - 1];
    uint16_t index = 0;
    while (index < port->pkey_count && !(returned ? packet->pkey == port->pkeys[index]
                                                  : pkeys_match(packet->pkey, port->pkeys[index])))
        index++;
    if (packet->length != IB_MAD_SIZE)
        return drop(adapter, IB_DROPPED_MALFORMED);
    if (index == port->pkey_count)
        return drop(adapter, IB_DROPPED_BAD_PKEY);
    if (packet->qkey != GSI_QKEY)
        return drop(adapter, IB_DROPPED_BAD_QKEY);
    if (adapter->mad_count == MAX_MADS)
        return drop(adapter, IB_DROPPED_MAD_OVERFLOW);

    struct ib_mad *mad = &adapter->mads[(adapter->mad_head + adapter->mad_count++) % MAX_MADS];
    memcpy(mad->data, packet->payload, IB_MAD_SIZE);
    mad->sender = *sender;
    mad->pkey = packet->pkey;
    mad->pkey_index = index;
    mad->returned = returned;
    if (!adapter->collecting)
        set_bell(adapter);
}

void ib_mad_returned(struct ib_adapter *adapter, const struct ib_path *path, const uint8_t *bytes,
                     size_t length)
{
    struct ib_packet packet;
    if (ib_packet_parse(&packet, bytes, length) == IB_RECEIVED && packet.opcode == OP_UD_SEND &&
        packet.source_qp == GSI_QPN)
        ib_mad_receive(adapter, path, &packet, true);
}

void ib_mad_send(struct ib_adapter *adapter, const char *packed_path, uint16_t pkey_index,
                 const char *data)
{
    struct ib_path path;
    memcpy(&path, packed_path, sizeof path);
    ib_adapter_enter(adapter);
    struct ib_packet packet = {
        .opcode = OP_UD_SEND,
        .pkey = pkey_at(adapter, path.port, pkey_index),
        .dest_qp = GSI_QPN,
        .psn = adapter->mad_psn++,
        .qkey = GSI_QKEY,
        .source_qp = GSI_QPN,
        .length = IB_MAD_SIZE,
    };
    ib_transmit(adapter, &path, &packet, &(struct iovec){(void *)data, IB_MAD_SIZE}, 1);
    /* Whoever polled a completion queue lately may not be there for the answer. */
    adapter->core->hand_back(&adapter->engine);
    ib_adapter_leave(adapter);
}

bool ib_mad_poll(struct ib_adapter *adapter, bool about_to_sleep)
{
    ib_adapter_enter(adapter);
    adapter->collecting = true;
    if (!adapter->mad_count)
        ib_adapter_progress(&adapter->engine, false);
    adapter->collecting = false;
    bool waiting = adapter->mad_count;
    if (about_to_sleep)
        adapter->core->hand_back(&adapter->engine);
    ib_adapter_leave(adapter);
    return waiting;
}

uint32_t ib_mad_take(struct ib_adapter *adapter, struct ib_mad *mad)
{
    ib_adapter_enter(adapter);
    uint32_t waiting = adapter->mad_count;
    if (waiting) {
        *mad = adapter->mads[adapter->mad_head];
        /* Starting afresh keeps most of the ring's pages untouched. */
        adapter->mad_head = --adapter->mad_count ? (adapter->mad_head + 1) % MAX_MADS : 0;
    }
    set_bell(adapter);
    ib_adapter_leave(adapter);
    return waiting;
}
