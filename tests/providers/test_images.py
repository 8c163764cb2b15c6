"""Images as cameras and screens make them."""

import base64
import io
import random

import pytest
from PIL import Image as Pillow

from clawtrio.context import shrink as shrinking
from clawtrio.context.shrink import MAX_BYTES, Shrinker, shrink
from clawtrio.messages import Image, UserMessage
from tests.support.asking import open_asker
from tests.support.model_servers import ANTHROPIC, open_model_server


def saved(picture, kind, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def message_with(data):
    return UserMessage((Image(base64.b64encode(data).decode(), "image/jpeg"),))


async def test_a_phones_photo_reaches_the_model_upright_and_the_same_each_time(tmp_path):
    exif = Pillow.Exif()
    exif[0x0112] = 6  # Taken with the phone upright.
    grain = Pillow.frombytes("L", (4000, 3000), random.Random(1).randbytes(12_000_000))
    photo = saved(grain, "jpeg", quality=70, exif=exif)
    assert len(photo) > 6_000_000
    async with (
        open_model_server(lambda call: call.say("Grain.")) as server,
        open_asker(tmp_path, server.config(ANTHROPIC, input=["text", "image"])) as ask,
    ):
        await ask(message_with(photo))
        await ask(message_with(photo))
    first, second = (call.body["messages"][0]["content"][0]["source"]["data"] for call in server.calls)
    assert first == second
    assert len(sent := base64.b64decode(first)) <= MAX_BYTES
    assert Pillow.open(io.BytesIO(sent)).size == (1500, 2000)


@pytest.mark.parametrize(
    ("mode", "colour", "size", "kind", "expected"),
    [
        ("RGB", (9, 9, 9), (90, 9000), "png", ("image/png", (20, 2000), (9, 9, 9))),
        ("RGBA", (0, 0, 0, 0), (4000, 2), "png", ("image/png", (2000, 1), (255, 255, 255))),
        ("I;16", 257 * 100, (4000, 2), "png", ("image/png", (2000, 1), (100, 100, 100))),
        ("CMYK", (0, 0, 0, 255), (9000, 1), "jpeg", ("image/jpeg", (2000, 1), (0, 0, 0))),
        ("RGB", (255, 0, 0), (8, 8), "gif", ("image/png", (8, 8), (255, 0, 0))),
        ("RGB", (0, 0, 0), (8, 8), "webp", ("image/png", (8, 8), (0, 0, 0))),
    ],
)
def test_kinds_of_image(mode, colour, size, kind, expected):
    data, mime_type = shrink(saved(Pillow.new(mode, size, colour), kind))
    picture = Pillow.open(io.BytesIO(data))
    assert (mime_type, picture.size, picture.getpixel((0, 0))) == expected


def test_what_is_small_damaged_or_vast_is_left_alone():
    wide = saved(Pillow.new("RGB", (3000, 300)), "png")
    small, vast = saved(Pillow.new("RGB", (2000, 9)), "jpeg"), saved(Pillow.new("1", (9000, 9000)), "png")
    assert list(map(shrink, (small, b"", wide[: len(wide) // 2], vast))) == [None] * 4


async def test_results_are_remembered_within_a_bound(monkeypatch):
    asked = []
    monkeypatch.setattr(shrinking, "shrink", lambda data: asked.append(data) or (data * 30_000, "image/png"))
    monkeypatch.setattr(shrinking, "MAX_KEPT_CHARS", 100_000)
    await Shrinker().fit([message_with(bytes([name])) for name in b"abacab"])
    assert b"".join(asked) == b"abcb"
