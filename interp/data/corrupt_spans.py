"""Named positions in corrupt prompts whose lengths may differ from the clean ones'."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.data.spans import Located, Locator
from interp.models.feed import ONWARD
from interp.models.tokens import PAD, lengths

_OWN_COLUMN = "corrupt_{}"


@dataclass(frozen=True, eq=False)
class CorruptLocator:
    """A name is looked up in the column `corrupt_NAME` or, if there is none, carried over from the clean prompt."""

    own: Locator
    """Of the corrupt prompts, with the examples' columns."""
    clean: Int[Tensor, "row position"]
    in_clean: Callable[[str], Int[Tensor, "row range 2"]]

    def find(self, name: str) -> Located:
        base = self.own.base(name)
        if self.own.knows(_OWN_COLUMN.format(base)):
            return self.own.find(_OWN_COLUMN.format(name))
        spans, lost = _carried(self.in_clean(name if name.lower().endswith(":index") else base), self.clean, self.own)
        if name.lower() not in (base.lower(), f"{base.lower()}:index"):
            spans = replace(self.own, known={base: spans}).find(name).spans
        message = (
            f"in ROWS, the corrupt prompt has another length, and differs from the clean one outside {base} too, so "
            f"{base} cannot be found in it. Give its text there in a column {_OWN_COLUMN.format(base)}"
        )
        return Located(spans, {message: lost})


def _carried(
    spans: Int[Tensor, "row range 2"], clean: Int[Tensor, "row position"], corrupt: Locator
) -> tuple[Int[Tensor, "row range 2"], Bool[Tensor, " row"]]:
    """The spans in the corrupt prompts, and the rows in which there is no telling where they are.

    In a pair of one length a span stays where it is. In any other it must lie in what the two prompts begin or end
    with alike, or hold all that lies between.
    """
    size = lengths(clean)[:, None]
    growth = lengths(corrupt.inputs)[:, None] - size
    opening = _shared(clean, corrupt.inputs)
    ending = size - _shared(_reversed(clean), _reversed(corrupt.inputs))
    start, stop = spans.unbind(2)
    is_fixed = (growth == 0) | (start == stop) | (stop == ONWARD)
    in_ending = ~is_fixed & (start >= ending)
    in_opening = ~is_fixed & ~in_ending & (stop <= opening)
    around = ~is_fixed & ~in_ending & ~in_opening & (start <= opening) & (stop >= ending) & (stop + growth > start)
    moved = torch.stack([start + growth * in_ending, stop + growth * (in_ending | around)], 2)
    return moved, ~(is_fixed | in_ending | in_opening | around).all(1)


def _shared(first: Int[Tensor, "row _"], second: Int[Tensor, "row _"]) -> Int[Tensor, "row 1"]:
    """How many tokens each pair of rows begins with alike."""
    width = min(first.shape[1], second.shape[1])
    alike = (first[:, :width] == second[:, :width]) & (first[:, :width] != PAD)
    return alike.cumprod(1).sum(1, keepdim=True)


def _reversed(tokens: Int[Tensor, "row position"]) -> Int[Tensor, "row position"]:
    """Each row backwards, with its padding still on the right."""
    places = lengths(tokens)[:, None] - 1 - torch.arange(tokens.shape[1])
    return tokens.gather(1, places.clamp(min=0)).masked_fill(places < 0, PAD)
