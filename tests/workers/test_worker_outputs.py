"""Sinks, subscribers and other systems, from several workers."""

import json
import logging
import sys
from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner
from crews import InProcess, partitioned
from helpers import SECOND, at
from other_side import Consumer

import replay
from replay.cli import commands
from replay.testing import ManualTimer
from replay.workers import crew, run
from replay.workers.folders import Folders

pytest.importorskip("ray", reason="a query is pickled by Ray's pickler")
TRADES = at(0, 0, 1, 1, 2, 3, Sym=list("BACBAC"), Size=[1, 2, 3, 4, 5, 6])
STEADY = at(*[row / 20 for row in range(400)], Sym=list("AB") * 200)
MILLISECOND = 10**6


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(crew, "ray_crew", InProcess)


def files():
    return sorted(path.as_posix() for path in Path().rglob("*"))


def writing(sim):
    return sim.add_table(TRADES).write_parquet("out")


def test_a_sink_is_a_folder_with_a_file_from_each_worker():
    partitioned(lambda sim: writing(sim).write_csv("text.csv.gz"), 4)
    assert files() == ["out", *(f"out/part-{n}.parquet" for n in range(4)), "text.csv.gz"] + [
        f"text.csv.gz/part-{n}.csv.gz" for n in range(4)
    ]
    assert pl.read_parquet("out").sort("Size").equals(TRADES)
    assert sorted(len(pl.read_csv(path)) for path in Path("text.csv.gz").iterdir()) == [0, 2, 2, 2]


def test_a_run_replaces_all_of_an_earlier_folder_or_file():
    TRADES.write_parquet("out")
    for workers in (3, 2):
        partitioned(writing, workers)
    assert files() == ["out", "out/part-0.parquet", "out/part-1.parquet"]


def test_a_failed_run_leaves_the_earlier_output_and_nothing_else():
    def fail(batch):
        raise KeyError

    partitioned(writing)
    before = {path: Path(path).read_bytes() for path in files()[1:]}
    with pytest.raises(KeyError):
        partitioned(lambda sim: writing(sim).write_csv("new").where("Size == 6").subscribe(fail), 2)
    assert {path: Path(path).read_bytes() for path in files()[1:]} == before


def test_a_folder_with_other_files_or_a_source_is_refused():
    partitioned(writing)
    with pytest.raises(replay.OutputError, match="holds one of this simulation's sources"):
        partitioned(lambda sim: sim.add_table("out").write_parquet("out"))
    Path("out/notes.txt").touch()
    with pytest.raises(replay.OutputError, match=r"holds notes\.txt, which no worker wrote"):
        partitioned(writing)
    assert len(files()) == 5


def test_the_result_cannot_be_written_over_a_source():
    TRADES.write_parquet("trades.parquet")
    result = partitioned(lambda sim: sim.add_table("trades.parquet").last_by("Sym")).result
    with pytest.raises(replay.OutputError, match="one of this simulation's sources"):
        result.write_parquet("trades.parquet")


def test_a_sink_inside_the_folder_of_another_is_refused_before_the_run():
    Path("out").mkdir()
    with pytest.raises(replay.OutputError, match="one inside the other"):
        partitioned(lambda sim: writing(sim).write_csv("out/text"), hire=None)
    assert files() == ["out"]


def test_the_next_run_clears_what_a_killed_driver_left_but_not_what_a_running_one_has():
    killed, running = Folders(2, are_kept=True), Folders(2, are_kept=True)
    target = Path("out").resolve()
    left, in_use = (each.add(target, ".parquet").parent for each in (killed, running))
    killed._locks.pop(target).file.close()
    partitioned(writing)
    assert (left.exists(), in_use.exists()) == (False, True)
    running.discard()


def test_what_comes_of_whole_tables_or_the_statistics_goes_out_once(capsys):
    def query(sim):
        sim.add_table(TRADES)
        whole = sim.add_table(at(0, 1, N=[1, 2])).write_parquet("whole")
        whole.subscribe(lambda batch: print("subscriber", len(batch)))
        whole.map_batches(lambda batch: print("function", len(batch)) or batch, schema=whole.schema)
        whole.send_to([sys.executable, "-uc", "import sys\nfor row in sys.stdin: print(open('sent', 'a').write('x'))"])
        return sim.get_statistics_table().view("CycleRows").write_csv("cycles")

    assert partitioned(query, min_step="1h").result["CycleRows"].to_list() == [8]
    assert capsys.readouterr().out == "function 2\nsubscriber 2\n"
    assert files() == ["cycles", "cycles/part-0.csv", "sent", "whole", "whole/part-0.parquet"]
    assert (len(pl.read_parquet("whole")), Path("sent").read_text()) == (2, "xx")


def test_a_trace_reaches_the_drivers_logger(caplog):
    with caplog.at_level(logging.DEBUG, "replay"):
        partitioned(lambda sim: sim.add_table(TRADES).trace(), min_step="1h")
    assert [record.message[:6] for record in caplog.records] == ["2 rows"] * 3


def costing(timer, row_ns):
    return lambda sim: sim.add_table(STEADY).subscribe(lambda batch: timer.advance(row_ns * len(batch)))


def test_the_slowest_worker_sets_the_step_and_the_profile_shows_each():
    def query(sim, b_ns=MILLISECOND):
        costs = pl.col("Sym").replace_strict({"A": 3 * MILLISECOND, "B": b_ns}).sum()
        sim.add_table(STEADY).subscribe(lambda batch: timer.advance(batch.select(costs).item()))

    timer = ManualTimer()
    found = partitioned(query, 2, timer=timer, target_cycle="30ms")
    alone = replay.AutoTuningSimulation(timer=timer, target_cycle="30ms")
    query(alone, b_ns=0)  # one process that pays for the slower key alone
    assert list(found.statistics) == list(alone.run().statistics)
    for column in ("CycleNanos", "CycleRows", "DataTimestamp"):
        assert found.statistics[column].equals(alone.statistics[column])
    spent = found.profile().query("Label.str.startswith('subscribe')")
    assert list(spent["Worker"]) == [0, 1]
    assert sorted(spent["Nanos"]) == [200 * MILLISECOND, 600 * MILLISECOND]
    assert set(found.profile("slowest")["Worker"]) == {0, 1}
    assert found.plot().axes


def test_a_paced_clock_does_not_jump_over_a_workers_timer():
    def query(sim):
        def start(row, ctx):
            ctx.call_after(f"{row.Wait}s", lambda ctx: None)

        replay.process({sim.add_table(at(0, 0, 500, Sym=list("ABA"), Wait=[100, 200, 0])): start}, outputs={})

    clocks = partitioned(query, 2, speed=1, skip_gaps=True, timer=ManualTimer()).statistics["DataTimestamp"]
    assert {100, 200} <= {round(clock.timestamp()) for clock in clocks}


def test_two_workers_double_the_headroom_of_python_code():
    timer = ManualTimer()
    query, options = (
        costing(timer, 10 * MILLISECOND),
        {"timer": timer, "time_limit": "200s", "end": "1970-01-01 00:00:05"},
    )
    alone, shared = replay.capacity(query, **options), replay.capacity(query, by="Sym", workers=2, **options)
    assert shared.keeps_up
    assert shared.headroom == pytest.approx(2 * alone.headroom, rel=0.2)
    assert shared.bottleneck.startswith("subscribe")


def test_trials_pace_a_burst_in_one_key_though_other_times_have_more_rows():
    seconds = sorted([row / 40 for row in range(24_000)] + [100 + row / 20 for row in range(40)])
    rows = at(*seconds, Sym=[0 if 400 <= second < 403 else row % 4 for row, second in enumerate(seconds)])
    timer = ManualTimer()

    def query(sim):
        sim.add_table(rows).subscribe(lambda batch: timer.advance(4 * MILLISECOND * len(batch)))

    def worst_lag(volume):
        burst = {"start": "1970-01-01 00:06:39", "end": "1970-01-01 00:06:45", "history": False}
        return partitioned(query, 4, timer=timer, speed=1, volume=volume, **burst).summary().max_lag_nanos

    headroom = replay.capacity(query, by="Sym", workers=4, timer=timer, time_limit="30s").headroom
    assert worst_lag(headroom) <= SECOND < worst_lag(1.5 * headroom)


def test_trials_leave_no_files():
    assert replay.capacity(writing, by="Sym", workers=2, timer=ManualTimer(), time_limit="100ms").measured
    assert files() == []


def sending(timer, row_ns, **options):
    """Each worker has a consumer of its own."""
    consumer = Consumer(timer, row_ns, **options)
    return lambda sim: consumer.attach(sim.add_table(STEADY))


@pytest.mark.parametrize(("row_ms", "lag_seconds"), [(10, 0.11), (200, 20)])
def test_lag_counts_until_the_other_side_of_every_worker_has_confirmed(row_ms, lag_seconds):
    timer = ManualTimer()
    summary = partitioned(sending(timer, row_ms * MILLISECOND), 2, speed=1, timer=timer).summary()
    assert summary.max_lag_nanos == pytest.approx(lag_seconds * SECOND, rel=0.1)
    assert "confirmed 400 of 400 rows" in str(summary)


@pytest.mark.parametrize("options", [{}, {"commit_every_ns": 2 * SECOND}], ids=["answers", "commits"])
@pytest.mark.parametrize(("row_ms", "keeps_up"), [(60, True), (150, False)])
def test_a_verdict_counts_the_other_side(row_ms, keeps_up, options):
    from replay.measure.costs import Load
    from replay.trials.capacity import judge

    timer = ManualTimer()
    query = sending(timer, row_ms * MILLISECOND, **options)
    assert judge(query, Load(), "1s", "200s", by="Sym", workers=2, timer=timer).keeps_up is keeps_up


def test_the_command_line(monkeypatch):
    monkeypatch.setattr(run, "ray_crew", InProcess)
    TRADES.write_parquet("trades.parquet")
    Path("query.py").write_text(
        "def query(sim):\n    sim.add_table('trades.parquet').last_by('Sym').write_csv('out')\n"
    )

    def replay_command(line):
        return CliRunner().invoke(commands, line.split())

    printed = json.loads(
        replay_command("run query.py --workers 2 --by Sym --json --stats s.csv --report r.html").stdout
    )
    assert {row["Worker"] for row in printed["profile"]} == {0, 1}
    assert (printed["summary"]["rows"], pl.read_csv("s.csv")["CycleRows"].sum()) == (6, 6)
    assert files() == ["out", "out/part-0.csv", "out/part-1.csv", "query.py", "r.html", "s.csv", "trades.parquet"]
    for command in ("run", "capacity"):
        refused = replay_command(f"{command} query.py --workers 2 --by Size")
        assert (refused.exit_code, "query.py:2" in refused.stderr, "run.result" in refused.stderr) == (1, True, True)
        assert replay_command(f"{command} query.py --workers 2").exit_code == 2
