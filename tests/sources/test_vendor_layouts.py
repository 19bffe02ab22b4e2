"""Invented rows in the layouts of common vendors, each loaded by the call that docs/sources.md shows."""

import re
import zipfile
from datetime import datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import stepping

PAGE = (Path(__file__).parents[2] / "docs" / "sources.md").read_text(encoding="utf-8")
CALLS = dict(re.findall(r"^\| ([^|]+?) \| `(sim\.add_table\(.*\))` \|$", PAGE, re.MULTILINE))
SPARK = pa.table({"ts": pa.array([datetime(2024, 3, 1, 14, 30)], pa.timestamp("us")), "price": [10.5]})

# The files, then the times in UTC, then the values of some columns.
LAYOUTS = {
    "NYSE TAQ": (
        {
            "EQY_US_ALL_TRADE_20240301.gz": "Time|Exchange|Symbol|Sale Condition|Trade Volume|Trade Price\n"
            "093000400000123|N|A|@ TI|100|10.5\n195959000000000|P|A|@  I|1|10.25\n040000000000001|P|NA| F  |5|3\n"
            "END|20240301|3|||\n"
        },
        ["2024-03-01 09:00:00.000000001", "2024-03-01 14:30:00.400000123", "2024-03-02 00:59:59"],
        {"Symbol": ["NA", "A", "A"], "Sale Condition": ["F", "@ TI", "@  I"], "Trade Price": [3, 10.5, 10.25]},
    ),
    "Lean": (
        {
            "tick/ibm/20240301_trade.zip": "34200250,1850000,100,N,1,0\n",
            "tick/aig/20240304_trade.zip": "14400000,700000,100,P,20000020,0\n",
        },
        ["2024-03-01 14:30:00.25", "2024-03-04 09:00"],
        {"Sym": ["ibm", "aig"], "Price": [1850000, 700000], "Condition": ["1", "20000020"]},
    ),
    "LOBSTER messages": (
        {"BRK_B_2024-03-01_34200000_57600000_message_10.csv": "34200.017459617,5,0,1,2238200,-1\n34200.18,1,7,1,2,1\n"},
        ["2024-03-01 14:30:00.017459617", "2024-03-01 14:30:00.18"],
        {"Sym": ["BRK_B", "BRK_B"], "Side": [-1, 1]},
    ),
    "Databento CSV": (
        {
            "xnas-itch-20240301.trades.csv.zst": "ts_recv,ts_event,rtype,action,side,price,size,symbol\n"
            "1709303400000000123,1709303400000000001,0,T,N,185250000000,10,IBM\n"
        },
        ["2024-03-01 14:30:00.000000123"],
        {"ts_event": [1709303400000000001], "price": [185250000000], "action": ["T"]},
    ),
    "Binance dumps": (
        {
            "BTCUSDT-trades-2024-12-31.zip": "1,93576.00000000,0.00136000,127.26,1735689599999,True,True\n",
            "BTCUSDT-trades-2025-01-01.zip": "2,93576.01000000,0.50000000,46788.0,1735689600010866,False,True\n",
        },
        ["2024-12-31 23:59:59.999", "2025-01-01 00:00:00.010866"],
        {"Sym": ["BTCUSDT", "BTCUSDT"], "Qty": [0.00136, 0.5], "IsBuyerMaker": [True, False]},
    ),
    "MetaTrader": (
        {
            "EURUSD.csv": "<DATE>\t<TIME>\t<BID>\t<ASK>\t<LAST>\t<FLAGS>\r\n"
            "2024.03.01\t00:05:00.123\t1.08051\t1.08060\t\t6\r\n2024.03.01\t00:05:01.000\t\t1.08061\t\t4\r\n"
        },
        ["2024-02-29 22:05:00.123", "2024-02-29 22:05:01"],
        {"<BID>": [1.08051, None]},
    ),
    "Spark Parquet": (
        {"trades/sym=IBM/part-00000.snappy.parquet": SPARK, "trades/_SUCCESS": "", "trades/sym=IBM/.part.crc": "x"},
        ["2024-03-01 14:30"],
        {"sym": ["IBM"], "price": [10.5]},
    ),
}


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, pa.Table):
        pq.write_table(content, path, flavor="spark", store_schema=False)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("rows.csv", content)
    else:
        with pa.output_stream(path) as file:
            file.write(content.encode())


@pytest.mark.parametrize("vendor", LAYOUTS)
def test_the_documented_call_loads_the_layout(vendor, tmp_path, monkeypatch):
    files, times, columns = LAYOUTS[vendor]
    monkeypatch.chdir(tmp_path)
    for name, content in files.items():
        save(tmp_path / name, content)
    sim = stepping("400d")
    table = eval(CALLS[vendor], {"sim": sim})
    sim.run()
    frame = table.to_polars()
    found = frame[sim.view.recordings[0].time_column].dt.epoch("ns").to_list()
    assert found == [pd.Timestamp(time).value for time in times]
    assert frame[list(columns)].to_dict(as_series=False) == columns
