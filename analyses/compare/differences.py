"""How each result differs from the first, example by example, and which of those differences are shown."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from analyses.compare.brief import Brief
from interp.errors import InputError
from interp.report import findings
from interp.report.scores import Scores, shape_mismatch, unit_of
from interp.report.words import counted, listed, number, with_interval
from interp.results import verdicts
from interp.results.effects import Effects, Term
from interp.results.rows import by_size


@dataclass(frozen=True, eq=False)
class Difference:
    """A later result less the first."""

    name: str
    first_name: str
    scores: Scores

    @property
    def title(self) -> str:
        return f"{self.name} less {self.first_name}"

    @cached_property
    def table(self) -> pd.DataFrame:
        """`clear` is whether a row is shown to differ, allowing for all the rows of all the differences."""
        return self.scores.to_frame().assign(clear=verdicts.judge(self.scores.effects).apart_from())

    @property
    def sentence(self) -> str:
        effects = self.scores.effects
        opening = f"From {self.first_name} to {self.name},"
        comparable = verdicts.comparable_rows(effects)
        if not comparable.any():
            return f"{opening} no row was measured in both, so each difference is an estimate."
        if not (np.abs(effects.values[comparable]) > verdicts.ROUNDING).any():
            return f"{opening} no effect changes, on any example."
        ordered = by_size(self.table[comparable])
        if findings.is_one_example(effects):
            return f"{opening} on this one example, the effect changes most for {_with_change(ordered.iloc[0])}."
        clear = ordered[ordered.clear]
        if len(clear):
            share = f"{len(clear):,} of {counted(len(ordered), 'effect')}"
            verb = findings.agreeing(clear, "changes", "change")
            return f"{opening} {share} clearly {verb}: {findings.named(clear, _with_change)}."
        top = ordered.iloc[0]
        needed = verdicts.examples_needed(effects.take([top.name]), looked_at=verdicts.rows_looked_at(effects))
        change = with_interval(top.effect, top.low, top.high)
        return (
            f"{opening} no effect is shown to change. That of {findings.row_name(top)} moves by {change}, but "
            f"{findings.too_few(effects, needed)}."
        )


def paired(briefs: Sequence[Brief]) -> tuple[list[Difference], list[str]]:
    """The differences that can be taken, and a sentence for each reason why others cannot."""
    first, *others = briefs
    found: dict[str, Scores] = {}
    reasons: dict[str, list[str]] = {}
    for brief in others:
        try:
            found[brief.name] = _less(brief, first)
        except InputError as error:
            reasons.setdefault(str(error), []).append(brief.name)
    rows = sum(verdicts.rows_looked_at(scores.effects) for scores in found.values())
    differences = []
    for name, scores in found.items():
        effects = replace(scores.effects, chosen_from=rows)
        differences.append(Difference(name, first.name, replace(scores, _effects=effects)))
    notes = [
        f"The effects in {listed(names)} are not paired with those in {first.name}: {reason}."
        for reason, names in reasons.items()
    ]
    return differences, notes


def baseline_sentence(brief: Brief, first: Brief, comparisons: int) -> str:
    """Whether the unedited models score differently. That needs the same examples, but not one shape."""
    if not (brief.scores.has_effects and first.scores.has_effects) or unit_of(brief.scores) != unit_of(first.scores):
        return ""
    own = _baseline(brief.scores.effects)
    theirs = _baseline(first.scores.effects)
    if own is None or theirs is None or not _same_examples(own, theirs):
        return ""
    difference = own.less(theirs)
    if not (np.abs(difference.values) > 1e-4).any():
        return ""
    metric = first.scores.summary["metric"]
    both = f"Unedited, {metric} is {number(theirs.mean[0])} in {first.name} and {number(own.mean[0])} in {brief.name}"
    if findings.is_one_example(difference):
        return f"{both}."
    if verdicts.judge(difference, comparisons).apart_from()[0]:
        return f"{both}, which clearly differ."
    return f"{both}, which are not shown to differ."


def _less(brief: Brief, first: Brief) -> Scores:
    if mismatch := shape_mismatch(first.scores, brief.scores):
        raise InputError(f"the models have different shapes ({mismatch})")
    if unit_of(brief.scores) != unit_of(first.scores):
        raise InputError("they are measured in different ways")
    if not (brief.scores.has_effects and first.scores.has_effects):
        raise InputError("that needs a value for each example")
    if "removed" in (brief.curve_axis, first.curve_axis):
        raise InputError("each is pruned in its own order")
    if brief.has_wider_intervals or first.has_wider_intervals:
        raise InputError("a paired interval would not allow for the rows that their folds share")
    return brief.scores - first.scores


def _baseline(effects: Effects) -> Effects | None:
    if effects.baseline is None:
        return None
    term = Term(effects.baseline[None], jump=effects.terms[0].jump)
    rows = pd.DataFrame({"component": ["unedited"]})
    return Effects(rows, [term], effects.described, effects.numbers, of_share=effects.of_accuracy)


def _same_examples(own: Effects, theirs: Effects) -> bool:
    return own.examples.to_numpy().tolist() == theirs.examples.to_numpy().tolist()


def _with_change(row: pd.Series) -> str:
    return f"{findings.row_name(row)} ({'+' if row.effect > 0 else ''}{number(row.effect, 3)})"
