import random
import re

import pytest
from rich.console import Console

from clawtrio.cli.chatting.markdown import MAX_PREVIEW_CHARS, Blocks, draw_block

REPLY = "Intro <b>\nnext\n\n- a\n- b\n\n  more of b\n\n3. c\n4. d\n\n"
REPLY += "````py\nx = 1\n\n```\n# y\n````\nafter\n\n| h |\n|---|\n| z |"
LOOK = "Intro <b>|next|| • a| • b|   more of b|| 3 c| 4 d||  x = 1||  ```|  # y||after|| h| ─| z"


def drawn(pieces, width=40):
    blocks, console = Blocks(), Console(width=width)
    cut = [*(block for piece in pieces for block in blocks.feed(piece)), *blocks.finish()]
    return re.sub(r"\x1b\[[\d;]*m", "", "".join(draw_block(console, block) for block in cut))


@pytest.mark.parametrize("seed", range(10))
def test_a_reply_looks_the_same_however_it_is_split(seed):
    text = REPLY.replace("\n", "\r\n") if seed % 2 else REPLY
    cuts = sorted(random.Random(seed).sample(range(len(text)), 10 * seed))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert drawn(pieces).strip("\n").split("\n") == LOOK.split("|")


@pytest.mark.parametrize("start", ["", "```\n"])
@pytest.mark.parametrize("unit", ["word ", "line\n", "- item\n", "paragraph\n\n", "| a | b |\n"])
def test_each_character_is_drawn_once_and_the_preview_is_bounded(start, unit):
    blocks, size = Blocks(), 0
    for piece in (start, *[unit * 20] * 200):
        size += sum(len(block.text) for block in blocks.feed(piece))
        assert len(blocks.preview().text) <= MAX_PREVIEW_CHARS
    size += sum(len(block.text) for block in blocks.finish())
    assert 4000 * len(unit.strip()) <= size <= 4000 * len(unit)


@pytest.mark.parametrize(
    "text",
    [
        "\x1b[2J",
        "&#27;[2J &#13; &#12;",
        "<http://a.test/%1B%07%0D>",
        "```\x1bc\n\x1bc\r\n```",
        "![\x9b](a)",
        "\x1bc" * 20_000,
    ],
)
def test_no_control_character_gets_through(text):
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", drawn([text]))


def test_a_narrow_table_loses_nothing():
    assert drawn([f"| a | b |\n|--|--|\n| {'x' * 90} | y |"], width=30).count("x") == 90
