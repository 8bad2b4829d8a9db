"""Phrases that studies share. What they may claim is decided in `interp.results.verdicts`."""

from collections.abc import Callable
from dataclasses import replace

import pandas as pd

from analyses.common.classes import REDUNDANT
from analyses.studies.samples import exceeds, from_counts
from interp.report.findings import named, row_name
from interp.report.words import number
from interp.results import verdicts
from interp.results.effects import Effects


def points(share: float) -> str:
    return f"{number(100 * share, 3)} points"


def would_settle(needed: int | None, unit: str = "examples") -> str:
    return "" if needed is None else f" (about {needed:,} {unit} would settle it)"


def cost(drop: Effects, of: str, looked_at: int = 1) -> str:
    """For one row of drops in a share, as in `costs 12 points of accuracy`."""
    shown = verdicts.judge(drop, looked_at)
    if shown.above().item():
        return f"costs {points(drop.mean.item())} of {of}"
    if shown.below().item():
        return f"gains {points(-drop.mean.item())} of {of}"
    if shown.within(-REDUNDANT, REDUNDANT).item():
        return f"changes {of} by under {100 * REDUNDANT:g} point"
    return f"has no clear effect on {of}{would_settle(verdicts.examples_needed(drop, looked_at=looked_at))}"


def leader(effects: Effects, written: Callable[[float], str], looked_at: int) -> str:
    """What follows "the largest is": the row with its figure, the rows that it may be, or `unclear`."""
    effects = replace(effects, chosen_from=looked_at)
    ranking = verdicts.rank(effects)
    if not ranking.differs_from_zero:
        return "unclear" + would_settle(verdicts.examples_needed(effects.take([ranking.top])))
    rows = effects.means()
    top = f"{rows.component[ranking.top]} ({written(rows.effect[ranking.top])})"
    if ranking.is_clear:
        return top
    needed = verdicts.examples_to_separate(effects, ranking)
    return f"{top}, with no clear lead over {named(rows.iloc[ranking.rivals], row_name, 2)}{would_settle(needed)}"


def harder_slices(slices: pd.DataFrame, models: int = 1) -> str:
    """A clause on where errors gather, from an evaluation's `slices`. The model is one picked from `models`."""
    rest = slices.groupby("by")[["examples", "wrong"]].transform("sum") - slices[["examples", "wrong"]]
    slices = slices[rest.examples > 0]
    rest = rest[rest.examples > 0]
    if not slices.wrong.any():
        return ""
    own = from_counts(slices.wrong, slices.examples)
    harder = slices[exceeds(own, from_counts(rest.wrong, rest.examples), models * len(slices))]
    if harder.empty:
        return "no kind of example is shown to be harder than the rest"
    kinds = named(harder.sort_values("accuracy", kind="stable"), _slice_name, 2)
    return f"errors are more common on {kinds} than on the rest"


def _slice_name(row: pd.Series) -> str:
    return f"“{row.by}: {row.value}” ({row.wrong:,} of {row.examples:,})"
