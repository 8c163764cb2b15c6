"""Coverage-guided fuzzing of the HTTP front and of the slash commands, through a whole gateway.

    pip install atheris
    python bench/fuzz_front.py http -max_total_time=300
    python bench/fuzz_front.py commands -max_total_time=300

A finding is an exception that reaches the log, an input that gets no answer, or a session that no longer answers.
"""

import logging
import queue
import sys
import tempfile
import threading
from collections import deque
from pathlib import Path

import atheris
import trio

sys.path.insert(0, str(Path(__file__).parent.parent))

with atheris.instrument_imports(include=["clawtrio", "h11", "wsproto"]):
    from clawtrio.engine.commands.table import COMMANDS
    from clawtrio.gateway import completions, hooks  # noqa: F401 (or they would be imported later, uninstrumented)
    from clawtrio.testing import ScriptedModel
    from tests.gateway.test_limits import CONNECT, UPGRADE, masked
    from tests.support.gateway import COMPLETIONS, merged, open_served

HOOK_TOKEN = "hook-token-0123456789"
CONFIG = {
    "gateway": {"auth": {"rateLimit": {"windowMs": 1, "lockoutMs": 1}}},
    "hooks": {"enabled": True, "token": HOOK_TOKEN},
    "agents": {"defaults": {"models": {"scripted/model": {}}}},  # So that no input can choose a model on the network.
}


class Crashes(logging.Handler):
    def __init__(self):
        super().__init__()
        self.seen = []

    def emit(self, record):
        if record.exc_info:
            self.seen.append(self.format(record))


def http_seeds(served):
    question = {"model": "openclaw", "messages": [{"role": "user", "content": "hi"}], "stream": True}
    return [
        UPGRADE + CONNECT + masked(b"hi", 0x89) + masked(b"\x03\xe8", 0x88),
        served.request_bytes("GET", "/healthz", headers={"connection": "keep-alive"}, token=None) * 2,
        served.request_bytes("HEAD", "/web/app.js?v=1", headers={"origin": "http://localhost"}, token=None),
        served.request_bytes("GET", "/metrics", headers={"x-forwarded-for": "192.0.2.7"}),
        served.request_bytes("GET", "/v1/models/openclaw"),
        served.request_bytes("POST", "/v1/chat/completions", question, {"expect": "100-continue"}),
        served.request_bytes("POST", "/hooks/agent", {"message": "hi", "name": "Shop"}, token=HOOK_TOKEN),
    ]


async def try_http(served, data):
    reply = await served.raw(data)
    assert reply == b"" or reply.startswith(b"HTTP/1.1 "), reply


def command_seeds(served):
    texts = [f"/{command.name} on" for command in COMMANDS]
    return [text.encode() for text in (*texts, "Please /queue collect debounce:2s cap:5 drop:old now", "stop")]


async def try_command(served, data):
    for text in filter(str.strip, (data.decode(errors="surrogateescape"), "hello")):
        outcome = await (await served.engine.submit("main", text)).outcome()
        assert outcome.status == "answered" or (outcome.command and outcome.reason), outcome
    await served.engine.sessions.delete("main")


TARGETS = {"http": (http_seeds, try_http), "commands": (command_seeds, try_command)}


async def serve(state, started):
    model = ScriptedModel(otherwise="ok")
    model.requests = deque(maxlen=1)
    async with open_served(state, merged(COMPLETIONS, CONFIG), model) as served:
        started.put((served, trio.lowlevel.current_trio_token()))
        await trio.sleep_forever()


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(__doc__)
    (seeds, attempt), started, crashes = TARGETS[sys.argv[1]], queue.Queue(), Crashes()
    logging.getLogger().addHandler(crashes)
    folder = Path(tempfile.mkdtemp(prefix="clawtrio-fuzz-"))  # libFuzzer ends the process, so the folder stays.
    threading.Thread(target=trio.run, args=(serve, folder / "state", started), daemon=True).start()
    served, token = started.get()
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(seeds(served)):
        (corpus / str(number)).write_bytes(seed)

    def try_one(data):
        trio.from_thread.run(attempt, served, data, trio_token=token)
        assert not crashes.seen, crashes.seen[0]

    print(f"The corpus and any finding are in {folder}")
    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={folder}/", "-timeout=30", *sys.argv[2:]], try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
