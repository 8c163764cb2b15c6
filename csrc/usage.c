/* Token totals. A line is left as soon as its type or role shows that it cannot count. */
#include "json.h"

enum {
    QUARTER_HOUR_MS = 15 * 60 * 1000, /* Every time zone begins its day on a multiple of this. */
    RECENT_RECORDS = 8,               /* How far back to look for a record to add to. */
};

/* Anything larger is no real count, cost or time. The limit keeps conversions defined and sums from overflowing. */
static const double LARGEST = 1e15;
static const uint64_t MOST_CALLS_IN_A_RECORD = 10000;

INLINE double read_amount(json *j) {
    double value = json_number(j);
    return value > 0 && value < LARGEST ? value : 0;
}

INLINE uint64_t read_count(json *j) { return (uint64_t)(int64_t)read_amount(j); }

INLINE double read_cost(json *j) {
    double total = 0;
    for (bool more = json_enter(j); more; more = json_next(j)) {
        json_name key = json_key(j);
        if (NAME_IS(key, "total")) total = read_amount(j);
        else json_skip(j);
    }
    return total;
}

INLINE void read_usage(json *j, ct_usage *call) {
    call->calls = json_peek(j) == '{';
    call->input = call->output = call->cache_read = call->cache_write = 0;
    call->cost = 0;
    for (bool more = json_enter(j); more; more = json_next(j)) {
        json_name key = json_key(j);
        if (NAME_IS(key, "input")) call->input = read_count(j);
        else if (NAME_IS(key, "output")) call->output = read_count(j);
        else if (NAME_IS(key, "cacheRead")) call->cache_read = read_count(j);
        else if (NAME_IS(key, "cacheWrite")) call->cache_write = read_count(j);
        else if (NAME_IS(key, "cost")) call->cost = read_cost(j);
        else json_skip(j);
    }
}

/* Returns whether it is an assistant's message with a usage object. If not, the cursor may be anywhere in it. */
INLINE bool read_message(json *j, ct_usage *call) {
    bool is_assistant = false;
    *call = (ct_usage){.iso_time = call->iso_time};
    for (bool more = json_enter(j); more; more = json_next(j)) {
        json_name key = json_key(j);
        if (NAME_IS(key, "role")) {
            json_name role = json_word(j);
            is_assistant = NAME_IS(role, "assistant");
            if (!is_assistant) return false;
        } else if (NAME_IS(key, "usage")) read_usage(j, call);
        else if (NAME_IS(key, "provider")) call->provider = json_quoted(j);
        else if (NAME_IS(key, "model")) call->model = json_quoted(j);
        else if (NAME_IS(key, "timestamp")) call->epoch_ms = read_amount(j);
        else json_skip(j);
    }
    return is_assistant && call->calls;
}

/* Returns whether the line counts. */
INLINE bool read_entry(json *j, ct_usage *call) {
    bool is_message = false, has_usage = false;
    call->iso_time = (ct_span){0, 0};
    for (bool more = json_enter(j); more; more = json_next(j)) {
        json_name key = json_key(j);
        if (NAME_IS(key, "type")) {
            json_name type = json_word(j);
            is_message = NAME_IS(type, "message");
            if (!is_message) return false;
        } else if (NAME_IS(key, "message")) {
            has_usage = read_message(j, call);
            if (!has_usage) return false;
        } else if (NAME_IS(key, "timestamp")) {
            call->iso_time = json_quoted(j);
        } else if (NAME_IS(key, "forkCopy") && json_peek(j) == 't') {
            return false; /* It is counted in the transcript that it was copied from. */
        } else {
            json_skip(j);
        }
    }
    return is_message && has_usage && json_ends_well(j);
}

static bool same_text(const uint8_t *buf, ct_span a, ct_span b) {
    return a.end - a.start == b.end - b.start && memcmp(buf + a.start, buf + b.start, a.end - a.start) == 0;
}

/* For a time written as "2026-07-01T04:20:00.000Z", which quarter of its hour it is in. Otherwise -1. */
static int quarter_of_hour(const uint8_t *buf, ct_span time) {
    const uint8_t *text = buf + time.start + 1;
    bool is_usual = time.end - time.start == 26 && text[13] == ':' && text[16] == ':' && text[23] == 'Z';
    return is_usual && is_digit(text[14]) && is_digit(text[15]) ? ((text[14] - '0') * 10 + text[15] - '0') / 15 : -1;
}

static bool same_quarter_hour(const uint8_t *buf, const ct_usage *a, const ct_usage *b) {
    int quarter = quarter_of_hour(buf, a->iso_time);
    if (quarter >= 0)
        return quarter == quarter_of_hour(buf, b->iso_time) &&
               memcmp(buf + a->iso_time.start, buf + b->iso_time.start, sizeof "2026-07-01T04") == 0;
    return same_text(buf, a->iso_time, b->iso_time) &&
           (int64_t)a->epoch_ms / QUARTER_HOUR_MS == (int64_t)b->epoch_ms / QUARTER_HOUR_MS;
}

/* Adds a call to a recent record or to a new one, and returns the number of records. */
static size_t add_call(const uint8_t *buf, const ct_usage *call, ct_usage *records, size_t count) {
    for (size_t back = 1; back <= count && back <= RECENT_RECORDS; back++) {
        ct_usage *record = &records[count - back];
        if (record->calls < MOST_CALLS_IN_A_RECORD && same_quarter_hour(buf, record, call) &&
            same_text(buf, record->model, call->model) && same_text(buf, record->provider, call->provider)) {
            record->calls++;
            record->input += call->input;
            record->output += call->output;
            record->cache_read += call->cache_read;
            record->cache_write += call->cache_write;
            record->cost += call->cost;
            return count;
        }
    }
    records[count] = *call;
    return count + 1;
}

size_t ct_total_usage(ct_isa isa, const uint8_t *buf, size_t len, ct_usage *out, size_t cap, size_t *consumed) {
    json_buffer buffer = ct_json_open(isa, buf, len);
    const uint8_t *at = buf;
    size_t count = 0;
    while (at != buffer.limit && count < cap) {
        ct_usage call;
        json j = json_line(&buffer, at);
        if (read_entry(&j, &call)) count = add_call(buf, &call, out, count);
        at = json_next_line(&j);
    }
    *consumed = (size_t)(at - buf);
    return count;
}
