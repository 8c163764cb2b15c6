import html
import random
import re
from functools import partial

import pytest

from clawtrio.channels.markup import as_html, with_marks, with_spans
from clawtrio.channels.splitting import Limit, into_parts, last_paragraph_end, split
from tests.channels.fake import cut, units

MARKS = {"bold": "*", "italic": "_", "code": "`", "pre": "```"}
PIECES = ("word", " ", " ", "\n", "\n\n", "😀", "漢字", "&", "**", "`", "\n- ", "\n> ", "[a](https://b.c)", "x" * 300)
PIECES += ("\n```py\n", "\n```\n", "\n# ", "\n| a | b |\n|-|-|\n", "\r\n", "\t", "<", "![](x)")


@pytest.mark.parametrize(
    ("markdown", "marked"),
    [
        ("# Title\n\n**a *b* c** and `x*y`", "*Title*\n\n*a* _*b*_ *c* and `x*y`"),
        ("3. one\n4. two\n   - deep", "3. one\n4. two\n  • deep"),
        ("> a\n> b\n\nsnake_case 2 * 3", "> a\n> b\n\nsnake_case 2 * 3"),
        ("[docs](https://x.y) <https://x.y>", "docs (https://x.y) https://x.y"),
        ("| a |\n|---|\n| 1 |", "```\n| a |\n|---|\n| 1 |\n```"),
        ("```py\n  **x**\n```", "```\n  **x**\n```"),
        ("```\nstill streaming", "```\nstill streaming\n```"),
    ],
)
def test_markdown_with_marks(markdown, marked):
    assert with_marks(markdown, MARKS).text == marked


def test_spans_count_in_utf16():
    part = with_spans("😀 **b** [l](https://x.y) [m](tg://user?id=1)\n```py\nc\n```", links=True)
    assert part.text == "😀 b l m (tg://user?id=1)\n\nc"
    found = [(span.style, cut(part.text, span.start, span.length), span.detail) for span in part.spans]
    assert found == [("bold", "b", ""), ("link", "l", "https://x.y"), ("pre", "c", "py")]


@pytest.mark.parametrize(
    "markdown",
    ["> " * 30 + "core", "- " * 12 + "core", "*" * 1500 + "core" + "*" * 1500, "![" * 300 + "core" + "](x)" * 300],
    ids=["quotes", "lists", "emphasis", "images"],
)
def test_no_depth_of_nesting_loses_text(markdown):
    markdown = f"Before\n\n{markdown}"
    assert "core" in with_spans(markdown, links=True).text
    assert "core" in (as_html(markdown) or markdown)


@pytest.mark.parametrize(
    ("markdown", "end"),
    [("a\n\nb\n\nc", 4), ("a\n\n```\n\n```\nb", 1), ("```\n\n```\n\n```\n\n", 8), ("```\n\n```\n" * 3, None)],
)
def test_a_paragraph_ends_only_outside_code(markdown, end):
    assert last_paragraph_end(markdown, 0) == end


def test_html_in_a_reply_stays_text():
    assert not re.search('<img|<script|href="javascript', as_html("<script>x</script> ![a](//b) [c](javascript:d)"))


@pytest.mark.parametrize("character", ["😀", "e\u0301", "👩🏽\u200d🔬", "🇹🇷", "कि", "1\ufe0f\u20e3"])
def test_no_character_is_cut(character):
    for limit in range(200, 208):
        pieces = list(split(character * 400, Limit(4000, 4 * limit) if limit % 2 else Limit(limit)))
        assert {piece.replace(character, "") for piece in pieces} == {""}
        assert "".join(pieces) == character * 400


def test_a_code_block_that_fits_a_message_is_kept_whole():
    block = "```\n" + "line\n\n" * 25 + "```"
    assert list(split(f"{'a' * 100}\n{block}", Limit(200))) == ["a" * 100, block]


@pytest.mark.parametrize("seed", range(20))
def test_any_text_is_cut_within_the_limit_and_loses_nothing(seed):
    chance = random.Random(seed)
    text, limit = "".join(chance.choices(PIECES, k=200)), Limit(chance.choice((200, 1200, 2000)), 1500)
    pieces = list(split(text, limit))
    assert all(piece.strip() and units(piece) <= limit.units and len(piece.encode()) <= 1500 for piece in pieces)
    assert re.sub(r"\s|`|py", "", "".join(pieces)) == re.sub(r"\s|`|py", "", text)
    assert list(split(text + " and more", limit))[: len(pieces) - 2] == pieces[:-2][: len(pieces) - 2]
    for form in (partial(with_spans, links=True), partial(with_marks, marks=MARKS, escape=html.escape)):
        assert all(part.text.strip() and units(part.text) <= 1200 for part in into_parts(text, Limit(1200), form))


def test_text_that_grows_when_it_is_escaped_is_cut_again():
    parts = list(into_parts("&" * 3000, Limit(4000), partial(with_marks, marks={}, escape=html.escape)))
    assert max(len(part.text) for part in parts) <= 4000
    assert "".join(part.text for part in parts) == "&amp;" * 3000
