"""The `clawtrio` command. `clawtrio.cli.<name>` holds the click object `command`, and is imported only to run it."""

from __future__ import annotations

import io
import os
import sys

from clawtrio import __version__

COMMANDS = {
    "setup": "Choose a model, and check that it answers",
    "chat": "Chat in the terminal",
    "agent": "Send one message and print the reply",
    "gateway": "Run the gateway",
    "status": "Show the gateway, the model and the latest sessions",
    "sessions": "List, read, search and change sessions",
    "queue": "Show or stop what runs and waits",
    "usage": "Add up tokens and cost by day, model or session",
    "devices": "Pair and remove other machines",
    "doctor": "Find unsafe settings and damaged files",
    "import": "Convert a state directory of OpenClaw 2026.9",
    "storage": "Copy sessions into PostgreSQL, or out of it",
    "service": "Install a systemd user unit for the gateway",
    "completion": "Print a shell's completion script",
    "pairing": "Let people write to the agent from a chat service",
    "cron": "Add, change and run scheduled jobs",
    "tasks": "List and cancel background tasks",
    "transcript": "Read a transcript's context or token totals",
    "bench": "Measure how fast transcripts are read",
}

# By the name of the error's class or of a base. The numbers are those of sysexits.h, and click's 2 for bad usage.
EXIT_CODES = {
    "InvalidRequest": 2,
    "TranscriptError": 65,
    "Unavailable": 69,
    "StorageError": 74,
    "OSError": 74,
    "StateLocked": 75,
    "ConfigError": 78,
    "ClawtrioError": 1,
    "KeyboardInterrupt": 130,
    "Abort": 130,
    "BrokenPipeError": 141,
}


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    _prepare_streams()
    try:
        code = _run(arguments)
        sys.stdout.flush()
    except BaseException as error:
        return _report(error)
    return code


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # It was closed, as by `<&-`.
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def _run(arguments: list[str]) -> int:
    # Importing click takes longer than starting Python, so these two answers do without it.
    if arguments in ([], ["--help"], ["-h"], ["help"]) and "_CLAWTRIO_COMPLETE" not in os.environ:
        print(_help())
        return 0
    if arguments in (["--version"], ["-V"], ["version"]):
        print(f"clawtrio {__version__}")
        return 0
    return _dispatch([*arguments[1:], "--help"] if arguments[:1] == ["help"] else _names_first(arguments))


def _names_first(arguments: list[str]) -> list[str]:
    """`--json` and `--state-dir` belong to the last command of a line, wherever people write them."""
    names: list[str] = []
    shared, rest = list[str](), list(arguments)
    while rest and len(names) < 2:
        if rest[0] == "--state-dir":
            shared, rest = shared + rest[:2], rest[2:]
        elif rest[0] == "--json" or rest[0].startswith("--state-dir="):
            shared.append(rest.pop(0))
        elif rest[0].startswith("-"):
            break
        else:
            names.append(rest.pop(0))
    return names + shared + rest


def _help() -> str:
    width = max(map(len, COMMANDS))
    commands = "\n".join(f"  {name:{width}}  {summary}" for name, summary in COMMANDS.items())
    return (
        "Usage: clawtrio COMMAND [ARGS]...\n\n"
        "  A gateway for long-lived chat agents, on OpenClaw's config, files and protocol.\n\n"
        f"Commands:\n{commands}\n\n"
        "Options:\n  -V, --version  Show the version\n  -h, --help     Show this, or after a command its own help"
    )


def _dispatch(arguments: list[str]) -> int:
    from importlib import import_module

    import click

    from clawtrio.cli.options import suggestion

    class LazyGroup(click.Group):
        def list_commands(self, ctx: click.Context) -> list[str]:
            return list(COMMANDS)

        def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
            if cmd_name not in COMMANDS and not ctx.resilient_parsing:
                ctx.fail(f"No such command {cmd_name!r}.{suggestion(cmd_name, COMMANDS)}")
            return import_module(f"clawtrio.cli.{cmd_name}").command if cmd_name in COMMANDS else None

        def invoke(self, ctx: click.Context) -> object:
            try:
                return super().invoke(ctx)
            except BrokenPipeError as error:  # click would exit with 1, which here means a failure.
                return _report(error)

        def get_help(self, ctx: click.Context) -> str:
            return _help()

    group = LazyGroup("clawtrio", context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
    try:
        code = group.main(arguments, "clawtrio", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    return code if isinstance(code, int) else 0


def _report(error: BaseException) -> int:
    """The exit code of an error that is no bug of ours. Any other is raised again, to show its traceback."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    kind = next((base.__name__ for base in type(error).__mro__ if base.__name__ in EXIT_CODES), None)
    if kind is None:
        raise error
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit would complain.
    if kind not in ("KeyboardInterrupt", "Abort", "BrokenPipeError"):
        message = str(error)
        if isinstance(error, OSError) and error.strerror:
            message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        harmless = "".join(char if char.isprintable() or char == "\n" else "\ufffd" for char in message)
        print(f"clawtrio: {harmless}", file=sys.stderr)
    return EXIT_CODES[kind]
