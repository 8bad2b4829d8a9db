"""One page for the same analysis of several models, or of one model's checkpoints or revisions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from interp.report import figures
from interp.report.findings import joined, row_name
from interp.report.maps import component_maps
from interp.report.scores import CircuitScores, Scores, main_table
from interp.report.section import Section
from interp.report.views import Table, View
from interp.report.words import counted, with_interval
from interp.results import verdicts
from interp.results.effects import Effects
from interp.results.folders import REPORT, SUMMARY
from interp.results.rows import by_size, measured_first, measured_rows

COMPARISON_FILES = ("comparison.csv", "overview.csv")
_NAMED = 6


@dataclass(frozen=True, eq=False)
class Brief:
    """What a comparison needs of one analysis."""

    name: str
    step: int | None
    title: str
    findings: list[str]
    warnings: list[str]
    summary: dict[str, Any]
    table: pd.DataFrame
    effects: Effects | None = None
    """Of the table's rows. None if they are of the weights alone, or are the estimates of a circuit's edges."""

    @classmethod
    def of(cls, name: str, step: int | None, results: Sequence[Scores]) -> "Brief":
        """The first result is the main one."""
        main = results[0]
        warnings = list(dict.fromkeys(text for result in results for text in result.warnings))
        table = main_table(main)
        effects = None
        if main._effects is not None and not isinstance(main, CircuitScores):
            effects = replace(main.effects.take(table.index), described=pd.DataFrame())
        findings = [result.finding for result in results]
        return cls(name, step, main.title, findings, warnings, dict(main.summary), table, effects)

    @cached_property
    def top(self) -> pd.Series:
        """The measured row with the largest effect, and whether its `lead` is clear, unclear or only an estimate."""
        if self.effects is None:
            row = by_size(measured_rows(self.table)).iloc[0]
            lead = "clear" if np.isnan(row.low) else "estimate"
        else:
            ranking = verdicts.rank(self.effects, None)
            row = self.table.iloc[ranking.top]
            lead = "clear" if ranking.is_clear else "unclear"
        if not row.get("exact", True):
            lead = "estimate"
        return pd.concat([row, pd.Series({"lead": lead})]).rename(row.name)


def folder_names(models: Sequence[str]) -> list[str]:
    """A distinct sub-folder for each model, also where letter case does not count."""
    names: list[str] = []
    for model in models:
        base = re.sub(r"[^\w.=-]+", "-", Path(model).resolve().name).strip(".") or "model"
        taken = {name.lower() for name in [*names, REPORT, SUMMARY, *COMPARISON_FILES]}
        name = base
        while name.lower() in taken:
            name = f"{base}-{len(names) + 1}" if name == base else name + "-"
        names.append(name)
    return names


def steps_of(revisions: Sequence[str]) -> Sequence[int | None]:
    """The training step in each name, as in `step1000` or `stage1-step500-tokens2B`, if all can be ordered so."""
    found = [re.fullmatch(r"(.*?)step[-_]?(\d+)(?![\w.])(.*)", name, re.IGNORECASE) for name in revisions]
    steps = [int(match[2]) for match in found if match]
    prefixes = {match[1] for match in found if match}
    one_run = len(prefixes) == 1 and len(set(steps)) == len(revisions)
    return steps if one_run else [None] * len(revisions)


def across_models(briefs: Sequence[Brief], failures: Mapping[str, str]) -> Section:
    scores, overview = _tables(briefs, "model", [brief.name for brief in briefs])
    views: list[View] = [Table("Models", overview, "Each has a full report in the sub-folder of its name.")]
    for brief in briefs:
        views += component_maps(brief.name, measured_first(brief.table).drop_duplicates("component"), "effect")
    finding = " ".join(f"In {brief.name}, {_largest(brief.top)}." for brief in briefs[:_NAMED])
    if len(briefs) > _NAMED:
        finding += " The table has the rest."
    warnings = [f"{brief.name}: {text}" for brief in briefs for text in brief.warnings]
    title = f"{briefs[0].title} of {counted(len(briefs), 'model')}"
    return _section(title, finding, views, warnings, scores, overview, failures, briefs)


def across_steps(briefs: Sequence[Brief], failures: Mapping[str, str]) -> Section:
    scores, overview = _tables(briefs, "step", [brief.step for brief in briefs])
    named = scores.assign(component=scores.apply(row_name, axis=1))
    measured = measured_rows(named)
    final = by_size(measured[measured.step == briefs[-1].step])
    leaders = measured[measured.component.isin(final.component[:7])]
    caption = "The components with the largest effects at the last checkpoint. Bands are 95% intervals."
    views: list[View] = [
        figures.lines("Effects over training", leaders, x="step", y="effect", by="component", caption=caption)
    ]
    if overview.baseline.notna().all():
        metric = briefs[0].summary["metric"]
        views.append(
            figures.lines("The unedited model", overview.rename(columns={"baseline": metric}), x="step", y=metric)
        )
    views.append(Table("Checkpoints", overview, "Each has a full report in its sub-folder."))
    finding = joined(f"At step {briefs[-1].step:,}, {_largest(briefs[-1].top)}.", _onset(briefs))
    title = f"{briefs[0].title} over training"
    return _section(title, finding, views, briefs[-1].warnings, scores, overview, failures, briefs)


def _largest(top: pd.Series) -> str:
    effect = with_interval(top.effect, top.low, top.high)
    if top.lead == "estimate":
        return f"{row_name(top)} has the largest estimate, {effect}"
    if top.lead == "clear":
        return f"{row_name(top)} has the largest effect, {effect}"
    return f"no effect is clearly the largest; that of {row_name(top)} is {effect}"


def _onset(briefs: Sequence[Brief]) -> str:
    """When the last checkpoint's largest effect is first shown to have half of its final size."""
    top = briefs[-1].top
    for brief in briefs[:-1]:
        own = (brief.table.apply(row_name, axis=1) == row_name(top)).to_numpy()
        if brief.effects is None or not own.any():
            continue
        towards = brief.effects.take(own).times(1 if top.effect > 0 else -1)
        if verdicts.judge(towards, len(briefs)).above(abs(top.effect) / 2).any():
            return f"The first checkpoint at which it clearly has half of that is step {brief.step:,}."
    return ""


def _tables(briefs: Sequence[Brief], key: str, labels: Sequence[object]) -> tuple[pd.DataFrame, pd.DataFrame]:
    rows = []
    for brief, label in zip(briefs, labels, strict=True):
        top = {"strongest": brief.top.component, "effect": brief.top.effect, "lead": brief.top.lead}
        shown = {name: brief.summary.get(name) for name in ("metric", "baseline", "examples", "executor")}
        rows.append({key: label, **shown, **top, "finding": brief.findings[0]})
    scores = pd.concat(
        [brief.table.assign(**{key: label}) for brief, label in zip(briefs, labels, strict=True)], ignore_index=True
    )
    if "exact" in scores:  # only the tables that have estimates mark them
        scores["exact"] = scores.exact.ne(False)
    return scores, pd.DataFrame(rows)


def _setting(briefs: Sequence[Brief]) -> dict[str, Any]:
    """For the first screen: what all the compared results have in common."""

    def common(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in records[0].items() if all(each.get(key) == value for each in records)}

    about = common([brief.summary.get("about", {}) for brief in briefs])
    shared = common([{key: brief.summary.get(key) for key in ("metric", "examples")} for brief in briefs])
    if "shape" not in about:
        about.pop("model", None)
    return shared | {"about": about}


def _section(
    title: str,
    finding: str,
    views: list[View],
    warnings: Sequence[str],
    scores: pd.DataFrame,
    overview: pd.DataFrame,
    failures: Mapping[str, str],
    briefs: Sequence[Brief],
) -> Section:
    failed = [f"{name} failed: {error}" for name, error in failures.items()]
    summary = {"analysed": overview.iloc[:, 0].tolist(), "failed": dict(failures) or None, **_setting(briefs)}
    return Section(title, finding, views, [*failed, *warnings], summary, {"comparison": scores, "overview": overview})
