"""Sees a run's result to the job's chat or webhook, and notes in the run what became of it."""

from __future__ import annotations

from typing import Final

import msgspec
import trio
from msgspec import structs

from clawtrio.automation.cron.firing import home_of
from clawtrio.automation.cron.job import Delivery, Job, Run, is_web_address
from clawtrio.automation.routes import is_served, named_channel
from clawtrio.automation.task import Task
from clawtrio.engine.engine import Engine
from clawtrio.envelope import Route
from clawtrio.errors import DeliveryError

CHAT_PATIENCE_S: Final = 5
POST_TIMEOUT_S: Final = 10
POST_PAUSES_S: Final = (0, 2, 10)
_LOOK_AGAIN_S: Final = 0.05


async def deliver(engine: Engine, job: Job, task: Task, run: Run, reply: str) -> Run:
    """A run whose reply cannot be delivered has failed, unless its job says `bestEffort`."""
    delivery = job.delivery or Delivery(mode="announce")
    try:
        if delivery.mode == "webhook" and (reply or run.status == "error"):
            await post(engine, job, str(delivery.to), structs.replace(run, summary=reply or None), run.run_id, {})
            return structs.replace(run, delivery_status="delivered")
        if delivery.mode == "announce" and reply and (task.route.to or delivery.to or named_channel(engine, delivery)):
            route = task.route if task.route.to else Route(channel=named_channel(engine, delivery) or "webchat")
            return await _follow(engine, (home_of(engine.config, job), task.session_key), route, run)
    except DeliveryError as error:
        run = structs.replace(run, delivery_status="not-delivered", delivery_error=str(error))
        if run.status == "ok" and not delivery.best_effort:
            return structs.replace(run, status="error", completion_status=None, error=f"Not delivered. {error}")
    return run


async def _follow(engine: Engine, sessions: tuple[str, ...], route: Route, run: Run) -> Run:
    """The reply is in the outbox, if there is a chat for it."""
    if not all([await engine.delivery.permits(key, route) for key in sessions]):
        return structs.replace(run, delivery_status="not-delivered", delivery_error="The send policy forbids it.")
    if not route.to:
        raise DeliveryError("No chat is known for it. Give the job both a channel and a chat.")
    if not is_served(engine, route.channel):
        raise DeliveryError(f"The channel {route.channel} is not configured. The reply waits until it is.")
    with trio.move_on_after(CHAT_PATIENCE_S):
        while run.run_id in engine.delivery.waiting_ids(route):  # noqa: ASYNC110
            await trio.sleep(_LOOK_AGAIN_S)
        if refusal := engine.delivery.refusals.get(run.run_id):
            raise DeliveryError(engine.config.redact(refusal))
        # Among several nodes another may have the channel. After a restart its answer is forgotten.
        is_known = not engine.nodes.are_several and engine.uptime_s * 1000 >= engine.clock() - run.ts
        return structs.replace(run, delivery_status="delivered" if is_known else "unknown")
    late = f"{route.channel} had not taken the reply after {CHAT_PATIENCE_S} s. It was left in the outbox."
    return structs.replace(run, delivery_status="unknown", delivery_error=late)


async def post(engine: Engine, job: Job, url: str, run: Run, idempotency_key: str, more: dict[str, str]) -> None:
    from clawtrio.http import HttpClient, HttpError

    if not is_web_address(url):
        raise DeliveryError("The webhook's address is not a URL in ASCII, or has a password.")
    body = msgspec.json.encode({**msgspec.to_builtins(run), **more, "job": {"id": job.id, "name": job.name}})
    headers = {"content-type": "application/json", "idempotency-key": idempotency_key}
    if token := engine.config.cron.webhook_token:
        headers["authorization"] = f"Bearer {token}"
    async with HttpClient(engine.config.environ) as client:
        for pause_s in POST_PAUSES_S:
            await trio.sleep(pause_s)
            problem = f"The webhook did not answer within {POST_TIMEOUT_S} s."
            try:
                with trio.move_on_after(POST_TIMEOUT_S):
                    async with client.stream("POST", url.strip(), headers=headers, body=body) as response:
                        if 200 <= response.status < 300:
                            return
                    problem = f"The webhook answered with HTTP status {response.status}."
                    if response.status < 500 and response.status not in (408, 429):
                        break
            except HttpError as error:
                problem = f"{error}."
    raise DeliveryError(problem)
