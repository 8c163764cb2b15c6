"""Sending messages, waiting for them and stopping them."""

from __future__ import annotations

from typing import Annotated, Final

import trio
from msgspec import Meta, structs

from clawtrio.engine.turn import Turn
from clawtrio.envelope import Outcome, Route, TurnOptions
from clawtrio.errors import InvalidRequest
from clawtrio.gateway.attachments import Upload, unpack
from clawtrio.gateway.hub import Call, Method
from clawtrio.gateway.methods.keys import full_key, key_by
from clawtrio.gateway.protocol import ADMIN, WRITE, Json, Params, Refusal, present
from clawtrio.gateway.views import assistant_message, explanation

Duration = Annotated[float, Meta(ge=0)]


class Message(Params, frozen=True, kw_only=True):
    message: str = ""
    idempotency_key: str | None = None
    agent_id: str | None = None
    attachments: tuple[Upload, ...] | None = None
    thinking: str | None = None
    timeout_ms: Duration | None = None
    deliver: bool | None = None


class Send(Message, frozen=True, kw_only=True):
    session_key: str


class SessionSend(Message, frozen=True, kw_only=True):
    key: str


class AgentTurn(Message, frozen=True, kw_only=True):
    session_key: str | None = None
    session_id: str | None = None
    timeout: Duration | None = None
    model: str | None = None
    provider: str | None = None
    extra_system_prompt: str | None = None
    channel: str | None = None
    to: str | None = None
    reply_channel: str | None = None
    reply_to: str | None = None


class Abort(Params, frozen=True):
    session_key: str
    run_id: str | None = None
    agent_id: str | None = None


class SessionAbort(Params, frozen=True):
    key: str
    run_id: str | None = None
    agent_id: str | None = None


class Wait(Params, frozen=True):
    run_id: str
    timeout_ms: Duration = 30_000


class Inject(Params, frozen=True):
    session_key: str
    message: Annotated[str, Meta(min_length=1)]
    agent_id: str | None = None


async def post(
    call: Call, key: str, params: Message, options: TurnOptions | None = None, route: Route | None = None
) -> tuple[Turn, bool]:
    """The turn, and whether its run id was pending already. Unless it is to be delivered, nothing here waits."""
    engine, run_id = call.engine, params.idempotency_key
    images, files = unpack(params.attachments or ())
    if params.deliver and route is None:
        route = await _last_route(call, key)
    options = options or TurnOptions()
    timeout_s = options.timeout_s or (params.timeout_ms or 0) / 1000 or None
    call.operator.has_posted = True
    is_twin = bool(run_id and engine.turns.handle(run_id))
    turn = engine.post(
        key,
        params.message + files,
        run_id=run_id,
        images=images,
        sender=call.operator.sender,
        route=route,
        options=structs.replace(options, thinking=params.thinking or None, timeout_s=timeout_s),
        commands=not files,  # What a file says is never a directive.
    )
    return turn, is_twin


async def acknowledge(call: Call, turn: Turn, response: Json) -> None:
    """Wait until the message is on disk. If it is a new one, `response` goes out then, before any event of its run."""

    def respond() -> None:
        call.answer(response)
        call.operator.after_acceptance()

    waiting = call.gateway.on_accepted
    waiting.setdefault(turn, []).append(respond)
    try:
        await turn.accepted()
    finally:
        waiting.pop(turn, None)


async def _last_route(call: Call, key: str) -> Route | None:
    row = await call.engine.sessions.get(key)
    if row is None or not (row.stored.get("lastChannel") and row.stored.get("lastTo")):
        return None
    channel, to, account, thread = (
        row.stored.get(f"last{name}") for name in ("Channel", "To", "AccountId", "ThreadId")
    )
    return Route(
        channel=str(channel), to=str(to), account_id=account and str(account), thread_id=thread and str(thread)
    )


async def send_to(call: Call, key: str, params: Message, more: Json | None = None) -> Json | None:
    turn, is_twin = await post(call, key, params)
    response = {"runId": turn.run_id, "status": "in_flight" if is_twin else "started", **(more or {})}
    if turn.message.command and turn.message.text.strip().lower() == "/stop":
        doomed = _abortable(call, key)
        response |= {"ok": True, "aborted": bool(doomed), "runIds": doomed}
    await acknowledge(call, turn, response)
    if not call.responses_due:
        return None
    return response | _result(await turn.outcome()) if turn.origin == "repeated" else response


def _abortable(call: Call, key: str) -> list[str]:
    states = sorted(call.engine.turns.pending(key), key=lambda state: state.phase != "queued")
    turns = filter(None, (call.engine.turns.handle(state.run_id) for state in states))
    return [turn.run_id for turn in turns if call.operator.sender.may_abort(turn.message.sender)]


def _result(outcome: Outcome) -> Json:
    went_well = outcome.status in ("answered", "silent")
    return present(
        runId=outcome.run_id,
        status="ok" if went_well else "error",
        endedAt=outcome.ended_at,
        error=None if went_well else explanation(outcome),
        outcome=outcome,
    )


async def send(call: Call, params: Send) -> Json | None:
    return await send_to(call, full_key(call.engine, params.session_key, params.agent_id), params)


async def send_to_session(call: Call, params: SessionSend) -> Json | None:
    return await send_to(call, full_key(call.engine, params.key, params.agent_id), params)


async def agent(call: Call, params: AgentTurn) -> Json | None:
    """Answered twice: when the message is accepted, and when it has ended."""
    engine, written, call.responses_due = call.engine, params.session_key, 2
    if params.session_id and not written:
        written = await key_by(engine, "sessionId", params.session_id)
    options = TurnOptions(
        model="/".join(filter(None, (params.provider, params.model))) if params.model else None,
        timeout_s=params.timeout,
        instructions=params.extra_system_prompt,
    )
    channel, to = params.reply_channel or params.channel, params.reply_to or params.to
    route = Route(channel=channel, to=to) if params.deliver and channel and to else None
    turn, _ = await post(call, full_key(engine, written, params.agent_id), params, options, route)
    accepted_at = turn.message.accepted_at
    accepted = {"runId": turn.run_id, "sessionKey": turn.session_key, "status": "accepted", "acceptedAt": accepted_at}
    await acknowledge(call, turn, accepted)
    if call.responses_due == 2:
        call.answer(accepted)
    with call.while_connected():
        outcome = await turn.outcome()
        if outcome.status not in ("answered", "silent"):
            why = explanation(outcome)
            raise Refusal(why, "UNAVAILABLE", payload={**_result(outcome), "summary": why})
        carrier = await engine.turns.get(outcome.answered_by) if outcome.answered_by else None
        text = carrier.outcome.text if carrier and carrier.outcome else outcome.text
        usage = {"input": outcome.input_tokens, "output": outcome.output_tokens}
        meta = {"durationMs": max(outcome.ended_at - accepted_at, 0), "aborted": False, "agentMeta": {"usage": usage}}
        result = {"payloads": [{"text": text, "mediaUrl": None}] if text else [], "meta": meta}
        return {"runId": turn.run_id, "status": "ok", "summary": "completed", "result": result}
    return None


async def wait(call: Call, params: Wait) -> Json:
    if turn := call.engine.turns.handle(params.run_id):
        with call.while_connected(), trio.move_on_after(params.timeout_ms / 1000):
            return _result(await turn.outcome())
    elif (state := await call.engine.turns.get(params.run_id)) and state.outcome:
        return _result(state.outcome)
    return {"runId": params.run_id, "status": "timeout"}


async def abort(call: Call, params: Abort) -> Json:
    key, sender = full_key(call.engine, params.session_key, params.agent_id), call.operator.sender
    turn = call.engine.turns.handle(params.run_id or "")
    if turn and not sender.may_abort(turn.message.sender):
        raise InvalidRequest("unauthorized: only its sender or an admin can stop this run")
    stopped = await call.engine.abort(key, params.run_id or None, by=sender)
    return {"ok": True, "aborted": bool(stopped), "runIds": stopped}


async def abort_session(call: Call, params: SessionAbort) -> Json:
    result = await abort(call, Abort(params.key, params.run_id, params.agent_id))
    last = result["runIds"][-1] if result["aborted"] else None
    return {**result, "abortedRunId": last, "status": "aborted" if last else "no-active-run"}


async def inject(call: Call, params: Inject) -> Json:
    key = full_key(call.engine, params.session_key, params.agent_id)
    entry_id = await call.engine.sessions.inject(key, params.message)
    final = {"runId": f"inject:{entry_id}", "sessionKey": key, "seq": 1, "state": "final"}
    call.gateway.announce("chat", {**final, "message": assistant_message(params.message, call.engine.clock())})
    return {"ok": True, "messageId": entry_id}


METHODS: Final = (
    Method("chat.send", WRITE, Send, send),
    Method("chat.abort", WRITE, Abort, abort),
    Method("chat.inject", ADMIN, Inject, inject),
    Method("sessions.send", WRITE, SessionSend, send_to_session),
    Method("sessions.abort", WRITE, SessionAbort, abort_session),
    Method("agent", WRITE, AgentTurn, agent),
    Method("agent.wait", WRITE, Wait, wait),
)
