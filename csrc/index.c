/* What each line of a transcript is, and where it hangs in the tree. */
#include "json.h"

INLINE ct_kind kind_named(json_name type) {
    if (NAME_IS(type, "message")) return CT_MESSAGE;
    if (NAME_IS(type, "custom_message")) return CT_CUSTOM_MESSAGE;
    if (NAME_IS(type, "compaction")) return CT_COMPACTION;
    if (NAME_IS(type, "branch_summary")) return CT_BRANCH_SUMMARY;
    if (NAME_IS(type, "leaf")) return CT_LEAF;
    if (NAME_IS(type, "session")) return CT_HEADER;
    bool is_setting = NAME_IS(type, "custom") || NAME_IS(type, "model_change") || NAME_IS(type, "label") ||
                      NAME_IS(type, "thinking_level_change") || NAME_IS(type, "session_info");
    return is_setting ? CT_SETTING : CT_UNKNOWN;
}

INLINE ct_span read_id(json *j, ct_line *line) {
    ct_span quoted = json_quoted(j);
    if (!quoted.end) return quoted;
    if (memchr(j->buffer->start + quoted.start, '\\', quoted.end - quoted.start)) line->flags |= CT_ESCAPED_ID;
    return (ct_span){quoted.start + 1, quoted.end - 1};
}

INLINE ct_span read_message(json *j, ct_line *line) {
    bool is_object = json_peek(j) == '{';
    const uint8_t *start = j->at;
    for (bool more = json_enter(j); more; more = json_next(j)) {
        json_name key = json_key(j);
        if (NAME_IS(key, "role")) {
            json_name role = json_word(j);
            if (NAME_IS(role, "hookMessage")) line->flags |= CT_IRREGULAR;
        } else {
            json_skip(j);
        }
    }
    return is_object ? json_span(j, start, j->at) : (ct_span){0, 0};
}

INLINE void read_entry(json *j, ct_line *line) {
    line->kind = CT_UNKNOWN;
    for (bool more = json_enter(j); more; more = json_next(j)) {
        json_name key = json_key(j);
        if (NAME_IS(key, "type")) {
            line->kind = kind_named(json_word(j));
        } else if (NAME_IS(key, "id")) {
            line->id = read_id(j, line);
        } else if (NAME_IS(key, "parentId")) {
            line->parent = read_id(j, line);
            if (!j->failed) line->flags |= CT_HAS_PARENT;
        } else if (NAME_IS(key, "message")) {
            line->message = read_message(j, line);
        } else if (NAME_IS(key, "appendMode")) {
            json_name mode = json_word(j);
            line->flags = NAME_IS(mode, "side") ? line->flags | CT_SIDE : line->flags & ~(uint32_t)CT_SIDE;
        } else {
            json_skip(j);
        }
    }
    if (!json_ends_well(j)) line->kind = CT_DAMAGED;
}

size_t ct_index_lines(ct_isa isa, const uint8_t *buf, size_t len, ct_line *out, size_t cap) {
    json_buffer buffer = ct_json_open(isa, buf, len);
    size_t count = 0;
    for (const uint8_t *at = buf; at != buffer.limit && count < cap; count++) {
        ct_line line = {.kind = CT_BLANK};
        json j = json_line(&buffer, at);
        buffer.flags = 0;
        if (json_peek(&j) != '\n') read_entry(&j, &line);

        const uint8_t *next = json_next_line(&j);
        line.line = json_span(&j, at, next);
        line.flags |= buffer.flags;
        out[count] = line;
        at = next;
    }
    return count;
}
