import socket

from tests.support.commands import run_process


async def test_sessions_in_postgresql_are_read_from_there(async_cli, state, model, database_url):
    (state / ".env").write_text(f"CLAWTRIO_DATABASE_URL='{database_url}'")
    model.script = lambda call: call.say("Hello")
    answered = (await run_process(state, "agent", "-m", "Hi", "--json")).json
    assert (await async_cli("sessions", "fork", "main", "copy")).code == 0
    assert (await async_cli("status", "--json")).json["sessions"]["count"] == 2
    assert "Hello" in (await async_cli("sessions", "show", "copy")).out
    assert answered["runId"] in (await async_cli("queue")).out
    assert not list(state.rglob("*.jsonl"))


async def test_the_doctor_says_whether_the_database_answers(async_cli, state, model, database_url):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        down = f"postgresql://me:a-long-password@127.0.0.1:{deaf.getsockname()[1]}/none"
        for url, levels in ((database_url, []), (down, ["error"])):
            (state / ".env").write_text(f"CLAWTRIO_DATABASE_URL='{url}'")
            result = await async_cli("doctor", "--json")
            assert [each["level"] for each in result.json["findings"] if each["kind"] == "database"] == levels
            assert "a-long-password" not in result.out
