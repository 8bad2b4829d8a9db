"""An effect for each component and example. Means, intervals, groups and differences are all derived from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from interp.data.columns import SOURCE_ROW, column_named, one_for_each
from interp.errors import InputError, shown
from interp.results.intervals import ALPHA, Bounds, Means, PairedProportions, Proportions, Sample

Array = np.ndarray
KEYS = ("component", "position")


@dataclass(frozen=True, eq=False)
class Term:
    """The mean of `values`, as a share of the mean of `gaps` if there are any. An example with NaN does not count."""

    values: Float[Array, "row example"]
    gaps: Float[Array, " example"] | None = None
    jump: float = 0.0
    """For a metric that stays as it is or else jumps, as that of a text does: how far. A sample may hold no jump."""

    @property
    def denominator(self) -> Float[Array, " example"]:
        return np.ones(self.values.shape[1]) if self.gaps is None else self.gaps

    @property
    def is_of_accuracy(self) -> bool:
        """Whether it is a share of a gap in which each example is lost, gained or neither."""
        return self.gaps is not None and bool(np.isin(self.gaps, (-1, 0, 1)).all())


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
    baseline: Float[Array, " example"] | None = None
    """The metric with nothing edited."""
    of_accuracy: bool = False
    """Whether each value is an answer lost (1), gained (-1) or neither."""
    of_share: bool = False
    """Whether each value is 1 or 0, so that the effect is a share of the examples."""
    chosen_from: int | None = None
    """How many rows there were, if these were picked from them on the same examples."""

    @classmethod
    def of(
        cls,
        values: ArrayLike,
        names: Sequence[object] | None = None,
        *,
        numbers: Int[Array, " example"] | None = None,
        of_accuracy: bool = False,
        of_share: bool = False,
    ) -> "Effects":
        """From bare `values[row, example]`, to be judged. Unless `numbers` says otherwise, the examples all differ."""
        table = np.atleast_2d(np.asarray(values, dtype=float))
        rows = pd.DataFrame({"component": list(map(str, range(len(table)) if names is None else names))})
        indices = np.arange(table.shape[1])
        described = pd.DataFrame({"clean": indices})
        numbers = indices if numbers is None else numbers
        return cls(rows, [Term(table)], described, numbers, of_accuracy=of_accuracy, of_share=of_share)

    @cached_property
    def examples(self) -> pd.DataFrame:
        return self.described if isinstance(self.described, pd.DataFrame) else self.described()

    @cached_property
    def row_numbers(self) -> Int[Array, " example"]:
        """Each example's row in the user's table, counted from 1."""
        given = self.examples.get(SOURCE_ROW)
        return given.to_numpy() if pd.api.types.is_integer_dtype(given) else np.arange(len(self.numbers)) + 1

    @cached_property
    def counted(self) -> Bool[Array, "row example"]:
        """The examples that count in each row."""
        return ~np.isnan(sum(term.values for term in self.terms))

    @cached_property
    def measured(self) -> Bool[Array, " row"]:
        """False where a row is only an estimate."""
        return self.rows.exact.to_numpy(bool) if "exact" in self.rows else np.ones(len(self.rows), dtype=bool)

    @cached_property
    def values(self) -> Float[Array, "row example"]:
        """Scaled so that a row's mean is its effect."""
        values = np.zeros(self.counted.shape)
        for term in self.terms:
            values += term.values if term.gaps is None else term.values / self.mean_gap(term.gaps)[:, None]
        return values

    @cached_property
    def mean(self) -> Float[Array, " row"]:
        return self.mean_of(self.values) + 0.0

    @cached_property
    def sample(self) -> Sample:
        if self.of_accuracy:
            return PairedProportions.of(self.values, self.numbers)
        if self.of_share:
            return Proportions.of(self.values, self.numbers)
        means = Means.of_ratios([(term.values, term.denominator) for term in self.terms], self.numbers)
        if jump := max(term.jump for term in self.terms):
            return replace(means, step=jump / means.count)
        gaps = [term.denominator for term in self.terms if term.is_of_accuracy]
        if not gaps:
            return means
        with np.errstate(divide="ignore"):
            steps = [1 / np.abs(self.mean_of(each) * means.count) for each in gaps]
        return replace(means, step=np.max(steps, axis=0))

    @cached_property
    def gap_samples(self) -> list[Sample]:
        """Of the gaps that each row is a share of, if any."""
        samples: list[Sample] = []
        for term in self.terms:
            if term.gaps is not None:
                kind = PairedProportions if term.is_of_accuracy else Means
                samples.append(kind.of(np.where(self.counted, term.gaps, np.nan), self.numbers))
        return samples

    @cached_property
    def distinct_examples(self) -> int:
        """How many different examples count, in the row that has the most."""
        return len(np.unique(self.numbers[self.counted[self.counted.sum(1).argmax()]]))

    def mean_of(self, values: ArrayLike) -> Float[Array, " row"]:
        """For each row, the mean over the examples that count in it, of `values[example]` or `values[row, example]`."""
        with np.errstate(invalid="ignore"):
            return np.where(self.counted, np.asarray(values), 0).sum(1) / self.counted.sum(1)

    def bounds(self, alpha: float = ALPHA, growth: float = 1.0) -> Bounds:
        """Each row's interval. An estimate has none."""
        low, high = self.sample.bounds(alpha, growth)
        known = self.measured & ~np.isnan(self.mean)
        return np.where(known, low, np.nan) + 0.0, np.where(known, high, np.nan) + 0.0

    def means(self) -> pd.DataFrame:
        """The rows with their `effect` and, if some rows leave examples out, the number of `examples` in each."""
        table = self.rows.copy()
        table.insert(1, "effect", self.mean)
        if not self.counted.all():
            table["examples"] = self.counted.sum(1)
        return table

    @cached_property
    def table(self) -> pd.DataFrame:
        """The same, with each effect's 95% interval from `low` to `high`."""
        table = self.means()
        low, high = self.bounds()
        table.insert(2, "low", low)
        table.insert(3, "high", high)
        return table

    def take(self, rows: ArrayLike) -> "Effects":
        """Some of the rows, by number or by mask, as a family of their own."""
        picked = np.arange(len(self.rows))[np.asarray(rows)]
        terms = [replace(term, values=term.values[picked]) for term in self.terms]
        return replace(self, rows=self.rows.iloc[picked].reset_index(drop=True), terms=terms)

    def times(self, sign: int) -> "Effects":
        """With -1, the negated effects."""
        if sign == 1:
            return self
        terms = [replace(term, values=-term.values) for term in self.terms]
        return replace(self, terms=terms, of_accuracy=self.of_accuracy or self.of_share, of_share=False)

    def less(self, other: "Effects") -> "Effects":
        """Row by row, paired over the examples that count in both. `other` has as many rows, or one for them all."""
        shape = self.counted.shape
        negated = [replace(term, values=np.broadcast_to(-term.values, shape)) for term in other.terms]
        rows = self.rows.copy()
        if "exact" in self.rows or "exact" in other.rows:
            rows["exact"] = self.measured & other.measured
        both_numbers = np.stack([self.numbers, other.numbers])
        numbers = np.unique(both_numbers, axis=1, return_inverse=True)[1].ravel()
        difference = Effects(rows, [*self.terms, *negated], self.described, numbers, chosen_from=self.chosen_from)
        of_counts = all(each.of_accuracy or each.of_share for each in (self, other))
        if of_counts and not (np.abs(difference.values) > 1).any():
            return replace(difference, of_accuracy=True)
        return difference

    def per_example(self) -> pd.DataFrame:
        count = len(self.numbers)
        keys = [key for key in (*KEYS, "exact") if key in self.rows]
        row, example = np.divmod(np.arange(len(self.rows) * count), count)
        frame = self.rows[keys].iloc[row].reset_index(drop=True)
        frame["example"] = example
        frame["effect"] = self.values.ravel()
        for name, values in self._of_examples().items():
            frame[name] = values[example]
        return frame.join(self.examples.iloc[example].reset_index(drop=True), rsuffix="_column")

    def among(self, chosen: Bool[Array, " example"]) -> "Effects":
        """On some of the examples. A share is of their own gap."""
        terms = [Term(t.values[:, chosen], None if t.gaps is None else t.gaps[chosen], t.jump) for t in self.terms]
        baseline = None if self.baseline is None else self.baseline[chosen]
        return replace(
            self, terms=terms, described=lambda: self.examples[chosen], numbers=self.numbers[chosen], baseline=baseline
        )

    def groups(self, labels: object) -> tuple[str, list[tuple[object, "Effects"]]]:
        """What the labels are called, and each label with the effects on its examples."""
        if isinstance(labels, str):
            name = column_named(labels, self.examples.columns)
            values = self.examples[name]
        else:
            name = str(getattr(labels, "name", None) or "group")
            values = one_for_each("by, unless it names a column,", labels, len(self.numbers))
        try:
            codes, distinct = pd.factorize(values, use_na_sentinel=False)
        except TypeError:
            raise InputError(f"{name} holds lists or mappings, which cannot label a group") from None
        return name, [(label, self.among(codes == code)) for code, label in enumerate(distinct)]

    def by(self, labels: object) -> pd.DataFrame:
        name, groups = self.groups(labels)
        tables = []
        for label, group in groups:
            table = group.table.drop(columns="examples", errors="ignore")
            for key, values in group._of_examples().items():
                table[key] = group.mean_of(values)
            table["examples"] = group.counted.sum(1)
            table.insert(0, f"{name}_column" if name in table else name, [label] * len(table))
            tables.append(table)
        return pd.concat(tables, ignore_index=True)

    def __sub__(self, other: "Effects") -> "Effects":
        """Of the rows that both have. Two results of one row each are compared whatever their names."""
        self._require_same_examples(other)
        keys = [key for key in KEYS if key in self.rows]
        if keys != [key for key in KEYS if key in other.rows]:
            raise InputError("one of these results is by position and the other is not, so their rows do not pair up")
        own = self.rows.astype({keys[-1]: object}).reset_index(drop=True)
        theirs = other.rows.astype({keys[-1]: object}).reset_index(drop=True)
        own_keys = own[keys].drop_duplicates().reset_index()
        their_keys = theirs[keys].drop_duplicates().reset_index()
        pairs = own_keys.merge(their_keys, on=keys)
        if pairs.empty and len(own) == len(theirs) == 1:
            pairs = own[keys].assign(component=own.component + " - " + theirs.component, index_x=0, index_y=0)
        if pairs.empty:
            raise InputError(
                f"these results share no row: one has {shown(own.component[0])}, and the other "
                f"{shown(theirs.component[0])}. Give the rows to be compared the same names"
            )
        first = self.take(pairs.index_x)
        rows = pairs[keys].infer_objects()
        if "exact" in own:
            rows["exact"] = first.measured
        return replace(first, rows=rows).less(other.take(pairs.index_y))

    def _require_same_examples(self, other: "Effects") -> None:
        own = self.examples.clean.to_numpy()
        theirs = other.examples.clean.to_numpy()
        if len(own) != len(theirs):
            difference = f"one has {len(own)} and the other {len(theirs)}"
        elif (own == theirs).all():
            return
        else:
            row = np.flatnonzero(own != theirs)[0]
            difference = f"row {row + 1} is {shown(own[row])} in one and {shown(theirs[row])} in the other"
        raise InputError(f"a paired difference needs the same examples in the same order, but {difference}")

    def _of_examples(self) -> dict[str, Array]:
        found = {"baseline": self.baseline, "gap": self.terms[0].gaps if len(self.terms) == 1 else None}
        return {name: values for name, values in found.items() if values is not None}

    def mean_gap(self, gaps: Float[Array, " example"]) -> Float[Array, " row"]:
        """The mean gap of each row's examples; NaN where it is too near zero to take shares of."""
        mean = self.mean_of(gaps)
        return np.where(_near_zero(mean, self.mean_of(np.abs(gaps))), np.nan, mean)


def is_no_gap(gaps: Float[Array, " example"]) -> bool:
    """Whether their mean is too near zero to take shares of."""
    return bool(_near_zero(gaps.mean(), np.abs(gaps).mean()))


def _near_zero(mean: Array, size: Array) -> Array:
    return np.abs(mean) <= np.maximum(1e-4, 1e-3 * size)
