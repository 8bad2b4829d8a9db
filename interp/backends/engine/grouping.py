"""Which edits of a replay are computed together."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from interp.models.config import Config
from interp.models.feed import Feed

Order = tuple[int, int]

_LONG = 48
"""Tokens. In shorter rows, a copy of the keys and values for each edit costs little."""
_LATE = 4
"""An edit is late if the rows are this many times as long as what it changes."""
_BRANCH_TOKENS = 384
"""The most in all the branches of a row. Attention also computes the scores that it then masks between branches."""
_FEW_CELLS = 128
"""A product with fewer tokens takes about as long as reading a large weight from memory, however few they are."""


@dataclass(frozen=True)
class Extent:
    """How much one edit has to recompute."""

    number: int
    first: tuple[Order, Order]
    """The step of the encoder, and of the decoder, at which it begins."""
    cells: int
    longest: int
    """The most tokens that it changes in one row."""


@dataclass(frozen=True)
class Group:
    edits: Sequence[Extent]
    """In the order in which they begin."""
    late: bool
    """Whether they are laid out as `Branches`."""


@dataclass(frozen=True, eq=False)
class Grouping:
    config: Config
    feed: Feed
    logits: int
    """How many each edit gives."""
    floats: float
    """The size of a group's widest activation."""

    def groups(self, edits: Sequence[Extent]) -> Iterator[Group]:
        for late in (False, True):
            own = [edit for edit in edits if self._is_late(edit) == late]
            own.sort(key=lambda edit: (edit.first, edit.longest if late else 0))
            yield from (Group(group, late) for group in self._packed(own, late))

    def _packed(self, edits: list[Extent], late: bool) -> Iterator[list[Extent]]:
        """Edits that begin at one step go together. If they are few, they join those that began at earlier steps."""
        can_join = self.feed.source is None and not self.config.extras.keys_from  # nothing but the stream is handed on
        few = min(_FEW_CELLS, self.config.d_model // 2) if can_join else 0
        joined: list[Extent] = []
        for _, alike in itertools.groupby(edits, key=lambda edit: edit.first):
            group = list(alike)
            parts = min(len(group), math.ceil(self._load(group, late)))
            if parts > 1 or sum(edit.cells for edit in group) >= few:
                for part in range(parts):
                    yield group[part * len(group) // parts : (part + 1) * len(group) // parts]
            elif joined and self._load([*joined, *group], late) > 1:
                yield joined
                joined = group
            else:
                joined += group
        if joined:
            yield joined

    def _is_late(self, edit: Extent) -> bool:
        width = self.feed.tokens.shape[1]
        return self.config.pads_freely and width > _LONG and _LATE * edit.longest <= width

    def _load(self, group: list[Extent], late: bool) -> float:
        """How many times too large these edits are for one group."""
        config, feed = self.config, self.feed
        activations = sum(edit.cells for edit in group) * max(config.d_mlp, 3 * config.d_model)
        load = max(activations, len(group) * self.logits // 2) / self.floats
        if late:
            most = min(_BRANCH_TOKENS, feed.tokens.shape[1] + config.d_model)
            return max(load, len(group) * max(edit.longest for edit in group) / most)
        keys = max(feed.tokens.numel(), feed.side(True).numel()) * config.n_heads * config.d_head
        return max(load, len(group) * keys / self.floats)
