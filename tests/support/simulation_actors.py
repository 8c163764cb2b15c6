"""What happens to the engine in a simulation.

To add an actor, write an async function of the simulation under `@actor`. It is started again and again, without
waiting for the last call, and is cancelled when the engine stops. It takes all its choices from `sim.random`, waits
with `sim.pause`, and sends with `post`, which puts the message under every check of the judge.
"""

import itertools

import trio

from clawtrio.context.summary import SUMMARY_SYSTEM_PROMPT
from clawtrio.envelope import OWNER, QueueOptions, Route, Sender, TurnOptions
from clawtrio.errors import ClawtrioError, DeliveryError, ModelError
from clawtrio.messages import Text, Usage, text_of
from clawtrio.testing import HeldCall, call
from clawtrio.tools.api import Tool
from tests.support.simulation_judge import MARK

ACTORS = []
SENDERS = (OWNER, OWNER, OWNER, Sender(id="device:a", owner=True), Sender(id="chat:guest", name="Guest"))
ROUTES = (Route(), Route(), Route(), Route(channel="chat", to="A"), Route(channel="chat", to="A", thread_id="7"))
WINDOW = 40_000


def actor(ticks_apart, share_of_seeds=0.5, to=ACTORS):
    """Each seed leaves some actors out, or the busiest would always hide what the others do."""

    def add(function):
        function.ticks_apart, function.share_of_seeds = ticks_apart, share_of_seeds
        to.append(function)
        return function

    return add


def post(sim, before="", key=None, **options):
    """Send a message whose text names its run id, so that it can be found wherever it gets to."""
    key = key or sim.random.choice(sim.keys)
    run_id = sim.judge.next_run_id()
    turn = sim.engine.post(key, f"{before} <{run_id}>".strip(), run_id=run_id, **options)
    sim.judge.posted(turn.message)
    sim.watchers.start_soon(_await_acceptance, sim.judge, turn, sim.judge.life)
    return turn


async def _await_acceptance(judge, turn, life):
    try:
        await turn.accepted()
    except ClawtrioError:
        judge.answered_sender(turn.run_id, life, accepted=False)
    else:
        judge.answered_sender(turn.run_id, life, accepted=True)


@actor(ticks_apart=12, share_of_seeds=1)
async def send(sim):
    post(sim)


@actor(ticks_apart=20)
async def send_from_elsewhere(sim):
    post(sim, sender=sim.random.choice(SENDERS), route=sim.random.choice(ROUTES))


@actor(ticks_apart=30)
async def send_with_options(sim):
    choose = sim.random.choice
    mode = choose(("steer", "followup", "collect", "interrupt", None))
    options = choose((TurnOptions(), TurnOptions(lane="side"), TurnOptions(timeout_s=0.25)))
    post(sim, queue=QueueOptions(mode=mode, cap=choose((None, 2))), options=options)


@actor(ticks_apart=40)
async def send_in_background(sim):
    post(sim, options=TurnOptions(background=True, lane=sim.random.choice(("main", "side"))))


@actor(ticks_apart=40)
async def send_again(sim):
    if sim.judge.accepted:
        message = sim.judge.sent[sim.random.choice(sorted(sim.judge.accepted))]
        turn = sim.engine.post(message.session_key, f"again <{message.run_id}>", run_id=message.run_id)
        sim.judge.repeated(await turn.outcome())


@actor(ticks_apart=50)
async def command(sim):
    post(sim, sim.random.choice(("/steer", "/steer", "/new", "/stop", "/compact", "/queue collect", "/status")))


@actor(ticks_apart=40)
async def abort(sim):
    key = sim.random.choice(sim.keys)
    run_id = sim.random.choice([None, *(state.run_id for state in sim.engine.turns.pending(key))])
    by = sim.random.choice(SENDERS)
    sim.judge.aborted(await sim.engine.abort(key, run_id, by=by))


@actor(ticks_apart=80, share_of_seeds=0.3)
async def reset(sim):
    key = sim.random.choice(sim.keys)
    with sim.judge.may_create(key):
        await sim.engine.sessions.reset(key)


@actor(ticks_apart=60, share_of_seeds=0.3)
async def delete(sim):
    key = sim.random.choice(sim.keys)
    with sim.judge.deleting(key):
        await sim.engine.sessions.delete(key)


@actor(ticks_apart=30)
async def compact(sim):
    await sim.engine.sessions.compact(sim.random.choice(sim.keys))


@actor(ticks_apart=40, share_of_seeds=0.3)
async def add_aside(sim):
    key, sessions = sim.random.choice(sim.keys), sim.engine.sessions
    with sim.judge.may_create(key):
        if sim.random.random() < 0.5:
            await sessions.inject(key, "Shown to people only.")
        else:
            await sessions.add_custom_message(key, "note", "Shown to the model.")


@actor(ticks_apart=60, share_of_seeds=0.3)
async def fill_disk(sim):
    sim.disk_is_full = True
    await sim.pause(0, 1, 4, 30)
    sim.disk_is_full = False


class RandomModel:
    context_window = WINDOW

    def __init__(self, sim):
        self._sim, self._numbers = sim, itertools.count()
        self._fault_rate, self._fill_rate = sim.random.choice((0, 0.15)), sim.random.choice((0, 0.1, 0.4))

    async def complete(self, request, on_delta, /):
        sim, held = self._sim, HeldCall(request, on_delta)
        is_summary = request.system == SUMMARY_SYSTEM_PROMPT
        is_turn = not is_summary and "Nobody sees this turn" not in request.system
        with sim.judge.model_call(request, "turn" if is_turn else "summary" if is_summary else "flush"):
            await sim.pause(0, 1, 4, 20)
            if is_turn and sim.random.random() < 0.3:
                held.stream("Well. ")
                await sim.pause(0, 8)
            if not sim.is_calm and sim.random.random() < self._fault_rate:
                fault = sim.random.choice(("overflow", "overflow", "overloaded", "network", "bad_request", None))
                held.answer(ModelError("A planned fault.", fault) if fault else "")
            elif is_summary:
                held.answer("Notes: " + " ".join(f"<{each}>" for each in MARK.findall(held.text)))
            else:
                held.answer(self._reply() if is_turn else "NO_REPLY", self._usage(request))
            return await held._result()

    def _reply(self):
        choose = self._sim.random.choice
        calls = [call("work", number=next(self._numbers)) for _ in range(choose((0, 0, 0, 1, 1, 2)))]
        return calls or choose(("Done.", "Done.", "NO_REPLY"))

    def _usage(self, request):
        tokens = 1000 + sum(len(text_of(message.content)) for message in request.messages) // 4
        if self._sim.random.random() < self._fill_rate:
            tokens = self._sim.random.choice((17_000, 25_000, WINDOW - 100))  # A flush, a summary too, no room at all.
        return Usage(input=tokens, output=7, total_tokens=tokens + 7)


def tool_for(sim):
    async def work(arguments, context):
        run_id = context.message.run_id
        with sim.judge.tool_call(run_id, arguments["number"]):
            if sim.random.random() < 0.25:
                sim.judge.lending[run_id] += 1
                async with context.waiting():
                    await sim.pause(0, 4, 20)
                sim.judge.lending[run_id] -= 1
            try:
                await sim.pause(0, 1, 4, 20)
            finally:
                with trio.CancelScope(shield=True):
                    await sim.pause(0, 0, 4)
        return (Text("worked"),)

    parameters = {"type": "object", "properties": {"number": {"type": "integer"}}}
    return Tool(name="work", description="Work.", parameters=parameters, run=work, owner_only=False)


def courier_for(sim):
    async def deliver(outgoing):
        await sim.pause(0, 4)
        if not sim.is_calm and sim.random.random() < 0.2:
            raise DeliveryError("Later.", retry_after_s=0.25)
        sim.judge.delivered(outgoing)

    return deliver
