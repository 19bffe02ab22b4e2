"""A verdict as HTML, for a notebook and for the report."""

from replay.display import markup
from replay.measure.verdict import Capacity

COLOURS = {True: "#2e9e5b", False: markup.ALARM, None: "#888888"}


def verdict_html(verdict: Capacity) -> str:
    headline, *details = verdict.lines()
    lines = markup.text("b", headline, "font-size:120%") + "".join(
        markup.text("div", each, "margin-top:4px") for each in details
    )
    style = f"border-left:4px solid {COLOURS[verdict.keeps_up]};padding:4px 14px;margin:12px 0;overflow-wrap:anywhere"
    return f'<div style="{style}">{lines}</div>'
