"""Seeded random joins, durations and instants, built and run. Nothing but the package's own errors may come out.

Set REPLAY_SOAK to a number to run that many times the seeds.
"""

import math
import os
import random
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import counting, stepping
from test_formula_fuzz import mutate

import replay
from replay.testing import ManualTimer
from replay.times.instants import instant_nanos

SEEDS = range(2 * int(os.environ.get("REPLAY_SOAK", "1")))
ROWS = counting(3).with_columns(Sym=pl.Series(["A", None, "A"]), Price=math.nan, Sizes=[1])
ODD_VALUES = [None, True, -1, 2.5, math.nan, 10**30, b"N", "", [], [None], {"N": 1}, object(), pl.col("N")]
ODD_VALUES += [np.array("N"), np.array(["N"]), np.ma.masked, pd.NA, pd.NaT, pd.Timedelta, pa.scalar("N"), Decimal(1)]
DURATIONS = ["1ns", "1h30.5m", "P1DT2H", "PT01:02:03", "-1s", "1mo", "106751d", timedelta.max, pd.Timedelta.max]
INSTANTS = ["1970-01-01 00:00:01", "2024-11-03 01:30:00.5-05:00", "0001-01-01 Asia/Tokyo", date.min, datetime.max]
for unit in ["Y", "W", "s", "7ms", "ns", "as"]:
    DURATIONS += [np.timedelta64(count, unit) for count in (1, 2**63 - 1)]
    INSTANTS += [np.datetime64(count, unit) for count in (1, 1 - 2**63)]


def pick(rng, usual):
    value = rng.choice(ODD_VALUES if rng.random() < 0.2 else usual)
    return mutate(rng, value) if isinstance(value, str) else value


def random_join(rng):
    sim = stepping()
    table = sim.add_table(ROWS)
    keys = pick(rng, ["Sym", "[Sym], N", "Sizes", "N=Price", ["Sym", "N"], "N,N"])
    on = pick(rng, ["Sym,Timestamp", "Timestamp>Timestamp", "Sym, N <= Price", ["Sizes", "[N]"], "N==N"])
    joins = pick(rng, ["New=N", "[*]=Sym, [^a$]=Sizes", ["New=Price"], "New>N", "N"])
    operations = [
        lambda: table.aj(table, on, joins),
        lambda: table.raj(table, on, joins),
        lambda: table.aj(table, "N", "New=N", tolerance=pick(rng, [1, 10**400, np.timedelta64(5, "ms")])),
        lambda: table.aj(table, "Timestamp", "New=N", lateness=pick(rng, DURATIONS)),
        lambda: table.bars("1s", "Rows=count()", time=pick(rng, ["Timestamp"])),
        lambda: rng.choice([table.update, table.head, table.sort])(pick(rng, [-(10**5000), "N"])),
        lambda: table.natural_join(rng.choice([ROWS, table]), keys, joins),
        lambda: table.window_join(table, keys, [pick(rng, DURATIONS), pick(rng, DURATIONS)], "Rows=count()"),
        lambda: table.window_join(table, on, pick(rng, [("-1s", "1s")]), mutate(rng, "Q=quantile(N, 0.5)")),
        lambda: table.sessions(pick(rng, DURATIONS), mutate(rng, "C=corr(N, Price)"), keys),
        lambda: table.bars("1s", "Rows=count()", keys, offset=pick(rng, DURATIONS), fill=True),
        lambda: table.bars("1s", "Rows=count()", lateness=pick(rng, DURATIONS)),
        lambda: table.where_in(rng.choice([ROWS, table]), keys),
        lambda: table.agg_by(mutate(rng, "Rows=count()"), keys),
        lambda: table.update_by(mutate(rng, "Sum=cum_sum(N)"), keys),
    ]
    return sim, rng.choice(operations)()


def random_times(rng):
    option = rng.choice(["target_cycle", "min_step", "max_step", "start", "end", "tolerance", "period"])
    value = pick(rng, INSTANTS if option in ("start", "end") else DURATIONS)
    sim = replay.AutoTuningSimulation(
        timer=ManualTimer(), **({} if option in ("tolerance", "period") else {option: value})
    )
    table = sim.add_table(ROWS)
    if option == "tolerance":
        return sim, table.raj(table, "Timestamp", "New=N", tolerance=value)
    return sim, table.bars(value, "Rows=count()") if option == "period" else table


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("build", [random_join, random_times])
def test_fuzzed_arguments_raise_only_our_errors(build, seed):
    rng, accepted = random.Random(seed), 0
    for _ in range(150):
        with suppress(replay.ReplayError):
            sim, table = build(rng)
            for _ in range(3):  # a tiny step would make a whole run endless
                sim.step()
            table.to_polars()
            accepted += 1
    assert accepted > 5


@pytest.mark.parametrize("option", ["target_cycle", "start", "speed", "keep_rows", "history"])
def test_a_setting_that_cannot_even_be_shown_is_refused(option):
    for value in (10**5000, pa.scalar(2**63 - 1, pa.timestamp("s")), pd.NA, np.array([1, 2])):
        with pytest.raises(replay.SettingError, match=option):
            replay.AutoTuningSimulation(**{option: value})


def test_numpy_times_are_read_exactly_or_refused():
    assert instant_nanos(np.datetime64(1 - 2**63, "ns"), None) == 1 - 2**63
    assert instant_nanos(np.datetime64(-(10**9), "as"), None) == -1
    with pytest.raises(replay.SettingError, match="its year"):
        instant_nanos(np.datetime64(2**63 - 1, "D"), None)


@pytest.mark.parametrize(
    ("formula", "value", "reason"),
    [
        ("[a\0]=N", 1, "encoding"),
        ("[a\ud800]=N", 1, "encoding"),
        ("X=(int) Pair", 1, "Cannot convert"),
        ("X=p", Decimal("1e-50"), "38 digits"),
        ("X=p", np.ma.masked, "parameter 'p'"),
        ("X=p", pa.scalar(2**63 - 1, pa.timestamp("s")), "parameter 'p'"),
    ],
    ids=range(6),
)
def test_what_would_fail_in_a_cycle_or_a_library_is_refused_on_its_line(formula, value, reason):
    table = stepping().add_table(ROWS.with_columns(Pair=pl.struct("N")))
    with pytest.raises(replay.FormulaError, match=reason):
        table.update(formula, params={"p": value})


@pytest.mark.parametrize("zone", ["localtime", "posix/UTC", "Factory"])
def test_a_zone_that_only_the_system_knows_is_refused(zone):
    with pytest.raises(replay.SettingError, match="not a time zone"):
        stepping().add_table(ROWS, tz=zone)


def test_casting_a_decimal_drops_its_fraction():
    sim = stepping()
    prices = ROWS.with_columns(Price=pl.Series([Decimal("1.7"), Decimal("-1.7"), Decimal("3.5")]))
    whole = sim.add_table(prices).view("Whole=(int) Price")
    sim.run()
    assert whole.to_polars()["Whole"].to_list() == [1, -1, 3]
