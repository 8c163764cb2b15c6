import json

import pytest
from click.testing import CliRunner

from clawtrio.cli import bench, transcript
from clawtrio.cli.benchmark.contestants import Answer
from clawtrio.cli.benchmark.race import race
from clawtrio.errors import ClawtrioError
from tests.support.transcripts import HEADER, jsonl, reply, said


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "session.jsonl"
    path.write_bytes(jsonl(HEADER, reply(1200), said("b", "reply", "red \x1b]0;title\x07")))
    return path


def run(module, *arguments):
    result = CliRunner().invoke(module.command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_usage(path):
    totals = {"input": 1200, "output": 2, "cacheRead": 3, "cacheWrite": 4, "cost": 0.5, "calls": 1}
    printed = json.loads(run(transcript, "usage", path, "--json"))
    assert list(printed.pop("byDay").values()) == [{"p/m": totals}]
    assert printed == totals | {"byModel": {"p/m": totals}}
    assert run(transcript, "usage", path.parent).splitlines()[1].split() == [
        "p/m",
        "1",
        "1,200",
        "2",
        "3",
        "4",
        "$0.5000",
    ]


def test_context(path):
    messages = json.loads(run(transcript, "context", path, "--json"))["messages"]
    assert [message["role"] for message in messages] == ["assistant", "user"]
    assert run(transcript, "context", path).startswith("[assistant]\nhello\n\n[user]\nred \ufffd]0;title\ufffd\n")


def test_bench_on_a_generated_transcript():
    printed = json.loads(run(bench, "--megabytes", 1, "--json"))
    assert printed["bytes"] >= 2**20
    assert {"clawtrio", "msgspec", "json"} <= {result["name"] for result in printed["results"]}
    assert all(result["agrees"] and result["totals"]["input"] for result in printed["results"])


def test_bench_reports_a_parser_that_refuses_a_file(path):
    path.write_bytes(data := path.read_bytes() + b'{"torn\n')
    verdicts = {words[0]: words[-1] for line in run(bench, path.parent).splitlines() if (words := line.split())}
    assert (verdicts["clawtrio"], verdicts["json"], verdicts["msgspec"]) == ("same", "same", "failed")
    assert path.read_bytes() == data


def test_a_race_notices_a_wrong_answer(path):
    contestants = {"a": lambda _: Answer(1), "b": lambda _: Answer(2), "c": lambda _: Answer(1, cost=0.1)}
    assert [result.agrees for result in race([path], contestants, print).results] == [True, False, False]


def test_mistakes_are_explained(path):
    (empty := path.parent / "empty").mkdir()
    for module, arguments, cause in [
        (transcript, ["usage", empty / "gone"], "No such file"),
        (transcript, ["context", empty], "not a file"),
        (bench, [empty / "gone"], "No such file"),
        (bench, [empty], "nothing to read"),
        (bench, [path, "--megabytes", 1], "cannot go with"),
    ]:
        with pytest.raises(ClawtrioError, match=cause):
            run(module, *arguments)
