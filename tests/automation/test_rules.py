from datetime import UTC, datetime, timedelta

import pytest

from clawtrio.automation.cron.job import due_after_errors, new_job, patched
from clawtrio.automation.cron.schedule import Schedule, next_after
from clawtrio.automation.heartbeats import has_tasks, next_beat
from clawtrio.config.automation import ActiveHours, CronRetry, Heartbeat
from clawtrio.errors import InvalidRequest


def ms(text):
    return round(datetime.fromisoformat(text).timestamp() * 1000)


def cron(expr, zone="Europe/Berlin", **more):
    return Schedule(kind="cron", expr=expr, tz=zone, **more)


@pytest.mark.parametrize(
    ("schedule", "after", "times"),
    [
        (cron("30 2 * * *"), "2027-03-27T12:00Z", ["2027-03-28T03:00+02:00", "2027-03-29T02:30+02:00"]),
        (cron("30 2 * * *"), "2027-10-30T12:00Z", ["2027-10-31T02:30+02:00", "2027-11-01T02:30+01:00"]),
        (cron("30 2 * * *"), "2027-10-31T02:10+01:00", ["2027-11-01T02:30+01:00"]),
        (cron("0 * * * *"), "2027-10-31T01:30+02:00", ["2027-10-31T02:00+02:00", "2027-10-31T02:00+01:00"]),
        (cron("*/30 * * * *"), "2027-10-31T02:10+01:00", ["2027-10-31T02:30+01:00", "2027-10-31T03:00+01:00"]),
        (cron(" @Daily ", "europe/istanbul"), "2027-01-01T12:00Z", ["2027-01-02T00:00+03:00"]),
        (cron("0 9 ? * mon", "UTC"), "2027-01-01T12:00Z", ["2027-01-04T09:00Z"]),
        (cron("0 9 15 * 1", "UTC"), "2027-01-12T00:00Z", ["2027-01-15T09:00Z", "2027-01-18T09:00Z"]),
        (cron("0 9 */10 * 1", "UTC"), "2027-01-02T00:00Z", ["2027-01-04T09:00Z", "2027-01-11T09:00Z"]),
        (cron("0 9 15 * +MON", "UTC"), "2027-01-01T00:00Z", ["2027-02-15T09:00Z", "2027-03-15T09:00Z"]),
        (cron("0 9 * * SAT-SUN", "UTC"), "2027-01-02T12:00Z", ["2027-01-03T09:00Z", "2027-01-09T09:00Z"]),
        (cron("0 9 * * FRI#L,1#2", "UTC"), "2027-01-01T00:00Z", ["2027-01-11T09:00Z", "2027-01-29T09:00Z"]),
        (cron("0 9 1W,16W may *", "UTC"), "2027-01-01T00:00Z", ["2027-05-03T09:00Z", "2027-05-17T09:00Z"]),
        (cron("0 9 LW * *", "UTC"), "2027-01-01T00:00Z", ["2027-01-29T09:00Z", "2027-02-26T09:00Z"]),
        (cron("0 0 9 L 2 * 2028", "UTC"), "2027-01-01T00:00Z", ["2028-02-29T09:00Z", None]),
        (cron("0 0 30 2 *"), "2027-01-01T00:00Z", [None]),
        (cron("5 30 2 * * *"), "2027-03-27T12:00Z", ["2027-03-28T03:00:05+02:00"]),
        (cron("5 30 2 * * *"), "2027-10-30T12:00Z", ["2027-10-31T02:30:05+02:00", "2027-11-01T02:30:05+01:00"]),
        (cron("*/30 * * * *"), "2027-03-28T01:10+01:00", ["2027-03-28T01:30+01:00", "2027-03-28T03:00+02:00"]),
        (cron("0 9 * * *", "-03:30"), "2027-01-01T00:00Z", ["2027-01-01T12:30Z"]),
        (Schedule(kind="at", at="1800000000000"), "2027-01-01T00:00Z", ["2027-01-15T08:00Z"]),
        (cron("*/20 * * * * *", "UTC"), "2027-01-01T00:00:20.001Z", ["2027-01-01T00:00:40Z"]),
        (cron("0 * * * *", stagger_ms=5000), "2027-01-01T00:00Z", ["2027-01-01T00:00:02Z", "2027-01-01T01:00:02Z"]),
        (Schedule(kind="every", every_ms=60_000, anchor_ms=1000), "2027-01-01T00:00:01Z", ["2027-01-01T00:01:01Z"]),
        (Schedule(kind="at", at="2027-02-01 16:00"), "2027-01-01T00:00Z", ["2027-02-01T16:00Z", None]),
        (Schedule(kind="at", at="2027-07-01t16:00", tz="Europe/Berlin"), "2027-01-01T00:00Z", ["2027-07-01T14:00Z"]),
    ],
)
def test_next_times(schedule, after, times):
    due = ms(after)
    for expected in times:
        due = next_after(schedule, due, seed=7000)
        assert due == (expected and ms(expected))


@pytest.mark.parametrize(
    ("schedule", "complaint"),
    [
        (cron("61 * * * *"), "not a cron expression"),
        (cron("*/90 * * * *"), "its minute cannot be"),
        (cron("0 9 * * 1#6"), "its weekday cannot be"),
        (cron("0 9 1-3W * *"), "its day cannot be"),
        (cron("@reboot"), "needs 5 fields"),
        (cron("* * * * *", "../../etc/passwd"), "not a time zone"),
        (Schedule(kind="at", at="tomorrow"), "a time such as"),
        (Schedule(kind="every", every_ms=5), "1000 up"),
        (Schedule(kind="on-exit"), "kind is at"),
    ],
)
def test_bad_schedules(schedule, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        next_after(schedule, 0)


@pytest.mark.parametrize(
    ("natural", "errors", "may_retry", "due"),
    [
        (None, 1, True, 30_000),
        (None, 3, True, 300_000),
        (None, 4, True, None),
        (None, 1, False, None),
        (10_000, 1, True, 10_000),
        (10**8, 2, True, 60_000),
        (10**8, 4, True, 10**8),
        (10_000, 4, True, 480_000),
        (10_000, 900, False, 3_600_000),
    ],
)
def test_after_errors(natural, errors, may_retry, due):
    assert due_after_errors(natural, 0, errors, may_retry, CronRetry()) == due


def test_a_patch_changes_what_it_names_and_cannot_name_the_maker():
    job = new_job({"schedule": {"everyMs": 5000}, "payload": {"message": "a", "model": "m", "thinking": "low"}}, "j", 1)
    changed = patched(job, {"payload": {"text": "b", "model": None}, "id": "x", "maker": {"id": "y", "admin": True}}, 2)
    assert (changed.payload.words, changed.payload.model, changed.payload.thinking) == ("b", None, "low")
    assert (changed.id, changed.maker, changed.schedule) == (job.id, job.maker, job.schedule)


def test_a_webhooks_address_never_becomes_a_chat():
    spec = {"schedule": {"everyMs": 5000}, "payload": {"message": "a"}, "delivery": {"mode": "webhook", "to": "url"}}
    assert patched(new_job(spec, "j", 1), {"delivery": {"mode": "announce"}}, 2).delivery.to is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", False),
        ("# Checks\r\n\r\n- [ ]\r\n* \r\n```md\r\n```\r\n---\r\n<!-- Read\nthe mail -->\n# Add tasks below", False),
        ("# Checks\n- [ ] mail", True),
        ("#urgent mail", True),
        ("<!-- x --> mail", True),
    ],
)
def test_checklists(text, expected):
    assert has_tasks(text) == expected


@pytest.mark.parametrize(
    ("hours", "minutes", "after", "due"),
    [
        (None, 30, "10:00", "01T10:30"),
        (ActiveHours(8 * 60 + 15, 22 * 60), 30, "21:45", "02T08:15"),
        (ActiveHours(22 * 60, 6 * 60), 30, "23:45", "02T00:00"),
        (ActiveHours(22 * 60, 6 * 60), 30, "05:45", "01T22:00"),
        (ActiveHours(9 * 60, 17 * 60), 24 * 60, "10:00", "02T09:00"),
        (ActiveHours(60, 60), 30, "10:00", None),
    ],
)
def test_next_beat(hours, minutes, after, due):
    settings = Heartbeat(every=timedelta(minutes=minutes), active_hours=hours)
    assert next_beat(settings, ms(f"2027-01-01T{after}Z"), UTC) == (due and ms(f"2027-01-{due}Z"))
