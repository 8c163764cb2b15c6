/* The transcript scanner: lines of JSON in, fixed-size records out.
 *
 * Any bytes are valid input. Only lines that end in a newline are read. Nothing here allocates, or keeps a pointer or
 * any state, so it runs without the GIL. cffi reads this file too, without the lines that begin with `#`. */
#ifndef CT_SCAN_H
#define CT_SCAN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The slowest first. One that this machine lacks is served by the portable code. */
typedef enum { CT_PORTABLE, CT_SSE2, CT_AVX2, CT_NEON } ct_isa;

bool ct_has_isa(ct_isa isa);

/* Offsets into the caller's buffer. Both are 0 for something that is not there. */
typedef struct { uint64_t start, end; } ct_span;

typedef enum {
    CT_BLANK,
    CT_DAMAGED, /* Not JSON. The fields that came before the fault are still reported. */
    CT_UNKNOWN, /* JSON, but of no type below. */
    CT_HEADER,
    CT_LEAF,
    CT_SETTING, /* A known entry that puts nothing in the context. */
    CT_MESSAGE,
    CT_CUSTOM_MESSAGE,
    CT_BRANCH_SUMMARY,
    CT_COMPACTION
} ct_kind;

enum {
    CT_HAS_PARENT = 1, /* There is a `parentId` key, whatever its value. */
    CT_SIDE = 2,       /* `appendMode` is "side". */
    CT_ESCAPED_ID = 4, /* `id` or `parentId` has an escape in it. */
    CT_IRREGULAR = 8,  /* Holds what a strict reader may refuse: a surrogate escape, NaN, Infinity, an old role name. */
    CT_DEEP = 16       /* Nested too deeply for a recursive reader. */
};

typedef struct {
    ct_span line;       /* With its newline. */
    ct_span id, parent; /* Strings, without their quotes. */
    ct_span message;    /* The object under `message`. */
    uint32_t kind, flags;
} ct_line;

/* Describes the lines of buf[0..len) in order, `cap` at most, and returns how many. */
size_t ct_index_lines(ct_isa isa, const uint8_t *buf, size_t len, ct_line *out, size_t cap);

/* The usage of some calls to one model within one quarter of an hour. */
typedef struct {
    ct_span provider, model, iso_time; /* Strings, with their quotes. */
    double epoch_ms;                   /* The message's own time, for an entry that has no `iso_time`. */
    uint64_t calls, input, output, cache_read, cache_write;
    double cost;
} ct_usage;

/* Adds up `message.usage` of the assistant messages in buf[0..len) into `cap` records at most, and returns how many.
 * Several may be for the same model and time. `*consumed` is the offset of the first line that was not read. */
size_t ct_total_usage(ct_isa isa, const uint8_t *buf, size_t len, ct_usage *out, size_t cap, size_t *consumed);

#endif
