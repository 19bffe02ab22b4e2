"""Tools for tests: a timer that moves only when told to, and a check that steps do not change answers."""

from collections.abc import Callable, Mapping, Sequence, Sized

import polars as pl

from replay.errors import QueryError, SettingError, short_repr
from replay.simulation import AutoTuningSimulation
from replay.table import Table
from replay.times.durations import MAX_NANOS, Duration, duration_nanos, format_duration
from replay.times.instants import format_instant

__all__ = ["ManualTimer", "assert_same_rows", "assert_step_invariant"]

type Tables = Table | Sequence[Table] | Mapping[str, Table]
_CYCLE_COUNTS = (7, 61)
_CHECKPOINTS = 3


class ManualTimer:
    """A timer for `timer=` that stands still until it is advanced, which makes tests of timing exact and instant.

    Args:
        start_ns: What it reads at first, in nanoseconds.

    Example:
        >>> timer = replay.testing.ManualTimer()
        >>> sim = replay.AutoTuningSimulation(timer=timer)
        >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
        >>> _ = quotes.subscribe(lambda batch: timer.advance(50 * len(batch)))
        >>> int(sim.run().statistics["CycleNanos"].sum())
        50000
    """

    def __init__(self, start_ns: int = 0) -> None:
        self._now = start_ns

    def advance(self, nanos: float) -> None:
        """Move the timer on, as if work had taken that long.

        Args:
            nanos: The nanoseconds to add, zero or more. A fraction is rounded.

        Example:
            >>> timer = replay.testing.ManualTimer()
            >>> timer.advance(2e6)
            >>> timer.monotonic_ns()
            2000000
        """
        if nanos < 0:
            raise SettingError(f"Time cannot go back, but advance was given {nanos}.")
        self._now += round(nanos)

    def monotonic_ns(self) -> int:
        """The reading by which cycles are timed, in nanoseconds.

        Example:
            >>> replay.testing.ManualTimer(start_ns=5).monotonic_ns()
            5
        """
        return self._now

    def time_ns(self) -> int:
        """The same reading, as nanoseconds since 1970, for the statistics' `Timestamp`.

        Example:
            >>> replay.testing.ManualTimer(start_ns=5).time_ns()
            5
        """
        return self._now

    def sleep(self, nanos: int) -> None:
        """Advance the timer and return at once. A paced run calls this to wait.

        Args:
            nanos: The nanoseconds to wait.

        Example:
            >>> timer = replay.testing.ManualTimer()
            >>> timer.sleep(10**9)
            >>> timer.monotonic_ns()
            1000000000
        """
        self.advance(nanos)


def _differs(actual: pl.Series, expected: pl.Series, rtol: float, atol: float) -> pl.Series:
    differs = actual.ne_missing(expected)
    if actual.dtype.is_float():
        is_close = (
            expected.is_finite() & ((actual - expected).abs() <= atol + rtol * expected.abs()) & actual.is_finite()
        )
        return differs & ~is_close.fill_null(False)
    return differs


def assert_same_rows(
    actual: pl.DataFrame, expected: pl.DataFrame, context: str = "", *, rtol: float = 1e-9, atol: float = 1e-12
) -> None:
    """Fail, showing the rows around the first difference, unless the frames differ by rounding alone.

    Args:
        actual: The polars frame to check.
        expected: The frame that it should equal, in columns, types and order of rows.
        context: Text to put before the message of a failure.
        rtol: The difference allowed between floats, as a share of the expected value.
        atol: A further difference allowed, for values near zero.

    Example:
        >>> replay.testing.assert_same_rows(pl.DataFrame({"X": [0.1 + 0.2]}), pl.DataFrame({"X": [0.3]}))
        >>> replay.testing.assert_same_rows(pl.DataFrame({"X": [1, 2]}), pl.DataFrame({"X": [1, 3]}))
        Traceback (most recent call last):
        AssertionError: Row 1 differs first, in 'X': got 2, expected 3...
    """
    if list(actual.schema.items()) != list(expected.schema.items()):
        raise AssertionError(f"{context}The columns differ.\nGot {actual.schema}\nExpected {expected.schema}")
    shared = min(actual.height, expected.height)
    firsts = {
        name: rows[0]
        for name in actual.columns
        if len(rows := _differs(actual[name][:shared], expected[name][:shared], rtol, atol).arg_true())
    }
    if firsts:
        column = min(firsts, key=firsts.__getitem__)
        row = firsts[column]
        values = f"got {actual[row, column]!r}, expected {expected[row, column]!r}"
        problem = f"Row {row} differs first, in {column!r}: {values}."
    elif actual.height != expected.height:
        row, problem = (shared, f"Row {shared} differs first: got {actual.height} rows, expected {expected.height}.")
    else:
        return
    got, wanted = (frame.with_row_index("(row)").slice(max(row - 2, 0), 5) for frame in (actual, expected))
    with pl.Config(tbl_cols=-1):
        raise AssertionError(f"{context}{problem}\nGot:\n{got}\nExpected:\n{wanted}")


def _named(tables: Tables) -> dict[str, Table]:
    if isinstance(tables, Table):
        return {"the table": tables}
    if isinstance(tables, list | tuple | Mapping):
        items = tables.items() if isinstance(tables, Mapping) else enumerate(tables)
        named = {f"table {name!r}": table for name, table in items}
        if named and all(isinstance(table, Table) for table in named.values()):
            return named
    raise QueryError("query(sim) must return the table to check, or a list or dict of tables.")


def assert_step_invariant(
    query: Callable[[AutoTuningSimulation], Tables],
    steps: Sequence[Duration] | None = None,
    *,
    rtol: float = 1e-9,
    atol: float = 1e-12,
) -> None:
    """Replay `query(sim)` at several step sizes, and fail on the first row that depends on the step.

    Each run is compared with the same rows released in one cycle: at a few cycles on the way, and at the end.

    Args:
        query: Adds its tables to the simulation that it is given, and returns the table to check, or a list or dict of
            tables.
        steps: The steps to try, such as ["1s", "1m"]. By default they cut the data into 7 and 61 cycles.
        rtol: The difference allowed between floats, as a share of the expected value.
        atol: A further difference allowed, for values near zero.

    Example:
        >>> _, trades = replay.sample_market(quotes=0, trades=500)
        >>> replay.testing.assert_step_invariant(lambda sim: sim.add_table(trades).update_by("Total=cum_sum(Size)"))
        >>> def per_batch(batch):
        ...     return batch.with_columns(Total=pl.col("Size").cum_sum())
        >>> replay.testing.assert_step_invariant(lambda sim: sim.add_table(trades).map_batches(per_batch))
        Traceback (most recent call last):
        AssertionError: With steps of ...
    """
    if steps is not None and (isinstance(steps, str) or not isinstance(steps, Sized) or not len(steps)):
        raise SettingError(f"Give the steps as a list, as in steps=['1s', '1m'], not {short_repr(steps)}.")

    def build(step_ns: int) -> tuple[AutoTuningSimulation, dict[str, Table]]:
        sim = AutoTuningSimulation(timer=ManualTimer(), progress=False, min_step="1ns")
        tables = _named(query(sim))
        return _with_step(sim, step_ns), tables

    whole, expected_at_end = build(MAX_NANOS)
    whole.run()
    origin, zone = whole.view.log.origin, whole.view.log.zone
    span = whole.view.clock_ns - origin
    sizes = [span // count + 1 for count in _CYCLE_COUNTS] if steps is None else list(map(duration_nanos, steps))
    for step_ns in sizes:
        sim, tables = build(step_ns)
        checked_every = max(span // step_ns // (_CHECKPOINTS + 1), 1)
        for cycle in sim.cycles():
            is_last = sim.view.is_at_end
            if not is_last and (cycle.index + 1) % checked_every:
                continue
            expected = expected_at_end
            if not is_last:
                batch, expected = build(cycle.time_ns - origin)
                batch.step()
            for name, table in tables.items():
                context = (
                    f"With steps of {format_duration(step_ns)}, {name} at {format_instant(cycle.time_ns, zone)} is not"
                    " what one batch of the same rows gives. Look for code that reads other rows of its batch. "
                )
                assert_same_rows(table.to_polars(), expected[name].to_polars(), context, rtol=rtol, atol=atol)


def _with_step(sim: AutoTuningSimulation, step_ns: int) -> AutoTuningSimulation:
    sim.set_minimum_step_nanos(1).set_maximum_step_nanos(min(step_ns, MAX_NANOS))
    return sim.set_minimum_step_nanos(min(step_ns, MAX_NANOS))
