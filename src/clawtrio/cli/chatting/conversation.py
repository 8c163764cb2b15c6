"""One session's events, as lines on the screen."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Final

from clawtrio.cli.output import one_line
from clawtrio.cli.words import ending, exact, message_words, tool_calls, tool_line
from clawtrio.gateway.protocol import Json

if TYPE_CHECKING:
    from clawtrio.cli.chatting.screen import Screen

MAX_REMEMBERED_RUNS: Final = 1000


class Conversation:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self.key = ""
        self.runs: dict[str, str] = {}
        """Those that have not ended, and what each is doing."""
        self.approvals: dict[str, Json] = {}
        self._shown: dict[str, str] = {}
        # Events from while a connection catches up are read afterwards, and may tell of what is on the screen by then.
        self._echoed: deque[str] = deque(maxlen=MAX_REMEMBERED_RUNS)
        self._ended: deque[str] = deque(maxlen=MAX_REMEMBERED_RUNS)
        self._waiting: set[str] = set()
        self._steering: set[str] = set()

    def show_history(self, history: Json) -> None:
        rows, pending = history["messages"], {turn["runId"] for turn in history["pendingTurns"]}
        while history.get("inFlightRun") and rows and rows[-1].get("role") != "user":
            rows.pop()  # The running turn's reply holds these.
        if history["hasMore"]:
            self._screen.line(f"Earlier messages: clawtrio sessions show {self.key}")
        asked: list[str] = []
        for message in rows:
            role, words = message.get("role"), message_words(message)
            if role == "user":
                self._show_user(words)
                asked.append(_run_id_of(message))
                self._echoed.append(asked[-1])
            elif role == "assistant":
                self._screen.stream(words)
                self._screen.end_reply()
                for name, arguments in (calls := tool_calls(message)):
                    self._screen.line(f"● {tool_line(name, arguments)}")
                if why := ending(message):
                    self._screen.line(why)
                if not calls:
                    self._ended += (run_id for run_id in asked if run_id not in pending)
                    asked = []
            elif role == "compactionSummary":
                self._screen.line("The messages before this point were summarised.")

    def catch_up(self, history: Json) -> list[str]:
        """Take over the state of a new connection. Returns the runs that are no longer pending."""
        pending = {turn["runId"]: turn for turn in history["pendingTurns"]}
        self.runs |= dict.fromkeys(pending, "Working")
        self._waiting = {run_id for run_id, turn in pending.items() if turn["phase"] == "queued"}
        if running := history.get("inFlightRun"):
            self._show_reply(running["runId"], running["text"])
        asked_before, self.approvals = self.approvals, {}
        for approval in history["approvals"]:
            self._ask(approval, is_new=approval["id"] not in asked_before)
        return [run_id for run_id in self.runs if run_id not in pending]

    def sent(self, run_id: str, text: str) -> None:
        self._show_user(text)
        self.runs[run_id] = "Working"
        self._echoed.append(run_id)

    def ended(self, run_id: str, outcome: Json) -> None:
        """For a run whose last event was missed."""
        if run_id in self._ended:
            return
        self._show_reply(run_id, outcome.get("text", ""))
        if outcome["status"] not in ("answered", "silent"):
            self._line_after_reply(f"The turn {outcome['status']}: {outcome.get('reason')}", "red")
        self.forget(run_id)

    def forget(self, run_id: str) -> None:
        if self._shown.pop(run_id, None):
            self._screen.end_reply()
        self.runs.pop(run_id, None)
        self._ended.append(run_id)
        self._waiting.discard(run_id)
        self._steering.discard(run_id)

    def status(self) -> str:
        for approval in self.approvals.values():
            return f"Answer y or n · {one_line(exact(approval['request']['command']), 60)}"
        doing = [activity for run_id, activity in self.runs.items() if run_id not in self._waiting]
        parts = [f"{doing[0]}…"] if doing else []
        parts += [f"{len(self._waiting)} waiting"] if self._waiting else []
        return " · ".join([*parts, "Esc stops"]) if parts else ""

    def take(self, event: str, payload: Json) -> None:
        if event == "exec.approval.resolved" and payload["id"] in self.approvals:
            del self.approvals[payload["id"]]
            self._screen.line("  Denied." if payload["decision"] == "deny" else "  Allowed.", apart=False)
        elif payload.get("request", payload).get("sessionKey") != self.key:
            return
        elif event == "exec.approval.requested":
            self._ask(payload, is_new=payload["id"] not in self.approvals)
        elif event in ("chat", "agent") and payload["runId"] in self._ended:
            return
        elif event == "chat":
            self._take_chat(payload["runId"], payload)
        elif event == "agent":
            self._take_activity(payload["runId"], payload["stream"], payload["data"])
        elif event == "chat.side_result":
            self._screen.line(payload["text"], "red" if payload["isError"] else "italic")
        elif event == "session.message" and payload["message"].get("role") == "user":
            run_id = _run_id_of(payload["message"]) or payload.get("runId")
            if run_id not in self._echoed:
                self._show_user(message_words(payload["message"]))

    def _take_chat(self, run_id: str, event: Json) -> None:
        state, message = event["state"], event.get("message", {})
        text = message_words(message)
        if state == "delta":
            self.runs[run_id] = "Writing"
            self._show_reply(run_id, text, is_replaced=event.get("replace", False))
            return
        if message.get("command") and state == "final":
            if not any(approval_id in text for approval_id in self.approvals):  # `_ask` has said it.
                self._screen.line(text, "dim" if "noticeFor" in event else "none")
        elif state == "final":
            self._show_reply(run_id, text)
        elif state == "error" or run_id not in self._steering:  # The turn that it steered says that it was stopped.
            self._line_after_reply(event.get("errorMessage", "Stopped."), "red" if state == "error" else "yellow")
        self.forget(run_id)

    def _take_activity(self, run_id: str, stream: str, data: Json) -> None:
        match stream, data.get("phase"):
            case "lifecycle", "queued":
                self.runs[run_id] = "Working"
                self._waiting.add(run_id)
                self._screen.line(f"  Queued, at place {data['position']}.", apart=False)
            case "lifecycle", "steered":
                self._waiting.discard(run_id)
                self._steering.add(run_id)
                self._screen.line("  The running turn has been told.", apart=False)
            case "lifecycle", "start":
                self._waiting.discard(run_id)
                self.runs[run_id] = "Working"
            case "thinking", _ if run_id in self.runs:
                self.runs[run_id] = "Thinking"
            case "compaction", phase if run_id in self.runs:
                self.runs[run_id] = "Summarising older messages" if phase == "start" else "Working"
            case "tool", "start":
                self.runs[run_id] = f"Running {data['name']}"
                self._line_after_reply(f"● {tool_line(data['name'], data['args'])}", "cyan")
            case "tool", "result":
                self.runs[run_id] = "Working"
                result = one_line(message_words(data["result"]), 200) or "(no output)"
                self._screen.line(f"  └ {result}", "red" if data["isError"] else "dim", apart=False)

    def _show_reply(self, run_id: str, text: str, is_replaced: bool = False) -> None:
        """`text` is the whole reply so far, so an event that was missed or comes twice does no harm."""
        shown = self._shown.get(run_id, "")
        if text.startswith(shown):
            self._screen.stream(text[len(shown) :])
        elif shown.startswith(text):
            if not is_replaced:
                return
            self._line_after_reply("The last part is taken back, and written again.", "yellow")
        else:
            self._line_after_reply("The reply starts over.", "yellow")
            self._screen.stream(text)
        self._shown[run_id] = text

    def _line_after_reply(self, text: str, style: str) -> None:
        self._screen.end_reply()
        self._screen.line(text, style)

    def _show_user(self, text: str) -> None:
        self._screen.line("> " + text.strip().replace("\n", "\n  "), "bold")

    def _ask(self, approval: Json, is_new: bool) -> None:
        self.approvals[approval["id"]] = approval
        if is_new:
            self._screen.line(f"Approval needed:\n{exact(approval['request']['command'])}", "bold yellow")


def _run_id_of(user_message: Json) -> str:
    return str(user_message.get("idempotencyKey", "")).removesuffix(":user")
