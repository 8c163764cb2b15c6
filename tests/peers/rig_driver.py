"""Run by `rig/run python`: starts one gateway on a home directory, takes some steps, and prints what came of each.

rig_driver.py COMMAND HOME '[["ask", "agent:main:main", "hello"], ["call", "chat.history", {...}]]'
"""

import json
import signal
import sys
from pathlib import Path

import trio
from client import open_client, shown
from gateway import Gateway
from model import open_model

COMPACTION = {"keepRecentTokens": 20, "memoryFlush": {"enabled": False}}
NOTES = "A line of the notes, long enough in all to be compressed: şimdi 記録 🦞.\n" * 100


async def main(command, home, steps):
    asked, results = [], []

    async def answer(call):
        if not call.body.get("tools") or call.body.get("tool_choice") == "none":
            await call.say("SUMMARY of the earlier talk")
            return
        asked.append(call.text)
        if "read the notes" in call.news:
            await call.use("read", path="notes.md")
        else:
            await call.say(f"reply {len(asked)} of {Path(command).name}")

    async with open_model() as model:
        model.script = answer
        gateway = Gateway(command, home, model.port)
        gateway.configure({"agents": {"defaults": {"compaction": COMPACTION}}})
        (gateway.workspace / "notes.md").write_text(NOTES)
        try:
            await gateway.start()
            async with open_client(gateway.port) as client:
                for kind, name, given in steps:
                    if kind == "ask":
                        reply = shown(await client.ask(name, given))
                        results.append({"reply": reply, "context": asked[-1] if asked else ""})
                    else:
                        results.append(await client.call(name, **given))
        finally:
            await trio.to_thread.run_sync(gateway.stop, signal.SIGTERM)
    print(json.dumps(results))


if __name__ == "__main__":
    trio.run(main, sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]))
