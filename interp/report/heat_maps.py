"""The two ways to draw a `HeatMap`: as data for the page's own script, and as a plotly figure."""

import base64
from typing import Any

import numpy as np
import plotly.colors
import plotly.graph_objects as go

from interp.report.figures import MAX_TICKS, escaped, plotly_figure, ticks
from interp.report.views import HeatMap

NO_VALUE = "#bec3cb"
"""The colour of a cell that does not apply. Zero is nearly white."""


def page_data(view: HeatMap) -> dict[str, Any]:
    """What `scripts/heatmap.js` reads."""
    names = None
    if view.names is not None:
        names = [name for row in view.names for name in row]
    return {
        "z": base64.b64encode(view.values.astype("<f4").tobytes()).decode(),
        "x": view.x,
        "y": view.y,
        "xTitle": view.x_title,
        "yTitle": view.y_title,
        "title": view.value_title,
        "low": _lowest(view),
        "high": view.limit,
        "scale": page_scale(view.signed),
        "names": names,
        "measured": np.flatnonzero(_outlined(view)).tolist(),
        "estimated": view.estimated is not None,
        "key": key_notes(view),
        "texts": view.texts and vars(view.texts),
    }


def page_scale(signed: bool) -> list[tuple[float, tuple[float, ...]]]:
    return [(stop, plotly.colors.unlabel_rgb(colour)) for stop, colour in colour_scale(signed)]


def key_notes(view: HeatMap) -> list[str]:
    """What a picture of the map must say to stand alone, beside its colour scale."""
    notes = []
    if _outlined(view).any():
        notes.append("Outlined cells are measured; the others are estimates.")
    elif view.estimated is not None:
        notes.append("Every cell is an estimate.")
    if np.isnan(view.values).any():
        notes.append("Grey cells have no value.")
    return notes


def to_plotly(view: HeatMap) -> go.Figure:
    is_square = view.values.shape[0] == view.values.shape[1] > 16
    figure = plotly_figure([_trace(view)], view.x_title, view.y_title, 640 if is_square else height(view))
    figure.layout.shapes = [_outline(row, column) for row, column in np.argwhere(_outlined(view)).tolist()]
    figure.update_xaxes(_ticks(view.x), showgrid=False, zeroline=False, autotickangles=[0, -90])
    figure.update_yaxes(_ticks(view.y), showgrid=False, zeroline=False, autorange="reversed")
    if notes := key_notes(view):
        figure.layout.xaxis.title.text += f"<br><sub>{' '.join(notes)}</sub>"
        figure.layout.height += 16
    if np.isnan(view.values).any():
        figure.layout.plot_bgcolor = NO_VALUE
    if view.texts:
        figure.layout.width = max(500, 220 + 76 * len(view.x))
        figure.layout.height = 160 + 32 * len(view.y)
        figure.update_traces(textfont_size=10)
        figure.update_xaxes(ticks(view.x, most=len(view.x)))
    return figure


def height(view: HeatMap) -> int:
    """In pixels."""
    if view.texts:
        return 90 + 29 * len(view.y)
    return int(np.clip(130 + 24 * len(view.y), 210, 560))


def colour_bar(title: str) -> dict[str, Any]:
    return {"title": {"text": escaped(title), "side": "right"}, "thickness": 12, "outlinewidth": 0}


def _ticks(labels: list[str]) -> dict[str, Any]:
    """Where only every few tokens are labelled, each says which it is."""
    if len(labels) > MAX_TICKS and len(set(labels)) < len(labels):
        labels = [f"{label} ({place})" for place, label in enumerate(labels)]
        return ticks(labels, most=MAX_TICKS * 2 // 3)
    return ticks(labels)


def _trace(view: HeatMap) -> go.Heatmap:
    trace = go.Heatmap(
        z=view.values,
        zmin=_lowest(view),
        zmax=view.limit,
        colorscale=colour_scale(view.signed),
        colorbar=colour_bar(view.value_title),
        xgap=int(len(view.x) <= MAX_TICKS),
        ygap=int(len(view.y) <= MAX_TICKS),
        hoverongaps=False,
    )
    if _numbers_fit(view):
        trace.texttemplate = "%{z:.2f}"
    hover = "row %{y}, column %{x}: %{z:.4g}"
    if view.names:
        trace.customdata = [list(map(escaped, row)) for row in view.names]
        hover = "%{customdata}: %{z:.4g}"
    if view.texts:
        lines = zip(view.texts.main, view.texts.minor, strict=True)
        trace.text = [[f"{escaped(a)}<br>{escaped(b)}" for a, b in zip(*row, strict=True)] for row in lines]
        trace.texttemplate = "%{text}"
        trace.customdata = [list(map(escaped, row)) for row in view.texts.described]
        hover = "%{customdata}"
    if view.estimated is not None:
        trace.hovertext = np.where(view.estimated, " (estimate)", "").tolist()
        hover += "%{hovertext}"
    trace.hovertemplate = hover + "<extra></extra>"
    return trace


def _numbers_fit(view: HeatMap) -> bool:
    """Whether each cell can show its value to two decimals."""
    is_small = view.values.size <= 64 and len(view.x) <= 8
    return is_small and view.limit >= 0.05 and not np.isnan(view.values).any()


def _lowest(view: HeatMap) -> float:
    return -view.limit if view.signed else 0


def colour_scale(signed: bool) -> list[tuple[float, str]]:
    colours = plotly.colors.diverging.RdBu if signed else plotly.colors.sequential.Blues
    return [(index / (len(colours) - 1), colour) for index, colour in enumerate(colours)]


def _outlined(view: HeatMap) -> np.ndarray:
    """The measured cells, if there are estimates to tell them from."""
    if view.estimated is None:
        return np.zeros(view.values.shape, dtype=bool)
    return ~view.estimated & ~np.isnan(view.values)


def _outline(row: int, column: int) -> dict[str, Any]:
    corners = {"x0": column - 0.5, "x1": column + 0.5, "y0": row - 0.5, "y1": row + 0.5}
    return {"type": "rect", "line": {"color": "#222", "width": 1}} | corners
