"""The task for one run of a job: in which session, with which rights, and for which chat."""

from __future__ import annotations

from typing import Final

from msgspec import convert, structs

from clawtrio import keys
from clawtrio.automation.cron.job import Delivery, Job, check_served
from clawtrio.automation.routes import check_channel, home_session, route_to
from clawtrio.automation.task import Command, Task
from clawtrio.config.resolved import Config
from clawtrio.engine.choices import checked_level
from clawtrio.engine.engine import Engine
from clawtrio.envelope import Route, TurnOptions
from clawtrio.errors import InvalidRequest

DEFAULT_TIMEOUT_S: Final = 3600
COMMAND_TIMEOUT_S: Final = 600


def home_of(config: Config, job: Job) -> str:
    return home_session(config, keys.agent_id(job.agent_id or config.default_agent), job.session_key)


def agent_of(config: Config, job: Job) -> str:
    return keys.agent_of(session_of(config, job), config.default_agent)


def session_of(config: Config, job: Job) -> str:
    home = home_of(config, job)
    if job.session_target in ("main", "current"):
        return home
    agent_id = keys.agent_id(job.agent_id) if job.agent_id else keys.agent_of(home, config.default_agent)
    return keys.canonical_key(job.session_name, agent_id)


def failure_destinations(config: Config, job: Job) -> list[object]:
    """The config's and the job's, where they are set. They hear of each failure in place of the job's chat."""
    both = (config.cron.failure_destination, job.delivery and job.delivery.failure_destination)
    return [each for each in both if each and any(structs.astuple(each)) and not job.is_best_effort]


def check(engine: Engine, job: Job) -> None:
    """Raises what would keep the job from ever running."""
    check_served(job)
    if job.delivery and job.delivery.mode == "announce":
        check_channel(engine, job.delivery)
    for recipient in job.failure_recipients:
        if not recipient.is_webhook:
            check_channel(engine, recipient)
    engine.sessions.key(home_of(engine.config, job))
    agent = engine.config.agent(agent_of(engine.config, job))
    if job.payload.model:
        engine.models.resolve(job.payload.model, agent)
    checked_level("thinkingLevel", job.payload.thinking)


def run_prefix(job: Job) -> str:
    """The same until the run is in the job's state, so that a crash cannot make two runs of one."""
    return f"cron:{job.id}:{job.state.runs + 1}:"


def run_id(job: Job, due_ms: int) -> str:
    return f"{run_prefix(job)}{due_ms}"


async def task_for(engine: Engine, job: Job, due_ms: int, not_before_ms: int = 0) -> Task:
    key, home = session_of(engine.config, job), home_of(engine.config, job)
    payload, delivery = job.payload, job.delivery or Delivery(mode="announce")
    announces = delivery.mode == "announce"
    route = await route_to(engine, delivery, home) if announces else Route()
    if not engine.still_has_rights(job.maker, home, route):
        raise InvalidRequest("Whoever made this job no longer has the rights that it was made with.")
    is_command = payload.kind == "command"
    usual_timeout_s = COMMAND_TIMEOUT_S if is_command else DEFAULT_TIMEOUT_S
    return Task(
        id=run_id(job, due_ms),
        kind="cron",
        title=job.name,
        created_at=engine.clock(),
        session_key=key,
        text=f"[Scheduled job {job.name!r}, id {job.id}, is due now]\n{payload.words}",
        sender=job.maker,
        route=route,
        options=TurnOptions(
            lane="main" if job.session_target == "main" else "cron-nested",
            model=payload.model,
            thinking=payload.thinking,
            timeout_s=usual_timeout_s if payload.timeout_seconds is None else payload.timeout_seconds or None,
            tools=payload.tools_allow,
            quiet_failure=job.state.consecutive_errors > 0 or bool(failure_destinations(engine.config, job)),
        ),
        command=convert(payload, Command, from_attributes=True) if is_command else None,
        stage="waiting",
        source_id=job.id,
        due_at=not_before_ms,
        fresh=job.is_isolated,
        show_in=home if announces and not route.to and key != home else None,
    )
