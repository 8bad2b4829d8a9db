"""Results in a notebook: the report's own page in a frame, which needs no kernel and no network.

No output stores a copy of a library. So lines, bars and points follow the frame, in plotly's own MIME type.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from interp.report.contents import Contents
from interp.report.markup import TEMPLATES, table_context
from interp.report.page import render
from interp.report.views import Attention, Diagram, Panel, Plot, Reportable, Table, Text, View

_STATIC_ROWS = 10
_TABLE_ROWS = 200
WEIGHTS = 1_500_000
"""How many attention weights one view may put in a notebook: under 1 MB."""


def static_html(result: Reportable) -> str:
    """The finding and the tables, with no script, for viewers that cannot draw figures."""
    items = [_html(view) for view in result.views if isinstance(view, Text | Table)]
    return str(_macros().heading(result)) + "".join(items)


def show(title: str, results: Sequence[Reportable]) -> None:
    from IPython.display import display

    views = [view for result in results for view in result.views]
    contents = Contents(_TABLE_ROWS, attention_steps=1000, libraries=False)
    page = render(title, results, contents, choose_views=_in_frame)
    headings = "".join(map(_macros().heading, results))
    frame = str(_macros().explorer(title, page, _first_table(views)))
    display({"text/html": headings + frame, "text/plain": "\n".join(map(repr, results))}, raw=True)
    for plot in _after_frame(views):
        plotly = json.loads(plot.figure.to_json()) | {"config": {"displayModeBar": False}}
        display({"text/html": _html(plot)}, raw=True)
        display({"application/vnd.plotly.v1+json": plotly, "text/plain": plot.title}, raw=True)


def _macros() -> Any:
    return TEMPLATES.get_template("parts.html").module


def _html(view: Text | Table | Plot) -> str:
    if isinstance(view, Text):
        return str(_macros().item(view.title, view.text, None))
    table = table_context(view.frame, _STATIC_ROWS) if isinstance(view, Table) else None
    return str(_macros().item(view.title, view.caption, table))


def _first_table(views: Sequence[View]) -> dict[str, Any] | None:
    for view in views:
        if isinstance(view, Table):
            return table_context(view.frame, _STATIC_ROWS)
    return None


def _in_frame(views: Sequence[View]) -> list[View]:
    views = [view for view in views if not isinstance(view, Plot)]
    return [_within_budget(view) if isinstance(view, Attention) else view for view in views]


def _after_frame(views: Sequence[View]) -> list[Plot]:
    plots = []
    for view in views:
        if isinstance(view, Plot):
            plots.append(view)
        elif isinstance(view, Diagram) and view.curve:
            plots.append(Plot("Faithfulness", view.curve))
    return plots


def _within_budget(view: Attention) -> Attention:
    """Panels come an example at a time, so later examples are left out before any head of the first is."""

    def priority(panel: Panel) -> tuple[bool, bool]:
        return panel.example != view.panels[0].example, view.first not in panel.heads

    kept: list[Panel] = []
    weights = 0
    for panel in sorted(view.panels, key=priority):
        weights += panel.pattern.size
        if kept and weights > WEIGHTS:
            note = "To keep the notebook small, some patterns are left out; a saved report has them."
            return replace(view, panels=kept, caption=f"{view.caption} {note}".strip())
        kept.append(panel)
    return view
