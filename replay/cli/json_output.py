"""What `--json` prints."""

import dataclasses
import json
import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from replay.measure.verdict import Capacity


def _plain(value: Any) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value.isoformat() if hasattr(value, "isoformat") else value


def fields(record: Any, *left_out: str) -> dict[str, object]:
    names = [each.name for each in dataclasses.fields(record) if each.name not in left_out]
    return {name: _plain(getattr(record, name)) for name in names}


def records(frame: "pd.DataFrame") -> object:
    return json.loads(frame.to_json(orient="records", date_format="iso", date_unit="ns"))


def verdict_fields(verdict: "Capacity") -> dict[str, object]:
    return fields(verdict, "lags", "profile") | {
        "trials": records(verdict.trials),
        "unlimited": verdict.max_speed == math.inf,
        "verdict": str(verdict),
    }


def dumps(result: dict[str, object]) -> str:
    return json.dumps(result, indent=2, allow_nan=False)
