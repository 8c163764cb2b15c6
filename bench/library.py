"""A turn through `open_engine`, beside nanobot's in-process API, on the rig's instant model.

    python3 -m venv ../nanobot && ../nanobot/bin/pip install 'nanobot-ai==0.5.*'
    ../shared/rig/run python bench/library.py clawtrio="$PWD/.venv/bin/python" nanobot=../nanobot/bin/python

Each contestant runs this same file in its own interpreter, and every answer is checked. The rig has no network, so set
`TIKTOKEN_CACHE_DIR` to a folder that holds the `cl100k_base` vocabulary, which nanobot would download.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

TURNS, CLIENTS, TURNS_EACH, PIECES = 40, 32, 8, 20


async def one_conversation(ask):
    times = []
    for number in range(TURNS):
        began = time.perf_counter()
        assert await ask("main", f"question {number}") == "ok"
        times.append((time.perf_counter() - began) * 1000)
    return median(times[1:])


async def one_of_many(ask, client):
    for number in range(TURNS_EACH):
        assert (await ask(f"s{client}-{number % 4}", f"in pieces {number}")).count("piece") == PIECES


async def both_workloads(ask, at_once):
    turn_ms = await one_conversation(ask)
    began = time.perf_counter()
    await at_once(ask)
    loaded_turn_ms = (time.perf_counter() - began) * 1000 / (CLIENTS * TURNS_EACH)
    print(json.dumps({"turn_ms": turn_ms, "loaded_turn_ms": loaded_turn_ms}))


def play_clawtrio(url, home):
    import trio

    import clawtrio

    config = {
        "models": {"providers": {"rig": {"baseUrl": url, "api": "openai-completions", "models": [{"id": "m"}]}}},
        "agents": {"defaults": {"maxConcurrent": CLIENTS}},
    }

    async def at_once(ask):
        async with trio.open_nursery() as nursery:
            for client in range(CLIENTS):
                nursery.start_soon(one_of_many, ask, client)

    async def play():
        async with clawtrio.open_engine(home, model="rig/m", config=config) as engine:

            async def ask(session, text):
                return (await (await engine.submit(session, text)).outcome()).text

            await both_workloads(ask, at_once)

    trio.run(play)


def play_nanobot(url, home):
    import asyncio

    from loguru import logger
    from nanobot import Nanobot

    logger.remove()
    config = {
        "providers": {"custom": {"apiBase": url, "apiKey": "none"}},
        "agents": {"defaults": {"model": "m", "provider": "custom", "workspace": str(home / "workspace")}},
    }
    (home / "state").mkdir()
    (home / "state/config.json").write_text(json.dumps(config))

    async def at_once(ask):
        await asyncio.gather(*(one_of_many(ask, client) for client in range(CLIENTS)))

    async def play():
        bot = Nanobot.from_config(home / "state/config.json")

        async def ask(session, text):
            return (await (await bot.run_streamed(text, session_key=session)).wait()).content

        await both_workloads(ask, at_once)

    asyncio.run(play())


async def referee(contestants):
    import trio
    from model import open_model

    async def answer(call):
        await call.say(*["piece "] * PIECES if "in pieces" in call.news else ["ok"], prompt_tokens=1000)

    async with open_model() as model:
        model.script = answer
        for name, python in contestants:
            with tempfile.TemporaryDirectory() as home:
                command = [python, __file__, "--play", name, f"http://127.0.0.1:{model.port}/v1", home]
                played = await trio.run_process(command, env={**os.environ, "HOME": home}, capture_stdout=True)
            figures = json.loads(played.stdout.splitlines()[-1])
            print(f"{name:10}" + "".join(f"{figure} {value:6.1f}   " for figure, value in figures.items()))


def main():
    if sys.argv[1] == "--play":
        name, url, home = sys.argv[2:]
        {"clawtrio": play_clawtrio, "nanobot": play_nanobot}[name](url, Path(home))
    else:
        import trio

        trio.run(referee, [argument.split("=", 1) for argument in sys.argv[1:]])


if __name__ == "__main__":
    main()
