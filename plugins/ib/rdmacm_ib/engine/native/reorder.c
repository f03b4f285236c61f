/* Packets that came after a gap. The caller keeps only those within SPAN of the PSN that it awaits,
 * and takes each in its turn. Memory is in use only while there is a gap. */
#include <stdlib.h>

#include "engine.h"

#define MAX_EARLY_BYTES (32 << 20) /* of one adapter */
#define TABLE_SIZE (SPAN * sizeof(struct early_packet *))

/* False if it is there already, or there is no room. */
bool ib_reorder_keep(struct ib_qp *qp, struct reorder_buffer *buffer, uint32_t psn,
                     const struct ib_packet *packet)
{
    size_t size = sizeof(struct early_packet) + packet->length;
    if (qp->adapter->early_bytes + size + TABLE_SIZE > MAX_EARLY_BYTES ||
        (buffer->slots && buffer->slots[psn % SPAN]))
        return false;
    struct early_packet *early = malloc(size);
    if (!early || !(buffer->slots || (buffer->slots = calloc(1, TABLE_SIZE)))) {
        free(early);
        return false;
    }
    *early = (struct early_packet){psn, *packet};
    early->packet.payload = early->payload;
    if (packet->length)
        memcpy(early->payload, packet->payload, packet->length);
    buffer->slots[psn % SPAN] = early;
    qp->adapter->early_bytes += size + (buffer->count++ ? 0 : TABLE_SIZE);
    return true;
}

const struct ib_packet *ib_reorder_peek(const struct reorder_buffer *buffer, uint32_t psn)
{
    const struct early_packet *early = buffer->slots ? buffer->slots[psn % SPAN] : NULL;
    return early && early->psn == psn ? &early->packet : NULL;
}

/* The caller frees it. */
struct early_packet *ib_reorder_take(struct ib_qp *qp, struct reorder_buffer *buffer, uint32_t psn)
{
    if (!ib_reorder_peek(buffer, psn))
        return NULL;
    struct early_packet *early = buffer->slots[psn % SPAN];
    buffer->slots[psn % SPAN] = NULL;
    qp->adapter->early_bytes -= sizeof *early + early->packet.length;
    if (!--buffer->count) {
        qp->adapter->early_bytes -= TABLE_SIZE;
        free(buffer->slots);
        buffer->slots = NULL;
    }
    return early;
}

void ib_reorder_clear(struct ib_qp *qp, struct reorder_buffer *buffer)
{
    for (uint32_t slot = 0; buffer->slots; slot++)
        if (buffer->slots[slot])
            free(ib_reorder_take(qp, buffer, buffer->slots[slot]->psn));
}
