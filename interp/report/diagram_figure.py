"""A circuit's diagram, at the chosen size, as a plotly figure."""

import re
from collections.abc import Sequence

import numpy as np
import plotly.graph_objects as go

from interp.report import diagram_layout
from interp.report.diagram_layout import EDGES_AT_FIRST, NODE_HEIGHT, Layout
from interp.report.figures import escaped
from interp.report.views import Diagram

_LINE_HEIGHT = 17
_ALONG = np.linspace(0, 1, 7)
_INK = "#1c2430"


def to_plotly(view: Diagram) -> go.Figure:
    step = view.steps[view.chosen]
    links = [view.links[edge] for edge in step["links"][:EDGES_AT_FIRST]]
    placed = diagram_layout.layout(view.layers, links)
    style = diagram_layout.style(view, view.chosen)

    by_look: dict[tuple[bool, float, str], list[tuple[float | None, float | None]]] = {}
    for link in links:
        line = style.line(link)
        points = by_look.setdefault((not line["dashed"], line["width"], line["colour"]), [])
        points += [*_curved(placed.route(link)), (None, None)]
    traces = [_trace(points, colour, width, not solid) for (solid, width, colour), points in sorted(by_look.items())]

    heading = style.heading
    if len(links) < step["count"]:
        heading += f"; the top {len(links)} are drawn"
    words = [_words(8, placed.height + _LINE_HEIGHT, heading)]
    height = placed.height + 2 * _LINE_HEIGHT
    for place, entry in enumerate(style.key):
        left = 8 + 150 * place
        traces.append(_trace([(left, height), (left + 24, height)], entry["colour"], entry["width"], entry["dashed"]))
        words.append(_words(left + 30, height, entry["text"]))
    for text in style.note.splitlines():
        height += _LINE_HEIGHT
        words.append(_words(8, height, text))
    height += _LINE_HEIGHT

    words += [_words(*placed.centre(name), name) | {"xanchor": "center"} for name in placed.nodes]
    layout = {
        "template": "none",
        "width": placed.width + 16,
        "height": height + 16,
        "margin": dict.fromkeys("lrtb", 8),
        "showlegend": False,
        "xaxis": {"visible": False, "range": [0, placed.width]},
        "yaxis": {"visible": False, "range": [height, 0]},
        "shapes": [_box(placed, name) for name in placed.nodes],
        "annotations": words,
    }
    return go.Figure(traces, layout)


def _curved(route: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Each turn is the page's cubic curve, which leaves and arrives upright."""
    across = 3 * _ALONG**2 - 2 * _ALONG**3
    up = 1.5 * _ALONG * (1 - _ALONG) + _ALONG**3
    points: list[tuple[float, float]] = []
    for (x0, y0), (x1, y1) in zip(route[::2], route[1::2], strict=True):
        points += zip((x0 + (x1 - x0) * across).round(1), (y0 + (y1 - y0) * up).round(1), strict=True)
    return points


def _trace(points: Sequence[tuple[float | None, float | None]], colour: str, width: float, dashed: bool) -> go.Scatter:
    x, y = np.array(points, dtype=np.float32).T
    line = {"color": colour, "width": width, "dash": "dot" if dashed else "solid"}
    return go.Scatter(x=x, y=y, mode="lines", line=line, hoverinfo="skip")


def _box(placed: Layout, name: str) -> dict[str, object]:
    x, y = placed.centre(name)
    return {
        "type": "rect",
        "x0": x - placed.node_width / 2,
        "x1": x + placed.node_width / 2,
        "y0": y - NODE_HEIGHT / 2,
        "y1": y + NODE_HEIGHT / 2,
        "fillcolor": "#fff" if re.search(r"H\d+$", name) else "#dfe3e9",
        "line": {"color": "#5b6675", "width": 1},
        "opacity": 1,
    }


def _words(x: float, y: float, text: str) -> dict[str, object]:
    font = {"size": 11, "color": _INK}
    return {"x": x, "y": y, "text": escaped(text), "showarrow": False, "xanchor": "left", "font": font}
