"""An edit as a backend sees it: a site, the tokens to change there, and a function that gives their new values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.models.sites import Component, Site

Activations = Mapping[Site, Tensor]
PrefixIds = tuple[Int[Tensor, "row position"], ...]
"""Numbers for each token that, like the token ids, must agree for two rows to share the work on a prefix."""
Numbers = Int[Tensor, " token"]
Index = int | slice | Int[Tensor, " neuron"]
"""Into a token's activation at a site: a head, some neurons, or all of it."""

WHOLE = slice(None)


@dataclass(frozen=True, eq=False)
class Write:
    """One edit's action at one site of one forward pass. A backend needs to know nothing else of edits."""

    site: Site
    indices: Sequence[Index]
    """Each is edited by itself."""
    where: Bool[Tensor, "row position"]
    changes: Bool[Tensor, "row position"]
    """The part of `where` at which the activation may really change."""
    compute: Callable[[Tensor, Index, Numbers, Numbers], Tensor]
    """From the activations at one index, that index, and the tokens' rows and positions: the new activations."""
    prefix_ids: PrefixIds = ()
    """Rows that begin alike are edited alike only as far as these agree too."""
    selective: bool = False
    """Whether `compute` must be given the edited tokens alone."""

    @classmethod
    def of_values(
        cls,
        site: Site,
        heads: Sequence[int] | None,
        values: Tensor,
        where: Tensor,
        changes: Tensor,
        prefix_ids: PrefixIds = (),
    ) -> "Write":
        """Puts in activations that were recorded on the same rows."""

        def recorded(_: Tensor, index: Index, row: Numbers, position: Numbers) -> Tensor:
            return values[:, :, index][row, position]

        return cls(site, heads or [WHOLE], where, changes, recorded, prefix_ids)

    def apply(self, values: Tensor, out: Tensor, row: Numbers, position: Numbers) -> None:
        """Edit flat rows of tokens into `out`, which is `values` or a copy of it. Padding has position -1."""
        chosen = self.where[row, position] & (position >= 0)
        if self.selective:
            self._apply_to_chosen(values, out, row, position, chosen.nonzero()[:, 0])
            return
        for index in self.indices:
            old = values[:, index]
            new = self.compute(old, index, row, position).to(old.dtype)
            over_features = (1,) * (old.ndim - 1)
            out[:, index] = torch.where(chosen.view(-1, *over_features), new, old)

    def _apply_to_chosen(self, values: Tensor, out: Tensor, row: Numbers, position: Numbers, chosen: Numbers) -> None:
        if not len(chosen):
            return
        for index in self.indices:
            new = self.compute(values[chosen, index], index, row[chosen], position[chosen])
            out[chosen, index] = new.to(out.dtype)


def apply_writes(
    pending: Iterable[Write], site: Site, activation: Tensor, positions: Int[Tensor, "#row token"] | None = None
) -> Tensor:
    """A site's activation `[row, token, ...]` after the writes to it. By default the tokens start at position 0."""
    for write in pending:
        if write.site == site:
            activation = _written(write, activation, positions)
    return activation


def _written(write: Write, activation: Tensor, positions: Int[Tensor, "#row token"] | None) -> Tensor:
    grid = activation.shape[:2]
    rows = torch.arange(grid[0], device=activation.device)[:, None]
    if positions is None:
        positions = torch.arange(grid[1], device=activation.device)
    values = activation.flatten(0, 1)
    out = values.clone(memory_format=torch.contiguous_format)
    write.apply(values, out, rows.expand(grid).flatten(), positions.expand(grid).flatten())
    return out.unflatten(0, grid)


def index_of(part: Component) -> int | slice:
    """A neuron keeps an axis of one feature, so that every operation takes it."""
    if part.neuron is not None:
        return slice(part.neuron, part.neuron + 1)
    return WHOLE if part.head is None else part.head
