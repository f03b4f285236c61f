/* The ICRC (Ethernet's CRC-32) and the VCRC (16 bits, polynomial 0x100B).
 *
 * Both are bit-reflected: the top bit of a remainder is its constant term. Tables take eight bytes
 * a step. Where the CPU can multiply without carries, a run is instead folded down to 16 bytes that
 * leave the same remainder, and those are reduced by Barrett's method. The VCRC counts as 32 bits
 * wide there, with its polynomial times x to the 16th. ARM has an instruction for the ICRC.
 */
#include "engine.h"

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <endian.h>
#include <sys/auxv.h>
#endif

#define MAX_MASKED (8 + IB_GRH_SIZE + 8) /* an LRH, a GRH or IP header, and UDP */

struct crc {
    uint32_t polynomial, width;
    uint32_t table[8][256];
    uint64_t fold_16[2], fold_64[2], fold_256[2];
    uint64_t narrow[2], barrett[2];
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

static void reduction_factors(struct crc *crc)
{
    uint64_t divisor = (uint64_t)crc->polynomial << 1 | 1, inverse = 0, rest = 1;
    for (int bit = 0; bit < 32; bit++)
        if (rest >> bit & 1) {
            inverse |= 1ull << bit;
            rest ^= divisor << bit;
        }
    crc->narrow[0] = (uint64_t)times_x(crc, 1u << 31, 96) << 1;
    crc->narrow[1] = (uint64_t)times_x(crc, 1u << 31, 64) << 1;
    crc->barrett[0] = inverse;
    crc->barrett[1] = divisor;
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
        reduction_factors(crc);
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
#define WIDE_STEP 256
#define PREFETCH_DISTANCE 2048 /* the CPU's own prefetcher stops at the end of each page */
#define CARRYLESS __attribute__((target("pclmul")))
#define WIDE __attribute__((target("pclmul,avx512f,vpclmulqdq")))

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

/* The remainder of 16 bytes: down to 96 bits, to 64, and then one division. */
CARRYLESS static inline uint32_t reduce(const struct crc *crc, __m128i a)
{
    __m128i narrow = load(crc->narrow), barrett = load(crc->barrett), low = _mm_cvtsi32_si128(-1);
    a = _mm_clmulepi64_si128(a, narrow, 0x00) ^ _mm_srli_si128(a, 8);
    a = _mm_clmulepi64_si128(a & low, narrow, 0x10) ^ _mm_srli_si128(a, 4);
    __m128i quotient = _mm_clmulepi64_si128(a & low, barrett, 0x00) & low;
    return (uint64_t)_mm_cvtsi128_si64(a ^ _mm_clmulepi64_si128(quotient, barrett, 0x10)) >> 32;
}

/* Each byte is loaded once, so the copy matches the CRC even if the source is changing. */
WIDE static inline __m512i take(const uint8_t *from, uint8_t *copy, size_t at)
{
    __m512i bytes = _mm512_loadu_si512(from + at);
    __asm__("" : "+v"(bytes));
    if (copy)
        _mm512_storeu_si512(copy + at, bytes);
    return bytes;
}

/* For a multiple of WIDE_STEP bytes, which also go to `copy` unless that is NULL. */
WIDE static uint32_t by_wide_folding(const struct crc *crc, uint32_t state, const uint8_t *from,
                                     size_t length, uint8_t *copy)
{
    __m512i far = _mm512_broadcast_i32x4(load(crc->fold_256));
    __m512i near = _mm512_broadcast_i32x4(load(crc->fold_64));
    __m512i a = take(from, copy, 0) ^ _mm512_maskz_set1_epi32(1, (int)state);
    __m512i b = take(from, copy, 64), c = take(from, copy, 128), d = take(from, copy, 192);
    for (size_t at = WIDE_STEP; at < length; at += WIDE_STEP) {
        for (int line = 0; copy && line < WIDE_STEP; line += 64)
            __builtin_prefetch(from + at + line + PREFETCH_DISTANCE);
        a = fold_wide(a, far, take(from, copy, at));
        b = fold_wide(b, far, take(from, copy, at + 64));
        c = fold_wide(c, far, take(from, copy, at + 128));
        d = fold_wide(d, far, take(from, copy, at + 192));
    }
    a = fold_wide(fold_wide(fold_wide(a, near, b), near, c), near, d);
    __m128i next = load(crc->fold_16), sum = _mm512_castsi512_si128(a);
    sum = fold(sum, next, _mm512_extracti32x4_epi32(a, 1));
    sum = fold(sum, next, _mm512_extracti32x4_epi32(a, 2));
    return reduce(crc, fold(sum, next, _mm512_extracti32x4_epi32(a, 3)));
}

/* For a multiple of 16 bytes. Four blocks at a time keep the multiplier busy. */
CARRYLESS static uint32_t by_folding(const struct crc *crc, uint32_t state, const uint8_t *at,
                                     size_t length)
{
    const uint8_t *end = at + length;
    __m128i far = load(crc->fold_64), near = load(crc->fold_16);
    __m128i a = load(at) ^ _mm_cvtsi32_si128((int)state);
    if (length >= 128) {
        __m128i b = load(at + 16), c = load(at + 32), d = load(at + 48);
        for (; end - at >= 128; at += 64) {
            a = fold(a, far, load(at + 64));
            b = fold(b, far, load(at + 80));
            c = fold(c, far, load(at + 96));
            d = fold(d, far, load(at + 112));
        }
        a = fold(fold(fold(a, near, b), near, c), near, d);
        at += 48;
    }
    for (at += 16; at < end; at += 16)
        a = fold(a, near, load(at));
    return reduce(crc, a);
}

#elif defined(__aarch64__)
static bool has_instruction;

__attribute__((constructor)) static void look_for_instruction(void)
{
    has_instruction = getauxval(AT_HWCAP) & HWCAP_CRC32;
}

/* The ICRC, for a multiple of 8 bytes. */
static uint32_t by_instruction(uint32_t state, const uint8_t *at, size_t length)
{
    for (uint64_t word; length; at += sizeof word, length -= sizeof word) {
        memcpy(&word, at, sizeof word);
        __asm__(".arch_extension crc\n\tcrc32x %w0, %w0, %x1" : "+r"(state) : "r"(le64toh(word)));
    }
    return state;
}
#endif

/* Continue a remainder over some bytes, which also go to `copy` unless that is NULL. */
static uint32_t update(const struct crc *crc, uint32_t state, const uint8_t *at, size_t length,
                       uint8_t *copy)
{
    size_t done = 0;
#ifdef __x86_64__
    if (length >= WIDE_STEP && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("vpclmulqdq"))
        state = by_wide_folding(crc, state, at, done = length / WIDE_STEP * WIDE_STEP, copy);
#endif
    if (!(length -= done))
        return state;
    at = copy ? memcpy(copy + done, at + done, length) : at + done;
    done = 0;
#ifdef __x86_64__
    if (length >= 16 && __builtin_cpu_supports("pclmul"))
        state = by_folding(crc, state, at, done = length / 16 * 16);
#elif defined(__aarch64__)
    if (has_instruction && crc == &crcs[IB_ICRC])
        state = by_instruction(state, at, done = length / 8 * 8);
#endif
    return by_table(crc, state, at + done, length - done);
}

uint32_t ib_crc_portable(enum ib_crc kind, uint32_t crc, const uint8_t *bytes, size_t length)
{
    uint32_t ones = UINT32_MAX >> (32 - crcs[kind].width);
    return by_table(&crcs[kind], crc ^ ones, bytes, length) ^ ones;
}

uint32_t ib_crc(enum ib_crc kind, uint32_t crc, const uint8_t *bytes, size_t length)
{
    uint32_t ones = UINT32_MAX >> (32 - crcs[kind].width);
    return update(&crcs[kind], crc ^ ones, bytes, length, NULL) ^ ones;
}

/* The remainder after the link's headers and the BTH. */
static uint32_t begin_icrc(const uint8_t *masked, size_t masked_length, const uint8_t *bth)
{
    uint8_t start[MAX_MASKED + IB_BTH_SIZE];
    memcpy(start, masked, masked_length);
    memcpy(start + masked_length, bth, IB_BTH_SIZE);
    start[masked_length + 4] = 0xff; /* switches may set the congestion bits here */
    return update(&crcs[IB_ICRC], UINT32_MAX, start, masked_length + IB_BTH_SIZE, NULL);
}

uint32_t ib_icrc(const uint8_t *masked, size_t masked_length, const uint8_t *bytes, size_t length)
{
    uint32_t state = begin_icrc(masked, masked_length, bytes);
    return ~update(&crcs[IB_ICRC], state, bytes + IB_BTH_SIZE, length - IB_BTH_SIZE, NULL);
}

uint32_t ib_icrc_gather(const uint8_t *masked, size_t masked_length, const struct iovec *pieces,
                        int count, uint8_t *to)
{
    uint32_t state = begin_icrc(masked, masked_length, memcpy(to, pieces->iov_base, IB_BTH_SIZE));
    for (size_t i = 0, skip = IB_BTH_SIZE; i < (size_t)count; to += pieces[i++].iov_len, skip = 0)
        state = update(&crcs[IB_ICRC], state, (const uint8_t *)pieces[i].iov_base + skip,
                       pieces[i].iov_len - skip, to + skip);
    return ~state;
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
