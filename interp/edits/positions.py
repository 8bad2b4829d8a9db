"""Positions as users write them, and the tokens that they name."""

from collections import Counter
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from interp.errors import InputError, shown
from interp.models.feed import Feed
from interp.models.tokens import PAD, lengths

Positions = int | str | Iterable[int | str] | None
"""Token indices, the same in every example: 0 is the first token, and -1 or `"last"` the prompt's last. None is all."""

Indices = tuple[int, ...] | None

_FARTHEST = 2**31


def as_indices(positions: Positions, what: str = "positions") -> Indices:
    if positions is None:
        return None
    given: Any = positions.tolist() if hasattr(positions, "tolist") else positions
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    split = [part for item in items for part in (item.replace(",", " ").split() if isinstance(item, str) else [item])]
    indices = tuple(_index(item, what) for item in split)
    if not indices:
        raise InputError(f"{what} is empty; name at least one, such as 0 or -1")
    repeated, count = Counter(indices).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{what} holds {repeated} {count} times. Every position listed is used in every example, so a list of one "
            "index for each example does not name each example's own token. Count from the end, as in -1, or analyse "
            "the examples that share an index together"
        )
    return indices


def _index(item: object, what: str) -> int:
    if isinstance(item, str) and item.lower() == "last":
        return -1
    whole = isinstance(item, Integral) or (isinstance(item, float) and item.is_integer())
    if isinstance(item, bool) or not (whole or (isinstance(item, str) and item.removeprefix("-").isdecimal())):
        raise InputError(f"{what} must be whole numbers, such as 3 or -1, or 'last'; not {shown(item)}")
    if abs(index := int(item)) >= _FARTHEST:  # type: ignore[call-overload]
        raise InputError(f"no example has position {index}")
    return index


def prompt_ends(feed: Feed, on_source: bool) -> Int[Tensor, " row"]:
    """What negative positions count back from."""
    return lengths(feed.side(True)) if on_source else feed.prompt_lengths


def located(feed: Feed, on_source: bool, indices: tuple[int, ...]) -> Int[Tensor, "row index"]:
    """Where each index falls in each row, or -1 in a row that has no such token."""
    chosen = torch.tensor(indices, device=feed.tokens.device)
    places = torch.where(chosen < 0, prompt_ends(feed, on_source)[:, None] + chosen, chosen)
    return places.masked_fill((places < 0) | (places >= lengths(feed.side(on_source))[:, None]), -1)


def slots(feed: Feed, on_source: bool, indices: Indices) -> Int[Tensor, "row position"]:
    """For each token, which of the indices names it, or -1. With None, every token is named by its own position.

    A token that two indices name, such as 4 and -1, goes to the later in the list.
    """
    tokens = feed.side(on_source)
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    if indices is None:
        return positions.expand_as(tokens).masked_fill(tokens == PAD, -1)
    places = located(feed, on_source, indices)
    numbers = torch.arange(len(indices), device=tokens.device).expand_as(places).masked_fill(places < 0, -1)
    return torch.full_like(tokens, -1).scatter_reduce(1, places.clamp(min=0), numbers, "amax")
