import os

import pytest

from clawtrio.context.estimate import estimate_text
from clawtrio.context.prompt import BOOTSTRAP_FILES, Skill, parse_skill
from clawtrio.engine.prompts import SystemPrompts
from tests.support.histories import agent_with

MAIN = "agent:main:main"
WINDOW = 200_000
SHARED = "AGENTS SOUL TOOLS IDENTITY"


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "workspace").mkdir()
    return tmp_path / "workspace"


async def prompt_in(workspace, key=MAIN, owner=True, **defaults):
    return await SystemPrompts().get(agent_with(workspace.parent, **defaults), key, owner, WINDOW)


async def test_with_no_files_the_prompt_is_small_and_the_same_for_every_session(workspace):
    prompt = await prompt_in(workspace)
    assert estimate_text(prompt) < 250
    assert "NO_REPLY" in prompt
    assert prompt == await prompt_in(workspace, "agent:main:other")
    assert not list(workspace.iterdir())


@pytest.mark.parametrize(("skip", "made"), [(False, ["AGENTS.md"]), (True, [])])
async def test_only_a_new_workspace_gets_a_starter_file(tmp_path, skip, made):
    prompt = await prompt_in(tmp_path / "workspace", skipBootstrap=skip)
    assert [path.name for path in (tmp_path / "workspace").iterdir()] == made
    assert ("Standing instructions" in prompt) != skip


@pytest.mark.parametrize(
    ("key", "owner", "shown"),
    [
        (MAIN, True, f"{SHARED} USER HEARTBEAT BOOTSTRAP MEMORY"),
        ("agent:main:main:thread:1", True, f"{SHARED} USER HEARTBEAT BOOTSTRAP MEMORY"),
        (MAIN, False, SHARED),
        ("agent:main:telegram:group:1", True, SHARED),
        ("agent:main:telegram:group:1:topic:2", True, SHARED),
        ("agent:main:slack:channel:1:thread:2", True, SHARED),
        ("global", True, SHARED),
        ("agent:main:cron:job", True, f"{SHARED} USER"),
        ("agent:main:subagent:1", True, "AGENTS TOOLS"),
    ],
)
async def test_who_is_shown_which_files(workspace, key, owner, shown):
    for name in BOOTSTRAP_FILES:
        (workspace / name).write_text(f"text of {name}")
    prompts, agent = SystemPrompts(), agent_with(workspace.parent)
    await prompts.get(agent, MAIN, True, WINDOW)
    prompt = await prompts.get(agent, key, owner, WINDOW)
    assert [name[:-3] for name in BOOTSTRAP_FILES if f"text of {name}" in prompt] == shown.split()


async def test_the_prompt_follows_edits_and_is_otherwise_reused(workspace):
    prompts, agent = SystemPrompts(), agent_with(workspace.parent)
    (workspace / "SOUL.md").write_text("Be kind.")
    first = await prompts.get(agent, MAIN, True, WINDOW)
    assert await prompts.get(agent, MAIN, True, WINDOW) is first
    (workspace / "SOUL.md").write_text("Be curt, always.")
    assert await prompts.get(agent, MAIN, True, WINDOW) == first.replace("Be kind.", "Be curt, always.")
    (workspace / "SOUL.md").unlink()
    assert "SOUL.md" not in await prompts.get(agent, MAIN, True, WINDOW)


async def test_how_a_file_was_saved_makes_no_difference(workspace):
    (workspace / "SOUL.md").write_text("one\ntwo\n")
    clean = await prompt_in(workspace)
    (workspace / "SOUL.md").unlink()
    (workspace / "Soul.MD").write_bytes(b"\xef\xbb\xbf\r\none\r\ntwo\r\n\r\n")
    assert await prompt_in(workspace) == clean


async def test_only_plain_files_inside_the_workspace_are_read(workspace):
    (workspace.parent / "outside").mkdir()
    (workspace.parent / "outside/SKILL.md").write_text("---\ndescription: leaked\n---")
    (workspace / "SOUL.md").symlink_to("../outside/SKILL.md")
    (workspace / "skills").mkdir()
    (workspace / "skills/linked").symlink_to("../../outside")
    (workspace / "notes.md").write_text("inside")
    (workspace / "AGENTS.md").symlink_to("notes.md")
    (workspace / "USER.md").symlink_to("USER.md")
    (workspace / "TOOLS.md").mkdir()
    os.mkfifo(workspace / "MEMORY.md")
    prompt = await prompt_in(workspace)
    assert "inside" in prompt
    assert "leaked" not in prompt


async def test_a_workspace_that_cannot_be_made_costs_no_turn(tmp_path, caplog):
    (tmp_path / "workspace").write_text("a file")
    assert "NO_REPLY" in await prompt_in(tmp_path / "workspace")
    assert "cannot be used" in caplog.text


async def test_long_files_keep_their_ends_within_the_limits(workspace):
    for name in ("AGENTS.md", "SOUL.md", "TOOLS.md"):
        (workspace / name).write_text(f"<{name}{'§' * 1_000_000}{name}>")
    prompt = await prompt_in(workspace, bootstrapMaxChars=1000, bootstrapTotalMaxChars=1500)
    assert all(part in prompt for part in ("<AGENTS.md§", "§AGENTS.md>", "<SOUL.md§", "§SOUL.md>"))
    assert 1400 < prompt.count("§") < 1500


async def test_skills_are_listed_in_order_and_within_bounds(workspace):
    for number in range(200):
        (workspace / f"skills/s{number:03}").mkdir(parents=True)
        (workspace / f"skills/s{number:03}/SKILL.md").write_text(f"---\r\ndescription: {'d' * 900}\r\n---\r\nBODY")
    prompt = await prompt_in(workspace)
    assert prompt.index("s000 (skills/s000/SKILL.md): ddd") < prompt.index("s001")
    assert len(prompt) < 20_000
    assert "BODY" not in prompt
    assert "s000" not in await prompt_in(workspace, skills=["s001"])


@pytest.mark.parametrize(
    ("front", "name", "description"),
    [
        ("name: pdf\ndescription: Reads: PDFs", "pdf", "Reads: PDFs"),
        ('Name: "pdf"\ndescription: >-\n  Reads\n\n  PDFs\nmetadata:\n  name: no', "pdf", "Reads PDFs"),
        ("other: 1", "folder", ""),
    ],
)
def test_front_matter(front, name, description):
    path = "skills/folder/SKILL.md"
    assert parse_skill(path, f"---\n{front}\n---\nname: body") == Skill(name, description, path)
    assert parse_skill(path, f"---\n{front}\ndisable-model-invocation: true\n---") is None
