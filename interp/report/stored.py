"""A result as one safetensors file: its arrays as tensors, and all else as JSON in the tensor `json`."""

import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import safetensors.numpy
from safetensors import SafetensorError

from interp.errors import InputError
from interp.report.presenter import Drawn
from interp.report.views import Attention, Diagram, Figure, Panel, Table, Text
from interp.results.effects import Effects, Term

FORMAT = 1
_KINDS = {kind.__name__: kind for kind in (Effects, Term, Drawn, Text, Table, Figure, Panel, Attention, Diagram)}
"""The only classes that a file can make. Their names and fields are part of the format."""


def to_bytes(record: Mapping[str, Any]) -> bytes:
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps({"format": FORMAT, "result": _packed(record, arrays)})
    return safetensors.numpy.save(arrays | {"json": np.frombuffer(text.encode(), np.uint8)})


def read(path: Path) -> dict[str, Any]:
    try:
        arrays = safetensors.numpy.load(path.read_bytes())
        whole = json.loads(arrays["json"].tobytes())
        if whole["format"] == FORMAT:
            return dict(_unpacked(whole["result"], arrays))
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is no result of Headwise: {str(error)[:100]}") from error
    raise InputError(f"{path} has format {whole['format']}, but this Headwise reads format {FORMAT}; upgrade Headwise")


def _packed(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Every object in the JSON has one key, which says what it stands for."""
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        arrays[name := str(len(arrays))] = np.ascontiguousarray(value)
        return {"array": name}
    if isinstance(value, np.ndarray | np.generic):
        return _packed(value.tolist(), arrays)
    if isinstance(value, list | range):
        return [_packed(item, arrays) for item in value]
    tag, content = _parts(value)
    return {tag: _packed(content, arrays)} if tag else content


def _parts(value: Any) -> tuple[str, Any]:
    if isinstance(value, tuple):
        return "tuple", list(value)
    if isinstance(value, Mapping):
        return "dict", [list(pair) for pair in value.items()]
    if isinstance(value, bytes):
        return "bytes", np.frombuffer(value, np.uint8)
    if isinstance(value, pd.DataFrame):
        return "frame", [value.index.to_numpy(), {name: column.to_numpy() for name, column in value.items()}]
    if isinstance(value, go.Figure):
        return "plot", [[trace.to_plotly_json() for trace in value.data], value.layout.to_plotly_json()]
    if type(value) in _KINDS.values():
        return type(value).__name__, {field.name: getattr(value, field.name) for field in fields(value)}
    return "", None if value is pd.NA or value is pd.NaT else str(value)  # a date, say, in a column of the user's


def _unpacked(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [_unpacked(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    content = _unpacked(content, arrays)
    match tag:
        case "array":
            return arrays[content]
        case "tuple":
            return tuple(content)
        case "dict":
            return dict(content)
        case "bytes":
            return content.tobytes()
        case "frame":
            return pd.DataFrame(content[1], index=content[0])
        case "plot":
            return go.Figure(*content)
        case "Effects":
            content.pop("seed", None)  # format 1 has the seed of a bootstrap
    return _KINDS[tag](**content)
