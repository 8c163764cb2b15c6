import pytest

from clawtrio.config.sessions import QueueSettings
from clawtrio.envelope import QueueOptions
from clawtrio.errors import InvalidRequest
from clawtrio.queue.directive import find_directive
from clawtrio.queue.settings import QueueRules, queue_rules
from clawtrio.queue.stop_words import means_stop
from clawtrio.storage.rows import SessionRow


def rules(inline=None, stored=None, plugin=None, **config):
    row = SessionRow(key="k", stored={}, session_id="s", **stored) if stored else None
    return queue_rules(QueueOptions(**inline or {}), row, QueueSettings(**config), "discord", plugin)


def test_the_defaults():
    assert rules() == QueueRules("steer", 500, 20, "summarize")


@pytest.mark.parametrize(
    ("sources", "mode"),
    [
        ({"mode": "followup"}, "followup"),
        ({"mode": "followup", "by_channel": {"slack": "collect"}}, "followup"),
        ({"mode": "followup", "by_channel": {"discord": "collect"}}, "collect"),
        ({"by_channel": {"discord": "collect"}, "stored": {"queue_mode": "interrupt"}}, "interrupt"),
        ({"stored": {"queue_mode": "interrupt"}, "inline": {"mode": "followup"}}, "followup"),
        ({"mode": "collect", "stored": {"queue_mode": "Queued"}}, "steer"),
        ({"stored": {"queue_mode": "steer+backlog"}}, "followup"),
        ({"mode": "collect", "stored": {"queue_mode": "nonsense"}}, "collect"),
    ],
)
def test_the_precedence_of_modes(sources, mode):
    assert rules(**sources).mode == mode


def test_the_precedence_of_debounces():
    sources = {
        "inline": {"debounce_ms": 0},
        "stored": {"queue_debounce_ms": 2},
        "debounce_ms_by_channel": {"discord": 3},
        "plugin": 4,
        "debounce_ms": 5,
    }
    found = [rules(**dict(list(sources.items())[skipped:])).debounce_ms for skipped in range(6)]
    assert found == [0, 2, 3, 4, 5, 500]


def test_a_cap_below_one_is_ignored():
    assert rules(cap=0).cap == 20
    assert rules(cap=7, stored={"queue_cap": -1}).cap == 7


@pytest.mark.parametrize(
    ("text", "options", "rest"),
    [
        ("/queue collect debounce:0.5s cap:25 drop:summarize", ("collect", 500, 25, "summarize"), ""),
        ("/QUEUE: Drop=Oldest Follow-Ups", ("followup", None, None, "old"), ""),
        ("/queue debounce:250", (None, 250, None, None), ""),
        ("/queue debounce:250ms", (None, 250, None, None), ""),
        ("/queue debounce:2m", (None, 120_000, None, None), ""),
        ("/queue debounce:1h", (None, 3_600_000, None, None), ""),
        ("/queue debounce:1d", (None, 86_400_000, None, None), ""),
        ("/queue interrupt do this\nnow", ("interrupt", None, None, None), "do this\nnow"),
        ("do this /queue collect cap:3 and that", ("collect", None, 3, None), "do this and that"),
        ("/queue followup collect the mail", ("followup", None, None, None), "collect the mail"),
    ],
)
def test_directives(text, options, rest):
    directive = find_directive(text)
    mode, debounce_ms, cap, drop = options
    assert directive.options == QueueOptions(mode=mode, debounce_ms=debounce_ms, cap=cap, drop=drop)
    assert directive.rest == rest


@pytest.mark.parametrize("word", ["default", "reset", "Clear"])
def test_a_directive_can_reset(word):
    assert find_directive(f"/queue {word}").reset


@pytest.mark.parametrize("text", ["see /var/queue collect", "/queued collect", "a queue"])
def test_text_that_is_no_directive(text):
    assert find_directive(text) is None


@pytest.mark.parametrize("option", ["cap:0", "cap:-1", "cap:x", "drop:all", "debounce:soon", "debounce:" + "9" * 400])
def test_a_bad_value_is_named(option):
    with pytest.raises(InvalidRequest, match=option.split(":")[0]):
        find_directive(f"/queue {option}")


@pytest.mark.parametrize(
    ("text", "stops"),
    [
        ("stop", True),
        (" Please  STOP!! ", True),
        ("Stop don’t do anything.", True),
        ("停止。", True),
        ("stop it", False),
    ],
)
def test_stop_words(text, stops):
    assert means_stop(text) == stops
