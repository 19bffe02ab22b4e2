"""What cannot be split is refused when the query is built, before any worker starts."""

import threading

import polars as pl
import pytest
from crews import assert_as_one_process, partitioned
from helpers import at

import replay

pytest.importorskip("ray", reason="a query is pickled by Ray's pickler")
TRADES = at(0, 0, 1, 1, 2, 3, Sym=list("BACBAC"), Venue=list("XYXYXY"), Size=[1, 2, 3, 4, 5, 6])
NEWS = at(0, 2, Score=[1, 2])


def nobody(workers):
    raise AssertionError("workers were started")


def emitting(tables, **columns):
    def handle(row, ctx):
        ctx.emit("out", **{name: getattr(row, name, "A") for name in columns})

    return replay.process(dict.fromkeys(tables, handle), outputs={"out": columns})["out"]


def of_both(build):
    return lambda sim: build(sim.add_table(TRADES), sim.add_table(NEWS))


@pytest.mark.parametrize(
    ("label", "build"),
    [
        ("agg_by", lambda trades, news: trades.agg_by("sum(Size)")),
        ("last_by", lambda trades, news: trades.last_by("Venue")),
        ("bars", lambda trades, news: trades.bars("1s", "sum(Size)", "Venue")),
        ("sessions", lambda trades, news: trades.sessions("1s", "sum(Size)", "Venue")),
        ("update_by", lambda trades, news: trades.update_by("cum_sum(Size)")),
        ("fill of bars", lambda trades, news: trades.last_by("Sym").bars("1s", "sum(Size)", "Sym", fill=True)),
        ("where_in", lambda trades, news: trades.where_in(trades, "Venue")),
        ("head", lambda trades, news: trades.head(2)),
        ("tail", lambda trades, news: trades.last_by("Sym").sort("Size").tail(2)),
        ("aj", lambda trades, news: trades.aj(trades, "Venue,Timestamp", "Other=Size")),
        ("aj", lambda trades, news: trades.aj(trades, "Sym=Venue,Timestamp", "Other=Size")),
        ("aj", lambda trades, news: news.aj(trades, "Timestamp")),
        ("merge", lambda trades, news: replay.merge(trades.view("Timestamp", "Score=Size"), news)),
        ("last_by", lambda trades, news: trades.update("Sym=Venue").last_by("Sym")),
        ("last_by", lambda trades, news: trades.view("Sym=Venue", "Size").last_by("Sym")),
        ("last_by", lambda trades, news: trades.update_by("Sym=lag(Sym)", "Sym").last_by("Sym")),
        ("last_by", lambda trades, news: replay.merge(trades, trades.update("Sym=Venue")).last_by("Sym")),
        ("last_by", lambda trades, news: trades.aj(trades, "Sym,Timestamp", "Other=Sym").last_by("Other")),
        ("last_by", lambda trades, news: emitting([trades], Venue=pl.String).last_by("Venue")),
        ("process", lambda trades, news: emitting([trades, news], Venue=pl.String)),
    ],
)
def test_an_operation_that_would_mix_keys_is_refused_with_its_line(label, build):
    place = f"test_refusals.py:{build.__code__.co_firstlineno}: " if label != "process" else "return replay.process"
    with pytest.raises(replay.QueryError, match=rf"(?s)^{label}\(.*do it on run\.result.*{place}"):
        partitioned(of_both(build), hire=nobody)


def test_the_remedy_names_the_key_as_the_tables_call_it():
    def query(sim, on="Timestamp"):
        trades = sim.add_table(TRADES)
        return trades.aj(trades.view("Timestamp", "Ticker=Sym", "Other=Size"), on, "Other")

    with pytest.raises(replay.QueryError, match="add 'Sym=Ticker' to them"):
        partitioned(query, hire=nobody)
    assert_as_one_process(lambda sim: query(sim, "Sym=Ticker,Timestamp"))


def test_whole_tables_may_mix_their_rows():
    assert_as_one_process(of_both(lambda trades, news: [news.agg_by("sum(Score)"), news.tail(1)]))


@pytest.mark.parametrize(
    "build",
    [
        lambda trades, news: trades.map_batches(lambda batch: batch.with_columns(Sym="Venue")).last_by("Sym"),
        lambda trades, news: emitting([trades, news], Sym=pl.String),
    ],
)
def test_user_code_that_makes_another_workers_key_fails_rather_than_give_a_wrong_answer(build):
    with pytest.raises(replay.QueryError, match=r"(?s)Sym is '.', which is another worker's.*test_refusals.py"):
        partitioned(of_both(build))


def test_user_code_may_change_the_key_if_nothing_relies_on_it():
    assert_as_one_process(of_both(lambda trades, _: trades.map_batches(lambda batch: batch.with_columns(Sym="Venue"))))


class Holder:
    def __init__(self, table):
        self.table = table


@pytest.mark.parametrize(
    ("query", "arguments", "message"),
    [
        (lambda sim: sim.add_table(TRADES), {"by": "sym"}, "no column 'sym'. Did you mean 'Sym'"),
        (lambda sim: sim.add_table(TRADES), {"by": ["Sym", "Venue"]}, "by must name one column"),
        (lambda sim: sim.add_table(TRADES), {"workers": 0}, "workers must be a whole number from 1"),
        (lambda sim: sim.add_table(TRADES), {"workers": 10**6}, "at most 4,096"),
        (lambda sim: sim.add_table(at(0, Sym=[[1]])), {}, "cannot be shared out by 'Sym'"),
        (lambda sim: None, {}, "added no table"),
        (lambda sim: (sim.add_table(TRADES), sim.run()), {}, "ran the simulation"),
        (lambda sim: Holder(sim.add_table(TRADES)), {}, "returned a Holder"),
        (lambda sim, lock=threading.Lock(): None, {}, "cannot be sent to the workers"),  # noqa: B008
        (TRADES, {}, "need a function"),
        (
            lambda sim: sim.add_table(TRADES).aj(sim.get_statistics_table(), "Timestamp", "CycleNanos"),
            {},
            "with the statistics",
        ),
    ],
)
def test_mistakes(query, arguments, message):
    with pytest.raises(replay.ReplayError, match=message):
        partitioned(query, hire=nobody, **arguments)


def test_a_query_that_builds_other_rows_each_time_is_refused():
    def query(sim):
        return sim.add_table(TRADES.head(3 if type(sim).__name__ == "PartitionedSimulation" else 4))

    with pytest.raises(replay.QueryError, match=r"other rows for 'table 1' on a worker.*seed any random data"):
        partitioned(query)


def test_a_worker_cannot_stop_the_run():
    with pytest.raises(replay.StateError, match="cannot pause, stop or pace"):
        partitioned(lambda sim: sim.set_speed(None).add_table(TRADES).subscribe(lambda batch: sim.stop()))


@pytest.mark.parametrize("snapshot", ["to_polars", "to_pandas", "to_arrow"])
def test_a_snapshot_in_place_of_its_table_is_refused(snapshot):
    with pytest.raises(replay.QueryError, match="returned a snapshot"):
        partitioned(lambda sim: {"rows": getattr(sim.add_table(TRADES), snapshot)()}, hire=None)
