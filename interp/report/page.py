"""One HTML file that needs no network."""

import base64
import os
import re
from collections.abc import Mapping, Sequence
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from interp.errors import InputError
from interp.files import csv_bytes, versions, write_files
from interp.report.markup import TEMPLATES, settings_rows, table_context
from interp.report.views import Attention, Figure, Panel, Section, Table, Text, View
from interp.report.words import visible

_CIRCUITSVIS = "circuitsvis/dist/cdn/iife.js"
TABLE_ROWS = 600
OVERVIEW_CELLS = 12 * 24 * 24
"""circuitsvis draws a cell at a time and takes seconds past this; longer inputs get one heat map at a time."""


class Report:
    """Results on one page: `Report("Findings", heads, flow).save("findings.html")`."""

    def __init__(self, title: str, *results: Section, command: str | None = None) -> None:
        if not isinstance(title, str) or not results or not all(isinstance(result, Section) for result in results):
            raise InputError("a Report takes a title and then one or more results of analyses")
        self.title, self.results, self.command = title, results, command

    def save(self, path: str | os.PathLike[str]) -> Path:
        path = Path(path)
        write_files(path.parent, {path.name: self.html().encode()})
        return path

    def html(self) -> str:
        data: list[Mapping[str, Any]] = []
        sections = [
            {
                "title": result.title,
                "finding": result.finding,
                "views": [_context(view, data) for view in result.views],
                "settings": settings_rows(result.summary),
            }
            for result in self.results
        ]
        return TEMPLATES.get_template("page.html").render(
            title=self.title,
            warnings=dict.fromkeys(warning for result in self.results for warning in result.warnings),
            sections=sections,
            command=self.command,
            versions=", ".join(f"{name} {version}" for name, version in versions().items()),
            style=_asset("page.css"),
            data=to_json_plotly(data, engine="json").replace("<", "\\u003c"),
            scripts=_scripts([view for result in self.results for view in result.views]),
        )

    def _ipython_display_(self) -> None:
        for result in self.results:
            result._ipython_display_()


def _context(view: View, data: list[Mapping[str, Any]]) -> dict[str, Any]:
    """What the template needs of a view. What the script needs is added to `data`."""
    if isinstance(view, Text):
        return {"kind": "text", "text": view.text}
    shared = {"index": len(data), "title": view.title, "caption": view.caption}
    if isinstance(view, Table):
        data.append({"csv": csv_bytes(_as_text(view.frame.head(TABLE_ROWS))).decode()})
        return shared | {"kind": "table", "width": "wide", "table": table_context(view.frame, TABLE_ROWS)}
    if isinstance(view, Attention):
        data.append({"panels": [_panel(panel) for panel in view.panels]})
        return shared | {"kind": "attention", "width": "wide", "height": 300}
    assert isinstance(view, Figure)
    data.append(view.figure.to_dict())
    return shared | {"kind": "figure", "width": _width(view), "height": view.figure.layout.height or 360}


def _as_text(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.map(lambda value: " ".join(map(visible, value)) if isinstance(value, list | tuple) else value)


def _width(view: Figure) -> str:
    columns = len(view.figure.layout.xaxis.tickvals or ())
    small_map = view.figure.data and view.figure.data[0].type == "heatmap" and columns <= 6
    return "third" if small_map else "wide" if columns > 26 and view.figure.data[0].type == "bar" else "half"


def _panel(panel: Panel) -> dict[str, Any]:
    return {
        "example": panel.example,
        "group": panel.group,
        "heads": list(panel.heads),
        "queries": [visible(token) for token in panel.queries],
        "keys": [visible(token) for token in panel.keys],
        "pattern": base64.b64encode(np.rint(panel.pattern.clip(0, 1) * 65535).astype("<u2").tobytes()).decode(),
        "causal": panel.causal,
        "overview": _has_overview(panel),
    }


def _has_overview(panel: Panel) -> bool:
    return not panel.cross and panel.pattern.size <= OVERVIEW_CELLS and len(panel.keys) <= 32


def _scripts(views: Sequence[View]) -> list[str]:
    """Each library once, and only if the page uses it."""
    scripts = [get_plotlyjs()] if any(isinstance(view, Figure | Attention) for view in views) else []
    if any(_has_overview(panel) for view in views if isinstance(view, Attention) for panel in view.panels):
        # Read as a file: the package's own renderers load from a CDN, or call out to see whether they can.
        scripts.append(Path(str(distribution("circuitsvis").locate_file(_CIRCUITSVIS))).read_text("utf-8"))
    return [re.sub(r"<(?=/?script)", r"\\x3c", script, flags=re.IGNORECASE) for script in [*scripts, _asset("page.js")]]


def _asset(name: str) -> str:
    return files("interp.report").joinpath(name).read_text("utf-8")
