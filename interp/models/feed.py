"""Tokens as a model reads them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.errors import InputError
from interp.models.tokens import PAD

GENERATED = "generated"
"""The name of every position that predicts a token of the answer: the prompt's last, and all that follow."""
ONWARD = 2**40
GENERATED_SPAN = (-1, ONWARD)
"""Its start and stop. Unlike those of other names, they are counted from the prompt's end."""
ANSWER_SPAN = (0, ONWARD)
"""The answer's own tokens, which are the assistant's last turn."""
SPEAKERS = ("system", "user", "assistant")
"""The names of the tokens of a conversation's turns."""


def one_range(name: str, ranges: Int[Tensor, "row range 2"]) -> Int[Tensor, "row 2"]:
    if ranges.shape[1] > 1:
        raise InputError(
            f"{name} is several turns or places, and here one run of tokens is needed; name a column of their text"
        )
    return ranges[:, 0]


@dataclass(frozen=True, eq=False)
class Feed:
    """One forward pass: the tokens that go in, answers teacher-forced, and the positions whose output is scored."""

    tokens: Int[Tensor, "row position"]
    scored: Int[Tensor, "row answer"]
    prompt_lengths: Int[Tensor, " row"]
    source: Int[Tensor, "row source"] | None = None
    examples: Int[Tensor, " row"] | None = None
    """The number of each row's example, for the edits that differ between examples."""
    spans: Callable[[str], Int[Tensor, "known range 2"]] | None = None
    """For a named position, its `ranges` in the input of each example that is known by name."""
    span_rows: Int[Tensor, " row"] | None = None
    """Which of those examples each row is."""
    may_hold_answers: bool = False
    """Whether these are a user's own rows, in which `prompt_lengths` may count an answer that follows the prompt."""

    def repeated(self, copies: int) -> "Feed":
        return self._with_rows(lambda values: torch.cat([values] * copies))

    def __getitem__(self, rows: Tensor | slice) -> "Feed":
        return self._with_rows(lambda values: values[rows])

    def _with_rows(self, chosen: Callable[[Tensor], Tensor]) -> "Feed":
        parts: dict[str, Any] = {name: chosen(x) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **parts)

    def span(self, name: str) -> Int[Tensor, "row 2"]:
        return one_range(name, self.ranges(name))

    def ranges(self, name: str) -> Int[Tensor, "row range 2"]:
        """A name's starts and stops. A speaker has one for each turn, and a row with fewer begins with empty ones."""
        if self.spans is None and name.lower() == GENERATED:
            return self.tokens.new_tensor(GENERATED_SPAN).expand(len(self.tokens), 1, 2)
        if self.spans is None or self.span_rows is None:
            raise InputError(
                f"the position {name!r} needs examples that name it, as in edited(model, edit, data=batch)"
            )
        return self.spans(name).to(self.span_rows.device)[self.span_rows]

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
