"""Seeded random input to every parser. Nothing but the package's own errors may come out."""

import math
import os
import random
from datetime import time
from decimal import Decimal

import pandas as pd
import polars as pl
import pytest

from replay.errors import ReplayError
from replay.formulas import compile_call, compile_columns, compile_condition, parse_names, parse_pairs
from replay.times.durations import duration_nanos
from replay.times.instants import instant_nanos

NEW_YORK = "America/New_York"
DTYPES = [pl.String, pl.Categorical(), pl.Enum(["A"]), pl.Int64, pl.UInt8, pl.Float32, pl.Decimal(9, 2)]
DTYPES += [pl.Boolean, pl.Date, pl.Time, pl.Datetime("ms", NEW_YORK), pl.Datetime("ns"), pl.List(pl.Int8)]
SCHEMA = pl.Schema({f"Column {number}": dtype for number, dtype in enumerate(DTYPES)})
LEAVES = [f"[{name}]" for name in SCHEMA] + [
    *("0", "-1", "2.5", "1e999", "9223372036854775807", "null", "true", "`A`", "``", "MINUTE", "p"),
    *("'1m'", "'-1ns'", "'1d'", "'09:30'", "'2024-03-01'", "'9999-12-31T23:59:59.999999999 ET'"),
]
SHAPES = [f"(# {symbol} #)" for symbol in ["+", "-", "*", "/", "%", "==", "<", "&&", "|", "in", "icase not in"]]
SHAPES += ["-#", "!#", "(int) #", "(String) #", "(# ? # : #)", "(# in #, #)", "#.substring(#, #)", "abs(#)"]
SHAPES += ["round(#, #)", "min(#, #)", "upperBin(#, #)", "lowerBin(#, #, #)", "year(#, #)", "clamp(#, #, #)"]


def random_formula(rng, depth):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(LEAVES)
    first, *rest = rng.choice(SHAPES).split("#")
    return first + "".join(random_formula(rng, depth - 1) + part for part in rest)


def mutate(rng, text):
    for _ in range(rng.choice([0, 0, 1, 3])):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", *"()[]`'\",.=<-+:9eTP \n\0é²٣\ud800"]) + text[at + rng.randrange(2) :]
    return text


@pytest.mark.parametrize("seed", range(3 * int(os.environ.get("REPLAY_SOAK", "1"))))
def test_fuzzed_text_raises_only_our_errors(seed):
    rng = random.Random(seed)
    accepted = 0
    for _ in range(300):
        params = {"p": rng.choice([1, math.nan, "x", None, [1, "a"], Decimal("1e50"), time(1), pd.NaT])}
        formula = random_formula(rng, 2)
        attempts = [
            (compile_columns, f"Y={formula}", SCHEMA, params),
            (compile_condition, formula, SCHEMA, params),
            (compile_call, f"sum({formula})", SCHEMA, params),
            (parse_names, "Sym, [Bid Size]"),
            (parse_pairs, "Sym,[A B]>=T"),
            (duration_nanos, rng.choice(["1h30.5m", "P1DT2H", "PT01:02:03"])),
            (instant_nanos, rng.choice(["2024-11-03 01:30:00.5-05:00", "0001-01-01 Asia/Tokyo"]), NEW_YORK),
        ]
        for parser, text, *rest in attempts:
            try:
                parser(mutate(rng, text), *rest)
            except ReplayError:
                continue
            accepted += 1
    assert accepted > 500
