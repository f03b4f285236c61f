/* The limits and habits of each provider, as read from rdma-core 65 and Linux 6. */
#include "standin.h"

static uint32_t power_of_two(uint32_t least)
{
    uint32_t power = 1;
    while (power < least)
        power *= 2;
    return power;
}

static uint32_t round_up(uint32_t value, uint32_t step)
{
    return (value + step - 1) / step * step;
}

static uint32_t one_unit(uint32_t, uint32_t)
{
    return 1;
}

/* Every entry is as wide as the widest request, and the ring holds at most 2 MiB. */
static struct geometry size_mlx5(struct ibv_qp_cap *cap)
{
    uint32_t inlined = cap->max_inline_data ? round_up(cap->max_inline_data + 4, 16) : 0;
    uint32_t entry = round_up(192 + MAX(16 * cap->max_send_sge, inlined), 64);
    uint32_t ring = power_of_two(cap->max_send_wr * entry);
    if (ring > 32768 * 64)
        return (struct geometry){0};
    cap->max_inline_data = entry - 196;
    cap->max_send_wr = ring / entry;
    return (struct geometry){cap->max_send_wr, ring};
}

/* Units of 32 bytes, of which 257 stay free. The depth is reported for the widest request. */
static struct geometry size_irdma(struct ibv_qp_cap *cap)
{
    uint32_t widest = cap->max_send_sge > 7                                ? 8
                      : cap->max_send_sge > 3 || cap->max_inline_data > 39 ? 4
                      : cap->max_send_sge > 1 || cap->max_inline_data > 8  ? 2
                                                                           : 1;
    uint32_t ring = power_of_two(cap->max_send_wr * widest + 258);
    cap->max_send_wr = (ring - 258) / widest;
    return (struct geometry){ring - 257, ring * 32};
}

static uint32_t units_irdma(uint32_t sges, uint32_t inline_bytes)
{
    return inline_bytes ? 1 + (inline_bytes + 22) / 31 : 1 + sges / 2;
}

/* Entries of a fixed size, 128 of them spare. */
static struct geometry size_bnxt(struct ibv_qp_cap *cap)
{
    uint32_t ring = power_of_two(cap->max_send_wr + 129);
    return (struct geometry){ring - 129, ring * 128};
}

/* Blocks of 32 bytes, four for each request that was asked for. */
static struct geometry size_erdma(struct ibv_qp_cap *cap)
{
    uint32_t ring = power_of_two(cap->max_send_wr * 4);
    return (struct geometry){cap->max_send_wr ? ring : 0, ring * 32};
}

static uint32_t units_erdma(uint32_t sges, uint32_t inline_bytes)
{
    return round_up(16 + (inline_bytes ? inline_bytes : 16 * sges), 32) / 32;
}

static struct geometry size_cxgb4(struct ibv_qp_cap *cap)
{
    return (struct geometry){MAX(cap->max_send_wr, 1), (cap->max_send_wr + 1) * 320};
}

static struct geometry size_mana(struct ibv_qp_cap *cap)
{
    uint32_t entry = round_up(48 + 16 * cap->max_send_sge, 32);
    return (struct geometry){MAX(cap->max_send_wr, 1), power_of_two(cap->max_send_wr * entry)};
}

static uint32_t cq_above_power(uint32_t asked)
{
    return power_of_two(asked + 1) - 1;
}

static uint32_t cq_doubled(uint32_t asked)
{
    return 2 * asked;
}

static uint32_t cq_power_from_64(uint32_t asked)
{
    return power_of_two(MAX(asked, 64));
}

static uint32_t cq_as_asked(uint32_t asked)
{
    return asked;
}

#define MLX5                                                                                       \
    .vendor = 0x02c9, .max_inline = 828, .send_sges = 30, .recv_sges = 30, .read_sges = 30,        \
    .reads_in = 16, .reads_out = 16, .max_depth = 32768, .max_message = 1 << 30, .atomics = true,  \
    .send_immediate = true, .write_immediate = true, .invalidate = true, .windows = true,          \
    .shared_queues = true, .datagrams = true, .multicast = true, .unreliable = true,               \
    .dmabuf = true, .ece = true, .size_send_queue = size_mlx5, .units_of = one_unit,               \
    .size_cq = cq_above_power, .full_error = ENOMEM, .late_post = FLUSHED

/* clang-format off */
static const struct profile profiles[] = {
    {.name = "mlx5-ib", .link = INFINIBAND, MLX5},
    {.name = "mlx5-roce", .link = ROCE, MLX5},
    {.name = "irdma", .vendor = 0x8086, .link = IWARP,
     .max_inline = 101, .send_sges = 13, .recv_sges = 13, .read_sges = 13,
     .reads_in = 127, .reads_out = 255, .max_depth = 4063, .max_message = INT32_MAX,
     .invalidate = true, .windows = true, .dmabuf = true,
     .size_send_queue = size_irdma, .units_of = units_irdma, .size_cq = cq_doubled,
     .full_error = ENOMEM, .late_post = FLUSHED_IF_IDLE, .remembers_arming = true,
     .ready_to_receive = true, .ignores_accepted_depths = true, .hides_request_depths = true,
     .closed_port_error = ECONNRESET, .reject_error = ECONNREFUSED},
    {.name = "cxgb4", .vendor = 0x1425, .link = IWARP,
     .max_inline = 280, .send_sges = 17, .recv_sges = 4, .read_sges = 1,
     .reads_in = 32, .reads_out = 32, .max_depth = 8190, .max_message = UINT32_MAX,
     .write_immediate = true, .invalidate = true, .shared_queues = true,
     .size_send_queue = size_cxgb4, .units_of = one_unit, .size_cq = cq_as_asked,
     .full_error = -ENOMEM, .late_post = REFUSED, .late_error = -EINVAL, .flushes_on_event = true,
     .ready_to_receive = true, .swaps_established_depths = true,
     .closed_port_error = ECONNRESET, .reject_error = ECONNREFUSED},
    {.name = "bnxt_re", .vendor = 0x14e4, .link = ROCE,
     .max_inline = 96, .send_sges = 6, .recv_sges = 6, .read_sges = 6,
     .reads_in = 126, .reads_out = 126, .max_depth = 65407, .max_message = 1 << 30,
     .atomics = true, .send_immediate = true, .write_immediate = true, .shared_queues = true,
     .datagrams = true, .dmabuf = true,
     .size_send_queue = size_bnxt, .units_of = one_unit, .size_cq = cq_above_power,
     .full_error = ENOMEM, .late_post = FLUSHED_QUIETLY, .flushes_on_event = true},
    {.name = "erdma", .vendor = 0x1ded, .link = IWARP,
     .max_inline = 96, .send_sges = 6, .recv_sges = 1, .read_sges = 1,
     .reads_in = 128, .reads_out = 128, .max_depth = 8192, .max_message = UINT32_MAX,
     .send_immediate = true, .write_immediate = true, .invalidate = true,
     .size_send_queue = size_erdma, .units_of = units_erdma, .size_cq = cq_power_from_64,
     .full_error = -ENOMEM, .late_post = REFUSED_ONCE_SET, .late_error = -EIO,
     .lacks_ipv6 = true, .exchanges_no_depths = true,
     .closed_port_error = ECONNRESET, .reject_error = ECONNRESET},
    /* Its limits come from the firmware and are not published. These are guesses. */
    {.name = "mana", .vendor = 0x1414, .link = ROCE,
     .max_inline = UINT32_MAX, .ignores_inline = true, .send_sges = 14, .recv_sges = 14,
     .read_sges = 14, .reads_in = 16, .reads_out = 16, .max_depth = 4096, .max_message = 1 << 30,
     .send_immediate = true, .write_immediate = true, .dmabuf = true,
     .size_send_queue = size_mana, .units_of = one_unit, .size_cq = cq_as_asked,
     .full_error = ENOMEM, .late_post = REFUSED_ONCE_SET, .late_error = EINVAL,
     .flushes_on_event = true, .lacks_solicited = true},
};
/* clang-format on */

const struct profile *profile_named(const char *name)
{
    for (size_t index = 0; index < sizeof profiles / sizeof *profiles; index++)
        if (!strcmp(profiles[index].name, name))
            return &profiles[index];
    abort();
}
