"""`clawtrio doctor`."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Final

import click

from clawtrio.cli.benchmark.display import progress_line
from clawtrio.cli.checks.files import check_stores, check_transcripts
from clawtrio.cli.checks.finding import Finding
from clawtrio.cli.checks.settings import check_settings
from clawtrio.cli.options import command_config, json_option, state_dir_option
from clawtrio.cli.output import print_json, say
from clawtrio.cli.reach import ask, gateway_pid
from clawtrio.cli.stored import latest_rows
from clawtrio.config.resolved import Config
from clawtrio.errors import ClawtrioError, ConfigError, StateLocked
from clawtrio.storage.local.guard import lock_state

MAX_SHOWN_OF_A_KIND: Final = 30


@click.command("doctor")
@click.option("--fix", is_flag=True, help="Mend what can be, keeping backups. Stop the gateway first.")
@json_option
@state_dir_option
def command(state_dir: Path | None, fix: bool, as_json: bool) -> int:
    """Find settings that are unsafe or not served, and files that are damaged or orphaned.

    Exits with 1 if an error or a warning remains.
    """
    try:
        config = command_config(state_dir)
    except ConfigError as error:
        if as_json:
            print_json({"ok": False, "findings": [_report(Finding("error", "config", str(error)), fix=False)]})
        raise
    if fix and (pid := gateway_pid(config)):
        raise StateLocked(f"A gateway (pid {pid}) is using {config.state_dir}. Stop it before --fix.")
    has_files = not config.own.database.url
    reports = _examine_stores(config, fix) if has_files else _examine_database(config)
    with ExitStack() as stack:
        if fix and config.state_dir.exists():
            stack.callback(os.close, lock_state(config))
        findings = list(check_settings(config))
        # Without the store, every transcript would be an orphan.
        if has_files and all(report.get("fixed") for report in reports):
            with progress_line() as show:
                findings += check_transcripts(config, lambda done, count: show(f"{done:,} of {count:,} transcripts"))
        reports += [_report(finding, fix) for finding in findings]
    reports.sort(key=lambda report: ("error", "warning", "note").index(report["level"]))
    is_well = all(report["level"] == "note" or report.get("fixed") for report in reports)
    if as_json:
        print_json({"ok": is_well, "findings": reports})
    else:
        _print(reports, is_well, fix)
    return 0 if is_well else 1


def _examine_stores(config: Config, fix: bool) -> list[dict[str, Any]]:
    reports = [{**_report(finding, False), "fixable": finding.kind == "store"} for finding in check_stores(config)]
    if fix and reports and all(report["fixable"] for report in reports):
        ask(config, "health")  # The storage sets a damaged file aside as it opens, and writes it again.
        if not any(check_stores(config)):
            return [{**report, "fixed": "It is made again, beside the damaged one."} for report in reports]
    return reports


def _examine_database(config: Config) -> list[dict[str, Any]]:
    try:
        latest_rows(config, 1)
    except ClawtrioError as error:
        return [_report(Finding("error", "database", config.redact(str(error))), fix=False)]
    return []


def _report(finding: Finding, fix: bool) -> dict[str, Any]:
    report = {"level": finding.level, "kind": finding.kind, "message": finding.message, "fixable": bool(finding.fix)}
    try:
        return {**report, "fixed": finding.fix()} if fix and finding.fix else report
    except (ClawtrioError, OSError) as error:
        return {**report, "message": f"{finding.message} Not fixed: {error}"}


def _print(reports: list[dict[str, Any]], is_well: bool, fix: bool) -> None:
    seen = Counter[str]()
    for report in reports:
        seen[report["kind"]] += 1
        if seen[report["kind"]] <= MAX_SHOWN_OF_A_KIND:
            label = "fixed" if "fixed" in report else report["level"]
            say(f"{label:7}  {report['message']} {report.get('fixed', '')}".rstrip())
    for kind, count in seen.items():
        if count > MAX_SHOWN_OF_A_KIND:
            say(f"{'':7}  And {count - MAX_SHOWN_OF_A_KIND:,} more of the kind {kind!r}. --json lists all.")
    if fixable := not fix and sum(report["fixable"] for report in reports):
        say(f"`clawtrio doctor --fix` can mend {fixable:,} of these.")
    if is_well:
        say("Nothing is wrong.")
