/* Finding the end of a JSON string, which is where most of a transcript's bytes are. */
#ifndef CT_STRINGS_SIMD_H
#define CT_STRINGS_SIMD_H

#include "scan.h"

#define INLINE static inline __attribute__((always_inline))

/* Returns the closing quote of the string that goes on at `at`, or NULL after a control character or a bad escape.
 * `at` is not in the middle of an escape. The byte before `limit` is a newline, and nothing from `limit` on is read.
 * Adds CT_IRREGULAR to `*flags` for a surrogate escape. */
typedef const uint8_t *(*string_end_fn)(const uint8_t *at, const uint8_t *limit, uint32_t *flags);

string_end_fn ct_string_end_for(ct_isa isa);

/* The value of four hex digits, or -1. Reads no further than the first byte that is not one. */
static inline int hex4(const uint8_t *at) {
    int value = 0;
    for (int i = 0; i < 4; i++) {
        int letter = at[i] | 0x20;
        if (at[i] >= '0' && at[i] <= '9') value = value * 16 + (at[i] - '0');
        else if (letter >= 'a' && letter <= 'f') value = value * 16 + (letter - 'a' + 10);
        else return -1;
    }
    return value;
}

#endif
