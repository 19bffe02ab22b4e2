"""The package's errors, and the check that most of them start from."""

import reprlib
from collections.abc import Iterable
from difflib import get_close_matches

_COLUMNS_LISTED = 20


class ReplayError(Exception):
    """The base of every error that the package raises.

    Example:
        >>> try:
        ...     replay.AutoTuningSimulation(target_cycle=100)
        ... except replay.ReplayError as error:
        ...     print(type(error).__name__)
        SettingError
    """


class SettingError(ReplayError, ValueError):
    """An option has a value that cannot be used.

    Example:
        >>> replay.AutoTuningSimulation(target_cycle=100)
        Traceback (most recent call last):
        replay.errors.SettingError: Cannot use 100 as ...
    """


class SourceError(ReplayError, ValueError):
    """A frame or file cannot be replayed as it is.

    Example:
        >>> replay.AutoTuningSimulation().add_table("missing.parquet")
        Traceback (most recent call last):
        replay.errors.SourceError: ...missing.parquet...
    """


class QueryError(ReplayError, ValueError):
    """An operation cannot be built, or failed on the rows that it was given.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> trades = sim.add_table(replay.sample_market(quotes=0, trades=100)[1])
        >>> trades.last_by("Symbol")
        Traceback (most recent call last):
        replay.errors.QueryError: The table has no column 'Symbol'. Did you mean 'Sym'? ...
    """


class FormulaError(QueryError):
    """A formula or join specification cannot be read.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> trades = sim.add_table(replay.sample_market(quotes=0, trades=100)[1])
        >>> trades.update("Root = sqr(Price)")
        Traceback (most recent call last):
        replay.errors.FormulaError: There is no function 'sqr'. Did you mean 'sqrt'?...
    """


class StateError(ReplayError, RuntimeError):
    """The call does not fit what the simulation is doing now.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> trades = sim.add_table(replay.sample_market(quotes=0, trades=100)[1])
        >>> sim.run().add_table(trades.to_polars())
        Traceback (most recent call last):
        replay.errors.StateError: ...
    """


class OutputError(ReplayError, OSError):
    """A file cannot be written, or another system does not take or confirm its rows.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> trades = sim.add_table(replay.sample_market(quotes=0, trades=100)[1])
        >>> trades.write_parquet("no/such/folder/trades.parquet")
        Traceback (most recent call last):
        replay.errors.OutputError: ...trades.parquet...
    """


class _OneLineRepr(reprlib.Repr):
    def repr_instance(self, value: object, level: int) -> str:
        """Frames and series are named by their type, since a part of their rows would say less."""
        is_frame = hasattr(type(value), "__arrow_c_stream__")
        return (
            f"a {type(value).__name__}" if is_frame or "\n" in (text := super().repr_instance(value, level)) else text
        )


_REPR = _OneLineRepr(maxstring=120, maxother=120)


def short_repr(value: object) -> str:
    """A value for an error message, even one whose own `repr` is huge or fails."""
    try:
        return _REPR.repr(value)
    except ValueError, OverflowError:  # an integer of thousands of digits, or such a NumPy time
        return f"a huge {type(value).__name__}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or nothing if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def require_column(
    name: str, columns: Iterable[str], table: str = "The table", error: type[ReplayError] = QueryError
) -> str:
    """Return `name` if it is one of `columns`; otherwise raise, suggesting the nearest."""
    if not isinstance(name, str):
        raise error(f"Expected the name of a column, not {short_repr(name)}.")
    names = list(columns)
    if name in names:
        return name
    listed = ", ".join(names[:_COLUMNS_LISTED]) + (", ..." if len(names) > _COLUMNS_LISTED else "")
    raise error(f"{table} has no column {name!r}.{suggestion(name, names)} Its columns are: {listed}.")
