import errno
import re
from html import escape
from pathlib import Path

import polars as pl
import pytest

import replay
from replay.testing import ManualTimer

MARKUP = r"<i>$\a&b$</i>"


def build(source, **options):
    timer = ManualTimer()
    sim = replay.AutoTuningSimulation(timer=timer, **options)
    quotes = sim.add_table(source, name=MARKUP)
    others = quotes.where("Sym != `<i>`")
    others.subscribe(lambda batch: timer.advance(10**6 + 200_000 * len(batch)))
    return sim


@pytest.fixture(scope="module")
def quotes():
    return replay.sample_market(20_000, 0)[0]


@pytest.fixture(scope="module")
def finished(quotes, tmp_path_factory):
    sim = build(quotes).run()
    return sim, sim.report(tmp_path_factory.mktemp("report") / "run.html").read_text(encoding="utf-8")


def test_the_verdict_comes_first_and_the_rest_follows(finished):
    sim, page = finished
    parts = re.split("<h2>(.*?)</h2>", page)[1:]
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    assert list(sections) == ["Verdict", "Run", "Plots", "Profile", "Query", "Settings", "Machine and versions"]
    assert "The slowest step is subscribe(&lt;lambda&gt;) at test_report.py:" in sections["Verdict"]
    assert escape(sim.capacity().lines()[0]) in sections["Verdict"]
    assert "20,000" in sections["Profile"]
    assert escape('others = quotes.where("Sym != `<i>`")') in sections["Query"]
    assert "lookahead" in sections["Settings"]
    assert f"polars {pl.__version__}" in sections["Machine and versions"]


def test_the_page_stands_alone_and_text_stays_text(finished):
    _, page = finished
    assert re.findall(r'(?:src|href)="(.{22})', page) == ["data:image/png;base64,"] * 8
    assert "<script" not in page
    assert "<i>" not in page
    assert escape(MARKUP) in page
    assert str(Path(__file__).parent) not in page


def test_a_run_that_has_not_begun_says_so(quotes, tmp_path):
    assert "The run has not finished" in build(quotes).report(tmp_path / "run.html").read_text("utf-8")


def test_a_source_is_never_written_over(quotes, tmp_path):
    quotes.write_parquet(source := tmp_path / "quotes.parquet")
    with pytest.raises(replay.OutputError, match="sources"):
        build(source).report(source)
    assert pl.read_parquet(source).equals(quotes)


def test_a_failed_write_leaves_the_earlier_report(quotes, tmp_path, monkeypatch):
    (path := tmp_path / "run.html").write_text("earlier")

    def fill_the_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fill_the_disk)
    with pytest.raises(replay.OutputError, match="No space left"):
        build(quotes).report(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "earlier"


def test_a_failed_run_says_what_failed(quotes, tmp_path):
    sim = replay.AutoTuningSimulation()
    sim.add_table(quotes).subscribe(lambda batch: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sim.run()
    page = sim.report(tmp_path / "run.html").read_text("utf-8")
    assert "The run failed: ZeroDivisionError" in page and "declared at test_report.py:" in page
    assert str(Path(__file__).parent) not in page
