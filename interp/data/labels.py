"""A column as classes to tell apart, and which examples are too alike to be on both sides of a split."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy  # loads a submodule on first use
import torch
from jaxtyping import Int

from interp.data.batch import Batch
from interp.data.columns import column_named
from interp.data.repeats import distinct_numbers
from interp.errors import InputError, shown
from interp.models.tokens import stacked

Numbers = Int[np.ndarray, " example"]
GROUP_COLUMNS = ("template", "template_id", "pair", "pair_id")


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
        texts = values.map(_as_text)
        if (empty := (texts == "").to_numpy()).any():
            raise InputError(f"the column {column} is empty in {batch.described.named(torch.tensor(empty))}")
        keys = texts.str.strip().str.casefold()
        keys = keys if keys.nunique() > 1 else texts
        spellings = texts.groupby(keys).agg(lambda own: list(own.value_counts().index))
        merged = [own for own in spellings if len({text.strip() for text in own}) > 1]
        warnings = [f"In the column {column}, {' and '.join(map(shown, own[:2]))} count as one." for own in merged[:1]]
        return cls(column, [own[0] for own in spellings], pd.factorize(keys, sort=True)[0], warnings)


def _as_text(value: object) -> str:
    whole = isinstance(value, float) and value.is_integer()
    return "" if pd.isna(value) else str(value).removesuffix(".0" * whole)


def related(batch: Batch, column: str | None) -> tuple[Numbers, str | None]:
    """A number for each group of rows that must stay together, and the column that was used.

    Rows are related if they have one clean prompt, if one is the other with clean and corrupt swapped, or if they share
    a value of the column. Unless one is named, that is the first of `GROUP_COLUMNS` that has several values.
    """
    keys = [distinct_numbers(batch.inputs)]
    if batch.corrupt is not None:
        both = distinct_numbers(stacked(batch.inputs, batch.corrupt)).reshape(2, -1)
        keys.append(np.unique(np.sort(both, 0), axis=1, return_inverse=True)[1].ravel())
    known = {str(name).lower(): name for name in batch.columns.columns}
    for name in [known[name] for name in GROUP_COLUMNS if name in known] if column is None else [column]:
        if len((labels := Labels.of(batch, name)).classes) > 1 or column is not None:
            column, keys = labels.column, [*keys, labels.numbers]
            break
    rows = np.tile(np.arange(len(batch)), len(keys))
    firsts = np.concatenate([np.unique(key, return_index=True)[1][key] for key in keys])
    links = scipy.sparse.coo_array((np.ones(len(rows)), (rows, firsts)), shape=(len(batch), len(batch)))
    count, groups = scipy.sparse.csgraph.connected_components(links, directed=False)
    if count < 2:
        cause = f"one value of {column}, or are linked by their prompts" if column else "one prompt, or are one pair"
        raise InputError(f"none of these {len(batch):,} examples can be held out: they all have {cause}")
    return groups, column
