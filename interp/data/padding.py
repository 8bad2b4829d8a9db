"""A model's padding in ids that came with no mask: taken out where that is certain, and refused where it is not."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.data.batch import Batch
from interp.data.ids import kept, rows_named
from interp.errors import InputError
from interp.models.tokens import PAD, lengths


@dataclass(frozen=True)
class Filler:
    """A token that rows may have been padded with."""

    token: int
    label: str
    also_text: bool
    """Whether it can begin or end a real text too, as GPT-2's `<|endoftext|>` does."""
    named: bool = True
    """Whether a tokenizer pads with it. If not, one of them alone is taken for text."""


def without_padding(batch: Batch, filler: Filler, bos: int | None) -> Batch:
    input_name = "prompts" if batch.source is None else "source"
    for name in batch.unmasked:
        tokens = getattr(batch, name)
        if tokens is not None:
            batch = _unpadded(batch, _Field(name, input_name, tokens, filler), bos)
    return batch


@dataclass(frozen=True, eq=False)
class _Field:
    """One of a batch's tensors of ids, and the token that may pad it."""

    name: str
    input_name: str
    """The field that is the model's input: `prompts`, or an encoder-decoder's `source`."""
    tokens: Int[Tensor, "row position"]
    filler: Filler

    @property
    def is_filler(self) -> Bool[Tensor, "row position"]:
        return self.tokens == self.filler.token

    @property
    def is_answer(self) -> bool:
        return self.name in ("answers", "wrong")

    @property
    def starts_decoder(self) -> bool:
        return self.name == "prompts" and self.input_name == "source"

    @property
    def remedy(self) -> str:
        if self.name == self.input_name:
            return "give Batch.from_tokens the tokenizer's output, or mask= with 1 for each real token"
        return f'give {self.name} as the tokenizer\'s output, or as {{"input_ids": ids, "attention_mask": mask}}'

    def refuse(self, unclear: Bool[Tensor, " row"]) -> None:
        if unclear.any():
            raise InputError(
                f"{rows_named(unclear)} of {self.name}: {self.filler.label} may be padding or text, and padding must "
                f"not be scored; {self.remedy}"
            )


def _unpadded(batch: Batch, field: _Field, bos: int | None) -> Batch:
    is_filler = field.is_filler
    if not is_filler.any():
        return batch
    if field.name == "corrupt" and field.input_name not in batch.unmasked:  # the clean prompts' mask has been applied
        in_clean = batch.inputs[:, : is_filler.shape[1]] == field.filler.token
        field.refuse((is_filler & ~in_clean).any(1))
        return batch
    if not field.filler.named and not _two_in_a_row(is_filler).any():
        return batch
    padding = _padding(field, bos)
    real: dict[str, Any] = {field.name: kept(field.tokens, (field.tokens != PAD) & ~padding)}
    return replace(batch, **real, warnings=(*batch.warnings, *_warnings(field, padding)))


def _padding(field: _Field, bos: int | None) -> Bool[Tensor, "row position"]:
    """`left` and `right` count the tokens of padding at each row's ends."""
    is_filler = field.is_filler
    sizes = lengths(field.tokens)
    width = field.tokens.shape[1]
    left = _leading(is_filler)
    right = _leading((is_filler | (field.tokens == PAD)).flip(1)) - (width - sizes)

    def between(left: Tensor, right: Tensor) -> Bool[Tensor, "row position"]:
        places = torch.arange(width)
        return (places >= left[:, None]) & (places < (sizes - right)[:, None])

    inner = is_filler & between(left, right)
    field.refuse(_two_in_a_row(inner))

    # Such a row is the token alone, if that can be text: a BOS, or an answer that ends the text.
    all_filler = left == sizes
    left = left.masked_fill(all_filler, 0)
    right = right - all_filler.long()

    if field.starts_decoder:  # T5 starts its decoder with its padding token
        field.refuse(inner.any(1))
        left = (left - 1).clamp(min=0)
    elif not field.filler.also_text:
        field.refuse(all_filler & (sizes > 1))
    elif len(sizes.unique()) > 1:  # the user has dealt with lengths, so a single token is meant
        field.refuse((left > 1) | (right > 1))
        return torch.zeros_like(is_filler)
    else:
        left, right = _without_text(field, left, right, all_filler, bos)
    return is_filler & ~between(left, right)


def _without_text(
    field: _Field, left: Tensor, right: Tensor, all_filler: Tensor, bos: int | None
) -> tuple[Tensor, Tensor]:
    """The counts at both ends of rows of one length, less the tokens that begin or end the text itself."""
    if field.is_answer and (right + all_filler == 1).all():  # every answer ends the text
        right = torch.zeros_like(right)
    # The longest row has no padding, and so shows what a real row begins and ends with.
    has_own_bos = bos not in (None, field.filler.token) and bool((field.tokens.gather(1, left[:, None]) == bos).all())
    text_on_left = 0 if has_own_bos or all_filler.all() else int(left[~all_filler].min())
    if text_on_left > 1:
        field.refuse(left > 0)
    if (right > 0).all():
        field.refuse(right > 0)
    left = (left - text_on_left).clamp(min=0)
    if left.any() and right.any():
        field.refuse(left + right > 0)
    return left, right


def _warnings(field: _Field, padding: Bool[Tensor, "row position"]) -> list[str]:
    label = field.filler.label
    if field.filler.also_text:
        may_be_text = field.is_answer or padding.sum(1).max() == 1
        if not padding.any() or not may_be_text:
            return []
        return [
            f"In {rows_named(padding.any(1))} of {field.name}, {label} was taken for padding and left out. "
            f"If it is text, {field.remedy}."
        ]
    stray = (field.is_filler & ~padding).any(1)  # random tokens hold one now and then
    if field.starts_decoder or not stray.any():
        return []
    return [
        f"In {rows_named(stray)} of {field.name}, the padding {label} is read as text, since it pads no end of the "
        "row. If it is padding, take it out."
    ]


def _leading(flags: Bool[Tensor, "row position"]) -> Int[Tensor, " row"]:
    """How many are set before the first that is not."""
    return flags.int().cumprod(1).sum(1)


def _two_in_a_row(flags: Bool[Tensor, "row position"]) -> Bool[Tensor, " row"]:
    return (flags[:, 1:] & flags[:, :-1]).any(1)
