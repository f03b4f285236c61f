/* Empties the peer's ring. Headers are our own copies; payload may change, and is only copied. */
#include "shm.h"

#include <string.h>

/* Returns false if the request's own keys or ranges are bad. */
static bool scatter(struct connection *conn, const struct soft_wr *wr, uint32_t offset,
                    const char *payload, uint32_t size)
{
    struct iovec pieces[SOFT_MAX_SGE];
    int count = soft->map(conn->qp->pd, wr, offset, size, SOFT_LOCAL_WRITE, pieces);

    for (int i = 0; i < count; payload += pieces[i++].iov_len)
        memcpy(pieces[i].iov_base, payload, pieces[i].iov_len);
    return count >= 0;
}

static void finish_receive(struct connection *conn, enum soft_status status)
{
    struct soft_wc wc = {
        .status = status, .opcode = SOFT_WC_RECV, .byte_len = conn->receive_offset};

    conn->receive_offset = 0;
    soft->complete_recv(conn->qp, &wc);
}

static enum shm_fault take_send(struct connection *conn, const struct record *record,
                                const char *payload)
{
    const struct soft_wr *wr = soft->claim_recv(conn->qp);

    if (!wr)
        return FAULT_NO_RECEIVE;
    if ((uint64_t)record->size + record->length > wr->length - conn->receive_offset) {
        finish_receive(conn, SOFT_LOC_LEN_ERR);
        return FAULT_TOO_LONG;
    }
    if (!scatter(conn, wr, conn->receive_offset, payload, record->size)) {
        finish_receive(conn, SOFT_LOC_PROT_ERR);
        return FAULT_LOCAL;
    }
    conn->receive_offset += record->size;
    if (!record->length)
        finish_receive(conn, SOFT_SUCCESS);
    return FAULT_NONE;
}

static enum shm_fault take_write(struct connection *conn, const struct record *record,
                                 const char *payload)
{
    void *target;
    enum soft_fault fault = soft->resolve(conn->qp->pd, record->key, record->address, record->size,
                                          SOFT_REMOTE_WRITE, &target);

    if (!fault)
        memcpy(target, payload, record->size);
    conn->in_transfer = true;
    return fault_of(fault);
}

/* It is checked now as well as when it is answered, so that nothing behind a bad one is done. */
static enum shm_fault take_read(struct connection *conn, const struct record *record)
{
    if (conn->responses_queued - conn->responses_sent == conn->ird)
        return FAULT_TOO_MANY_READS;
    conn->responses[conn->responses_queued++ % MOST_READS] =
        (struct response){record->address, record->key, record->length};
    return fault_of(soft->resolve(conn->qp->pd, record->key, record->address, record->length,
                                  SOFT_REMOTE_READ, NULL));
}

/* All before the oldest READ has been retired, so that is the head of the queue. */
static enum shm_fault take_response(struct connection *conn, const struct record *record,
                                    const char *payload)
{
    const struct soft_wr *wr = soft_queue_at(&conn->qp->sq, conn->qp->sq.head);

    if (!conn->reads_outstanding || record->size > wr->length - conn->response_offset)
        return FAULT_CORRUPT;
    if (!scatter(conn, wr, conn->response_offset, payload, record->size)) {
        soft->complete_send(conn->qp, SOFT_LOC_PROT_ERR);
        return FAULT_LOCAL;
    }
    conn->in_transfer |= record->size != 0;
    conn->response_offset += record->size;
    if (conn->response_offset == wr->length) {
        conn->response_offset = 0;
        conn->reads_outstanding--;
        soft->complete_send(conn->qp, SOFT_SUCCESS);
        shm_retire(conn);
    }
    return FAULT_NONE;
}

static enum shm_fault take(struct connection *conn, const struct record *record,
                           const char *payload)
{
    switch (record->kind) {
    case RECORD_SEND:
        return take_send(conn, record, payload);
    case RECORD_WRITE:
        return take_write(conn, record, payload);
    case RECORD_READ:
        return take_read(conn, record);
    case RECORD_RESPONSE:
        return take_response(conn, record, payload);
    }
    return FAULT_CORRUPT;
}

enum shm_fault shm_receive(struct connection *conn, uint64_t enough)
{
    uint64_t began = conn->link.consumed;

    while (link_has_record(&conn->link) && conn->link.consumed - began < enough) {
        struct record record;
        const char *payload = link_peek(&conn->link, &record);
        enum shm_fault fault = payload ? take(conn, &record, payload) : FAULT_CORRUPT;

        if (fault)
            return fault;
        link_consume(&conn->link, &record);
    }
    return FAULT_NONE;
}
