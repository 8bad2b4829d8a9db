"""How patching is shown."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from analyses.common.estimate_views import agreement_views, ranking_sentence
from analyses.common.unit_views import unit_views
from interp.report import findings
from interp.report.maps import component_maps, position_maps
from interp.report.presenter import Presenter
from interp.report.views import Table, View
from interp.report.words import listed, number, percent, with_interval
from interp.results import verdicts
from interp.results.effects import Effects
from interp.results.result import Result
from interp.results.rows import by_size

_NEGLIGIBLE = 0.01
"""Of the gap."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PatchingView(Presenter):
    axes: Mapping[bool, pd.DataFrame]
    """Of a result by position, as `position_maps` takes them."""

    def finding(self, scores: Result) -> str:
        summary = scores.summary
        gap = (
            f"The gap in {summary['metric']} is from {number(summary['corrupt'])} on corrupt prompts to "
            f"{number(summary['baseline'])} on clean ones."
        )
        moved = "restored" if summary["direction"] == "denoise" else "destroyed"
        if summary["to"]:
            moved += f" along the direct path to {listed(summary['to'])}"
        if len(scores.effects.rows) == 1 or findings.is_one_example(scores.effects):
            sentences = [_largest(scores.effects, f"The share {moved} by")]
        else:
            sentences = _of_many(scores.effects, moved)
        return findings.joined(gap, *sentences) + ranking_sentence(scores)

    def views(self, scores: Result) -> list[View]:
        table = scores.to_frame()
        title = scores.title
        if self.axes:
            maps = position_maps(title, table, self.label, self.axes)
        else:
            maps = component_maps(title, table, self.label)
        caption = f"An effect of 1 is the whole gap in {scores.summary['metric']} between clean and corrupt prompts."
        ranked_by = scores.summary.get("ranked_by", scores.summary["metric"])
        agreement = agreement_views(scores, f"{self.label} of the gap in {ranked_by}")
        return [*maps, *agreement, Table("Effects", by_size(table), caption), *unit_views(scores)]


def _of_many(effects: Effects, moved: str) -> list[str]:
    shown = verdicts.judge(effects)
    carrying = by_size(effects.table[shown.above(_NEGLIGIBLE)])
    against = by_size(effects.table[shown.below(-_NEGLIGIBLE)])
    negligible = int(shown.within(-_NEGLIGIBLE, _NEGLIGIBLE).sum())
    unclear = int(effects.measured.sum()) - len(carrying) - len(against) - negligible
    if carrying.empty:
        sentences = [f"No part of it is shown to be {moved} by any one of {effects.measured.sum():,} patches."]
    else:
        sentences = [f"Part of it is clearly {moved} by {findings.named(carrying, _with_share)}."]
    if len(carrying) > 1:
        sentences.append(findings.first_among(effects, verdicts.rank(effects)))
    if len(against):
        verb = findings.agreeing(against, "works", "work")
        sentences.append(f"{findings.named(against, _with_share, 2)} {verb} against it.")
    if negligible:
        sentences.append(f"Taken alone, {negligible:,} {'moves' if negligible == 1 else 'move'} it by under 1%.")
    return [*sentences, findings.the_rest(effects, unclear, verdicts.examples_needed(effects, _settled))]


def _settled(shown: verdicts.Shown) -> np.ndarray:
    return shown.above(_NEGLIGIBLE) | shown.below(-_NEGLIGIBLE) | shown.within(-_NEGLIGIBLE, _NEGLIGIBLE)


def _largest(effects: Effects, opening: str) -> str:
    ranking = verdicts.rank(effects)
    top = effects.table.iloc[ranking.top]
    share = f"{opening} {findings.row_name(top)} is {with_interval(top.effect, top.low, top.high, percent)}."
    if verdicts.judge(effects).below()[ranking.top]:
        return f"{share} So it works against the answer."
    return findings.joined(share, findings.standing(effects, ranking, what="positive share"))


def _with_share(row: pd.Series) -> str:
    return f"{findings.row_name(row)} ({percent(row.effect)})"
