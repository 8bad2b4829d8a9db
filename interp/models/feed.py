"""Tokens as a model reads them."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError
from interp.models.tokens import PAD


@dataclass(frozen=True, eq=False)
class Feed:
    """One forward pass: the tokens that go in, answers teacher-forced, and the positions whose output is scored."""

    tokens: Int[Tensor, "row position"]
    scored: Int[Tensor, "row answer"]
    prompt_lengths: Int[Tensor, " row"]
    source: Int[Tensor, "row source"] | None = None
    examples: Int[Tensor, " row"] | None = None
    """The number of each row's example, for the edits that differ between examples."""

    def repeated(self, copies: int) -> "Feed":
        parts: dict[str, Any] = {name: torch.cat([x] * copies) for name, x in vars(self).items() if x is not None}
        return Feed(**parts)

    def __getitem__(self, rows: Tensor | slice) -> "Feed":
        parts: dict[str, Any] = {name: x[rows] for name, x in vars(self).items() if x is not None}
        return Feed(**parts)

    def numbered(self) -> Int[Tensor, " row"]:
        if self.examples is None:
            raise InputError("this analysis cannot run under an edit that differs between examples; use measure()")
        return self.examples

    def side(self, on_source: bool) -> Int[Tensor, "row position"]:
        """The encoder's tokens, or those of the stack that gives the output."""
        return self.source if on_source and self.source is not None else self.tokens

    def mask(self, on_source: bool) -> Bool[Tensor, "row position"]:
        """The tokens that are not padding."""
        return self.side(on_source) != PAD
