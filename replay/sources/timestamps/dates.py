"""The date part of a timestamp's text, in whatever order its fields come."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date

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


def readings(text: str) -> dict[str, date]:
    """The real dates that `text` could stand for, by the order of their fields, or by "" if its shape tells that."""
    tokens = re.findall(r"[0-9]+|[a-z]+|[^-/.,\s]", re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text.lower()))
    fields, found = [token for token in tokens if token not in _FILLERS], {}
    orders = _ORDERS_BY_SHAPE.get("".join(map(_shape, fields)), [])
    for order in orders:
        year, month, day = (fields[order.index(letter)] for letter in "ymd")
        century = 0 if len(year) == 4 else 1900 if int(year) >= _CENTURY_PIVOT else 2000
        with suppress(ValueError):
            real = date(century + int(year), _MONTH_NUMBERS.get(month) or int(month), int(day))
            found[order if len(orders) > 1 else ""] = real
    return found


def only_day(value: object) -> date | None:
    """The date that a value stands for, if that is clear."""
    days = {date(value.year, value.month, value.day)} if isinstance(value, date) else {*readings(str(value)).values()}
    return days.pop() if len(days) == 1 else None


def only_order(texts: Iterable[str]) -> str:
    """The one order of fields that fits all of a column's dates."""
    open_texts = {text: found for text in texts if (found := readings(text)) and "" not in found}
    orders = list(_ORDER_NAMES)
    for text, found in open_texts.items():
        if not (remaining := [order for order in orders if order in found]):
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


def _shape(field: str) -> str:
    if field.isascii() and field.isdigit():
        return {1: "n", 2: "n", 4: "Y"}.get(len(field), "?")
    return "b" if field in _MONTH_NUMBERS else "?"


def _either(orders: Iterable[str]) -> str:
    return " or ".join(_ORDER_NAMES[order] for order in orders)


def _format(text: str, order: str) -> str:
    letters = iter(order)
    return re.sub(r"[0-9]+", lambda field: "%" + next(letters).replace("y", "yY"[len(field[0]) == 4]), text)
