"""A result in a notebook. Figures go out as plotly's own MIME type, so no output stores a copy of a library."""

import json
from collections.abc import Sequence
from typing import Any

from interp.report import figures
from interp.report.markup import TEMPLATES, table_context
from interp.report.views import Attention, Diagram, Displayed, Figure, Table, Text, View

_TABLE_ROWS, _PATTERNS = 10, 2


def static_html(section: Displayed) -> str:
    """The finding and the tables, with no script, for viewers that cannot draw figures."""
    return str(_parts().heading(section)) + "".join(_html(v) for v in section.views if isinstance(v, Text | Table))


def show(section: Displayed) -> None:
    from IPython.display import display

    display({"text/html": str(_parts().heading(section)), "text/plain": repr(section)}, raw=True)
    for whole in section.views:
        for view in _still(whole):
            display({"text/html": _html(view)}, raw=True)
            if isinstance(view, Figure):
                plot = json.loads(view.figure.to_json()) | {"config": {"displayModeBar": False}}
                display({"application/vnd.plotly.v1+json": plot, "text/plain": view.title}, raw=True)


def _parts() -> Any:
    return TEMPLATES.get_template("parts.html").module


def _html(view: View) -> str:
    if isinstance(view, Text):
        return str(_parts().item("", view.text, None))
    assert isinstance(view, Table | Figure)
    table = table_context(view.frame, _TABLE_ROWS) if isinstance(view, Table) else None
    return str(_parts().item(view.title, view.caption, table))


def _still(view: View) -> Sequence[View]:
    """What stands in for a view that needs the page's own script."""
    if isinstance(view, Diagram):
        return [Figure("Faithfulness", view.curve, "A saved report also draws the graph.")] if view.curve else []
    return _first_patterns(view) if isinstance(view, Attention) else [view]


def _first_patterns(view: Attention) -> list[Figure]:
    heads = [(panel, index) for panel in view.panels for index in range(len(panel.heads))]
    return [
        figures.heatmap(
            f"Attention of {panel.heads[index]}: {panel.example}",
            panel.pattern[index],
            x=figures.token_labels(panel.keys),
            y=figures.token_labels(panel.queries),
            x_title="key",
            y_title="query",
            value_title="attention",
            limit=1,
            signed=False,
            caption=f"One of {len(heads)} patterns; a saved report has them all." if len(heads) > _PATTERNS else "",
        )
        for panel, index in heads[:_PATTERNS]
    ]
