"""How a value that cannot be read is pointed out, before anyone knows which file it is in."""

import polars as pl


class ColumnFault(Exception):
    """A column cannot be read. `row` counts within the batch; whoever read the batch adds the file."""

    def __init__(self, problem: str, row: int | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.row = row


def refuse(faulty: pl.Series, values: pl.Series, problem: str) -> None:
    """Raise for the first of `values` that `faulty` marks. `problem` continues a sentence about it."""
    if faulty.any():
        row = int(faulty.arg_true()[0])
        raise ColumnFault(f"{_shown(values.slice(row, 1))} {problem}", row)


def _shown(value: pl.Series) -> str:
    if value.dtype.is_temporal() and not 1 <= _year(value) <= 9999:
        return f"{value.to_physical().item()} (as stored in {value.dtype})"
    return repr(str(value.item()))


def _year(value: pl.Series) -> int:
    if value.dtype not in (pl.Date, pl.Datetime):
        return 1970
    try:
        return int(value.dt.year().item() or 0)
    except pl.exceptions.PolarsError:
        return 0
