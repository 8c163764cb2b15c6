/* The parts of the JSON cursor that are too rare or too large to be inlined. */
#include "json.h"

enum {
    DEEP = 128,        /* Leaves a recursive reader most of Python's stack. */
    MAX_DEPTH = 65536, /* A line that is nested deeper counts as damaged. */
};

json_buffer ct_json_open(ct_isa isa, const uint8_t *buf, size_t len) {
    while (len && buf[len - 1] != '\n') len--;
    return (json_buffer){.start = buf, .limit = len ? buf + len : buf, .string_end = ct_string_end_for(isa)};
}

/* Names are only compared with short words of letters, so one that cannot be such a word comes back as it was. */
json_name ct_json_unescape(json_buffer *buffer, json_name written) {
    size_t len = 0;
    for (const uint8_t *at = written.bytes; at < written.bytes + written.len; len++) {
        int unit = *at++;
        if (unit == '\\') {
            if (*at != 'u') return written;
            unit = hex4(at + 1);
            at += 5;
        }
        if (len == LONGEST_NAME || unit > 0x7F) return written;
        buffer->unescaped[len] = (uint8_t)unit;
    }
    return (json_name){buffer->unescaped, len};
}

static const uint8_t *after(const uint8_t *at, const char *word) {
    for (; *word; word++, at++)
        if (*at != *word) return NULL;
    return at;
}

const uint8_t *ct_json_word_end(json_buffer *buffer, const uint8_t *at) {
    if (*at == 't') return after(at, "true");
    if (*at == 'f') return after(at, "false");
    if (*at == 'n') return after(at, "null");
    buffer->flags |= CT_IRREGULAR; /* These are not JSON, but Python writes them. */
    return *at == 'N' ? after(at, "NaN") : after(at + (*at == '-'), "Infinity");
}

const uint8_t *ct_json_container_end(json_buffer *buffer, const uint8_t *at) {
    json cursor = {.at = at, .buffer = buffer}, *j = &cursor;
    uint64_t outer[MAX_DEPTH / 64]; /* Earlier values of `objects`, one for every 64 levels. */
    uint64_t objects = 0;           /* A bit for each open container, the innermost lowest: 1 for an object. */
    size_t depth = 0;

    while (!j->failed) {
        if (objects & 1) json_string(j, false), json_expect(j, ':');

        uint8_t first = json_peek(j);
        if (first == '{' || first == '[') {
            j->at++;
            if (!json_take(j, first == '{' ? '}' : ']')) {
                if (depth % 64 == 0) {
                    if (depth == MAX_DEPTH) return NULL;
                    if (depth >= DEEP) buffer->flags |= CT_DEEP;
                    outer[depth / 64] = objects;
                }
                objects = objects << 1 | (first == '{');
                depth++;
                continue;
            }
        } else {
            json_skip_scalar(j);
        }

        while (depth && !json_take(j, ',')) {
            if (!json_take(j, objects & 1 ? '}' : ']')) return NULL;
            depth--;
            objects = depth % 64 ? objects >> 1 : outer[depth / 64];
        }
        if (!depth) break;
    }
    return j->failed ? NULL : j->at;
}

/* strtod is exact, but slow and swayed by the locale. */
double ct_json_number_value(const uint8_t *at) {
    const uint64_t full = 100000000000000000; /* Further digits are beyond a double's precision. */
    bool negative = *at == '-';
    uint64_t digits = 0;
    int64_t exponent = 0;

    for (at += negative; is_digit(*at); at++) {
        if (digits < full) digits = digits * 10 + (*at - '0');
        else exponent++;
    }
    if (*at == '.')
        for (at++; is_digit(*at); at++)
            if (digits < full) digits = digits * 10 + (*at - '0'), exponent--;
    if ((*at | 0x20) == 'e') {
        int64_t written = 0, sign = at[1] == '-' ? -1 : 1;
        for (at += is_digit(at[1]) ? 1 : 2; is_digit(*at); at++)
            if (written < INT32_MAX) written = written * 10 + (*at - '0');
        exponent += sign * written;
    }

    double scale = 1, power = 10;
    for (int64_t rest = exponent < 0 ? -exponent : exponent; rest && digits; rest >>= 1, power *= power)
        if (rest & 1) scale *= power;
    double value = exponent < 0 ? (double)(int64_t)digits / scale : (double)(int64_t)digits * scale;
    return negative ? -value : value;
}
