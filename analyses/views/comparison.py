"""One page for the same analysis of several models, or of one model's checkpoints or revisions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from interp.report import figures
from interp.report.maps import component_maps
from interp.report.output import REPORT, SUMMARY
from interp.report.presenter import by_size
from interp.report.views import Section, Table, View
from interp.report.words import counted, listed, number

COMPARISON_FILES = ("comparison.csv", "overview.csv")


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


def folder_names(models: Sequence[str]) -> list[str]:
    """A distinct sub-folder for each model, also where letter case does not count."""
    names: list[str] = []
    for model in models:
        base = name = re.sub(r"[^\w.=-]+", "-", Path(model).resolve().name).strip(".") or "model"
        while name.lower() in map(str.lower, [*names, REPORT, SUMMARY, *COMPARISON_FILES]):
            name = f"{base}-{len(names) + 1}" if name == base else name + "-"
        names.append(name)
    return names


def steps_of(revisions: Sequence[str]) -> Sequence[int | None]:
    """The training step in each name, as in `step1000` or `stage1-step500-tokens2B`, if all can be ordered so."""
    found = [re.fullmatch(r"(.*?)step[-_]?(\d+)(?![\w.])(.*)", name, re.IGNORECASE) for name in revisions]
    steps = [int(match[2]) for match in found if match]
    one_run = len({match[1] for match in found if match}) == 1 and len({*steps}) == len(revisions)
    return steps if one_run else [None] * len(revisions)


def across_models(briefs: Sequence[Brief], failures: Mapping[str, str]) -> Section:
    scores, overview = _tables(briefs, "model", [brief.name for brief in briefs])
    views: list[View] = [Table("Models", overview, "Each has a full report in the sub-folder of its name.")]
    for brief in briefs:
        views += component_maps(brief.name, by_size(brief.table).drop_duplicates("component"), "effect")
    leaders = listed(
        f"{row.strongest} in {row.model} ({number(row.effect, 3)})" for row in overview.head(6).itertuples()
    )
    finding = f"The largest effect is that of {leaders}" + ("; the table has the rest." if len(briefs) > 6 else ".")
    warnings = [f"{brief.name}: {text}" for brief in briefs for text in brief.warnings]
    title = f"{briefs[0].title} of {counted(len(briefs), 'model')}"
    return _section(title, finding, views, warnings, scores, overview, failures, briefs)


def across_steps(briefs: Sequence[Brief], failures: Mapping[str, str]) -> Section:
    scores, overview = _tables(briefs, "step", [brief.step for brief in briefs])
    named = (
        scores.assign(component=scores.component + " at " + scores.position.astype(str))
        if "position" in scores
        else scores
    )
    final = by_size(named[named.step == briefs[-1].step])
    leaders = named[named.component.isin(final.component[:7])]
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
    top = final.iloc[0]
    own = named[named.component == top.component]
    half = own.step[own.effect * top.effect >= top.effect**2 / 2].min()
    finding = (
        f"At step {top.step:,} the largest effect is that of {top.component}, {number(top.effect, 3)}; "
        f"the first checkpoint at which it has half of that is step {half:,}."
    )
    title = f"{briefs[0].title} over training"
    return _section(title, finding, views, briefs[-1].warnings, scores, overview, failures, briefs)


def _tables(briefs: Sequence[Brief], key: str, labels: Sequence[object]) -> tuple[pd.DataFrame, pd.DataFrame]:
    rows = []
    for brief, label in zip(briefs, labels, strict=True):
        top = by_size(brief.table).iloc[0]
        shown = {name: brief.summary.get(name) for name in ("metric", "baseline", "examples", "executor")}
        rows.append(
            {key: label, **shown, "strongest": top.component, "effect": top.effect, "finding": brief.findings[0]}
        )
    scores = pd.concat(
        [brief.table.assign(**{key: label}) for brief, label in zip(briefs, labels, strict=True)], ignore_index=True
    )
    return scores, pd.DataFrame(rows)


def _setting(briefs: Sequence[Brief]) -> dict[str, Any]:
    """For the first screen: what all the compared results have in common."""

    def common(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in records[0].items() if all(each.get(key) == value for each in records)}

    about = common([brief.summary.get("about", {}) for brief in briefs])
    shared = common([{key: brief.summary.get(key) for key in ("metric", "examples")} for brief in briefs])
    about = about if "shape" in about else {key: text for key, text in about.items() if key != "model"}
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
