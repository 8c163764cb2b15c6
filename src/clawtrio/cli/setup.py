"""`clawtrio setup`."""

from __future__ import annotations

import re
import sys

import click

from clawtrio.cli.model_choice import Choice, check, key_variable, save
from clawtrio.cli.options import json_option, message_text, with_config
from clawtrio.cli.output import print_result
from clawtrio.cli.reach import gateway_pid
from clawtrio.config.resolved import Config
from clawtrio.providers.catalog import PROVIDERS

_APIS = ("openai-completions", "openai-responses", "anthropic-messages", "google-generative-ai")
_OTHER = "other"


@click.command("setup")
@click.option("--model", metavar="PROVIDER/MODEL", help="With this, nothing is asked.")
@click.option("--key-stdin", is_flag=True, help="Read the API key from standard input.")
@click.option("--base-url", metavar="URL", help="Of a server of your own, such as http://127.0.0.1:8080/v1.")
@click.option("--api", type=click.Choice(_APIS), help="What that server speaks. Default: openai-completions.")
@click.option("--context-window", type=click.IntRange(1000), metavar="TOKENS", help="Of that server's model.")
@click.option("--no-check", is_flag=True, help="Save without calling the model.")
@json_option
@with_config
def command(
    config: Config,
    model: str | None,
    key_stdin: bool,
    base_url: str | None,
    api: str | None,
    context_window: int | None,
    no_check: bool,
    as_json: bool,
) -> None:
    """Choose a model, check it with a real call, and save the choice.

    The key goes into the state directory's .env. An existing config keeps its comments and includes, and is backed up.
    """
    if model is not None:
        provider, _, model_id = model.strip().partition("/")
        key = message_text("-").strip() if key_stdin else ""
        if key_stdin and not key:
            raise click.UsageError("--key-stdin was given, but standard input is empty.")
        choice = Choice(provider.lower(), model_id, key, base_url, api, context_window)
    elif sys.stdin.isatty():
        choice = _ask(config, base_url, api, context_window)
    else:
        raise click.UsageError("There is no terminal to ask on. Give --model PROVIDER/MODEL.")
    _validate(config, choice)
    if not no_check:
        click.echo(f"Calling {choice.ref}…", err=True)
        check(config, choice)
    written, notes = save(config, choice)
    notes += ["Restart the gateway to use it." if gateway_pid(config) else "Now run `clawtrio chat`."]
    lines = [*([] if no_check else ["It answers."]), *(f"Wrote {path}" for path in written), *notes]
    result = {"model": choice.ref, "checked": not no_check, "written": written, "notes": notes}
    print_result(result, as_json, "\n".join(lines))


def _ask(config: Config, base_url: str | None, api: str | None, window: int | None) -> Choice:
    with_keys = [name for name, known in PROVIDERS.items() if config.environ.get(known.key_variables[0])]
    usual = _OTHER if base_url else next(iter([*with_keys, *PROVIDERS]))
    provider = click.prompt("Provider", usual, type=click.Choice([*PROVIDERS, _OTHER], False), err=True)
    known = PROVIDERS.get(provider)
    if known is None:
        provider = "local"
        base_url = click.prompt("Base URL of its OpenAI-compatible API", base_url, value_proc=_url, err=True)
    model_id = click.prompt("Model", known.default_model if known else None, err=True).strip()
    if known is None or provider == "ollama":
        window = click.prompt("Context window, in tokens", window or 32_768, type=click.IntRange(1000), err=True)
    hint = f"Enter keeps {key_variable(provider)}" if config.environ.get(key_variable(provider)) else "if it needs one"
    key = click.prompt(f"API key ({hint})", "", hide_input=True, show_default=False, err=True).strip()
    return Choice(provider, model_id.removeprefix(f"{provider}/"), key, base_url, api, window)


def _url(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s@]+", text.strip()):
        raise click.UsageError("A base URL begins with http:// or https://, and holds no password.")
    return text.strip()


def _validate(config: Config, choice: Choice) -> None:
    if not re.fullmatch(r"[a-z][\w-]*", choice.provider, re.ASCII) or not re.fullmatch(r"[^\s$]+", choice.model_id):
        raise click.UsageError("Write the model as PROVIDER/MODEL, such as openai/gpt-6-sol.")
    if choice.base_url is not None:
        _url(choice.base_url)
    if not re.fullmatch(r"[!-~]*", choice.key) or "'" in choice.key:
        raise click.UsageError("An API key is one word of ASCII characters, without quotes.")
    providers = {*PROVIDERS, *map(str.lower, config.models.providers)}
    if choice.provider not in providers and not choice.base_url:
        raise click.UsageError(f"Give --base-url, or one of the providers {', '.join(sorted(providers))}.")
