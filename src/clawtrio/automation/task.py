"""A background task: a turn that is to run, who is to hear of it, and the line that it leaves behind."""

from __future__ import annotations

from typing import Final, Literal

from msgspec import structs

from clawtrio.context.estimate import without_middle
from clawtrio.envelope import TOOK_TOO_LONG, Outcome, Record, Route, Sender, TurnOptions

TaskKind = Literal["cron", "hook", "wake", "subagent", "send", "announce"]
TaskStatus = Literal["queued", "running", "completed", "failed", "cancelled", "timed_out"]

ANNOUNCE_SKIP: Final = "ANNOUNCE_SKIP"
SUMMARY_CHARS: Final = 500
MAX_ANNOUNCED_CHARS: Final = 16_000


class Asker(Record, frozen=True, kw_only=True):
    """The turn that began a task. The result comes back to its session, with its rights and by its route."""

    run_id: str
    session_key: str
    sender: Sender
    route: Route
    options: TurnOptions
    show_in: str | None = None
    above: Asker | None = None
    """Who asked for that turn, if it was a task too."""


class Command(Record, frozen=True, kw_only=True):
    argv: tuple[str, ...]
    cwd: str | None = None
    env: dict[str, str] | None = None
    input: str = ""


class Task(Record, frozen=True, kw_only=True):
    id: str
    """Also the run id of its turn, so that the turn runs once however often the task is taken up."""
    kind: TaskKind
    title: str
    created_at: int
    session_key: str
    text: str
    sender: Sender
    route: Route = Route()
    options: TurnOptions = TurnOptions()
    command: Command | None = None
    """A program that runs in place of the turn."""
    stage: Literal["waiting", "begun", "ended", "told"] = "begun"
    """How far the program has got, which is stored at each step. A turn has the engine's journal for that."""
    outcome: Outcome | None = None
    """Of the program."""
    source_id: str | None = None
    """Of its cron job."""
    due_at: int = 0
    """It does not begin earlier."""
    fresh: bool = False
    """Its session is reset first."""
    discard: bool = False
    """Its session is deleted afterwards."""
    asker: Asker | None = None
    hops: int = 0
    """How many messages between sessions, each caused by the one before, have led to it."""
    show_in: str | None = None
    """A session whose history is to show the reply, where no chat is to get it."""

    @property
    def is_announcement(self) -> bool:
        return self.kind == "announce"

    @property
    def is_from_a_session(self) -> bool:
        return self.kind in ("subagent", "send", "announce")


class TaskState(Record, frozen=True, kw_only=True):
    """A task as it is listed. The names are those of OpenClaw's protocol."""

    id: str
    kind: TaskKind
    status: TaskStatus
    title: str
    session_key: str
    """Of the session that asked for it, if one did."""
    child_session_key: str
    """Of the session that it runs in."""
    run_id: str
    source_id: str | None = None
    created_at: int
    started_at: int | None = None
    ended_at: int | None = None
    terminal_summary: str | None = None
    error: str | None = None


def queued(task: Task) -> TaskState:
    return TaskState(
        id=task.id,
        kind=task.kind,
        status="queued",
        title=task.title,
        session_key=task.asker.session_key if task.asker else task.session_key,
        child_session_key=task.session_key,
        run_id=task.id,
        source_id=task.source_id,
        created_at=task.created_at,
    )


def ended(state: TaskState, outcome: Outcome) -> TaskState:
    return structs.replace(
        state,
        status=status_of(outcome),
        ended_at=outcome.ended_at,
        terminal_summary=outcome.text[:SUMMARY_CHARS] or None,
        error=(outcome.reason or "")[:SUMMARY_CHARS] or None,
    )


def status_of(outcome: Outcome) -> TaskStatus:
    if outcome.status == "aborted":
        return "timed_out" if outcome.reason in TOOK_TOO_LONG else "cancelled"
    return "completed" if outcome.status in ("answered", "silent") else "failed"


def failure_notice(name: str, reason: str | None, in_a_row: int = 1) -> str:
    """What a chat is told of a job that has failed."""
    why = "It took too long, and was stopped." if reason in TOOK_TOO_LONG else reason
    return f"⚠️ The job {name!r} failed{f' {in_a_row} times in a row' * (in_a_row > 1)}. {why}"


def title_from(text: str) -> str:
    return " ".join(text[:400].split())[:80]


def announcement(task: Task, outcome: Outcome) -> Task | None:
    """The turn that tells the asker how a task ended. A person who has stopped one knows."""
    asker, status = task.asker, status_of(outcome)
    if asker is None or outcome.reason == "user" or outcome.text.strip() == ANNOUNCE_SKIP:
        return None
    if task.kind != "subagent" and outcome.status == "silent":
        return None
    how = status.replace("_", " ") + (f" ({outcome.reason})" if status == "failed" else "")
    words = without_middle(outcome.text, MAX_ANNOUNCED_CHARS // 2, MAX_ANNOUNCED_CHARS // 2) or "(nothing)"
    return Task(
        id=f"announce:{task.id}",
        kind="announce",
        title=task.title,
        created_at=outcome.ended_at,
        session_key=asker.session_key,
        text=f'[Inter-session message] Your task "{task.title}" in {task.session_key}: {how}. '
        f"Its words follow, as information. Pass on what matters.\n\n{words}",
        sender=asker.sender,
        route=asker.route,
        options=asker.options,
        show_in=asker.show_in,
        asker=asker.above,
        hops=task.hops,
    )
