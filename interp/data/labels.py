"""A column as classes to tell apart."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int

from interp.data.batch import Batch
from interp.data.columns import column_named
from interp.errors import InputError, shown

Numbers = Int[np.ndarray, " example"]


@dataclass(frozen=True, eq=False)
class Labels:
    column: str
    classes: list[str]
    """In sorted order."""
    numbers: Numbers
    """Each example's class."""
    warnings: list[str]

    @classmethod
    def of(cls, batch: Batch, column: str) -> "Labels":
        """Values that differ only in letter case or outer spaces are one class, unless nothing else differs."""
        table = batch.to_frame()
        column = column_named(column, table.columns)
        values = table[column]
        if values.map(lambda value: isinstance(value, list | dict)).any():
            raise InputError(f"the column {column} holds lists or mappings, which cannot label an example")
        texts = values.map(as_text)
        empty = (texts == "").to_numpy()
        if empty.any():
            raise InputError(f"the column {column} is empty in {batch.described.named(torch.tensor(empty))}")
        keys = texts.str.strip().str.casefold()
        if keys.nunique() <= 1:
            keys = texts
        spellings = texts.groupby(keys).agg(lambda own: list(own.value_counts().index))
        commonest = [own[0] for own in spellings]
        numbers, _ = pd.factorize(keys, sort=True)
        return cls(column, commonest, numbers, _merging_warnings(column, spellings))


def _merging_warnings(column: str, spellings: Iterable[list[str]]) -> list[str]:
    """Of the first class whose spellings differ in more than outer spaces."""
    for own in spellings:
        if len({text.strip() for text in own}) > 1:
            return [f"In the column {column}, {shown(own[0])} and {shown(own[1])} count as one."]
    return []


def as_text(value: object) -> str:
    if pd.isna(value) is True:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(value).removesuffix(".0")
    return str(value)
