"""Results in a notebook: the report's own page in a frame, which needs no kernel and no network.

No output stores a copy of a library. So lines, bars and points follow the frame, in plotly's own MIME type. Every
figure is also there as a static picture, for viewers that remove frames or do not know that type.
"""

import json
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from interp.report import gallery, patterns
from interp.report.contents import Contents
from interp.report.left_out import attempt
from interp.report.markup import TEMPLATES, table_context
from interp.report.page import render
from interp.report.plotly_figure import still_html
from interp.report.views import Attention, Figure, Plot, Reportable, Table, Text, View

_STATIC_ROWS = 10
_TABLE_ROWS = 200
WEIGHTS = 1_500_000
"""How many attention weights one view may put in a notebook: under 1 MB."""
_EITHER_THEME = {"paper_bgcolor": "rgba(0,0,0,0)", "plot_bgcolor": "rgba(0,0,0,0)", "font_color": "#777"}
_RULES = {"gridcolor": "rgba(128,128,128,0.2)", "zerolinecolor": "#777"}


def static_html(result: Reportable) -> str:
    """The finding, the tables and pictures of the figures, with no script."""
    return str(_macros().heading(result)) + "".join(map(_static, _shown(result)))


def show(title: str, results: Sequence[Reportable]) -> None:
    from IPython.display import display

    views = [view for result in results for view in _shown(result)]
    contents = Contents(_TABLE_ROWS, attention_steps=1000, libraries=False)
    page = render(title, results, contents, choose_views=_in_frame)
    headings = "".join(map(_macros().heading, results))
    instead = "".join(_static(view) for view in views if not isinstance(view, Plot))
    frame = str(_macros().explorer(title, page, instead))
    display({"text/html": headings + frame, "text/plain": "\n".join(map(repr, results))}, raw=True)
    for view in views:
        if isinstance(view, Plot):
            display({"text/html": _heading(view)}, raw=True)
            display(_plot_output(view), raw=True)


def _macros() -> Any:
    return TEMPLATES.get_template("parts.html").module


def _shown(result: Reportable) -> list[View]:
    return [view for view in gallery.with_curves(result.views) if not isinstance(view, Figure) or view.on_page]


def _static(view: View) -> str:
    if isinstance(view, Text):
        return str(_macros().item(view.title, view.text, None))
    if isinstance(view, Table):
        return str(_macros().item(view.title, view.caption, table_context(view.frame, _STATIC_ROWS)))
    return _heading(view) + _still(view) if gallery.can_draw(view) else ""


def _heading(view: Any) -> str:
    return str(_macros().item(view.title, view.caption, None))


def _still(view: Any) -> str:
    def picture() -> str:
        return still_html(gallery.untitled(view), view.title)

    return attempt(f"the picture of {view.name_in_notes}", picture, lambda note: _static(Text(note)))


def _plot_output(plot: Plot) -> dict[str, Any]:
    """A viewer takes the first of these types that it knows."""
    figure = go.Figure(plot.figure).update_layout(_EITHER_THEME, xaxis=_RULES, yaxis=_RULES)
    live = json.loads(figure.to_json()) | {"config": {"displayModeBar": False}}
    return {"application/vnd.plotly.v1+json": live, "text/html": _still(plot), "text/plain": plot.title}


def _in_frame(result: Reportable) -> list[View]:
    named = patterns.heads_named(result.finding)
    ranked = list(result.profile.effects.component) if result.profile else []
    return [
        patterns.within_budget(view, WEIGHTS, named, ranked) if isinstance(view, Attention) else view
        for view in result.views
        if not isinstance(view, Plot)
    ]
