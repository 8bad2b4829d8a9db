"""Phrases that findings share. What they may claim is decided in `interp.results.verdicts`."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from interp.report.words import counted, listed, number, with_interval
from interp.results import verdicts
from interp.results.effects import Effects

Namer = Callable[[pd.Series], str]


def row_name(row: pd.Series) -> str:
    if "position" not in row or row.component == f"token {row.position}":
        return str(row.component)
    return f"{row.component} at position {row.position}"


def with_effect(row: pd.Series) -> str:
    return f"{row_name(row)} ({number(row.effect, 3)})"


def change(metric: str, row: pd.Series, edited: float) -> str:
    """For a row whose effect is a drop, as in `takes logprob from -1 to -3, a fall of 2 (95% interval 1 to 3)`."""
    baseline = round(edited + row.effect, 9)  # of the row's own examples
    amount = f"a fall of {with_interval(row.effect, row.low, row.high)}"
    if row.effect < 0:
        amount = f"a rise of {with_interval(-row.effect, -row.high, -row.low)}"
    return f"takes {metric} from {number(baseline)} to {number(edited)}, {amount}"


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
    return effects.distinct_examples == 1


def too_few(effects: Effects, needed: int | None) -> str:
    """As in `8 examples are too few to tell; about 50 would settle it`, with `needed` from `examples_needed`."""
    if is_one_example(effects):
        return "one example is too few to tell"
    if needed is None:
        return f"{_examples(effects)} do not tell"
    return f"{_examples(effects)} are too few to tell; about {needed:,} would settle it"


def the_rest(effects: Effects, unclear: int, needed: int | None) -> str:
    """The sentence on the measured rows of which nothing is shown."""
    if not unclear:
        return ""
    subject = "One is" if unclear == 1 else f"The other {unclear:,} are"
    if unclear == effects.measured.sum():
        subject = "It is" if unclear == 1 else "All are"
    sentence = f"{subject} unclear on {_examples(effects)}"
    if needed is None:
        return f"{sentence}."
    return f"{sentence}; about {needed:,} would settle {'it' if unclear == 1 else 'half of them'}."


def _examples(effects: Effects) -> str:
    count = effects.distinct_examples
    if count < len(np.unique(effects.numbers)):
        return f"the {counted(count, 'example')} that this applies to"
    return counted(count, "example")


def joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def standing(effects: Effects, ranking: verdicts.Ranking, sign: int | None = 1, what: str = "effect") -> str:
    """A sentence to follow the figure of the top row: whether it differs from zero, and whether it leads the others."""
    size = effects.mean[ranking.top]
    several = verdicts.comparable_rows(effects).sum() > 1
    if size == 0 or (sign is not None and sign * size < 0):
        none = f"None has any {what} on average." if several and sign is not None else ""
        if several and not effects.mean[verdicts.comparable_rows(effects)].any():
            none = "The others are zero too."
        return joined(_side_of_zero(effects, ranking) if size else "", none)
    if ranking.differs_from_zero or is_one_example(effects):
        return lead(effects, ranking, sign, what)
    return _side_of_zero(effects, ranking)


def lead(effects: Effects, ranking: verdicts.Ranking, sign: int | None = 1, what: str = "effect") -> str:
    """Whether the top row, whose figure has just been given, leads the others."""
    rows = int(verdicts.comparable_rows(effects).sum())
    if rows < 2:
        return ""
    among = f"the {rows:,} measured" if rows < verdicts.rows_looked_at(effects) else f"the {rows:,}"
    table = effects.means()
    if is_one_example(effects):
        tied = [row for row in ranking.rivals if effects.mean[row] == effects.mean[ranking.top]]
        if tied:
            return f"On this one example, it ties with {named(table.iloc[tied], row_name, 2)}."
        return f"On this one example, that is the largest {what} of {among}."
    if not ranking.rivals:
        return f"That is clearly the largest {what} of {among}."
    rivals = named(table.iloc[ranking.rivals], row_name, 2)
    between = "that" if len(ranking.rivals) == 1 else "the first two"
    advice = _advice(verdicts.examples_to_separate(effects, ranking, sign), between)
    return f"It is not clearly ahead of {rivals}{advice}."


def first_among(effects: Effects, ranking: verdicts.Ranking) -> str:
    """For a finding that has just listed the rows that matter: whether one of them is shown to come first."""
    if not ranking.is_clear:
        return "None is clearly the largest."
    return f"{row_name(effects.rows.iloc[ranking.top])} is clearly the largest."


def _side_of_zero(effects: Effects, ranking: verdicts.Ranking) -> str:
    if is_one_example(effects):
        return ""
    if verdicts.judge(effects).apart_from()[ranking.top]:
        return "That is clearly not zero."
    rows = verdicts.rows_looked_at(effects)
    advice = _advice(verdicts.examples_needed(effects.take([ranking.top]), looked_at=rows), "it")
    if rows == 1:
        return f"That is not clearly different from zero{advice}."
    return f"With {rows:,} tried, that could be chance{advice}."


def _advice(needed: int | None, what: str) -> str:
    return "" if needed is None else f"; about {needed:,} examples would settle {what}"
