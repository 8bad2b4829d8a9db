"""A whole figure: its marks, within its axes, title, legend and colour key."""

import base64
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import plotly.graph_objects as go

from interp.report.stills.axes import Axis
from interp.report.stills.marks import DASHES, KINDS, Cells, Marks, box
from interp.report.stills.svg import FONT, INK, LINE, label, lines_of, numbers, tag, width_of

_WIDTH = 700
_HEIGHT = 400
_TITLE_ROOM = 24
_KEY_STEPS = 30


def can_draw(figure: go.Figure) -> bool:
    """A user may have added what we do not know."""
    return bool(figure.data) and figure.layout.barmode not in ("stack", "relative") and all(map(_is_known, figure.data))


def still_address(figure: go.Figure) -> str:
    """For the `src` of an image."""
    return "data:image/svg+xml;base64," + base64.b64encode(still(figure).encode()).decode()


def still(figure: go.Figure) -> str:
    """Dark on white."""
    layout = figure.layout
    marks = [KINDS[trace.type](trace, layout) for trace in figure.data if trace.visible in (None, True)]
    width = layout.width or _WIDTH
    heading, top = _heading(layout.title.text, marks, width)
    x, y, turned = _axes(layout, marks, width, top)
    label_room = _label_room(x, turned)
    title_room = LINE * len(lines_of(layout.xaxis.title.text)) + 8
    parts = [
        heading,
        _rules(layout, x, y),
        *(each.draw(x, y) for each in marks),
        *(_shape(shape, x, y) for shape in layout.shapes),
        *(label(note.text, *_place(note, note.x, note.y, x, y)) for note in layout.annotations),
        _labels(x, y, turned),
        label(layout.xaxis.title.text, (x.start + x.end) / 2, y.start + label_room + title_room / 2),
        label(layout.yaxis.title.text, 10, (y.start + y.end) / 2, turned=True),
    ]
    height = math.ceil(y.start + label_room + title_room)
    content = box(0, width, 0, height, fill="#fff") + "".join(parts)
    frame = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
    style = {"font_family": "sans-serif", "font_size": FONT, "fill": INK, "style": "white-space:pre"}
    return tag("svg", content, xmlns="http://www.w3.org/2000/svg", **frame, **style)


def _is_known(trace: Any) -> bool:
    if trace.type not in KINDS or trace.xaxis not in (None, "x") or trace.yaxis not in (None, "y"):
        return False
    try:
        return len(numbers(trace.x)) == len(numbers(trace.y)) or trace.type == "heatmap"
    except (TypeError, ValueError):  # names or dates
        return False


def _heading(title: str | None, marks: Sequence[Marks], width: float) -> tuple[str, float]:
    """The title, the colour keys and the legend, and where they end."""
    parts = [label(title, 8, 14, "start", font_size=14)]
    level = 8.0 + _TITLE_ROOM * bool(title)
    for scale, name in filter(None, (each.key() for each in marks)):
        colours = scale.colours(np.linspace(scale.low, scale.high, _KEY_STEPS))
        start = 60 + width_of(name)
        for step, fill in enumerate(colours):
            parts.append(box(start + 4 * step, start + 4 * step + 5, level, level + 8, fill=fill))
        parts.append(label(name, 8, level + 4, "start"))
        parts.append(label(f"{scale.low:.3g}", start - 4, level + 4, "end"))
        parts.append(label(f"{scale.high:.3g}", start + 6 + 4 * _KEY_STEPS, level + 4, "start"))
        level += LINE + 4
    legend, level = _legend(marks, level, width)
    return "".join(parts) + legend, level + 4


def _legend(marks: Sequence[Marks], level: float, width: float) -> tuple[str, float]:
    named = [each for each in marks if each.trace.name and each.trace.showlegend is not False]
    if not named or marks[0].layout.showlegend is False or isinstance(named[0], Cells):
        return "", level
    parts = []
    left = 8.0
    for each in named:
        room = 38 + width_of(each.trace.name)
        if left > 8 and left + room > width:
            left = 8.0
            level += LINE + 2
        parts.append(each.sample(left + 11, level + 4))
        parts.append(label(each.trace.name, left + 26, level + 4, "start"))
        left += room
    return "".join(parts), level + LINE + 4


def _axes(layout: Any, marks: Sequence[Marks], width: float, top: float) -> tuple[Axis, Axis, bool]:
    """With their places in the picture, and whether the labels along the bottom must be turned to fit."""
    across, up = (np.concatenate(values) for values in zip(*(each.covered() for each in marks), strict=True))
    margin = 0 if any(isinstance(each, Cells) for each in marks) else 0.05
    x = Axis.of(layout.xaxis, across, margin)
    y = Axis.of(layout.yaxis, up, margin)
    left = 28 + max((width_of(text) for _, text in y.labelled), default=0)
    x = replace(x, start=left, end=width - 20)
    y = replace(y, start=top + max(60, (layout.height or _HEIGHT) - 110), end=top)
    widest = max((width_of(text) for _, text in x.labelled), default=0)
    return x, y, (widest + 4) * len(x.labelled) > x.end - x.start


def _label_room(x: Axis, turned: bool) -> float:
    return 6 + (max(width_of(text) for _, text in x.labelled) if turned else LINE)


def _rules(layout: Any, x: Axis, y: Axis) -> str:
    strokes = ""
    if layout.xaxis.showgrid is not False:
        strokes += "".join(f"M{x(value):.1f} {y.end:.1f}V{y.start:.1f}" for value, _ in x.labelled)
    if layout.yaxis.showgrid is not False:
        strokes += "".join(f"M{x.start:.1f} {y(value):.1f}H{x.end:.1f}" for value, _ in y.labelled)
    return tag("path", d=strokes, stroke="#e4e4e4")


def _labels(x: Axis, y: Axis, turned: bool) -> str:
    parts = [label(text, x.start - 4, float(y(value)), "end") for value, text in _spaced(y)]
    for value, text in _spaced(x):
        if turned:
            parts.append(label(text, float(x(value)), y.start + 4, "end", turned=True))
        else:
            parts.append(label(text, float(x(value)), y.start + 10))
    return "".join(parts)


def _spaced(axis: Axis) -> list[tuple[float, str]]:
    """Every label, or every few, so that none overprints the next."""
    return axis.labelled[:: max(1, math.ceil(len(axis.labelled) * (FONT - 1) / abs(axis.end - axis.start)))]


def _shape(shape: Any, x: Axis, y: Axis) -> str:
    if shape.type not in ("rect", "line"):
        return ""
    x0, y0 = _place(shape, shape.x0, shape.y0, x, y)
    x1, y1 = _place(shape, shape.x1, shape.y1, x, y)
    stroke = {"stroke": shape.line.color or INK, "stroke_dasharray": DASHES.get(shape.line.dash)}
    if shape.type == "line":
        return tag("line", x1=x0, y1=y0, x2=x1, y2=y1, **stroke)
    return box(x0, x1, y0, y1, fill=shape.fillcolor or "none", stroke_width=shape.line.width, **stroke)


def _place(owner: Any, across: float, up: float, x: Axis, y: Axis) -> tuple[float, float]:
    """A shape's or a note's coordinates are values, or else shares of the plot."""

    def along(axis: Axis, value: float, reference: str | None) -> float:
        if reference in (None, "x", "y"):
            return float(axis(value))
        return float(axis.start + value * (axis.end - axis.start))

    return along(x, across, owner.xref), along(y, up, owner.yref)
