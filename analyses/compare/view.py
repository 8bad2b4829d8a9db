"""One page for several results: of several models, of several methods, or of one model over training."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from analyses.compare.brief import Brief
from analyses.compare.charts import Series, curves, on_one_scale
from analyses.compare.differences import Difference, baseline_sentence, paired
from analyses.compare.result import Comparison
from interp.report import figures
from interp.report.findings import joined, row_name
from interp.report.one_example import without_judgements
from interp.report.scores import main_table, unit_of
from interp.report.views import Table, Text, View
from interp.report.words import counted
from interp.results import verdicts
from interp.results.effects import KEYS
from interp.results.rows import by_size, estimated_rows, measured_rows

_NAMED = 6
_DIFFERENCES_NAMED = 3
_LINES_DRAWN = 7
_ABOUT_INTERVALS = (
    "Each is paired by example, with its 95% interval. Clear means that it is shown not to be zero, allowing for the "
    "number of differences."
)
_ABOUT_ROLES = "In models that were trained apart, components of one name need not have one role."


def side_by_side(briefs: Sequence[Brief], noun: str) -> Comparison:
    """`noun` is what is compared, and names a column of the tables."""
    differences, unpaired = paired(briefs)
    tables = _tables(briefs, noun, [brief.name for brief in briefs])
    views: list[View] = [*_figures(briefs, differences), *map(Text, unpaired), _overview(tables, noun)]
    if differences:
        rows = [difference.table.assign(**{noun: difference.name}) for difference in differences]
        tables["differences"] = _together(rows, noun)
        views.append(_differences(by_size(tables["differences"]), briefs[0]))
    views.append(_effects(briefs))
    views.append(Table("Each one's own finding", tables["overview"][[noun, "finding"]]))
    warnings = [*_warnings(briefs), *_unequal_answers(briefs)]
    if len({unit_of(brief.scores) for brief in briefs}) > 1:
        warnings.append("These are not all measured in the same way. Only those that are share a scale.")
    titles = {brief.scores.title for brief in briefs}
    analysis = titles.pop() if len(titles) == 1 else "Results"
    title = f"{analysis}, side by side" if noun == "result" else f"{analysis} of {counted(len(briefs), noun)}"
    by_name = {difference.name: difference.scores for difference in differences}
    summary = _summary(briefs, tables)
    return Comparison(title, _finding(briefs, differences), views, warnings, summary, tables, differences=by_name)


def over_training(briefs: Sequence[Brief]) -> Comparison:
    last = briefs[-1]
    tables = _tables(briefs, "step", [brief.step for brief in briefs])
    effects = tables["comparison"]
    measured = measured_rows(effects.assign(component=effects.apply(row_name, axis=1)))
    final = by_size(measured[measured.step == last.step])
    leaders = measured[measured.component.isin(final.component[:_LINES_DRAWN])].rename(columns={"effect": last.label})
    caption = "The components with the largest effects at the last checkpoint."
    if not last.is_of_one_example:
        caption += " Bands are 95% intervals."
    views: list[View] = [
        figures.lines("Effects over training", leaders, x="step", y=last.label, by="component", caption=caption)
    ]
    overview = tables["overview"]
    if overview.baseline.notna().all():
        metric = last.scores.summary["metric"]
        baselines = overview.rename(columns={"baseline": metric})
        views.append(figures.lines("The unedited model", baselines, x="step", y=metric))
    views.append(_overview(tables, "checkpoint"))
    finding = joined(f"At step {last.step:,}, {last.largest}.", _onset(briefs))
    title = f"{last.scores.title} over training"
    warnings = [*last.warnings, *_unequal_answers(briefs)]
    return Comparison(title, finding, views, warnings, _summary(briefs, tables), tables)


def _finding(briefs: Sequence[Brief], differences: Sequence[Difference]) -> str:
    first, *others = briefs
    sentences = [_leader(brief) for brief in briefs[:_NAMED]]
    sentences += [baseline_sentence(brief, first, len(others)) for brief in others[:_DIFFERENCES_NAMED]]
    sentences += [difference.sentence for difference in differences[:_DIFFERENCES_NAMED]]
    if len(briefs) > _NAMED or len(differences) > _DIFFERENCES_NAMED:
        sentences.append("The tables have the rest.")
    return joined(*sentences)


def _leader(brief: Brief) -> str:
    if brief.curve_axis:
        return f"{brief.name}: {brief.findings[0]}"
    return f"In {brief.name}, {brief.largest}."


def _onset(briefs: Sequence[Brief]) -> str:
    """When the last checkpoint's largest effect is first shown to have half of its final size."""
    top = briefs[-1].top
    for brief in briefs[:-1]:
        own = (brief.table.apply(row_name, axis=1) == row_name(top)).to_numpy()
        if not brief.scores.has_effects or not own.any():
            continue
        towards = brief.scores.effects.take(own).times(1 if top.effect > 0 else -1)
        if verdicts.judge(towards, len(briefs)).above(abs(top.effect) / 2).any():
            return f"The first checkpoint at which it clearly has half of that is step {brief.step:,}."
    return ""


def _figures(briefs: Sequence[Brief], differences: Sequence[Difference]) -> list[View]:
    """Results that are measured in one way share a scale. The differences are on that of the first."""
    groups: dict[tuple[object, str | None], list[Series]] = {}
    for brief in briefs:
        series = Series(brief.name, brief.table, brief.label, brief.position_labels)
        groups.setdefault((unit_of(brief.scores), brief.curve_axis), []).append(series)
    first = briefs[0]
    if not first.curve_axis:
        for difference in differences:
            label = difference.scores._presenter.label
            series = Series(difference.title, difference.table, label, first.position_labels)
            groups[unit_of(first.scores), None].append(series)
    views: list[View] = []
    for (_, axis), every in groups.items():
        views += [curves(every, axis)] if axis else on_one_scale(every)
    return views


def _overview(tables: Mapping[str, pd.DataFrame], noun: str) -> Table:
    caption = "" if noun == "result" else "Each has a full report in its own sub-folder."
    shown = tables["overview"].drop(columns=["finding", "executor"]).dropna(axis=1, how="all")
    return Table(f"{noun.capitalize()}s", shown, caption)


def _differences(table: pd.DataFrame, first: Brief) -> Table:
    title = f"Differences from {first.name}"
    if first.is_of_one_example:
        return Table(title, without_judgements(table.drop(columns="clear")), _ABOUT_ROLES)
    return Table(title, table, joined(_ABOUT_INTERVALS, _ABOUT_ROLES))


def _effects(briefs: Sequence[Brief]) -> Table:
    """A row for each component, and a column for each result."""
    measured = measured_rows(_together([brief.table.assign(column=f"in {brief.name}") for brief in briefs]))
    keys = [key for key in KEYS if key in measured]
    wide = measured.groupby([*keys, "column"], sort=False, dropna=False).effect.first().unstack(sort=False)
    order = wide.abs().max(axis=1).sort_values(ascending=False, kind="stable").index
    caption = "An empty cell was not measured." if wide.isna().any(axis=None) else ""
    title = "Estimates" if estimated_rows(measured).any() else "Effects"
    return Table(title, wide.loc[order].reset_index().rename_axis(columns=None), caption)


def _tables(briefs: Sequence[Brief], key: str, labels: Sequence[object]) -> dict[str, pd.DataFrame]:
    effects = []
    overview = []
    for brief, label in zip(briefs, labels, strict=True):
        effects.append(main_table(brief.scores).assign(**{key: label}))
        settings = {name: brief.scores.summary.get(name) for name in ("metric", "baseline", "examples", "executor")}
        top = {"strongest": brief.top.component, "effect": brief.top.effect, "lead": brief.top.lead}
        overview.append({key: label, **settings, **top, "finding": brief.findings[0]})
    return {"comparison": _together(effects), "overview": pd.DataFrame(overview)}


def _together(tables: Sequence[pd.DataFrame], first_column: str | None = None) -> pd.DataFrame:
    table = pd.concat(tables, ignore_index=True)
    if "exact" in table:  # only the tables that have estimates mark them
        table["exact"] = table.exact.ne(False)
    if first_column:
        table.insert(0, first_column, table.pop(first_column))
    return table


def _warnings(briefs: Sequence[Brief]) -> list[str]:
    """One that all the results have is given once."""
    shared = [text for text in briefs[0].warnings if all(text in brief.warnings for brief in briefs)]
    own = [f"{brief.name}: {text}" for brief in briefs for text in brief.warnings if text not in shared]
    return [*shared, *own]


def _unequal_answers(briefs: Sequence[Brief]) -> list[str]:
    """Where no answer was given, each model has its own."""
    examples = [brief.scores.effects.examples for brief in briefs if brief.scores.has_effects]
    examples = [table for table in examples if {"clean", "answer"} <= set(table)]
    prompts = {tuple(table.clean) for table in examples}
    answers = {tuple(table.answer) for table in examples}
    if len(prompts) > 1 or len(answers) < 2:
        return []
    return ["These results have different answers, and each effect is on its own. To compare them on one, give it."]


def _summary(briefs: Sequence[Brief], tables: Mapping[str, pd.DataFrame]) -> dict[str, Any]:
    """With what all the results have in common, for the first screen."""

    def common(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in records[0].items() if all(each.get(key) == value for each in records)}

    summaries = [brief.scores.summary for brief in briefs]
    about = common([summary.get("about", {}) for summary in summaries])
    if "shape" not in about:
        about.pop("model", None)
    shared = common([{key: summary.get(key) for key in ("metric", "examples")} for summary in summaries])
    return {"analysed": tables["overview"].iloc[:, 0].tolist(), **shared, "about": about}
