"""One HTML file that needs no network."""

import re
from collections.abc import Callable, Sequence
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from typing import Any

from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from interp.files import versions
from interp.report.about import facts
from interp.report.contents import Contents
from interp.report.left_out import attempt
from interp.report.markup import TEMPLATES, settings_rows
from interp.report.views import Figure, Reportable, Text, View

_SCRIPTS = (
    "base",
    "selection",
    "exports",
    "heatmap",
    "textmap",
    "plots",
    "attention",
    "shaded",
    "tables",
    "diagram",
    "neuron_graph",
    "inspector",
    "printing",
    "page",
)
"""They share one scope, in this order."""
_CIRCUITSVIS = "circuitsvis/dist/cdn/iife.js"


def render(
    title: str,
    results: Sequence[Reportable],
    contents: Contents,
    command: str | None = None,
    choose_views: Callable[[Reportable], Sequence[View]] = lambda result: result.views,
) -> str:
    """Without libraries, the page is one to embed in a notebook, under its findings."""
    sections = [_section(result, choose_views(result), contents) for result in results]
    notes = [warning for result in results for warning in result.warnings]

    def without_profiles(note: str) -> dict[str, Any]:
        notes.append(note)
        return contents.script_data([])

    data = attempt("the account of a selected head", lambda: contents.script_data(results), without_profiles)
    return TEMPLATES.get_template("page.html").render(
        title=title,
        embedded=not contents.libraries,
        warnings=dict.fromkeys(notes),
        sections=sections,
        command=command,
        versions=", ".join(f"{name} {version}" for name, version in versions().items()),
        style=_asset("page.css"),
        data=to_json_plotly(data).replace("<", "\\u003c"),
        scripts=_scripts(contents.libraries_used),
    )


def _section(result: Reportable, views: Sequence[View], contents: Contents) -> dict[str, Any]:
    on_page = [view for view in views if not isinstance(view, Figure) or view.on_page]
    settings = {key: value for key, value in result.summary.items() if key != "about"}
    return {
        "title": result.title,
        "about": facts(result.summary),
        "finding": result.finding,
        "views": [_view_or_note(view, contents) for view in on_page],
        "settings": settings_rows(settings),
    }


def _view_or_note(view: View, contents: Contents) -> dict[str, Any]:
    return attempt(view.name_in_notes, lambda: contents.add(view), lambda note: contents.add(Text(note)))


def _scripts(used: set[str]) -> dict[str, str]:
    """Our own, and then each library once, and only if the page uses it."""
    own = "".join(_asset(f"scripts/{name}.js") for name in _SCRIPTS)
    scripts = {"page": f"(() => {{\n'use strict';\n{own}}})();"}
    if "plotly" in used:
        scripts["plotly"] = get_plotlyjs()
    if "circuitsvis" in used:
        # Read as a file: the package's own renderers load from a CDN, or call out to see whether they can.
        path = distribution("circuitsvis").locate_file(_CIRCUITSVIS)
        scripts["circuitsvis"] = Path(str(path)).read_text("utf-8")
    return {name: re.sub(r"<(?=/?script)", r"\\x3c", text, flags=re.IGNORECASE) for name, text in scripts.items()}


def _asset(name: str) -> str:
    return files("interp.report").joinpath(name).read_text("utf-8")
