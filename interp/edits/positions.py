"""Positions as users write them, and the tokens that they name."""

import re
from collections import Counter
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.devices import sent
from interp.errors import InputError, shown
from interp.models.feed import ONWARD, Feed
from interp.models.tokens import PAD, lengths

Positions = int | str | Iterable[int | str] | None
"""Token indices, where 0 is the first token and -1 or `"last"` the prompt's last; or names, such as `"subject:last"`,
which mean other tokens in each example. None is all."""

Position = int | str
Indices = tuple[Position, ...] | None

_FARTHEST = 2**31
_NUMBERS = re.compile(r"(\s*(last|[-+]?[\d.]+(e[-+]?\d+)?)(\s|$))*", re.IGNORECASE)


def as_indices(positions: Positions, what: str = "positions") -> Indices:
    if positions is None:
        return None
    indices = tuple(_index(item, what) for item in _items(positions))
    if not indices:
        raise InputError(f"{what} is empty; name at least one, such as 0 or -1")
    repeated, count = Counter(indices).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{what} holds {repeated} {count} times. Every position listed is used in every example, so a list of one "
            "index for each example does not name each example's own token. Put such indices in a column, as in "
            'data.with_columns(place=indices), and name it: positions="place"'
        )
    return indices


def _items(given: Any) -> list[object]:
    """Each position by itself, as it was written."""
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    items: list[object] = []
    for item in given:
        items += _split(item) if isinstance(item, str) else [item]
    return items


def _split(text: str) -> list[str]:
    """At commas, and between numbers at spaces too. A column's name may hold spaces."""
    words = []
    for part in map(str.strip, text.split(",")):
        words += part.split() if _NUMBERS.fullmatch(part) else [part]
    return words


def _index(item: Any, what: str) -> Position:
    if isinstance(item, str) and item.lower() == "last":
        return -1
    if isinstance(item, str) and not _NUMBERS.fullmatch(item):
        return item
    if not _is_whole(item):
        raise InputError(f"{what} must be whole numbers, such as 3 or -1, 'last', or names; not {shown(item)}")
    index = int(item)
    if abs(index) >= _FARTHEST:
        raise InputError(f"no example has position {index}")
    return index


def _is_whole(item: object) -> bool:
    if isinstance(item, str):
        return re.fullmatch(r"[-+]?\d+", item) is not None
    if isinstance(item, float):
        return item.is_integer()
    return isinstance(item, Integral) and not isinstance(item, bool)


def names_in(indices: Indices) -> list[str]:
    return [index for index in indices or () if isinstance(index, str)]


def position_label(index: Position, among: Indices) -> Position:
    """As a table shows it. Beside names, every position is text."""
    if not names_in(among):
        return index
    return "last" if index == -1 else str(index)


def from_start(indices: Indices) -> list[int]:
    """Those that are the same place in prompts of any length."""
    return [index for index in indices or () if isinstance(index, int) and index >= 0]


def from_end(indices: Indices) -> list[int]:
    return [index for index in indices or () if isinstance(index, int) and index < 0]


def prompt_ends(feed: Feed, on_source: bool) -> Int[Tensor, " row"]:
    """What negative positions count back from."""
    return lengths(feed.side(True)) if on_source else feed.prompt_lengths


def bounds(feed: Feed, on_source: bool, indices: tuple[Position, ...]) -> Int[Tensor, "row index range 2"]:
    """Where each position starts and stops in each row, whether or not the row has tokens there.

    Only a speaker of several turns has several ranges. Beside it, the others begin with empty ones.
    In an encoder-decoder, `generated` covers none of the input, and any other name none of the output.
    """
    numbers = sent([index if isinstance(index, int) else 0 for index in indices], feed.tokens.device)
    start = torch.where(numbers < 0, prompt_ends(feed, on_source)[:, None] + numbers, numbers)
    named = {slot: _named_bounds(feed, on_source, name) for slot, name in enumerate(indices) if isinstance(name, str)}
    most = max((ranges.shape[1] for ranges in named.values()), default=1)
    found = start.new_zeros(*start.shape, most, 2)
    found[:, :, -1] = torch.stack([start, start + 1], 2)
    for slot, ranges in named.items():
        found[:, slot, -ranges.shape[1] :] = ranges
    return found


def _named_bounds(feed: Feed, on_source: bool, name: str) -> Int[Tensor, "row range 2"]:
    ranges = feed.ranges(name)
    is_generated = ranges[:, :, 1:] == ONWARD
    if on_source:
        return ranges.masked_fill(is_generated, 0)
    in_output = ranges + feed.prompt_lengths[:, None, None]
    if feed.source is not None:
        return in_output.masked_fill(~is_generated, 0)
    return torch.where(is_generated, in_output, ranges)


def _within_rows(feed: Feed, on_source: bool, indices: tuple[Position, ...]) -> tuple[Tensor, Tensor]:
    """Of each range `[row, index, range]`, its start and how many of the row's tokens it holds."""
    start, stop = bounds(feed, on_source, indices).unbind(3)
    start = start.clamp(min=0)
    return start, (stop.minimum(lengths(feed.side(on_source))[:, None, None]) - start).clamp(min=0)


def present(feed: Feed, sides: Iterable[bool], indices: tuple[Position, ...]) -> Bool[Tensor, "row index"]:
    """Which examples have each position, on any of the sides."""
    return torch.stack([_within_rows(feed, side, indices)[1].any(2) for side in sides]).any(0)


def located(
    feed: Feed, on_source: bool, indices: tuple[Position, ...]
) -> tuple[Int[Tensor, "row column"], Int[Tensor, " column"]]:
    """The named tokens' places, -1 where a row has none, and which position each column is of.

    A position has one column, unless it is a span of several tokens. A speaker's turns follow each other without a gap.
    """
    start, size = _within_rows(feed, on_source, indices)
    widths = [1] * len(indices)
    if names_in(indices):
        widths = size.sum(2).amax(0).clamp(min=1).tolist()
    columns = [(slot, step) for slot, width in enumerate(widths) for step in range(width)]
    slot, step = sent(columns, start.device).T
    into_range = step[:, None] - (size.cumsum(2) - size)[:, slot]
    is_inside = (into_range >= 0) & (into_range < size[:, slot])
    return (start[:, slot] + into_range).masked_fill(~is_inside, -1).amax(2), slot


def slots(feed: Feed, on_source: bool, indices: Indices) -> Int[Tensor, "row position"]:
    """For each token, which of the positions names it, or -1. With None, every token is named by its own place.

    A token that two of them name, such as 4 and -1, goes to the later in the list.
    """
    tokens = feed.side(on_source)
    if indices is None:
        return torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens).masked_fill(tokens == PAD, -1)
    places, slot = located(feed, on_source, indices)
    numbers = slot.expand_as(places).masked_fill(places < 0, -1)
    return torch.full_like(tokens, -1).scatter_reduce(1, places.clamp(min=0), numbers, "amax")
