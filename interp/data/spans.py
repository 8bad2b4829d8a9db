"""Named positions: from a column of text or of indices to the tokens that it means in each example."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.data.layout import Layout, Turn
from interp.data.roles import MESSAGES, names_meant
from interp.data.spacing import joins_a_word
from interp.data.templates import Filled
from interp.errors import InputError, option, shown
from interp.models.chat import ChatTemplate
from interp.models.feed import ANSWER_SPAN, GENERATED, GENERATED_SPAN, SPEAKERS
from interp.models.text import Codec, TokenizerCodec
from interp.models.tokens import lengths, unpadded

_NAME = re.compile(r"(.+?)(?::(first|last|index)|([+-]\d{1,6}))", re.IGNORECASE)


class _Fault(Enum):
    """Why a text has no tokens in a prompt."""

    MISSING = "is empty or does not occur in the prompt. Letter case counts; mend or remove such rows"
    TWICE = "occurs more than once in the prompt. Lengthen it, remove such rows, or give a column of token indices"
    UNCOVERED = "cannot be matched with the prompt's tokens. Give a column of token indices"


class Located(NamedTuple):
    spans: Int[Tensor, "row *turn 2"]
    """Each example's start and stop; for a speaker, those of each turn."""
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
    own: Sequence[Filled] | None = None
    """If a template or shots made the prompts: each row's own text, without the shots."""

    def find(self, name: str) -> Located:
        """`NAME`, one end of it as `NAME:first` or `NAME:last`, or a token beside it as `NAME+1` or `NAME-1`."""
        match = None if self._spelt(name) else _NAME.fullmatch(name)
        base, part, step = match.groups() if match else (name, None, None)
        spelt = self._spelt(base)
        own = base.lower() if spelt is None else None
        if match and own in (GENERATED, "assistant"):
            remedy = "its first is 'last'" if own == GENERATED else "for an earlier turn, name a column of its text"
            raise InputError(f"{own} can be named only as a whole, not as {shown(name)}; {remedy}")
        if own == GENERATED:
            return Located(torch.tensor(GENERATED_SPAN).expand(len(self.inputs), 2), {})
        if part:
            part = part.lower()
        if spelt is not None:
            whole = Located(self.known[spelt], {}) if spelt in self.known else self._of_column(spelt, part)
        elif own in SPEAKERS:
            whole = self._of_speaker(own)
        else:
            raise self._unknown(name)
        if part not in ("first", "last") and not step:
            return whole
        offset = int(step or 0)
        return Located(_at_an_end(whole.spans, part == "first" or offset < 0, offset), whole.faults)

    def base(self, name: str) -> str:
        """`NAME`, from any way of writing a position by it."""
        match = None if self.knows(name) else _NAME.fullmatch(name)
        return match[1] if match else name

    def knows(self, name: str) -> bool:
        return self._spelt(name) is not None

    @cached_property
    def _turns(self) -> list[list[Turn] | None]:
        """None for a prompt that is no conversation."""
        codec = self.codec
        if not isinstance(codec, TokenizerCodec) or not codec.tokenizer.chat_template:
            return [None] * len(self.inputs)
        template = codec.chat or ChatTemplate(codec.tokenizer)
        return [self.layout(row).spoken(template) for row in range(len(self.inputs))]

    def _of_speaker(self, role: str) -> Located:
        """The answer is the assistant's last turn. A row may have no system turn, and then has no such tokens."""
        rows = [[turn.tokens for turn in turns or () if turn.role == role] for turns in self._turns]
        if role == "assistant":
            rows = [[*own, ANSWER_SPAN] for own in rows]
        most = max(1, *map(len, rows))
        spans = [[(0, 0)] * (most - len(own)) + [span or (0, 0) for span in own] for own in rows]
        no_conversation = (
            f"in ROWS, the prompt is no conversation in this model's chat template, so it has no position {role}; "
            f"read the prompts from a column `messages`, or with {option('chat')}"
        )
        faults = {
            no_conversation: torch.tensor([turns is None for turns in self._turns]),
            f"in ROWS, a turn of the {role} {_Fault.UNCOVERED.value}": torch.tensor([None in own for own in rows]),
        }
        return Located(torch.tensor(spans), faults)

    def _spelt(self, name: str) -> str | None:
        """As it is spelt here, in whatever letter case it was given."""
        meant = names_meant(name, [*self.known, *map(str, self.table.columns)])
        is_nested = bool(meant) and meant[0].lower() != name.lower()
        if is_nested and (len(meant) > 1 or name.lower() in (*SPEAKERS, GENERATED)):
            return None
        return meant[0] if meant else None

    def _unknown(self, name: str) -> InputError:
        names = [*self.known, *(str(column) for column in self.table if column not in ("clean", "answer"))]
        if isinstance(self.codec, TokenizerCodec) and self.codec.chat:
            names = [name for name in names if name not in (*MESSAGES, *SPEAKERS)] + [*SPEAKERS, GENERATED]
        choices = f"choose from {', '.join(names)}" if names else "add a column that holds its text or token index"
        return InputError(f"a position is a whole number, 'last' or a name, and there is no {shown(name)}; {choices}")

    def _of_column(self, name: str, part: str | None) -> Located:
        """Digits in a file may be indices, or text of the prompt such as a year."""
        cells = self.table[name]
        if part != "index" and self._is_field(name):
            return self._of_field(name)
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

    def _is_field(self, name: str) -> bool:
        """Whether a template put this column in the prompts, and the user has not replaced the column since."""
        if self.own is None or not all(name in own.fields for own in self.own):
            return False
        values = pd.Series([own.text[slice(*own.fields[name][0])] for own in self.own])
        cells = self.table[name].reset_index(drop=True)
        is_same = (values == cells.map(_text)) | (pd.to_numeric(values, errors="coerce") == cells.astype(object))
        return name == "clean" or bool(is_same.all())

    def _of_field(self, name: str) -> Located:
        """Where the template put it, whether or not its text occurs elsewhere too."""
        assert self.own is not None
        if not isinstance(self.codec, TokenizerCodec):
            return self._of_text(name, [own.text[slice(*own.fields[name][0])] for own in self.own])
        found: list[Sequence[tuple[int, int] | None]] = []
        for row, own in enumerate(self.own):
            layout = self.layout(row)
            shift = self._own_start(row, layout)
            ranges = own.fields[name]
            if shift is None:
                found.append([None] * len(ranges))
            else:
                found.append(layout.covering([(start + shift, stop + shift) for start, stop in ranges]))
        spans = torch.tensor([[span or (0, 0) for span in own] for own in found])
        message = f"in ROWS, the text of {name} {_Fault.UNCOVERED.value}"
        return Located(spans, {message: torch.tensor([None in own for own in found])})

    def _own_start(self, row: int, layout: Layout) -> int | None:
        """Where the row's own text starts in its prompt. A chat template may have stripped its spaces."""
        if self.own is None:
            return 0
        text = self.own[row].text
        start = layout.text.rfind(text.strip(), 0, layout.places[-1].stop)
        return None if start < 0 else start - (len(text) - len(text.lstrip()))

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
        """In a conversation it is sought in the turns that the user gave, and never in the template or the shots."""
        if not text:
            return _Fault.MISSING
        if not isinstance(self.codec, TokenizerCodec):
            return _among_labels([self.codec.label(token) for token in unpadded(self.inputs[row])], text)
        layout = self.layout(row)
        own_start = self._own_start(row, layout)
        if own_start is None:
            return _Fault.UNCOVERED
        starts = _occurrences(text, layout, own_start)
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


def _at_an_end(spans: Int[Tensor, "row *turn 2"], first: bool, offset: int) -> Int[Tensor, "row 2"]:
    """The token at this offset from the first or the last of all. A row that has none gets none."""
    start, stop = spans.reshape(len(spans), -1, 2).unbind(2)
    is_empty = start == stop
    end_token = start.masked_fill(is_empty, int(stop.max())).amin(1) if first else stop[:, -1] - 1
    return _one_token(end_token + offset).masked_fill(is_empty.all(1, keepdim=True), 0)


def _one_token(start: Int[Tensor, " row"]) -> Int[Tensor, "row 2"]:
    return start[:, None] + torch.tensor([0, 1])


def _occurrences(text: str, layout: Layout, earliest: int) -> list[int]:
    """Where it starts as whole words or, if it nowhere does, inside words."""
    starts = []
    as_words = []
    for turn in layout.places:
        words = layout.text[turn.start : turn.stop] if turn.given else ""
        for match in re.finditer(f"(?={re.escape(text)})", words):
            if turn.start + match.start() < earliest:
                continue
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
