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
    question = "prompts" if batch.source is None else "source"
    for name in batch.unmasked:
        if (tokens := getattr(batch, name)) is None or not (found := tokens == filler.token).any():
            continue
        if name == "corrupt" and question not in batch.unmasked:  # the clean prompts' mask has been applied
            _refuse((found & (batch.inputs[:, : found.shape[1]] != filler.token)).any(1), name, filler, question)
            continue
        if not filler.named and not (found[:, 1:] & found[:, :-1]).any():
            continue
        padding, notes = _padding(tokens, name, filler, question, bos), []
        if filler.also_text and padding.any() and (name in ("answers", "wrong") or padding.sum(1).max() == 1):
            notes.append(
                f"In {rows_named(padding.any(1))} of {name}, {filler.label} was taken for padding and left out. "
                f"If it is text, {_remedy(name, question)}."
            )
        starts_decoder = name == "prompts" and question == "source"
        if not filler.also_text and not starts_decoder and (stray := (found & ~padding).any(1)).any():
            notes.append(  # random tokens hold one now and then
                f"In {rows_named(stray)} of {name}, the padding {filler.label} is read as text, since it pads no "
                "end of the row. If it is padding, take it out."
            )
        real: dict[str, Any] = {name: kept(tokens, (tokens != PAD) & ~padding)}
        batch = replace(batch, **real, warnings=(*batch.warnings, *notes))
    return batch


def _padding(
    tokens: Int[Tensor, "row position"], name: str, filler: Filler, question: str, bos: int | None
) -> Bool[Tensor, "row position"]:
    found, sizes, places = tokens == filler.token, lengths(tokens), torch.arange(tokens.shape[1])
    is_answer, starts_decoder = name in ("answers", "wrong"), name == "prompts" and question == "source"
    left = found.int().cumprod(1).sum(1)
    right = (found | (tokens == PAD)).flip(1).int().cumprod(1).sum(1) - (tokens.shape[1] - sizes)
    only = left == sizes  # such a row is the token alone, if that can be text: a BOS, or an answer that ends the text
    inner = found & (places >= left[:, None]) & (places < (sizes - right)[:, None])
    left, right = left.masked_fill(only, 0), right - only.long()

    def refuse(rows: Tensor) -> None:
        _refuse(rows, name, filler, question)

    refuse((inner[:, 1:] & inner[:, :-1]).any(1))
    if starts_decoder:  # T5 starts its decoder with its padding token
        refuse(inner.any(1))
        left = (left - 1).clamp(min=0)
    elif not filler.also_text:
        refuse(only & (sizes > 1))
    else:
        if len(sizes.unique()) > 1:  # the user has dealt with lengths, so a single token is meant
            refuse((left > 1) | (right > 1))
            return torch.zeros_like(found)
        if is_answer and (right + only == 1).all():  # every answer ends the text
            right = torch.zeros_like(right)
        # The longest row has no padding, and so shows what a real row begins and ends with.
        before_bos = bos not in (None, filler.token) and bool((tokens.gather(1, left[:, None]) == bos).all())
        real = 0 if before_bos or only.all() else int(left[~only].min())
        refuse((left > 0) & (real > 1))
        refuse((right > 0) & (right > 0).all())
        left = (left - real).clamp(min=0)
        refuse((left + right > 0) & left.any() & right.any())
    return ((places < left[:, None]) | (places >= (sizes - right)[:, None])) & found


def _remedy(name: str, question: str) -> str:
    if name == question:
        return "give Batch.from_tokens the tokenizer's output, or mask= with 1 for each real token"
    return f'give {name} as the tokenizer\'s output, or as {{"input_ids": ids, "attention_mask": mask}}'


def _refuse(rows: Bool[Tensor, " row"], name: str, filler: Filler, question: str) -> None:
    if rows.any():
        raise InputError(
            f"{rows_named(rows)} of {name}: {filler.label} may be padding or text, and padding must not be scored; "
            f"{_remedy(name, question)}"
        )
