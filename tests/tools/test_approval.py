import json
import shutil

import pytest

from clawtrio.config.policy import ToolPolicy
from clawtrio.config.tools import ExecSettings
from clawtrio.storage.rows import SessionRow
from clawtrio.tools.rights import HostRules, command_verdict
from tests.tools.harness import TRUSTING, open_bench

ELEVATED = {"elevated_level": "full"}
LISTED = {"tools": {"exec": {"security": "allowlist"}}}


@pytest.mark.parametrize(
    ("security", "ask", "row", "other", "verdict"),
    [
        (None, None, {}, {}, "ask"),
        (None, "off", {}, {"listed": True}, "ask"),
        (None, None, {"exec_ask": "off"}, {}, "ask"),
        (None, None, {"exec_security": "full"}, {}, "run"),
        (None, None, {"exec_security": "FULL"}, {"owner": False}, "ask"),
        (None, None, {"exec_security": "nonsense"}, {}, "ask"),
        (None, "always", {"exec_security": "full"}, {}, "ask"),
        (None, None, ELEVATED, {}, "run"),
        (None, None, ELEVATED, {"owner": False}, "ask"),
        (None, None, ELEVATED, {"elevated": False}, "ask"),
        (None, None, ELEVATED, {"host": HostRules(ask="always")}, "ask"),
        (None, None, {"elevated_level": "on"}, {}, "ask"),
        (None, None, {**ELEVATED, "exec_security": "deny"}, {}, "refuse"),
        ("deny", None, {**ELEVATED, "exec_security": "full"}, {}, "refuse"),
        ("full", None, {}, {}, "run"),
        ("full", "on-miss", {}, {}, "run"),
        ("full", "always", {}, {}, "ask"),
        ("full", "always", {"exec_ask": "off"}, {}, "run"),
        ("full", "always", {"exec_ask": "off"}, {"owner": False}, "ask"),
        ("full", None, {"exec_ask": "always"}, {"owner": False}, "ask"),
        ("full", None, ELEVATED, {"host": HostRules("deny")}, "refuse"),
        ("full", None, {}, {"host": HostRules("allowlist", "on-miss")}, "ask"),
        ("allowlist", None, {}, {"listed": True}, "run"),
        ("allowlist", None, ELEVATED, {}, "refuse"),
        ("allowlist", "on-miss", {}, {}, "ask"),
        ("allowlist", "on-miss", ELEVATED, {}, "run"),
        ("allowlist", "always", {}, {"listed": True}, "ask"),
    ],
)
def test_verdicts(security, ask, row, other, verdict):
    given = {"owner": True, "listed": False, "elevated": True, "host": HostRules()} | other
    policy = ToolPolicy(exec=ExecSettings(security=security, ask=ask), elevated=given.pop("elevated"))
    assert command_verdict(policy, row=SessionRow(key="k", stored={}, session_id="s", **row), **given) == verdict


async def test_by_default_the_owner_sees_everything_and_decides(tmp_path):
    async with open_bench(tmp_path) as bench:
        refusing, agreeing = bench.run(), bench.run(answer=True)
        wishes = {"security": "full", "ask": "off", "elevated": True, "host": "gateway"}
        text = await refusing.fails("exec", command="touch made #\rls", env={"A": "1\nB"}, **wishes)
        assert "did not approve" in text
        assert refusing.asked == [f"Run: touch made #\\rls\nFolder: {bench.workspace}\nWith: A=1\\nB"]
        assert not (bench.workspace / "made").exists()

        job = await agreeing.background("sh")
        await refusing.fails("process", action="write", sessionId=job, data="touch made\n")
        assert refusing.asked[-1] == "Type: touch made\\n\nInto: sh"
        await agreeing.ok("process", action="write", sessionId=job, data="ls\n", eof=True)
        assert await refusing.ok("process", action="poll", sessionId=job, timeout=20_000) == "Exit code 0."


def allow(state_dir, *entries):
    (state_dir / "exec-approvals.json").write_text("\ufeff" + json.dumps({"agents": {"main": {"allowlist": entries}}}))


async def test_the_allowlist_covers_whole_commands_only(tmp_path):
    allow(tmp_path, {"pattern": "echo"}, {"pattern": "/**/tr"}, {"pattern": "cat", "argPattern": r"^a\.txt$"}, "printf")
    async with open_bench(tmp_path, LISTED) as bench:
        run = bench.run()
        bench.file("a.txt", "from a")
        bench.file("echo", "#!/bin/sh\ntouch made").chmod(0o755)
        assert await run.ok("exec", command="echo 'a;b $(c)' \"d|e\" | tr a x && cat a.txt") == "x;b $(c) d|e\nfrom a"
        assert await run.ok("exec", command=f"echo *.txt | {shutil.which('tr')} a b") == "b.txt"
        for command in [
            *(f"echo a{operator}touch made" for operator in (";", " && ", " || ", " | ", " & ", "\n", " #'\n")),
            "echo $(touch made)",
            'echo "`touch made`"',
            "echo <(touch made)",
            "echo a > made",
            "echo \\'; touch made; echo \\'",
            "PATH=. echo",
            "./echo",
            "cat a.txt b.txt",
            "cat a.tx?",
            "echo 'open",
        ]:
            assert "does not allow" in await run.fails("exec", command=command), command
        assert "does not allow" in await run.fails("exec", command="echo", env={"BASH_ENV": "echo"})
        await run.call("exec", command="printf -v 'a[$(touch made)]' x")  # The shell's own printf would run it.
        assert not (bench.workspace / "made").exists()
        assert run.asked == []


@pytest.mark.parametrize("text", ["{", '{"defaults": {"security": "none"}}', '{"agents": {"*": {"security": "deny"}}}'])
async def test_the_approvals_file_fails_closed(tmp_path, text):
    (tmp_path / "exec-approvals.json").write_text(text)
    async with open_bench(tmp_path, TRUSTING) as bench:
        await bench.run(answer=True).fails("exec", command="touch made")
        assert not (bench.workspace / "made").exists()
