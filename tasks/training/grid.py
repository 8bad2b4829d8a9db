"""The runs that a sweep asks for: every combination of some settings, with every seed."""

import hashlib
import itertools
import math
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from interp.errors import InputError, require_choice
from interp.textfiles import read_text
from tasks.registry import settings_of
from tasks.training.loop import make_spec
from tasks.training.runs import Spec

MAX_RUNS = 10_000


@dataclass(frozen=True)
class Point:
    """One run of a grid."""

    name: str
    """Of its folder."""
    varied: Mapping[str, Any]
    spec: Spec


@dataclass(frozen=True)
class Grid:
    task: str
    varied: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The values of each setting that differs between runs."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    seeds: Sequence[int] = (0,)

    def points(self) -> list[Point]:
        """Every run, with its settings checked."""
        for key, values in [*self.varied.items(), ("seeds", self.seeds)]:
            if not isinstance(values, list | tuple) or not values:
                raise InputError(f"{key} must be a list of one or more values, not {values!r}")
        if not all(type(seed) is int for seed in self.seeds):
            raise InputError(f"seeds must be whole numbers, not {self.seeds!r}")
        if both := sorted(set(self.varied) & set(self.fixed)):
            raise InputError(f"{', '.join(both)} cannot be in both [grid] and [set]")
        count = math.prod(map(len, [*self.varied.values(), self.seeds]))
        if count > MAX_RUNS:
            raise InputError(f"the grid has {count:,} runs, more than the limit of {MAX_RUNS:,}")
        points: dict[str, Point] = {}
        for *values, seed in itertools.product(*self.varied.values(), self.seeds):
            spec = make_spec(self.task, seed, {**self.fixed, **dict(zip(self.varied, values, strict=True))})
            settings = settings_of(spec.recipe) | settings_of(spec.task)  # typed, so 1 and 1.0 name one folder
            varied = {key: "none" if settings[key] is None else settings[key] for key in self.varied}
            name = "_".join(f"{key}-{_in_a_name(value)}" for key, value in [*sorted(varied.items()), ("seed", seed)])
            if name in points:
                raise InputError(f"the grid lists the run {name} twice")
            points[name] = Point(name, varied, spec)
        return list(points.values())


def read_grid(path: Path) -> Grid:
    """A TOML file with `task`, and optionally `seeds`, `[grid]` and `[set]`."""
    text = read_text(path)
    try:
        table = tomllib.loads(text)
        for key in table:
            require_choice("key", key, ("task", "seeds", "grid", "set"))
        if not isinstance(table.get("task"), str):
            raise InputError('it must name a task, as in task = "modular"')
        for key in ("grid", "set"):
            if not isinstance(table.get(key, {}), dict):
                raise InputError(f"{key} must be a table of settings, headed [{key}]")
        grid = Grid(table["task"], table.get("grid", {}), table.get("set", {}), table.get("seeds", [0]))
        grid.points()
    except (tomllib.TOMLDecodeError, InputError) as error:
        raise InputError(f"{path}: {error}") from error
    return grid


def _in_a_name(value: Any) -> str:
    """The value itself if any file system would keep it apart from others, else a digest of it."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if re.fullmatch(r"[a-z0-9.+-]{1,24}", text):
        return text
    return hashlib.sha256(text.encode()).hexdigest()[:10]
