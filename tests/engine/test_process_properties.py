"""`process` and `time_table` against a sorted event loop: in random chains, at any step, paced and interrupted."""

import random
import signal
from collections import namedtuple
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from types import SimpleNamespace

import polars as pl
import pytest
from harness import SECOND, START, Both, check, random_table
from test_operator_properties import SOAK, random_chain, random_step

import replay
from replay.testing import ManualTimer, assert_same_rows

TIME = pl.Datetime("ns", "UTC")
COLUMNS = {"Sym": pl.String, "Venue": pl.Int32, "PInt": pl.Int64, "PText": pl.String, "PSent": TIME}
OUTPUTS = {"seen": COLUMNS, "fired": COLUMNS}


def strategy(seed, tables, after_call=lambda: None):
    """Handlers whose every emit depends on the order of all the rows and timers before it."""
    rng, timers, calls = random.Random(seed), [], count()

    def act(ctx, output, symbol, text):
        values = {"Venue": int(ctx.warming_up), "PInt": next(calls) % 9, "PSent": ctx.now - SECOND}
        for _ in range(rng.choice([0, 1, 1, 2])):
            ctx.emit(output, Sym=symbol, PText=text, **values)
        if rng.random() < 0.6:
            delay = rng.choice([0, 1000, SECOND, SECOND, 3 * SECOND, 11 * SECOND])
            setter, when = rng.choice([(ctx.call_after, delay), (ctx.call_at, ctx.now + delay)])
            timers.append(setter(when, act, "fired", symbol, f"set at {ctx.now - START}"))
        if timers and rng.random() < 0.25:
            rng.choice(timers[-4:]).cancel()
        after_call()

    def handler_for(number):
        def handler(row, ctx):
            exact = [value for name, value in row._asdict().items() if not name.startswith("Rounded")]
            text = repr([number, *(0 if value == 0 else value for value in exact)])  # -0.0 is 0.0
            act(ctx, "seen", getattr(row, "Sym", None), text)

        return handler

    return [handler_for(number) for number in range(tables)]


def event_loop(handlers, frames, clocks, end, start):
    """The batch answer. Each event is (time, 0, table, row) or (time, 1, order set), and the least comes next."""
    events, emitted, serials = {}, {name: [] for name in OUTPUTS}, count()
    for number, (frame, clock) in enumerate(zip(frames, clocks, strict=True)):
        for position, values in enumerate(frame.with_columns(pl.selectors.datetime().dt.epoch("ns")).rows()):
            row = namedtuple("Row", frame.columns)(*values)
            events[getattr(row, clock), 0, number, position] = lambda ctx, row=row, fn=handlers[number]: fn(row, ctx)

    def call_at(time, fn, *args):
        key = (time, 1, next(serials))
        if time <= end:
            events[key] = lambda ctx: fn(ctx, *args)
        return SimpleNamespace(cancel=lambda: events.pop(key, None))

    ctx = SimpleNamespace(
        call_at=call_at,
        call_after=lambda delay, *call: call_at(ctx.now + delay, *call),
        emit=lambda output, **values: emitted[output].append({"Timestamp": ctx.now, **values}),
    )
    while events:
        key = min(events)
        ctx.now, ctx.warming_up = key[0], start is not None and key[0] < start
        events.pop(key)(ctx)
    return {name: pl.DataFrame(rows, {"Timestamp": TIME, **COLUMNS}) for name, rows in emitted.items()}


def on_clock(run, table, batch, text):
    return Both(run, table, batch, text, due=batch, frontier=lambda: run.clock, bar_ends=set(), is_dated=True)


def processed(seed, *inputs):
    run, inputs = inputs[0].run, list({each.table: each for each in inputs}.values())
    handlers = dict(zip((each.table for each in inputs), strategy(seed, len(inputs)), strict=True))
    tables = replay.process(handlers, outputs=OUTPUTS)
    clocks = [min(each.node.clocks) for each in inputs]

    @run.once_a_cycle
    def answers():
        has_ended = run.has_ended and run.clock + 1 != run.start  # the harness turns the clock back to find history
        frames = [
            each.expected().filter(pl.lit(has_ended) | (pl.col(clock).dt.epoch("ns") <= run.clock))
            for each, clock in zip(inputs, clocks, strict=True)
        ]
        return event_loop(strategy(seed, len(inputs)), frames, clocks, run.clock, run.start)

    text = f"process({inputs})"
    return [on_clock(run, tables[name], lambda name=name: answers()[name], f"{text}[{name}]") for name in OUTPUTS]


def ticking(seconds, *sources):
    run, period = sources[0].run, seconds * SECOND

    def batch():
        firsts = [time for each in sources for time in each.expected()["Timestamp"].dt.epoch("ns")[:1]]
        times = range(-(-min(firsts) // period) * period, run.clock + 1, period) if firsts else []
        return pl.DataFrame({"Timestamp": list(times)}, {"Timestamp": TIME})

    return on_clock(run, run.sim.time_table(f"{seconds}s"), batch, f"time_table({seconds})")


def bars_of(table):
    return table.bars(4, {"N": ("count",)}, ["Sym"])


QUERIES = {
    "two tables": lambda left, right: processed(0, left, right)[1],
    "sorted and reversed": lambda left, right: processed(1, right.reverse(), left.sort("LInt"))[0],
    "bars": lambda left, right: processed(2, bars_of(right), left)[0],
    "bars among rows": lambda left, right: processed(3, bars_of(left).view("Timestamp").merge(left.view("Timestamp")))[
        1
    ],
    "a join with bars": lambda left, right: processed(4, left.aj(bars_of(right), ["Sym"], {"N": "N"}))[0],
    "bars joined": lambda left, right: processed(9, bars_of(left).aj(right, ["Sym"], {"RInt": "RInt"}))[0],
    "sessions and filled bars": lambda left, right: processed(
        10, left.sessions(2, {"N": ("count",)}, ["Sym"]), right.bars(4, {"N": ("count",)}, ["Sym"], fill=True).final()
    )[0],
    "a window that looks back": lambda left, right: processed(
        11, bars_of(left).window_join(right, ["Sym"], (-5, 0), {"Sum": ("sum", "RInt")})
    )[0],
    "outputs joined": lambda left, right: bars_of(left.aj(processed(5, right)[1], ["Sym"], {"P": "PText"})),
    "a process of a process": lambda left, right: processed(6, *processed(7, left, right))[0],
    "time_table": lambda left, right: ticking(3, left, right).aj(left, [], {"LInt": "LInt"}),
    "time_table handled": lambda left, right: processed(8, ticking(2, left, right), right)[0],
}


@pytest.mark.parametrize("name", QUERIES)
def test_query(name):
    for seed in range(4 * SOAK):
        check(QUERIES[name], f"{name} {seed}")


@pytest.mark.parametrize("seed", range(25 * SOAK))
@pytest.mark.slow
def test_before_and_after_random_chains(seed):
    def query(left, right):
        rng, names = random.Random(seed), (f"C{number}" for number in count())
        sources = [left, right, ticking(rng.choice([2, 5]), left, right)]
        for _ in range(8):  # most chains change or look ahead, and are refused
            inputs = [random_chain(rng, sources, names, depth=1) for _ in range(rng.choice([1, 2]))]
            with suppress(replay.QueryError):
                outputs = processed(seed, *inputs)
                return random_step(rng, random_chain(rng, outputs, names, depth=1), sources, names, depth=1)
        return processed(seed, *sources)[0]

    check(query, f"process chain {seed}")


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def ctrl_c_twice():
    ctrl_c()
    ctrl_c()


def failure():
    raise ZeroDivisionError


@pytest.mark.parametrize("mishap", [None, ctrl_c, ctrl_c_twice, failure])
@pytest.mark.parametrize(
    "options",
    [
        {"min_step": "700ms", "max_step": "700ms"},
        {"min_step": "1h"},
        {"tuning": "event"},
        {"speed": 13},
        {"speed": 2, "skip_gaps": True},
    ],
    ids=str,
)
def test_outputs_depend_on_neither_steps_nor_pace_nor_mishaps(options, mishap):
    for seed in range(2 * SOAK):
        rng, calls, start = random.Random(seed), count(1), START + 10 * SECOND if seed % 2 else None
        frames = [random_table(rng, "L", 60), random_table(rng, "R", 40, unit="us")]
        begins = start and datetime.fromtimestamp(start // SECOND, UTC)
        sim = replay.AutoTuningSimulation(timer=ManualTimer(), start=begins, **options)
        handlers = strategy(seed, 2, lambda calls=calls: mishap and next(calls) % 7 == 0 and mishap())
        tables = replay.process(dict(zip(map(sim.add_table, frames), handlers, strict=True)), outputs=OUTPUTS)
        delivered, attempts = [], 0
        tables["fired"].subscribe(delivered.append)
        while sim.state != "complete":
            attempts += 1
            with suppress(KeyboardInterrupt, ZeroDivisionError):
                sim.run()

        end = max(frame["Timestamp"].dt.epoch("ns").max() for frame in frames)
        expected = event_loop(strategy(seed, 2), frames, ["Timestamp"] * 2, end, start)
        for name, table in tables.items():
            assert_same_rows(table.to_polars(), expected[name], f"{name}, seed {seed}: ")
        assert_same_rows(pl.concat(delivered), expected["fired"].filter(Venue=0))
        assert attempts > 10 if mishap in (ctrl_c_twice, failure) else attempts >= 1
