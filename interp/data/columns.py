"""What the user knows of each example besides its tokens."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError, shown


@dataclass(frozen=True, eq=False)
class Columns:
    """Some rows of a table. A sweep takes rows often, so that copies nothing but their numbers."""

    table: pd.DataFrame
    rows: Int[Tensor, " row"]

    @classmethod
    def of(cls, table: pd.DataFrame) -> "Columns":
        return cls(table, torch.arange(len(table)))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Tensor | slice) -> "Columns":
        return replace(self, rows=self.rows[rows])

    def to_frame(self) -> pd.DataFrame:
        return self.table.iloc[self.rows.numpy()].reset_index(drop=True)


def column_named(name: object, names: Iterable[str]) -> str:
    """The column that the user means, in whatever letter case."""
    names = list(names)
    alike = [name] if name in names else [other for other in names if other.lower() == str(name).lower()]
    if len(alike) != 1:
        raise InputError(f"these examples have no column {shown(name)}; they have {', '.join(names) or 'none'}")
    return str(alike[0])


def one_for_each(what: str, values: object, count: int) -> pd.Series:
    """A value for each example, in the examples' order."""
    values = values.tolist() if hasattr(values, "tolist") else values
    given = list(values) if isinstance(values, Iterable) and not isinstance(values, str | dict | set) else None
    if given is None or len(given) != count:
        got = shown(values) if given is None else len(given)
        raise InputError(f"{what} needs one value for each of the {count} examples, not {got}")
    return pd.Series(given)
