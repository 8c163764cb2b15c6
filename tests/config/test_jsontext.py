import json
import random

import msgspec
import pytest

from clawtrio.jsontext import decode_json, well_formed


@pytest.mark.parametrize(
    ("text", "mended"),
    [("a\ud83d\ude00b", "a😀b"), ("a\ud83d", "a\ufffd"), ("\ude00\ud83dx", "\ufffd\ufffdx"), ("ğ😀", "ğ😀")],
)
def test_halves_that_meet_are_joined_and_the_rest_replaced(text, mended):
    assert well_formed(text) == mended


def test_escapes_are_read_as_json_reads_them():
    rng = random.Random(1)
    for _ in range(2000):
        body = "".join(rng.choices([r"\ud83d", r"\uDE00", "\\\\", "ud83d", r"\n", r"\u00e9", "é"], k=5))
        assert decode_json(f'"{body}"'.encode()) == well_formed(json.loads(f'"{body}"'))


def test_a_decoder_gives_its_type():
    decoder = msgspec.json.Decoder(tuple[str, int])
    assert decode_json(r'["\ud83d", 1]', decoder) == ("\ufffd", 1)
    with pytest.raises(msgspec.ValidationError):
        decode_json("[1, 1]", decoder)


@pytest.mark.parametrize("data", [b"", b"{", b'"\xff"', rb'["\ud83d"', b"[" * 200_000], ids=range(5))
def test_all_bad_input_is_a_decode_error(data):
    with pytest.raises(msgspec.DecodeError):
        decode_json(data)
