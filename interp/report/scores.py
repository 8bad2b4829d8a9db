"""What every analysis returns: the data, and its words and figures when they are asked for."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import safetensors.torch
from torch import Tensor

from interp.errors import InputError, shown, whole_number
from interp.ledger import as_path
from interp.report import examples, left_out, stored
from interp.report.output import write_output
from interp.report.presenter import Drawn, Presenter
from interp.report.report import Report
from interp.report.section import Displayed, Section
from interp.report.views import Profile, Table, View
from interp.results import verdicts
from interp.results.circuit import Circuit
from interp.results.effects import Effects
from interp.results.folders import SUMMARY, require_intact
from interp.results.rows import estimated_rows, measured_first

DIRECTIONS_FILE = "directions.safetensors"


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Displayed):
    """What every analysis returns: an effect for each component and example, with intervals, words and figures.

    `scores["L9H6"]` is one component's effect. `a - b` is the difference of two results on the same examples and
    metric, with intervals paired by example. In a notebook, a result draws itself.

    Attributes:
        finding: The result in a few sentences.
        warnings: What qualifies it.
        summary: The settings and headline figures.
        tables: Its other pandas tables, by name.
    """

    title: str
    _table: pd.DataFrame
    """Unless it has intervals of its own, its index names rows of `_effects`."""
    _effects: Effects | None
    _presenter: Presenter
    summary: Mapping[str, Any]
    warnings: Sequence[str] = ()
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    _ranked: Sequence[str] | None = None
    """The components from most to least important, where that is not by the size of the effect."""
    files: Mapping[str, bytes] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        for name, value in left_out.settled(self._presenter, self.tables, self.warnings).items():
            object.__setattr__(self, name, value)

    @property
    def baseline(self) -> float | None:
        """The metric with nothing edited, on the clean prompts."""
        return self.summary.get("baseline")

    @property
    def directions(self) -> dict[str, Tensor]:
        """What `probe` or `steer` found, by component: each `[feature]` or `[rank, feature]`, for `Add` and `Project`.

        With several positions, a name is like `L8.resid_post@last`.
        """
        if DIRECTIONS_FILE not in self.files:
            raise InputError("this result has no directions; probe and steer find them")
        return safetensors.torch.load(self.files[DIRECTIONS_FILE])

    def to_frame(self) -> pd.DataFrame:
        """`component`, `effect`, `low`, `high`, `position` where it applies, and what else the analysis measured."""
        table = self._table.copy()
        for place, name in enumerate(() if "low" in table else ("low", "high")):
            table.insert(2 + place, name, self.effects.table[name])
        return table

    def top(self, count: int = 5) -> list[str]:
        """The rows with the largest effects of either sign: names that any analysis accepts, or your own for edits.

        Measured rows come before any that are only estimates.
        """
        ranked = self._ranked or dict.fromkeys(measured_first(self._table).component)
        return list(ranked)[: whole_number("count", count, 0)]

    def __getitem__(self, component: str) -> float:
        """One component's effect. One that is only an estimate says so when it is printed."""
        names = self._table.component
        rows = self._table[
            names == component if component in set(names) else names.str.lower() == str(component).lower()
        ]
        if len(rows) != 1:
            raise InputError(f"these scores have {len(rows)} rows for {component!r}; see to_frame()")
        effect = float(rows.effect.iloc[0])
        return _Estimate(effect) if estimated_rows(rows).any() else effect

    @property
    def per_example(self) -> pd.DataFrame:
        """A row for each component and `example`, counted from 0, with its `effect` and the example's own columns."""
        return self.effects.per_example()

    def by(self, column: str | Iterable[object]) -> pd.DataFrame:
        """Effects and intervals for each value of one of the examples' columns, or of a label for each example."""
        return self.effects.by(column)

    def split(self, column: str | Iterable[object]) -> Self:
        """The same result, whose report also shows `by(column)`."""
        groups = [effects for _, effects in self.effects.groups(column)[1]]
        table = self.by(column).assign(leads=np.concatenate([_leads(each, len(groups)) for each in groups]))
        return replace(self, tables={**self.tables, "by": table})

    def __sub__(self, other: "Scores") -> "Scores":
        """Each effect less the other result's, paired by example."""
        if not isinstance(other, Scores):
            raise InputError(f"only another result can be taken from a result, not {shown(other)}")
        units = [(each.summary.get("metric"), each.summary.get("score"), each._is_share) for each in (self, other)]
        if units[0] != units[1]:
            own, theirs = (f"a {each._presenter.label} ({each.summary.get('metric')})" for each in (self, other))
            raise InputError(f"one effect is {own} and the other {theirs}; measure both in the same way")
        _require_one_shape(self, other)
        effects = self.effects - other.effects
        summary = {key: value for key, value in self.summary.items() if key in ("metric", "score", "examples", "seed")}
        summary |= {"about": self.summary["about"]} if "about" in self.summary else {}
        summary |= {"first": _settings(self), "second": _settings(other)}
        sizes = sorted(len(each.effects.rows) for each in (self, other))
        lacking = f"Only the {len(effects.rows)} rows that both results have are compared."
        warnings = [*dict.fromkeys([*self.warnings, *other.warnings]), *[lacking] * (len(effects.rows) < sizes[1])]
        label = self._presenter.label if self._presenter.label == other._presenter.label else "effect"
        return Scores(
            "Difference", effects.means(), effects, Presenter(label=f"difference in {label}"), summary, warnings
        )

    @cached_property
    def finding(self) -> str:  # type: ignore[override]
        return left_out.attempt("the finding", lambda: self._presenter.finding(self), str)

    @cached_property
    def views(self) -> Sequence[View]:  # type: ignore[override]
        presenter, views = self._presenter, list(self._own_views)
        if "by" in self.tables:
            views += left_out.drawn("the groups", lambda: examples.groups(self.tables["by"], presenter.label))
        if self._effects:
            views += left_out.drawn("the examples", lambda: examples.extremes(self.effects, presenter))
        if presenter.tokens is not None:
            views.append(Table("The first example as the model reads it", presenter.tokens))
        return views

    @cached_property
    def profile(self) -> Profile | None:  # type: ignore[override]
        table = self._presenter.profiled(self)
        return None if table is None else examples.profile(self._presenter, table, self._effects)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write what the command would: `report.html`, `scores.csv`, `summary.json`, and all that `load` needs."""
        tables, files = {"scores": main_table(self), **self.tables}, {stored_name("scores"): to_bytes(self)}
        return write_output(as_path("folder", folder), Report(self.title, self), self.summary, tables, files=files)

    @staticmethod
    def load(folder: str | os.PathLike[str], name: str = "scores") -> "Scores":
        """What `save` or a command wrote. A command's other results go by the `name` of their table, as `pruning`."""
        folder = as_path("folder", folder)
        if (folder / stored_name(name)).is_file():
            require_intact(folder, stored_name(name))
            record = stored.read(folder / stored_name(name))
            if "circuit" in record:
                return CircuitScores(circuit=Circuit(record.pop("circuit")), **record)
            return Scores(**record)
        if not (folder / SUMMARY).is_file() or not (folder / f"{name}.csv").is_file():
            raise InputError(f"{folder} holds no result: it lacks {SUMMARY} or {name}.csv")
        return _from_tables(folder, name)

    def __repr__(self) -> str:
        table = (
            self.to_frame() if "removed" in self._table else measured_first(self.to_frame())
        )  # pruning has its own order
        return f"{super().__repr__()}\n{table.head(10).to_string(index=False)}"

    @cached_property
    def _own_views(self) -> Sequence[View]:
        presenter = self._presenter
        return left_out.drawn("its figures", lambda: presenter.views(self), lambda: Presenter.views(presenter, self))

    @property
    def effects(self) -> Effects:
        if self._effects is None:
            raise InputError(
                "this result has no value for each example: it is of the weights alone, or its folder has only tables"
            )
        return self._effects

    @property
    def _is_share(self) -> bool:
        return self.effects.terms[0].gaps is not None


@dataclass(frozen=True, eq=False, repr=False)
class CircuitScores(Scores):
    """Its values by example are the faithfulness of the circuit and of its controls."""

    circuit: Circuit = field(default_factory=lambda: Circuit([]))


class _Estimate(float):
    def __repr__(self) -> str:
        return f"{float(self)!r} (an estimate)"


def _leads(effects: Effects, groups: int) -> np.ndarray:
    """True for a row whose effect is shown to be the largest in its group."""
    ranking = verdicts.rank(replace(effects, chosen_from=groups * verdicts.rows_looked_at(effects)), None)
    return (np.arange(len(effects.rows)) == ranking.top) & ranking.is_clear


def _require_one_shape(first: Scores, second: Scores) -> None:
    """In models of two shapes, components of one name have nothing to do with each other."""
    own, theirs = (each.summary.get("about", {}) for each in (first, second))
    for key in ("shape", "widths"):
        if key in own and key in theirs and own[key] != theirs[key]:
            raise InputError(
                f"these results are of models of different shapes ({own[key]}; {theirs[key]}), so their components do "
                "not pair up. Read them side by side, as in Report(title, first, second)"
            )


def _settings(scores: Scores) -> dict[str, Any]:
    return {key: value for key, value in scores.summary.items() if key != "about"}


def main_table(scores: Scores) -> pd.DataFrame:
    """The columns of `scores.csv`."""
    table = scores.to_frame()
    names = [name for name in ("component", "effect", "low", "high", "position") if name in table]
    return table[[*names, "exact"] if estimated_rows(table).any() else names]


def as_section(scores: Scores, **changes: Any) -> Section:
    """With its words and figures made, for a study to add to."""
    return Section(**{part.name: getattr(scores, part.name) for part in fields(Section)} | changes)


def stored_name(name: str) -> str:
    return f"{name}.safetensors"


def to_bytes(scores: Scores) -> bytes:
    record = {part.name: getattr(scores, part.name) for part in fields(scores)}
    record["_presenter"] = Drawn.of(scores._presenter, scores, scores.finding, scores._own_views)
    if effects := scores._effects:
        record["_effects"] = replace(effects, described=effects.examples)
    if isinstance(scores, CircuitScores):
        record["circuit"] = [*scores.circuit.nodes, *scores.circuit.edges]
    return stored.to_bytes(record)


def _from_tables(folder: Path, name: str) -> Scores:
    """From a folder that has the tables and the summary alone, as those of version 0.1.0 do."""
    try:
        record = json.loads((folder / SUMMARY).read_bytes())
        names = [
            file.removesuffix(".csv") for file in record["files"] if Path(file).name == file and file.endswith(".csv")
        ]
        tables = {each: pd.read_csv(folder / f"{each}.csv", float_precision="round_trip") for each in names}
        table = tables.pop(name).astype({"component": str, "effect": float, "low": float, "high": float})
        summary = record if name == "scores" else record[name]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is damaged, or holds no result of Headwise: {error}") from error
    summary = {key: value for key, value in summary.items() if key not in ("command", "versions", "files")}
    return Scores(
        folder.resolve().name, table, None, Presenter(label="effect"), summary, (), tables if name == "scores" else {}
    )
