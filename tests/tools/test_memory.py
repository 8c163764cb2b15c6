import json
import os
import random
import re

import pytest
import trio

from clawtrio.storage.rows import SessionRow
from clawtrio.storage.search import index
from clawtrio.storage.search.index import SearchIndex
from tests.tools.harness import MAIN, open_bench

NOTES = {
    "cat": "我的猫叫小白，它住在北京。",
    "tokyo": "来週は東京タワーへ行きます",
    "thai": "ฉันชอบกินข้าวผัด",
    "korean": "서울에서 만나요",
    "turkish": "IŞIK İstanbul'da kitaplarını unuttu",
    "german": "Die Straße zum Café",
    "hindi": "मुझे किताब पसंद है",
    "code": "The order ZX-4471 is NOT shipped; running late",
}


def transcript(path, texts, *, compacted=True):
    """Messages m0, m1 and so on. A compaction keeps only the last of them."""
    entries = [{"type": "session", "version": 3, "id": path.name.split(".")[0], "timestamp": "", "cwd": ""}]
    for number, text in enumerate(texts):
        message = {"role": "user", "content": text, "timestamp": 1_800_000_000_000}
        entries.append({"type": "message", "id": f"m{number}", "message": message})
    if compacted:
        kept = entries[-1]["id"]
        entries.append(
            {"type": "compaction", "id": "c", "summary": "Chat.", "firstKeptEntryId": kept, "tokensBefore": 1}
        )
    for number, entry in enumerate(entries[1:]):
        entry |= {"parentId": entries[number]["id"] if number else None, "timestamp": "2027-01-15T08:00:00.000Z"}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


@pytest.fixture
def notes(tmp_path):
    for name, text in NOTES.items():
        (tmp_path / f"{name}.md").write_text(text)
    files = {str(path): path.stem for path in tmp_path.glob("*.md")}
    return lambda query: [hit.key for hit in SearchIndex(tmp_path, files).search(query, 5)]


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("北京", "cat"),
        ("猫", "cat"),
        ("我的猫叫什么名字？", "cat"),
        ("東京", "tokyo"),
        ("ﾀﾜｰ", "tokyo"),
        ("ข้าวผัด", "thai"),
        ("서울", "korean"),
        ("ışık", "turkish"),
        ("istanbul", "turkish"),
        ("ISTANBUL'un", "turkish"),
        ("kitap", "turkish"),
        ("STRASSE", "german"),
        ("cafe", "german"),
        ("किताब", "hindi"),
        ("zx-4471", "code"),
        ("runs", "code"),
        ("NOT", "code"),
        ('"order', "code"),
        ("when does my order ship?", "code"),
    ],
)
def test_words_are_found_in_any_script_and_case(notes, query, name):
    assert notes(query) == [name]


def test_a_query_is_only_text(notes):
    assert notes("text:京北 OR *") == notes("") == notes("ZX-4472") == []
    rng = random.Random(2)
    parts = ['"', "'", "*", "(", ")", "NEAR", "AND", "^", ":", "-", "_", " ", "\0", "\ud83d", "\u0301", "北", "＂", "a"]
    for _ in range(150):
        assert "code" in notes(f"shipped {''.join(rng.choices(parts, k=6))}")


@pytest.mark.parametrize("damage", [lambda data: b"junk" * 999, lambda data: data[:5000], lambda data: b""])
def test_a_damaged_index_is_built_again(tmp_path, notes, damage):
    notes("cafe")
    [file] = (tmp_path / "cache").iterdir()
    assert file.stat().st_mode & 0o077 == 0
    file.write_bytes(damage(file.read_bytes()))
    assert notes("cafe") == ["german"]


def test_the_bound_on_ranking_hides_no_rare_word(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_MAX_RANKED", 3)
    file = transcript(tmp_path / "s.jsonl", ["zanzibar", *["the rest"] * 9], compacted=False)
    search = SearchIndex(tmp_path, {str(file): MAIN}).search
    assert len(search("the", 5)) == 3
    assert search("the zanzibar", 5)[0].excerpt == "zanzibar"


def test_only_new_bytes_are_indexed_and_a_rewrite_is_noticed(tmp_path, monkeypatch):
    def search(query):
        return SearchIndex(tmp_path, {str(file): MAIN}).search(query, 5)

    offsets, read_texts = [], index.read_texts
    monkeypatch.setattr(index, "read_texts", lambda source, at: offsets.append(at) or read_texts(source, at))
    file = transcript(tmp_path / "s.jsonl", ["apple"], compacted=False)
    size = file.stat().st_size
    assert len(search("apple")) == 1
    whole = transcript(file, ["apple", "apple pear"], compacted=False).read_bytes()
    file.write_bytes(whole[:-9])
    assert search("pear") == []
    file.write_bytes(whole)
    assert [hit.entry_id for hit in search("apple pear")] == ["m1", "m0"]
    assert offsets == [0, size, size]
    transcript(file, ["plum " * 200], compacted=False)
    assert (len(search("apple")), len(search("plum"))) == (0, 1)


async def test_notes_are_searched_as_they_are_now(tmp_path):
    (tmp_path / "outside.md").write_text("walrus")
    async with open_bench(tmp_path) as bench:
        run = bench.run()
        assert not (bench.config.own_dir / "cache/search-1.sqlite").exists()
        bench.file("MEMORY.md", "\ufeffThe walrus is Wally.\r\n")
        note = bench.file("memory/deep/day.md", "filler\n" * 400 + "The otter is Otto.\n")
        bench.file("diary.md", "walrus")
        (bench.workspace / "memory/link.md").symlink_to(tmp_path / "outside.md")
        assert await run.ok("memory_search", query="walrus") == "MEMORY.md (from line 1)\nThe walrus is Wally."
        found = await run.ok("memory_search", query="otter", minScore=0.3, corpus="memory")
        line = int(re.match(r"memory/deep/day.md \(from line (\d+)", found)[1])
        assert "Otto" in found
        assert "Otto" in await run.ok("memory_get", path="./memory/deep/day.md", **{"from": line})
        note.write_text("The otter is Olga.")
        assert "Olga" in await run.ok("memory_search", query="otter")
        note.unlink()
        assert "Nothing" in await run.ok("memory_search", query="otter")
        for path in ["diary.md", "memory/link.md", "memory/../diary.md", "../outside.md"]:
            await run.fails("memory_get", path=path)


async def test_a_session_recalls_its_own_past_and_nobody_elses(tmp_path):
    async with open_bench(tmp_path) as bench:
        folder = bench.agent.sessions_dir
        transcript(folder / "now.jsonl", ["zero", "one", "two", "the code is 11", "four", "five", "six", "the code?"])
        transcript(folder / "old.jsonl.reset.2027-01-01T04-00-00.000Z", ["the code was 22"], compacted=False)
        transcript(folder / "older.jsonl", ["their code is 33", "bye"])
        stored = {"sessionId": "now", "usageFamilySessionIds": ["old", "now", "../x", 7]}
        run = bench.run(row=SessionRow(key=MAIN, stored=stored, session_id="now"))
        other = bench.run(row=SessionRow(key="agent:main:x", stored={"sessionId": "older"}, session_id="older"))
        assert "33" in await other.ok("memory_search", query="code")
        found = await run.ok("memory_search", query="code")
        assert sorted(re.findall(r"sessions/\S+", found)) == ["sessions/now#m3", "sessions/old#m0"]
        around = await run.ok("memory_get", path="sessions/now#m3")
        assert around.split("\n")[1::3] == ["one", "two", "the code is 11", "four", "five"]
        assert around.startswith("#m1 (user, 2027-01-15T08:00Z)")
        assert "22" in await run.ok("memory_get", path="sessions/old#m0")
        for path in ["sessions/older#m0", "sessions/now#m99", "sessions/now"]:
            await run.fails("memory_get", path=path)


async def test_the_end_of_a_huge_message_is_within_reach_of_sessions_that_search_at_once(tmp_path):
    async with open_bench(tmp_path) as bench:
        transcript(bench.agent.sessions_dir / "s1.jsonl", ["hay " * 600_000 + "needle", "more", "bye"])
        row = SessionRow(key=MAIN, stored={"sessionId": "s1"}, session_id="s1")

        async def find():
            found = await (run := bench.run(row=row)).ok("memory_search", query="needle")
            line = int(re.search(r"from line (\d+)", found)[1])
            assert "needle" in found
            assert "needle" in await run.ok("memory_get", path="sessions/s1#m0", **{"from": line})

        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(find)


async def test_an_old_note_is_opened_again_only_when_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_SETTLED_S", -1)
    async with open_bench(tmp_path) as bench:
        run, note = bench.run(), bench.file("memory/deep/a.md", "apples")
        assert "memory/deep/a.md" in await run.ok("memory_search", query="apples", corpus="memory")
        with monkeypatch.context() as unreadable:
            unreadable.setattr(index, "open_source", None)
            assert "apples" in await run.ok("memory_search", query="apples", corpus="memory")
        before = note.stat()
        await trio.sleep(0.02)
        note.write_text("grapes")
        os.utime(note, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert "grapes" in await run.ok("memory_search", query="grapes", corpus="memory")


async def test_a_secret_file_among_the_notes_is_no_note(tmp_path):
    (secret := tmp_path / "workspace/memory/key.md").parent.mkdir(parents=True)
    secret.write_text("apples")
    settings = {"secrets": {"providers": {"default": {"path": str(secret), "mode": "singleValue"}}}}
    async with open_bench(tmp_path, settings | {"hooks": {"token": {"source": "file", "id": "value"}}}) as bench:
        assert "Nothing found" in await bench.run().ok("memory_search", query="apples")
        assert "There is no" in await bench.run().fails("memory_get", path="memory/key.md")
