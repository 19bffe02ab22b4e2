import datetime
from pathlib import Path

import polars as pl
import pytest

import replay

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(scope="module")
def market():
    return replay.sample_market(quotes=200_000, trades=40_000, symbols=50)


def rows_per_minute(frame, start, minutes):
    begin = datetime.datetime.combine(datetime.date(2024, 3, 1), datetime.time.fromisoformat(start))
    local = frame["Timestamp"].dt.replace_time_zone(None)
    return local.is_between(begin, begin + datetime.timedelta(minutes=minutes)).sum() / minutes


def test_sizes_columns_and_order(market):
    quotes, trades = market
    assert quotes.columns == ["Timestamp", "Sym", "Bid", "Ask", "BidSize", "AskSize"]
    assert trades.columns == ["Timestamp", "Sym", "Price", "Size"]
    assert (quotes.height, trades.height, quotes["Sym"].n_unique()) == (200_000, 40_000, 50)
    for frame in market:
        assert frame["Timestamp"].dtype == pl.Datetime("ns", "America/New_York")
        assert frame["Timestamp"].is_sorted()
        assert frame.null_count().sum_horizontal().item() == 0


def test_a_seed_gives_one_day():
    first, again, other = (replay.sample_market(500, 100, seed=seed) for seed in (1, 1, 2))
    assert all(map(pl.DataFrame.equals, first, again, strict=True))
    assert not any(map(pl.DataFrame.equals, first, other, strict=True))


def test_a_few_symbols_have_most_of_the_rows(market):
    assert market[0]["Sym"].value_counts(sort=True, normalize=True)["proportion"].head(10).sum() > 0.6


def test_thin_outside_hours_and_bursts_at_the_open_and_close(market):
    for frame in market:
        midday = rows_per_minute(frame, "12:00", 60)
        assert 0 < rows_per_minute(frame, "04:00", 330) < midday / 20
        assert 0 < rows_per_minute(frame, "16:00", 240) < midday / 20
        assert rows_per_minute(frame, "09:30", 1) > 4 * midday
        assert rows_per_minute(frame, "15:59", 1) > 4 * midday


def test_prices_walk_at_random(market):
    quotes = market[0]
    assert quotes.select(((pl.col("Bid") > 0) & (pl.col("Bid") < pl.col("Ask"))).all()).item()
    bids = quotes.filter(pl.col("Sym") == quotes["Sym"].mode()[0])["Bid"].gather_every(100).to_frame()
    bid = pl.col("Bid")
    assert bids.select(pl.corr(bid, bid.shift())).item() > 0.9
    assert abs(bids.select(pl.corr(bid.diff(), bid.diff().shift())).item()) < 0.2


def test_trades_are_at_the_bid_or_the_ask(market):
    quotes, trades = market
    matched = trades.join_asof(quotes, on="Timestamp", by="Sym", check_sortedness=False).drop_nulls()
    assert matched.height > 0.99 * trades.height
    assert ((matched["Price"] == matched["Bid"]) | (matched["Price"] == matched["Ask"])).all()


@pytest.mark.parametrize("sizes", [(0, 0), (0, 3), (3, 0)])
def test_tiny_days_keep_their_types(market, sizes):
    for frame, size, full in zip(replay.sample_market(*sizes, symbols=1), sizes, market, strict=True):
        assert (frame.height, frame.schema) == (size, full.schema)


@pytest.mark.parametrize("options", [{"quotes": -1}, {"trades": 1.5}, {"symbols": 0}])
def test_impossible_sizes_are_refused(options):
    with pytest.raises(replay.SettingError, match=next(iter(options))):
        replay.sample_market(**options)


def test_the_stored_sample_replays(market):
    sim = replay.AutoTuningSimulation()
    quotes, trades = (sim.add_table(DATA / f"{name}.parquet") for name in ("quotes", "trades"))
    sim.run()
    assert (len(quotes), len(trades)) == (8_000, 1_600)
    assert [quotes.schema, trades.schema] == [frame.schema for frame in market]
    assert sum(path.stat().st_size for path in DATA.iterdir()) < 200_000
