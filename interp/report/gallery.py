"""A result's `figures`: each of its views as a plotly figure, made when it is asked for."""

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import plotly.graph_objects as go

from interp.errors import InputError, require_choice, whole_number
from interp.report import diagram_figure, heat_maps, neuron_graphs, patterns, shaded
from interp.report.figures import escaped
from interp.report.plotly_figure import PlotlyFigure
from interp.report.views import Attention, Diagram, HeatMap, NeuronGraph, Panel, Plot, Reportable, ShadedText, View
from interp.report.words import listed

_DRAWERS: dict[type, Callable[[Any], go.Figure]] = {
    Plot: lambda view: view.figure,
    HeatMap: heat_maps.to_plotly,
    Attention: lambda view: heat_maps.to_plotly(patterns.first_map(view)),
    ShadedText: shaded.to_plotly,
    Diagram: diagram_figure.to_plotly,
    NeuronGraph: neuron_graphs.to_plotly,
}
_TITLE_ROOM = 48
_TITLE_LETTERS = 72


class Figures(Mapping[str, PlotlyFigure]):
    """A result's figures by title. Each look-up gives a new plotly figure, which is yours to restyle and save."""

    def __init__(self, result: Reportable) -> None:
        self._result = result
        self._views = by_title(result.views)

    def __getitem__(self, title: str) -> PlotlyFigure:
        if title not in self._views:
            raise KeyError(f"no figure is called {title!r}; there are {list(self)}")
        return _with_title(untitled(self._views[title]), title)

    def __contains__(self, title: object) -> bool:
        return title in self._views

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)

    def __repr__(self) -> str:
        return f"Figures: {list(self)}"

    def attention(self, head: str, example: int = 0) -> PlotlyFigure:
        """The pattern of any head that the report can show, on one of the examples that it draws, counted from 0."""
        held = {name.lower(): name for panel in self._panels for name in panel.heads}
        if str(head).lower() not in held:
            raise InputError(f"this result holds no pattern of {head!r}; attention(model, data, heads=...) gives one")
        head = held[head.lower()]
        panels = {panel.example: panel for panel in self._panels if head in panel.heads}
        if whole_number("example", example, 0) >= len(panels):
            raise InputError(f"this result holds the pattern of {head} for example {listed(range(len(panels)))} alone")
        view = patterns.pattern_map(list(panels.values())[example], head)
        return _with_title(untitled(view), view.title)

    def shaded(self, title: str, row: str | int) -> PlotlyFigure:
        """Another row of a figure of shaded text, by its label or its component on the page, or by number."""
        texts = {name: view for name, view in self._views.items() if isinstance(view, ShadedText)}
        require_choice("shaded text", title, texts)
        view = texts[title]
        return _with_title(shaded.to_plotly(view, shaded.row_number(view, row)), title)

    @property
    def _panels(self) -> list[Panel]:
        in_views = [panel for view in self._views.values() if isinstance(view, Attention) for panel in view.panels]
        profile = self._result.profile
        return [*in_views, *(profile.panels if profile else ())]


def by_title(views: Sequence[View]) -> dict[str, View]:
    """The views that can be drawn. A title that comes again gets a number."""
    found: dict[str, View] = {}
    for view in filter(can_draw, with_curves(views)):
        title = own = view.title  # type: ignore[attr-defined]
        count = 1
        while title in found:
            count += 1
            title = f"{own} ({count})"
        found[title] = view
    return found


def with_curves(views: Sequence[View]) -> Iterator[View]:
    """Each circuit is followed by its curve."""
    for view in views:
        yield view
        if isinstance(view, Diagram) and view.curve:
            yield Plot("Faithfulness", view.curve)


def can_draw(view: View) -> bool:
    return bool(view.panels) if isinstance(view, Attention) else type(view) in _DRAWERS


def untitled(view: View) -> go.Figure:
    """It may be the view's own figure, so it is not for users."""
    return _DRAWERS[type(view)](view)


def _with_title(figure: go.Figure, title: str) -> PlotlyFigure:
    """A copy. The legend moves from the top to the side, out of the title's way."""
    own = PlotlyFigure(figure)
    layout = own.layout
    lines = textwrap.wrap(title, _TITLE_LETTERS, max_lines=2, placeholder="\u2026")
    layout.title = {"text": "<br>".join(map(escaped, lines)), "font": {"size": 15}, "x": 0.5}
    extra = max(0, _TITLE_ROOM + 20 * (len(lines) - 1) - (layout.margin.t or 0))
    layout.margin.t = (layout.margin.t or 0) + extra
    if layout.height:
        layout.height += extra
    if layout.legend.yanchor == "bottom":
        layout.legend.update(orientation="v", x=1.02, xanchor="left", y=1, yanchor="top")
    return own
