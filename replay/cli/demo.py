"""`replay demo`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from replay.cli.options import progress_option, report_option

if TYPE_CHECKING:
    import polars as pl

    from replay.simulation import AutoTuningSimulation

# A trial at the limit takes about as long as the lag that it allows, so a short one fits more trials in.
_TARGET_CYCLE, _MAX_LAG, _TIME_LIMIT = "20ms", "200ms", "8s"
_QUOTES_PER_TRADE = 5


@click.command()
@click.option("--quotes", type=click.IntRange(min=1), default=50_000, show_default=True, help="The size of the day.")
@report_option
@progress_option
def demo(quotes: int, report: Path | None, progress: bool | None) -> None:
    """Measure a small strategy on a synthetic day of quotes and trades."""
    import statistics

    import replay

    trades = quotes // _QUOTES_PER_TRADE
    click.echo(f"Making up a trading day of {quotes:,} quotes and {trades:,} trades.")
    quote_rows, trade_rows = replay.sample_market(quotes, trades)

    def query(sim: "AutoTuningSimulation") -> None:
        fair: dict[str, float] = {}

        def follow_fair_prices(batch: "pl.DataFrame") -> None:
            for quote in batch.iter_rows(named=True):
                sizes = quote["BidSize"] + quote["AskSize"]
                price = (quote["Bid"] * quote["AskSize"] + quote["Ask"] * quote["BidSize"]) / sizes
                fair[quote["Sym"]] = statistics.mean([price, fair.get(quote["Sym"], price), quote["Price"] or price])

        live_quotes, live_trades = sim.add_table(quote_rows, name="quotes"), sim.add_table(trade_rows, name="trades")
        live_quotes.aj(live_trades, "Sym,Timestamp", "Price").subscribe(follow_fair_prices)

    click.echo("The query joins each quote to its last trade, and follows fair prices in a Python loop.")
    verdict = replay.capacity(query, _MAX_LAG, _TIME_LIMIT, target_cycle=_TARGET_CYCLE, progress=progress)
    click.echo(f"\n{verdict}")
    if verdict.was_interrupted:
        raise KeyboardInterrupt
    if report is not None:
        verdict.report(report)
