import random

import pytest

from clawtrio.context.silence import SilenceFilter, visible_text
from clawtrio.engine.reply import Reply
from clawtrio.envelope import Inbound, TurnOptions

SILENT = [
    "NO_REPLY",
    "no_reply",
    "\n\n NO_REPLY \n",
    "NO_REPLY.",
    "**NO_REPLY**",
    "_NO_REPLY_",
    '"NO_REPLY"',
    "```\nNO_REPLY\n```",
    "NO_REPLY saved 3 notes",
    "NO_REPLYNO_REPLY",
    '{"action":"NO_REPLY"}',
    '{\n  "action" : "NO_REPLY"\n}',
    "<think>They are not talking to me.</think>\nNO_REPLY",
    "HEARTBEAT_OK",
    " **HEARTBEAT_OK**.\n",
    "<b>HEARTBEAT_OK</b>",
    "HEARTBEAT_OK\nNO_REPLY",
]
UNCHANGED = [
    "",
    " ",
    "...",
    "N",
    "NO",
    "NO_REPL",
    "NOT today",
    "No reply came.\n",
    "Say NO_REPLY to stay silent.",
    "The token is `NO_REPLY`",
    "no_reply@example.org sent it",
    "no_reply.py is the file",
    "NO_REPLY_FLAG is set",
    "casino_reply",
    '{"action":"reply"}',
    "<think>NO_REPLY? No.</think> Yes",
    "<think>never closed </thi",
    "- one\n- **two** ",
    "heartbeat_ok",
    "HEARTBEAT_OKAY",
]
CHANGED = [
    ("Done.\n\nNO_REPLY", "Done."),
    ("Done. **no_reply**\n", "Done."),
    ("**Done** NO_REPLY NO_REPLY", "**Done**"),
    ("👍 NO_REPLY", "👍"),
    ("NO_REPLYhello", "hello"),
    ("HEARTBEAT_OK - The disk is full.", "The disk is full."),
    ("All is well. HEARTBEAT_OK.", "All is well."),
]


def filtered(chunks):
    silence = SilenceFilter()
    return "".join(map(silence.feed, chunks)) + silence.finish(), silence.silent, silence.acknowledged


@pytest.mark.parametrize(("text", "shown"), [(t, "") for t in SILENT] + [(t, t) for t in UNCHANGED] + CHANGED)
def test_what_is_shown_in_every_split(text, shown):
    assert visible_text(text) == shown
    for chunks in [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        assert filtered(chunks)[:2] == (shown, text in SILENT), chunks


def test_the_split_never_matters():
    words = [
        "NO_REPLY",
        "no_reply",
        "NO",
        "HEARTBEAT_OK",
        "<think>",
        "</think>",
        "<b>",
        "</b>",
        '{"action"',
        *" \n*._@a!<",
    ]
    rng = random.Random(0)
    for _ in range(6000):
        text = "".join(rng.choices(words, k=rng.randint(1, 7)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=3))
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        assert filtered(chunks) == filtered(text) == filtered([text]), chunks


def test_ordinary_text_is_shown_as_it_comes():
    silence = SilenceFilter()
    chunks = ["Hello", " there", ", then", " NO", "T now"]
    assert [silence.feed(chunk) for chunk in chunks] == ["Hello", " there", ", then", "", " NOT now"]


@pytest.mark.parametrize(("start", "filler"), [("", " "), ("a", " "), ("a", " NO_REPLY"), ("<think>", "hmm ")])
def test_a_long_undecided_run_is_given_back_whole(start, filler):
    chunks = [start, *[filler] * 20_000, " end"]
    assert filtered(chunks)[0] == "".join(chunks)


@pytest.mark.parametrize(
    ("text", "delivered"),
    [
        ("HEARTBEAT_OK", ""),
        ("HEARTBEAT_OK All quiet.", ""),
        ("All quiet. HEARTBEAT_OK", ""),
        ("HEARTBEAT_OK But the disk is nearly full.", "But the disk is nearly full."),
        ("Disk full!", "Disk full!"),
        ("NO_REPLY", ""),
    ],
)
def test_a_heartbeat_drops_an_acknowledgement_with_a_short_remark(text, delivered):
    options = TurnOptions(ack_max_chars=20)
    reply = Reply(Inbound(run_id="r", session_key="k", text="", accepted_at=0, options=options), lambda _: None)
    reply.end_answer(text)
    assert reply.text.strip() == delivered
