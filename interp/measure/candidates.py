"""The edits that a screen chooses among: any trials, the neurons of some layers, or an SAE's features."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import ClassVar, Protocol

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.edits.edit import BoundEdit
from interp.edits.sae import SAE, RemoveFeatures, tokens_at_once
from interp.edits.writes import Activations, Write, apply_writes
from interp.measure.sweep import Trial
from interp.models.config import Config
from interp.models.sites import Component, Site, neuron_count

Writes = Sequence[Sequence[Write]]
"""Those of each trial of `Candidates.covering`."""
Slopes = Mapping[Site, Float[Tensor, "gradient row position ..."]]
"""Several gradients at each site."""


@dataclass(frozen=True, eq=False)
class Changes:
    """What each candidate does to the activations of some rows, summed over their tokens."""

    first_order: Float[Tensor, "gradient candidate row"]
    """The change times each gradient."""
    potential: Float[Tensor, "gradient candidate row"]
    """The product of their norms: the first-order effect that the change would have if it lay along the gradient."""
    norm: Float[Tensor, "candidate row"]
    reached: Bool[Tensor, "candidate row"]
    """Whether the row has a token that the candidate edits."""


class Candidates(Protocol):
    """To screen a new kind of thing, give these."""

    noun: ClassVar[str]
    """Such as `neuron`."""

    def __len__(self) -> int: ...

    def trial(self, *numbers: int) -> Trial:
        """The edits that measure one candidate, or several together."""

    @property
    def covering(self) -> Sequence[Trial]:
        """Trials that between them edit every site and token that a candidate does."""

    def together(self, writes: Writes, activations: Activations) -> Activations:
        """These activations with every candidate's edit made. Each edit sees the activations as they are given."""

    def changes(self, writes: Writes, activations: Activations, slopes: Slopes) -> Changes: ...


@dataclass(frozen=True, eq=False)
class Trials:
    """Any edits, such as each head, or each head at each position."""

    covering: Sequence[Trial]
    noun: ClassVar[str] = "edit"

    def __len__(self) -> int:
        return len(self.covering)

    def trial(self, *numbers: int) -> Trial:
        return [edit for number in numbers for edit in self.covering[number]]

    def together(self, writes: Writes, activations: Activations) -> Activations:
        edited = {site: values.clone() for site, values in activations.items()}
        for trial in writes:
            for write in trial:
                row, position = _changed_tokens(write)
                for index in write.indices:
                    before = activations[write.site][:, :, index][row, position]
                    after = write.compute(before, index, row, position).to(before.dtype)
                    place = (row[:, None], position[:, None]) if isinstance(index, Tensor) else (row, position)
                    edited[write.site][(*place, index)] = after
        return edited

    def changes(self, writes: Writes, activations: Activations, slopes: Slopes) -> Changes:
        like = next(iter(slopes.values()))
        count, rows = like.shape[:2]
        first_order = like.new_zeros(count, len(self), rows, dtype=torch.float64)
        potential = torch.zeros_like(first_order)
        norm = torch.zeros_like(first_order[0])
        reached = torch.zeros_like(norm, dtype=torch.bool)
        for number, trial in enumerate(writes):
            for write in trial:
                reached[number] |= write.where.any(1)
                row, position = _changed_tokens(write)
                for index in write.indices:
                    before = activations[write.site][:, :, index][row, position]
                    change = (write.compute(before, index, row, position) - before).flatten(1).double()
                    slope = slopes[write.site][:, :, :, index][:, row, position].flatten(2).double()
                    first_order[:, number].index_add_(1, row, (change * slope).sum(2))
                    potential[:, number].index_add_(1, row, change.norm(dim=1) * slope.norm(dim=2))
                    norm[number].index_add_(0, row, change.norm(dim=1))
        return Changes(first_order, potential, norm, reached)


@dataclass(frozen=True, eq=False)
class Neurons:
    """Each neuron of some layers, numbered layer after layer."""

    edit: BoundEdit
    """Of those layers' neurons, all at once."""
    config: Config
    noun: ClassVar[str] = "neuron"

    @cached_property
    def _starts(self) -> list[int]:
        """The number of each layer's first neuron, and then how many there are in all."""
        return [0, *accumulate(neuron_count(self.config, part.site) for part in self.edit.components)]

    def __len__(self) -> int:
        return self._starts[-1]

    def component(self, number: int) -> Component:
        layer = bisect_right(self._starts, number) - 1
        return Component(self.edit.components[layer].site, neuron=number - self._starts[layer])

    def trial(self, *numbers: int) -> Trial:
        return [self.edit.only(map(self.component, numbers))]

    @property
    def covering(self) -> Sequence[Trial]:
        return [[self.edit]]

    def together(self, writes: Writes, activations: Activations) -> Activations:
        return {write.site: _edited(write, activations[write.site]) for write in writes[0]}

    def changes(self, writes: Writes, activations: Activations, slopes: Slopes) -> Changes:
        first_order = []
        potential = []
        norm = []
        reached = []
        for write in writes[0]:
            change = _edited(write, activations[write.site]) - activations[write.site]
            product = change.to(torch.promote_types(change.dtype, torch.float32)) * slopes[write.site]
            first_order.append(product.sum(2).mT)
            potential.append(product.abs().sum(2).mT)
            norm.append(change.abs().sum(1).T)
            reached.append(write.where.any(1).expand(change.shape[2], -1))
        return Changes(torch.cat(first_order, 1), torch.cat(potential, 1), torch.cat(norm), torch.cat(reached))


@dataclass(frozen=True, eq=False)
class Features:
    """The removal of each feature of an SAE."""

    edit: BoundEdit
    """The removal of any of them, which says at which tokens."""
    sae: SAE
    noun: ClassVar[str] = "feature"

    def __len__(self) -> int:
        return len(self.sae)

    def trial(self, *numbers: int) -> Trial:
        return [replace(self.edit, operation=RemoveFeatures(self.sae, numbers))]

    @property
    def covering(self) -> Sequence[Trial]:
        return [[self.edit]]

    def together(self, writes: Writes, activations: Activations) -> Activations:
        ((write,),) = writes
        edited = activations[write.site].clone()
        read = edited[:, :, write.indices[0]]
        for row, position in self._tokens(write):
            before = read[row, position]
            active, scale, _ = self.sae.parts(before.flatten(1))
            removed = active @ self.sae.weight("W_dec", active) * scale
            read[row, position] = before - removed.view_as(before).to(before.dtype)
        return {write.site: edited}

    def changes(self, writes: Writes, activations: Activations, slopes: Slopes) -> Changes:
        ((write,),) = writes
        read = activations[write.site][:, :, write.indices[0]]
        slope = slopes[write.site][:, :, :, write.indices[0]]
        decoder = self.sae.weight("W_dec", read)
        first_order = decoder.new_zeros(len(slope), len(read), len(self))
        potential = torch.zeros_like(first_order)
        amounts = torch.zeros_like(first_order[0])
        for row, position in self._tokens(write):
            active, scale, _ = self.sae.parts(read[row, position].flatten(1))
            amount = active * scale
            product = -amount * (slope[:, row, position].flatten(2).to(decoder.dtype) @ decoder.T)
            first_order.index_add_(1, row, product)
            potential.index_add_(1, row, product.abs())
            amounts.index_add_(0, row, amount.abs())
        norm = amounts * decoder.norm(dim=1)
        return Changes(first_order.mT, potential.mT, norm.T, write.where.any(1).expand(len(self), -1))

    def _tokens(self, write: Write) -> list[tuple[Tensor, Tensor]]:
        """Rows and positions, a few at a time, since every feature is computed for each."""
        row, position = _changed_tokens(write)
        size = tokens_at_once(self.sae)
        return list(zip(row.split(size), position.split(size), strict=True))


def _changed_tokens(write: Write) -> Tensor:
    """Their rows, and their positions."""
    return write.changes.expand_as(write.where).nonzero().T


def _edited(write: Write, neurons: Float[Tensor, "row position neuron"]) -> Tensor:
    """Where a write can change nothing, the engine may not have computed the activations."""
    return torch.where(write.changes[:, :, None], apply_writes([write], write.site, neurons), neurons)
