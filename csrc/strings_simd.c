/* Each instruction set only turns 64 bytes into bit masks. What the masks mean is worked out once, in `string_end`. */
#include "strings_simd.h"

#include <string.h>

enum { BLOCK = 64 };

/* Bit i stands for byte i of a block. */
typedef struct { uint64_t quote, backslash, control, letter_n; } masks;

/* `at` is the byte after a backslash. */
INLINE bool is_valid_escape(const uint8_t *at, uint32_t *flags) {
    switch (*at) {
    case '"': case '\\': case '/': case 'b': case 'f': case 'n': case 'r': case 't':
        return true;
    case 'u': {
        int unit = hex4(at + 1);
        if (unit >= 0xD800 && unit <= 0xDFFF) *flags |= CT_IRREGULAR;
        return unit >= 0;
    }
    default:
        return false;
    }
}

/* The bytes that follow an odd number of backslashes. `*carry` is 1 if the first byte of the next block does.
 * The subtraction ripples through each run of backslashes and leaves a pattern that depends on whether the run began
 * on an odd or an even bit, so no run needs a loop. The method is simdjson's. */
INLINE uint64_t escaped_bytes(uint64_t backslash, uint64_t *carry) {
    const uint64_t odd_bits = 0xAAAAAAAAAAAAAAAA;
    uint64_t may_escape = backslash & ~*carry;
    uint64_t escapes_and_ends = (((may_escape << 1) | odd_bits) - may_escape) ^ odd_bits;
    uint64_t escaped = escapes_and_ends ^ (backslash | *carry);
    *carry = (escapes_and_ends & backslash) >> 63;
    return escaped;
}

INLINE const uint8_t *string_end(masks classify(const uint8_t *), const uint8_t *at, const uint8_t *limit,
                                 uint32_t *flags) {
    uint8_t last_block[BLOCK];
    /* The newline before `limit` is a control character, so the loop ends there at the latest. */
    for (uint64_t carry = 0;; at += BLOCK) {
        const uint8_t *block = at;
        if (limit - at < BLOCK) block = memcpy(memset(last_block, 0, BLOCK), at, (size_t)(limit - at));

        masks found = classify(block);
        uint64_t escaped = escaped_bytes(found.backslash, &carry);
        uint64_t stops = (found.quote & ~escaped) | found.control;
        uint64_t through_first_stop = stops ^ (stops - 1);

        uint64_t rare_escapes = escaped & through_first_stop & ~(found.quote | found.backslash | found.letter_n);
        for (; rare_escapes; rare_escapes &= rare_escapes - 1)
            if (!is_valid_escape(at + __builtin_ctzll(rare_escapes), flags)) return NULL;

        if (stops) return stops & through_first_stop & found.control ? NULL : at + __builtin_ctzll(stops);
    }
}

static const uint8_t *string_end_portable(const uint8_t *at, const uint8_t *limit, uint32_t *flags) {
    (void)limit;
    for (; *at != '"'; at++)
        if (*at < ' ' || (*at == '\\' && !is_valid_escape(++at, flags))) return NULL;
    return at;
}

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,bmi")))

INLINE uint64_t equal_sse2(__m128i bytes, __m128i others) {
    return (uint16_t)_mm_movemask_epi8(_mm_cmpeq_epi8(bytes, others));
}

INLINE masks classify_sse2(const uint8_t *block) {
    masks found = {0};
#pragma GCC unroll 4
    for (int i = 0; i < BLOCK; i += 16) {
        __m128i bytes = _mm_loadu_si128((const void *)(block + i));
        found.quote |= equal_sse2(bytes, _mm_set1_epi8('"')) << i;
        found.backslash |= equal_sse2(bytes, _mm_set1_epi8('\\')) << i;
        found.control |= equal_sse2(bytes, _mm_min_epu8(bytes, _mm_set1_epi8(0x1F))) << i;
        found.letter_n |= equal_sse2(bytes, _mm_set1_epi8('n')) << i;
    }
    return found;
}

static const uint8_t *string_end_sse2(const uint8_t *at, const uint8_t *limit, uint32_t *flags) {
    return string_end(classify_sse2, at, limit, flags);
}

AVX2 INLINE uint64_t equal_avx2(__m256i bytes, __m256i others) {
    return (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, others));
}

AVX2 INLINE masks classify_avx2(const uint8_t *block) {
    masks found = {0};
#pragma GCC unroll 2
    for (int i = 0; i < BLOCK; i += 32) {
        __m256i bytes = _mm256_loadu_si256((const void *)(block + i));
        found.quote |= equal_avx2(bytes, _mm256_set1_epi8('"')) << i;
        found.backslash |= equal_avx2(bytes, _mm256_set1_epi8('\\')) << i;
        found.control |= equal_avx2(bytes, _mm256_min_epu8(bytes, _mm256_set1_epi8(0x1F))) << i;
        found.letter_n |= equal_avx2(bytes, _mm256_set1_epi8('n')) << i;
    }
    return found;
}

AVX2 static const uint8_t *string_end_avx2(const uint8_t *at, const uint8_t *limit, uint32_t *flags) {
    return string_end(classify_avx2, at, limit, flags);
}

#elif defined(__AARCH64EL__)
#include <arm_neon.h>

/* NEON has no instruction that gathers one bit a byte. Each match keeps its own bit, and neighbours are added up. */
INLINE uint64_t between_neon(const uint8_t *block, uint8_t low, uint8_t high) {
    const uint8x16_t own_bit = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    uint8x16_t bits[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        uint8x16_t above_low = vsubq_u8(vld1q_u8(block + 16 * i), vdupq_n_u8(low));
        bits[i] = vandq_u8(vcleq_u8(above_low, vdupq_n_u8((uint8_t)(high - low))), own_bit);
    }
    uint8x16_t sums = vpaddq_u8(vpaddq_u8(bits[0], bits[1]), vpaddq_u8(bits[2], bits[3]));
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}

INLINE masks classify_neon(const uint8_t *block) {
    return (masks){
        .quote = between_neon(block, '"', '"'),
        .backslash = between_neon(block, '\\', '\\'),
        .control = between_neon(block, 0, 0x1F),
        .letter_n = between_neon(block, 'n', 'n'),
    };
}

static const uint8_t *string_end_neon(const uint8_t *at, const uint8_t *limit, uint32_t *flags) {
    return string_end(classify_neon, at, limit, flags);
}
#endif

string_end_fn ct_string_end_for(ct_isa isa) {
#if defined(__x86_64__)
    if (isa == CT_AVX2 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi")) return string_end_avx2;
    if (isa == CT_SSE2) return string_end_sse2;
#elif defined(__AARCH64EL__)
    if (isa == CT_NEON) return string_end_neon;
#endif
    (void)isa;
    return string_end_portable;
}

bool ct_has_isa(ct_isa isa) { return isa == CT_PORTABLE || ct_string_end_for(isa) != string_end_portable; }
