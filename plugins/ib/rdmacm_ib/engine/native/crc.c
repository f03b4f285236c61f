/* The ICRC (Ethernet's CRC-32) and the VCRC (16 bits, polynomial 0x100B).
 *
 * Both are bit-reflected: the top bit of a remainder is its constant term. Tables take eight bytes
 * a step. Where the CPU can multiply without carries, long runs are first folded down to 16 bytes
 * that leave the same remainder.
 */
#include "engine.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

struct crc {
    uint32_t polynomial, width;
    uint32_t table[8][256];
    uint64_t fold_16[2], fold_64[2], fold_256[2];
};

static struct crc crcs[] = {
    [IB_ICRC] = {.polynomial = 0xedb88320, .width = 32},
    [IB_VCRC] = {.polynomial = 0xd008, .width = 16},
};

/* rewinds[n] is x to the power of -32 n, which takes an ICRC remainder n words back. */
static uint32_t rewinds[(IB_GRH_SIZE + 8 + IB_MAX_PACKET) / 4 + 1];

static uint32_t times_x(const struct crc *crc, uint32_t value, unsigned power)
{
    while (power--)
        value = value >> 1 ^ (-(value & 1) & crc->polynomial);
    return value;
}

/* The factors that move a block's two halves on by `bytes`. A reflected product gains an x. */
static void fold_factors(const struct crc *crc, unsigned bytes, uint64_t factors[2])
{
    uint32_t one = 1u << (crc->width - 1);
    factors[0] = (uint64_t)times_x(crc, one, 8 * bytes + 63) << (64 - crc->width);
    factors[1] = (uint64_t)times_x(crc, one, 8 * bytes - 1) << (64 - crc->width);
}

__attribute__((constructor)) static void make_tables(void)
{
    for (struct crc *crc = crcs; crc < crcs + 2; crc++) {
        for (unsigned byte = 0; byte < 256; byte++)
            for (uint32_t slice = 0, value = byte; slice < 8; slice++)
                crc->table[slice][byte] = value = times_x(crc, value, 8);
        fold_factors(crc, 16, crc->fold_16);
        fold_factors(crc, 64, crc->fold_64);
        fold_factors(crc, 256, crc->fold_256);
    }
    uint32_t value = 1u << 31;
    for (size_t words = 0; words < sizeof rewinds / sizeof *rewinds; words++) {
        rewinds[words] = value;
        for (int bit = 0; bit < 32; bit++)
            value = value >> 31 ? (value ^ crcs[IB_ICRC].polynomial) << 1 | 1 : value << 1;
    }
}

static uint32_t by_table(const struct crc *crc, uint32_t state, const uint8_t *at, size_t length)
{
    const uint32_t (*table)[256] = crc->table;
    for (; length >= 8; at += 8, length -= 8)
        state = table[7][(state ^ at[0]) & 0xff] ^ table[6][(state >> 8 ^ at[1]) & 0xff] ^
                table[5][(state >> 16 ^ at[2]) & 0xff] ^ table[4][state >> 24 ^ at[3]] ^
                table[3][at[4]] ^ table[2][at[5]] ^ table[1][at[6]] ^ table[0][at[7]];
    while (length--)
        state = table[0][(state ^ *at++) & 0xff] ^ state >> 8;
    return state;
}

#ifdef __x86_64__
#define CARRYLESS __attribute__((target("pclmul")))
#define WIDE __attribute__((target("avx512f,vpclmulqdq")))

static inline __m128i load(const void *from)
{
    return _mm_loadu_si128(from);
}

CARRYLESS static inline __m128i fold(__m128i block, __m128i factors, __m128i onto)
{
    return _mm_clmulepi64_si128(block, factors, 0x00) ^ _mm_clmulepi64_si128(block, factors, 0x11) ^
           onto;
}

WIDE static inline __m512i fold_wide(__m512i blocks, __m512i factors, __m512i onto)
{
    return _mm512_clmulepi64_epi128(blocks, factors, 0x00) ^
           _mm512_clmulepi64_epi128(blocks, factors, 0x11) ^ onto;
}

/* Fold a multiple of 256 bytes down to 64. */
WIDE static void shorten(const struct crc *crc, uint32_t state, const uint8_t *at, size_t length,
                         uint8_t *folded)
{
    const uint8_t *end = at + length;
    __m512i far = _mm512_broadcast_i32x4(load(crc->fold_256));
    __m512i near = _mm512_broadcast_i32x4(load(crc->fold_64));
    __m512i a = _mm512_loadu_si512(at) ^ _mm512_maskz_set1_epi32(1, (int)state);
    __m512i b = _mm512_loadu_si512(at + 64), c = _mm512_loadu_si512(at + 128);
    __m512i d = _mm512_loadu_si512(at + 192);
    for (at += 256; at < end; at += 256) {
        a = fold_wide(a, far, _mm512_loadu_si512(at));
        b = fold_wide(b, far, _mm512_loadu_si512(at + 64));
        c = fold_wide(c, far, _mm512_loadu_si512(at + 128));
        d = fold_wide(d, far, _mm512_loadu_si512(at + 192));
    }
    _mm512_storeu_si512(folded, fold_wide(fold_wide(fold_wide(a, near, b), near, c), near, d));
}

/* For 64 bytes or more. Four blocks at a time keep the multiplier busy. */
CARRYLESS static uint32_t by_folding(const struct crc *crc, uint32_t state, const uint8_t *at,
                                     size_t length)
{
    const uint8_t *end = at + length, *first = at;
    uint8_t folded[64];
    size_t taken = 64;
    if (length >= 512 && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("vpclmulqdq")) {
        shorten(crc, state, at, taken = length / 256 * 256, folded);
        first = folded;
        state = 0;
    }
    __m128i far = load(crc->fold_64), near = load(crc->fold_16);
    __m128i a = load(first) ^ _mm_cvtsi32_si128((int)state);
    __m128i b = load(first + 16), c = load(first + 32), d = load(first + 48);
    for (at += taken; end - at >= 64; at += 64) {
        a = fold(a, far, load(at));
        b = fold(b, far, load(at + 16));
        c = fold(c, far, load(at + 32));
        d = fold(d, far, load(at + 48));
    }
    a = fold(fold(fold(a, near, b), near, c), near, d);
    for (; end - at >= 16; at += 16)
        a = fold(a, near, load(at));
    return by_table(crc, by_table(crc, 0, (const uint8_t *)&a, 16), at, end - at);
}
#endif

uint32_t ib_crc_portable(enum ib_crc kind, uint32_t crc, const uint8_t *bytes, size_t length)
{
    uint32_t ones = UINT32_MAX >> (32 - crcs[kind].width);
    return by_table(&crcs[kind], crc ^ ones, bytes, length) ^ ones;
}

uint32_t ib_crc(enum ib_crc kind, uint32_t crc, const uint8_t *bytes, size_t length)
{
#ifdef __x86_64__
    uint32_t ones = UINT32_MAX >> (32 - crcs[kind].width);
    if (length >= 64 && __builtin_cpu_supports("pclmul"))
        return by_folding(&crcs[kind], crc ^ ones, bytes, length) ^ ones;
#endif
    return ib_crc_portable(kind, crc, bytes, length);
}

uint32_t ib_icrc(const uint8_t *masked, size_t masked_length, const uint8_t *bytes, size_t length)
{
    /* Switches may set the congestion bits in the BTH's fifth byte. */
    uint8_t start[8];
    memcpy(start, bytes, sizeof start);
    start[4] = 0xff;
    uint32_t crc = ib_crc(IB_ICRC, ib_crc(IB_ICRC, 0, masked, masked_length), start, sizeof start);
    return ib_crc(IB_ICRC, crc, bytes + sizeof start, length - sizeof start);
}

uint32_t ib_icrc_solve(uint32_t difference, size_t distance)
{
    uint32_t product = 0;
    for (uint32_t factor = rewinds[distance / 4]; factor; factor <<= 1) {
        product ^= -(factor >> 31) & difference;
        difference = times_x(&crcs[IB_ICRC], difference, 1);
    }
    return product;
}
