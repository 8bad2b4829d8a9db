"""The few kinds of figure. Labels may be users' text, and plotly reads them as HTML, so they are `escaped` for it."""

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import ArrayLike

from interp.report.views import HeatMap, Plot
from interp.report.words import visible

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c8c8c")
"""Okabe and Ito's, which people with any common colour blindness can tell apart."""
MAX_TICKS = 48

_DASHES = ("solid", "dash", "dot", "dashdot")
_LONGEST_BAR_LABEL = 32
_POINTS_NAMED = 8


def heatmap(
    title: str,
    values: ArrayLike,
    *,
    x: Sequence[object],
    y: Sequence[object],
    x_title: str,
    y_title: str,
    value_title: str,
    limit: float | None = None,
    signed: bool = True,
    caption: str = "",
    names: Sequence[Sequence[str]] | None = None,
    estimated: ArrayLike = False,
) -> HeatMap:
    """A `HeatMap` of any array and labels. Unless a `limit` is given, the scale ends at the largest value."""
    cells = np.array(np.asarray(values), dtype=np.float32)
    largest = float(np.nanmax(np.abs(cells), initial=0))
    is_estimate = np.broadcast_to(np.asarray(estimated, dtype=bool), cells.shape)
    if is_estimate.any():
        caption = f"{caption} Outlined cells were measured. The others are estimates from the gradient.".strip()
    return HeatMap(
        title=title,
        caption=caption,
        values=cells,
        x=list(map(str, x)),
        y=list(map(str, y)),
        x_title=x_title,
        y_title=y_title,
        value_title=value_title,
        limit=float(limit or largest or 1.0),
        signed=signed,
        names=None if names is None else [list(row) for row in names],
        estimated=is_estimate if is_estimate.any() else None,
    )


def lines(
    title: str,
    table: pd.DataFrame,
    *,
    x: str,
    y: str,
    by: str | None = None,
    log_x: bool = False,
    log_y: bool = False,
    caption: str = "",
) -> Plot:
    """A line for each value of `by`, in a band from `low` to `high` if the table has them. Columns name the axes.

    If `x` holds text, its labels stand in the order of the table.
    """
    places = {} if pd.api.types.is_numeric_dtype(table[x]) else _places(table[x])
    traces = []
    for index, (name, rows) in enumerate(_series(table, by)):
        colour = COLOURS[index % len(COLOURS)]
        dash = _DASHES[index // len(COLOURS) % len(_DASHES)]
        legend = {"legendgroup": str(index), "name": escaped(name)}
        across = (rows[x].map(places) if places else rows[x]).to_numpy(float)
        if _has_intervals(rows):
            traces.append(_band(across, rows, colour).update(legend))
        line = go.Scatter(
            x=across,
            y=rows[y].to_numpy(float),
            mode="lines+markers" if len(rows) <= 40 else "lines",
            line={"color": colour, "dash": dash},
            showlegend=bool(by),
            customdata=list(map(escaped, rows[x])) if places else None,
            **legend,
        )
        traces.append(line)
    figure = plotly_figure(traces, x, y)
    if places:
        figure.update_xaxes(ticks(list(places)), zeroline=False)
    figure.update_xaxes(type="log" if log_x else "linear")
    figure.update_yaxes(type="log" if log_y else "linear", exponentformat="e")
    return Plot(title, figure, caption=caption)


def bars(
    title: str,
    table: pd.DataFrame,
    *,
    x: str,
    y: str,
    by: str | None = None,
    y_title: str | None = None,
    caption: str = "",
) -> Plot:
    """A bar for each label in `x`, side by side for the values of `by`, with error bars from `low` to `high`."""
    places = _places(table[x])
    traces = []
    for index, (name, rows) in enumerate(_series(table, by)):
        heights = rows[y].to_numpy(float)
        bar = go.Bar(
            x=[places[label] for label in rows[x]],
            y=heights,
            error_y=_error_bars(heights, rows) if _has_intervals(rows) else None,
            name=escaped(name),
            marker_color=COLOURS[index % len(COLOURS)],
            showlegend=bool(by),
            customdata=list(map(escaped, rows[x])),
            hovertemplate="%{customdata}: %{y:.4g}",
        )
        traces.append(bar)
    figure = plotly_figure(traces, x, y_title or y)
    labels = [_shortened(str(label)) for label in places]
    figure.update_xaxes(ticks(labels, most=200), showgrid=False, zeroline=False)
    return Plot(title, figure, caption=caption)


def scatter(title: str, table: pd.DataFrame, *, x: str, y: str, label: str, caption: str = "") -> Plot:
    """Two measures of the same things, around the line on which they agree. The points furthest out are named."""
    across = table[x].to_numpy(float)
    up = table[y].to_numpy(float)
    names = [escaped(name) for name in table[label]]
    span = [min(across.min(), up.min()), max(across.max(), up.max())]
    named = _points_to_name(across, up, span[1] - span[0])
    agreement = go.Scatter(x=span, y=span, mode="lines", line={"color": "#999", "dash": "dot"}, hoverinfo="skip")
    points = go.Scatter(
        x=across,
        y=up,
        mode="markers+text",
        marker_color=COLOURS[0],
        text=[name if index in named else "" for index, name in enumerate(names)],
        textposition="top center",
        customdata=names,
        hovertemplate="%{customdata}: %{x:.4g}, %{y:.4g}<extra></extra>",
        cliponaxis=False,
    )
    figure = plotly_figure([agreement, points], x, y)
    figure.update_layout(showlegend=False)
    return Plot(title, figure, caption=caption)


def token_labels(tokens: Sequence[str]) -> list[str]:
    return [visible(token) for token in tokens]


def plotly_figure(traces: Sequence[Any], x_title: str, y_title: str, height: int = 360) -> go.Figure:
    layout = {
        "template": "none",
        "height": height,
        "margin": {"l": 50, "r": 16, "t": 16, "b": 44},
        "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom"},
        "xaxis": {"title": {"text": escaped(x_title), "standoff": 8}, "automargin": True},
        "yaxis": {"title": {"text": escaped(y_title), "standoff": 8}, "automargin": True},
    }
    return go.Figure(list(traces), layout)


def ticks(labels: Sequence[object], most: int = MAX_TICKS) -> dict[str, Any]:
    """Whole-number coordinates with text on them: plotly would merge repeated labels into one column."""
    step = max(1, math.ceil(len(labels) / most))
    places = list(range(0, len(labels), step))
    texts = [escaped(labels[place]) for place in places]
    return {"tickmode": "array", "tickvals": places, "ticktext": texts, "ticklabeloverflow": "allow"}


def escaped(text: object) -> str:
    return html.escape(str(text), quote=False)


def _series(table: pd.DataFrame, by: str | None) -> Iterable[tuple[object, pd.DataFrame]]:
    return table.groupby(by, sort=False) if by else [("", table)]


def _places(labels: Iterable[object]) -> dict[object, int]:
    """Where each label stands on an axis."""
    return {label: place for place, label in enumerate(dict.fromkeys(labels))}


def _has_intervals(rows: pd.DataFrame) -> bool:
    return "low" in rows and rows.low.notna().all()


def _band(across: np.ndarray, rows: pd.DataFrame, colour: str) -> go.Scatter:
    return go.Scatter(
        x=np.r_[across, across[::-1]],
        y=np.r_[rows.low, rows.high[::-1]],
        mode="none",
        fill="toself",
        fillcolor=colour,
        opacity=0.18,
        hoverinfo="skip",
        showlegend=False,
    )


def _error_bars(heights: np.ndarray, rows: pd.DataFrame) -> dict[str, Any]:
    above = rows.high.to_numpy(float) - heights
    below = heights - rows.low.to_numpy(float)
    return {"array": above, "arrayminus": below, "thickness": 1, "width": 2, "color": "#888"}


def _shortened(label: str) -> str:
    """Plotly leaves out a label that is too long to fit, such as a large group's. Hovering gives it whole."""
    if len(label) <= _LONGEST_BAR_LABEL:
        return label
    return f"{label[: _LONGEST_BAR_LABEL - 1]}\u2026"


def _points_to_name(across: np.ndarray, up: np.ndarray, extent: float) -> list[int]:
    """Those furthest out, but for any whose name would overprint another."""
    named: list[int] = []
    for index in np.argsort(-np.hypot(across, up))[:_POINTS_NAMED]:
        clear_beside = abs(across[named] - across[index]) > 0.25 * extent
        clear_above = abs(up[named] - up[index]) > 0.06 * extent
        if (clear_beside | clear_above).all():
            named.append(index)
    return named
