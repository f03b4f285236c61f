/* For RDMACM_TRACE: dresses each frame as one TCP segment, since the socket hides the real ones. */
#include "iwarp.h"

#define TCP_DATA 0x18 /* PSH and ACK */
#define TCP_SYN_OR_FIN 0x03

static void record(struct iwarp_flow *flow, int side, uint8_t flags, const struct iovec *payload,
                   int count)
{
    uint32_t width = flow->address_size, ip_size = width == 4 ? 20 : 40, size = 0;
    uint8_t ip[40 + 20] = {0}, *tcp = ip + ip_size;
    struct iovec pieces[SOFT_MAX_SGE + 3] = {{ip, ip_size + 20}};

    for (int i = 0; i < count; i++)
        size += (pieces[i + 1] = payload[i]).iov_len;
    /* A length of zero, as with segmentation offload, stands for one that does not fit. */
    uint32_t length = size + (width == 4 ? 40 : 20);
    ip[0] = width == 4 ? 0x45 : 0x60;
    put16(ip + (width == 4 ? 2 : 4), length <= 0xFFFF ? length : 0);
    put16(ip + (width == 4 ? 8 : 6), width == 4 ? 64 << 8 | 6 : 6 << 8 | 64); /* TCP; 64 hops */
    memcpy(tcp - 2 * width, flow->address[side], width);
    memcpy(tcp - width, flow->address[!side], width);
    put16(tcp, flow->port[side]);
    put16(tcp + 2, flow->port[!side]);
    put32(tcp + 4, flow->sequence[side]);
    put32(tcp + 8, flow->sequence[!side]);
    put16(tcp + 12, 5 << 12 | flags);
    put16(tcp + 14, 0xFFFF);
    flow->sequence[side] += size + !!(flags & TCP_SYN_OR_FIN);
    soft->trace(SOFT_LINK_IP, pieces, count + 1);
}

void iwarp_trace_segment(struct iwarp_flow *flow, int side, uint8_t flags, const char *data,
                         size_t size)
{
    if (flow->address_size)
        record(flow, side, flags, &(struct iovec){(void *)data, size}, size > 0);
}

void iwarp_trace_sent(struct iwarp *conn, const struct iovec *pieces, int count)
{
    record(&conn->flow, 0, TCP_DATA, pieces, count);
}

static void gather(struct iwarp *conn, const uint8_t *data, size_t size)
{
    while (size) {
        uint32_t whole = conn->traced_size < 2 ? 2 : fpdu_size(conn->traced);
        size_t part = smaller(whole - conn->traced_size, size);

        memcpy(conn->traced + conn->traced_size, data, part);
        conn->traced_size += part;
        data += part;
        size -= part;
        if (whole > 2 && conn->traced_size == whole) {
            record(&conn->flow, 1, TCP_DATA, &(struct iovec){conn->traced, whole}, 1);
            conn->traced_size = 0;
        }
    }
}

void iwarp_trace_received(struct iwarp *conn, const struct iovec *piece, size_t size)
{
    for (; size; size -= smaller(piece++->iov_len, size))
        gather(conn, piece->iov_base, smaller(piece->iov_len, size));
}
