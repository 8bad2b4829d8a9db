"""What every analysis returns: the data, and its words and figures when they are asked for."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from interp.errors import InputError, shown
from interp.ledger import as_path
from interp.report import answer_tokens, examples, texts
from interp.report.findings import is_one_example
from interp.report.left_out import LeftOut, attempt, notes_of, views_or_note
from interp.report.one_example import without_intervals, without_judgements
from interp.report.output import write_output
from interp.report.presenter import Presenter
from interp.report.report import Report
from interp.report.saved import presentation_record, saved_presenter
from interp.report.section import Displayed, Section
from interp.report.views import Profile, Table, View
from interp.results import stored, verdicts
from interp.results.arrays import without_places
from interp.results.circuit import Circuit
from interp.results.effects import Effects
from interp.results.folders import SUMMARY, read_tables, require_intact
from interp.results.result import PER_TOKEN, Result
from interp.results.rows import estimated_rows, measured_first
from interp.results.schema import ResultRecord

_SHARED_SETTINGS = ("metric", "score", "examples", "seed")
"""What the difference of two results takes from the first one's summary."""


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Result, Displayed):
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
    _effects: Effects | None
    _presenter: Presenter
    summary: Mapping[str, Any]
    warnings: Sequence[str] = ()
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    _ranked: Sequence[str] | None = None
    files: Mapping[str, bytes] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        """Evidence that could not be gathered becomes a warning."""
        evidence = {each.name: getattr(self._presenter, each.name) for each in fields(self._presenter)}
        notes = notes_of([*evidence.values(), *self.tables.values()])
        if not notes:
            return
        emptied = {name: value.empty for name, value in evidence.items() if isinstance(value, LeftOut)}
        tables = {name: table for name, table in self.tables.items() if not isinstance(table, LeftOut)}
        object.__setattr__(self, "_presenter", replace(self._presenter, **emptied))  # type: ignore[arg-type]
        object.__setattr__(self, "tables", tables)
        object.__setattr__(self, "warnings", list(dict.fromkeys([*self.warnings, *notes])))

    def split(self, column: str | Iterable[object]) -> Self:
        """The same result, whose report also shows `by(column)`."""
        _, groups = self.effects.groups(column)
        leads = [_leads(effects, len(groups)) for _, effects in groups]
        table = self.by(column).assign(leads=np.concatenate(leads))
        return replace(self, tables={**self.tables, "by": table})

    def __sub__(self, other: "Scores") -> "Scores":
        """Each effect less the other result's, paired by example."""
        if not isinstance(other, Scores):
            raise InputError(f"only another result can be taken from a result, not {shown(other)}")
        _require_one_unit(self, other)
        _require_one_shape(self, other)
        effects = self.effects - other.effects
        warnings = list(dict.fromkeys([*self.warnings, *other.warnings]))
        if len(effects.rows) < max(len(self.effects.rows), len(other.effects.rows)):
            warnings.append(f"Only the {len(effects.rows)} rows that both results have are compared.")
        label = self._presenter.label if self._presenter.label == other._presenter.label else "effect"
        presenter = Presenter(label=f"difference in {label}")
        return Scores("Difference", effects.means(), effects, presenter, _summary_of_both(self, other), warnings)

    @cached_property
    def finding(self) -> str:  # type: ignore[override]
        return attempt("the finding", lambda: self._presenter.finding(self), str)

    @cached_property
    def views(self) -> Sequence[View]:  # type: ignore[override]
        presenter = self._presenter
        views = list(self._own_views)
        if texts.TEXTS in self.tables and self.has_effects:
            views += views_or_note("the texts", lambda: texts.views(self.tables[texts.TEXTS], self.effects))
        if "by" in self.tables:
            views += views_or_note("the groups", lambda: examples.groups(self.tables["by"], presenter.label))
        if PER_TOKEN in self.tables and self.has_effects:
            by_token = partial(answer_tokens.views, self.per_token, self.effects, presenter.label)
            views += views_or_note("the effects by token", by_token)
        if self.has_effects:
            extremes = partial(examples.extremes, self.effects, presenter, self.summary.get("label"))
            views += views_or_note("the examples", extremes)
        if presenter.tokens is not None:
            views.append(Table("The first example as the model reads it", presenter.tokens))
        if self.has_effects and is_one_example(self.effects):
            return [without_intervals(view) for view in views]
        return views

    @cached_property
    def profile(self) -> Profile | None:  # type: ignore[override]
        table = self._presenter.head_effects(self)
        return None if table is None else examples.profile(self._presenter, table, self._effects)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write what the command would: `report.html`, `scores.csv`, `summary.json`, and all that `load` needs."""
        tables = {"scores": main_table(self), **self.tables}
        files = {stored_name("scores"): to_bytes(self)}
        return write_output(as_path("folder", folder), Report(self.title, self), self.summary, tables, files=files)

    @staticmethod
    def load(folder: str | os.PathLike[str], name: str = "scores") -> "Scores":
        """What `save` or a command wrote. A command's other results go by the `name` of their table, as `pruning`."""
        folder = as_path("folder", folder)
        path = folder / stored_name(name)
        if not path.is_file():
            return _from_tables(folder, name)
        require_intact(folder, stored_name(name))
        record = stored.read(path)
        with stored.naming_damage(path):  # plotly checks its own figures
            return _from_record(record)

    def __repr__(self) -> str:
        table = without_judgements(without_places(self.to_frame()))
        if "layers_applied" not in table:  # the logit lens is read whole, in order of depth
            table = (table if "removed" in table else measured_first(table)).head(10)  # pruning has its own order
        return f"{super().__repr__()}\n{table.to_string(index=False)}"

    @cached_property
    def _own_views(self) -> Sequence[View]:
        """The technique's. The others are derived from the data, and are not stored."""
        presenter = self._presenter
        return views_or_note("its figures", lambda: presenter.views(self), lambda: Presenter.views(presenter, self))


@dataclass(frozen=True, eq=False, repr=False)
class CircuitScores(Scores):
    """Its values by example are the faithfulness of the circuit and of its controls."""

    circuit: Circuit = field(default_factory=lambda: Circuit([]))


def main_table(scores: Scores) -> pd.DataFrame:
    """The columns of `scores.csv`."""
    table = scores.to_frame()
    names = [name for name in ("component", "effect", "low", "high", "position") if name in table]
    if estimated_rows(table).any():
        names.append("exact")
    return table[names]


def as_section(scores: Scores, **changes: Any) -> Section:
    """With its words and figures made, for a study to add to."""
    parts = {part.name: getattr(scores, part.name) for part in fields(Section)}
    return Section(**parts | changes)


def stored_name(name: str) -> str:
    return f"{name}.safetensors"


def to_bytes(scores: Scores) -> bytes:
    circuit = None
    if isinstance(scores, CircuitScores):
        circuit = [*scores.circuit.nodes, *scores.circuit.edges]
    record = ResultRecord(
        title=scores.title,
        table=scores._table,
        effects=stored.effects_to_record(scores.effects) if scores.has_effects else None,
        ranking=None if scores._ranked is None else list(scores._ranked),
        summary=dict(scores.summary),
        warnings=list(scores.warnings),
        tables=dict(scores.tables),
        files=dict(scores.files),
        circuit=circuit,
        presentation=presentation_record(scores._presenter, scores, scores.finding, scores._own_views),
    )
    return stored.to_bytes(record)


def _from_record(record: ResultRecord) -> Scores:
    parts: dict[str, Any] = {
        "title": record.title,
        "_table": record.table,
        "_effects": None if record.effects is None else stored.effects_from_record(record.effects),
        "_presenter": saved_presenter(record.presentation),
        "summary": record.summary,
        "warnings": record.warnings,
        "tables": record.tables,
        "_ranked": record.ranking,
        "files": record.files,
    }
    if record.circuit is None:
        return Scores(**parts)
    return CircuitScores(**parts, circuit=Circuit(record.circuit))


def _from_tables(folder: Path, name: str) -> Scores:
    """From a folder that has the tables and the summary alone, as those of version 0.1.0 do."""
    if not (folder / SUMMARY).is_file() or not (folder / f"{name}.csv").is_file():
        raise InputError(f"{folder} holds no result: it lacks {SUMMARY} or {name}.csv")
    try:
        summary, tables = read_tables(folder)
        table = tables.pop(name).astype({"component": str, "effect": float, "low": float, "high": float})
        if name != "scores":
            summary = summary[name]
            tables = {}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is damaged, or holds no result of Headwise: {error}") from error
    return Scores(folder.resolve().name, table, None, Presenter(label="effect"), summary, (), tables)


def _leads(effects: Effects, groups: int) -> np.ndarray:
    """True for a row whose effect is shown to be the largest in its group."""
    in_all_groups = groups * verdicts.rows_looked_at(effects)
    ranking = verdicts.rank(replace(effects, chosen_from=in_all_groups), None)
    return (np.arange(len(effects.rows)) == ranking.top) & ranking.is_clear


def unit_of(scores: Scores) -> tuple[object, ...]:
    """Effects can be set against each other where this is equal."""
    is_share = scores.has_effects and scores.effects.terms[0].gaps is not None
    return scores.summary.get("metric"), scores.summary.get("score"), is_share


def shape_mismatch(first: Scores, second: Scores) -> str:
    """Both models' shapes, if they differ. Components of one name then have nothing to do with each other."""
    own = first.summary.get("about", {})
    theirs = second.summary.get("about", {})
    for key in ("shape", "widths"):
        if key in own and key in theirs and own[key] != theirs[key]:
            return f"{own[key]}; {theirs[key]}"
    return ""


def _require_one_unit(first: Scores, second: Scores) -> None:
    def in_words(scores: Scores) -> str:
        return f"a {scores._presenter.label} ({scores.summary.get('metric')})"

    if first.has_effects and second.has_effects and unit_of(first) != unit_of(second):
        raise InputError(
            f"one effect is {in_words(first)} and the other {in_words(second)}; measure both in the same way"
        )


def _require_one_shape(first: Scores, second: Scores) -> None:
    if mismatch := shape_mismatch(first, second):
        raise InputError(
            f"these results are of models of different shapes ({mismatch}), so their components do not pair up. "
            'Read them side by side, as in compare({"first": a, "second": b})'
        )


def _summary_of_both(first: Scores, second: Scores) -> dict[str, Any]:
    summary = {key: value for key, value in first.summary.items() if key in _SHARED_SETTINGS}
    if "about" in first.summary:
        summary["about"] = first.summary["about"]
    for name, scores in (("first", first), ("second", second)):
        summary[name] = {key: value for key, value in scores.summary.items() if key != "about"}
    return summary
