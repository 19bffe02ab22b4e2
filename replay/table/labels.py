"""How an operation and its arguments are named in the profile and in errors."""

import textwrap
from collections.abc import Iterable
from typing import Any

from replay.errors import short_repr


def flattened(arguments: Iterable[Any]) -> list[Any]:
    return [each for item in arguments for each in (item if isinstance(item, list | tuple) else [item])]


def label_of(operation: str, *arguments: object) -> str:
    given = (each for each in flattened(arguments) if each is not None)
    shown = ", ".join(short_repr(each) if isinstance(each, int) else str(each) for each in given)
    return f"{operation}({textwrap.shorten(shown[:500], 80, placeholder=' ...')})"
