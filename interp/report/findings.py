"""Phrases that findings share. What they may claim is decided in `interp.results.verdicts`."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from interp.report.words import counted, listed, number, with_interval
from interp.results import verdicts
from interp.results.effects import Effects

Namer = Callable[[pd.Series], str]


def row_name(row: pd.Series) -> str:
    return str(row.component) + (f" at position {row.position}" if "position" in row else "")


def with_effect(row: pd.Series) -> str:
    return f"{row_name(row)} ({number(row.effect, 3)})"


def from_to(metric: str, row: pd.Series, edited: float) -> str:
    """For a row whose effect is a drop, as in `takes logprob from -1 to -3`. Its baseline is of its own examples."""
    return f"takes {metric} from {number(round(edited + row.effect, 9))} to {number(edited)}"


def change(metric: str, row: pd.Series, edited: float) -> str:
    """The same, with the effect and its interval."""
    return f"{from_to(metric, row, edited)}, an effect of {with_interval(row.effect, row.low, row.high)}"


def named(rows: pd.DataFrame, name: Namer = with_effect, most: int = 4) -> str:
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


def the_rest(effects: Effects, unclear: int, needed: int | None) -> str:
    """The sentence on the measured rows of which nothing is shown."""
    if not unclear:
        return ""
    if unclear == 1:
        return f"For one other, {too_few(effects, needed)}."
    which = "all of them" if unclear == effects.measured.sum() else f"the other {unclear:,}"
    return f"For {which}, {too_few(effects, needed, 'half of them')}."


def joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def standing(
    effects: Effects, ranking: verdicts.Ranking, sign: int | None = 1, name: Namer = row_name, what: str = "effect"
) -> str:
    """A sentence to follow the figure of the top row: whether it differs from zero, and whether it leads the others."""
    if not ranking.differs_from_zero and not is_one_example(effects):
        return _no_clear_effect(effects, ranking, what)
    return lead(effects, ranking, sign, name, what, "That")


def lead(
    effects: Effects,
    ranking: verdicts.Ranking,
    sign: int | None = 1,
    name: Namer = row_name,
    what: str = "effect",
    subject: str | None = None,
) -> str:
    """Whether the top row leads the others. `subject` is what to call its figure, if that has just been given."""
    rows = int(verdicts.comparable_rows(effects).sum())
    if rows < 2:
        return ""
    table = effects.means()
    top = name(table.iloc[ranking.top])
    among = f"the {rows:,} measured" if rows < verdicts.rows_looked_at(effects) else f"the {rows:,}"
    largest = f"{subject} is" if subject else f"{top} has"
    if is_one_example(effects):
        return f"{largest} the largest {what} of {among}, on this one example."
    if not ranking.rivals:
        return f"{largest} clearly the largest {what} of {among}."
    rivals = named(table.iloc[ranking.rivals], name, 2)
    needed = verdicts.examples_to_separate(effects, ranking, sign)
    between = "that" if len(ranking.rivals) == 1 else "the first two"
    advice = "" if needed is None else f"; about {needed:,} examples would settle {between}"
    return f"{'It' if subject else top} is not clearly ahead of {rivals}{advice}."


def _no_clear_effect(effects: Effects, ranking: verdicts.Ranking, what: str) -> str:
    rows = verdicts.rows_looked_at(effects)
    needed = verdicts.examples_needed(effects.take([ranking.top]), looked_at=rows)
    advice = "" if needed is None else f"; about {needed:,} examples would settle it"
    if rows == 1:
        return f"That is not clearly different from zero{advice}."
    return f"As the largest {what} of {rows:,}, that could be chance{advice}."
