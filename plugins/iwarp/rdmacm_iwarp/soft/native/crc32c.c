/* CRC32C: tables anywhere, and the CPU's own instructions where it has them. */
#include "iwarp.h"

#define POLYNOMIAL 0x82F63B78 /* bit-reflected, like every value here */

typedef uint32_t method(uint32_t crc, const void *data, size_t size);

uint32_t (*crc32c)(uint32_t crc, const void *data, size_t size);
static method *methods[4];
static int method_count;
static uint32_t tables[8][256];

static uint32_t times_x(uint32_t value, unsigned power)
{
    while (power--)
        value = value >> 1 ^ (value & 1 ? POLYNOMIAL : 0);
    return value;
}

static uint64_t word_at(const uint8_t *at)
{
    uint64_t word;

    memcpy(&word, at, sizeof word);
    return le64toh(word);
}

static uint32_t by_tables(uint32_t crc, const void *data, size_t size)
{
    const uint8_t *at = data;

    for (; size >= 8; size -= 8, at += 8) {
        uint64_t word = word_at(at) ^ crc;

        crc = 0;
        for (int i = 0; i < 8; i++)
            crc ^= tables[7 - i][word >> 8 * i & 0xFF];
    }
    while (size--)
        crc = crc >> 8 ^ tables[0][(crc ^ *at++) & 0xFF];
    return crc;
}

/* A few lines are enough to set the processor's own prefetching going. */
static uint32_t by_any_before(uint32_t crc, const void *data, size_t size, const void *next)
{
    for (size_t at = 0; at < smaller(size, 4 * CACHE_LINE); at += CACHE_LINE)
        __builtin_prefetch((const char *)next + at);
    return crc32c(crc, data, size);
}

uint32_t (*crc32c_before)(uint32_t, const void *, size_t, const void *) = by_any_before;

#ifdef __x86_64__
#include <immintrin.h>

#define PREFETCH 4096 /* bytes ahead: a large message is seldom in the cache */

__attribute__((target("sse4.2"))) static uint32_t by_instruction(uint32_t crc, const void *data,
                                                                 size_t size)
{
    const uint8_t *at = data;
    uint64_t wide = crc;

    for (; size >= 8; size -= 8, at += 8)
        wide = _mm_crc32_u64(wide, word_at(at));
    for (crc = wide; size; size--)
        crc = _mm_crc32_u8(crc, *at++);
    return crc;
}

/* Folding: multiplying a block by x^distance moves it that far along the message without changing
 * the remainder. So we carry one stride of lanes to the end, and take the CRC of just those. */
static __m128i fold_4_blocks, fold_256_bytes;

static __m128i fold_constants(unsigned bytes)
{
    return _mm_set_epi64x(times_x(1u << 31, 8 * bytes - 33), times_x(1u << 31, 8 * bytes + 31));
}

/* The CRC instruction has a unit of its own, so it takes two thirds of the bytes meanwhile: adding
 * a lead's remainder to the lane behind it leaves zeros in the lead's place. */
struct block {
    uint8_t lead[32], lane[16];
};

__attribute__((target("sse4.2"))) static __m128i lane_of(const struct block *block, uint64_t crc)
{
#pragma GCC unroll 4
    for (size_t at = 0; at < sizeof block->lead; at += 8)
        crc = _mm_crc32_u64(crc, word_at(block->lead + at));
    __builtin_prefetch((const char *)block + PREFETCH);
    return _mm_loadu_si128((const void *)block->lane) ^ _mm_cvtsi32_si128(crc);
}

__attribute__((target("sse4.2,pclmul"))) static uint32_t by_folding(uint32_t crc, const void *data,
                                                                    size_t size)
{
    const struct block *at = data;
    const __m128i by = fold_4_blocks;
    __m128i lanes[4];

    if (size < 16 * sizeof *at)
        return by_instruction(crc, data, size);
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++)
        lanes[i] = lane_of(at++, i ? 0 : crc);
    for (size -= 4 * sizeof *at; size >= 4 * sizeof *at; size -= 4 * sizeof *at)
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++)
            lanes[i] = _mm_clmulepi64_si128(lanes[i], by, 0x00) ^
                       _mm_clmulepi64_si128(lanes[i], by, 0x11) ^ lane_of(at++, 0);
    struct block folded[4] = {0};
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++)
        _mm_storeu_si128((void *)folded[i].lane, lanes[i]);
    return by_instruction(by_instruction(0, folded, sizeof folded), at, size);
}

__attribute__((target("sse4.2,avx512f,vpclmulqdq"))) static uint32_t
by_wide_folding_before(uint32_t crc, const void *data, size_t size, const void *next)
{
    const __m512i *at = data;
    __m512i lanes[4], folded[4];

    if (size < 4 * sizeof lanes)
        return by_instruction(crc, data, size);
    const __m512i by = _mm512_broadcast_i32x4(fold_256_bytes);
    const char *ahead = (const char *)data + smaller(size, PREFETCH),
               *end = (const char *)data + size;
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++)
        lanes[i] = _mm512_loadu_si512(at++);
    lanes[0] ^= _mm512_zextsi128_si512(_mm_cvtsi32_si128(crc));
    for (size -= sizeof lanes; size >= sizeof lanes; size -= sizeof lanes) {
        if (end && ahead >= end) {
            ahead = next;
            end = NULL;
        }
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++, ahead += CACHE_LINE) {
            __builtin_prefetch(ahead);
            lanes[i] = _mm512_clmulepi64_epi128(lanes[i], by, 0x00) ^
                       _mm512_clmulepi64_epi128(lanes[i], by, 0x11) ^ _mm512_loadu_si512(at++);
        }
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        __builtin_prefetch(ahead + i * CACHE_LINE);
        folded[i] = lanes[i];
    }
    return by_instruction(by_instruction(0, folded, sizeof folded), at, size);
}

static uint32_t by_wide_folding(uint32_t crc, const void *data, size_t size)
{
    return by_wide_folding_before(crc, data, size, data);
}

static void add_hardware_methods(void)
{
    fold_4_blocks = fold_constants(4 * sizeof(struct block));
    fold_256_bytes = fold_constants(256);
    if (!__builtin_cpu_supports("sse4.2"))
        return;
    methods[method_count++] = by_instruction;
    if (__builtin_cpu_supports("pclmul"))
        methods[method_count++] = by_folding;
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq")) {
        methods[method_count++] = by_wide_folding;
        crc32c_before = by_wide_folding_before;
    }
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

static uint32_t by_instruction(uint32_t crc, const void *data, size_t size)
{
    const uint8_t *at = data;

    for (; size >= 8; size -= 8, at += 8)
        __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word_at(at)));
    return by_tables(crc, at, size);
}

static void add_hardware_methods(void)
{
    if (getauxval(AT_HWCAP) & HWCAP_CRC32)
        methods[method_count++] = by_instruction;
}

#else
static void add_hardware_methods(void)
{
}
#endif

void crc32c_init(void)
{
    if (method_count)
        return;
    for (int table = 0; table < 8; table++)
        for (int byte = 0; byte < 256; byte++)
            tables[table][byte] = times_x(table ? tables[table - 1][byte] : (uint32_t)byte, 8);
    methods[method_count++] = by_tables;
    add_hardware_methods();
    crc32c = methods[method_count - 1];
}

int crc32c_methods(void)
{
    return method_count;
}

uint32_t crc32c_by(int index, const char *data, size_t size)
{
    return ~methods[(unsigned)index % method_count](~0u, data, size);
}
