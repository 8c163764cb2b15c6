/* A cursor over one line of JSON, which checks the grammar of all that it passes.
 *
 * Every line ends in a newline, which no token can contain, so reading byte by byte needs no bounds check. After a
 * fault `failed` stays set, the cursor stays within the line, and loops over members end. */
#ifndef CT_JSON_H
#define CT_JSON_H

#include <string.h>

#include "strings_simd.h"

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define EACH_BYTE UINT64_C(0x0101010101010101)

enum { LONGEST_NAME = 24 };

/* What all the lines of a buffer share. */
typedef struct {
    const uint8_t *start, *limit; /* `limit` is just past the last newline. */
    string_end_fn string_end;
    uint32_t flags;                  /* CT_IRREGULAR and CT_DEEP, for what cursors have passed. */
    uint8_t unescaped[LONGEST_NAME]; /* Holds the latest name that was written with escapes. */
} json_buffer;

typedef struct {
    const uint8_t *at;
    json_buffer *buffer;
    bool failed;
} json;

/* A key, or a string that is compared with known words. Valid until the next one is read. */
typedef struct { const uint8_t *bytes; size_t len; } json_name;

#define NAME_IS(name, word) ((name).len == sizeof(word) - 1 && memcmp((name).bytes, word, sizeof(word) - 1) == 0)

json_buffer ct_json_open(ct_isa isa, const uint8_t *buf, size_t len);
json_name ct_json_unescape(json_buffer *buffer, json_name written);
/* These return the end of what begins at `at`, or NULL. */
const uint8_t *ct_json_container_end(json_buffer *buffer, const uint8_t *at);
const uint8_t *ct_json_word_end(json_buffer *buffer, const uint8_t *at);
/* The value of a number whose grammar has been checked, to within a few units in the last place. */
double ct_json_number_value(const uint8_t *at);

INLINE bool is_digit(uint8_t byte) { return byte >= '0' && byte <= '9'; }

/* Passes any spaces and returns the byte after them. */
INLINE uint8_t json_peek(json *j) {
    if (LIKELY(*j->at > ' ')) return *j->at;
    while (*j->at == ' ' || *j->at == '\t' || *j->at == '\r') j->at++;
    return *j->at;
}

INLINE bool json_take(json *j, uint8_t byte) {
    if (!LIKELY(*j->at == byte) && json_peek(j) != byte) return false;
    j->at++;
    return true;
}

INLINE void json_expect(json *j, uint8_t byte) {
    if (!json_take(j, byte)) j->failed = true;
}

INLINE void json_move_to(json *j, const uint8_t *end) {
    if (LIKELY(end)) j->at = end;
    else j->failed = true;
}

/* A cursor at the start of a line, past any byte order mark. */
INLINE json json_line(json_buffer *buffer, const uint8_t *at) {
    if (at[0] == 0xEF && at[1] == 0xBB && at[2] == 0xBF) at += 3;
    return (json){.at = at, .buffer = buffer};
}

INLINE bool json_ends_well(json *j) { return !j->failed && json_peek(j) == '\n'; }

INLINE const uint8_t *json_next_line(const json *j) {
    if (*j->at == '\n') return j->at + 1;
    return (const uint8_t *)memchr(j->at, '\n', (size_t)(j->buffer->limit - j->at)) + 1;
}

INLINE ct_span json_span(const json *j, const uint8_t *start, const uint8_t *end) {
    return (ct_span){(uint64_t)(start - j->buffer->start), (uint64_t)(end - j->buffer->start)};
}

/* The first of them is the lowest. */
INLINE uint64_t eight_bytes(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word;
}

/* Of eight bytes, the first that is a quote, a backslash or a control character is the lowest with a bit set. */
INLINE uint64_t special_bytes(const uint8_t *at) {
    uint64_t word = eight_bytes(at);
    /* Flipping bit 1 puts the quote just above the control characters, so that one comparison finds them all. */
    uint64_t quote_or_control = (word ^ EACH_BYTE * 2) - EACH_BYTE * 0x21;
    uint64_t backslash = (word ^ EACH_BYTE * '\\') - EACH_BYTE;
    return (quote_or_control | backslash) & ~word & EACH_BYTE * 0x80;
}

/* Reads a string. Most are keys and short words, which are over before a vector would have been classified. */
INLINE json_name json_string(json *j, bool unescape) {
    if (!json_take(j, '"')) return j->failed = true, (json_name){j->at, 0};
    const uint8_t *start = j->at;
    if (LIKELY(j->buffer->limit - start >= 16)) {
        for (int word = 0; word < 16; word += 8) {
            uint64_t special = special_bytes(start + word);
            if (!special) continue;
            size_t len = (size_t)word + (unsigned)__builtin_ctzll(special) / 8;
            if (!LIKELY(start[len] == '"')) break;
            j->at = start + len + 1;
            return (json_name){start, len};
        }
    }
    const uint8_t *quote = j->buffer->string_end(start, j->buffer->limit, &j->buffer->flags);
    if (!quote) return j->failed = true, (json_name){start, 0};
    j->at = quote + 1;
    json_name written = {start, (size_t)(quote - start)};
    return unescape ? ct_json_unescape(j->buffer, written) : written;
}

/* Passes one digit or more, eight at a time: the lengths of costs vary too much for a loop to be predicted. */
INLINE void json_digits(json *j) {
    if (!is_digit(*j->at)) j->failed = true;
    for (; j->buffer->limit - j->at >= 8; j->at += 8) {
        uint64_t values = eight_bytes(j->at) ^ EACH_BYTE * '0';
        uint64_t above_nine = ((values + EACH_BYTE * (0x80 - 10)) | values) & EACH_BYTE * 0x80;
        if (above_nine) {
            j->at += (unsigned)__builtin_ctzll(above_nine) / 8;
            return;
        }
    }
    while (is_digit(*j->at)) j->at++;
}

/* Passes a number, and returns false without moving if something else is next. */
INLINE bool json_skip_number(json *j) {
    const uint8_t *first_digit = j->at + (*j->at == '-');
    if (!is_digit(*first_digit)) return false;
    j->at = first_digit;
    if (*j->at == '0') j->at++;
    else json_digits(j);
    if (*j->at == '.') j->at++, json_digits(j);
    if ((*j->at | 0x20) == 'e') {
        j->at += j->at[1] == '+' || j->at[1] == '-' ? 2 : 1;
        json_digits(j);
    }
    return true;
}

INLINE void json_skip_scalar(json *j) {
    if (*j->at == '"') json_string(j, false);
    else if (!json_skip_number(j)) json_move_to(j, ct_json_word_end(j->buffer, j->at));
}

INLINE void json_skip(json *j) {
    uint8_t first = json_peek(j);
    if (first == '{' || first == '[') json_move_to(j, ct_json_container_end(j->buffer, j->at));
    else json_skip_scalar(j);
}

/* Each of the readers below passes one value of any type, and gives nothing for a type that is not its own. */

INLINE json_name json_word(json *j) {
    if (json_peek(j) == '"') return json_string(j, true);
    json_skip(j);
    return (json_name){j->at, 0};
}

/* A string as it is written, with its quotes. */
INLINE ct_span json_quoted(json *j) {
    bool is_string = json_peek(j) == '"';
    const uint8_t *start = j->at;
    json_skip(j);
    return is_string && !j->failed ? json_span(j, start, j->at) : (ct_span){0, 0};
}

INLINE double json_number(json *j) {
    json_peek(j);
    const uint8_t *start = j->at;
    uint64_t whole = 0;
    size_t digits = 0;
    for (; is_digit(start[digits]); digits++) whole = whole * 10 + (start[digits] - '0');
    bool is_plain = digits && digits < 16 && (start[digits] == ',' || start[digits] == '}');
    if (LIKELY(is_plain && (*start != '0' || digits == 1))) return j->at += digits, (double)(int64_t)whole;

    if (json_skip_number(j)) return j->failed ? 0 : ct_json_number_value(start);
    json_skip(j);
    return 0;
}

/* An object is read as `for (bool more = json_enter(j); more; more = json_next(j))`, with `json_key` and a value. */
INLINE bool json_enter(json *j) {
    if (json_take(j, '{')) return !json_take(j, '}');
    json_skip(j);
    return false;
}

INLINE json_name json_key(json *j) {
    json_name key = json_string(j, true);
    json_expect(j, ':');
    return key;
}

INLINE bool json_next(json *j) {
    if (json_take(j, ',')) return !j->failed;
    json_expect(j, '}');
    return false;
}

#endif
