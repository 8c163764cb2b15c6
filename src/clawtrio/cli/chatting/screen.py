"""The terminal: what is finished scrolls away above, and the growing reply, a status and the input stay below.

prompt_toolkit needs an event loop of its own, so the screen lives in a worker thread. Trio posts work to it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Final

import trio
from prompt_toolkit import ANSI, Application
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import CompletionsMenu, Dimension, FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.widgets import TextArea
from rich.console import Console

from clawtrio.cli.benchmark.display import printable
from clawtrio.cli.chatting.markdown import Block, Blocks, draw_block, draw_line

MAX_UNREAD_INPUTS: Final = 1000
HINT: Final = "Enter sends · Ctrl-J new line · / commands · Ctrl-D leaves"


class Commands(Completer):
    def __init__(self) -> None:
        self.described: Mapping[str, str] = {}

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        if (typed := document.text.lower()).startswith("/"):
            for name, description in self.described.items():
                if name.startswith(typed):
                    yield Completion(name, -len(typed), display_meta=description)


class Screen:
    def __init__(self) -> None:
        self._send, self.inputs = trio.open_memory_channel[str | None](MAX_UNREAD_INPUTS)
        """Each message that is entered, and None for a wish to stop the agent."""
        self.commands = Commands()
        self._trio, self._console, self._blocks = trio.lowlevel.current_trio_token(), Console(), Blocks()
        self._status = self._preview = ""
        self._can_stop = False
        self._input = TextArea(
            prompt=[("bold fg:ansicyan", "> ")],
            completer=self.commands,
            history=InMemoryHistory(),
            height=Dimension(min=1, max=10),
            dont_extend_height=True,
        )
        above = Window(FormattedTextControl(self._above_input), dont_extend_height=True, wrap_lines=True)
        self._app: Application[None] = Application(
            Layout(HSplit([above, self._input, CompletionsMenu(max_height=6)]), self._input),
            key_bindings=self._keys(),
            erase_when_done=True,
            min_redraw_interval=0.03,
        )
        self._app.ttimeoutlen, self._app.timeoutlen = 0.05, 0.1  # How long a lone Esc may still become another key.
        if isinstance(self._app.output, Vt100_Output):
            self._app.output.enable_cpr = False

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Until the user leaves, or this is cancelled."""

        def began() -> None:
            self._loop = asyncio.get_running_loop()
            trio.from_thread.run_sync(has_begun.set)

        async def close_when_cancelled() -> None:
            try:
                await trio.sleep_forever()
            finally:
                self._post(self._leave)

        def show() -> None:
            with suppress(EOFError):  # The terminal has gone.
                self._app.run(began, handle_sigint=False)

        async def show_in_thread() -> None:
            await trio.to_thread.run_sync(show)
            nursery.cancel_scope.cancel()

        has_begun = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(show_in_thread)
            await has_begun.wait()
            nursery.start_soon(close_when_cancelled)
            task_status.started()
        await self._send.aclose()

    def stream(self, text: str) -> None:
        self._post(lambda: self._print_blocks(self._blocks.feed(text)))

    def end_reply(self) -> None:
        self._post(lambda: self._print_blocks(self._blocks.finish()))

    def line(self, text: str, style: str = "dim", *, apart: bool = True) -> None:
        """Print above the block of the reply that is still growing."""
        self._post(lambda: self._print("\n" * apart + draw_line(self._console, text, style)))

    def status(self, text: str, *, can_stop: bool) -> None:
        """Empty when nothing is going on."""
        self._can_stop = can_stop
        if text != self._status:
            self._status = text
            self._app.invalidate()

    def _post(self, work: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # The user has just left.
            self._loop.call_soon_threadsafe(work)

    def _print_blocks(self, blocks: Iterable[Block]) -> None:
        drawn = "".join(draw_block(self._console, block) for block in blocks)
        rest = self._blocks.preview()
        self._preview = draw_block(self._console, rest) if rest.text.strip() else ""
        self._print(drawn)

    def _print(self, drawn: str) -> None:
        app = self._app
        if drawn and not app.is_done:
            # `run_in_terminal` would leave raw mode meanwhile, and garble what is being typed.
            app.renderer.erase()
            app.output.enable_bracketed_paste()
            app.output.write_raw(drawn)
            app.output.flush()
        app.invalidate()

    def _above_input(self) -> ANSI:
        room = max(self._app.output.get_size().rows - 12, 3)
        preview = "".join(line + "\n" for line in self._preview.split("\n")[:-1][-room:])
        style = "33" if self._status else "90"
        return ANSI(f"{preview}\n\x1b[{style}m{printable(self._status or HINT)}\x1b[0m")

    def _keys(self) -> KeyBindings:
        keys, buffer = KeyBindings(), self._input.buffer

        @keys.add("enter")
        def send(event: KeyPressEvent) -> None:
            text = buffer.text
            buffer.reset(append_to_history=True)
            if text.strip().lower() in ("/exit", "/quit"):
                self._leave()
            elif text.strip():
                self._tell(text)

        @keys.add("c-j")
        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            buffer.newline(copy_margin=False)

        @keys.add("escape")
        def stop(event: KeyPressEvent) -> None:
            buffer.cancel_completion()
            self._tell(None)

        @keys.add("c-c")
        def clear_stop_or_leave(event: KeyPressEvent) -> None:
            if buffer.text:
                buffer.reset()
            elif self._can_stop:
                self._tell(None)
            else:
                self._leave()

        @keys.add("c-z")
        def stay(event: KeyPressEvent) -> None:
            """It would be typed as a character. And to suspend the chat could freeze its gateway."""

        @keys.add("c-d")
        def delete_or_leave(event: KeyPressEvent) -> None:
            if buffer.text:
                buffer.delete()
            else:
                self._leave()

        return keys

    def _tell(self, entered: str | None) -> None:
        trio.from_thread.run(self._send.send, entered, trio_token=self._trio)

    def _leave(self) -> None:
        if self._app.is_running and not self._app.is_done:
            self._print_blocks(self._blocks.finish())
            self._app.exit()
