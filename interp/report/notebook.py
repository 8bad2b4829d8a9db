"""Results in a notebook: the report's own page in a frame, which needs no kernel and no network.

No output stores a copy of a library. So lines, bars and points follow the frame, in plotly's own MIME type.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from interp.report.contents import Contents, is_map
from interp.report.markup import TEMPLATES, table_context
from interp.report.page import render
from interp.report.views import Attention, Diagram, Figure, Panel, Reportable, Table, Text, View

_STATIC_ROWS, _TABLE_ROWS = 10, 200
WEIGHTS = 1_500_000
"""How many attention weights one view may put in a notebook: under 1 MB."""


def static_html(section: Reportable) -> str:
    """The finding and the tables, with no script, for viewers that cannot draw figures."""
    return str(_parts().heading(section)) + "".join(_html(v) for v in section.views if isinstance(v, Text | Table))


def show(title: str, results: Sequence[Reportable]) -> None:
    from IPython.display import display

    contents = Contents(_TABLE_ROWS, attention_steps=1000, libraries=False)
    page = render(title, results, contents, choose_views=_in_frame)
    tables = (view for result in results for view in result.views if isinstance(view, Table))
    first = next((table_context(view.frame, _STATIC_ROWS) for view in tables), None)
    markup = "".join(map(_parts().heading, results)) + str(_parts().explorer(title, page, first))
    display({"text/html": markup, "text/plain": "\n".join(map(repr, results))}, raw=True)
    for view in (plot for result in results for whole in result.views for plot in _plots(whole)):
        plot = json.loads(view.figure.to_json()) | {"config": {"displayModeBar": False}}
        display({"text/html": _html(view)}, raw=True)
        display({"application/vnd.plotly.v1+json": plot, "text/plain": view.title}, raw=True)


def _parts() -> Any:
    return TEMPLATES.get_template("parts.html").module


def _html(view: View) -> str:
    if isinstance(view, Text):
        return str(_parts().item("", view.text, None))
    assert isinstance(view, Table | Figure)
    table = table_context(view.frame, _STATIC_ROWS) if isinstance(view, Table) else None
    return str(_parts().item(view.title, view.caption, table))


def _plots(view: View) -> list[Figure]:
    if isinstance(view, Diagram) and view.curve:
        return [Figure("Faithfulness", view.curve)]
    return [view] if isinstance(view, Figure) and not is_map(view) else []


def _in_frame(views: Sequence[View]) -> list[View]:
    views = [view for view in views if is_map(view) or not isinstance(view, Figure)]
    return [_within_budget(view) if isinstance(view, Attention) else view for view in views]


def _within_budget(view: Attention) -> Attention:
    """Panels come an example at a time, so later examples are left out before any head of the first is."""
    kept, room = list[Panel](), WEIGHTS
    for panel in sorted(view.panels, key=lambda p: (p.example != view.panels[0].example, view.first not in p.heads)):
        if (room := room - panel.pattern.size) < 0 and kept:
            note = "To keep the notebook small, some patterns are left out; a saved report has them."
            return replace(view, panels=kept, caption=f"{view.caption} {note}".strip())
        kept.append(panel)
    return view
