"""`replay demo`."""

from pathlib import Path

import click

from replay.cli.options import progress_option, report_option

# The job is so fast that all of this day would fit in the usual lag of a second.
_TARGET_CYCLE, _MAX_LAG = "10ms", "25ms"
_QUOTES_PER_TRADE = 5


@click.command()
@click.option("--quotes", type=click.IntRange(min=1), default=3_000_000, show_default=True, help="The size of the day.")
@report_option
@progress_option
def demo(quotes: int, report: Path | None, progress: bool | None) -> None:
    """Join a synthetic day of quotes and trades, and give a verdict."""
    import polars as pl

    from replay import AutoTuningSimulation, sample_market

    trades = quotes // _QUOTES_PER_TRADE
    click.echo(f"Making up a trading day of {quotes:,} quotes and {trades:,} trades.")
    quote_rows, trade_rows = sample_market(quotes, trades)
    sim = AutoTuningSimulation(target_cycle=_TARGET_CYCLE, max_step="10m", progress=progress)
    live_quotes, live_trades = (sim.add_table(quote_rows, name="quotes"), sim.add_table(trade_rows, name="trades"))
    joined = live_quotes.aj(live_trades, "Sym,Timestamp", "Price,Size")
    live_trades.bars("1m", ["Vwap=wavg(Price, Size)", "Volume=sum(Size)"], "Sym")
    click.echo("Joining each quote to its symbol's last trade, and building one-minute bars.")
    sim.run()
    with pl.Config(tbl_hide_dataframe_shape=True, tbl_hide_column_data_types=True, tbl_formatting="NOTHING"):
        newest = joined.preview(3).select(pl.col("Timestamp").dt.time(), "Sym", "Bid", "Ask", "Price", "Size")
        click.echo(f"\n{newest}\n\n{sim.summary()}\n\n{sim.capacity(_MAX_LAG)}")
    if report is not None:
        sim.report(report, max_lag=_MAX_LAG)
