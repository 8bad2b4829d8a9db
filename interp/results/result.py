"""The numbers of a result. `Scores`, in `interp.report`, adds the words and figures."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
from torch import Tensor

from interp.errors import InputError, option, whole_number
from interp.results.arrays import as_array, with_places
from interp.results.effects import Effects
from interp.results.rows import estimated_rows, measured_first

DIRECTIONS_FILE = "directions.safetensors"
PER_TOKEN = "per-token"
"""The name of that table."""


class Result:
    """All that a finding or a figure is made from, and the ways to read it."""

    title: str
    _table: pd.DataFrame
    """Unless it has intervals of its own, its index names rows of `_effects`."""
    _effects: Effects | None
    summary: Mapping[str, Any]
    tables: Mapping[str, pd.DataFrame]
    _ranked: Sequence[str] | None
    """The components from most to least important, where that is not by the size of the effect."""
    files: Mapping[str, bytes]

    @property
    def baseline(self) -> float | None:
        """The metric with nothing edited, on the clean prompts."""
        return self.summary.get("baseline")

    @property
    def directions(self) -> dict[str, Tensor]:
        """What `probe` or `steer` found, by component: each `[feature]` or `[rank, feature]`, for `Add` and `Project`.

        With several positions, a name is like `L8.resid_post@last`.
        """
        if DIRECTIONS_FILE not in self.files:
            raise InputError("this result has no directions; probe and steer find them")
        return safetensors.torch.load(self.files[DIRECTIONS_FILE])

    @property
    def has_effects(self) -> bool:
        """Whether there is a value for each example."""
        return self._effects is not None

    @property
    def effects(self) -> Effects:
        if self._effects is None:
            raise InputError(
                "this result has no value for each example: it is of the weights alone, or its folder has only tables"
            )
        return self._effects

    @property
    def per_example(self) -> pd.DataFrame:
        """A row for each component and `example`, counted from 0, with its `effect` and the example's own columns."""
        return self.effects.per_example()

    @property
    def per_token(self) -> pd.DataFrame:
        """After `by_token=True`: a row for each component, `example` and `token` of its answer, with its `effect`.

        `index` counts the answer's tokens from 0. For `logprob`, `logit_diff` and `kl`, it adds up to `per_example`.
        """
        if PER_TOKEN not in self.tables:
            raise InputError(f"this result has no effect for each token; measure it with {option('by_token')}")
        return self.tables[PER_TOKEN].copy()

    def to_frame(self) -> pd.DataFrame:
        """`component`, `effect`, `low`, `high`, `position` where it applies, and what else the analysis measured.

        Then come `layer`, `head`, `neuron`, `expert` and `stack`, if some component has one.
        """
        table = self._table.copy()
        if "low" not in table:
            table.insert(2, "low", self.effects.table.low)
            table.insert(3, "high", self.effects.table.high)
        return with_places(table)

    def to_array(
        self, column: str = "effect", *, site: str | None = None, stack: str | None = None, estimates: bool = False
    ) -> np.ndarray:
        """A column of `to_frame()` as `[layer, head]`, with NaN where nothing was measured. So is `np.asarray(scores)`.

        Neurons and experts take the place of heads, and other components have only `[layer]`. A result by position has
        `position` as its last axis. Among several kinds of component the heads are taken, unless you give a `site` such
        as `"mlp_out"`. Of an encoder-decoder, give a `stack`: `"enc"`, `"dec"` or `"cross"`. A screen's estimates are
        NaN, unless `estimates` is true.
        """
        sizes = self.summary.get("about", {}).get("sizes", {})
        return as_array(self.to_frame(), sizes, column, site, stack, estimates)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.to_array(), dtype)

    def top(self, count: int = 5) -> list[str]:
        """The rows with the largest effects of either sign: names that any analysis accepts, or your own for edits.

        Measured rows come before any that are only estimates.
        """
        count = whole_number("count", count, 0)
        ranked = self._ranked or measured_first(self._table).component.drop_duplicates()
        return list(ranked)[:count]

    def by(self, column: str | Iterable[object]) -> pd.DataFrame:
        """Effects and intervals for each value of one of the examples' columns, or of a label for each example."""
        return self.effects.by(column)

    def __getitem__(self, component: str) -> float:
        """One component's effect. One that is only an estimate says so when it is printed."""
        names = self._table.component
        if component in set(names):
            rows = self._table[names == component]
        else:
            rows = self._table[names.str.lower() == str(component).lower()]
        if len(rows) != 1:
            raise InputError(f"these scores have {len(rows)} rows for {component!r}; see to_frame()")
        effect = float(rows.effect.iloc[0])
        return _Estimate(effect) if estimated_rows(rows).any() else effect


class _Estimate(float):
    def __repr__(self) -> str:
        return f"{float(self)!r} (an estimate)"
