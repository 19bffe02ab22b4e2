"""`replay.process` and `sim.time_table`, one story at a time."""

import copy
import dataclasses
import datetime
import traceback
import tracemalloc
from collections import namedtuple
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from helpers import SECOND, at, collected, counting, stepping

import replay
from replay.testing import ManualTimer

MS = 10**6
NOTE = {"notes": {"What": pl.String}}


def note(ctx, what):
    ctx.emit("notes", What=what)


def notes_of(table):
    return table.to_polars().with_columns(pl.col("Timestamp").dt.epoch("ns") / SECOND).rows()


def run_once(action, frame=None, outputs=NOTE):
    """Run a handler on one row."""
    sim = stepping()
    tables = replay.process({sim.add_table(at(0) if frame is None else frame): action}, outputs=outputs)
    sim.run()
    return tables


def test_rows_come_by_time_then_table_and_timers_after_them_in_the_order_set():
    sim = stepping("1h")
    first, second = sim.add_table(at(0, 2, 2, 5, N=["a", "b", "c", "d"])), sim.add_table(at(2, N=["x"]))

    def on_first(row, ctx):
        note(ctx, row.N)
        if row.N == "a":
            ctx.call_after("2s", note, "set first")
            ctx.call_at(2 * SECOND, note, "set second")
            ctx.call_after(datetime.timedelta(seconds=3), note, "no row")
            ctx.call_after("4s", note, "cancelled").cancel()
            ctx.call_at("00:00:05", note, "at the end")
            ctx.call_after(5 * SECOND + 1, note, "past the end")

    tables = replay.process({second: lambda row, ctx: note(ctx, row.N), first: on_first}, outputs=NOTE)
    sim.run()
    at_two = [(2, what) for what in ["x", "b", "c", "set first", "set second"]]
    assert notes_of(tables["notes"]) == [(0, "a"), *at_two, (3, "no row"), (5, "d"), (5, "at the end")]


@pytest.mark.parametrize("time", ["00:01", datetime.time(0, 1)])
def test_a_timer_for_a_time_that_has_passed_fires_at_once(time):
    tables = run_once(lambda row, ctx: ctx.call_at(time, note, "overdue"), at(90))
    assert notes_of(tables["notes"]) == [(90, "overdue")]


def test_a_row_is_a_named_tuple_with_times_in_nanoseconds():
    far, day, rows = datetime.datetime(9999, 1, 1), datetime.date(2024, 3, 1), []
    columns = {"Far": [far], "Took": [datetime.timedelta(seconds=2)], "At": [datetime.time(0, 1)], "Day": [day]}
    frame = at(1, **columns, **{"Bid Price": [1.5]}).with_columns(pl.col("Timestamp").dt.cast_time_unit("ms"))
    run_once(lambda row, ctx: rows.append(row), frame.with_columns(Never=pl.lit(None, pl.Datetime("us"))))
    assert rows == [(SECOND, 253370764800 * SECOND, 2 * SECOND, 60 * SECOND, day, 1.5, None)]
    assert (rows[0].Took, getattr(rows[0], "Bid Price")) == (2 * SECOND, 1.5)


def test_a_row_can_be_copied_and_remade_like_any_named_tuple():
    rows = []
    run_once(lambda row, ctx: rows.append(row), at(1, N=[5]))
    [row] = rows
    held = dataclasses.asdict(dataclasses.make_dataclass("Order", ["quote"])(row))["quote"]
    for same in (held, copy.deepcopy(row), type(row)(SECOND, N=5), row._replace(N=5), copy.replace(row, N=5)):
        assert (type(same), repr(same)) == (type(row), f"Row(Timestamp={SECOND}, N=5)")
    assert pl.DataFrame(rows).to_dicts() == [row._asdict()]


@pytest.mark.parametrize("step", ["7s", "1d"])
@pytest.mark.parametrize("odd", ["", "a\0", "twelve chars", "thirteen char", "é", None])
def test_text_and_numbers_pass_through_a_handler_unchanged(step, odd, monkeypatch):
    monkeypatch.setattr("replay.engine.operators.process.values._MOST_SHARED", 20)
    monkeypatch.setattr("replay.engine.operators.process.events._CHUNK_ROWS", 8)
    n = pl.when(pl.col("N") != 30).then("N")
    frame = counting(60).with_columns(
        Few=pl.Series(["A", odd, "B"] * 20),
        Many=n.cast(pl.String),
        Small=(n + 150).cast(pl.UInt8),
        Large=n.cast(pl.UInt64) + pl.lit(2**63, pl.UInt64),
        Real=(n / 3).cast(pl.Float32),
        Wide=n / 3,
    )
    columns, sim = frame.drop("Timestamp").schema, stepping(step)

    def echo(row, ctx):
        ctx.emit("echo", **{name: getattr(row, name) for name in columns})

    echoed = replay.process({sim.add_table(frame): echo}, outputs={"echo": columns})["echo"]
    sim.run()
    assert echoed.to_polars().drop("Timestamp").equals(frame.drop("Timestamp"))


def test_what_is_emitted_while_warming_up_is_history():
    sim = stepping(start="1970-01-01 00:00:02")

    def handler(row, ctx):
        ctx.call_after("1s", lambda ctx: note(ctx, f"{row.N} {ctx.warming_up}"))

    notes = replay.process({sim.add_table(counting(4)): handler}, outputs=NOTE)["notes"]
    delivered = collected(notes, "What")
    sim.run()
    assert notes["What"].to_list() == ["0 True", "1 False", "2 False"]
    assert delivered == [["1 False", "2 False"]]


def test_outputs_take_the_fast_paths():
    sim = stepping()
    rows = sim.add_table(counting(3))
    notes = replay.process({rows.bars("1s", "count()"): lambda row, ctx: None}, outputs=NOTE)["notes"]
    assert notes.aj(rows, "Timestamp").explain().splitlines()[:3] == [
        "aj(Timestamp)  [appends; tuned: one pass per cycle, one row per key]",
        "  notes  [appends; emitted on the clock]",
        "    process(<lambda>)  [appends; your handlers, once per row, and their timers]",
    ]
    assert "tuned" in rows.aj(notes, "Timestamp").explain().splitlines()[0]
    assert "tuned" in notes.bars("1s", "count()").explain().splitlines()[0]


@pytest.mark.parametrize("step", ["700ms", "1h"])
def test_a_handler_may_read_joins_that_look_back_by_a_constant(step):
    sim = stepping(step)
    rows = joined = sim.add_table(counting(4))
    for back in (1, 2):
        joined = joined.update(f"Before=Timestamp - '{back}s'").aj(rows, "Before>=Timestamp", f"N{back}=N")
    handlers = {joined: lambda row, ctx: note(ctx, f"{row.N1} {row.N2}"), rows: lambda row, ctx: note(ctx, "row")}
    notes = replay.process(handlers, outputs=NOTE)["notes"]
    sim.run()
    pairs = ["None None", "0 None", "1 0", "2 1"]
    assert notes_of(notes) == [(time, what) for time, pair in enumerate(pairs) for what in (pair, "row")]


@pytest.mark.parametrize("step", ["700ms", "1h"])
@pytest.mark.parametrize("coarser", [False, True])
def test_a_bar_with_lateness_comes_when_it_closes(step, coarser):
    sim = stepping(step)
    sent = at(0, 1, 2, 1.5, 4, 5)["Timestamp"].dt.cast_time_unit("ms").scatter(2, None)
    rows = sim.add_table(at(0, 1, 2, 3, 4, 6, Sent=sent))
    bars = rows.bars("1s" if coarser else "2s", "N=count()", time="Sent", lateness="1500ms", fill=True)
    bars = bars.bars("2s", "N=sum(N)") if coarser else bars.final()
    handlers = {bars: lambda row, ctx: note(ctx, f"bar of {row.N}"), rows: lambda row, ctx: note(ctx, "row")}
    notes = replay.process(handlers, outputs=NOTE)["notes"]
    sim.run()
    expected = [(3.5, "bar of 3"), (4, "row"), (5.5, "bar of 0"), (6, "bar of 1"), (6, "row"), (7.5, "bar of 2")]
    expected = [*((time, "row") for time in range(4)), *expected, (9.5, "bar of 0")]
    assert [(round(time, 9), what) for time, what in notes_of(notes)] == expected


def test_bars_left_open_by_end_are_held_back():
    sim, seen = stepping(end="1970-01-01 00:00:05"), []
    replay.process({sim.add_table(counting(9)).bars("4s", "N=count()"): lambda row, ctx: seen.append(row)})
    assert (sim.run().summary().held_back_rows, seen) == (1, [(4 * SECOND, 4)])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda rows: rows.last_by("N"), r"last_by\(N\) can change"),
        (lambda rows: rows.raj(rows, "Timestamp", "M=N").where("M > 0"), r"future, and raj\("),
        (lambda rows: rows.raj(rows, "Timestamp", "M=N").bars("2s", "sum(M)"), r"future, and raj\("),
        (lambda rows: rows.update("Later=Timestamp+'1s'").aj(rows, "Later>=Timestamp", "M=N"), r"future, and aj\("),
        (lambda rows: rows.update("Timestamp=Timestamp-'1s'"), "holds the clock's time"),
        (lambda rows: rows.raj(rows, "Timestamp", "M=N").final(), r"future, and raj\("),
        (lambda rows: rows.window_join(rows, "Timestamp", ("0s", "1s"), "M=sum(N)"), r"future, and window_join\("),
        (lambda rows: rows.last_by("N").final(), r"last_by\(N\) can change"),
        (lambda rows: rows.where_in(rows, "N").final(), r"rows of where_in\(N\) may come or change after"),
        (lambda rows: rows.update("Sent=Timestamp-'1s'").bars("1s", "count()", time="Sent"), "bars with lateness"),
        (
            lambda rows: rows.update("T=Timestamp+'2s'").update("T=T-'1s'").aj(rows, "T>=Timestamp", "M=N"),
            r"future, and aj\(",
        ),
        (lambda rows: rows.view("N"), "holds the clock's time"),
    ],
)
def test_a_table_that_changes_or_looks_ahead_is_refused(build, message):
    table = build(stepping().add_table(counting(3)))
    with pytest.raises(replay.QueryError, match=message):
        replay.process({table: lambda row, ctx: None})


async def waits(row, ctx):
    pass


@pytest.mark.parametrize(
    ("handler", "outputs", "message"),
    [
        (None, NOTE, "A handler is a function"),
        (lambda row: None, NOTE, r"\(row, ctx\)"),
        (waits, NOTE, "async"),
        (print, {"Sym": pl.String}, "each output's columns"),
        (print, ["notes"], "each output's columns"),
        (print, {"notes": {"Sym": "text"}}, "polars types"),
        (print, {"notes": {"Timestamp": pl.Int64}}, "Leave it out"),
    ],
)
def test_a_mistake_in_the_call_is_refused_at_once(handler, outputs, message):
    with pytest.raises(replay.QueryError, match=message):
        replay.process({stepping().add_table(at(0)): handler}, outputs=outputs)


@pytest.mark.parametrize(
    ("dtype", "given", "stored"),
    [
        (pl.Float64, [1, np.float32(0.5), None], [1.0, 0.5, None]),
        (pl.UInt32, [2**32 - 1], [2**32 - 1]),
        (pl.Duration("ms"), [None, SECOND], [None, datetime.timedelta(seconds=1)]),
        (pl.Time, [None, 60 * SECOND], [None, datetime.time(0, 1)]),
        (pl.Float32, [0.25], [0.25]),
        (pl.UInt64, [2**64 - 1, np.int8(3), True], [2**64 - 1, 3, 1]),
        (pl.Boolean, [True, np.False_], [True, False]),
        (str, ["x" * 40, np.str_("a")], ["x" * 40, "a"]),
        (pl.Categorical, ["a"], ["a"]),
        (pl.Enum(["buy", "sell"]), ["sell"], ["sell"]),
        (
            pl.Datetime("ms"),
            [SECOND, datetime.datetime(1970, 1, 1, 0, 0, 1)],
            [datetime.datetime(1970, 1, 1, 0, 0, 1)] * 2,
        ),
        (pl.Duration("us"), [SECOND, datetime.timedelta(seconds=1)], [datetime.timedelta(seconds=1)] * 2),
        (pl.Datetime, [0], [datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)]),
        (pl.Time, [60 * SECOND], [datetime.time(0, 1)]),
        (pl.Date, [datetime.date(2024, 3, 1)], [datetime.date(2024, 3, 1)]),
        (pl.Decimal(9, 2), [Decimal("1.25")], [Decimal("1.25")]),
        (pl.List(pl.Int64), [[1, 2], None, []], [[1, 2], None, []]),
        (pl.Struct({"A": pl.Int64}), [{"A": 1}, namedtuple("Row", "A")(2)], [{"A": 1}, {"A": 2}]),
        (pl.Array(pl.Float64, 2), [np.arange(2.0), (1, None)], [[0, 1], [1, None]]),
        (pl.List(pl.Time), [[datetime.time(0, 1), 60 * SECOND]], [[datetime.time(0, 1)] * 2]),
    ],
)
def test_values_that_fit_are_stored(dtype, given, stored):
    out = run_once(lambda row, ctx: [ctx.emit("out", X=each) for each in given], outputs={"out": {"X": dtype}})["out"]
    assert (out["X"].to_list(), out["X"].dtype) == (stored, out.schema["X"])


@pytest.mark.parametrize(
    ("dtype", "values", "message"),
    [
        (pl.Int64, {}, "lacks 'Price'"),
        (pl.Int64, {"price": 1}, "no column 'price'. Did you mean 'Price'"),
        (pl.Int64, {"Price": 1, "Timestamp": 0}, "always ctx.now"),
        (pl.Int64, {"Price": 1.5}, "1.5 as 'Price' of 'out', which is Int64. It is of type float"),
        (pl.Int8, {"Price": 128}, "out of the type's range"),
        (pl.Float64, {"Price": "1.5"}, "of type str"),
        (pl.Float64, {"Price": 10**400}, "too large"),
        (pl.String, {"Price": 1}, "of type int"),
        (pl.Boolean, {"Price": 1}, "of type int"),
        (pl.Enum(["buy"]), {"Price": "sell"}, "not one of the categories"),
        (pl.Datetime("us"), {"Price": 1}, "finer than"),
        (pl.Datetime("ns"), {"Price": 1e9}, "whole nanoseconds"),
        (pl.Date, {"Price": datetime.datetime(2024, 3, 1, 12)}, "of type datetime"),
        (pl.List(pl.Int64), {"Price": ["a"]}, "Cannot emit"),
        (pl.List(pl.String), {"Price": "abc"}, "of type str"),
        (pl.List(pl.Decimal(9, 2)), {"Price": [Decimal("1.239")]}, "It would become"),
        (pl.Array(pl.Int64, 2), {"Price": [1]}, "Its length is 1"),
        (pl.Struct({"A": pl.Int64}), {"Price": {"A": 1.5}}, "It holds 1.5, of type float"),
        (pl.Struct({"A": pl.Int64}), {"Price": 1}, "of type int"),
    ],
)
def test_a_wrong_emit_fails_at_its_line(dtype, values, message):
    def handler(row, ctx):
        ctx.emit("out", **values)

    with pytest.raises(replay.QueryError, match=message) as caught:
        run_once(handler, outputs={"out": {"Price": dtype}})
    assert 'ctx.emit("out", **values)' in [frame.line for frame in traceback.extract_tb(caught.tb)]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda ctx: ctx.emit("note", What=""), "no output 'note'. Did you mean 'notes'"),
        (lambda ctx: ctx.call_after("-1s", print), "1 s before ctx.now"),
        (lambda ctx: ctx.call_at("1968-01-01", print), "nanoseconds since 1970"),
        (lambda ctx: ctx.call_after(0.5, print), "no unit"),
        (lambda ctx: ctx.call_after("1s", None), "without calling it"),
        (lambda ctx: ctx.call_at(datetime.time(9, tzinfo=datetime.UTC), print), "Leave out the tzinfo"),
        (lambda ctx: ctx.call_at("noon", print), "not an ISO date"),
    ],
)
def test_a_wrong_call_of_ctx_is_explained(action, message):
    with pytest.raises(replay.ReplayError, match=message):
        run_once(lambda row, ctx: action(ctx))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(Decimal("1.239"), pl.Decimal(10, 2)), ({"size": 1}, pl.Struct({"Size": pl.Int64})), (1, pl.Null)],
)
def test_an_emit_that_would_lose_part_of_its_value_fails(value, dtype):
    sim = stepping()
    replay.process({sim.add_table(at(0)): lambda row, ctx: ctx.emit("out", V=value)}, outputs={"out": {"V": dtype}})
    with pytest.raises(replay.QueryError, match="It would become"):
        sim.run()


@pytest.mark.parametrize("dtype", [pl.Datetime("ns", "Asia/Tokyo"), pl.Duration("ns"), pl.Time], ids=str)
def test_times_in_lists_and_structs_keep_their_nanoseconds(dtype):
    def handler(row, ctx):
        ctx.emit("out", List=[1001], Series=pl.Series([1001]).cast(dtype), Struct={"A": 1001})

    columns = {"List": pl.List(dtype), "Series": pl.List(dtype), "Struct": pl.Struct({"A": dtype})}
    out = run_once(handler, outputs={"out": columns})["out"]
    assert [out[name].to_physical().to_list() for name in columns] == [[[1001]], [[1001]], [{"A": 1001}]]


def test_ctx_is_of_no_use_outside_a_handler():
    kept = []
    run_once(lambda row, ctx: kept.append(ctx))
    with pytest.raises(replay.StateError, match="only while a handler"):
        note(kept[0], "late")


def test_an_exception_names_the_handler_and_the_row_which_is_not_given_again():
    sim = stepping("1h")
    rows = sim.add_table(counting(4), name="ticks")

    def on_tick(row, ctx):
        note(ctx, str(1 / (row.N - 2)))

    notes = replay.process({rows: on_tick}, outputs=NOTE)["notes"]
    with pytest.raises(ZeroDivisionError) as caught:
        sim.run()
    row = "Row(Timestamp=2000000000, N=2) of ticks"
    assert caught.value.__notes__[0] == f"At 1970-01-01 00:00:02+00:00, in on_tick, given {row}"
    with pytest.raises(replay.StateError, match="failed half way"):
        sim.time_table("1s")
    assert sim.run().summary().missed_rows == {"handler(on_tick)": 1}
    assert notes["What"].to_list() == ["-0.5", "-1.0", "1.0"]


@pytest.mark.parametrize("copies", [1, 2])
def test_a_timer_that_keeps_setting_itself_for_the_same_instant_is_stopped(copies):
    def again(ctx):
        for _ in range(copies):
            ctx.call_after(0, again)

    with pytest.raises(replay.QueryError, match="same instant") as caught:
        run_once(lambda row, ctx: again(ctx))
    assert "in the timer again" in caught.value.__notes__[0]


def test_many_timers_of_one_instant_may_each_set_another():
    def first(ctx):
        ctx.call_after(0, note, "second")

    assert len(run_once(lambda row, ctx: ctx.call_after(0, first), at(*[0] * 110_000))["notes"]) == 110_000


def test_cancelled_timers_and_a_large_cycle_take_little_memory():
    sim, timers = stepping("100d"), []

    def handler(row, ctx):
        for timer in timers:
            timer.cancel()
        timers[:] = [ctx.call_after("365d", print)]
        ctx.emit("out", N=row.N)

    out = replay.process({sim.add_table(counting(100_000)): handler}, outputs={"out": {"N": pl.Int64}})["out"]
    tracemalloc.start()
    try:
        sim.run()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert out["N"].to_list() == list(range(100_000))
    assert peak < 60 * 100_000  # kept timers, rows or emits would each take more as Python objects


def test_each_handler_and_the_timers_have_a_row_in_the_profile():
    timer = ManualTimer()
    sim = stepping("2s", timer=timer)

    def on_quote(row, ctx):
        timer.advance(100)
        ctx.call_after(0, lambda ctx: timer.advance(1))

    def on_trade(row, ctx):
        timer.advance(10)

    replay.process({sim.add_table(counting(5)): on_quote, sim.add_table(counting(2)): on_trade})
    profile = sim.run().profile()
    assert profile[["Label", "Calls", "RowsIn", "Nanos"]].to_numpy().tolist()[:3] == [
        ["handler(on_quote)", 2, 5, 500],
        ["handler(on_trade)", 1, 2, 20],
        ["timers(on_quote)", 2, 5, 5],
    ]
    assert profile["Share"].sum() == pytest.approx(1)
    assert sim.capacity().keeps_up is None


@pytest.mark.parametrize("skip_gaps", [False, True])
def test_in_a_paced_run_timers_and_time_tables_are_on_time_with_no_row(skip_gaps):
    sim, late = replay.AutoTuningSimulation(speed=10, skip_gaps=skip_gaps, timer=ManualTimer()), []
    rows = sim.add_table(at(0, 100))
    notes = replay.process({rows: lambda row, ctx: ctx.call_after("30s", note, "")}, outputs=NOTE)["notes"]
    for table in (notes, sim.time_table("45s")):
        table.subscribe(lambda batch: late.extend(sim.view.clock_ns - batch["Timestamp"].dt.epoch("ns")))
    cycles = len(sim.run().statistics)
    assert len(late) == 4
    assert max(late) <= SECOND  # one cycle
    assert (cycles < 10) == skip_gaps


def costly(timer, per_row, per_timer=0):
    def query(sim):
        def on_row(row, ctx):
            timer.advance(per_row)
            if row.Timestamp == 0:
                ctx.call_after("100s", lambda ctx: timer.advance(per_timer))

        replay.process({sim.add_table(at(*np.arange(0, 30, 0.1), 300)): on_row})

    return query


def test_capacity_measures_handlers():
    timer = ManualTimer()
    verdict = replay.capacity(costly(timer, 10 * MS), timer=timer)
    assert (verdict.keeps_up, verdict.bottleneck) == (True, "handler(on_row)")
    assert 9 < verdict.headroom <= 10.5  # 10 keeps it always busy, and a second of lag allows a little more


def test_a_slow_timer_in_a_silence_is_lag():
    timer = ManualTimer()
    sim = replay.AutoTuningSimulation(speed=1, timer=timer)
    costly(timer, 0, 3 * SECOND)(sim)
    assert sim.run().statistics["LagNanos"].max() >= 3 * SECOND
    assert sim.capacity().keeps_up is False
    verdict = replay.capacity(costly(timer, 0, 3 * SECOND), timer=timer)
    assert (verdict.keeps_up, verdict.bottleneck) == (False, "timers(on_row)")


@pytest.mark.parametrize("per_timer", [SECOND // 2, 3 * SECOND])
def test_trials_do_not_multiply_a_slow_timer_past_the_time_limit(per_timer):
    timer = ManualTimer()
    replay.capacity(costly(timer, 0, per_timer), timer=timer)
    assert timer.monotonic_ns() < 70 * SECOND


@pytest.mark.parametrize("period", ["1d", "1h", "7h", "40m"])
@pytest.mark.parametrize("step", ["9d", "400d"])
def test_a_time_table_has_the_edges_of_bars_across_changes_of_the_clocks(period, step):
    sim = stepping(step)
    span = datetime.datetime(2024, 3, 8, 1), datetime.datetime(2024, 11, 6)
    rows = sim.add_table(
        pl.datetime_range(*span, "10m", time_zone="America/New_York", eager=True).to_frame("Timestamp")
    )
    ticks, bars = sim.time_table(period), rows.bars(period, "count()")
    sim.run()
    assert (
        ticks["Timestamp"].filter(ticks["Timestamp"] > rows["Timestamp"][0]).to_list()
        == bars["Timestamp"].to_list()[:-1]
    )


def test_a_time_table_is_not_multiplied_and_skips_stray_times():
    sim = stepping(volume=3)
    sim.add_table(at(0, *range(1_700_000_001, 1_700_000_006)))
    ticks = sim.time_table("2s")
    sim.run()
    assert ticks["Timestamp"].dt.epoch("s").to_list() == [1_700_000_002, 1_700_000_004]


def test_a_time_table_needs_data_and_a_period_that_memory_can_hold():
    sim = stepping("1h")
    with pytest.raises(replay.StateError, match="add_table first"):
        sim.time_table("1s")
    sim.add_table(at(0, 3600))
    sim.time_table("1ns")
    with pytest.raises(replay.QueryError, match="longer period"):
        sim.run()
