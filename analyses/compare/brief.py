"""What a comparison keeps of each result. It is small enough to come back from a worker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from interp.report.findings import is_one_example, row_name
from interp.report.presenter import Presenter
from interp.report.scores import CircuitScores, Scores, main_table
from interp.report.views import HeatMap
from interp.report.words import with_interval
from interp.results import verdicts
from interp.results.rows import by_size, measured_rows

_CURVE_AXES = ("removed", "layers_applied")
"""The rows of pruning and of the logit lens are points along one of these, and not separate components."""


@dataclass(frozen=True, eq=False)
class Brief:
    name: str
    step: int | None
    findings: list[str]
    warnings: list[str]
    scores: Scores
    """The main result, without its evidence. It has no effects by example if its rows are a circuit's edges."""
    position_labels: dict[str, str]
    """Each position as the result's own map labels it, with its token."""

    @classmethod
    def of(cls, name: str, step: int | None, results: Sequence[Scores]) -> "Brief":
        """The first result is the main one."""
        findings = [result.finding for result in results]
        warnings = list(dict.fromkeys(text for result in results for text in result.warnings))
        return cls(name, step, findings, warnings, _bare(results[0]), _position_labels(results[0]))

    @property
    def label(self) -> str:
        """What an effect is."""
        return self.scores._presenter.label

    @cached_property
    def table(self) -> pd.DataFrame:
        return self.scores.to_frame()

    @property
    def curve_axis(self) -> str | None:
        return next((column for column in _CURVE_AXES if column in self.table), None)

    @property
    def is_of_one_example(self) -> bool:
        return self.scores.has_effects and is_one_example(self.scores.effects)

    @cached_property
    def has_wider_intervals(self) -> bool:
        """Whether they allow for more than the examples' own variation, as those of probes do."""
        if not self.scores.has_effects:
            return False
        low, high = self.scores.effects.bounds()
        return bool((self.table.high - self.table.low > 1.001 * (high - low) + verdicts.ROUNDING).any())

    @cached_property
    def top(self) -> pd.Series:
        """The measured row with the largest effect, and whether its `lead` is clear, unclear or only an estimate.

        On one example there is nothing to judge, so a measured row has no `lead`.
        """
        if self.scores.has_effects:
            ranking = verdicts.rank(self.scores.effects, None)
            row = self.table.iloc[ranking.top]
            is_clear = ranking.is_clear
            if self.has_wider_intervals:
                is_clear &= not (self.table.high.drop(row.name) >= row.low).any()
        else:
            row = by_size(measured_rows(self.table)).iloc[0]
            is_clear = np.isnan(row.low)  # it is of the weights, so there is nothing to sample
        lead: str | None = "clear" if is_clear else "unclear"
        if self.is_of_one_example:
            lead = None
        if not row.get("exact", True):
            lead = "estimate"
        return pd.concat([row, pd.Series({"lead": lead})]).rename(row.name)

    @property
    def largest(self) -> str:
        """A clause on the top row."""
        top = self.top
        effect = with_interval(top.effect, top.low, top.high)
        if top.lead == "estimate":
            return f"{row_name(top)} has the largest estimate, {effect}"
        if self.is_of_one_example:
            return f"the largest effect on this one example is {effect}, that of {row_name(top)}"
        if top.lead == "clear":
            return f"{row_name(top)} has the largest effect, {effect}"
        return f"no effect is clearly the largest; that of {row_name(top)} is {effect}"


def _bare(scores: Scores) -> Scores:
    table = main_table(scores)
    if "position" not in table:
        table = table.join(scores.to_frame().filter(_CURVE_AXES))
    effects = None
    if scores.has_effects and not isinstance(scores, CircuitScores):
        examples = scores.effects.examples.filter(["clean", "answer"])
        effects = replace(scores.effects.take(table.index), described=examples)
    presenter = Presenter(label=scores._presenter.label)
    return Scores(scores.title, table.reset_index(drop=True), effects, presenter, dict(scores.summary))


def _position_labels(scores: Scores) -> dict[str, str]:
    maps = [view for view in scores.views if isinstance(view, HeatMap) and view.x_title.startswith("position,")]
    if len(maps) != 1 or maps[0].names is None:
        return {}
    positions = [name.partition(" at ")[2] for name in maps[0].names[0]]
    return dict(zip(positions, maps[0].x, strict=True))
