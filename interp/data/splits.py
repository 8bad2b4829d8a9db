"""The one splitter. Whatever chooses on some rows and reports on others gets them here, with related rows together."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads a submodule on first use
from jaxtyping import Bool, Int

from interp.data.batch import Batch
from interp.data.entities import numbered, possible_entities
from interp.data.labels import Labels, Numbers, as_text
from interp.data.prompts import own_prompts, without_shots_from
from interp.data.repeats import distinct_numbers
from interp.errors import InputError, option
from interp.models.text import TokenizerCodec
from interp.models.tokens import stacked

Fold = Bool[np.ndarray, " example"]
"""The examples that are held out."""
Keys = Int[np.ndarray, "*key example"]
"""One or several for each row. Rows that share one are related."""

GROUP_COLUMNS = ("template", "template_id", "pair", "pair_id")
FOLDS = 5
_LARGEST_GROUP = 1 / 3
"""A relation that we find ourselves is passed over if it would put more than this share of the rows in one group."""


@dataclass(frozen=True, eq=False)
class Groups:
    """Rows that are too alike to be on both sides of a split."""

    numbers: Numbers
    """Each row's group, from 0 in order of first appearance."""
    reasons: tuple[str, ...] = ()
    """What the rows of a group share."""
    column: str | None = None

    @property
    def count(self) -> int:
        return int(self.numbers.max()) + 1

    @property
    def largest(self) -> int:
        return int(np.bincount(self.numbers).max())

    def summary(self) -> dict[str, Any]:
        return {"group": self.column, "grouped_by": list(self.reasons), "groups": self.count}

    def joined(self, keys: Keys, reason: str, column: str | None = None) -> "Groups":
        """With the groups that share a key made one."""
        keys = np.atleast_2d(keys)
        size = self.count + int(keys.max()) + 1
        ends = (np.tile(self.numbers, len(keys)), self.count + keys.ravel())
        links = scipy.sparse.coo_array((np.ones(keys.size), ends), shape=(size, size))
        components = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
        numbers = pd.factorize(components[self.numbers])[0]
        if numbers.max() + 1 == self.count:
            return self
        return Groups(numbers, (*self.reasons, reason), self.column or column)

    def require_several(self) -> None:
        if self.count > 1:
            return
        rows = len(self.numbers)
        cause = f"they are all linked by {' or '.join(self.reasons)}" if self.reasons else "there is only one"
        remedy = f"name another column with {option('group', 'COLUMN')}" if self.column else "add some that differ"
        raise InputError(
            f"this needs at least two different examples, one to choose with and one to measure on, but of these "
            f"{rows:,} none can be held out: {cause}; {remedy}"
        )

    def half(self, seed: int) -> Fold:
        """Whole groups, drawn at random, with about half of the rows."""
        self.require_several()
        order = _shuffled(self.count, seed)
        taken = np.bincount(self.numbers)[order].cumsum()[:-1]
        count = int(np.abs(taken - len(self.numbers) / 2).argmin()) + 1
        return np.isin(self.numbers, order[:count])

    def stratified_half(self, labels: Numbers, seed: int) -> Fold:
        """The same, with about half of each class. Each group goes to the side that is shorter of its classes."""
        self.require_several()
        counts = pd.crosstab(self.numbers, labels).to_numpy()
        order = _shuffled(self.count, seed)
        taken = np.zeros(self.count, dtype=bool)
        surplus = np.zeros(counts.shape[1], dtype=int)
        for group in order[np.argsort(-counts[order].sum(1), kind="stable")]:
            taken[group] = (surplus @ counts[group] or surplus.sum()) <= 0
            surplus += counts[group] if taken[group] else -counts[group]
        return taken[self.numbers]

    def folds(self, labels: Numbers, seed: int) -> list[Fold]:
        """Each group is in one fold, and the classes are spread as evenly as that allows."""
        from sklearn.model_selection import StratifiedGroupKFold

        self.require_several()
        count = min(FOLDS, self.count, int(np.bincount(labels).max()))
        splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed % 2**32)
        with warnings.catch_warnings(action="ignore"):  # of a class with fewer examples than there are folds
            tests = [test for _, test in splitter.split(self.numbers, labels, self.numbers)]
        return [np.isin(np.arange(len(labels)), test) for test in tests if len(test)]


@dataclass(frozen=True, eq=False)
class Split:
    choosing: Batch
    reporting: Batch
    groups: Groups
    left_out: int = 0
    """How many rows are on neither side, because they were given for one and are related to rows of the other."""
    warnings: tuple[str, ...] = ()

    def summary(self) -> dict[str, Any]:
        return {**self.groups.summary(), "related_left_out": self.left_out}


def split(
    data: Batch,
    seed: int,
    *,
    validation: Batch | None = None,
    group: str | None = None,
    labels: Labels | None = None,
    stratified: bool = False,
) -> Split:
    """Rows to choose with, from `validation` or else half of `data`, and unrelated rows of `data` to report on.

    A `stratified` half has half of each class of the `labels`. No row that reports is a shot of one that chooses.
    """
    if validation is not None:
        rows = _kept_apart(validation, data, group, seed)
    else:
        groups = find_groups([data], group, labels)
        choosing = groups.stratified_half(labels.numbers, seed) if stratified and labels else groups.half(seed)
        rows = Split(_taken(data, choosing), _taken(data, ~choosing), groups)
    return replace(rows, choosing=without_shots_from(rows.choosing, rows.reporting))


def _taken(batch: Batch, rows: Fold) -> Batch:
    """Reports call the rows by their numbers in the user's table."""
    if rows.all():
        return batch
    taken = batch[rows]
    return replace(taken, extras=taken.described.alone(numbers=batch.described.row_numbers[rows]))


def find_groups(batches: Sequence[Batch], group: str | None = None, labels: Labels | None = None) -> Groups:
    """Of the batches' rows, one batch after another.

    Rows with one prompt, a pair and its reverse, and rows with one value of the column `group` are always together.
    Other relations count unless they would glue the rows together, or leave a class of `labels` in a single group.
    """
    has_shots = any(batch.described.shots for batch in batches)
    clean, corrupt = _numbers_without_shots(batches) if has_shots else _prompt_numbers(batches)
    groups = _of_equal_prompts(clean, corrupt)
    if group is not None:
        groups = _by_named_column(groups, batches, group)
    elif len(batches) == 1:  # two files may each number their own templates and pairs
        groups = _by_usual_columns(groups, batches[0], labels)
    among_clean = np.where(np.isin(corrupt, clean), corrupt, clean)
    shared = {"one's corrupt prompt being another's clean one": [clean, among_clean]}
    if len(batches) == 1:  # many rows may share a baseline, and between two files that would cost most of them
        shared["the corrupt prompt"] = [corrupt]
    for reason, keys in shared.items():
        wider = groups.joined(np.array(keys), reason)
        if _stays_apart(wider, groups, labels):
            groups = wider
    if group is None and isinstance(batches[0].codec, TokenizerCodec):  # bare ids and a task's symbols name nothing
        groups = _by_entity(groups, batches, labels)
    return groups


def _prompt_numbers(batches: Sequence[Batch]) -> tuple[Numbers, Numbers]:
    """Of the clean prompts and the corrupt ones, in one numbering. A row with no corrupt prompt has its clean one."""
    clean = [batch.inputs for batch in batches]
    corrupt = [batch.inputs if batch.corrupt is None else batch.corrupt for batch in batches]
    numbers = distinct_numbers(stacked(*clean, *corrupt)).reshape(2, -1)
    return numbers[0], numbers[1]


def _numbers_without_shots(batches: Sequence[Batch]) -> tuple[Numbers, Numbers]:
    """The same, of each row's own text."""
    clean: list[str] = []
    corrupt: list[str] = []
    for batch in batches:
        own = own_prompts(batch)
        rows = batch.described.own_rows
        clean += own
        corrupt += own if rows is None else [row.corrupt or row.clean for row in rows]
    numbers = numbered(clean + corrupt).reshape(2, -1)
    return numbers[0], numbers[1]


def _of_equal_prompts(clean: Numbers, corrupt: Numbers) -> Groups:
    unordered = np.sort([clean, corrupt], axis=0)
    pairs = np.unique(unordered, axis=1, return_inverse=True)[1].ravel()
    groups = Groups(np.arange(len(clean)))
    groups = groups.joined(clean, "the prompt")
    return groups.joined(pairs, "being a pair and its reverse")


def _by_named_column(groups: Groups, batches: Sequence[Batch], column: str) -> Groups:
    each = [Labels.of(batch, column) for batch in batches]
    values = [labels.classes[number].strip().casefold() for labels in each for number in labels.numbers]
    name = each[0].column
    return replace(groups.joined(numbered(values), f"the column {name}"), column=name)


def _by_usual_columns(groups: Groups, batch: Batch, labels: Labels | None) -> Groups:
    """The first may make large groups, since its name says that they are meant."""
    table = batch.columns
    names = {str(name).lower(): name for name in table.columns}
    for name in [names[usual] for usual in GROUP_COLUMNS if usual in names]:
        values = [as_text(value).strip().casefold() for value in table[name]]
        wider = groups.joined(numbered(values), f"the column {name}", name)
        largest = 0.9 if groups.column is None else _LARGEST_GROUP
        if _stays_apart(wider, groups, labels, largest):
            groups = wider
    return groups


def _by_entity(groups: Groups, batches: Sequence[Batch], labels: Labels | None) -> Groups:
    """By one kind of entity alone: cities and their countries together would link every row to every other.

    It is the kind with the most entities in several rows; of equals, that whose rows stand together; then the first.
    """
    tables = [batch.to_frame().assign(clean=own_prompts(batch)) for batch in batches]
    table = pd.concat(tables, join="inner", ignore_index=True)
    usable = []
    for entities in possible_entities(table):
        wider = groups.joined(entities.numbers, entities.description, entities.column)
        is_chain = 2 * wider.count < min(groups.count, entities.numbers.max() + 1)
        if not is_chain and _stays_apart(wider, groups, labels):
            usable.append(wider)

    def merit(wider: Groups) -> tuple[int, int]:
        groups_of_several = int((np.bincount(wider.numbers) > 1).sum())
        neighbours_in_one_group = int((np.diff(wider.numbers) == 0).sum())
        return groups_of_several, neighbours_in_one_group

    return max(usable, key=merit, default=groups)


def _stays_apart(wider: Groups, groups: Groups, labels: Labels | None, largest: float = _LARGEST_GROUP) -> bool:
    if wider.largest > max(groups.largest, largest * len(groups.numbers)):
        return False
    return labels is None or _learnable(wider, labels) >= 0.9 * _learnable(groups, labels)


def _learnable(groups: Groups, labels: Labels) -> int:
    """How many rows have a class that another group has too."""
    groups_of_class = pd.Series(groups.numbers).groupby(labels.numbers).transform("nunique")
    return int((groups_of_class > 1).sum())


def _kept_apart(validation: Batch, data: Batch, group: str | None, seed: int) -> Split:
    """A group that is on both sides leaves `validation`, as long as that keeps half its rows, and otherwise `data`."""
    groups = find_groups([data, validation], group)
    if groups.count == 1 and group is None:
        same = "The validation data hold the same example as the data, so nothing here is held out."
        return Split(validation, data, groups, warnings=(same,))
    groups.require_several()
    of_data, of_validation = np.split(groups.numbers, [len(data)])
    choosing = ~np.isin(of_validation, of_data)
    reporting = np.ones(len(data), dtype=bool)
    for number in _shuffled(groups.count, seed):
        if choosing.sum() >= max(1, len(validation) // 2):
            break
        rest = reporting & (of_data != number)
        if rest.any() and number in of_validation:
            choosing |= of_validation == number
            reporting = rest
    if not choosing.any():
        raise InputError("every row of the validation data is related to the data; leave the validation data out")
    left_out = int((~choosing).sum() + (~reporting).sum())
    overlap = _overlap_warnings(groups, reporting)
    return Split(_taken(validation, choosing), _taken(data, reporting), groups, left_out, overlap)


def _overlap_warnings(groups: Groups, reporting: Fold) -> tuple[str, ...]:
    if reporting.all():
        return ()
    return (
        f"Most of the validation rows are related to the data, by {' or '.join(groups.reasons)}. So those rows were "
        f"shared out, and {reporting.sum():,} of the {len(reporting):,} examples are measured. To measure them all, "
        "give validation data that differ from them.",
    )


def _shuffled(count: int, seed: int) -> Int[np.ndarray, " group"]:
    return np.random.default_rng(seed).permutation(count).argsort()
