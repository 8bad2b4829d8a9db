"""A column as classes to tell apart."""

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
        values = table[column := column_named(column, table.columns)]
        if values.map(lambda value: isinstance(value, list | dict)).any():
            raise InputError(f"the column {column} holds lists or mappings, which cannot label an example")
        texts = values.map(as_text)
        if (empty := (texts == "").to_numpy()).any():
            raise InputError(f"the column {column} is empty in {batch.described.named(torch.tensor(empty))}")
        keys = texts.str.strip().str.casefold()
        keys = keys if keys.nunique() > 1 else texts
        spellings = texts.groupby(keys).agg(lambda own: list(own.value_counts().index))
        merged = [own for own in spellings if len({text.strip() for text in own}) > 1]
        warnings = [f"In the column {column}, {' and '.join(map(shown, own[:2]))} count as one." for own in merged[:1]]
        return cls(column, [own[0] for own in spellings], pd.factorize(keys, sort=True)[0], warnings)


def as_text(value: object) -> str:
    whole = isinstance(value, float) and value.is_integer()
    return "" if pd.isna(value) is True else str(value).removesuffix(".0" * whole)
