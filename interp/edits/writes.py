"""An edit laid out on one forward pass: which tokens it touches, and what its operation may ask about them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.models.sites import Component, Site

Activations = Mapping[Site, Tensor]
PrefixIds = tuple[Int[Tensor, "row position"], ...]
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
        return cls(
            site, heads or [WHOLE], where, changes, lambda _, index, *place: values[:, :, index][place], prefix_ids
        )

    def apply(self, values: Tensor, out: Tensor, row: Numbers, position: Numbers) -> None:
        """Edit flat rows of tokens into `out`, which is `values` or a copy of it. Padding has position -1."""
        chosen = self.where[row, position] & (position >= 0)
        if self.selective:
            (picked,) = chosen.nonzero().T
            for index in self.indices if len(picked) else ():
                new = self.compute(values[picked, index], index, row[picked], position[picked])
                out[picked, index] = new.to(out.dtype)
            return
        for index in self.indices:
            x = values[:, index]
            new = self.compute(x, index, row, position).to(x.dtype)
            out[:, index] = torch.where(chosen.view(-1, *[1] * (x.ndim - 1)), new, x)


def apply_writes(
    pending: Iterable[Write], site: Site, activation: Tensor, positions: Int[Tensor, "#row token"] | None = None
) -> Tensor:
    """A site's activation `[row, token, ...]` after the writes to it. By default the tokens start at position 0."""
    for write in pending:
        if write.site == site:
            grid, arange = activation.shape[:2], partial(torch.arange, device=activation.device)
            position = (arange(grid[1]) if positions is None else positions).expand(grid).flatten()
            values = activation.flatten(0, 1)
            out = values.clone(memory_format=torch.contiguous_format)
            write.apply(values, out, arange(grid[0])[:, None].expand(grid).flatten(), position)
            activation = out.unflatten(0, grid)
    return activation


def index_of(part: Component) -> int | slice:
    """A neuron keeps an axis of one feature, so that every operation takes it."""
    if part.neuron is not None:
        return slice(part.neuron, part.neuron + 1)
    return WHOLE if part.head is None else part.head
