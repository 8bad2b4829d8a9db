"""An effect for each component and example. Means, intervals, groups and differences are all derived from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from interp.data.columns import SOURCE_ROW, column_named, one_for_each
from interp.errors import InputError, shown
from interp.measure import intervals

Array = np.ndarray
KEYS = ("component", "position")


@dataclass(frozen=True, eq=False)
class Term:
    """The mean of `values`, as a share of the mean of `gaps` if there are any. An example with NaN does not count."""

    values: Float[Array, "row example"]
    gaps: Float[Array, " example"] | None = None

    @property
    def denominator(self) -> Float[Array, " example"]:
        return np.ones(self.values.shape[1]) if self.gaps is None else self.gaps


@dataclass(frozen=True, eq=False)
class Effects:
    rows: pd.DataFrame
    """`component`, and `position` where it applies. A row whose `exact` is False gets no interval."""
    terms: Sequence[Term]
    """The effect is their sum. Only a difference of two results has more than one."""
    described: pd.DataFrame | Callable[[], pd.DataFrame]
    """Each example's text and columns, or what makes them when they are first wanted."""
    numbers: Int[Array, " example"]
    """Copies of one example share a number."""
    seed: int
    baseline: Float[Array, " example"] | None = None
    """The metric with nothing edited."""
    of_accuracy: bool = False
    """Whether each value is an answer lost (1), gained (-1) or neither."""
    of_share: bool = False
    """Whether each value is 1 or 0, so that the effect is a share of the examples."""

    @cached_property
    def examples(self) -> pd.DataFrame:
        return self.described if isinstance(self.described, pd.DataFrame) else self.described()

    @cached_property
    def row_numbers(self) -> Int[Array, " example"]:
        """Each example's row in the user's table, counted from 1."""
        given = self.examples.get(SOURCE_ROW)
        return given.to_numpy() if pd.api.types.is_integer_dtype(given) else np.arange(len(self.numbers)) + 1

    @cached_property
    def values(self) -> Float[Array, "row example"]:
        """Scaled so that a row's mean is its effect."""
        return sum((term.values / term.denominator.mean() for term in self.terms), np.zeros(()))

    def means(self) -> pd.DataFrame:
        """The rows with their `effect`."""
        table = self.rows.copy()
        table.insert(1, "effect", np.nanmean(self.values, 1))
        return table

    @cached_property
    def table(self) -> pd.DataFrame:
        """The rows with their `effect`, and its interval from `low` to `high`."""
        return self._among(np.ones(len(self.numbers), dtype=bool))[0]

    def per_example(self) -> pd.DataFrame:
        count, keys = len(self.numbers), [key for key in KEYS if key in self.rows]
        row, example = np.divmod(np.arange(len(self.rows) * count), count)
        own = {"example": example, "effect": self.values.ravel()}
        own |= {name: values[example] for name, values in self._of_examples().items()}
        frame = self.rows[keys].iloc[row].reset_index(drop=True).assign(**own)
        return frame.join(self.examples.iloc[example].reset_index(drop=True), rsuffix="_column")

    def by(self, labels: object) -> pd.DataFrame:
        """A share is of its own group's gap."""
        if isinstance(labels, str):
            groups = self.examples[name := column_named(labels, self.examples.columns)]
        else:
            name = str(getattr(labels, "name", None) or "group")
            groups = one_for_each("by, unless it names a column,", labels, len(self.numbers))
        try:
            codes, distinct = pd.factorize(groups, use_na_sentinel=False)
        except TypeError:
            raise InputError(f"{name} holds lists or mappings, which cannot label a group") from None
        tables = []
        for code, label in enumerate(distinct):
            table, counts = self._among(chosen := codes == code)
            table = table.assign(**{key: x[chosen].mean() for key, x in self._of_examples().items()}, examples=counts)
            table.insert(0, f"{name}_column" if name in table else name, [label] * len(table))
            tables.append(table)
        return pd.concat(tables, ignore_index=True)

    def __sub__(self, other: "Effects") -> "Effects":
        """Of the rows that both have. Two results of one row each are compared whatever their names."""
        self._require_same_examples(other)
        keys = [key for key in KEYS if key in self.rows]
        if keys != [key for key in KEYS if key in other.rows]:
            raise InputError("one of these results is by position and the other is not, so their rows do not pair up")
        own, theirs = (each.rows.astype({keys[-1]: object}).reset_index(drop=True) for each in (self, other))
        pairs = pd.merge(*(side[keys].drop_duplicates().reset_index() for side in (own, theirs)), on=keys)
        if pairs.empty and len(own) == len(theirs) == 1:
            pairs = own[keys].assign(component=own.component + " - " + theirs.component, index_x=0, index_y=0)
        if pairs.empty:
            raise InputError(
                f"these results share no row: one has {shown(own.component[0])}, and the other "
                f"{shown(theirs.component[0])}. Give the rows to be compared the same names"
            )
        rows = pairs[keys].infer_objects()
        if "exact" in own or "exact" in theirs:
            sides = ((own, pairs.index_x), (theirs, pairs.index_y))
            rows["exact"] = np.all([side.exact.to_numpy()[picked] for side, picked in sides if "exact" in side], 0)
        terms = [replace(term, values=term.values[pairs.index_x]) for term in self.terms]
        terms += [replace(term, values=-term.values[pairs.index_y]) for term in other.terms]
        baselines = [each.baseline for each in (self, other) if each.of_accuracy and each.baseline is not None]
        numbers = np.unique(np.stack([self.numbers, other.numbers]), axis=1, return_inverse=True)[1].ravel()
        of_accuracy = len(baselines) == 2 and np.array_equal(baselines[0], baselines[1])
        return Effects(rows, terms, self.examples, numbers, self.seed, None, of_accuracy)

    def _require_same_examples(self, other: "Effects") -> None:
        own, theirs = (each.examples.clean.to_numpy() for each in (self, other))
        if len(own) != len(theirs):
            difference = f"one has {len(own)} and the other {len(theirs)}"
        elif (odd := np.flatnonzero(own != theirs)).size:
            difference = f"row {odd[0] + 1} is {shown(own[odd[0]])} in one and {shown(theirs[odd[0]])} in the other"
        else:
            return
        raise InputError(f"a paired difference needs the same examples in the same order, but {difference}")

    def _of_examples(self) -> dict[str, Array]:
        found = {"baseline": self.baseline, "gap": self.terms[0].gaps if len(self.terms) == 1 else None}
        return {name: values for name, values in found.items() if values is not None}

    def _among(self, chosen: Bool[Array, " example"]) -> tuple[pd.DataFrame, Int[Array, " row"]]:
        """The table for some of the examples, and how many count in each row."""
        counted, found = ~np.isnan(self.values) & chosen, np.full((3, len(self.rows)), np.nan)
        kinds = pd.factorize(np.array([row.tobytes() for row in np.packbits(counted, axis=1)], dtype=object))[0]
        for kind in range(kinds.max() + 1):
            rows = kinds == kind
            examples = counted[rows.argmax()]
            ratios = [(term.values[rows][:, examples], term.denominator[examples]) for term in self.terms]
            if not examples.any() or any(is_no_gap(gaps) for _, gaps in ratios):
                continue
            found[0, rows] = sum(values.mean(1) / gaps.mean() for values, gaps in ratios)
            if self.of_accuracy:
                drops = self.values[rows][:, examples]
                found[1:, rows] = intervals.accuracy_drop_interval(drops, self.numbers[examples])
            elif self.of_share:
                found[1:, rows] = intervals.share_interval(self.values[rows][:, examples], self.numbers[examples])
            else:
                found[1:, rows] = intervals.ratios_interval(ratios, self.seed, self.numbers[examples])
        if "exact" in self.rows:
            found[1:, ~self.rows.exact.to_numpy(bool)] = np.nan
        table = self.rows.copy()
        for place, name in enumerate(("effect", "low", "high")):
            table.insert(place + 1, name, found[place] + 0.0)
        return table, counted.sum(1)


def is_no_gap(gaps: Float[Array, " example"]) -> bool:
    """Whether their mean is too near zero to take shares of."""
    return bool(abs(gaps.mean()) <= max(1e-4, 1e-3 * np.abs(gaps).mean()))
