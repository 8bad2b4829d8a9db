"""Phrases that findings share. What they may claim is decided in `interp.results.verdicts`."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from interp.report.words import counted, listed, number, with_interval
from interp.results import verdicts
from interp.results.effects import Effects


def row_name(row: pd.Series) -> str:
    return str(row.component) + (f" at position {row.position}" if "position" in row else "")


def with_effect(row: pd.Series) -> str:
    return f"{row_name(row)} ({number(row.effect, 3)})"


def change(metric: str, row: pd.Series, edited: float) -> str:
    """For a row whose effect is a drop, as in `takes logprob from -1 to -3, an effect of 2 (95% interval 1 to 3)`."""
    effect = with_interval(row.effect, row.low, row.high)
    return f"takes {metric} from {number(round(edited + row.effect, 9))} to {number(edited)}, an effect of {effect}"


def named(rows: pd.DataFrame, name: Callable[[pd.Series], str] = with_effect, most: int = 4) -> str:
    """The first rows, as in `L5H5 (1.2), L8H6 (0.9) and 3 more`."""
    count = len(rows) if len(rows) <= most + 1 else most
    names = [name(row) for _, row in rows.head(count).iterrows()]
    if count < len(rows):
        names.append(f"{len(rows) - count:,} more")
    return listed(names)


def agreeing(rows: Sequence[object] | pd.DataFrame, one: str, several: str) -> str:
    return one if len(rows) == 1 else several


def is_one_example(effects: Effects) -> bool:
    return len(np.unique(effects.numbers)) == 1


def too_few(effects: Effects, needed: int | None, what: str = "it") -> str:
    """As in `8 examples are too few to tell; about 50 would settle it`, with `needed` from `examples_needed`."""
    if is_one_example(effects):
        return "one example is too few to tell"
    examples = counted(len(np.unique(effects.numbers)), "example")
    if needed is None:
        return f"{examples} do not tell"
    return f"{examples} are too few to tell; about {needed:,} would settle {what}"


def standing(
    effects: Effects,
    ranking: verdicts.Ranking,
    sign: int | None = 1,
    name: Callable[[pd.Series], str] = row_name,
    what: str = "effect",
) -> str:
    """A sentence to follow the figure of the top row: whether it differs from zero, and whether it leads the others."""
    rows = int(effects.measured.sum())
    among = f"the {rows:,} measured" if not effects.measured.all() or effects.chosen_from else f"{rows:,}"
    if is_one_example(effects):
        return f"On this one example, that is the largest {what} of {among}." if rows > 1 else ""
    if not ranking.differs_from_zero:
        return _no_clear_effect(effects, ranking, what)
    if ranking.is_clear:
        return f"That is clearly the largest {what} of {among}." if rows > 1 else ""
    rivals = named(effects.means().iloc[ranking.rivals], name, 2)
    needed = verdicts.examples_to_separate(effects, ranking, sign)
    between = "that" if len(ranking.rivals) == 1 else "the first two"
    advice = "" if needed is None else f"; about {needed:,} examples would settle {between}"
    return f"Its lead over {rivals} is unclear{advice}."


def _no_clear_effect(effects: Effects, ranking: verdicts.Ranking, what: str) -> str:
    rows = verdicts.rows_looked_at(effects)
    needed = verdicts.examples_needed(effects.take([ranking.top]), looked_at=rows)
    advice = "" if needed is None else f"; about {needed:,} examples would settle it"
    if rows == 1:
        return f"That is not clearly different from zero{advice}."
    return f"As the largest {what} of {rows:,}, that could be chance{advice}."
