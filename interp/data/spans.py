"""Named positions: from a column of text or of indices to the tokens that it means in each example."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.data.spacing import joins_a_word
from interp.errors import InputError, shown
from interp.models.feed import GENERATED, GENERATED_SPAN
from interp.models.text import Codec, TokenizerCodec
from interp.models.tokens import lengths, unpadded

Found = tuple[Int[Tensor, "row 2"], Mapping[str, Bool[Tensor, " row"]]]
"""Each example's start and stop; and the rows that have none, under a message in which ROWS stands for them."""

_NAME = re.compile(r"(.+?)(?::(first|last|index)|([+-]\d{1,6}))", re.IGNORECASE)
_MISSING, _TWICE, _UNCOVERED = -1, -2, -3
_FAULTS = {
    _MISSING: "is empty or does not occur in the prompt. Letter case counts; mend or remove such rows",
    _TWICE: "occurs more than once in the prompt. Lengthen it, remove such rows, or give a column of token indices",
    _UNCOVERED: "cannot be matched with the prompt's tokens. Give a column of token indices",
}


@dataclass(frozen=True, eq=False)
class Locator:
    inputs: Int[Tensor, "row position"]
    codec: Codec
    table: pd.DataFrame
    known: Mapping[str, Int[Tensor, "row 2"]]

    def find(self, name: str) -> Found:
        """`NAME`, one end of it as `NAME:first` or `NAME:last`, or a token beside it as `NAME+1` or `NAME-1`."""
        match = None if self._spelt(name) else _NAME.fullmatch(name)
        base, part, step = match.groups() if match else (name, None, None)
        spelt = self._spelt(base)
        if spelt is None and base.lower() == GENERATED:
            if match:
                raise InputError(f"{GENERATED} can be named only as a whole, not as {shown(name)}; its first is 'last'")
            return torch.tensor(GENERATED_SPAN).expand(len(self.inputs), 2), {}
        if spelt is None:
            names = [*self.known, *(str(column) for column in self.table if column not in ("clean", "answer"))]
            choices = f"choose from {', '.join(names)}" if names else "add a column that holds its text or token index"
            raise InputError(
                f"a position is a whole number, 'last' or a name, and there is no {shown(name)}; {choices}"
            )
        part = part and part.lower()
        spans, faults = (self.known[spelt], {}) if spelt in self.known else self._of_column(spelt, part)
        if part in ("first", "last") or step:
            start = spans[:, 0] if part == "first" or int(step or 0) < 0 else spans[:, 1] - 1
            spans = (start + int(step or 0))[:, None] + torch.tensor([0, 1])
        return spans, faults

    def _spelt(self, name: str) -> str | None:
        names = [*self.known, *map(str, self.table.columns)]
        return name if name in names else next((other for other in names if other.lower() == name.lower()), None)

    def _of_column(self, name: str, part: str | None) -> Found:
        """Digits in a file may be indices, or text of the prompt such as a year."""
        cells = self.table[name]
        indices = pd.to_numeric(cells.map(lambda cell: cell if np.isscalar(cell) else None), errors="coerce")
        typed = pd.api.types.is_numeric_dtype(cells)
        as_indices = self._of_indices(name, torch.tensor(indices.to_numpy(float, na_value=np.nan)))
        if part == "index" or (typed and part is None and _whole(as_indices)):
            return as_indices
        as_text = self._of_text(name, [_text(cell) for cell in cells])
        if _whole(as_text) and _whole(as_indices) and part is None and not torch.equal(as_text[0], as_indices[0]):
            raise InputError(
                f"the column {name} could hold token indices or text of the prompts; write {name}:index for the one, "
                f"and {name}:first or {name}:last for the other"
            )
        return min(as_text, as_indices, key=lambda found: sum(int(rows.sum()) for rows in found[1].values()))

    def _of_indices(self, name: str, values: Tensor) -> Found:
        sizes = lengths(self.inputs)
        odd = ~((values == values.round()) & (-sizes <= values) & (values < sizes))
        start = values.masked_fill(odd, 0).long() % sizes
        fault = f"in ROWS, {name} is not the index of a token of the prompt, where 0 is the first and -1 the last"
        return start[:, None] + torch.tensor([0, 1]), {fault: odd}

    def _of_text(self, name: str, texts: list[str]) -> Found:
        prompts = self.table.clean if "clean" in self.table else [None] * len(texts)
        found = [self._span(*example) for example in zip(self.inputs, prompts, texts, strict=True)]
        hint = f". For the positions that predict the answer, write {GENERATED}" if name == "answer" else ""
        codes = torch.tensor([span if isinstance(span, int) else 0 for span in found])
        faults = {
            f"in ROWS, the text of {name}, such as {shown(texts[int(rows.int().argmax())])}, {fault}{hint}": rows
            for code, fault in _FAULTS.items()
            if (rows := codes == code).any()
        }
        return torch.tensor([(0, 0) if isinstance(span, int) else span for span in found]), faults

    def _span(self, row: Tensor, prompt: str | None, text: str) -> tuple[int, int] | int:
        tokens, codec = unpadded(row), self.codec
        if not text:
            return _MISSING
        if not isinstance(codec, TokenizerCodec):
            return _among_labels([codec.label(token) for token in tokens], text)
        prompt = codec.decode(tokens) if prompt is None else prompt
        starts = [match.start() for match in re.finditer(f"(?={re.escape(text)})", prompt)]
        words = [at for at in starts if not (joins_a_word(prompt, at) or joins_a_word(prompt, at + len(text)))]
        if len(starts := words or starts) != 1:
            return _TWICE if starts else _MISSING
        return codec.covering(tokens, prompt, starts[0], starts[0] + len(text)) or _UNCOVERED


def as_spans(name: str, places: Any, inputs: Int[Tensor, "row position"]) -> Int[Tensor, "row 2"]:
    """From what a task gives: an index or a slice for all inputs, or for each an index, or a start and a stop."""
    values = np.asarray([places.start, places.stop] if isinstance(places, slice) else places)
    values = values[None] if isinstance(places, slice) else values
    if values.dtype.kind not in "iu" or values.shape not in ((), (1, 2), (len(inputs),), (len(inputs), 2)):
        raise InputError(f"the task's position {name} must be an index or a slice, or for each input an index or two")
    pairs = values if values.ndim == 2 else values[..., None] + np.arange(2)
    return torch.tensor(pairs, dtype=torch.long).expand(len(inputs), 2)


def _among_labels(labels: list[str], text: str) -> tuple[int, int] | int:
    """With no tokenizer, text is a run of whole tokens, however it is spaced."""
    wanted, ends = "".join(text.split()), np.cumsum([0, *(len(label.strip()) for label in labels)]).tolist()
    whole = "".join(label.strip() for label in labels)
    spans = [
        (start, ends.index(at + len(wanted)))
        for start, at in enumerate(ends[:-1])
        if whole.startswith(wanted, at) and at + len(wanted) in ends and labels[start].strip()
    ]
    return spans[0] if len(spans) == 1 else _TWICE if spans else _MISSING


def _text(cell: object) -> str:
    if isinstance(cell, float):
        return "" if np.isnan(cell) else str(int(cell) if cell.is_integer() else cell)
    return "" if cell is None or cell is pd.NA else str(cell).strip()


def _whole(found: Found) -> bool:
    return not any(rows.any() for rows in found[1].values())
