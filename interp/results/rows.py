"""Ordering and choosing the rows of a table of effects."""

import pandas as pd


def by_size(table: pd.DataFrame, column: str = "effect") -> pd.DataFrame:
    return table.sort_values(column, key=abs, ascending=False, kind="stable")


def estimated_rows(table: pd.DataFrame) -> pd.Series:
    """True for each row of a screened result that is only an estimate."""
    if pd.api.types.is_bool_dtype(table.get("exact")):
        return ~table.exact
    return pd.Series(False, table.index)


def measured_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Without the estimates, unless there are no other rows."""
    estimated = estimated_rows(table)
    return table if estimated.all() else table[~estimated]


def measured_first(table: pd.DataFrame) -> pd.DataFrame:
    """By size, with any estimates last."""
    table = by_size(table)
    order = estimated_rows(table).to_numpy().argsort(kind="stable")
    return table.iloc[order]
