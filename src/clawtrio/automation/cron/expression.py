"""Cron expressions in the dialect that OpenClaw's jobs are written in, which no Python library reads. No I/O."""

from __future__ import annotations

import re
from calendar import monthrange
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta, tzinfo
from typing import Final

_SHORTHANDS: Final = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_MONTHS: Final = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS: Final = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_TERM: Final = r"(?:\*|([0-9]{1,4})(?:-([0-9]{1,4}))?)(?:/0*([1-9][0-9]{0,3}))?"
_MAX_CHARS: Final = 1000
_YEARS_AHEAD: Final = 50
"""Within so many, every date has fallen on every weekday."""


class Expression:
    """`[second] minute hour day month weekday [year]`. Raises `ValueError` with what is wrong."""

    def __init__(self, written: str) -> None:
        written = written.strip().lower()
        fields = _SHORTHANDS.get(written, written).replace("?", "*").split()
        if not 5 <= len(fields) <= 7 or len(written) > _MAX_CHARS:
            raise ValueError("it needs 5 fields, or 6 with the second first, or 7 with the year last")
        second, minute, hour, day, month, weekday, year = (["0"] * (len(fields) == 5) + [*fields, "*"])[:7]
        self._seconds, self._minutes = _numbers("second", second, 0, 59), _numbers("minute", minute, 0, 59)
        self._hours, self._years = _numbers("hour", hour, 0, 23), _numbers("year", year, 0, 9998)
        self._months = _numbers("month", _numbered(month, _MONTHS, 1), 1, 12)
        self._days = _days(day)
        self._weekdays = _weekdays(weekday.removeprefix("+"))
        self._needs_both = "*" in (day, weekday) or weekday.startswith("+")
        self._is_time_of_day = not minute.startswith("*") and not hour.startswith("*")

    def next_after(self, after_s: float, zone: tzinfo) -> int | None:
        local = datetime.fromtimestamp(after_s, zone)
        # In an hour that the clocks repeat, a later moment can be an earlier time of day.
        earliest = local.replace(tzinfo=None) - timedelta(hours=3)
        for day in self._dates_from(earliest.date()):
            hours = [hour for hour in self._hours if day > earliest.date() or hour >= earliest.hour]
            times = (datetime.combine(day, time(hour, minute), zone) for hour in hours for minute in self._minutes)
            minutes = [at for each in times for at in self._moments(each) if at + self._seconds[-1] > after_s]
            if first := min(minutes, default=None):
                return next(first + second for second in self._seconds if first + second > after_s)
        return None

    def _dates_from(self, first: date) -> Iterator[date]:
        for year in [year for year in self._years if year >= first.year][:_YEARS_AHEAD]:
            for month in self._months:
                length = monthrange(year, month)[1]
                days = (date(year, month, day) for day in range(1, length + 1))
                yield from (day for day in days if day >= first and self._is_on(day, length))

    def _is_on(self, day: date, length: int) -> bool:
        by_date = not self._days.isdisjoint(_names_of_date(day, length))
        places = ("", str((day.day + 6) // 7), "l" * (day.day + 7 > length))
        by_weekday = any((day.isoweekday() % 7, place) in self._weekdays for place in places)
        return (by_date and by_weekday) if self._needs_both else (by_date or by_weekday)

    def _moments(self, local: datetime) -> set[int]:
        """When the clocks show a time. A time of day comes once, also on a day that skips it or has it twice."""
        first, second = round(local.timestamp()), round(local.replace(fold=1).timestamp())
        if first <= second:
            return {first} if self._is_time_of_day else {first, second}
        if not self._is_time_of_day:
            return set()
        around = range(second, first + 60, 60)
        return {next(at for at in around if datetime.fromtimestamp(at, local.tzinfo).utcoffset() != local.utcoffset())}


def _numbers(name: str, field: str, low: int, high: int) -> list[int]:
    numbers: set[int] = set()
    for term in field.split(","):
        if found := re.fullmatch(_TERM, term):
            start, end, step = found.groups()
            first, last = int(start or low), int(end or (start if start and not step else high))
        if not found or not low <= first <= last <= high or int(step or 1) > high - low + 1:
            raise ValueError(f"its {name} cannot be {term[:20]!r}")
        numbers.update(range(first, last + 1, int(step or 1)))
    return sorted(numbers)


def _numbered(field: str, names: tuple[str, ...], first: int) -> str:
    return re.sub("|".join(names), lambda name: str(names.index(name[0]) + first), field)


def _days(field: str) -> set[str]:
    """In the words of `_names_of_date`."""
    days = set()
    for term in field.split(","):
        suffix = "w" * bool(re.fullmatch("[0-9]+w", term))
        if term in ("l", "lw"):
            days.add(term)
        else:
            days.update(f"{day}{suffix}" for day in _numbers("day", term.removesuffix(suffix), 1, 31))
    return days


def _names_of_date(day: date, length: int) -> list[str]:
    """Its number, `l` for a month's last day, and each of the two with `w` for the nearest working day in the month."""
    number, is_friday, is_monday = day.day, day.weekday() == 4, day.weekday() == 0
    stands_for = [number] * (day.weekday() < 5)
    stands_for += [number + 1] * is_friday + [length] * (is_friday and number + 2 == length)
    stands_for += [number - 1] * is_monday + [1] * (is_monday and number == 3)
    nearest = [f"{each}w" for each in stands_for if each <= length]
    return [str(number), *["l"] * (number == length), *nearest, *["lw"] * (length in stands_for)]


def _weekdays(field: str) -> set[tuple[int, str]]:
    """Each from 0 for Sunday, with its place in the month: 1 to 5, `l` for the last, or nothing for any."""
    weekdays: set[tuple[int, str]] = set()
    for term in _numbered(field.replace("-sun", "-7"), _WEEKDAYS, 0).split(","):
        days, place = (found[1], found[2][-1]) if (found := re.fullmatch("(.+?)(#[1-5l]|l)", term)) else (term, "")
        weekdays.update((day % 7, place) for day in _numbers("weekday", days, 0, 7))
    return weekdays
