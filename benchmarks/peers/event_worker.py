"""Times the two handlers of `benchmarks/process.py` in one event engine: `event_worker.py FOLDER ENGINE`.

Each engine gets every advantage. Its rows are in its own form before the timing starts, it is given only the columns
that it needs, it logs and records nothing, and the best of three runs counts.
"""

import json
import sys
import time
from datetime import timedelta

import polars as pl


def timed(run):
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def in_csp(quotes, trades):
    import csp
    from csp import ts

    @csp.node
    def edge(bid: ts[float], ask: ts[float], price: ts[float], size: ts[int], report: object):
        with csp.state():
            s_twice_mid, s_edge = 0.0, 0.0
        with csp.start():
            csp.make_passive(ask)
            csp.make_passive(size)
        with csp.stop():
            report(s_edge)
        if csp.ticked(bid):
            s_twice_mid = bid + ask
        if csp.ticked(price):
            s_edge += (2 * price - s_twice_mid) * size

    fields = [(quotes, "Bid", float), (quotes, "Ask", float), (trades, "Price", float), (trades, "Size", int)]
    curves = [(kind, (frame["Timestamp"].to_numpy(), frame[name].to_numpy())) for frame, name, kind in fields]
    answer, times = [], pl.concat([quotes["Timestamp"], trades["Timestamp"]]).dt.replace_time_zone(None)
    span = {"starttime": times.min(), "endtime": times.max() + timedelta(seconds=1)}
    return timed(lambda: csp.run(lambda: edge(*(csp.curve(*each) for each in curves), answer.append), **span)), answer[
        0
    ]


def in_nautilus_trader(quotes, trades):
    from nautilus_trader.backtest.engine import BacktestEngine, BacktestEngineConfig
    from nautilus_trader.common.actor import Actor
    from nautilus_trader.config import LoggingConfig
    from nautilus_trader.model import Money, Price, Quantity, QuoteTick, TradeId, TradeTick
    from nautilus_trader.model.currencies import USD
    from nautilus_trader.model.enums import AccountType, AggressorSide, OmsType
    from nautilus_trader.test_kit.providers import TestInstrumentProvider

    stock = TestInstrumentProvider.equity()

    class Edge(Actor):
        twice_mid = edge = 0.0

        def on_start(self):
            self.subscribe_quote_ticks(stock.id)
            self.subscribe_trade_ticks(stock.id)

        def on_quote_tick(self, tick):
            self.twice_mid = tick.bid_price.as_double() + tick.ask_price.as_double()

        def on_trade_tick(self, tick):
            self.edge += (2 * tick.price.as_double() - self.twice_mid) * tick.size.as_double()

    nanos, lot, trade_id = pl.col("Timestamp").dt.epoch("ns"), Quantity(100, 0), TradeId("1")
    quote_ticks = [
        QuoteTick(stock.id, Price(bid, 2), Price(ask, 2), lot, lot, at, at)
        for at, bid, ask in quotes.select(nanos, "Bid", "Ask").iter_rows()
    ]
    trade_ticks = [
        TradeTick(stock.id, Price(price, 2), Quantity(size, 0), AggressorSide.NO_AGGRESSOR, trade_id, at, at)
        for at, price, size in trades.select(nanos, "Price", "Size").iter_rows()
    ]
    engine = BacktestEngine(BacktestEngineConfig(logging=LoggingConfig(bypass_logging=True), run_analysis=False))
    engine.add_venue(stock.id.venue, OmsType.NETTING, AccountType.CASH, [Money(1, USD)])
    engine.add_instrument(stock)
    engine.add_data(quote_ticks)
    engine.add_data(trade_ticks)
    engine.add_actor(actor := Edge())
    return timed(engine.run), actor.edge


def in_backtrader(quotes, trades):
    import backtrader as bt

    class Edge(bt.Strategy):
        twice_mid = edge = 0.0
        trades_seen = 0

        def start(self):
            self.began = time.perf_counter()  # the feeds have been preloaded by now

        def next(self):
            quote, trade = self.datas
            if len(trade) > self.trades_seen:
                self.trades_seen += 1
                self.edge += (2 * trade.open[0] - self.twice_mid) * trade.close[0]
            else:
                self.twice_mid = quote.open[0] + quote.close[0]

        prenext = next

    cerebro = bt.Cerebro(stdstats=False)
    for frame, first, second in [(quotes, "Bid", "Ask"), (trades, "Price", "Size")]:
        bars = frame.select(pl.col("Timestamp").dt.replace_time_zone(None), open=first, close=second).to_pandas()
        cerebro.adddata(bt.feeds.PandasDirectData(
            dataname=bars.set_index("Timestamp"), open=1, close=2, high=-1, low=-1, volume=-1, openinterest=-1,
            timeframe=bt.TimeFrame.Ticks,
        ))  # fmt: skip
    cerebro.addstrategy(Edge)
    [strategy] = cerebro.run()
    return time.perf_counter() - strategy.began, strategy.edge


if __name__ == "__main__":
    folder, engine = sys.argv[1:]
    frames = [pl.read_parquet(f"{folder}/{name}.parquet") for name in ("quotes", "trades")]
    print(json.dumps(min(globals()[f"in_{engine}"](*frames) for _ in range(3))))
