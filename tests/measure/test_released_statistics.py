"""What the first release saved must open in every later one."""

import pytest

import replay


@pytest.mark.parametrize("name", ["v1.parquet", "v1.csv", "v1-pandas.parquet"])
def test_they_open_whole(shared_data, name):
    path = shared_data / "released-statistics" / name
    assert replay.compare({"released": path})["Rows"].item() == 24_000
    assert all(ax.lines for ax in replay.plot.overview(path).axes)
