"""The text and HTML forms of tables and simulations."""

from replay.display import markup
from replay.display.status import Status, TableProgress, status_of
from replay.simulation import AutoTuningSimulation
from replay.table.snapshots import Snapshots
from replay.times.durations import format_duration

_ROWS_SHOWN, _STEPS_NAMED = 10, 4


def _heading(table: Snapshots, shown: int) -> tuple[str, str]:
    """How the table was made, and how large it is."""
    nodes = [table._node]
    while nodes[0].parents:
        nodes.insert(0, nodes[0].parents[0])
    labels = [node.label for node in nodes]
    if len(labels) > _STEPS_NAMED:
        labels[1 : 1 - _STEPS_NAMED] = ["…"]
    rows = len(table)
    size = f"{rows:,} row{'s' * (rows != 1)}" + (f", {shown} shown" if 0 < shown < rows else "")
    return " → ".join(labels), size


def table_text(table: Snapshots) -> str:
    rows = table.preview(_ROWS_SHOWN)
    # polars' first line gives the shape of the preview, not of the table.
    drawn = str(rows)
    return "{}: {}\n".format(*_heading(table, rows.height)) + (
        drawn.partition("\n")[2] if drawn.startswith("shape:") else drawn
    )


def table_html(table: Snapshots, most_rows: int = _ROWS_SHOWN) -> str:
    rows = table.preview(most_rows)
    name, size = _heading(table, rows.height)
    heading = f"{markup.text('b', name)} {markup.text('span', size, 'opacity:.7;margin-left:8px')}"
    return f'<div style="margin-top:8px">{heading}</div>{markup.frame(rows)}'


def _released(table: TableProgress) -> str:
    return f"{table.released:,} of {table.rows:,} rows"


def simulation_text(sim: AutoTuningSimulation) -> str:
    status = status_of(sim)
    lines = [*status.figures.items(), *((table.name, _released(table)) for table in status.tables)]
    return "\n".join([f"AutoTuningSimulation: {status.state}", *(f"  {name}: {value}" for name, value in lines)])


def _figure(name: str, value: str, style: str = "") -> str:
    label = markup.text("div", name, "opacity:.7;font-size:85%")
    return f'<div data-figure="{name}">{label}{markup.text("b", value, style)}</div>'


def status_html(status: Status, max_lag_ns: int | None = None) -> str:
    figures = "".join(_figure(name, value) for name, value in {"State": status.state, **status.figures}.items())
    if status.lag_nanos is not None and max_lag_ns is not None:
        is_over = status.lag_nanos > max_lag_ns
        lag = f"{format_duration(status.lag_nanos)}, {'over' if is_over else 'within'} {format_duration(max_lag_ns)}"
        figures += _figure("Lag", lag, f"color:{markup.ALARM}" if is_over else "")
    bars = markup.table(
        [markup.cell(table.name), markup.meter(table.fraction), markup.cell(_released(table), is_number=True)]
        for table in status.tables
    )
    return f'<div style="display:flex;flex-wrap:wrap;gap:4px 28px;margin:4px 0 8px">{figures}</div>{bars}'


def simulation_html(sim: AutoTuningSimulation) -> str:
    return status_html(status_of(sim))
