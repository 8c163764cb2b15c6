"""Tells those who have asked for it that a job has failed: each time, or when it keeps failing."""

from __future__ import annotations

import logging

from msgspec import convert, structs, to_builtins

from clawtrio import keys
from clawtrio.automation.cron.delivery import post
from clawtrio.automation.cron.firing import failure_destinations, home_of
from clawtrio.automation.cron.job import FailureAlert, Job, Recipient, Run
from clawtrio.automation.routes import home_session, named_channel, route_to
from clawtrio.automation.task import failure_notice
from clawtrio.config.automation import FailureAlertSettings
from clawtrio.engine.engine import Engine
from clawtrio.errors import DeliveryError, InvalidRequest

log = logging.getLogger("clawtrio.automation")


def is_alert_due(settings: FailureAlertSettings, job: Job, now_ms: int) -> bool:
    """For a job that has just failed, and does not have that in its state yet."""
    is_wanted = settings.enabled if job.failure_alert is None else job.failure_alert is not False
    own = job.failure_alert if isinstance(job.failure_alert, FailureAlert) else FailureAlert()
    cooldown_ms = settings.cooldown_ms if own.cooldown_ms is None else own.cooldown_ms
    last_ms = job.state.last_failure_alert_at_ms
    has_cooled = last_ms is None or not 0 <= now_ms - last_ms < cooldown_ms
    return is_wanted and not job.is_best_effort and has_cooled and _failures(job) >= (own.after or settings.after)


async def tell_of_failure(engine: Engine, job: Job, run: Run) -> bool:
    """Returns whether that counts as an alert."""
    recipients = []
    if destinations := failure_destinations(engine.config, job):
        recipients.append(_combined(engine, destinations))
    if is_alert := is_alert_due(engine.config.cron.failure_alert, job, run.ts):
        own_chat = job.delivery if job.delivery and job.delivery.mode == "announce" and job.maker.owner else None
        recipients.append(_combined(engine, [own_chat, engine.config.cron.failure_alert, job.failure_alert]))
    text = failure_notice(job.name, run.error, _failures(job))
    for number, recipient in enumerate(dict.fromkeys(recipients)):
        try:
            await _tell(engine, job, run, recipient, text, f"{run.run_id}:failure:{number}")
        except (DeliveryError, InvalidRequest) as error:
            log.warning("Word of the failure of the job %r was not delivered. %s", job.name, error)
    return is_alert


def _failures(job: Job) -> int:
    return job.state.consecutive_errors + 1


def _combined(engine: Engine, settings: list[object]) -> Recipient:
    """Each setting is laid over those before it. It keeps nothing of their address if it leads elsewhere."""
    so_far = Recipient()
    for setting in settings:
        if setting and setting is not True:
            layer = convert(setting, Recipient, from_attributes=True)
            layer = structs.replace(layer, channel=named_channel(engine, layer) or layer.channel)
            if layer.channel not in (None, so_far.channel) or (layer.mode == "announce" and so_far.is_webhook):
                so_far = Recipient()
            elif layer.to:
                so_far = structs.replace(so_far, mode=None, thread_id=None)
            so_far = convert(to_builtins(so_far) | to_builtins(layer), Recipient)
    return so_far if so_far.is_webhook else structs.replace(so_far, mode=None)


async def _tell(engine: Engine, job: Job, run: Run, recipient: Recipient, text: str, message_id: str) -> None:
    config = engine.config
    if recipient.is_webhook:
        more = {"jobName": job.name, "message": text}
        await post(engine, job, str(recipient.to), structs.replace(run, summary=None), message_id, more)
        return
    # An error can describe the owner's account, so a guest's chat is no place for it.
    home = home_of(config, job)
    if not job.maker.owner or keys.agent_of(home, config.default_agent) not in config.agents_by_id:
        home = home_session(config, config.default_agent)
    route = await route_to(engine, recipient, home)
    if route.to:
        await engine.delivery.send(home, route, text, message_id)
    else:
        await engine.sessions.inject(home, text)
