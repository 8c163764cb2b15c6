"""`clawtrio sessions`. Reading needs no gateway and takes no lock."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import click
import msgspec

from clawtrio.cli.options import GroupWithDefault, agent_option, json_option, message_text, session_key, with_config
from clawtrio.cli.output import ago, one_line, print_json, print_result, say
from clawtrio.cli.reach import ask
from clawtrio.cli.stored import existing_row, latest_rows, print_sessions, reader, row_views
from clawtrio.config.resolved import Config
from clawtrio.jsontext import decode_json

key_argument = click.argument("key")


@click.group("sessions", cls=GroupWithDefault)
def command() -> None:
    """List, read, search and change sessions. A KEY may be short: `main` is `agent:main:main`."""


@command.command("list")
@agent_option
@click.option("--active", type=click.IntRange(1, 10**9), metavar="MINUTES", help="Only those updated since.")
@click.option("--match", metavar="TEXT", help="Only those with this in their key, id or label.")
@click.option("--limit", type=click.IntRange(0), default=100, show_default=True, help="0 lists all.")
@json_option
@with_config
def list_sessions(
    config: Config, agent: str | None, active: int | None, match: str | None, limit: int, as_json: bool
) -> None:
    """List sessions, the latest first. This is the default."""
    chosen = config.agent(agent or config.default_agent)
    page = latest_rows(config, limit or None, agent and chosen.id, match, active)
    views = row_views(config, page.rows)
    if as_json:
        counts = {"count": len(views), "totalCount": page.total, "limitApplied": limit or None}
        more = {"hasMore": len(views) < page.total, "activeMinutes": active}
        print_json({"path": chosen.store_path, **counts, **more, "sessions": views})
    elif not views:
        say("No session matches." if agent or active or match else f"There are no sessions in {config.state_dir} yet.")
    else:
        print_sessions(views)
        if len(views) < page.total:
            say(f"{len(views):,} of {page.total:,}. --limit 0 lists all.")


@command.command()
@click.argument("key", default="main")
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, help="How many messages.")
@click.option("--before", metavar="CURSOR", help="The page before an earlier one.")
@json_option
@with_config
def show(config: Config, key: str, limit: int, before: str | None, as_json: bool) -> None:
    """Print the latest messages. Their ids are for `branch` and `fork`."""
    from clawtrio.cli.reading import history, message_lines, with_id

    row = existing_row(config, key)
    page = history(config, row, limit, before)
    if as_json:
        [view] = row_views(config, [row])
        print_json({"session": view, "messages": list(map(with_id, page.rows)), "before": page.before})
        return
    if not page.rows:
        say(f"{row.key} has no messages.")
    if page.before:
        say(f"Earlier messages: --before {page.before}\n")
    for each in page.rows:
        heading, body = message_lines(each.message, brief=True)
        say(f"[{heading} · {each.entry_id}]\n{body}\n")


@command.command()
@click.argument("query", nargs=-1, required=True)
@click.option("-s", "--session", metavar="KEY", help="Only in this session and its archives.")
@click.option("--limit", type=click.IntRange(1), default=10, show_default=True, help="How many hits.")
@json_option
@with_config
def search(config: Config, query: tuple[str, ...], session: str | None, limit: int, as_json: bool) -> int:
    """Search what sessions have said. The first search builds an index. Exits with 1 if nothing is found."""
    from clawtrio.cli.benchmark.display import progress_line
    from clawtrio.storage.search.index import SearchIndex

    if session is None:
        index = SearchIndex(config.own_dir, reader(config).transcripts(config))
        index.forget_others()
    else:
        row = existing_row(config, session)
        index = SearchIndex(config.own_dir, dict.fromkeys(reader(config).transcripts_of(config, row).values(), row.key))
    with progress_line() as progress:
        while behind := index.catch_up():
            progress(f"Indexing: {behind:,} transcripts to go")
    hits = index.search(" ".join(query), limit)
    found = [
        {"key": hit.key, "entryId": hit.entry_id, "role": hit.role, "timestamp": hit.timestamp}
        | {"excerpt": hit.excerpt, "file": hit.path}
        for hit in hits
    ]
    if as_json:
        print_json({"hits": found})
    elif not hits:
        click.echo("Nothing found.", err=True)
    else:
        for hit in hits:
            about = filter(None, (hit.key, hit.role, ago(hit.timestamp), hit.entry_id))
            say(f"[{' · '.join(about)}]\n{one_line(hit.excerpt, 500)}\n")
    return 0 if hits else 1


@command.command()
@key_argument
@click.option("--format", "form", type=click.Choice(["markdown", "json", "jsonl"], False), help="Default: markdown.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path), help="A new file.")
@json_option
@with_config
def export(config: Config, key: str, form: str | None, output: Path | None, as_json: bool) -> None:
    """Write out the whole conversation. `jsonl` is the transcript itself, with all its branches."""
    from clawtrio.cli.reading import exported

    pieces = exported(config, existing_row(config, key), "json" if as_json else form or "markdown")
    if output is None or output == Path("-"):
        sys.stdout.buffer.writelines(pieces)
        return
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines(pieces)
    except BaseException:
        output.unlink()  # Half an export would pass for a whole one.
        raise


@command.command()
@key_argument
@click.option("--focus", metavar="TEXT", help="What the summary should attend to.")
@json_option
@with_config
def compact(config: Config, key: str, focus: str | None, as_json: bool) -> None:
    """Summarise the older messages."""
    done = ask(config, "sessions.compact", {"key": existing_row(config, key).key, "instructions": focus})
    sizes = "Compacted from {tokensBefore:,} to about {tokensAfter:,} tokens."
    print_result(done, as_json, sizes.format_map(done["result"]) if done["compacted"] else done["reason"])


@command.command()
@key_argument
@json_option
@with_config
def reset(config: Config, key: str, as_json: bool) -> None:
    """Stop the session's turns and begin anew. The transcript is archived."""
    done = ask(config, "sessions.reset", {"key": existing_row(config, key).key})
    print_result(done, as_json, f"{done['key']} begins anew.")


@command.command()
@key_argument
@json_option
@with_config
def delete(config: Config, key: str, as_json: bool) -> None:
    """Stop the session's turns and remove it. The transcript is archived."""
    done = ask(config, "sessions.delete", {"key": existing_row(config, key).key})
    print_result(
        done, as_json, "\n".join([f"Deleted {done['key']}.", *(f"Archived: {path}" for path in done["archived"])])
    )


@command.command()
@key_argument
@click.argument("entry")
@click.option("--summary", metavar="TEXT", help="Of the path that is left, in place of the model's. May be empty.")
@json_option
@with_config
def branch(config: Config, key: str, entry: str, summary: str | None, as_json: bool) -> None:
    """Carry on from an earlier ENTRY. The later ones stay in the transcript."""
    done = ask(config, "sessions.branch", {"key": existing_row(config, key).key, "entryId": entry, "summary": summary})
    print_result(done, as_json, f"{done['key']} carries on from {entry}.")


@command.command()
@key_argument
@click.argument("new_key", required=False)
@click.option("--at", "entry", metavar="ENTRY", help="With the context as it was then.")
@json_option
@with_config
def fork(config: Config, key: str, new_key: str | None, entry: str | None, as_json: bool) -> None:
    """Begin a new session with this one's context."""
    done = ask(config, "sessions.fork", {"key": existing_row(config, key).key, "newKey": new_key, "entryId": entry})
    print_result(done, as_json, f"Forked to {done['key']}.")


@command.command()
@key_argument
@click.argument("custom_type", metavar="TYPE")
@click.option("--data", metavar="JSON", help="Stored, and not shown to the model. `-` reads standard input.")
@click.option("--text", help="Added to the model's context, without a turn. `-` reads standard input.")
@click.option("--hidden", is_flag=True, help="Keep the text out of the history that people see.")
@json_option
@with_config
def append(
    config: Config, key: str, custom_type: str, data: str | None, text: str | None, hidden: bool, as_json: bool
) -> None:
    """Add a custom entry of a TYPE that you name."""
    if data is None and text is None:
        raise click.UsageError("Give --data, --text or both.")
    try:
        value = None if data is None else decode_json(message_text(data))
    except msgspec.DecodeError as error:
        raise click.BadParameter(str(error), param_hint="--data") from None
    entry: dict[str, Any] = {"type": "custom", "data": value}
    if text is not None:
        entry = {"type": "custom_message", "content": message_text(text), "display": not hidden, "details": value}
    done = ask(config, "sessions.append", {"key": session_key(config, key), "customType": custom_type, **entry})
    print_result(done, as_json, done["entryId"])
