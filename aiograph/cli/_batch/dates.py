"""Dates and times as people write them. dateutil reads them, and is kept from guessing."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from typing import Literal

from dateutil import parser

DateOrder = Literal["dmy", "mdy", "ymd"]
_ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy", "ymd")
_NUMBERS = re.compile(r"(?<![\d:])(\d{1,4}) ?([-/.]) ?(\d{1,2}) ?\2 ?(\d{1,4})(?![\d:])")
_FILLERS = datetime(2000, 1, 1), datetime(2004, 3, 2)
"""What a text leaves out comes from these, so two readings differ if it does."""
_LONGEST = 100
_HALF = r"[ ]?[ap]\.?m\b\.?"
_CLOCK = re.compile(rf"\d\d?(?::\d\d){{1,2}}|(?<![\d:])\d\d?{_HALF}", re.IGNORECASE)
_ZONE = re.compile(
    rf"""(?:UTC|GMT|Z)(?![a-z])(?:\ ?[-+][\d:]+)?
    | \+\d[\d:]*
    # A minus begins an offset only where the end of a range would be written otherwise.
    | (?P<time>(?::\d\d:\d\d|\d{{6}})(?:[.,]\d+)?(?:{_HALF})?|\dT\d\d:?\d\d)
      \ ?-\d\d?(?::?\d\d)?(?![\d:])
    | (?P<short>:\d\d(?:{_HALF})?)\ ?-\d{{4}}""",
    re.IGNORECASE | re.VERBOSE,
)


def read_moment(text: str, kind: type, order: DateOrder | None) -> date | time:
    """A `date`, a `datetime` or a `time`. A `ValueError` says what the text is not."""
    if kind is time:
        if not re.search(r":|[ap]\.?m", text, re.IGNORECASE):
            raise ValueError("is not a time, such as 14:30")
        return _parse(text, _FILLERS[0]).timetz()
    if re.fullmatch(r"\d{5}([.,]\d+)?", text):
        raise ValueError(
            "looks like a spreadsheet's count of days. Format the column as dates, and save again"
        )
    if re.fullmatch(r"\d{9,13}(\.\d+)?", text):
        readings = [_since_1970(text)]
    else:
        readings = _by_order(text, order) if _NUMBERS.search(text) else [_in_words(text, order)]
    if len(readings) > 1:
        days = " or ".join(f"{each.day} {each:%b %Y}" for each in readings)
        raise ValueError(f"could be {days}. Pass --date-order dmy, mdy or ymd")
    if kind is datetime:
        return readings[0]
    if readings[0].time() != time():
        raise ValueError("has a time of day, but its key takes only a date")
    return readings[0].date()


def _since_1970(text: str) -> datetime:
    """Seconds, or the milliseconds that pandas and JavaScript write."""
    if (digits := len(text.partition(".")[0])) in (11, 12):
        raise ValueError("could be a date's digits or a count of milliseconds. Write it as 2026-11-02 14:30")
    return datetime.fromtimestamp(float(text) / (1000 if digits == 13 else 1), UTC)


def _by_order(text: str, order: DateOrder | None) -> list[datetime]:
    """Each day that three numbers can mean."""
    found = _NUMBERS.search(text)
    assert found is not None
    first, mark, second, third = found.groups()
    if len(first) > 2:
        orders: tuple[DateOrder, ...] = ("ymd",)
    else:
        orders = (order,) if order else _ORDERS if len(third) <= 2 and mark == "-" else _ORDERS[:2]
    readings: list[datetime] = []
    for each in orders:
        parts = dict(zip(each, (first, second, third), strict=True))
        if len(parts["y"]) not in (2, 4) or len(parts["d"]) > 2:
            continue
        year = parser.parserinfo().convertyear(int(parts["y"]), len(parts["y"]) == 4)
        try:
            day = date(year, int(parts["m"]), int(parts["d"]))
        except ValueError:
            continue
        reading = _parse(f"{text[: found.start()]}{day}{text[found.end() :]}", _FILLERS[0])
        readings += [] if reading in readings else [reading]
    if not readings:
        raise ValueError("is not a date" + (f" in the order {order}" if order else ""))
    return readings[:1] if mark == "." else readings  # Where dots are written, the day comes first.


def _in_words(text: str, order: DateOrder | None) -> datetime:
    is_compact = re.match(r"\d{8}(?:$|[T ]|\d{6}$)", text)
    first, second = (_parse(text, filler, year_first=order == "ymd") for filler in _FILLERS)
    numbers = {*map(int, re.findall(r"\d+", text))}
    # dateutil finds a day for "Monday Nov 2026", and takes the year of "2-3 Nov 2026" for a time.
    is_as_written = first.day in numbers and (first.year in numbers or numbers.isdisjoint(range(1900, 2100)))
    if first != second or not (is_compact or (is_as_written and re.search(r"[^\W\d_]{3}", text))):
        raise ValueError("is not a whole date, such as 2026-11-02 or 2 Nov 2026")
    return first


def _parse(text: str, filler: datetime, *, year_first: bool = False) -> datetime:
    text = re.sub(
        r"(?<![\d.:])(\d\d?)\.(\d\d)(?![\d.])", r"\1:\2", text
    )  # Or 2.30 pm would lose its minutes.
    plain = re.sub(r"(?:UTC|GMT) ?(?=[-+]\d)", "", text)  # dateutil would turn the sign of GMT+1 round.
    found = None
    if len(text) <= _LONGEST:
        try:
            with suppress(ValueError, ArithmeticError):
                found = parser.parse(plain, default=filler, yearfirst=year_first, tzinfos=_zone)
        except _UnknownZone as zone:
            raise ValueError(
                f"names the time zone {zone}. Write its offset instead, such as +01:00"
            ) from None
        _refuse_several_times(text, found)
    if found is None:
        raise ValueError("cannot be read as a date or time, such as 2026-11-02 14:30 or 2 Nov 2026")
    return found


def _refuse_several_times(text: str, found: datetime | None) -> None:
    """dateutil takes the end of 10:00-11:00 for a zone, and keeps only the last time of 10:00, 11:00."""
    rest, zones = _ZONE.subn(r"\g<time>\g<short> ", text)
    took_a_zone = found is not None and found.tzinfo is not None and not zones
    if found is not None and took_a_zone and not re.search(rf"-[\d:]+{_HALF}", text, re.IGNORECASE):
        raise ValueError(
            f"could be a range of times, or one time in the zone {found.tzinfo}. Give a range's start and "
            f"end a key each, or write the zone as in {found:%H:%M} {found.tzinfo}"
        )
    if took_a_zone or len(_CLOCK.findall(rest)) > 1:
        raise ValueError("has more than one time, but its key takes one. Give each time a key of its own")


class _UnknownZone(Exception):
    """Such a name can mean several zones."""


def _zone(name: str | None, offset: int | None) -> timezone | None:
    if offset is None and name is not None:
        raise _UnknownZone(name)
    return None if offset is None else timezone(timedelta(seconds=offset))
