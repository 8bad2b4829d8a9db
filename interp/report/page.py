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
from interp.files import csv_bytes, versions
from interp.ledger import save_file
from interp.report.markup import TEMPLATES, cell, settings_rows, table_context
from interp.report.views import Attention, Diagram, Displayed, Figure, Panel, Table, Text, View
from interp.report.words import number, visible, with_interval

_SCRIPTS = ("base", "plots", "attention", "tables", "diagram", "inspector", "page")
"""They share one scope, in this order."""
_CIRCUITSVIS = "circuitsvis/dist/cdn/iife.js"
TABLE_ROWS = 600
OVERVIEW_CELLS = 12 * 24 * 24
"""circuitsvis draws a cell at a time and takes seconds past this; longer inputs get one heat map at a time."""


class Report:
    """Results on one page: `Report("Findings", heads, flow).save("findings.html")`."""

    def __init__(self, title: str, *results: Displayed, command: str | None = None) -> None:
        if not isinstance(title, str) or not results or not all(isinstance(result, Displayed) for result in results):
            raise InputError("a Report takes a title and then one or more results of analyses")
        self.title, self.results, self.command = title, results, command

    def save(self, path: str | os.PathLike[str]) -> Path:
        """A file that is there is replaced only if it is a report, as Headwise wrote it."""
        return save_file(path, self.html().encode(), is_report)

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
            data=to_json_plotly({"views": data, "profiles": _profiles(self.results)}).replace("<", "\\u003c"),
            scripts=_scripts(self.results),
        )

    def _ipython_display_(self) -> None:
        for result in self.results:
            result._ipython_display_()


def is_report(path: Path) -> bool:
    content = path.read_bytes()
    return b"<p>Made with Headwise (python " in content and content.rstrip().endswith(b"</body>\n</html>")


def _context(view: View, data: list[Mapping[str, Any]]) -> dict[str, Any]:
    """What the template needs of a view. What the script needs is added to `data`."""
    if isinstance(view, Text):
        return {"kind": "text", "text": view.text}
    assert isinstance(view, Table | Attention | Diagram | Figure)
    shared: dict[str, Any] = {"index": len(data), "title": view.title, "caption": view.caption}
    if isinstance(view, Table):
        data.append({"csv": csv_bytes(_as_text(view.frame.head(TABLE_ROWS))).decode()})
        return shared | {"kind": "table", "width": "wide", "table": table_context(view.frame, TABLE_ROWS)}
    if isinstance(view, Attention):
        data.append({"panels": [_panel(panel) for panel in view.panels]})
        return shared | {"kind": "attention", "width": "wide", "height": 300}
    if isinstance(view, Diagram):
        drawn = {name: getattr(view, name) for name in ("layers", "links", "steps", "chosen")}
        data.append({**drawn, "curve": view.curve and view.curve.to_dict()})
        return shared | {"kind": "diagram", "width": "wide", "height": 420}
    data.append(view.figure.to_dict())
    return shared | {"kind": "figure", "width": _width(view), "height": view.figure.layout.height or 360}


def _profiles(results: Sequence[Displayed]) -> list[dict[str, Any]]:
    """Results on one model and one data set have the same attention, which is stored once."""
    found, stored = [], set[tuple[str, str, bytes]]()
    for result in results:
        if profile := result.profile:
            keys = [
                {(p.example, h, x.round(3).tobytes()) for h, x in zip(p.heads, p.pattern, strict=True)}
                for p in profile.panels
            ]
            panels = [_panel(panel) for panel, key in zip(profile.panels, keys, strict=True) if not key <= stored]
            stored.update(*keys)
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
            found.append({"title": result.title, "measure": profile.measure, "rows": rows, "panels": panels})
    return found


def _as_text(frame: pd.DataFrame) -> pd.DataFrame:
    def text(value: Any) -> Any:
        return " ".join(token.text for token in cell(value).tokens) if isinstance(value, list | tuple) else value

    return frame.map(text)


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


def _scripts(results: Sequence[Displayed]) -> dict[str, str]:
    """Each library once, and only if the page uses it."""
    views, scripts = [view for result in results for view in result.views], {}
    if any(result.profile for result in results) or not all(isinstance(view, Text | Table) for view in views):
        scripts["plotly"] = get_plotlyjs()
    if any(_has_overview(panel) for view in views if isinstance(view, Attention) for panel in view.panels):
        # Read as a file: the package's own renderers load from a CDN, or call out to see whether they can.
        scripts["circuitsvis"] = Path(str(distribution("circuitsvis").locate_file(_CIRCUITSVIS))).read_text("utf-8")
    own = "".join(_asset(f"scripts/{name}.js") for name in _SCRIPTS)
    scripts["page"] = f"(() => {{\n'use strict';\n{own}}})();"
    return {name: re.sub(r"<(?=/?script)", r"\\x3c", text, flags=re.IGNORECASE) for name, text in scripts.items()}


def _asset(name: str) -> str:
    return files("interp.report").joinpath(name).read_text("utf-8")
