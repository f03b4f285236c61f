/* Fills our ring, by turns from the send queue and from the responses that the peer is owed. */
#include "shm.h"

#include <string.h>

/* A peer that keeps up never lets the ring fill, and others are waiting for the locks. */
#define MOST_IN_A_TURN (2 * RING_SIZE)

void shm_retire(struct connection *conn)
{
    const struct soft_queue *queue = &conn->qp->sq;

    while (queue->head < conn->next_request &&
           soft_queue_at(queue, queue->head)->opcode != SOFT_READ)
        soft->complete_send(conn->qp, SOFT_SUCCESS);
}

static enum shm_fault fail_request(struct connection *conn, enum soft_status status)
{
    shm_retire(conn);
    while (conn->qp->sq.head < conn->next_request)
        soft->complete_send(conn->qp, SOFT_WR_FLUSH_ERR);
    soft->complete_send(conn->qp, status);
    return FAULT_LOCAL;
}

/* The next request, unless it has to wait for the answer to a READ. */
static const struct soft_wr *ready_request(const struct connection *conn)
{
    if (conn->next_request == conn->qp->sq.tail)
        return NULL;
    const struct soft_wr *wr = soft_queue_at(&conn->qp->sq, conn->next_request);
    bool waits =
        wr->flags & SOFT_FENCE || (wr->opcode == SOFT_READ && conn->reads_outstanding == conn->ord);
    return waits && conn->reads_outstanding ? NULL : wr;
}

static bool owes_response(const struct connection *conn)
{
    return conn->responses_sent < conn->responses_queued;
}

bool shm_has_output(const struct connection *conn)
{
    return owes_response(conn) || ready_request(conn);
}

/* Each of these three adds one record, if there is room for it. */

static enum shm_fault put_read(struct connection *conn, const struct soft_wr *wr)
{
    struct record record = {
        .kind = RECORD_READ, .address = wr->remote_address, .key = wr->rkey, .length = wr->length};

    if (!conn->ord)
        return fail_request(conn, SOFT_LOC_QP_OP_ERR);
    if (link_reserve(&conn->link, &record.size)) {
        link_commit(&conn->link, &record);
        conn->reads_outstanding++;
        conn->next_request++;
    }
    return FAULT_NONE;
}

static enum shm_fault put_data(struct connection *conn, const struct soft_wr *wr)
{
    uint32_t offset = conn->request_offset;
    struct record record = {.kind = RECORD_SEND, .size = wr->length - offset};
    struct iovec pieces[SOFT_MAX_SGE];
    char *payload = link_reserve(&conn->link, &record.size);

    if (!payload)
        return FAULT_NONE;
    int count = soft->map(conn->qp->pd, wr, offset, record.size, SOFT_LOCAL_READ, pieces);
    if (count < 0)
        return fail_request(conn, SOFT_LOC_PROT_ERR);
    for (int i = 0; i < count; payload += pieces[i++].iov_len)
        memcpy(payload, pieces[i].iov_base, pieces[i].iov_len);
    record.length = wr->length - offset - record.size;
    if (wr->opcode == SOFT_WRITE) {
        record.kind = RECORD_WRITE;
        record.address = wr->remote_address + offset;
        record.key = wr->rkey;
        conn->in_transfer = true;
    }
    link_commit(&conn->link, &record);
    conn->request_offset = record.length ? offset + record.size : 0;
    conn->next_request += !record.length;
    return FAULT_NONE;
}

static enum shm_fault put_response(struct connection *conn)
{
    struct response *response = &conn->responses[conn->responses_sent % MOST_READS];
    struct record record = {.kind = RECORD_RESPONSE, .size = response->length};
    char *payload = link_reserve(&conn->link, &record.size);
    void *source;

    if (!payload)
        return FAULT_NONE;
    /* The region may have been closed since the request came. */
    enum soft_fault fault = soft->resolve(conn->qp->pd, response->key, response->address,
                                          record.size, SOFT_REMOTE_READ, &source);
    if (fault)
        return fault_of(fault);
    memcpy(payload, source, record.size);
    link_commit(&conn->link, &record);
    response->address += record.size;
    response->length -= record.size;
    conn->responses_sent += !response->length;
    conn->in_transfer |= record.size != 0;
    return FAULT_NONE;
}

enum shm_fault shm_transmit(struct connection *conn)
{
    uint64_t began = conn->link.written, before;
    enum shm_fault fault = FAULT_NONE;
    bool turn_is_over;

    do {
        const struct soft_wr *wr = ready_request(conn);

        before = conn->link.written;
        if (wr)
            fault = wr->opcode == SOFT_READ ? put_read(conn, wr) : put_data(conn, wr);
        if (!fault && owes_response(conn))
            fault = put_response(conn);
        turn_is_over = conn->link.written - began >= MOST_IN_A_TURN;
    } while (!fault && conn->link.written != before && !turn_is_over);
    link_publish(&conn->link);
    shm_retire(conn);
    /* The socket can always take more, so this has us called again at once. */
    conn->engine.wants_write = turn_is_over;
    return fault;
}
