"""Other people's clients: OpenClaw's command line and TUI in two versions, and OpenAI's Python library."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from clawtrio.errors import ModelError
from clawtrio.testing import ScriptedModel
from tests.support.gateway import COMPLETIONS, TOKEN, open_served

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

RIG = Path(__file__).parents[3] / "shared" / "rig" / "run"


@pytest.fixture(scope="session", params=["2026.7.1", "2026.9.6"])
def openclaw(request):
    if not RIG.exists():
        pytest.skip(f"{RIG} is not there")
    return subprocess.check_output([RIG, "peer", request.param], text=True).strip()


@pytest.mark.parametrize("scenario", ["commands", "bridge", "conversation", "slash_commands"])
def test_openclaws_clients(openclaw, scenario):
    script = Path(__file__).with_name("openclaw_scenarios.py")
    command = [RIG, "python", script, scenario, f"{sys.executable} -m clawtrio", openclaw]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]


OPENAI_SCRIPT = """
import json, sys, openai
client = openai.OpenAI(base_url=sys.argv[1], api_key=sys.argv[2])
ask = dict(model="openclaw", messages=[{"role": "user", "content": "hello"}])
seen = {"models": [model.id for model in client.models.list()], "one": client.models.retrieve("openclaw/main").id}
seen["whole"] = client.chat.completions.create(**ask).choices[0].message.content
with client.chat.completions.stream(**ask, stream_options={"include_usage": True}) as stream:
    final = stream.get_final_completion()
seen["streamed"] = [final.choices[0].message.content, final.choices[0].finish_reason, final.usage is not None]
seen["errors"] = []
for attempt in (
    lambda: client.chat.completions.create(**ask),
    lambda: client.chat.completions.create(**{**ask, "model": "gpt-4"}),
    lambda: client.with_options(api_key="wrong").models.list(),
):
    try:
        attempt()
    except openai.APIStatusError as error:
        seen["errors"].append(type(error).__name__)
print(json.dumps(seen))
"""


async def test_openais_client(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "--quiet", "openai"], check=True)
    model = ScriptedModel("Whole.", ["In ", "pieces."], ModelError("No.", "bad_request"))
    async with open_served(tmp_path / "state", COMPLETIONS, model) as served:
        command = [tmp_path / "venv/bin/python", "-c", OPENAI_SCRIPT, f"{served.gateway.url}v1", TOKEN]
        done = await trio.run_process(command, capture_stdout=True, env={})
    assert json.loads(done.stdout) == {
        "models": ["openclaw", "openclaw/default", "openclaw/main"],
        "one": "openclaw/main",
        "whole": "Whole.",
        "streamed": ["In pieces.", "stop", True],
        "errors": ["InternalServerError", "BadRequestError", "AuthenticationError"],
    }
    assert len(model.requests) == 3  # The client did not repeat the turn that failed.
