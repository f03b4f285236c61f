/* What RC and UC responders have in common: the checks on a request, and placing SENDs and WRITEs.
 *
 * A key is checked again for every packet, so closing a region stops a transfer at once.
 */
#include "engine.h"

#define MAX_MESSAGE (1u << 31)

static const struct verdict executed = {0}, no_receive = {.nak = KIND_RNR};
const struct verdict ib_bad_access = {
    .nak = NAK_ACCESS, .why = "the peer used a wrong key or range, or lacks the permission"};

const char *ib_flaw_in(const struct ib_qp *qp, const struct ib_packet *packet)
{
    unsigned traits = ib_traits[packet->opcode];
    const struct responder *r = &qp->responder;
    uint32_t access = traits & IS_SEND      ? 0
                      : traits & IS_WRITE   ? SOFT_REMOTE_WRITE
                      : traits & HAS_ATOMIC ? SOFT_REMOTE_ATOMIC
                                            : SOFT_REMOTE_READ;
    if (!traits)
        return "the peer sent a request that is malformed, or of a kind that this QP lacks";
    if (r->arriving != (traits & IS_FIRST ? 0 : traits & (IS_SEND | IS_WRITE)))
        return "the peer's packets do not make up a message";
    if (traits & IS_LAST ? packet->length > qp->mtu : packet->length != qp->mtu)
        return "the peer's packets do not fit the path MTU";
    if (packet->dma_length > MAX_MESSAGE)
        return "the peer's request is longer than 2 GiB";
    if (access & ~r->access)
        return "the peer tried a READ, WRITE or atomic that this QP does not allow";
    if (!(traits & HAS_PAYLOAD) && r->answers_begun - r->answers_done == MAX_ANSWERS)
        return "the peer has more READs and atomics under way than it may";
    return NULL;
}

bool ib_permits(struct ib_qp *qp, uint32_t rkey, uint64_t address, uint32_t length,
                enum soft_access access)
{
    const struct soft_api *core = qp->adapter->core;
    core->pd_hold(qp->core->pd);
    enum soft_fault fault = core->resolve_remote(qp->core, rkey, address, length, access, NULL);
    core->pd_release(qp->core->pd);
    return !fault;
}

static void complete(struct ib_qp *qp, const struct ib_packet *packet, uint32_t opcode,
                     enum soft_status status)
{
    unsigned traits = status ? 0 : ib_traits[packet->opcode];
    struct soft_wc wc = {
        .status = status,
        .opcode = opcode,
        .byte_len = qp->responder.placed,
        .flags = (traits & HAS_IMMEDIATE ? SOFT_WC_WITH_IMM : 0) |
                 (traits & HAS_IETH ? SOFT_WC_WITH_INV : 0) |
                 (packet->solicited ? SOFT_WC_SOLICITED : 0),
        .imm_data = packet->immediate,
    };
    qp->adapter->core->complete_recv(qp->core, &wc);
}

static struct verdict fail_receive(struct ib_qp *qp, const struct ib_packet *packet,
                                   enum soft_status status, uint8_t nak, const char *why)
{
    complete(qp, packet, SOFT_WC_RECV, status);
    return (struct verdict){nak, why, true};
}

static struct verdict place_send(struct ib_qp *qp, const struct ib_packet *packet, unsigned traits)
{
    const struct soft_api *core = qp->adapter->core;
    struct responder *r = &qp->responder;
    const struct soft_wr *wr = core->claim_recv(qp->core);
    if (!wr)
        return no_receive;
    if (packet->length > wr->length - r->placed)
        return fail_receive(qp, packet, SOFT_LOC_LEN_ERR, NAK_INVALID_REQUEST,
                            "a message was longer than its receive");
    if (!ib_qp_place(qp, wr, r->placed, packet->payload, packet->length))
        return fail_receive(
            qp, packet, SOFT_LOC_PROT_ERR, NAK_OPERATION,
            "a receive's buffer is outside its region, or the region is closed or read-only");
    r->placed += packet->length;
    if (traits & HAS_IETH && core->invalidate(qp->core, packet->immediate))
        return fail_receive(qp, packet, SOFT_REM_INV_REQ_ERR, NAK_INVALID_REQUEST,
                            "the peer tried to invalidate a key that is no window of this QP");
    if (traits & IS_LAST)
        complete(qp, packet, SOFT_WC_RECV, SOFT_SUCCESS);
    return executed;
}

static struct verdict place_write(struct ib_qp *qp, const struct ib_packet *packet, unsigned traits)
{
    const struct soft_api *core = qp->adapter->core;
    struct responder *r = &qp->responder;
    if (traits & IS_FIRST) {
        r->address = packet->address;
        r->rkey = packet->rkey;
        r->total = packet->dma_length;
        if (!ib_permits(qp, r->rkey, r->address, r->total, SOFT_REMOTE_WRITE))
            return ib_bad_access;
    }
    uint32_t remaining = r->total - r->placed;
    if (traits & IS_LAST ? packet->length != remaining : packet->length >= remaining)
        return (struct verdict){.nak = NAK_INVALID_REQUEST,
                                .why = "the peer's WRITE is not as long as it said"};
    if (traits & HAS_IMMEDIATE && !core->claim_recv(qp->core))
        return no_receive;

    void *memory;
    core->pd_hold(qp->core->pd);
    enum soft_fault fault = core->resolve_remote(qp->core, r->rkey, r->address + r->placed,
                                                 packet->length, SOFT_REMOTE_WRITE, &memory);
    if (!fault && packet->length)
        memcpy(memory, packet->payload, packet->length);
    core->pd_release(qp->core->pd);
    if (fault)
        return ib_bad_access;
    if (!(traits & IS_LAST))
        prefetch_after(memory, packet->length);
    r->placed += packet->length;
    if (traits & HAS_IMMEDIATE)
        complete(qp, packet, SOFT_WC_RECV_WRITE_WITH_IMM, SOFT_SUCCESS);
    return executed;
}

/* For a packet of a SEND or WRITE that has no flaw. */
struct verdict ib_place(struct ib_qp *qp, const struct ib_packet *packet)
{
    struct responder *r = &qp->responder;
    unsigned traits = ib_traits[packet->opcode];
    if (traits & IS_FIRST)
        r->placed = 0;
    struct verdict verdict = (traits & IS_SEND ? place_send : place_write)(qp, packet, traits);
    if (!verdict.nak)
        r->arriving = traits & IS_LAST ? 0 : traits & (IS_SEND | IS_WRITE);
    return verdict;
}
