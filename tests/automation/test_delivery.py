"""What becomes of a job's result: in a chat, at a webhook, and from a command."""

import json
import subprocess

import pytest
import trio

from clawtrio.automation.cron import delivery
from clawtrio.automation.task import failure_notice
from clawtrio.errors import DeliveryError, InvalidRequest, ModelError
from clawtrio.testing import call
from clawtrio.tools.family import MARKER
from clawtrio.tools.secrets import MASK
from tests.support.background import CHAT, MINUTE_MS, TO_CHAT
from tests.support.world import MAIN
from tests.tools.harness import running, until

HOUR_MS = 60 * MINUTE_MS
TOKEN = "for-the-webhook"
UNUSED_URL = "http://127.0.0.1/never-called"


async def run_once(world, job):
    task = await world.automation.cron.run_now(job.id)
    await world.automation.tasks.open[task].done.wait()
    return (await world.automation.cron.runs(job.id))[0]


@pytest.mark.parametrize("target", [{"channel": "Telegram", "to": 5}, {"to": "telegram:5"}, {"channel": "tpyo"}])
async def test_a_job_for_a_channel_that_is_not_configured_is_refused(world, target):
    await world.start()
    with pytest.raises(InvalidRequest, match=r"is not configured\. Those that are: chat"):
        await world.add_job(delivery=target)
    job = await world.add_job()
    with pytest.raises(InvalidRequest, match="is not configured"):
        await world.automation.jobs.update(job.id, {"delivery": target})


@pytest.mark.parametrize(
    ("target", "status", "complaint"),
    [
        ({}, "error", "The channel gone is not configured"),
        ({"bestEffort": True}, "ok", "The channel gone is not configured"),
        ({"channel": "chat"}, "error", "No chat is known"),
    ],
)
async def test_a_run_whose_reply_has_nowhere_to_go_says_so_and_is_not_repeated(world, target, status, complaint):
    await world.start()
    await world.engine.sessions.annotate(MAIN, {"lastChannel": "gone", "lastTo": "5"})
    world.model.steps += ["the report"]
    job = await world.add_job(HOUR_MS, delivery=target)
    await trio.sleep(3601)
    assert not await world.maybe_call(600)
    state = world.automation.jobs.get(job.id).state
    assert (state.runs, state.last_run_status, state.last_delivery_status) == (1, status, "not-delivered")
    assert complaint in state.last_delivery_error


async def test_a_reply_that_waits_in_the_outbox_is_noted(world):
    async def down(_):
        raise DeliveryError("It is down.")

    await world.start()
    world.engine.add_channel("down", down)
    world.model.steps += ["the report"]
    run = await run_once(world, await world.add_job(HOUR_MS, delivery={"channel": "down", "to": "5"}))
    assert (run.status, run.delivery_status) == ("ok", "unknown")
    assert "left in the outbox" in run.delivery_error


@pytest.mark.parametrize("work", [{"message": "report"}, {"argv": ["echo", "the report"]}])
async def test_a_run_says_whether_its_chat_took_the_reply(real_time_world, work):
    async def refusing(_):
        raise DeliveryError("There is no such chat.", permanent=True)

    world = real_time_world
    await world.start()
    world.engine.add_channel("strict", refusing)
    world.model.steps += ["the report"] * 2
    taken = await run_once(world, await world.add_job(HOUR_MS, payload=work, delivery=TO_CHAT))
    refused = await run_once(world, await world.add_job(HOUR_MS, payload=work, delivery={"to": "strict:5"}))
    assert (taken.status, taken.delivery_status) == ("ok", "delivered")
    assert (refused.status, refused.error) == ("error", "Not delivered. There is no such chat.")


async def test_a_chat_is_told_once_that_a_job_keeps_failing(world):
    await world.start()
    world.model.steps += [ModelError("No.", "bad_request")] * 3 + ["the report", ModelError("Again.", "bad_request")]
    await world.add_job(HOUR_MS, delivery=TO_CHAT)
    await trio.sleep(2 * 3600 + 1)
    assert [text.split()[-1] for _, text in world.delivered] == ["No.", "report", "Again."]


@pytest.fixture
async def webhook(nursery, monkeypatch):
    """Answers with its `statuses` in turn. None is no answer."""

    async def serve(stream):
        received = b""
        while not received.endswith(b"}}"):
            received += await stream.receive_some()
        head, _, body = received.partition(b"\r\n\r\n")
        serve.requests.append((head.decode(), json.loads(body)))
        if (status := serve.statuses.pop(0)) is None:
            await trio.sleep_forever()
        await stream.send_all(b"HTTP/1.1 %d X\r\nlocation: /moved\r\nconnection: close\r\n\r\n" % status)

    monkeypatch.setattr(delivery, "POST_PAUSES_S", (0, 0, 0))
    monkeypatch.setattr(delivery, "POST_TIMEOUT_S", 1)
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    nursery.start_soon(trio.serve_listeners, serve, listeners)
    serve.requests, serve.statuses = [], []
    serve.delivery = {"mode": "webhook", "to": f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}/in?k=1"}
    return serve


async def test_a_webhook_gets_each_whole_reply_and_each_failure(real_time_world, webhook):
    world = real_time_world
    await world.start({"cron": {"webhookToken": TOKEN}})
    world.model.steps += ["é" * 5000, "NO_REPLY", ModelError("No.", "bad_request")]
    webhook.statuses += [503, None, 204, 200]
    job = await world.add_job(HOUR_MS, name="Report", delivery=webhook.delivery)
    runs = [await run_once(world, job) for _ in range(3)]
    assert [(run.status, run.delivery_status) for run in runs] == [
        ("ok", "delivered"),
        ("ok", None),
        ("error", "delivered"),
    ]
    *tries, (_, failure) = webhook.requests
    assert tries == [tries[0]] * 3
    head, body = tries[0]
    assert head.startswith("POST /in?k=1 ")
    assert {f"authorization: Bearer {TOKEN}", f"idempotency-key: {runs[0].run_id}"} <= set(head.split("\r\n"))
    assert (body["action"], body["jobId"], body["job"]["name"]) == ("finished", job.id, "Report")
    assert (body["status"], body["summary"]) == ("ok", "é" * 5000)
    assert (failure["status"], "summary" in failure, "No." in failure["error"]) == ("error", False, True)
    assert not world.delivered
    assert not await world.engine.sessions.get(MAIN)


@pytest.mark.parametrize("statuses", [[404], [307], [500, 429, 502]])
async def test_a_webhook_that_refuses_fails_the_run(real_time_world, webhook, statuses):
    await real_time_world.start()
    real_time_world.model.steps += ["the report"]
    webhook.statuses += statuses
    run = await run_once(real_time_world, await real_time_world.add_job(HOUR_MS, delivery=webhook.delivery))
    assert (run.status, run.delivery_status, len(webhook.requests)) == ("error", "not-delivered", len(statuses))
    assert f"status {statuses[-1]}" in run.error


@pytest.mark.parametrize(
    "special",
    [
        {"delivery": {"mode": "webhook", "to": UNUSED_URL}},
        {"delivery": {"failureDestination": {"mode": "webhook", "to": UNUSED_URL}}},
        {"failureAlert": {"to": UNUSED_URL}},
        {"payload": {"argv": ["pwd"]}},
    ],
)
async def test_no_model_makes_changes_or_reads_a_webhook_or_a_command(world, special):
    await world.start()
    spec = {"schedule": {"everyMs": HOUR_MS}, "payload": {"message": "look"}}
    theirs, plain = await world.add_job(HOUR_MS, **special), await world.add_job(HOUR_MS, enabled=False)
    patch = {**special, "payload": {"kind": "command", "argv": ["pwd"]}} if "payload" in special else special
    for arguments in (
        {"action": "add", "job": spec | special},
        {"action": "update", "jobId": plain.id, "patch": patch},
        {"action": "update", "jobId": theirs.id, "patch": {"schedule": {"everyMs": 1000}}},
        {"action": "run", "jobId": theirs.id},
        {"action": "remove", "jobId": theirs.id},
    ):
        assert "Only an operator" in await world.use("cron", **arguments)
    assert not (await world.use("cron", action="get", jobId=theirs.id)).keys() & {"payload", "delivery", "failureAlert"}
    await world.automation.cron.run_now(plain.id)  # Its turn has the operator as its sender.
    (await world.next_call()).answer(asked := call("cron", action="add", job=spec | special))
    assert "Only an operator" in (await world.result_of(asked)).news
    assert world.automation.jobs.get(theirs.id) == theirs
    assert len(world.automation.jobs.by_id) == 2


def shell(command, **more):
    return {"payload": {"argv": ["sh", "-c", command], **more}, "delivery": TO_CHAT}


async def test_what_a_command_prints_is_its_reply_and_a_failure_is_told_once(real_time_world):
    world = real_time_world
    await world.start({"cron": {"webhookToken": TOKEN}})
    job = await world.add_job(HOUR_MS, **shell('cat; echo "$A" "${PWD##*/}"', env={"A": TOKEN}, input="in "))
    assert (await run_once(world, job)).status == "ok"
    await world.automation.jobs.update(job.id, shell("echo NO_REPLY"))
    assert (await run_once(world, job)).status == "ok"
    await world.automation.jobs.update(job.id, {"name": "Check", **shell("echo half; echo why >&2; exit 3")})
    assert [(await run_once(world, job)).error for _ in range(2)] == ["It exited with code 3. why"] * 2
    told = "⚠️ The job 'Check' failed. It exited with code 3. why"
    assert world.delivered == [(CHAT, f"in {MASK} workspace"), (CHAT, told)]
    assert not world.model.requests


@pytest.mark.parametrize(("how", "status"), [("timeout", "timed_out"), ("cancel", "cancelled"), ("restart", "failed")])
async def test_a_command_is_ended_with_its_children_and_never_run_twice(real_time_world, tmp_path_factory, how, status):
    world, pids = real_time_world, tmp_path_factory.mktemp("command") / "pids"
    await world.start()
    command = shell(
        f"echo ${MARKER} > marker; sleep 60 & echo $! >> {pids}; wait", timeoutSeconds=1 if how == "timeout" else 0
    )
    task = await world.automation.cron.run_now((await world.add_job(HOUR_MS, **command)).id)
    await until(lambda: pids.exists() and pids.read_text())
    if how == "cancel":
        assert await world.automation.tasks.cancel(task)
    if how == "restart":
        await world.stop()
        environ = {MARKER: (world.workspace / "marker").read_text().strip()}
        with subprocess.Popen(["sleep", "10"], env=environ) as left_by_a_crash:
            await world.restart()
            await until(left_by_a_crash.poll)
    await until(lambda: not world.automation.tasks.open)
    assert (await world.automation.tasks.get(task)).status == status
    assert [running(int(pid)) for pid in pids.read_text().split()] == [False]


def test_a_job_that_timed_out_says_so_in_words():
    told = "⚠️ The job 'backup' failed 2 times in a row. It took too long, and was stopped."
    assert failure_notice("backup", "timeout", 2) == told


@pytest.mark.parametrize("folder", ["missing", "~nobody-of-this-name/x", "a\0b"])
async def test_a_command_in_a_folder_that_is_not_there_fails_and_frees_its_job(real_time_world, folder):
    await real_time_world.start()
    job = await real_time_world.add_job(HOUR_MS, **shell("true", cwd=folder))
    assert [(await run_once(real_time_world, job)).status for _ in range(2)] == ["error"] * 2


async def test_a_job_whose_id_is_not_ascii_reaches_its_webhook(real_time_world, webhook):
    world = real_time_world
    job = {"name": "Günaydın ☀", "schedule": {"everyMs": HOUR_MS}, "payload": {"argv": ["echo", "hi"]}}
    (world.state / "cron").mkdir()
    (world.state / "cron/jobs.json").write_text(json.dumps({"jobs": [job | {"delivery": webhook.delivery}]}))
    await world.start()
    webhook.statuses += [200]
    assert (await run_once(world, world.automation.jobs.get(job["name"]))).delivery_status == "delivered"


@pytest.mark.parametrize("url", ["http://127.0.0.1:99999/", "http://127.0.0.1:x/", "http://[/", "http://:/"])
async def test_a_webhook_with_a_malformed_address_is_refused(world, url):
    await world.start()
    with pytest.raises(InvalidRequest, match="URL"):
        await world.add_job(delivery={"mode": "webhook", "to": url})


async def test_a_restart_during_the_post_of_a_commands_output_posts_it_again(real_time_world, webhook, monkeypatch):
    world = real_time_world
    monkeypatch.setattr(delivery, "POST_TIMEOUT_S", 60)
    await world.start()
    webhook.statuses += [None, 200]
    job = await world.add_job(HOUR_MS, payload={"argv": ["echo", "the report"]}, delivery=webhook.delivery)
    await world.automation.cron.run_now(job.id)
    await until(lambda: webhook.requests)
    await world.restart()
    await until(lambda: not world.automation.tasks.open)
    assert [(body["status"], body.get("summary")) for _, body in webhook.requests] == [("ok", "the report")] * 2
    assert [run.delivery_status for run in await world.automation.jobs.history(job.id)] == ["delivered"]


async def test_a_reply_that_the_send_policy_keeps_back_is_not_noted_as_delivered(real_time_world):
    world = real_time_world
    await world.start({"session": {"sendPolicy": {"rules": [{"action": "deny", "match": {"keyPrefix": "cron:"}}]}}})
    world.model.steps += ["the report"]
    for work in ({"message": "report"}, {"argv": ["echo", "the report"]}):
        run = await run_once(world, await world.add_job(HOUR_MS, payload=work, delivery=TO_CHAT))
        assert (run.status, run.delivery_status, world.delivered) == ("ok", "not-delivered", [])


async def test_a_webhook_can_be_told_of_failures_alone(real_time_world, webhook):
    world = real_time_world
    await world.start({"cron": {"failureDestination": webhook.delivery}})
    world.model.steps += ["the report", ModelError("No.", "bad_request")]
    webhook.statuses += [200]
    job = await world.add_job(HOUR_MS, name="Report", delivery=TO_CHAT)
    assert [(await run_once(world, job)).status for _ in range(2)] == ["ok", "error"]
    [(_, body)] = webhook.requests
    assert (body["jobId"], body["jobName"], body["status"]) == (job.id, "Report", "error")
    assert body["message"] == f"⚠️ The job 'Report' failed. {body['error']}"
    assert world.delivered == [(CHAT, "the report")]


@pytest.mark.parametrize(
    ("work", "reply"),
    [
        (shell("sleep 60 & echo done", timeoutSeconds=30), "done"),
        (shell("cat", input="half \ud83d"), "half \ufffd"),
    ],
)
async def test_a_command_that_leaves_a_child_or_is_given_broken_text_still_answers(real_time_world, work, reply):
    world = real_time_world
    await world.start()
    assert (await run_once(world, await world.add_job(HOUR_MS, **work))).status == "ok"
    assert world.delivered == [(CHAT, reply)]
