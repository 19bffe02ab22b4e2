"""The date part of a timestamp's text, in whatever order its fields come."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date

from replay.errors import SettingError
from replay.times.faults import ColumnFault

_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
_MONTH_NUMBERS = {
    name[:length]: number for number, name in enumerate(_MONTHS.split(), 1) for length in (3, 4, len(name))
}
_FILLERS = {"st", "nd", "rd", "th", "of"} | {day[:n] for day in _WEEKDAYS.split() for n in (3, 4, len(day))}
_CENTURY_PIVOT = 69  # As in strptime: 69 is 1969 and 68 is 2068.

# Y is a number of four digits, n one of one or two, and b a month's name.
_ORDERS_BY_SHAPE = {
    "Ynn": ["ymd"],
    "Ybn": ["ymd"],
    "nbY": ["dmy"],
    "nbn": ["dmy"],
    "bnY": ["mdy"],
    "bnn": ["mdy"],
    "nnY": ["dmy", "mdy"],
    "nnn": ["dmy", "mdy", "ymd"],
}
_ORDER_NAMES = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


def parse_day(value: object) -> date | None:
    """The `date=` option as a date."""
    if value is None or isinstance(value, date):
        return value and date(value.year, value.month, value.day)
    days = set(readings(str(value)).values())
    if len(days) != 1:
        raise SettingError(f"date={value!r} is not one clear date. Write it like '2024-03-01'.")
    return days.pop()


def needs_order(text: str) -> bool:
    """Whether the spelling alone leaves open which field is which."""
    return len(_orders(_fields(text))) > 1


def readings(text: str) -> dict[str, date]:
    """The real dates that `text` could stand for, by the order of their fields."""
    fields = _fields(text)
    found = {}
    for order in _orders(fields):
        named = dict(zip(order, fields, strict=True))
        year = int(named["y"])
        if len(named["y"]) < 4:
            year += 1900 if year >= _CENTURY_PIVOT else 2000
        with suppress(ValueError):
            found[order] = date(year, _MONTH_NUMBERS.get(named["m"]) or int(named["m"]), int(named["d"]))
    return found


def only_order(texts: Iterable[str]) -> str:
    """The one order of fields that fits all of a column's dates."""
    open_texts = {text: found for text in texts if needs_order(text) and (found := readings(text))}
    orders = list(_ORDER_NAMES)
    for text, found in open_texts.items():
        remaining = [order for order in orders if order in found]
        if not remaining:
            raise ColumnFault(
                f"{text!r} can only be {_either(found)}, but earlier dates can only be {_either(orders)}. "
                "Spell all the dates in one way."
            )
        orders = remaining
    for text, found in open_texts.items():
        if len({found[order] for order in orders}) > 1:
            choices = " or ".join(
                f"format={_format(text, order)!r} for {_ORDER_NAMES[order]} ({found[order]})" for order in orders
            )
            raise ColumnFault(f"Dates such as {text!r} read in more than one way. Pass {choices}.")
    return orders[0]


def _fields(text: str) -> list[str]:
    if compact := re.fullmatch(r"([0-9]{4})([0-9]{2})([0-9]{2})", text):
        return list(compact.groups())
    tokens = re.findall(r"[0-9]+|[a-z]+|[^-/.,\s]", text.lower())
    return [token for token in tokens if token not in _FILLERS]


def _orders(fields: list[str]) -> list[str]:
    return _ORDERS_BY_SHAPE.get("".join(map(_shape, fields)), [])


def _shape(field: str) -> str:
    if field.isascii() and field.isdigit():
        return {1: "n", 2: "n", 4: "Y"}.get(len(field), "?")
    return "b" if field in _MONTH_NUMBERS else "?"


def _either(orders: Iterable[str]) -> str:
    return " or ".join(_ORDER_NAMES[order] for order in orders)


def _format(text: str, order: str) -> str:
    letters = iter(order)
    return re.sub(r"[0-9]+", lambda field: "%" + next(letters).replace("y", "yY"[len(field[0]) == 4]), text)
