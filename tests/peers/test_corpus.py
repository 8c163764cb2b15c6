"""Two real version 1 transcripts, from pi's own test suite."""

import json
import lzma
from collections import Counter
from pathlib import Path

import pytest

from clawtrio import open_engine
from clawtrio.clock import system_clock
from clawtrio.transcript.branch import read_branch
from clawtrio.transcript.file import upgrade
from clawtrio.transcript.history import context_json
from clawtrio.transcript.scanner import AVAILABLE_ISAS
from clawtrio.transcript.source import BytesSource
from clawtrio.transcript.usage import read_usage
from tests.support.model_servers import APIS, open_model_server
from tests.support.transcripts import TIME, expected_usage

pytestmark = pytest.mark.peers

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"
ROLES_BY_PI = {
    "before-compaction": {"compactionSummary": 1, "user": 31, "assistant": 219, "toolResult": 192, "bashExecution": 3},
    "large-session": {"user": 88, "assistant": 453, "toolResult": 373},
}


@pytest.fixture(params=ROLES_BY_PI)
def path(request, tmp_path):
    packed = CORPUS / f"{request.param}.jsonl.xz"
    if not packed.exists():
        pytest.skip(f"{packed} is not there")
    path = tmp_path / packed.stem
    path.write_bytes(data := lzma.decompress(packed.read_bytes()))
    yield path
    assert path.read_bytes() == data


def test_the_context_is_what_pi_builds(path):
    messages = json.loads(context_json(path))["messages"]
    assert Counter(message["role"] for message in messages) == ROLES_BY_PI[path.stem]
    stored = [line["message"] for line in map(json.loads, path.read_bytes().splitlines()) if "message" in line]
    assert messages[1:] == stored[1 - len(messages) :]


def test_an_upgrade_keeps_the_context(path):
    source = BytesSource(path.read_bytes())
    after = BytesSource(b"".join(upgrade(source, "id", ".", TIME)))
    old, new = ([(item.entry_id, item.message) for item in read_branch(each).items] for each in (source, after))
    assert len(old) == sum(ROLES_BY_PI[path.stem].values())
    assert new == old


@pytest.mark.parametrize("isa", AVAILABLE_ISAS)
def test_usage_is_what_json_adds_up(path, isa):
    expected, found = sum(expected_usage(path.read_bytes()).values(), Counter()), read_usage(path, isa=isa)
    assert (found.input, found.output) == (expected["input"], expected["output"])
    assert (found.cache_read, found.cache_write) == (expected["cacheRead"], expected["cacheWrite"])
    assert found.cost == pytest.approx(expected["cost"], rel=1e-12)


@pytest.mark.parametrize("window", [1_000_000, 16_000])
@pytest.mark.parametrize("api", APIS)
async def test_the_conversation_goes_on_through_every_api(path, api, window):
    state, now = path.with_name("state"), system_clock()
    (sessions := state / "agents/main/sessions").mkdir(parents=True)
    (sessions / "old.jsonl").write_bytes(path.read_bytes())
    row = {"sessionId": "old", "updatedAt": now, "sessionStartedAt": now}
    (sessions / "sessions.json").write_text(json.dumps({"agent:main:main": row}))
    async with (
        open_model_server(lambda call: call.say("Noted."), window=window) as server,
        open_engine(state, config=server.config(api, reasoning=True)) as engine,
    ):
        for text in ("Go on.", "漢字🎉" * 800):
            assert (await (await engine.submit("main", text)).outcome()).text == "Noted."
    first = next(call for call in server.calls if call.tools)
    assert len(first.turns) > 400 if window > 16_000 else "<summary>\nNoted." in first.text
