import json
import logging
import os
import re
import signal
import subprocess

import trio

from clawtrio.clock import system_clock
from clawtrio.config.load import load_config
from clawtrio.logs import MAX_WAITING_LINES, BackgroundHandler, LineFormatter
from clawtrio.nursery import open_plain_nursery
from clawtrio.providers.credentials import Keyring
from tests.support.gateway import Running, command_line


async def test_a_log_that_nobody_reads_stops_neither_turns_nor_the_exit(tmp_path):
    arguments, options = command_line(tmp_path, "gateway", "run", "--port", 0)
    process = await trio.lowlevel.open_process(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
    try:
        async with open_plain_nursery() as nursery:
            running = Running(process, (await process.stdout.receive_some()).decode(), nursery)
            client = await running.connect(auth={"token": (tmp_path / "clawtrio/token").read_text().strip()})
            for number in range(150):  # With no model each is logged as failed, and 100 fill the pipe.
                assert (await client.ask("hello", "k" * 400, idempotencyKey=f"{number:0400}"))["outcome"] == "failed"
                client.frames.clear()
            process.send_signal(signal.SIGTERM)
            with trio.fail_after(20):
                assert await process.wait() == 0
    finally:
        process.kill()
        await process.stdout.aclose()
        await process.stderr.aclose()


def test_every_line_is_written_or_counted_as_dropped():
    reading, writing = os.pipe()
    handler, sent, accounted_for = BackgroundHandler(writing), 2 * MAX_WAITING_LINES, 0
    for _ in range(sent):
        handler.handle(logging.makeLogRecord({"msg": "x" * 100}))
    with os.fdopen(reading) as lines:
        for _ in range(MAX_WAITING_LINES):
            accounted_for += next(lines).startswith("x")
        handler.handle(logging.makeLogRecord({"msg": "last"}))
        for line in iter(lines.readline, "last\n"):
            accounted_for += int(dropped[1]) if (dropped := re.match(r"(\d+) lines were dropped", line)) else 1
    handler.close()
    os.close(writing)
    assert accounted_for == sent


async def test_the_log_masks_the_token_and_the_auth_profiles(tmp_path):
    def store(key):
        (folder / "auth-profiles.json").write_text(json.dumps({"profiles": {"a": {"type": "api_key", "key": key}}}))

    (folder := tmp_path / "agents/main/agent").mkdir(parents=True)
    (tmp_path / "clawtrio").mkdir()
    (tmp_path / "clawtrio/token").write_text("the-made-up-token\n")
    store("the-first-key")
    config = load_config(tmp_path, environ={})
    formatter = LineFormatter(config)
    store("the-first-key-renewed")
    await Keyring(config, system_clock).load("main")
    record = logging.makeLogRecord({"msg": "the-made-up-token the-first-key the-first-key-renewed."})
    assert formatter.format(record).endswith(" [redacted] [redacted] [redacted].")
