/* Cuts requests and READ responses into FPDUs, a batch for each system call.
 *
 * No pointer into a region outlives the call that made it. If the socket takes only part of a
 * batch, the rest of the cut frame is copied, and the frames after it are built again later.
 */
#include "iwarp.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/socket.h>

enum {
    BATCH_BYTES = 384 * 1024,
    BATCH_COPIES = 120 * 1024, /* so that the scratch stays in the cache */
    BATCH_FRAMES = 192,
    BATCH_PIECES = 512,
    BATCHES_PER_CALL = 16, /* then others get a turn at the lock */
    COPY_BELOW = 512,      /* one piece is cheaper than three */
};

struct batch {
    struct cursor cursor;
    size_t size, scratch_used;
    int frame_count, piece_count;
    struct {
        size_t end;
        struct cursor after;
    } frames[BATCH_FRAMES];
    struct iovec pieces[BATCH_PIECES];
    uint8_t scratch[BATCH_COPIES + LARGEST_FPDU];
};

static void add_piece(struct batch *batch, void *start, size_t size)
{
    struct iovec *last = batch->piece_count ? &batch->pieces[batch->piece_count - 1] : NULL;

    if (last && (char *)last->iov_base + last->iov_len == start)
        last->iov_len += size;
    else
        batch->pieces[batch->piece_count++] = (struct iovec){start, size};
    batch->size += size;
}

static uint8_t *add_scratch(struct batch *batch, size_t size)
{
    uint8_t *start = batch->scratch + batch->scratch_used;

    batch->scratch_used += size;
    add_piece(batch, start, size);
    return start;
}

static uint8_t *add_header(struct batch *batch, enum rdmap_opcode opcode, uint32_t size, bool last)
{
    bool tagged = opcode == RDMAP_WRITE || opcode == RDMAP_READ_RESPONSE;
    uint32_t length = tagged ? TAGGED_HEADER : UNTAGGED_HEADER;
    uint8_t *header = add_scratch(batch, length);

    put16(header, length - 2 + size);
    header[2] = DDP_VERSION | (tagged ? DDP_TAGGED : 0) | (last ? DDP_LAST : 0);
    header[3] = RDMAP_VERSION | opcode;
    return header;
}

static void set_tagged(uint8_t *header, uint32_t stag, uint64_t offset)
{
    put32(header + 4, stag);
    put64(header + 8, offset);
}

static void set_untagged(uint8_t *header, enum ddp_queue queue, uint32_t msn, uint32_t offset)
{
    put32(header + 4, 0);
    put32(header + 8, queue);
    put32(header + 12, msn);
    put32(header + 16, offset);
}

/* A guess at the bytes that will be sent after these, for prefetching. */
static const void *next_source(struct iwarp *conn, const struct batch *batch,
                               const struct iovec *piece)
{
    const struct cursor *at = &batch->cursor;
    void *next = NULL;

    if (at->offset)
        return (char *)piece->iov_base + piece->iov_len;
    if (at->responding && at->response < conn->responses_queued)
        next = conn->responses[at->response % (conn->terms.ird + 1)].source;
    else if (at->request < conn->qp->sq.tail)
        next = first_byte(soft_queue_at(&conn->qp->sq, at->request));
    return next ? next : piece->iov_base;
}

/* Add the payload and the trailer. The cursor has moved past the frame already. */
static void finish_frame(struct iwarp *conn, struct batch *batch, const uint8_t *header,
                         const struct iovec *payload, int count, bool copy)
{
    uint32_t crc = conn->terms.crc ? crc32c(~0u, header, header_size(header)) : 0;

    for (int i = 0; i < count; i++) {
        const struct iovec *piece = &payload[i];
        void *start = piece->iov_base;

        if (copy || piece->iov_len < COPY_BELOW)
            start = memcpy(add_scratch(batch, piece->iov_len), start, piece->iov_len);
        else
            add_piece(batch, start, piece->iov_len);
        if (conn->terms.crc && piece->iov_len < COPY_BELOW)
            crc = crc32c(crc, start, piece->iov_len);
        else if (conn->terms.crc)
            crc =
                crc32c_before(crc, start, piece->iov_len,
                              i + 1 < count ? piece[1].iov_base : next_source(conn, batch, piece));
    }
    uint32_t padding = padding_of(header);
    uint8_t *trailer = memset(add_scratch(batch, padding + 4), 0, padding + 4);
    if (conn->terms.crc) {
        crc = htole32(~crc32c(crc, trailer, padding));
        memcpy(trailer + padding, &crc, 4);
    }
    batch->frames[batch->frame_count].end = batch->size;
    batch->frames[batch->frame_count++].after = batch->cursor;
}

static void add_read_request(struct iwarp *conn, struct batch *batch, uint32_t size, uint32_t stag,
                             uint64_t offset)
{
    uint8_t body[READ_REQUEST_SIZE];
    uint8_t *header = add_header(batch, RDMAP_READ_REQUEST, sizeof body, true);

    set_untagged(header, QUEUE_READ_REQUEST, batch->cursor.read_msn++, 0);
    put32(body, SINK_STAG);
    put64(body + 4, 0);
    put32(body + 12, size);
    put32(body + 16, stag);
    put64(body + 20, offset);
    finish_frame(conn, batch, header, &(struct iovec){body, sizeof body}, 1, true);
}

/* RFC 6581 leaves the STag of these open, and some adapters refuse zero. */
static void add_ready(struct iwarp *conn, struct batch *batch)
{
    enum iwarp_ready ready = batch->cursor.ready;

    batch->cursor.ready = READY_NONE;
    if (ready == READY_READ) {
        add_read_request(conn, batch, 0, 1, 0);
        return;
    }
    uint8_t *header = add_header(batch, ready == READY_SEND ? RDMAP_SEND : RDMAP_WRITE, 0, true);
    if (ready == READY_SEND)
        set_untagged(header, QUEUE_SEND, batch->cursor.send_msn++, 0);
    else
        set_tagged(header, 1, 0);
    finish_frame(conn, batch, header, NULL, 0, true);
}

static enum fault add_response(struct iwarp *conn, struct batch *batch)
{
    struct cursor *at = &batch->cursor;
    const struct read_request *read = &conn->responses[at->response % (conn->terms.ird + 1)];
    struct iovec source = {
        .iov_len = smaller(read->size - at->offset, conn->largest_segment - TAGGED_HEADER)};
    bool last = at->offset + source.iov_len == read->size;

    if (soft->resolve_remote(conn->qp, read->source_stag, read->source_offset + at->offset,
                             source.iov_len, SOFT_REMOTE_READ, &source.iov_base))
        return FAULT_INVALID_STAG; /* it was sound on arrival, so it has been revoked since */
    uint8_t *header = add_header(batch, RDMAP_READ_RESPONSE, source.iov_len, last);
    set_tagged(header, read->sink_stag, read->sink_offset + at->offset);
    at->offset = last ? 0 : at->offset + source.iov_len;
    at->response += last;
    at->responding = true;
    /* The owner may be changing these bytes, and the CRC must be that of what is sent. */
    finish_frame(conn, batch, header, &source, 1, conn->terms.crc);
    return NO_FAULT;
}

static bool sink_is_writable(struct iwarp *conn, const struct soft_wr *wr)
{
    struct iovec pieces[SOFT_MAX_SGE];

    return soft->map(conn->qp->pd, wr, 0, wr->length, SOFT_LOCAL_WRITE, pieces) >= 0;
}

static enum rdmap_opcode send_opcode(const struct soft_wr *wr)
{
    bool invalidates = wr->opcode == SOFT_SEND_WITH_INV;

    if (wr->flags & SOFT_SOLICITED)
        return invalidates ? RDMAP_SEND_SOLICITED_INVALIDATE : RDMAP_SEND_SOLICITED;
    return invalidates ? RDMAP_SEND_INVALIDATE : RDMAP_SEND;
}

static enum fault add_request(struct iwarp *conn, struct batch *batch)
{
    struct cursor *at = &batch->cursor;
    const struct soft_wr *wr = soft_queue_at(&conn->qp->sq, at->request);
    struct iovec source[SOFT_MAX_SGE];

    at->responding = false;
    if (wr->opcode == SOFT_READ) {
        if (!conn->terms.ord || !sink_is_writable(conn, wr))
            return FAULT_LOCAL;
        at->request++;
        add_read_request(conn, batch, wr->length, wr->rkey, wr->remote_address);
        return NO_FAULT;
    }
    bool write = wr->opcode == SOFT_WRITE;
    uint32_t room = conn->largest_segment - (write ? TAGGED_HEADER : UNTAGGED_HEADER);
    uint32_t size = smaller(wr->length - at->offset, room);
    bool last = at->offset + size == wr->length;
    int count = soft->map(conn->qp->pd, wr, at->offset, size, SOFT_LOCAL_READ, source);
    if (count < 0)
        return FAULT_LOCAL;
    uint8_t *header = add_header(batch, write ? RDMAP_WRITE : send_opcode(wr), size, last);
    if (write)
        set_tagged(header, wr->rkey, wr->remote_address + at->offset);
    else
        set_untagged(header, QUEUE_SEND, at->send_msn, at->offset);
    if (wr->opcode == SOFT_SEND_WITH_INV)
        put32(header + 4, wr->rkey);
    at->offset = last ? 0 : at->offset + size;
    at->request += last;
    at->send_msn += last && !write;
    finish_frame(conn, batch, header, source, count, false);
    return NO_FAULT;
}

/* The next request, unless it must wait for READs to be answered. */
static struct soft_wr *due_request(const struct iwarp *conn, const struct cursor *at)
{
    if (at->request == conn->qp->sq.tail)
        return NULL;
    struct soft_wr *wr = soft_queue_at(&conn->qp->sq, at->request);
    uint32_t reads_out = at->read_msn - 1 - conn->reads_answered;
    if (reads_out && wr->flags & SOFT_FENCE)
        return NULL;
    return wr->opcode != SOFT_READ || !reads_out || reads_out < conn->terms.ord ? wr : NULL;
}

static bool request_may_go(const struct iwarp *conn, const struct cursor *at)
{
    const struct soft_wr *wr = due_request(conn, at);

    return wr && !soft_is_local(wr);
}

static bool has_work(const struct iwarp *conn, const struct cursor *at)
{
    return at->ready || at->response < conn->responses_queued || request_may_go(conn, at);
}

/* Whole messages of ours and responses to the peer take turns. */
static enum fault fill(struct iwarp *conn, struct batch *batch)
{
    const struct cursor *at = &batch->cursor;
    enum fault fault = NO_FAULT;

    while (!fault && has_work(conn, at) && batch->size + conn->largest_segment <= BATCH_BYTES &&
           batch->frame_count < BATCH_FRAMES && batch->scratch_used < BATCH_COPIES &&
           batch->piece_count + SOFT_MAX_SGE + 2 <= BATCH_PIECES) {
        bool responds = at->offset ? at->responding
                                   : at->response < conn->responses_queued &&
                                         !(at->responding && request_may_go(conn, at));
        if (at->ready)
            add_ready(conn, batch);
        else
            fault = responds ? add_response(conn, batch) : add_request(conn, batch);
    }
    return fault;
}

/* The pieces that hold bytes from to to - 1 of a batch, which lie within one frame. */
static int slice(const struct batch *batch, size_t from, size_t to, struct iovec *out)
{
    size_t at = 0;
    int count = 0;

    for (const struct iovec *piece = batch->pieces; at < to; at += piece++->iov_len) {
        size_t skip = from > at ? from - at : 0;

        if (skip < piece->iov_len)
            out[count++] = (struct iovec){(char *)piece->iov_base + skip,
                                          smaller(piece->iov_len, to - at) - skip};
    }
    return count;
}

/* Returns how much the socket took, or a negative errno. */
static ssize_t put(struct iwarp *conn, struct iovec *pieces, int count)
{
    const int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = count};
    ssize_t taken = count == 1 ? send(conn->fd, pieces->iov_base, pieces->iov_len, flags)
                               : sendmsg(conn->fd, &message, flags);

    return taken >= 0 ? taken : errno == EAGAIN || errno == EINTR ? 0 : -errno;
}

static ssize_t put_batch(struct iwarp *conn, struct batch *batch)
{
    struct iovec pieces[SOFT_MAX_SGE + 2];
    ssize_t taken = put(conn, batch->pieces, batch->piece_count);
    size_t end = 0;

    for (int i = 0; (ssize_t)end < taken; end = batch->frames[i++].end) {
        conn->sent = batch->frames[i].after;
        if (conn->traced)
            iwarp_trace_sent(conn, pieces, slice(batch, end, batch->frames[i].end, pieces));
    }
    if (taken > 0 && end > (size_t)taken) {
        if (!(conn->unsent = malloc(end - taken)))
            return -ENOMEM;
        conn->unsent_at = conn->unsent_size = 0;
        for (int i = 0, count = slice(batch, taken, end, pieces); i < count; i++) {
            memcpy(conn->unsent + conn->unsent_size, pieces[i].iov_base, pieces[i].iov_len);
            conn->unsent_size += pieces[i].iov_len;
        }
    }
    return taken;
}

static ssize_t put_unsent(struct iwarp *conn)
{
    struct iovec rest = {conn->unsent + conn->unsent_at, conn->unsent_size - conn->unsent_at};
    ssize_t taken = put(conn, &rest, 1);

    if (taken > 0 && (conn->unsent_at += taken) == conn->unsent_size) {
        free(conn->unsent);
        conn->unsent = NULL;
    }
    return taken;
}

/* Complete what the socket has, up to the first READ that is not answered. */
void iwarp_retire(struct iwarp *conn)
{
    const struct soft_queue *queue = &conn->qp->sq;

    while (queue->head + (conn->unsent != NULL) < conn->sent.request &&
           soft_queue_at(queue, queue->head)->opcode != SOFT_READ)
        soft->complete_send(conn->qp, SOFT_SUCCESS);
}

/* RFC 5044, 3 and 4.5: a segment has at most 64768 bytes, and its FPDU should fit the MSS, which
 * grows with the peer's window. */
void iwarp_measure_segment(struct iwarp *conn)
{
    int mss = 0;

    if (getsockopt(conn->fd, IPPROTO_TCP, TCP_MAXSEG, &mss, &(socklen_t){sizeof mss}) || mss < 128)
        mss = 1460;
    conn->largest_segment = (smaller(mss, 64772) & ~3) - 4;
}

static struct batch *new_batch(const struct iwarp *conn)
{
    /* Too large for some threads' stacks. Only the pages that are used become resident. */
    static _Thread_local struct batch batch;

    batch.cursor = conn->sent;
    batch.size = batch.scratch_used = batch.frame_count = batch.piece_count = 0;
    return &batch;
}

static void fail_request(struct iwarp *conn, enum soft_status status)
{
    const struct soft_queue *queue = &conn->qp->sq;

    while (queue->head < conn->sent.request)
        soft->complete_send(conn->qp, SOFT_WR_FLUSH_ERR);
    soft->complete_send(conn->qp, status);
    iwarp_terminate(conn, FAULT_LOCAL, NULL);
}

/* Binds and invalidations go between batches: they need the domain, and cannot be taken back. */
static void execute_local(struct iwarp *conn)
{
    struct soft_wr *wr;

    while (conn->fd >= 0 && !conn->unsent && (wr = due_request(conn, &conn->sent)) &&
           soft_is_local(wr)) {
        enum soft_status status = soft->execute_local(conn->qp, wr);

        if (status) {
            fail_request(conn, status);
        } else {
            conn->sent.request++;
            iwarp_retire(conn);
        }
    }
}

/* Returns what the socket took, or a negative errno. Sets *full if it would not take it all. */
static ssize_t send_batch(struct iwarp *conn, bool *full)
{
    struct batch *batch = new_batch(conn);

    if (conn->sent.offset && conn->sent.offset <= BATCH_BYTES) /* once in each long message */
        iwarp_measure_segment(conn);
    soft->pd_hold(conn->qp->pd);
    enum fault fault = fill(conn, batch);
    ssize_t taken = batch->size ? put_batch(conn, batch) : 0;
    soft->pd_release(conn->qp->pd);
    *full = taken < (ssize_t)batch->size;
    iwarp_retire(conn);
    /* The frames before a fault go out first, and it comes up again as the first of a batch. */
    if (fault == FAULT_LOCAL && !batch->size) {
        bool reads = soft_queue_at(&conn->qp->sq, conn->sent.request)->opcode == SOFT_READ;

        fail_request(conn, reads && !conn->terms.ord ? SOFT_LOC_QP_OP_ERR : SOFT_LOC_PROT_ERR);
    } else if (fault && !batch->size) {
        iwarp_terminate(conn, fault, NULL);
    }
    execute_local(conn);
    return taken;
}

bool iwarp_transmit(struct iwarp *conn)
{
    bool worked = false, full = false;
    ssize_t taken = 0;

    execute_local(conn);
    if (conn->fd < 0 || !(conn->heard || conn->terms.initiator))
        return false;
    if (conn->unsent) {
        worked = (taken = put_unsent(conn)) > 0;
        full = conn->unsent != NULL;
        iwarp_retire(conn);
        execute_local(conn);
    }
    for (int i = 0; i < BATCHES_PER_CALL && !full && conn->fd >= 0 && has_work(conn, &conn->sent);
         i++)
        worked |= (taken = send_batch(conn, &full)) > 0;
    if (taken < 0) {
        /* What the peer sent before it went, perhaps a Terminate, is still in the socket. */
        while (taken != -ENOMEM && iwarp_receive(conn))
            ;
        iwarp_end(conn, ENDED_SOCKET_ERROR, -taken);
    }
    conn->base.wants_write = conn->fd >= 0 && (full || has_work(conn, &conn->sent));
    return worked || taken < 0;
}

void iwarp_terminate(struct iwarp *conn, enum fault fault, const uint8_t *culprit)
{
    enum { HAS_LENGTH = 0x80, HAS_DDP_HEADER = 0x40, HAS_RDMAP_HEADER = 0x20 };
    uint8_t body[4 + UNTAGGED_HEADER + READ_REQUEST_SIZE] = {fault >> 8, fault};
    struct iovec payload = {body, 4};

    if (conn->unsent)
        put_unsent(conn);
    if (culprit) {
        bool read = (fault & 0xFF00) == (FAULT_INVALID_STAG & 0xFF00) &&
                    opcode_of(culprit) == RDMAP_READ_REQUEST;
        size_t size = header_size(culprit) + (read ? READ_REQUEST_SIZE : 0);

        body[2] = HAS_LENGTH | HAS_DDP_HEADER | (read ? HAS_RDMAP_HEADER : 0);
        memcpy(body + 4, culprit, size);
        payload.iov_len += size;
    }
    /* One try: a peer that does not read learns from the end of the stream. */
    if (!conn->unsent) {
        struct batch *batch = new_batch(conn);
        uint8_t *header = add_header(batch, RDMAP_TERMINATE, payload.iov_len, true);

        set_untagged(header, QUEUE_TERMINATE, 1, 0);
        finish_frame(conn, batch, header, &payload, 1, true);
        put_batch(conn, batch);
    }
    iwarp_end(conn, ENDED_TERMINATE_SENT, fault & 0xFFFF);
}
