/* MPA on the way in: finds FPDUs in the stream and checks their CRCs.
 *
 * An FPDU that is whole in the stage is verified before anything is believed. A large one goes
 * from the socket straight to its checked destination, and counts only once its CRC is right.
 */
#include "iwarp.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

enum {
    STAGED_WHOLE = 8192,   /* FPDUs up to this size wait in the stage until they are whole */
    PAST_A_PAYLOAD = 2048, /* enough for a short last frame and the header after it */
    WORTH_PREFETCHING = 512,
    SHORTEST_READ = STAGED_WHOLE,
    LONGEST_READ = 128 * 1024,
    BYTES_PER_CALL = 2048 * 1024, /* then others get a turn at the lock */
};

static uint32_t staged(const struct iwarp *conn)
{
    return conn->staged_end - conn->staged_at;
}

static bool crc_matches(const struct iwarp *conn, uint32_t crc, const uint8_t *rest, uint32_t size,
                        const void *next)
{
    uint32_t sent;

    if (!conn->terms.crc)
        return true;
    memcpy(&sent, rest + size, 4);
    return le32toh(sent) ==
           ~(next ? crc32c_before(crc, rest, size, next) : crc32c(crc, rest, size));
}

/* Copy as much of the active segment's payload as the stage has. */
static enum fault place_staged(struct iwarp *conn, bool sum)
{
    struct segment *segment = &conn->segment;
    struct iovec pieces[SOFT_MAX_SGE];
    int count = 0;

    if (segment->placed == segment->size || !staged(conn))
        return NO_FAULT;
    hold_domain(conn, true);
    enum fault fault = segment_map(conn, pieces, &count);
    for (int i = 0; !fault && i < count; i++) {
        size_t size = smaller(pieces[i].iov_len, staged(conn));

        memcpy(pieces[i].iov_base, conn->stage + conn->staged_at, size);
        if (sum)
            segment->crc = crc32c(segment->crc, conn->stage + conn->staged_at, size);
        conn->staged_at += size;
        segment->placed += size;
    }
    return fault;
}

static enum fault begin_segment(struct iwarp *conn, const uint8_t *fpdu)
{
    uint32_t size = header_size(fpdu);

    if (fpdu_size(fpdu) > 2 * STAGED_WHOLE)
        conn->read_size = 0;
    conn->segment = (struct segment){.size = 2 + get16(fpdu) - size};
    memcpy(conn->segment.header, fpdu, size);
    conn->staged_at += size;
    conn->heard = true;
    return segment_check(conn);
}

static bool is_control(const uint8_t *fpdu)
{
    return opcode_of(fpdu) == RDMAP_READ_REQUEST || opcode_of(fpdu) == RDMAP_TERMINATE;
}

static void take_whole(struct iwarp *conn, const uint8_t *fpdu)
{
    uint32_t size = fpdu_size(fpdu), next = conn->staged_at + size;
    const void *next_place = NULL;

    if (size >= WORTH_PREFETCHING && next + TAGGED_HEADER <= conn->staged_end) {
        hold_domain(conn, true);
        next_place = segment_guess_place(conn, conn->stage + next, fpdu);
    }
    if (!crc_matches(conn, ~0u, fpdu, size - 4, next_place)) {
        iwarp_terminate(conn, FAULT_CRC, NULL);
        return;
    }
    enum fault fault = begin_segment(conn, fpdu);
    if (!fault && is_control(fpdu))
        fault = segment_control(conn, fpdu + UNTAGGED_HEADER);
    else if (!fault && !(fault = place_staged(conn, false)))
        fault = segment_finish(conn);
    if (fault)
        iwarp_terminate(conn, fault, fpdu);
    conn->staged_at = next;
}

/* Both return whether they got anywhere. */
static bool start_frame(struct iwarp *conn)
{
    const uint8_t *fpdu = conn->stage + conn->staged_at;

    if (staged(conn) < 3)
        return false;
    if (2 + get16(fpdu) < header_size(fpdu)) {
        iwarp_terminate(conn, FAULT_LENGTH, NULL);
    } else if (staged(conn) >= fpdu_size(fpdu)) {
        take_whole(conn, fpdu);
    } else if (fpdu_size(fpdu) <= STAGED_WHOLE || staged(conn) < UNTAGGED_HEADER) {
        return false;
    } else {
        enum fault fault = is_control(fpdu) ? FAULT_TOO_LONG : begin_segment(conn, fpdu);

        if (fault)
            iwarp_terminate(conn, fault, fpdu);
        conn->segment.active = true;
        conn->segment.crc = crc32c(~0u, fpdu, header_size(fpdu));
    }
    return true;
}

static bool continue_frame(struct iwarp *conn)
{
    struct segment *segment = &conn->segment;
    uint32_t padding = padding_of(segment->header);
    enum fault fault = place_staged(conn, conn->terms.crc);

    if (fault) {
        iwarp_terminate(conn, fault, segment->header);
    } else if (segment->placed < segment->size || staged(conn) < padding + 4) {
        return false;
    } else if (!crc_matches(conn, segment->crc, conn->stage + conn->staged_at, padding, NULL)) {
        iwarp_terminate(conn, FAULT_CRC, NULL);
    } else {
        conn->staged_at += padding + 4;
        segment->active = false;
        if ((fault = segment_finish(conn)))
            iwarp_terminate(conn, fault, segment->header);
    }
    return true;
}

static void note_placed(struct iwarp *conn, const struct iovec *piece, size_t size)
{
    conn->segment.placed += size;
    for (; size && conn->terms.crc; piece++) {
        size_t part = smaller(piece->iov_len, size);

        conn->segment.crc = crc32c(conn->segment.crc, piece->iov_base, part);
        size -= part;
    }
}

/* One read: the rest of the active payload to its place, and what follows to the stage.
 * Returns the size or a negative errno, and sets *drained if the socket had no more. */
static ssize_t read_more(struct iwarp *conn, bool *drained, enum fault *fault)
{
    const struct segment *segment = &conn->segment;
    uint32_t direct = segment->active ? segment->size - segment->placed : 0;
    struct iovec pieces[SOFT_MAX_SGE + 1];
    ssize_t size = 0;
    int count = 0;

    memmove(conn->stage, conn->stage + conn->staged_at, staged(conn));
    conn->staged_end = staged(conn);
    conn->staged_at = 0;
    size_t room = direct ? PAST_A_PAYLOAD : SHORTEST_READ + conn->read_size;
    if (direct) {
        hold_domain(conn, true);
        *fault = segment_map(conn, pieces, &count);
    }
    if (!*fault) {
        struct msghdr message = {.msg_iov = pieces, .msg_iovlen = count + 1};

        pieces[count] = (struct iovec){conn->stage + conn->staged_end, room};
        size = direct ? recvmsg(conn->fd, &message, MSG_DONTWAIT)
                      : recv(conn->fd, pieces->iov_base, room, MSG_DONTWAIT);
        size = size < 0 ? -errno : size;
    }
    if (size > 0) {
        if (conn->traced)
            iwarp_trace_received(conn, pieces, size);
        note_placed(conn, pieces, smaller(size, direct));
        conn->staged_end += size - smaller(size, direct);
    }
    *drained = size < (ssize_t)(direct + room);
    /* Small frames are best read many at once, but a large one's bytes would be copied twice. */
    if (!direct && !*drained)
        conn->read_size = smaller(4 * room, LONGEST_READ) - SHORTEST_READ;
    return size;
}

static void take_up_carry(struct iwarp *conn)
{
    static _Thread_local uint8_t stage[STAGED_WHOLE + LONGEST_READ];

    conn->stage = stage;
    if (conn->carry)
        memcpy(stage, conn->carry, staged(conn));
    free(conn->carry);
    conn->carry = NULL;
}

static void put_down_carry(struct iwarp *conn)
{
    conn->staged_end = conn->fd >= 0 ? staged(conn) : 0;
    if (conn->staged_end && (conn->carry = malloc(conn->staged_end)))
        memcpy(conn->carry, conn->stage + conn->staged_at, conn->staged_end);
    else if (conn->staged_end)
        iwarp_end(conn, ENDED_SOCKET_ERROR, ENOMEM);
    conn->staged_at = 0;
}

/* Whether enough READs have been answered to be worth replacing, before the peer runs dry. */
static bool should_ask_for_more(const struct iwarp *conn, uint32_t answered_before)
{
    return conn->sent.request < conn->qp->sq.tail &&
           conn->reads_answered - answered_before > conn->terms.ord / 4;
}

bool iwarp_receive(struct iwarp *conn)
{
    bool drained = false;
    size_t total = 0;
    uint32_t msn = conn->send_msn, answered = conn->reads_answered;

    take_up_carry(conn);
    /* Stop at a SEND, which may tell its receiver of a better place for what follows. */
    while (conn->fd >= 0 && !drained && total < BYTES_PER_CALL && conn->send_msn == msn &&
           !should_ask_for_more(conn, answered)) {
        enum fault fault = NO_FAULT;
        ssize_t size = read_more(conn, &drained, &fault);

        if (size == -EAGAIN || size == -EINTR)
            break;
        if (fault)
            iwarp_terminate(conn, fault, conn->segment.header);
        else if (size < 0)
            iwarp_end(conn, ENDED_SOCKET_ERROR, -size);
        else if (!size)
            iwarp_end(conn, conn->segment.active || staged(conn) ? ENDED_IN_MESSAGE : ENDED_BY_PEER,
                      0);
        total += size > 0 ? size : 1;
        while (conn->fd >= 0 && (conn->segment.active ? continue_frame : start_frame)(conn))
            ;
        hold_domain(conn, false);
    }
    hold_domain(conn, false);
    put_down_carry(conn);
    return total > 0;
}
