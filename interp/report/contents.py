"""Views as the page's template and its script need them."""

import base64
import html
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import plotly.colors
import plotly.graph_objects as go

from interp.files import csv_bytes
from interp.report.markup import cell, table_context
from interp.report.views import Attention, Diagram, Figure, Panel, Profile, Reportable, Table, Text, View
from interp.report.words import number, visible, with_interval

OVERVIEW_CELLS = 12 * 24 * 24
"""circuitsvis draws a cell at a time and takes seconds past this; longer inputs get one heat map at a time."""


@dataclass
class Contents:
    """Gathers what the script needs while the views are described for the template."""

    table_rows: int
    attention_steps: int
    """An attention weight is stored as a whole number of parts of this."""
    libraries: bool
    """Whether the page may use plotly and circuitsvis."""
    views: list[Mapping[str, Any]] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    _starts: dict[bytes, int] = field(default_factory=dict)
    _weights: int = 0

    def view(self, view: View) -> dict[str, Any]:
        if isinstance(view, Text):
            return {"kind": "text", "text": view.text}
        assert isinstance(view, Table | Attention | Diagram | Figure)
        shared: dict[str, Any] = {"index": len(self.views), "title": view.title, "caption": view.caption}
        if isinstance(view, Table):
            self.views.append({"csv": csv_bytes(_as_text(view.frame.head(self.table_rows))).decode()})
            return shared | {"kind": "table", "width": "wide", "table": table_context(view.frame, self.table_rows)}
        if isinstance(view, Attention):
            panels = [self._panel(panel, self.libraries) for panel in view.panels]
            self.views.append({"panels": panels, "first": view.first or view.panels[0].heads[0]})
            return shared | {"kind": "attention", "width": "wide", "height": 300}
        if isinstance(view, Diagram):
            curve = self._plot(view.curve) if view.curve and self.libraries else None
            drawn = {name: getattr(view, name) for name in ("layers", "links", "steps", "chosen")}
            self.views.append({**drawn, "curve": curve})
            return shared | {"kind": "diagram", "width": "wide", "height": 420}
        self.views.append(_map(view.figure) if is_map(view) else self._plot(view.figure))
        kind, height = "map" if is_map(view) else "figure", view.figure.layout.height or 360
        return shared | {"kind": kind, "width": _width(view), "height": height}

    def data(self, results: Sequence[Reportable]) -> dict[str, Any]:
        profiles = [self._profile(result.title, result.profile) for result in results if result.profile]
        weights = base64.b64encode(zlib.compress(b"".join(self._starts))).decode()
        return {
            "views": self.views,
            "profiles": profiles,
            "patterns": {"weights": weights, "unit": self.attention_steps},
        }

    def _plot(self, figure: go.Figure) -> dict[str, Any]:
        self.used.add("plotly")
        return dict(figure.to_dict())

    def _profile(self, title: str, profile: Profile) -> dict[str, Any]:
        rows = [
            {
                "component": row.component,
                "position": getattr(row, "position", None),
                "effect": with_interval(row.effect, row.low, row.high),
                "examples": [(text, number(value, 3)) for text, value in profile.examples.get(row.component, ())],
                "least": [(text, number(value, 3)) for text, value in profile.least.get(row.component, ())],
            }
            for row in profile.effects.itertuples()
        ]
        panels = [self._panel(panel, False) for panel in profile.panels]
        return {"title": title, "measure": profile.measure, "rows": rows, "panels": panels}

    def _panel(self, panel: Panel, may_overview: bool) -> dict[str, Any]:
        """Results on one model and one data set have the same attention, which is stored once."""
        starts = []
        for pattern in np.rint(panel.pattern.clip(0, 1) * self.attention_steps).astype("<u2"):
            if (stored := pattern.tobytes()) not in self._starts:
                self._starts[stored], self._weights = self._weights, self._weights + pattern.size
            starts.append(self._starts[stored])
        short = not panel.cross and panel.pattern.size <= OVERVIEW_CELLS and len(panel.keys) <= 32
        if overview := may_overview and short and len(panel.heads) > 1:
            self.used.add("circuitsvis")
        return {
            "example": panel.example,
            "heads": list(panel.heads),
            "queries": [visible(token) for token in panel.queries],
            "keys": [visible(token) for token in panel.keys],
            "starts": starts,
            "causal": panel.causal,
            "overview": overview,
        }


def is_map(view: View) -> bool:
    return isinstance(view, Figure) and bool(view.figure.data) and view.figure.data[0].type == "heatmap"


def _map(figure: go.Figure) -> dict[str, Any]:
    """What `figures.heatmap` made, for the page's own drawing."""
    trace, layout = figure.data[0], figure.layout
    z = np.asarray(trace.z, dtype="<f4")

    def labels(axis: str, count: int) -> list[str]:
        ticks = dict(zip(layout[f"{axis}axis"].tickvals, layout[f"{axis}axis"].ticktext, strict=True))
        every = layout.meta[axis] if layout.meta else [ticks.get(place, "") for place in range(count)]
        return list(map(html.unescape, every))

    return {
        "z": base64.b64encode(z.tobytes()).decode(),
        "x": labels("x", z.shape[1]),
        "y": labels("y", z.shape[0]),
        "xTitle": html.unescape(layout.xaxis.title.text),
        "yTitle": html.unescape(layout.yaxis.title.text),
        "title": html.unescape(trace.colorbar.title.text),
        "low": trace.zmin,
        "high": trace.zmax,
        "scale": [(stop, plotly.colors.unlabel_rgb(colour)) for stop, colour in trace.colorscale],
        "names": None if trace.customdata is None else [name for row in trace.customdata for name in row],
        "measured": [round(box.y0 + 0.5) * z.shape[1] + round(box.x0 + 0.5) for box in layout.shapes],
    }


def _as_text(frame: pd.DataFrame) -> pd.DataFrame:
    def text(value: Any) -> Any:
        return " ".join(token.text for token in cell(value).tokens) if isinstance(value, list | tuple) else value

    return frame.map(text)


def _width(view: Figure) -> str:
    columns = len(view.figure.layout.xaxis.tickvals or ())
    return "third" if is_map(view) and columns <= 4 else "wide" if columns > 18 else "half"
