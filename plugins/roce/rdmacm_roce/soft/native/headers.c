/* The IP and UDP headers, rebuilt because the ICRC covers them.
 *
 * That includes the IPv4 id. Linux numbers the packets of each send from 0 if the socket is
 * unconnected and forbids fragments, so we know ours. A peer's we cannot see. But a CRC is linear,
 * so we solve for the 32 bits of id and flags that would explain the ICRC, and accept the packet if
 * the flags come out as RoCE demands. That check has the strength of 16 bits.
 */
#include "udp_link.h"

#define DONT_FRAGMENT 0x4000
#define ID_OFFSET 4

void roce_headers(uint8_t *headers, const struct envelope *envelope, size_t length)
{
    length += UDP_HEADER_SIZE;
    if (gid_is_ipv4(envelope->destination)) {
        put_be(headers, 2, 0x4500 | envelope->traffic_class);
        put_be(headers + 2, 2, 20 + length);
        put_be(headers + ID_OFFSET, 4, (uint32_t)envelope->id << 16 | DONT_FRAGMENT);
        put_be(headers + 8, 4, (uint32_t)envelope->hop_limit << 24 | IPPROTO_UDP << 16);
        memcpy(headers + 12, envelope->source + 12, 4);
        memcpy(headers + 16, envelope->destination + 12, 4);
    } else {
        put_be(headers, 4, 6u << 28 | envelope->traffic_class << 20);
        put_be(headers + 4, 4, length << 16 | IPPROTO_UDP << 8 | envelope->hop_limit);
        memcpy(headers + 8, envelope->source, 16);
        memcpy(headers + 24, envelope->destination, 16);
    }
    uint8_t *udp = headers + ip_header_size(headers);
    put_be(udp, 4, (uint32_t)envelope->source_port << 16 | ROCE_PORT);
    put_be(udp + 4, 4, length << 16);
}

void roce_ip_checksum(uint8_t *headers)
{
    uint32_t sum = 0;
    put_be(headers + 10, 2, 0);
    for (int at = 0; at < 20; at += 2)
        sum += get_be(headers + at, 2);
    sum = (sum & 0xffff) + (sum >> 16);
    put_be(headers + 10, 2, ~(sum + (sum >> 16)));
}

/* Ones stand for InfiniBand's LRH, and for the fields that a router may change. */
size_t roce_mask(uint8_t *masked, const uint8_t *headers)
{
    uint8_t *ip = masked + 8;
    size_t ip_size = ip_header_size(headers);
    memset(masked, 0xff, 8);
    memcpy(ip, headers, ip_size + UDP_HEADER_SIZE);
    if (ip_size == 20) {
        ip[1] = ip[8] = ip[10] = ip[11] = 0xff;
    } else {
        ip[0] |= 0x0f;
        ip[1] = ip[2] = ip[3] = ip[7] = 0xff;
    }
    ip[ip_size + 6] = ip[ip_size + 7] = 0xff;
    return 8 + ip_size + UDP_HEADER_SIZE;
}

uint32_t roce_icrc(const void *engine_api, const uint8_t *headers, const uint8_t *packet,
                   size_t length)
{
    const struct ib_engine_api *engine = engine_api;
    uint8_t masked[MAX_MASKED_HEADERS];
    return engine->icrc(masked, roce_mask(masked, headers), packet, length);
}

bool roce_icrc_check(const void *engine_api, uint8_t *headers, const uint8_t *packet, size_t length,
                     uint32_t icrc)
{
    const struct ib_engine_api *engine = engine_api;
    uint32_t difference = icrc ^ roce_icrc(engine, headers, packet, length);
    if (!difference || ip_header_size(headers) != 20)
        return !difference;
    uint32_t change = engine->icrc_solve(difference, 20 - ID_OFFSET + UDP_HEADER_SIZE + length);
    headers[ID_OFFSET] ^= change;
    headers[ID_OFFSET + 1] ^= change >> 8;
    return !(change >> 16);
}

/* The UDP checksum stays 0, as Linux's own RoCE leaves it. */
void roce_trace(const struct ib_link *link, uint8_t *headers, const uint8_t *payload, size_t length)
{
    if (!link->core->tracing())
        return;
    size_t ip_size = ip_header_size(headers);
    if (ip_size == 20)
        roce_ip_checksum(headers);
    struct iovec pieces[] = {{headers, ip_size + UDP_HEADER_SIZE}, {(void *)payload, length}};
    link->core->trace(SOFT_LINK_IP, pieces, 2);
}
