"""How a value that cannot be read is pointed out, before anyone knows which option or file it is from."""

from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

from replay.errors import SettingError, short_repr

OUT_OF_RANGE = "lies outside the nanosecond range, 1677 to 2262. Correct or remove the row."


class ColumnFault(Exception):
    """A column cannot be read. `row` counts within the frame; whoever read the frame adds the file."""

    def __init__(self, problem: str, row: int | None = None, value: str | None = None) -> None:
        super().__init__(problem)
        self.problem, self.row, self.value = problem, row, value


@contextmanager
def using(value: object, what: str) -> Iterator[None]:
    """Turn a ValueError that gives a reason into an error that also names the value and its purpose."""
    try:
        yield
    except (ValueError, OverflowError) as reason:
        raise SettingError(f"Cannot use {short_repr(value)} as {what}: {str(reason).rstrip('.')}.") from None


def require_choice(option: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise SettingError(f"{option}={short_repr(value)} is not one of {', '.join(map(repr, choices))}.")


def refuse(faulty: pl.Series, values: pl.Series, problem: str) -> None:
    """Raise for the first of `values` that `faulty` marks. `problem` continues a sentence about it."""
    if faulty.any():
        row = int(faulty.arg_true()[0])
        raise ColumnFault(problem, row, str(values[row]))


def refuse_lost(parsed: pl.Series, values: pl.Series, problem: str) -> None:
    """Raise for the first of `values` that parsing turned into a null."""
    if parsed.null_count() > values.null_count():
        refuse(parsed.is_null() & values.is_not_null(), values, problem)
