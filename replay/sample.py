"""A synthetic trading day, for examples and benchmarks."""

import datetime
import string

import numpy as np
import polars as pl

from replay.run.settings import whole_number

_ZONE = "America/New_York"
_FIRST_SECOND = int(datetime.datetime.fromisoformat("2024-03-01 04:00-05:00").timestamp())
_SECONDS = 16 * 3600
_OPEN, _CLOSE = 5.5 * 3600, 12 * 3600
_DAILY_VOLATILITY = 0.02


def _activity(rng: np.random.Generator) -> np.typing.NDArray[np.float64]:
    """Each second's share of the day's rows, from 04:00 to 20:00."""
    second = np.arange(_SECONDS)
    since_open, to_close = np.abs(second - _OPEN), np.abs(_CLOSE - second)
    session = 1 + 2 * np.exp(-since_open / 1800) + 10 * np.exp(-since_open / 30)
    session += 1.5 * np.exp(-to_close / 1200) + 8 * np.exp(-to_close / 30)
    rate = np.where((second >= _OPEN) & (second < _CLOSE), session, 0.01 + 0.05 * np.exp(-since_open / 1800))
    rate *= rng.lognormal(0, 0.4, _SECONDS)
    return rate / rate.sum()  # type: ignore[no-any-return]


def _tickers(count: int, rng: np.random.Generator) -> pl.Series:
    letters = 3
    while 26**letters < 4 * count:
        letters += 1
    numbers = rng.choice(26**letters, count, replace=False)
    alphabet = np.array(list(string.ascii_uppercase))
    return pl.Series(["".join(row) for row in alphabet[numbers[:, None] // 26 ** np.arange(letters) % 26]])


def sample_market(
    quotes: int = 1_000_000, trades: int = 200_000, symbols: int = 100, seed: int = 0
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Synthetic quotes and trades for 1 March 2024 in New York, as two polars frames in time order.

    Quotes have Timestamp, Sym, Bid, Ask, BidSize and AskSize; trades have Timestamp, Sym, Price and Size. Prices follow
    a random walk, a few symbols have most of the rows, the hours outside 09:30 to 16:00 are thin, and there are bursts
    at the open and the close. Trades are at the bid or the ask.

    Args:
        quotes: The number of quotes.
        trades: The number of trades.
        symbols: The number of symbols to draw from.
        seed: The same seed and sizes give the same day.

    Example:
        >>> quotes, trades = replay.sample_market(quotes=1000, trades=200, symbols=5)
        >>> quotes.height, trades.columns
        (1000, ['Timestamp', 'Sym', 'Price', 'Size'])
    """
    quotes, trades = whole_number(quotes, "quotes", 0), whole_number(trades, "trades", 0)
    symbols, rng = whole_number(symbols, "symbols", 1), np.random.default_rng(seed)
    rows = quotes + trades
    seconds = np.repeat(np.arange(_SECONDS), rng.multinomial(rows, _activity(rng)))
    nanos = np.sort((seconds + _FIRST_SECOND) * 10**9 + rng.integers(0, 10**9, rows))
    popularity = 1 / np.arange(1, symbols + 1)
    counts = rng.multinomial(rows, popularity / popularity.sum())
    symbol = rng.permutation(np.repeat(np.arange(symbols, dtype=np.uint32), counts))
    is_trade = np.zeros(rows, np.bool_)
    is_trade[rng.choice(rows, trades, replace=False)] = True
    # Only quotes move the price, so that a trade lies on the quote before it.
    moves = rng.standard_normal(rows) * (_DAILY_VOLATILITY / np.sqrt(np.maximum(counts, 1)))[symbol] * ~is_trade
    opening = np.clip(rng.lognormal(4, 0.8, symbols), 2, None)

    events = pl.DataFrame(
        {
            "Timestamp": pl.Series(nanos).cast(pl.Datetime("ns", _ZONE)),
            "Sym": _tickers(symbols, rng).gather(symbol),
            "symbol": symbol,
            "move": moves,
            "opening": opening[symbol],
            "spread": pl.Series(rng.geometric(0.6, rows)).set(pl.Series(is_trade), None),
            "is_trade": is_trade,
        }
    )
    cents = (pl.col("opening") * pl.col("move").cum_sum().over("symbol").exp() * 100).floor()
    events = events.with_columns(bid=cents, ask=cents + pl.col("spread").forward_fill().over("symbol").fill_null(1))

    def dollars(cents: pl.Series) -> pl.Series:
        return pl.Series(cents.to_numpy() / 100)  # polars would multiply by 0.01, which leaves stray digits

    def lots(count: int) -> pl.Series:
        return pl.Series(100 * rng.geometric(0.3, count))

    quoted, traded = events.filter(~pl.col("is_trade")), events.filter("is_trade")
    price = traded["ask"].zip_with(pl.Series(rng.random(trades) < 0.5), traded["bid"])
    return (
        quoted.select("Timestamp", "Sym")
        .with_columns(
            Bid=dollars(quoted["bid"]), Ask=dollars(quoted["ask"]), BidSize=lots(quotes), AskSize=lots(quotes)
        )
        .rechunk(),
        traded.select("Timestamp", "Sym").with_columns(Price=dollars(price), Size=lots(trades)).rechunk(),
    )
