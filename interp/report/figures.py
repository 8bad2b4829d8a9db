"""The few kinds of figure. Labels may be users' text; plotly reads them as HTML, so all are escaped here."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import ArrayLike

from interp.report.views import Figure
from interp.report.words import visible

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c8c8c")
"""Okabe and Ito's, which people with any common colour blindness can tell apart."""

_DASHES = ("solid", "dash", "dot", "dashdot")
_MAX_TICKS = 48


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
) -> Figure:
    """`values[y, x]`, the first row on top. Signed values get a scale centred on zero: blue above, red below.

    `names` says which component each cell is, so that a click can select it. If some are `estimated`, the others are
    outlined.
    """
    z = np.asarray(values, dtype=np.float32)
    limit = limit or float(np.nanmax(np.abs(z), initial=0)) or 1.0
    trace = go.Heatmap(
        z=z,
        zmin=-limit if signed else 0,
        zmax=limit,
        colorscale="RdBu" if signed else "Blues",
        colorbar={"title": {"text": _escaped(value_title), "side": "right"}, "thickness": 12, "outlinewidth": 0},
        xgap=int(len(x) <= _MAX_TICKS),
        ygap=int(len(y) <= _MAX_TICKS),
        texttemplate="%{z:.2f}" if z.size <= 64 and len(x) <= 8 and limit >= 0.05 and not np.isnan(z).any() else None,
        customdata=names,
        hovertemplate=("%{customdata}" if names else "row %{y}, column %{x}") + ": %{z:.4g}<extra></extra>",
        hoverongaps=False,
    )
    figure = _figure([trace], x_title, y_title, height=int(np.clip(130 + 24 * len(y), 210, 560)))
    if (rough := np.broadcast_to(estimated, z.shape)).any():
        notes, hover = np.where(rough, " (estimate)", "").tolist(), trace.hovertemplate.replace("<", "%{hovertext}<", 1)
        figure.update_traces(hovertext=notes, hovertemplate=hover)
        box = {"type": "rect", "line": {"color": "#222", "width": 1}}
        cells = np.argwhere(~rough & ~np.isnan(z)).tolist()
        figure.layout.shapes = [box | {"x0": c - 0.5, "x1": c + 0.5, "y0": r - 0.5, "y1": r + 0.5} for r, c in cells]
        caption = f"{caption} Outlined cells were measured. The others are estimates from the gradient.".strip()
    figure.layout.meta = {"x": list(map(_escaped, x)), "y": list(map(_escaped, y))}  # every label, for the page
    figure.update_xaxes(_ticks(x), showgrid=False, zeroline=False)
    figure.update_yaxes(_ticks(y), showgrid=False, zeroline=False, autorange="reversed")
    return Figure(title, figure, caption)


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
) -> Figure:
    """A line for each value of `by`, in a band from `low` to `high` if the table has them. Columns name the axes.

    If `x` holds text, its labels stand in the order of the table.
    """
    places = None if pd.api.types.is_numeric_dtype(table[x]) else {v: n for n, v in enumerate(dict.fromkeys(table[x]))}
    traces = []
    for index, (name, rows) in enumerate(table.groupby(by, sort=False) if by else [("", table)]):
        colour, across = COLOURS[index % len(COLOURS)], (rows[x].map(places) if places else rows[x]).to_numpy(float)
        shared = {"legendgroup": str(index), "name": _escaped(name)}
        if "low" in rows and rows.low.notna().all():
            outline = {"x": np.r_[across, across[::-1]], "y": np.r_[rows.low, rows.high[::-1]], "mode": "none"}
            band = {"fill": "toself", "fillcolor": colour, "opacity": 0.18, "hoverinfo": "skip", "showlegend": False}
            traces.append(go.Scatter(**outline, **band, **shared))
        line = {"color": colour, "dash": _DASHES[index // len(COLOURS) % len(_DASHES)]}
        mode = "lines+markers" if len(rows) <= 40 else "lines"
        curve = go.Scatter(x=across, y=rows[y].to_numpy(float), mode=mode, line=line, showlegend=bool(by), **shared)
        traces.append(curve.update(customdata=list(map(_escaped, rows[x])) if places else None))
    figure = _figure(traces, x, y)
    figure.update_xaxes(_ticks(list(places)) | {"zeroline": False} if places else {}, type="log" if log_x else "linear")
    figure.update_yaxes(type="log" if log_y else "linear", exponentformat="e")
    return Figure(title, figure, caption)


def bars(
    title: str,
    table: pd.DataFrame,
    *,
    x: str,
    y: str,
    by: str | None = None,
    y_title: str | None = None,
    caption: str = "",
) -> Figure:
    """A bar for each label in `x`, side by side for the values of `by`, with error bars from `low` to `high`."""
    places = {label: place for place, label in enumerate(dict.fromkeys(table[x]))}
    traces = []
    for index, (name, rows) in enumerate(table.groupby(by, sort=False) if by else [("", table)]):
        heights, errors = rows[y].to_numpy(float), None
        if "low" in rows and rows.low.notna().all():
            above, below = rows.high.to_numpy(float) - heights, heights - rows.low.to_numpy(float)
            errors = {"array": above, "arrayminus": below, "thickness": 1, "width": 2, "color": "#888"}
        colour = COLOURS[index % len(COLOURS)]
        across = [places[label] for label in rows[x]]
        bar = go.Bar(x=across, y=heights, error_y=errors, name=_escaped(name), marker_color=colour, showlegend=bool(by))
        traces.append(bar.update(customdata=list(map(_escaped, rows[x])), hovertemplate="%{customdata}: %{y:.4g}"))
    figure = _figure(traces, x, y_title or y)
    # Plotly leaves out a label that is too long to fit, such as a large group's. Hovering gives it whole.
    ticks = [text if len(text := str(label)) <= 32 else f"{text[:31]}\u2026" for label in places]
    figure.update_xaxes(_ticks(ticks, most=200), showgrid=False, zeroline=False)
    return Figure(title, figure, caption)


def scatter(title: str, table: pd.DataFrame, *, x: str, y: str, label: str, caption: str = "") -> Figure:
    """Two measures of the same things, around the line on which they agree. The points furthest out are named."""
    across, up, names = table[x].to_numpy(float), table[y].to_numpy(float), [_escaped(name) for name in table[label]]
    span, named = [min(across.min(), up.min()), max(across.max(), up.max())], list[int]()
    for index in np.argsort(-np.hypot(across, up))[:8]:  # a name is left out if it would overprint another
        apart = np.maximum(abs(across[named] - across[index]) / 0.25, abs(up[named] - up[index]) / 0.06)
        named += [index] * bool((apart > span[1] - span[0]).all())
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
    return Figure(title, _figure([agreement, points], x, y).update_layout(showlegend=False), caption)


def token_labels(tokens: Sequence[str]) -> list[str]:
    return [visible(token) for token in tokens]


def _figure(traces: Sequence[Any], x_title: str, y_title: str, height: int = 360) -> go.Figure:
    layout = {
        "template": "none",
        "height": height,
        "margin": {"l": 50, "r": 16, "t": 16, "b": 44},
        "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom"},
        "xaxis": {"title": {"text": _escaped(x_title), "standoff": 8}, "automargin": True},
        "yaxis": {"title": {"text": _escaped(y_title), "standoff": 8}, "automargin": True},
    }
    return go.Figure(list(traces), layout)


def _ticks(labels: Sequence[object], most: int = _MAX_TICKS) -> dict[str, Any]:
    """Whole-number coordinates with text on them: plotly would merge repeated labels into one column."""
    places = list(range(0, len(labels), -(-len(labels) // most) or 1))
    texts = [_escaped(labels[place]) for place in places]
    return {"tickmode": "array", "tickvals": places, "ticktext": texts, "ticklabeloverflow": "allow"}


def _escaped(text: object) -> str:
    return html.escape(str(text), quote=False)
