"""Views as the page's template and its script need them."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.files import csv_bytes
from interp.report import diagram_layout, heat_maps, shaded
from interp.report.markup import Marked, cell, table_context
from interp.report.views import (
    Attention,
    Diagram,
    HeatMap,
    NeuronGraph,
    Panel,
    Plot,
    Profile,
    Reportable,
    ShadedText,
    Table,
    Text,
    View,
)
from interp.report.words import number, visible, with_interval

OVERVIEW_CELLS = 12 * 24 * 24
"""circuitsvis draws a cell at a time and takes seconds past this; longer inputs get one heat map at a time."""
_OVERVIEW_KEYS = 32


@dataclass
class Contents:
    """Gathers what the script needs while the views are described for the template."""

    table_rows: int
    attention_steps: int
    """An attention weight is stored as a whole number of parts of this."""
    libraries: bool
    """Whether the page may use plotly and circuitsvis."""
    libraries_used: set[str] = field(default_factory=set)
    _script_views: list[Mapping[str, Any]] = field(default_factory=list)
    _pattern_starts: dict[bytes, int] = field(default_factory=dict)
    """Each distinct attention pattern, with the number of weights that come before it."""
    _weight_count: int = 0

    def add(self, view: View) -> dict[str, Any]:
        """Returns what the template needs of the view."""
        layout: dict[str, Any]
        for_script: dict[str, Any]
        match view:
            case Text():
                return {"kind": "text", "text": view.text, "title": view.title}
            case Table():
                shown = _as_text(view.frame.head(self.table_rows))
                for_script = {"csv": csv_bytes(shown).decode()}
                layout = {"kind": "table", "width": "wide", "table": table_context(view.frame, self.table_rows)}
            case Attention():
                for_script = self._attention(view)
                layout = {"kind": "attention", "width": "wide", "height": 300}
            case Diagram():
                for_script = self._diagram(view)
                layout = {"kind": "diagram", "width": "wide", "height": 420}
            case NeuronGraph():
                records = {"nodes": view.nodes.to_dict("records"), "edges": view.edges.to_dict("records")}
                for_script = {"tokens": [visible(token) for token in view.tokens], **records}
                layout = {"kind": "neuron-graph", "width": "wide", "height": 200}
            case HeatMap():
                for_script = heat_maps.page_data(view)
                width = "third" if len(view.x) <= 4 else _width(len(view.x))
                layout = {"kind": "map", "width": "wide" if view.texts else width, "height": heat_maps.height(view)}
            case ShadedText():
                for_script = self._shaded(view)
                layout = {"kind": "shaded", "width": "wide", "height": 60}
            case Plot():
                for_script = self._plot(view.figure)
                width = _width(len(view.figure.layout.xaxis.tickvals or ()))
                layout = {"kind": "figure", "width": width, "height": view.figure.layout.height or 360}
            case _:
                raise TypeError(f"the page cannot draw a {type(view).__name__}")
        index = len(self._script_views)
        self._script_views.append(for_script)
        return {"index": index, "title": view.title, "caption": view.caption} | layout

    def script_data(self, results: Sequence[Reportable]) -> dict[str, Any]:
        """The views that were added, and what the results say of a selected head."""
        profiles = [self._profile(result.title, result.profile) for result in results if result.profile]
        compressed = zlib.compress(b"".join(self._pattern_starts))
        patterns = {"weights": base64.b64encode(compressed).decode(), "unit": self.attention_steps}
        return {"views": self._script_views, "profiles": profiles, "patterns": patterns}

    def _plot(self, figure: go.Figure) -> dict[str, Any]:
        self.libraries_used.add("plotly")
        return dict(figure.to_dict())

    def _shaded(self, view: ShadedText) -> dict[str, Any]:
        """circuitsvis can list several rows' values at the token under the pointer."""
        compare = self.libraries and len(view.labels) > 1
        if compare:
            self.libraries_used.add("circuitsvis")
        return shaded.page_data(view) | {"compare": compare}

    def _attention(self, view: Attention) -> dict[str, Any]:
        panels = [self._panel(panel, overview=self.libraries and _fits_overview(panel)) for panel in view.panels]
        return {"panels": panels, "first": view.first or view.panels[0].heads[0]}

    def _diagram(self, view: Diagram) -> dict[str, Any]:
        curve = self._plot(view.curve) if view.curve and self.libraries else None
        return diagram_layout.page_data(view) | {"curve": curve}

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
        panels = [self._panel(panel, overview=False) for panel in profile.panels]
        return {"title": title, "measure": profile.measure, "rows": rows, "panels": panels}

    def _panel(self, panel: Panel, overview: bool) -> dict[str, Any]:
        if overview:
            self.libraries_used.add("circuitsvis")
        patterns = np.rint(panel.pattern.clip(0, 1) * self.attention_steps).astype("<u2")
        return {
            "example": panel.example,
            "heads": list(panel.heads),
            "queries": [visible(token) for token in panel.queries],
            "keys": [visible(token) for token in panel.keys],
            "starts": [self._store_pattern(pattern) for pattern in patterns],
            "causal": panel.causal,
            "overview": overview,
        }

    def _store_pattern(self, pattern: np.ndarray) -> int:
        """Where it starts. Results on one model and one data set have the same attention, which is stored once."""
        content = pattern.tobytes()
        if content not in self._pattern_starts:
            self._pattern_starts[content] = self._weight_count
            self._weight_count += pattern.size
        return self._pattern_starts[content]


def _fits_overview(panel: Panel) -> bool:
    is_small = panel.pattern.size <= OVERVIEW_CELLS and len(panel.keys) <= _OVERVIEW_KEYS
    return is_small and not panel.cross and len(panel.heads) > 1


def _as_text(frame: pd.DataFrame) -> pd.DataFrame:
    def text(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return " ".join(token.text for token in cell(value).tokens)
        return str(value) if isinstance(value, Marked) else value

    return frame.map(text)


def _width(columns: int) -> str:
    return "wide" if columns > 18 else "half"
