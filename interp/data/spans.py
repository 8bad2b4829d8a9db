"""Named positions: from a column of text or of indices to the tokens that it means in each example."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.data.layout import Layout
from interp.data.spacing import joins_a_word
from interp.errors import InputError, shown
from interp.models.feed import GENERATED, GENERATED_SPAN
from interp.models.text import Codec, TokenizerCodec
from interp.models.tokens import lengths, unpadded

_NAME = re.compile(r"(.+?)(?::(first|last|index)|([+-]\d{1,6}))", re.IGNORECASE)


class _Fault(Enum):
    """Why a text has no tokens in a prompt."""

    MISSING = "is empty or does not occur in the prompt. Letter case counts; mend or remove such rows"
    TWICE = "occurs more than once in the prompt. Lengthen it, remove such rows, or give a column of token indices"
    UNCOVERED = "cannot be matched with the prompt's tokens. Give a column of token indices"


class Located(NamedTuple):
    spans: Int[Tensor, "row 2"]
    """Each example's start and stop."""
    faults: Mapping[str, Bool[Tensor, " row"]]
    """The rows that have none, under a message in which ROWS stands for them."""

    @property
    def rows_lacking(self) -> int:
        return sum(int(rows.sum()) for rows in self.faults.values())


@dataclass(frozen=True, eq=False)
class Locator:
    inputs: Int[Tensor, "row position"]
    codec: Codec
    table: pd.DataFrame
    known: Mapping[str, Int[Tensor, "row 2"]]
    layout: Callable[[int], Layout]

    def find(self, name: str) -> Located:
        """`NAME`, one end of it as `NAME:first` or `NAME:last`, or a token beside it as `NAME+1` or `NAME-1`."""
        match = None if self._spelt(name) else _NAME.fullmatch(name)
        base, part, step = match.groups() if match else (name, None, None)
        spelt = self._spelt(base)
        if spelt is None and base.lower() == GENERATED:
            if match:
                raise InputError(f"{GENERATED} can be named only as a whole, not as {shown(name)}; its first is 'last'")
            return Located(torch.tensor(GENERATED_SPAN).expand(len(self.inputs), 2), {})
        if spelt is None:
            raise self._unknown(name)
        if part:
            part = part.lower()
        whole = Located(self.known[spelt], {}) if spelt in self.known else self._of_column(spelt, part)
        if part not in ("first", "last") and not step:
            return whole
        offset = int(step or 0)
        from_first = part == "first" or offset < 0
        end_token = whole.spans[:, 0] if from_first else whole.spans[:, 1] - 1
        return Located(_one_token(end_token + offset), whole.faults)

    def _spelt(self, name: str) -> str | None:
        """As it is spelt here, in whatever letter case it was given."""
        names = [*self.known, *map(str, self.table.columns)]
        if name in names:
            return name
        return next((other for other in names if other.lower() == name.lower()), None)

    def _unknown(self, name: str) -> InputError:
        names = [*self.known, *(str(column) for column in self.table if column not in ("clean", "answer"))]
        choices = f"choose from {', '.join(names)}" if names else "add a column that holds its text or token index"
        return InputError(f"a position is a whole number, 'last' or a name, and there is no {shown(name)}; {choices}")

    def _of_column(self, name: str, part: str | None) -> Located:
        """Digits in a file may be indices, or text of the prompt such as a year."""
        cells = self.table[name]
        indices = pd.to_numeric(cells.map(lambda cell: cell if np.isscalar(cell) else None), errors="coerce")
        as_indices = self._of_indices(name, torch.tensor(indices.to_numpy(float, na_value=np.nan)))
        fits_as_indices = part is None and not as_indices.rows_lacking
        if part == "index" or (fits_as_indices and pd.api.types.is_numeric_dtype(cells)):
            return as_indices
        as_text = self._of_text(name, [_text(cell) for cell in cells])
        if fits_as_indices and not as_text.rows_lacking and not torch.equal(as_text.spans, as_indices.spans):
            raise InputError(
                f"the column {name} could hold token indices or text of the prompts; write {name}:index for the one, "
                f"and {name}:first or {name}:last for the other"
            )
        return min(as_text, as_indices, key=lambda found: found.rows_lacking)

    def _of_indices(self, name: str, values: Tensor) -> Located:
        sizes = lengths(self.inputs)
        is_index = (values == values.round()) & (-sizes <= values) & (values < sizes)
        start = values.masked_fill(~is_index, 0).long() % sizes
        message = f"in ROWS, {name} is not the index of a token of the prompt, where 0 is the first and -1 the last"
        return Located(_one_token(start), {message: ~is_index})

    def _of_text(self, name: str, texts: list[str]) -> Located:
        found = [self._span(row, text) for row, text in enumerate(texts)]
        hint = f". For the positions that predict the answer, write {GENERATED}" if name == "answer" else ""
        faults = {}
        for fault in _Fault:
            if fault in found:
                first = texts[found.index(fault)]
                message = f"in ROWS, the text of {name}, such as {shown(first)}, {fault.value}{hint}"
                faults[message] = torch.tensor([span is fault for span in found])
        spans = [(0, 0) if isinstance(span, _Fault) else span for span in found]
        return Located(torch.tensor(spans), faults)

    def _span(self, row: int, text: str) -> tuple[int, int] | _Fault:
        """In a conversation it is sought in the turns that the user gave, and never in the template."""
        if not text:
            return _Fault.MISSING
        if not isinstance(self.codec, TokenizerCodec):
            return _among_labels([self.codec.label(token) for token in unpadded(self.inputs[row])], text)
        layout = self.layout(row)
        starts = _occurrences(text, layout)
        if len(starts) != 1:
            return _Fault.TWICE if starts else _Fault.MISSING
        return layout.covering([(starts[0], starts[0] + len(text))])[0] or _Fault.UNCOVERED


def as_spans(name: str, places: Any, inputs: Int[Tensor, "row position"]) -> Int[Tensor, "row 2"]:
    """From what a task gives: an index or a slice for all inputs, or for each an index, or a start and a stop."""
    if isinstance(places, slice):
        places = [[places.start, places.stop]]
    values = np.asarray(places)
    if values.dtype.kind not in "iu" or values.shape not in ((), (1, 2), (len(inputs),), (len(inputs), 2)):
        raise InputError(f"the task's position {name} must be an index or a slice, or for each input an index or two")
    pairs = values if values.ndim == 2 else values[..., None] + np.arange(2)
    return torch.tensor(pairs, dtype=torch.long).expand(len(inputs), 2)


def _one_token(start: Int[Tensor, " row"]) -> Int[Tensor, "row 2"]:
    return start[:, None] + torch.tensor([0, 1])


def _occurrences(text: str, layout: Layout) -> list[int]:
    """Where it starts as whole words or, if it nowhere does, inside words."""
    starts = []
    as_words = []
    for turn in layout.places:
        words = layout.text[turn.start : turn.stop] if turn.given else ""
        for match in re.finditer(f"(?={re.escape(text)})", words):
            starts.append(turn.start + match.start())
            if not (joins_a_word(words, match.start()) or joins_a_word(words, match.start() + len(text))):
                as_words.append(starts[-1])
    return as_words or starts


def _among_labels(labels: list[str], text: str) -> tuple[int, int] | _Fault:
    """With no tokenizer, text is a run of whole tokens, however it is spaced."""
    wanted = "".join(text.split())
    pieces = [label.strip() for label in labels]
    joined = "".join(pieces)
    boundaries = [0, *accumulate(map(len, pieces))]
    spans = []
    for start, piece in enumerate(pieces):
        end = boundaries[start] + len(wanted)
        if piece and joined.startswith(wanted, boundaries[start]) and end in boundaries:
            spans.append((start, boundaries.index(end)))
    if len(spans) != 1:
        return _Fault.TWICE if spans else _Fault.MISSING
    return spans[0]


def _text(cell: object) -> str:
    if cell is None or cell is pd.NA or (isinstance(cell, float) and np.isnan(cell)):
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(cell).strip()
