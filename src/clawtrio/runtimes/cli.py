"""Any command as a runtime: it is started for each turn with the prompt, and what it prints is the answer."""

from __future__ import annotations

import base64
import mimetypes
import re
import shutil
import tempfile
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Final

import trio

from clawtrio.config.models import CliBackend
from clawtrio.errors import ClawtrioError
from clawtrio.messages import Image
from clawtrio.runtimes.api import Hosted, Job
from clawtrio.runtimes.cli_output import Output
from clawtrio.runtimes.errand import Errand, Services
from clawtrio.tools.program import open_program

LINGER_S: Final = 1.0
_MAX_ARGUMENT_BYTES: Final = 128_000  # Linux refuses a longer one.
_LOST_SESSION: Final = re.compile(
    r"(?i)(?=.*(session|conversation|thread))(?=.*(no such|no \w+ found|not found|unknown|expired|invalid|not exist))"
)


class CliRuntime:
    steerable, keeps_context = False, True

    def __init__(self, services: Services, backend: CliBackend) -> None:
        self._services, self._backend = services, backend
        self._one_at_a_time = trio.Semaphore(1)
        takes_id = backend.session_arg or backend.session_args or "{sessionId}" in "".join(backend.args)
        self._has_sessions = backend.session_mode != "none" and bool(takes_id or backend.resume_args)
        self._names_sessions = self._has_sessions and backend.session_mode == "always" and bool(takes_id)

    async def run(self, job: Job, conversation: Hosted) -> None:
        errand = Errand(self._services, job, conversation)
        if not self._has_sessions:
            errand.resumed = None
        async with AsyncExitStack() as held:
            if self._backend.serialize:
                async with errand.context.waiting():
                    await held.enter_async_context(self._one_at_a_time)
            await held.enter_async_context(errand.under_way(can_ask=False))
            output, failure = await self._attempt(errand)
            if failure and errand.resumed:
                await errand.rebind(None)  # It may be what is broken, and the transcript has all that was said.
                if _LOST_SESSION.match(" ".join(failure.split())) and not errand.answers.has_spoken:
                    output, failure = await self._attempt(errand)
            if failure and errand.answers.has_spoken:  # What it did is not known, so no fallback may do it again.
                raise ClawtrioError(str(errand.fail(failure)))
            if failure:
                raise errand.fail(failure)
            await errand.finish(output.session_id if self._has_sessions else None)

    async def _attempt(self, errand: Errand) -> tuple[Output, str | None]:
        backend, resumed = self._backend, errand.resumed
        session_id = resumed.session_id if resumed else str(uuid.uuid4()) if self._names_sessions else None
        kind = (resumed and backend.resume_output) or backend.output
        output = Output(errand.answers, kind, backend.session_id_fields, session_id)
        async with scratch_folder() as folder:
            argv, given = await self._invocation(errand, session_id, folder)
            env = errand.environment((), backend.clear_env, backend.env)
            async with open_program(
                argv, env=env, cwd=errand.agent.workspace, marker=errand.marker, grace_s=0
            ) as child:
                await errand.note_process(child.process.pid)
                await child.send(given.encode())
                child.end_input()
                await child.follow(output.feed, LINGER_S)
                failure = None if child.process.returncode == 0 else child.ending
        output.end()
        errand.usage = output.usage
        return output, " ".join(filter(None, (output.error, failure))) or None

    async def _invocation(self, errand: Errand, session_id: str | None, folder: Path) -> tuple[list[str], str]:
        """The command line, and the standard input."""
        backend, system = self._backend, errand.job.system
        takes_system = backend.system_prompt_arg or backend.system_prompt_file_arg
        when = backend.system_prompt_when if takes_system else "never"
        prompt, images = await errand.briefing(keeps_instructions=when == "first")
        by_resume_args = errand.resumed and backend.resume_args
        args = list(by_resume_args or backend.args)
        if session_id and not by_resume_args:
            args += backend.session_args or ((backend.session_arg, session_id) if backend.session_arg else ())
        args = [arg.replace("{sessionId}", session_id or "") for arg in args]
        places = [at for at, arg in enumerate(args) if "{prompt}" in arg]
        if backend.model_arg:
            args += (backend.model_arg, model_name(backend, errand.model.id))
        if when == "always" or (when == "first" and not errand.resumed):
            if backend.system_prompt_file_arg:
                args += (backend.system_prompt_file_arg, await scratch_file(folder / "system.md", system.encode()))
            elif backend.system_prompt_arg:
                args += (backend.system_prompt_arg, system.replace("\0", ""))
        if paths := await _image_files(folder, images):
            if backend.image_arg in (None, "@"):
                prompt += "\n\n" + "\n".join(f"{backend.image_arg or ''}{path}" for path in paths)
            else:
                values = [",".join(paths)] if backend.image_mode == "list" else paths
                args += (part for value in values for part in (backend.image_arg or "", value))
        fits = len(prompt) <= (backend.max_prompt_arg_chars or len(prompt))
        as_argument = backend.input == "arg" and fits and len(prompt.encode()) < _MAX_ARGUMENT_BYTES
        argument = prompt.replace("\0", "\ufffd") if as_argument else ""
        for at in places:
            args[at] = args[at].replace("{prompt}", argument)
        if as_argument and not places:
            args.append(argument)
        return [program_path(backend.command or ""), *args], "" if as_argument else prompt


def model_name(backend: CliBackend, model_id: str) -> str:
    return next((alias for name, alias in backend.model_aliases.items() if name.lower() == model_id.lower()), model_id)


def program_path(command: str) -> str:
    return str(Path(command).expanduser()) if command.startswith("~/") else command


@asynccontextmanager
async def scratch_folder() -> AsyncIterator[Path]:
    folder = await trio.to_thread.run_sync(tempfile.mkdtemp, None, "clawtrio-")
    try:
        yield Path(folder)
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(shutil.rmtree, folder, True)


async def scratch_file(path: Path, data: bytes) -> str:
    await trio.to_thread.run_sync(path.write_bytes, data)
    return str(path)


async def _image_files(folder: Path, images: Sequence[Image]) -> list[str]:
    def write() -> list[str]:
        paths = [folder / f"{at}{mimetypes.guess_extension(each.mime_type) or ''}" for at, each in enumerate(images)]
        for path, image in zip(paths, images, strict=True):
            path.write_bytes(base64.b64decode(image.data))
        return list(map(str, paths))

    return await trio.to_thread.run_sync(write) if images else []
