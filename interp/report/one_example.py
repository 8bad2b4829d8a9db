"""A result on one example has no intervals and no classes, so its tables and captions speak of none."""

import re
from dataclasses import replace

import pandas as pd

from interp.report.views import Figure, Table, View

_JUDGEMENTS = ("low", "high", "class")


def without_judgements(table: pd.DataFrame) -> pd.DataFrame:
    """Less the columns of intervals and classes, if they are empty."""
    return table.drop(columns=[name for name in _JUDGEMENTS if name in table and table[name].isna().all()])


def without_intervals(view: View) -> View:
    """So in any caption, what is said of a "95% interval" must be a sentence of its own."""
    if not isinstance(view, Table | Figure):
        return view
    sentences = re.split(r"(?<=\.) ", view.caption)
    view = replace(view, caption=" ".join(sentence for sentence in sentences if "95% interval" not in sentence))
    return replace(view, frame=without_judgements(view.frame)) if isinstance(view, Table) else view
