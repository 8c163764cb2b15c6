/* A libFuzzer target: on any bytes, every instruction set gives what the portable code gives, and spans stay in bounds.
 * With -DREPLAY it is a program that runs the files named by its arguments, for a machine that has no libFuzzer. */
#undef NDEBUG
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "scan.h"

enum { CAP = 3 }; /* Small, so that calls often have to be resumed. */

static void check_within(ct_span inner, ct_span outer) {
    assert(!inner.end || (outer.start <= inner.start && inner.start <= inner.end && inner.end <= outer.end));
}

/* Both checks return how many bytes were read. */
static size_t check_index(ct_isa isa, const uint8_t *buf, size_t len) {
    ct_line expected[CAP], lines[CAP];
    size_t count = ct_index_lines(isa, buf, len, lines, CAP), done = 0;
    assert(count == ct_index_lines(CT_PORTABLE, buf, len, expected, CAP));
    assert(memcmp(lines, expected, count * sizeof *lines) == 0);
    for (ct_line *line = lines; line < lines + count; line++) {
        assert(line->line.start == done && memchr(buf + done, '\n', len - done) == buf + line->line.end - 1);
        check_within(line->id, line->line);
        check_within(line->parent, line->line);
        check_within(line->message, line->line);
        done = line->line.end;
    }
    assert(count == CAP || !memchr(buf + done, '\n', len - done));
    return done;
}

static size_t check_usage(ct_isa isa, const uint8_t *buf, size_t len) {
    ct_usage expected[CAP], records[CAP];
    size_t done, expected_done, count = ct_total_usage(isa, buf, len, records, CAP, &done);
    assert(count == ct_total_usage(CT_PORTABLE, buf, len, expected, CAP, &expected_done) && done == expected_done);
    assert(memcmp(records, expected, count * sizeof *records) == 0);
    for (ct_usage *record = records; record < records + count; record++) {
        check_within(record->provider, (ct_span){0, done});
        check_within(record->model, (ct_span){0, done});
        check_within(record->iso_time, (ct_span){0, done});
        assert(record->calls > 0 && record->cost >= 0 && record->cost < 1e20);
    }
    assert(done <= len && (count == CAP || !memchr(buf + done, '\n', len - done)));
    return done;
}

static void check_all(const uint8_t *buf, size_t len) {
    for (ct_isa isa = CT_PORTABLE; isa <= CT_NEON; isa++) {
        if (!ct_has_isa(isa)) continue;
        for (size_t at = 0, step = 1; step; at += step) step = check_index(isa, buf + at, len - at);
        for (size_t at = 0, step = 1; step; at += step) step = check_usage(isa, buf + at, len - at);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    check_all(data, size);

    /* Again as a finished line, in memory that ends exactly where the line does. */
    uint8_t *finished = malloc(size + 1);
    memcpy(finished, data, size);
    finished[size] = '\n';
    check_all(finished, size + 1);
    free(finished);
    return 0;
}

#ifdef REPLAY
int main(int count, char **paths) {
    static uint8_t data[1 << 20];
    for (int i = 1; i < count; i++) {
        FILE *file = fopen(paths[i], "rb");
        assert(file);
        LLVMFuzzerTestOneInput(data, fread(data, 1, sizeof data, file));
        fclose(file);
    }
    printf("Replayed %d inputs, %s NEON.\n", count - 1, ct_has_isa(CT_NEON) ? "with" : "without");
    return !ct_has_isa(CT_NEON);
}
#endif
