"""Results as plain JSON values, and how they are compared with the record."""

import json
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

STORED = Path(__file__).parents[1] / "stored" / "released"
ANY = "*"
"""In the record: this must be there, and may have any value."""
EXACT, TRAINED = 1e-4, 2e-3
"""Tolerances, absolute and relative at once, for a forward pass and for a few steps of training."""

_UNSTABLE = {"seconds", "command", "versions", "finding", "warnings"}
_ROWS = 8
_BY_SIZE = ("nodes", "exact", "neurons")


@dataclass(frozen=True)
class Case:
    variants: Mapping[str, Callable]
    """Ways to ask for one result, such as a flag's spellings. Each is a function of `Inputs`."""
    tolerance: float = EXACT
    quick: int | None = None
    """How many of the variants are in the quick suite, if not all. The others are marked `slow`."""

    def is_slow(self, variant):
        return variant not in list(self.variants)[: self.quick]


CASES: dict[str, Case] = {}


def add(name, variants, **options):
    assert name not in CASES, name
    CASES[name] = Case(variants if isinstance(variants, dict) else {"": variants}, **options)


def case(function=None, **options):
    """A decorator that adds a function under its own name."""
    if function is None:
        return lambda function: case(function, **options)
    add(function.__name__.replace("_", "-"), function, **options)
    return function


def read_record():
    return json.loads((STORED / "record.json").read_text(encoding="utf-8"))


def plain(value):
    """As JSON would hold it, with None for NaN."""
    if isinstance(value, Mapping):
        return {str(key): ANY if key in _UNSTABLE else plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | torch.Tensor | pd.Series):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if value is pd.NA or (isinstance(value, float) and math.isnan(value)) else value


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [rounded(item) for item in value]
    if isinstance(value, float) and math.isfinite(value):
        short = float(f"{value:.6g}") if abs(value) < 1e-4 and _is_round(value) else round(value, 5)
        return int(short) if short.is_integer() else short
    return value


def _is_round(value):
    """A setting such as `eps=1e-6`, where a measured value would have more digits."""
    return float(f"{value:.1g}") == value


def digest(values):
    return f"{zlib.crc32(json.dumps(plain(values)).encode()):08x}"


def checksum(values):
    """One number that moves with every value and with their order, but no further than rounding moves them."""
    flat = np.nan_to_num(np.asarray(values, dtype=float).ravel(), nan=0.5)
    return float(flat @ (1 + np.cos(np.arange(len(flat))) / 2) / math.sqrt(max(len(flat), 1)))


def tensor(value):
    return {"shape": list(value.shape), "checksum": checksum(value.detach())}


def table(frame, summary=None, *, by_name=False):
    """Every column. Of a long table, a few rows and a checksum of all.

    `by_name` sorts a table that comes sorted by effect, whose order rounding can change.
    """
    if by_name:
        frame = frame.sort_values("component", kind="stable")
    if "class" in frame and summary:  # a component whose ablation improves the metric has since been given a class
        sign = -1 if summary["metric"] in ("loss", "kl") else 1
        harm = sign * (summary["baseline"] - frame.ablated)
        frame = frame.assign(
            **{"class": frame["class"].astype(str).where(harm > -1e-3 * min(1, abs(summary["baseline"])), ANY)}
        )
    columns = {name: plain(column) for name, column in frame.items()}
    if len(frame) <= _ROWS:
        return columns
    rows = np.linspace(0, len(frame) - 1, 3).astype(int)
    short = {name: [*plain(column.iloc[rows]), _whole(column)] for name, column in frame.items() if name != "class"}
    return {"#rows": len(frame)} | columns | short


def _whole(column):
    return checksum(column) if pd.api.types.is_numeric_dtype(column) else digest(column)


def named_table(name, frame, summary):
    circuit = name == "scores" and "cmd" in summary
    return table(frame, summary, by_name=circuit or name in _BY_SIZE)


def scores(result):
    """All that is not prose."""
    assert result.finding and isinstance(result.finding, str)
    frames = {"scores": result.to_frame(), **result.tables}
    return {
        "summary": plain(result.summary),
        "tables": {name: named_table(name, frame, result.summary) for name, frame in frames.items()},
        "figures": {title: type(figure).__name__ for title, figure in result.figures.items()},
    }


def folder(path, *, values=True):
    """Each file of an output folder by its relative path. Without `values`, only the keys and columns."""
    files = [file for file in sorted(path.rglob("*")) if file.is_file() and not file.name.startswith(".")]
    return {file.relative_to(path).as_posix(): _file(file, values) for file in files}


def _file(path, values):
    if path.suffix == ".json":
        content = json.loads(path.read_bytes())
        if path.name == "circuit.json":
            return content | {"edges": digest(sorted(content["edges"]))}
        content.pop("files", None)  # the folder's own listing, which may grow
        return plain(content) if values else dict.fromkeys(content, ANY)
    if path.suffix != ".csv":
        return path.stat().st_size > 0
    frame, beside = pd.read_csv(path), path.with_name("summary.json")
    if not values:
        return dict.fromkeys(frame, ANY)
    if path.stem == "history":
        return history(frame)
    frame = frame.assign(**{name: ANY for name in frame if name in _UNSTABLE})
    return named_table(path.stem, frame, json.loads(beside.read_bytes()) if beside.exists() else {})


def history(frame):
    """Accuracies so early in training are decided by near-ties."""
    return {name: ANY if "accuracy" in name else plain(column) for name, column in frame.items()}


def differences(recorded, found, tolerance, where=""):
    """How `found` departs from the record, a line each. It may have more keys, at any depth."""
    if recorded == ANY:
        return []
    if isinstance(recorded, dict) and isinstance(found, dict):
        return [
            line
            for key, value in recorded.items()
            for line in (
                differences(value, found[key], tolerance, f"{where}/{key}")
                if key in found
                else [f"{where}/{key} is missing"]
            )
        ]
    if isinstance(recorded, list) and isinstance(found, list) and len(recorded) == len(found):
        pairs = enumerate(zip(recorded, found, strict=True))
        return [line for index, pair in pairs for line in differences(*pair, tolerance, f"{where}[{index}]")]
    if all(isinstance(value, int | float) for value in (recorded, found)):
        whole = isinstance(recorded, int) and isinstance(found, int)
        same = recorded == found or (not whole and abs(found - recorded) <= tolerance * (1 + abs(recorded)))
    else:
        same = recorded == found
    return [] if same else [f"{where} was {recorded!r}, and is {found!r}"]
