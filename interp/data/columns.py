"""What the user knows of each example besides its tokens."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.data.corrupt_spans import CorruptLocator
from interp.data.ids import rows_named
from interp.data.layout import Layout, Rendered
from interp.data.promptfile import Row
from interp.data.roles import names_meant
from interp.data.shots import Shots
from interp.data.spans import Located, Locator, as_spans
from interp.data.templates import Filled
from interp.errors import InputError, shown
from interp.models.feed import one_range
from interp.models.text import Codec
from interp.models.tokens import unpadded

SOURCE_ROW = "source_row"


@dataclass(frozen=True, eq=False)
class Described:
    """Examples as they were first given. Batches that are cut or corrupted from them keep their columns and spans."""

    inputs: Int[Tensor, "row position"]
    codec: Codec
    given: pd.DataFrame | None = None
    spans: Mapping[str, Int[Tensor, "row 2"]] = field(default_factory=dict)
    """Named positions that need no column: where each starts and stops."""
    numbers: Int[Tensor, " row"] | None = None
    """If rows of the user's were left out, which of them each example is, counted from 1."""
    rendered: Sequence[Rendered] | None = None
    """If the prompts are conversations."""
    clean: "Columns | None" = None
    """If these are corrupt prompts that may differ in length from their clean ones: those."""
    own_rows: Sequence[Row] | None = None
    """If a template or shots made the prompts: the rows, without their shots."""
    _shots: Shots | None = None
    """What those are drawn from. It is not hashed, since the prompts hold all of it that matters."""

    @cached_property
    def table(self) -> pd.DataFrame:
        """The given columns and, of a task, its `slices` and `probe_labels`."""
        own = pd.DataFrame(index=range(len(self.inputs))) if self.given is None else self.given
        if self.numbers is not None:
            own = own.assign(**{SOURCE_ROW: self.numbers.numpy()})
        offered = {**self._of_task("slices"), **self._of_task("probe_labels")}
        return own.assign(**{name: labels for name, labels in offered.items() if name not in own})

    @cached_property
    def span(self) -> Callable[[str], Located]:
        """Where a named position starts and stops in each example. Each is found once."""
        if self.clean is not None:
            texts = [Filled(row.corrupt or "", row.corrupt_fields) for row in self.clean.own_rows or ()]
            locator = Locator(self.inputs, self.codec, self.table, {}, self.layout, texts or None)
            return cache(CorruptLocator(locator, self.clean.inputs, self.clean.own_ranges).find)
        own = {name: as_spans(name, places, self.inputs) for name, places in self._of_task("named_positions").items()}
        texts = [Filled(row.clean, row.fields) for row in self.own_rows or ()]
        known = own | dict(self.spans)
        return cache(Locator(self.inputs, self.codec, self.table, known, self.layout, texts or None).find)

    def layout(self, row: int) -> Layout:
        prompt = None
        if self.rendered is not None:
            prompt = self.rendered[row]
        elif "clean" in self.table and self.clean is None:
            prompt = self.table.clean.iloc[row]
        return Layout.of(unpadded(self.inputs[row]), self.codec, prompt)

    def _of_task(self, method: str) -> Mapping[str, Any]:
        if not hasattr(self.codec, method):
            return {}
        return getattr(self.codec, method)(self.inputs.numpy().copy())


@dataclass(frozen=True, eq=False)
class Columns:
    """Some rows of the examples. A sweep takes rows often, so that copies nothing but their numbers."""

    source: Described
    rows: Int[Tensor, " row"]

    @classmethod
    def of(cls, source: Described) -> "Columns":
        return cls(source, torch.arange(len(source.inputs)))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Tensor | slice) -> "Columns":
        return replace(self, rows=self.rows[rows])

    def to_frame(self) -> pd.DataFrame:
        return self.source.table.iloc[self.rows.numpy()].reset_index(drop=True)

    def span(self, name: str) -> Int[Tensor, "known 2"]:
        return one_range(name, self.ranges(name))

    def ranges(self, name: str) -> Int[Tensor, "known range 2"]:
        """Of all the source's examples. Only these rows need have it."""
        found = self.source.span(name)
        for message, rows in found.faults.items():
            lacking = rows[self.rows]
            if lacking.any():
                raise InputError(message.replace("ROWS", self.named(lacking), 1))
        return found.spans.reshape(len(found.spans), -1, 2)

    def own_ranges(self, name: str) -> Int[Tensor, "row range 2"]:
        return self.ranges(name)[self.rows]

    @property
    def inputs(self) -> Int[Tensor, "row position"]:
        return self.source.inputs[self.rows]

    @property
    def own_rows(self) -> list[Row] | None:
        own = self.source.own_rows
        return None if own is None else [own[row] for row in self.rows.tolist()]

    @property
    def shots(self) -> Shots | None:
        return self.source._shots

    def of_corrupt(self, corrupt: Int[Tensor, "row position"]) -> "Columns":
        """The same columns, with named positions found in these rows' corrupt prompts."""
        return Columns.of(Described(corrupt, self.source.codec, self.to_frame(), numbers=self.numbers, clean=self))

    @property
    def numbers(self) -> Int[Tensor, " row"] | None:
        return None if self.source.numbers is None else self.source.numbers[self.rows]

    @property
    def row_numbers(self) -> Int[Tensor, " row"]:
        """What a report calls each example: its row in the user's table, counted from 1."""
        return torch.arange(1, len(self) + 1) if self.numbers is None else self.numbers

    def named(self, flags: Bool[Tensor, " row"]) -> str:
        """The flagged rows, as the user's table numbers them."""
        return rows_named(flags, self.numbers)

    def alone(self, **changes: Any) -> "Columns":
        """These rows as examples in their own right, with other `given` columns, `inputs` or `codec`."""
        source = self.source
        spans = {name: values[self.rows] for name, values in source.spans.items()}
        rendered = source.rendered and [source.rendered[row] for row in self.rows.tolist()]
        clean = None if source.clean is None else source.clean[self.rows]
        own = Described(self.inputs, source.codec, self.to_frame(), spans, self.numbers, rendered, clean)
        return Columns.of(replace(own, own_rows=self.own_rows, _shots=self.shots, **changes))


def column_named(name: object, names: Iterable[str]) -> str:
    """The column that the user means, in whatever letter case, or by a nested field's last name."""
    names = list(names)
    alike = names_meant(str(name), names)
    if len(alike) != 1:
        raise InputError(f"these examples have no column {shown(name)}; they have {', '.join(names) or 'none'}")
    return str(alike[0])


def one_for_each(what: str, values: object, count: int) -> pd.Series:
    """A value for each example, in the examples' order."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    rule = f"{what} needs one value for each of the {count} examples"
    if isinstance(values, str | dict | set) or not isinstance(values, Iterable):
        raise InputError(f"{rule}, not {shown(values)}")
    given = list(values)
    if len(given) != count:
        raise InputError(f"{rule}, not {len(given)}")
    return pd.Series(given)
