"""Running text in which each token is shaded by a number."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from numpy.typing import ArrayLike

from interp.errors import require_choice
from interp.report.figures import escaped, plotly_figure
from interp.report.heat_maps import colour_bar, colour_scale, page_scale
from interp.report.stills.svg import columns_of
from interp.report.views import ShadedText
from interp.report.words import visible

_LINE_LETTERS = 76
_LINE_PIXELS = 22


def shaded_text(
    title: str,
    tokens: Sequence[str],
    values: ArrayLike,
    *,
    value_title: str,
    caption: str = "",
    labels: Sequence[str] = ("",),
    limits: ArrayLike | None = None,
    signed: bool = True,
    notes: Sequence[str] | None = None,
    names: Sequence[str] | None = None,
    marks: Sequence[int] | None = None,
) -> ShadedText:
    """From a value for each token, or several rows of them. By default, a row's scale ends at its largest value."""
    rows = np.atleast_2d(np.array(values, dtype=np.float32))
    ends = np.nanmax(np.abs(rows), axis=1, initial=0) if limits is None else np.broadcast_to(limits, len(rows))
    return ShadedText(
        title=title,
        caption=caption,
        tokens=list(tokens),
        values=rows,
        value_title=value_title,
        labels=list(labels),
        limits=[float(end) or 1.0 for end in ends],
        signed=signed,
        notes=None if notes is None else list(notes),
        names=None if names is None else list(names),
        marks=None if marks is None else list(map(int, marks)),
    )


def page_data(view: ShadedText) -> dict[str, Any]:
    """What `scripts/shaded.js` reads. Spaces stay spaces, so that the tokens read as text."""
    return {
        "tokens": _readable(view.tokens),
        "values": base64.b64encode(view.values.astype("<f4").tobytes()).decode(),
        "title": view.value_title,
        "labels": view.labels,
        "limits": view.limits,
        "signed": view.signed,
        "scale": page_scale(view.signed),
        "notes": view.notes,
        "names": view.names,
        "marks": view.marks,
    }


def row_number(view: ShadedText, row: str | int) -> int:
    """Of the row with this label or number, or else the first of this component."""
    if view.names and row in view.names and row not in view.labels:
        return view.names.index(str(row))
    if isinstance(row, int) and 0 <= row < len(view.labels):
        return row
    require_choice("row", row, view.labels)
    return view.labels.index(str(row))


def to_plotly(view: ShadedText, row: int = 0) -> go.Figure:
    """Each token is a bar under its text, in a font of fixed width."""
    tokens = _readable(view.tokens)
    widths = np.array([max(1, columns_of(token)) for token in tokens])
    starts, lines = _flowed(tokens, widths)
    values = view.values[row]
    limit = view.limits[row]
    lowest = -limit if view.signed else 0
    scale = {"colorscale": colour_scale(view.signed), "cmin": lowest, "cmax": limit, "showscale": True}
    known = ~np.isnan(values)
    bars = go.Bar(
        x=widths[known] - 0.1,
        y=lines[known],
        base=starts[known],
        orientation="h",
        width=0.88,
        marker={"color": values[known], "colorbar": colour_bar(view.value_title), **scale},
        hovertemplate="%{marker.color:.4g}<extra></extra>",
    )
    inks = np.where(np.abs(values) > 0.62 * limit, "#fff", np.where(known, "#000", "#777"))
    texts = go.Scatter(
        x=starts + widths / 2,
        y=lines,
        mode="text",
        text=[escaped(token.replace(" ", "\xa0")) for token in tokens],
        textfont={"family": "monospace", "size": 12, "color": inks.tolist()},
        hoverinfo="skip",
    )
    line_count = max(int(lines[-1]) + 1, 7)  # or the colour bar's title would not fit
    figure = plotly_figure([bars, texts], view.labels[row], "", 60 + _LINE_PIXELS * line_count)
    hidden = {"showticklabels": False, "showgrid": False, "zeroline": False}
    figure.update_xaxes(hidden, range=[0, _LINE_LETTERS])
    figure.update_yaxes(hidden, range=[line_count - 0.5, -0.5])
    figure.update_layout(width=700, showlegend=False, margin_l=16)
    if view.marks and view.marks[row] >= 0:
        mark = view.marks[row]
        across = {"x0": int(starts[mark]), "x1": int(starts[mark] + widths[mark])}
        down = {"y0": lines[mark] - 0.46, "y1": lines[mark] + 0.46}
        figure.add_shape(type="rect", line={"color": "#e69f00", "width": 2}, **across, **down)
    return figure


def _readable(tokens: Sequence[str]) -> list[str]:
    return [" ".join(map(visible, token.split(" "))) for token in tokens]


def _flowed(tokens: Sequence[str], widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's first place on its line, and that line."""
    starts = []
    lines = []
    place = 0
    line = 0
    for token, width in zip(tokens, widths, strict=True):
        if place and place + width > _LINE_LETTERS:
            place = 0
            line += 1
        starts.append(place)
        lines.append(line)
        place = _LINE_LETTERS if token.endswith(visible("\n")) else place + width
    return np.array(starts), np.array(lines)
