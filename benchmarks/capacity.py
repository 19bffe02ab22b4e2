"""The predicted `max_speed` against the speed that paced runs find, on the real clock with pandas work."""

import statistics
from typing import Any

import pandas as pd
import polars as pl

import replay

MAX_LAG_MS = 1000
OPTIONS: dict[str, Any] = {"start": "2024-03-01 09:28", "end": "2024-03-01 10:00", "progress": False}
PREDICTIONS, BISECTIONS = 3, 5


def describe_quotes(batch: pd.DataFrame) -> None:
    mid = (batch["Bid"] + batch["Ask"]) / 2
    batch = batch.assign(Mid=mid, Edge=(batch["Price"] - mid).abs(), Second=batch["Timestamp"].dt.strftime("%X"))
    batch.groupby(["Sym", "Second"]).agg(Edge=("Edge", "mean"), High=("Mid", "max"), Quotes=("Mid", "size"))


def replayed(market: tuple[pl.DataFrame, pl.DataFrame], speed: float | None = None) -> replay.AutoTuningSimulation:
    sim = replay.AutoTuningSimulation(speed=speed, **OPTIONS)
    quotes, trades = map(sim.add_table, market)
    quotes.aj(trades, "Sym,Timestamp", "Price").subscribe(describe_quotes, format="pandas")
    return sim.run()


def found_speed(market: tuple[pl.DataFrame, pl.DataFrame], guess: float) -> float:
    """Bisect between half and twice the guess. Each speed is judged by two runs out of three."""

    def passes(speed: float) -> bool:
        return (replayed(market, speed).summary().max_lag_nanos or 0) <= MAX_LAG_MS * 1_000_000

    low, high = guess / 2, guess * 2
    for _ in range(BISECTIONS):
        speed = statistics.geometric_mean([low, high])
        first, second = passes(speed), passes(speed)
        low, high = (speed, high) if (first if first == second else passes(speed)) else (low, speed)
    return statistics.geometric_mean([low, high])


def main() -> None:
    market = replay.sample_market(quotes=3_000_000, trades=600_000)
    replayed(market)  # pandas loads much of itself on first use
    capacities = [replayed(market).capacity(f"{MAX_LAG_MS}ms") for _ in range(PREDICTIONS)]
    speeds = [each.max_speed for each in capacities if each.max_speed is not None]
    if not speeds:
        raise SystemExit(str(capacities[0]))
    found = found_speed(market, statistics.median(speeds))
    print("| Tuned run | Predicted max_speed | Found by paced runs | Error |\n|---|---|---|---|")
    for number, capacity in enumerate(capacities, 1):
        if (speed := capacity.max_speed) is None:
            print(f"| {number} | {capacity.reason} | {found:,.0f}× | |")
        else:
            print(f"| {number} | {speed:,.0f}× | {found:,.0f}× | {speed / found - 1:+.0%} |")


if __name__ == "__main__":
    main()
