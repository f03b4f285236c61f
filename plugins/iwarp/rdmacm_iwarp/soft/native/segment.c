/* DDP and RDMAP on the way in: whether a segment is sound, where it goes, and what it completes. */
#include "iwarp.h"

static bool is_last(const struct segment *segment)
{
    return segment->header[2] & DDP_LAST;
}

static void fail_recv(struct iwarp *conn, enum soft_status status)
{
    struct soft_wc wc = {.status = status, .opcode = SOFT_WC_RECV, .byte_len = conn->send_offset};

    soft->complete_recv(conn->qp, &wc);
}

/* RFC 5040, 5.3: the STag is invalid before the message is delivered. */
static enum fault deliver(struct iwarp *conn, const uint8_t *header)
{
    enum rdmap_opcode opcode = opcode_of(header);
    struct soft_wc wc = {.opcode = SOFT_WC_RECV, .byte_len = conn->send_offset};

    if (opcode == RDMAP_SEND_INVALIDATE || opcode == RDMAP_SEND_SOLICITED_INVALIDATE) {
        wc.flags |= SOFT_WC_WITH_INV;
        wc.imm_data = get32(header + 4);
        hold_domain(conn, false);
        if (soft->invalidate(conn->qp, wc.imm_data))
            return FAULT_CANNOT_INVALIDATE;
    }
    if (opcode == RDMAP_SEND_SOLICITED || opcode == RDMAP_SEND_SOLICITED_INVALIDATE)
        wc.flags |= SOFT_WC_SOLICITED;
    soft->complete_recv(conn->qp, &wc);
    return NO_FAULT;
}

/* Requests complete in order, so the READ that is being answered is at the head of the queue. */
static const struct soft_wr *oldest_read(struct iwarp *conn)
{
    static const struct soft_wr ready_read = {.opcode = SOFT_READ};

    if (conn->sent.read_msn - 1 == conn->reads_answered)
        return NULL;
    return conn->awaits_ready_read ? &ready_read : soft_queue_at(&conn->qp->sq, conn->qp->sq.head);
}

static enum fault check_response(struct iwarp *conn, const struct segment *segment)
{
    const struct soft_wr *read = oldest_read(conn);

    if (!read || read->opcode != SOFT_READ)
        return FAULT_OPCODE;
    uint32_t missing = read->length - conn->response_offset;
    /* RFC 5041, 5.2: the STag and offset of an empty segment are not checked. */
    if (segment->size && get32(segment->header + 4) != SINK_STAG)
        return FAULT_TAGGED_STAG;
    if (segment->size > missing ||
        (segment->size && get64(segment->header + 8) != conn->response_offset))
        return FAULT_TAGGED_BOUNDS;
    return is_last(segment) && segment->size < missing ? FAULT_STREAM : NO_FAULT;
}

static enum fault check_untagged(const uint8_t *header, enum ddp_queue queue, uint32_t msn,
                                 uint32_t offset)
{
    if (get32(header + 8) != queue)
        return FAULT_QUEUE;
    if (get32(header + 12) != msn)
        return FAULT_MSN;
    return get32(header + 16) != offset ? FAULT_OFFSET : NO_FAULT;
}

static enum fault check_send(struct iwarp *conn, const struct segment *segment)
{
    enum fault fault =
        check_untagged(segment->header, QUEUE_SEND, conn->send_msn, conn->send_offset);

    if (fault)
        return fault;
    if (conn->awaits_ready_send && opcode_of(segment->header) != RDMAP_SEND &&
        opcode_of(segment->header) != RDMAP_SEND_SOLICITED)
        return FAULT_CANNOT_INVALIDATE;
    if (conn->awaits_ready_send)
        return segment->size || !is_last(segment) ? FAULT_TOO_LONG : NO_FAULT;
    const struct soft_wr *receive = soft->claim_recv(conn->qp);
    if (!receive)
        return FAULT_NO_BUFFER;
    if (segment->size > receive->length - conn->send_offset) {
        fail_recv(conn, SOFT_LOC_LEN_ERR);
        return FAULT_TOO_LONG;
    }
    return NO_FAULT;
}

enum fault segment_check(struct iwarp *conn)
{
    const struct segment *segment = &conn->segment;
    const uint8_t *header = segment->header;
    bool tagged = header[2] & DDP_TAGGED;

    if ((header[2] & 0x03) != DDP_VERSION)
        return tagged ? FAULT_TAGGED_VERSION : FAULT_UNTAGGED_VERSION;
    if ((header[3] & 0xC0) != RDMAP_VERSION)
        return FAULT_RDMAP_VERSION;
    if (tagged != (opcode_of(header) == RDMAP_WRITE || opcode_of(header) == RDMAP_READ_RESPONSE))
        return FAULT_OPCODE;
    switch (opcode_of(header)) {
    case RDMAP_WRITE:
        return NO_FAULT; /* segment_map checks the key and range, each time it is used */
    case RDMAP_READ_RESPONSE:
        return check_response(conn, segment);
    case RDMAP_SEND:
    case RDMAP_SEND_SOLICITED:
    case RDMAP_SEND_INVALIDATE:
    case RDMAP_SEND_SOLICITED_INVALIDATE:
        return check_send(conn, segment);
    case RDMAP_READ_REQUEST:
        if (segment->size != READ_REQUEST_SIZE || !is_last(segment))
            return FAULT_TOO_LONG;
        return check_untagged(header, QUEUE_READ_REQUEST, conn->read_msn, 0);
    case RDMAP_TERMINATE:
        return NO_FAULT; /* it is never answered with another */
    }
    return FAULT_OPCODE;
}

/* Where the rest of the payload goes. The domain is held. */
enum fault segment_map(struct iwarp *conn, struct iovec *pieces, int *count)
{
    static const enum fault faults[] = {NO_FAULT, FAULT_TAGGED_STAG, FAULT_TAGGED_BOUNDS,
                                        FAULT_ACCESS};
    const struct segment *segment = &conn->segment;
    const uint8_t *header = segment->header;
    uint32_t rest = segment->size - segment->placed;
    struct soft_qp *qp = conn->qp;

    if (opcode_of(header) == RDMAP_WRITE) {
        void *memory;
        enum soft_fault fault = soft->resolve_remote(qp, get32(header + 4), get64(header + 8),
                                                     segment->size, SOFT_REMOTE_WRITE, &memory);

        if (!fault)
            pieces[(*count)++] = (struct iovec){(char *)memory + segment->placed, rest};
        return faults[fault];
    }
    bool response = opcode_of(header) == RDMAP_READ_RESPONSE;
    const struct soft_wr *wr = response ? oldest_read(conn) : soft->claim_recv(qp);
    uint32_t offset = segment->placed + (response ? conn->response_offset : conn->send_offset);
    if ((*count = soft->map(qp->pd, wr, offset, rest, SOFT_LOCAL_WRITE, pieces)) >= 0)
        return NO_FAULT;
    if (response)
        soft->complete_send(qp, SOFT_LOC_PROT_ERR);
    else
        fail_recv(conn, SOFT_LOC_PROT_ERR);
    return FAULT_LOCAL;
}

/* For prefetching: where an FPDU that nothing has verified would go, after the one before it, or
 * NULL. The domain is held. */
const void *segment_guess_place(struct iwarp *conn, const uint8_t *fpdu, const uint8_t *before)
{
    const struct soft_queue *queue = &conn->qp->sq;
    void *place;

    if (opcode_of(fpdu) == RDMAP_WRITE &&
        !soft->resolve_remote(conn->qp, get32(fpdu + 4), get64(fpdu + 8), 1, SOFT_REMOTE_WRITE,
                              &place))
        return place;
    if (opcode_of(fpdu) == RDMAP_READ_RESPONSE && before[2] & DDP_LAST &&
        queue->head + 1 < queue->tail)
        return first_byte(soft_queue_at(queue, queue->head + 1));
    return NULL;
}

static void finish_response(struct iwarp *conn)
{
    if (!conn->awaits_ready_read)
        soft->complete_send(conn->qp, SOFT_SUCCESS);
    conn->awaits_ready_read = false;
    conn->response_offset = 0;
    conn->reads_answered++;
    iwarp_retire(conn);
}

static enum fault finish_send(struct iwarp *conn)
{
    enum fault fault = conn->awaits_ready_send ? NO_FAULT : deliver(conn, conn->segment.header);

    conn->awaits_ready_send = false;
    conn->send_offset = 0;
    conn->send_msn++;
    return fault;
}

/* The payload is placed and its CRC is right. */
enum fault segment_finish(struct iwarp *conn)
{
    const struct segment *segment = &conn->segment;

    if (opcode_of(segment->header) == RDMAP_READ_RESPONSE) {
        conn->response_offset += segment->size;
        if (is_last(segment))
            finish_response(conn);
    } else if (opcode_of(segment->header) != RDMAP_WRITE) {
        conn->send_offset += segment->size;
        if (is_last(segment))
            return finish_send(conn);
    }
    return NO_FAULT;
}

static enum fault queue_response(struct iwarp *conn, const uint8_t *body)
{
    static const enum fault faults[] = {NO_FAULT, FAULT_INVALID_STAG, FAULT_BOUNDS, FAULT_ACCESS};
    struct read_request read = {get64(body + 4),  get64(body + 20), get32(body),
                                get32(body + 16), get32(body + 12), NULL};
    uint32_t ird = conn->terms.ird;

    /* The ready-to-receive READ is allowed even with an IRD of zero. */
    if (conn->responses_queued - conn->sent.response >= (ird || read.size ? ird : 1))
        return FAULT_NO_BUFFER;
    hold_domain(conn, true);
    enum soft_fault fault = soft->resolve_remote(conn->qp, read.source_stag, read.source_offset,
                                                 read.size, SOFT_REMOTE_READ, &read.source);
    if (!fault) {
        conn->responses[conn->responses_queued++ % (ird + 1)] = read;
        conn->read_msn++;
    }
    return faults[fault];
}

enum fault segment_control(struct iwarp *conn, const uint8_t *body)
{
    if (opcode_of(conn->segment.header) == RDMAP_READ_REQUEST)
        return queue_response(conn, body);
    iwarp_end(conn, ENDED_TERMINATE_RECEIVED, conn->segment.size >= 2 ? get16(body) : 0);
    return NO_FAULT;
}
