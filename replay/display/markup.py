"""Pieces of HTML. All text is escaped here, and colours come from the page, so any theme will do."""

from collections.abc import Iterable, Sequence
from html import escape

import polars as pl

ACCENT, ALARM = "#2f7ed8", "#d9534f"
_MOST_COLUMNS, _LONGEST_VALUE = 40, 80
_CELL = "padding:2px 10px;white-space:nowrap"
_TABLE = "border-collapse:collapse;margin:4px 0;table-layout:auto;font-variant-numeric:tabular-nums"


def text(tag: str, content: object, style: str = "") -> str:
    """An element that holds plain text. Its class keeps a notebook from reading `$...$` as mathematics."""
    styled = f' style="{style}"' if style else ""
    return f'<{tag} class="tex2jax_ignore mathjax_ignore"{styled}>{escape(str(content))}</{tag}>'


def table(rows: Iterable[Iterable[str]]) -> str:
    """A table of cells that are HTML already."""
    body = "".join(f"<tr>{''.join(cells)}</tr>" for cells in rows)
    return f'<div style="overflow-x:auto"><table style="{_TABLE}">{body}</table></div>'


def cell(content: object, *, tag: str = "td", is_number: bool = False, style: str = "") -> str:
    return text(tag, content, f"{_CELL};text-align:{'right' if is_number else 'left'};{style}")


def pairs(lines: Iterable[tuple[str, object]]) -> str:
    """Names beside their values."""
    return table([cell(name, tag="th"), cell(value, style="white-space:normal")] for name, value in lines)


def grid(header: Sequence[str], rows: Iterable[Sequence[object]], numbers: Sequence[bool]) -> str:
    """Rows under a header. `numbers` says which columns to align right."""

    def cells(values: Sequence[object], tag: str, style: str = "") -> list[str]:
        return [
            cell(value, tag=tag, is_number=is_number, style=style)
            for value, is_number in zip(values, numbers, strict=True)
        ]

    return table([cells(header, "th", "border-bottom:1px solid #8888"), *(cells(row, "td") for row in rows)])


def frame(rows: pl.DataFrame) -> str:
    """A few rows of a frame."""
    columns = rows.get_columns()[:_MOST_COLUMNS]
    shown = grid(
        [each.name for each in columns],
        zip(*map(_values, columns), strict=True),
        [each.dtype.is_numeric() for each in columns],
    )
    hidden = rows.width - len(columns)
    return shown + (text("div", f"and {hidden} more columns", "opacity:.7") if hidden else "")


def _values(column: pl.Series) -> list[str]:
    if column.dtype == pl.Duration:
        column = column.dt.to_string("polars")
    elif column.dtype.is_temporal() or column.dtype == pl.Float32:
        column = column.cast(pl.String)  # Python's own types would lose or invent digits
    values = [
        "null" if value is None else str(float(f"{value:.12g}") if isinstance(value, float) else value)
        for value in column.to_list()
    ]
    return [shortened(value, _LONGEST_VALUE) for value in values]


def shortened(content: str, longest: int) -> str:
    return content if len(content) <= longest else content[: longest - 1] + "…"


def meter(fraction: float) -> str:
    """A table cell with a bar."""
    filled = f'<div style="width:{fraction:.1%};height:100%;background:{ACCENT}"></div>'
    return f'<td style="{_CELL}"><div style="width:200px;height:8px;background:#8884">{filled}</div></td>'
