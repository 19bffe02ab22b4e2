import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from workloads import MS, costed, evenly

import replay
from replay.measure.fit import fit_cost, fit_terms, rows_per_cycle
from replay.measure.loading import as_polars


def statistics_of(rows, nanos):
    times = pl.Series(np.arange(len(rows))).cast(pl.Datetime("ns"))
    return pl.DataFrame(
        {
            "Timestamp": times,
            "DataTimestamp": times,
            "CycleNanos": np.rint(nanos).astype(np.int64),
            "RowsReleased": pl.Series(rows.cumsum(axis=0)).arr.to_list(),
            "CycleRows": rows.sum(axis=1),
        }
    )


@pytest.fixture(scope="module", params=[None, 500], ids=["tuned", "paced"])
def sim(request):
    return costed(replay.sample_market(5000, 1000), [100_000, 300_000], speed=request.param).run()


@pytest.mark.parametrize("kind", ["pandas", "table", "arrow", "lazy", "parquet", "pandas parquet"])
def test_statistics_come_back_as_they_were(sim, kind, tmp_path):
    table, path = sim.get_statistics_table(), tmp_path / "statistics"
    given = {
        "pandas": sim.statistics,
        "table": table,
        "arrow": table.to_arrow(),
        "lazy": table.to_polars().lazy(),
    }
    if kind not in given:
        (table.write_parquet if kind == "parquet" else sim.statistics.to_parquet)(path)
    assert_frame_equal(as_polars(given.get(kind, path)), table.to_polars())


@pytest.mark.parametrize("writer", ["sink", "pandas", "pandas with NumPy lists"])
def test_statistics_come_back_from_csv_in_utc(sim, writer, tmp_path):
    table, path = sim.get_statistics_table(), tmp_path / "statistics.csv"
    if writer == "sink":
        table.write_csv(path)
    else:
        (sim.statistics if writer == "pandas" else table.to_polars().to_pandas()).to_csv(path, index=False)
    expected = table.to_polars().with_columns(pl.col("DataTimestamp").dt.convert_time_zone("UTC"))
    assert_frame_equal(as_polars(str(path)), expected)


def test_what_is_not_statistics_is_refused(tmp_path):
    with pytest.raises(replay.SourceError, match="not a table of statistics"):
        as_polars(evenly(3))
    with pytest.raises(replay.SourceError, match="Cannot read statistics from"):
        as_polars(tmp_path / "missing.parquet")
    with pytest.raises(replay.SourceError, match="got int"):
        as_polars(3)


def test_history_is_not_counted_as_the_first_cycles_rows():
    sim = costed(
        [evenly(100), evenly(50, 2 * MS)],
        [0, 0],
        start="1970-01-01 00:00:00.050",
        min_step="10ms",
        max_step="10ms",
    )
    assert rows_per_cycle(as_polars(sim.run())).tolist() == [[11, 6], [10, 5], [10, 5], [10, 5], [9, 4]]


def test_a_run_that_has_not_begun_costs_nothing():
    fit = fit_cost(costed([evenly(3)], [0]))
    assert (fit.fixed_nanos, fit.nanos_per_row) == (0, [])


def test_the_fit_finds_each_tables_cost(sim):
    fit = fit_cost(sim)
    assert fit.nanos_per_row == pytest.approx([100_000, 300_000], rel=1e-4)
    assert fit.predict([[1, 1], [2, 0]]) == pytest.approx([400_000, 200_000], rel=1e-3)


@pytest.mark.parametrize(("cycles", "tolerance"), [(60, 0.1), (1_000_000, 0.01)])
def test_noise_warm_up_and_stalls_do_not_sway_the_fit(cycles, tolerance):
    rng = np.random.default_rng(0)
    rows = np.rint(rng.lognormal(6, 2, (cycles, 3)) * [1, 1, 0]).astype(np.int64)
    nanos = (200_000 + rows @ [100, 700, 0]) * rng.normal(1, 0.05, cycles)
    nanos[:3] += 500 * MS
    nanos[rng.random(cycles) < 0.1] *= 8
    fit = fit_cost(statistics_of(rows, nanos))
    assert [fit.fixed_nanos, *fit.nanos_per_row] == pytest.approx([200_000, 100, 700, 0], rel=tolerance)


@pytest.mark.parametrize("seed", range(10))
def test_no_part_is_negative(seed):
    rng = np.random.default_rng(seed)
    rows = np.column_stack([np.ones(30), rng.integers(1, 1000, (30, 4))])
    assert (fit_terms(rows, np.abs(rows @ [10_000, *rng.normal(0, 3, 4)])) >= 0).all()
