import base64
import io
import os
import random

import pytest
import trio
from msgspec.structs import replace
from PIL import Image as Pillow

from clawtrio.envelope import TurnOptions
from clawtrio.messages import Image
from clawtrio.tools import reading
from clawtrio.tools.editing import Edit, apply_edits, note_addition
from tests.tools.harness import GUEST, open_bench

PNG = b"\x89PNG\r\n\x1a\n\x00\x00\x00\x0dIHDR" + bytes(20)


def edit(old, new):
    return {"oldText": old, "newText": new}


async def test_write_then_read_and_list(tmp_path):
    async with open_bench(tmp_path) as bench:
        run = bench.run()
        await run.ok("write", path="a/b.txt", content="çay\u2028süt\n")
        assert await run.ok("read", path=str(bench.workspace / "a/b.txt")) == "çay\u2028süt\n"
        assert await run.ok("read", path=".") == "a/\n"
        await run.ok("edit", path="a/b.txt", edits=[edit("çay", "\ud83d" + "\ude00\ude00")])
        assert await run.ok("read", path="a/b.txt") == "😀\ufffd\u2028süt\n"
        assert "No such file" in await run.fails("read", path="missing")
        assert "folder" in await run.fails("write", path="a", content="")


async def test_pages_cover_a_file_exactly(tmp_path):
    async with open_bench(tmp_path) as bench:
        run, lines = bench.run(), [f"line {number} {'x' * (number % 70)}\n" for number in range(5000)]
        bench.file("big", "".join(lines))
        text, offset = "", 1
        while offset:
            page, _, rest = (await run.ok("read", path="big", offset=offset)).partition("\n[Lines ")
            text, offset = text + page, rest and int(rest.partition("offset=")[2][:-2])
        assert text == "".join(lines)
        assert (await run.ok("read", path="big", offset="3", limit=1)).startswith(f"{lines[2]}\n[Lines 3-3.")
        assert "5000 lines" in await run.fails("read", path="big", offset=9000)
        assert "5000 lines" in await run.fails("read", path="big", offset=10**30)


async def test_a_file_in_another_encoding_is_not_damaged_and_the_cause_is_named(tmp_path):
    async with open_bench(tmp_path) as bench:
        run, wide = bench.run(), "中文".encode("utf-16")  # It has no NUL, and one of its bytes is an N.
        file = bench.file("wide", wide)
        assert "not UTF-8" in await run.fails("read", path="wide")
        assert "not UTF-8" in await run.fails("edit", path="wide", edits=[edit("N", "xx")])
        assert file.read_bytes() == wide
        bench.file("old", "café".encode("cp1252"))
        assert "not UTF-8" in await run.fails("edit", path="old", edits=[edit(await run.ok("read", path="old"), "")])


async def test_a_folders_name_makes_no_file(tmp_path):
    async with open_bench(tmp_path) as bench:
        assert "folder" in await bench.run().fails("write", path="notes/", content="")
        assert not (bench.workspace / "notes").exists()


async def test_unusual_files(tmp_path):
    async with open_bench(tmp_path) as bench:
        run = bench.run()
        for name, data in [("bom", b"\xef\xbb\xbfa\r\nb\r\n"), ("bin", b"a\0b"), ("pic", PNG), ("empty", b"")]:
            bench.file(name, data)
        bench.file("huge.png", PNG + bytes(20_000_000))
        Pillow.effect_noise((3000, 1500), 60).save(bench.workspace / "photo.jpg", quality=100)
        bench.file("wide", "x" * 3_000_000 + "\nnext\n")
        os.mkfifo(bench.workspace / "fifo")
        (bench.workspace / "loop").symlink_to("loop")
        assert await run.ok("read", path="bom") == "a\nb\n"
        assert await run.ok("read", path="empty") == "(empty)"
        assert (await run.call("read", path="pic")).content == (Image(base64.b64encode(PNG).decode(), "image/png"),)
        [photo] = (await run.call("read", path="photo.jpg")).content
        assert Pillow.open(io.BytesIO(base64.b64decode(photo.data))).size == (2000, 1000)
        assert "smaller" in await run.fails("read", path="huge.png")
        assert "binary" in await run.fails("read", path="bin")
        assert "line is cut" in await run.ok("read", path="wide")
        assert await run.ok("read", path="wide", offset=2) == "next\n"
        assert "symbolic links" in await run.fails("read", path="loop")
        for name, more in [("read", {}), ("write", {"content": ""}), ("edit", {"edits": [edit("a", "b")]})]:
            assert "not a regular file" in await run.fails(name, path="fifo", **more)


@pytest.mark.parametrize("path", ["../outside/f", "{root}/outside/f", "link", "folder/f", "folder/new", "dangling"])
async def test_nothing_outside_the_workspace_is_touched(tmp_path, path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "f").write_text("private")
    async with open_bench(tmp_path) as bench:
        for name, target in [("link", outside / "f"), ("folder", outside), ("dangling", outside / "new")]:
            (bench.workspace / name).symlink_to(target)
        for name, more in [("read", {}), ("write", {"content": "x"}), ("edit", {"edits": [edit("private", "x")]})]:
            assert "outside the workspace" in await bench.run().fails(name, path=path.format(root=tmp_path), **more)
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [("f", "private")]


async def test_a_workspace_around_the_state_directory_does_not_open_it(tmp_path):
    async with open_bench(tmp_path / "state", {"agents": {"defaults": {"workspace": str(tmp_path)}}}) as bench:
        assert "gateway" in await bench.run().fails("write", path="state/exec-approvals.json", content="{}")
        assert "gateway" in await bench.run().fails("read", path="state/agents/main/sessions/sessions.json")
        await bench.run().ok("write", path="notes.md", content="fine")


async def test_a_write_keeps_the_mode_and_an_inner_link(tmp_path):
    async with open_bench(tmp_path) as bench:
        (script := bench.file("run.sh", "old")).chmod(0o750)
        (bench.workspace / "link").symlink_to("run.sh")
        await bench.run().ok("write", path="link", content="new")
        assert (script.read_text(), script.stat().st_mode & 0o777) == ("new", 0o750)
        assert sorted(file.name for file in bench.workspace.iterdir()) == ["link", "run.sh"]


@pytest.mark.parametrize(
    ("before", "edits", "after"),
    [
        (b"a b", [edit("b", "a"), edit("a", "b")], b"b a"),
        (b"\xef\xbb\xbfa\r\nb\r\nc\r\n", [edit("a\nb", "x\ny\nz")], b"\xef\xbb\xbfx\r\ny\r\nz\r\nc\r\n"),
        (b"a\r\nb\r\n", [edit("\nb", "\nc")], b"a\r\nc\r\n"),
        (b"a\r\nb\nc\r\n", [edit("b", "x\r\ny")], b"a\r\nx\ny\nc\r\n"),
        (b"a\r\nb\r\nc\rd\r\n", [edit("a\n", "x"), edit("c\nd\n", "y\n")], b"xb\r\ny\r"),
        (b"caf\xe9 (1)", [edit("(1)", r"\1")], b"caf\xe9 \\1"),
        (b"a b", [edit("a", "x"), edit("c", "y")], "not in the file"),
        (b"aaa", [edit("aa", "x")], "more than once"),
        (b"abc", [edit("ab", "x"), edit("bc", "y")], "overlap"),
        (b"abc", [edit("", "x")], "empty"),
    ],
)
async def test_edit(tmp_path, before, edits, after):
    async with open_bench(tmp_path) as bench:
        file = bench.file("f", before)
        if isinstance(after, str):
            assert after in await bench.run().fails("edit", path="f", edits=edits)
        else:
            await bench.run().ok("edit", path="f", edits=edits)
        assert file.read_bytes() == (before if isinstance(after, str) else after)


async def test_edits_from_many_sessions_all_land(tmp_path):
    async with open_bench(tmp_path) as bench:
        file = bench.file("f", "".join(f"<{number}>" for number in range(20)))
        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(lambda n=number: bench.run().ok("edit", path="f", edits=[edit(f"<{n}>", "x")]))
        assert file.read_text() == "x" * 20


async def test_a_guest_reads_only_what_is_public_unless_granted(tmp_path):
    private = ["MEMORY.md", "USER.md", "memory/a.md", "taxes.txt", "public/.env", "public/../MEMORY.md"]
    async with open_bench(tmp_path) as bench:
        for name in [*private, "public/menu.md", "skills/a/SKILL.md"]:
            bench.file(name, "text")
        (bench.workspace / "public/link").symlink_to("../MEMORY.md")
        guest = bench.run(sender=GUEST)
        for name in [*private, "public/link", ".", "missing"]:
            assert "Only the owner" in await guest.fails("read", path=name)
        assert await guest.ok("read", path="public/menu.md") == await guest.ok("read", path="skills/a/SKILL.md")
    async with open_bench(tmp_path, {"clawtrio": {"guestTools": ["read"]}}) as bench:
        assert await bench.run(sender=GUEST).ok("read", path="taxes.txt") == "text"


@pytest.mark.parametrize(
    ("note", "content", "addition"),
    [
        ("", "B", "B\n"),
        ("A", "B", "\nB\n"),
        ("A\n", "A\nB", "B\n"),
        ("A\n", "A", ""),
        ("A\n", " \n", ""),
        ("A\n", "AB", "AB\n"),
        ("A\nC\n", "A\n\nB", "B\n"),
        ("A\nB\nC\n", "B", ""),
        ("\ufeffA\r\n", "A\nB\nC", "B\r\nC\r\n"),
        ("# Ann\n- likes tea\n", "# Bob\n- likes tea", "# Bob\n- likes tea\n"),
        ("# Ann\n- a\n# Bob\n- b\n", "# Ann\n- c", "# Ann\n- c\n"),
        ("# Day\n- a\n", "# Day\n- b", "- b\n"),
    ],
)
def test_what_a_flush_adds_to_a_note(note, content, addition):
    assert note_addition(note, content) == addition


async def test_a_flush_can_only_append_to_notes(tmp_path):
    async with open_bench(tmp_path) as bench:
        note, soul = bench.file("memory/2027-01-02.md", "A\n"), bench.file("SOUL.md", "kind")
        (bench.workspace / "memory/link.md").symlink_to("../SOUL.md")
        run = bench.run()
        run.only = bench.toolbox.flush_tools(bench.agent, "2027-01-02")
        assert run.names == ["read", "write"]
        for path in ["SOUL.md", "memory/../SOUL.md", "memory/link.md", "memory/run.sh"]:
            assert "memory/2027-01-02.md" in await run.fails("write", path=path, content="x")
        facts = [f"fact {number}" for number in range(20)]
        async with trio.open_nursery() as nursery:
            for fact in random.Random(1).sample(facts, 20):
                nursery.start_soon(lambda fact=fact: run.ok("write", content=f"A\n{fact}"))
        first, *rest = note.read_text().splitlines()
        assert (first, sorted(rest), soul.read_text()) == ("A", sorted(facts), "kind")


async def test_the_gateways_files_are_closed_wherever_the_config_puts_them(tmp_path):
    (state := tmp_path / "state").mkdir()
    (state / "openclaw.json").write_text('{"$include": "../parts/tools.json5"}')
    (tmp_path / "parts").mkdir()
    for name in ("parts/tools.json5", "vault"):
        (tmp_path / name).write_text("{}")
    config = {
        "agents": {"defaults": {"workspace": str(tmp_path)}},
        "session": {"store": "~/../talk/sessions.json"},
        "secrets": {"providers": {"default": {"path": "../vault", "mode": "singleValue"}}},
        "gateway": {"auth": {"token": {"source": "file", "id": "value"}}, "tls": {"keyPath": "../key.pem"}},
    }
    async with open_bench(state, config, OPENCLAW_INCLUDE_ROOTS=str(tmp_path / "parts")) as bench:
        for path in ("parts/tools.json5", "vault", "key.pem", "talk/a.jsonl", "state/state/a.sqlite", "STATE/new"):
            assert "gateway" in await bench.run().fails("write", path=path, content="{}")
        await bench.run().ok("write", path="parts/notes.md", content="fine")


async def test_a_secret_in_a_file_is_not_shown_and_outlasts_an_edit(tmp_path):
    async with open_bench(tmp_path, OPENAI_API_KEY="sk-0123456789") as bench:
        file, run = bench.file("memory/setup.md", "key: sk-0123456789\nport: 1\n"), bench.run()
        shown = await run.ok("read", path="memory/setup.md")
        assert "sk-0123" not in shown + await run.ok("memory_search", query="port")
        await run.fails("write", path="memory/setup.md", content=shown)
        await run.ok("edit", path="memory/setup.md", edits=[{"oldText": "port: 1", "newText": "port: 2"}])
        assert file.read_text() == "key: sk-0123456789\nport: 2\n"


@pytest.mark.parametrize("answer", [True, False])
async def test_in_a_chat_with_guests_the_owner_confirms_reading_what_is_private(tmp_path, answer):
    async with open_bench(tmp_path) as bench:
        bench.file("MEMORY.md", "private")
        bench.file("public/menu.md", "soup")
        run = bench.run(answer=answer)
        run.message = replace(run.message, options=TurnOptions(supervised=True))
        assert (await run.ok("read", path="public/menu.md"), run.asked) == ("soup", [])
        assert (await run.call("read", path="MEMORY.md")).is_error is not answer
        assert ["MEMORY.md" in action for action in run.asked] == [True]


@pytest.mark.parametrize("ending", ["", "\n"])
async def test_a_page_far_into_a_file_has_the_right_lines(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 16)
    lines = [f"{number} {'é' * (number % 30)}" for number in range(1, 2101)]
    async with open_bench(tmp_path) as bench:
        bench.file("long", "\r\n".join(lines) + ending)
        for first in range(1999, 2101, 3):
            assert await bench.run().ok("read", path="long", offset=first) == "\n".join(lines[first - 1 :]) + ending
        assert "there are 2100 lines" in await bench.run().fails("read", path="long", offset=2101)


def test_edits_change_only_their_own_places_whatever_the_line_endings():
    dice = random.Random(1)
    for _ in range(300):
        words = [
            f"<{number}>" + "".join(dice.choices(("\r\n", "\n", "\ra"), k=dice.randrange(5))) for number in range(8)
        ]
        chosen = dice.sample(words, 3)
        edits = [Edit(word.replace("\r\n", "\n"), "new") for word in chosen]
        assert apply_edits("".join(words), edits) == "".join("new" if word in chosen else word for word in words)
