"""Random transcripts, and plain forward readers on `json` that the scanner and the tail scan are held to."""

import json
import math
from collections import Counter
from datetime import datetime

from clawtrio.transcript.source import BytesSource

TIME = "2026-07-01T04:00:00.000Z"
HEADER = {"type": "session", "version": 3, "id": "session", "timestamp": TIME, "cwd": "."}
SETTINGS = ("custom", "model_change", "thinking_level_change", "label", "session_info")
KNOWN_TYPES = ("message", "custom_message", "compaction", "branch_summary", *SETTINGS)
COUNTS = ("input", "output", "cacheRead", "cacheWrite")
NOT_JSON = object()


def jsonl(*lines):
    """Dictionaries are encoded, and bytes are taken as they are."""
    return b"".join((line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n" for line in lines)


def source_of(*lines):
    return BytesSource(jsonl(HEADER, *lines))


def entry(kind, entry_id, parent_id, **fields):
    return {"type": kind, "id": entry_id, "parentId": parent_id, "timestamp": TIME, **fields}


def said(entry_id, parent_id, text=None, **fields):
    message = {"role": "user", "content": entry_id if text is None else text, "timestamp": 1}
    return entry("message", entry_id, parent_id, message=message, **fields)


def reply(tokens=1, *, model="m", time=TIME, text="hello"):
    usage = {"input": tokens, "output": 2, "cacheRead": 3, "cacheWrite": 4, "cost": {"total": 0.5}}
    message = {"role": "assistant", "content": [{"type": "text", "text": text}], "provider": "p", "model": model}
    return entry("message", "reply", None, message=message | {"usage": usage}, timestamp=time)


class CountingSource(BytesSource):
    bytes_read = 0

    def read(self, offset, length):
        self.bytes_read += length
        return super().read(offset, length)


# Random lines

PIECES = ('"', "\\", "\\" * 7, "\n", "\t", "/", "n", "u", "é", "記", "🦞", "\u2028", "\ud83d", "\0", "}", "]", "word ")
PIECES += ("plain text that goes on for a while ", '"usage":{"input":9}', '{"role":"assistant"}')


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.choice((0, 1, 3, 10, 40))))


def random_value(rng, depth=3):
    match rng.randrange(8 if depth else 5):
        case 0 | 1:
            return random_text(rng)
        case 2:
            return rng.choice((0, -3, 17, 2.5, 1e-7, 3e2, 10**30, 1e300, math.nan, -math.inf))
        case 3 | 4:
            return rng.choice((None, True, False, [], {}))
        case 5:
            return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
        case 6:
            return {random_text(rng): random_value(rng, depth - 1) for _ in range(rng.randrange(4))}
    return {"type": "message", "id": "inner", "role": "assistant", "usage": {"input": 1000}}


def random_entry(rng):
    def mostly(fields):
        chances = ((key, value, rng.random()) for key, value in fields.items())
        return {key: value if luck > 0.06 else random_value(rng, 1) for key, value, luck in chances if luck > 0.03}

    usage = {name: rng.randrange(10 ** rng.randrange(1, 9)) for name in COUNTS}
    usage["cost"] = mostly({"input": 7, "total": rng.random() * 10 ** rng.randrange(-8, 3)})
    message = {
        "role": rng.choice(("assistant",) * 5 + ("user", "toolResult", "assistants")),
        "content": [{"type": "text", "text": random_text(rng)}, {"type": "toolCall", "arguments": random_value(rng)}],
        "provider": rng.choice(("p", "q")),
        "model": rng.choice(("m", "vendor/a-model-with-a-long-name", 'é"')),
        "usage": mostly(usage),
        "timestamp": rng.randrange(1_780_000_000_000, 1_780_200_000_000),
    }
    time = f"2026-07-0{rng.randint(1, 2)}T{rng.choice((0, 18, 23)):02}:{rng.randrange(60):02}:00"
    fields = {
        "type": rng.choice(("message",) * 20 + KNOWN_TYPES + ("leaf", "session", "messages")),
        "id": rng.choice(("a1b2c3d4", "0b9c6f0e-5d53-4f0c-9a57-8a3b6c1d2e4f", "é/")),
        "parentId": rng.choice((None, "ffffffff")),
        "timestamp": time + rng.choice((".000Z", ".000Z", "Z", "+05:45")),
        "message": mostly(message),
        "usage": {"input": 5},
    }
    return mostly(fields)


def written_oddly(rng, value):
    """JSON with shuffled keys, spaces and needless escapes."""

    def padded(text):
        return "".join((rng.choice(("", "", "", " ", "\t", " \r ")), text, rng.choice(("", "", "", " "))))

    if isinstance(value, dict):
        pairs = rng.sample(list(value.items()), len(value))
        members = (f"{written_oddly(rng, key)}:{written_oddly(rng, item)}" for key, item in pairs)
        return padded("{" + padded(",".join(members)) + "}")
    if isinstance(value, list):
        return padded("[" + padded(",".join(written_oddly(rng, item) for item in value)) + "]")
    if isinstance(value, str) and rng.random() < 0.1:
        escaped = (f"\\u{ord(c):04X}" if c < "\x80" and rng.random() < 0.4 else json.dumps(c)[1:-1] for c in value)
        return padded('"' + "".join(escaped).replace("/", "\\/") + '"')
    return padded(json.dumps(value, ensure_ascii=rng.random() < 0.5))


def random_lines(rng, count):
    """Without their newlines. About a third are torn, glued to the next, or have a wrong byte."""

    def whole():
        value = random_entry(rng)
        compact = rng.random() < 0.5
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":")) if compact else written_oddly(rng, value)
        return text.encode("utf-8", "backslashreplace")

    for _ in range(count):
        line = whole()
        cut = rng.randrange(len(line))
        match rng.randrange(12):
            case 0:
                line = line[:cut]
            case 1:
                line = line[: rng.choice((cut, None))] + whole()
            case 2 | 3:
                line = line[:cut] + bytes([rng.choice(b'"\\{}[],:0-.eE \t\0\xff')]) + line[cut + rng.randrange(2) :]
        yield line


def random_tree(rng, count, *, tangled=False):
    """Entries of every type. If `tangled`, some name a later entry or one that does not exist."""
    entries = []

    def some_id():
        if tangled and rng.random() < 0.15:
            return f"e{rng.randrange(count + 3)}"
        return rng.choice(entries[-6:])["id"] if entries and rng.random() < 0.95 else None

    for number in range(count):
        name, parent = f"e{number}", entries[-1]["id"] if entries and rng.random() < 0.7 else some_id()
        match rng.randrange(16):
            case 0 | 1:
                new = entry("leaf", name, parent, targetId=some_id())
                new |= {"appendParentId": some_id(), "appendMode": "side"} if rng.random() < 0.5 else {}
            case 2:
                new = entry("from_the_future", name, parent)
            case 3:
                new = entry("compaction", name, parent, summary=name, tokensBefore=9)
                new["firstKeptEntryId"] = some_id() or name
            case 4:
                new = entry(rng.choice(SETTINGS), name, parent)
            case 5:
                new = entry("branch_summary", name, parent, fromId="root", summary=rng.choice((name, "")))
            case 6:
                new = entry("custom_message", name, parent, customType="note", content=name, display=True)
            case _:
                new = said(name, parent, name * rng.choice((1, 1, 1, 2000)))
        if new["type"] in KNOWN_TYPES and rng.random() < 0.1:
            new["appendMode"] = "side"
        if new["type"] in KNOWN_TYPES and rng.random() < 0.05:
            del new["parentId"]
        entries.append(new)
    return entries


# The oracles


def parse(line):
    try:
        return json.loads(line.decode("utf-8-sig", "replace"))
    except ValueError:
        return NOT_JSON


def mended(text):
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def expected_usage(data):
    """Counters by (local day, provider/model)."""

    def amount(value):
        return value if type(value) in (int, float) and 0 < value < 1e15 else 0

    def field(value, name, kind):
        return value[name] if isinstance(value, dict) and isinstance(value.get(name), kind) else None

    totals = {}
    for line in map(parse, data.split(b"\n")):
        message = field(line, "message", dict)
        usage = field(message, "usage", dict)
        if usage is None or line.get("type") != "message" or message.get("role") != "assistant":
            continue
        try:
            time = datetime.fromisoformat(line.get("timestamp"))
            seconds = time.timestamp() if time.tzinfo else (time - datetime(1970, 1, 1)).total_seconds()
        except (TypeError, ValueError):
            seconds = amount(message.get("timestamp")) / 1000
        day = datetime.fromtimestamp(seconds).date().isoformat() if seconds >= 900 else "unknown"
        model = "/".join(mended(field(message, name, str) or "unknown") for name in ("provider", "model"))
        counts = {name: int(amount(usage.get(name))) for name in COUNTS}
        cost = amount(field(usage.get("cost"), "total", int | float))
        totals.setdefault((day, model), Counter()).update(counts, cost=cost, calls=1)
    return totals


class ForwardReader:
    """The rules of the format as they are stated: from the first line to the last, with a leaf and a cursor."""

    def __init__(self, entries):
        self.entries, self.parents, self.stands_for = {}, {}, {}
        self.leaf = self.cursor = None
        for line in entries:
            if line["type"] in KNOWN_TYPES:
                self._add_known(line)
            elif line["type"] == "leaf" and self._names_what_was_seen(line):
                self.leaf = self.stands_for[line["id"]] = line["targetId"]
                self.cursor = line.get("appendParentId", self.leaf)
            elif line["type"] != "session":
                self.stands_for[line["id"]] = line["parentId"]
                self.cursor = self.cursor if line["type"] == "leaf" else line["id"]

    def _add_known(self, line):
        is_side = line.get("appendMode") == "side"
        follows_leaf = "parentId" not in line or (not is_side and line["parentId"] == self.cursor)
        self.entries[line["id"]], self.parents[line["id"]] = line, self.leaf if follows_leaf else line["parentId"]
        self.cursor = line["id"]
        self.leaf = self.leaf if is_side else line["id"]

    def _names_what_was_seen(self, marker):
        named = (marker["targetId"], marker.get("appendParentId"))
        return all(name is None or name in self.entries or name in self.stands_for for name in named)

    def resolve(self, name):
        for _ in range(len(self.stands_for)):
            name = self.stands_for.get(name, name)
        return name if name in self.entries else None

    def path(self, at=None):
        names, name = [], self.resolve(at or self.leaf)
        while name and name not in names:
            names.insert(0, name)
            name = self.resolve(self.parents[name])
        return names

    def says_something(self, name):
        line = self.entries[name]
        return line["type"] not in SETTINGS and line.get("summary") != ""

    def context(self, at=None):
        path = self.path(at)
        compactions = [name for name in path if self.entries[name]["type"] == "compaction"]
        if compactions:
            place = path.index(compactions[-1])
            named = self.entries[compactions[-1]]["firstKeptEntryId"]
            first = self.resolve(named) or (path[0] if named in self.stands_for else None)
            path = path[path.index(first) if first in path[:place] else place :]
        return compactions[-1:] + [name for name in path if name not in compactions and self.says_something(name)]
