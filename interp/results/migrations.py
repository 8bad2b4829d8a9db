"""Reads a stored result of format 1 as the fields of format 2. It makes plain values only, and none of our classes.

Format 1 named things after the classes and fields of its day. Those names live on here, and nowhere else.
"""

import html
from typing import Any

import numpy as np
import pandas as pd

from interp.results.encoding import Tensors

Fields = dict[str, Any]

_OBJECTS = ("Effects", "Term", "Drawn", "Text", "Table", "Figure", "Panel", "Attention", "Diagram")
_TAG = "tag"


def from_format_1(stored: Any, tensors: Tensors) -> Fields:
    old = _decode(stored, tensors)
    return {
        "title": old["title"],
        "table": old["_table"],
        "effects": _effects(old["_effects"]),
        "ranking": old["_ranked"],
        "summary": old["summary"],
        "warnings": old["warnings"],
        "tables": old["tables"],
        "files": old.get("files", {}),
        "circuit": old.get("circuit"),
        "presentation": _presentation(old["_presenter"]),
    }


def _decode(value: Any, tensors: Tensors) -> Any:
    """Every object in format 1's JSON has one key, which says what it stands for."""
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    tag = next(iter(value), None)
    content = _decode(value[tag], tensors)
    match tag:
        case "array":
            return tensors[content]
        case "tuple":
            return tuple(content)
        case "dict":
            return dict(content)
        case "bytes":
            return content.tobytes()
        case "frame":
            return pd.DataFrame(content[1], index=content[0])
        case "plot":
            return {"data": content[0], "layout": content[1]}
    if tag not in _OBJECTS:
        raise ValueError(f"format 1 has nothing called {tag!r}")
    return content | {_TAG: tag}


def _effects(old: Fields | None) -> Fields | None:
    """Its `seed`, of a bootstrap, is dropped."""
    if old is None:
        return None
    statistic = "mean"
    if old["of_accuracy"]:
        statistic = "paired_proportion"
    elif old.get("of_share"):
        statistic = "proportion"
    return {
        "rows": old["rows"],
        "examples": old["described"],
        "example_ids": old["numbers"],
        "terms": [{"values": term["values"], "gaps": term["gaps"]} for term in old["terms"]],
        "baseline": old["baseline"],
        "statistic": statistic,
        "rows_considered": old.get("chosen_from"),
    }


def _presentation(old: Fields) -> Fields:
    return {
        "finding": old["sentence"],
        "effect_label": old["label"],
        "views": [_view(view) for view in old["made"]],
        "first_example_tokens": old["tokens"],
        "examples_title": old["extremes_title"],
        "head_effects": old["heads"],
        "head_effect_label": old["head_label"],
        "head_attention": [_panel(panel) for panel in old["panels"]],
    }


def _view(old: Fields) -> Fields:
    if old[_TAG] == "Text":
        return {"kind": "text", "text": old["text"]}
    heading = {"title": old["title"], "caption": old["caption"]}
    match old[_TAG]:
        case "Table":
            return heading | {"kind": "table", "table": old["frame"]}
        case "Figure":
            return heading | {"on_page": old.get("drawn", True)} | _figure(old["figure"])
        case "Attention":
            panels = [_panel(panel) for panel in old["panels"]]
            return heading | {"kind": "attention", "panels": panels, "first_head": old.get("first", "")}
    return heading | _diagram(old)


def _panel(old: Fields) -> Fields:
    return {name: old[name] for name in ("example", "group", "heads", "queries", "keys", "pattern", "cross", "causal")}


def _diagram(old: Fields) -> Fields:
    edges = [
        {"id": number, "name": link["name"], "sender": link["from"], "receiver": link["to"], "effect": link["effect"]}
        for number, link in old["links"].items()
    ]
    sizes = [
        {
            "size": step["size"],
            "faithfulness": step["faithfulness"],
            "connected_edges": step["count"],
            "drawn_edge_ids": step["links"],
        }
        for step in old["steps"]
    ]
    return {
        "kind": "diagram",
        "layers": old["layers"],
        "edges": edges,
        "sizes": sizes,
        "chosen_size": old["chosen"],
        "curve": old["curve"],
    }


def _figure(plotly: Fields) -> Fields:
    """Format 1 kept a heat map as a plotly figure, with its text escaped as HTML."""
    traces = plotly["data"]
    if not traces or traces[0]["type"] != "heatmap":
        return {"kind": "plot", "plotly": plotly}
    trace = traces[0]
    layout = plotly["layout"]
    values = np.asarray(trace["z"], dtype=np.float32)
    estimated = None
    if "hovertext" in trace:
        estimated = np.asarray(trace["hovertext"]) == " (estimate)"
    return {
        "kind": "heat_map",
        "values": values,
        "row_labels": _labels(layout, "y", values.shape[0]),
        "column_labels": _labels(layout, "x", values.shape[1]),
        "row_title": html.unescape(layout["yaxis"]["title"]["text"]),
        "column_title": html.unescape(layout["xaxis"]["title"]["text"]),
        "value_title": html.unescape(trace["colorbar"]["title"]["text"]),
        "limit": trace["zmax"],
        "signed": trace["zmin"] < 0,
        "cell_names": trace.get("customdata"),
        "estimated": estimated,
    }


def _labels(layout: Fields, axis: str, count: int) -> list[str]:
    """The earliest files have only the labels that stand on the axis."""
    if "meta" in layout:
        labels = layout["meta"][axis]
    else:
        ticks = layout[f"{axis}axis"]
        by_place = dict(zip(ticks["tickvals"], ticks["ticktext"], strict=True))
        labels = [by_place.get(place, "") for place in range(count)]
    return [html.unescape(label) for label in labels]
