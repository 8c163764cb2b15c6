"""Run inside the rig: SCENARIO GATEWAY OPENCLAW."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import trio
from client import TOKEN, open_client
from gateway import Gateway
from model import open_model


async def commands(gateway, openclaw):
    home = gateway.home.with_name("client")
    home.mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "NODE_COMPILE_CACHE": str(home / "cache")}
    env |= {"OPENCLAW_GATEWAY_URL": f"ws://127.0.0.1:{gateway.port}", "OPENCLAW_GATEWAY_TOKEN": TOKEN}

    async def cron(line):
        arguments = [openclaw, "cron", *line.split()]
        done = await trio.run_process(arguments, env=env, cwd=home, capture_stdout=True, stderr=sys.stderr)
        return done.stdout.decode()

    await gateway.start()
    job = json.loads(await cron("add --name hourly --every 1h --session isolated --message hello --no-deliver --json"))
    await cron("add --name daily --cron @daily --tz Europe/Berlin --session main --system-event wake")
    listed = await cron("list")
    assert job["id"] in listed
    assert "daily" in listed
    assert json.loads(await cron(f"run {job['id']} --wait"))["status"] == "ok"
    [entry] = json.loads(await cron(f"runs --id {job['id']}"))["entries"]
    assert entry["summary"] == "pong"
    assert json.loads(await cron(f"edit {job['id']} --every 2h"))["schedule"]["everyMs"] == 7_200_000
    command = json.loads(await cron("add --name where --every 1h --command pwd --command-cwd / --no-deliver --json"))
    assert json.loads(await cron(f"run {command['id']} --wait"))["status"] == "ok"
    assert json.loads(await cron(f"runs --id {command['id']}"))["entries"][0]["summary"] == "/"
    delivery = {"mode": "webhook", "to": "http://127.0.0.1/never-called"}
    assert json.loads(await cron(f"edit {job['id']} --webhook {delivery['to']}"))["delivery"] == delivery
    assert json.loads(await cron(f"rm {job['id']} --json"))["removed"]


async def takeover(gateway, openclaw):
    ours, gateway.command = gateway.command, [openclaw]
    await gateway.start()
    turn = {"sessionTarget": "isolated", "payload": {"kind": "agentTurn", "message": "hello"}}
    event = {"sessionTarget": "main", "payload": {"kind": "systemEvent", "text": "wake"}}
    specs = [
        {"schedule": {"kind": "every", "everyMs": 3_600_000}, **turn, "delivery": {"mode": "none"}},
        {"schedule": {"kind": "cron", "expr": "30 2 * * *", "tz": "Europe/Berlin"}, **event},
        {"schedule": {"kind": "at", "at": "2030-01-01T00:00:00Z"}, **turn, "enabled": False},
        {"schedule": {"kind": "cron", "expr": "5 9 15W * *"}, **turn, "payload": {"kind": "command", "argv": ["pwd"]}},
    ]
    async with open_client(gateway.port) as client:
        for number, spec in enumerate(specs):
            await client.call("cron.add", name=f"job {number}", wakeMode="now", **spec)
        theirs = (await client.call("cron.list", includeDisabled=True))["jobs"]
    gateway.stop()  # Killed, so that the jobs are still in the write-ahead log.

    def files():
        return {path.name: path.read_bytes() for path in (gateway.state / "state").iterdir() if path.is_file()}

    def essence(jobs):
        names = ("name", "enabled", "schedule", "sessionTarget", "payload")
        return {job["id"]: [*(job[name] for name in names), job["state"].get("nextRunAtMs")] for job in jobs}

    before, gateway.command = files(), ours
    await gateway.start()
    async with open_client(gateway.port) as client:
        taken = (await client.call("cron.list", includeDisabled=True))["jobs"]
    gateway.stop(signal.SIGTERM)
    assert len(taken) == len(specs)
    assert essence(taken) == essence(theirs), (taken, theirs)
    assert files() == before


async def main(scenario, command, openclaw, scratch):
    async with open_model() as model:
        model.script = lambda call: call.say("pong")
        gateway = Gateway(command, scratch / "gateway", model.port)
        gateway.configure()
        try:
            await {"commands": commands, "takeover": takeover}[scenario](gateway, openclaw)
            assert "Traceback" not in gateway.log.read_text(), gateway.log.read_text()
        finally:
            gateway.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        trio.run(main, *sys.argv[1:], Path(folder))
