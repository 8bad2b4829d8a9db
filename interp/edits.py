"""The one intervention: replace part of an activation. Ablating, patching and pruning differ only in the source."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.data import Feed, at_positions, lengths, widened
from interp.sites import Component, Site

Activations = Mapping[Site, Tensor]


@dataclass(frozen=True, eq=False)
class Means:
    """Average activations. A position that `by_position` does not reach takes the average over all tokens."""

    pooled: Activations
    by_position: Activations
    bos: bool = False
    """Whether position 0 is a BOS. It is unlike any other token, so it never takes the pooled average."""

    def table(self, site: Site, width: int) -> Tensor:
        rest = self.pooled[site].expand(width, *self.pooled[site].shape)
        own = self.by_position.get(site, rest[:0])[:width]
        return torch.cat([own, rest[len(own) :]])


@dataclass(frozen=True)
class Edit:
    components: tuple[Component, ...]
    source: Literal["zero", "other"] | Means
    """`other` is the same activation in the other run: on the corrupt prompt, the clean one, or another example."""
    positions: tuple[int, ...] | None = None
    to: tuple[Component, ...] | None = None
    """Path patching: the change passes through no head but these inputs of heads. Empty means: to the logits."""


@dataclass(frozen=True, eq=False)
class Write:
    """An edit's action at one site, on one feed."""

    site: Site
    heads: list[int] | None
    where: Bool[Tensor, "row position"]
    value: Tensor
    """Broadcasts to the whole activation."""
    changes: Bool[Tensor, "row position"]
    """The part of `where` at which `value` may differ from what is there."""

    def applied(self, activation: Tensor) -> Tensor:
        mask = self.where.view(*self.where.shape, *[1] * (activation.ndim - 2))
        if self.heads is not None:
            chosen = torch.zeros(activation.shape[2], 1, dtype=torch.bool, device=activation.device)
            chosen[self.heads] = True
            mask = mask & chosen
        return torch.where(mask, self.value.to(activation.dtype), activation)


@dataclass(frozen=True, eq=False)
class Outcome:
    """Of one forward pass: logits `[row, answer, token]` at the scored positions, and the recorded activations."""

    logits: Tensor
    activations: Activations


@dataclass(frozen=True, eq=False)
class Other:
    """The run that lends its activations to `feed`, row for row."""

    feed: Feed
    lender: Feed
    activations: Activations
    causal: bool

    def value(self, site: Site) -> Tensor:
        """A shorter row lends its last token's activation to the positions that it lacks."""
        if self._same_lengths[site.on_source]:
            return self.activations[site]
        own, lent = self.feed.side(site.on_source), self.lender.side(site.on_source)
        places = torch.arange(own.shape[1], device=own.device).minimum(lengths(lent)[:, None] - 1)
        return at_positions(self.activations[site], places)

    @cached_property
    def _same_lengths(self) -> list[bool]:
        return [torch.equal(lengths(self.feed.side(side)), lengths(self.lender.side(side))) for side in (False, True)]

    @cached_property
    def tokens(self) -> Int[Tensor, "row position"]:
        return widened(self.lender.tokens, self.feed.tokens.shape[1])

    def differs(self, site: Site) -> Bool[Tensor, "row _"]:
        """Where the two runs can differ: nowhere in a causal prefix that they share."""
        in_source, in_output = self._differences
        return in_source if site.on_source else in_output

    @cached_property
    def _differences(self) -> tuple[Tensor, Tensor]:
        def anywhere(own: Tensor, lent: Tensor) -> Tensor:
            return ((widened(lent, own.shape[1]) != own).any(1) | (lengths(own) != lengths(lent)))[:, None]

        in_input = anywhere(self.feed.side(True), self.lender.side(True))
        if not self.causal:
            return in_input, in_input
        so_far = (self.tokens != self.feed.tokens).cummax(1).values
        return in_input, so_far if self.feed.source is None else so_far | in_input


def by_site(components: Iterable[Component]) -> dict[Site, list[int] | None]:
    """The heads meant at each site; None at a site that has none."""
    heads: dict[Site, list[int]] = {}
    for component in components:
        heads.setdefault(component.site, []).extend([] if component.head is None else [component.head])
    return {site: chosen or None for site, chosen in heads.items()}


def writes(edit: Edit, feed: Feed, other: Other | None = None) -> list[Write]:
    found = []
    for site, heads in by_site(edit.components).items():
        where = changes = feed.mask(site.on_source, edit.positions)
        if isinstance(edit.source, Means):
            value = edit.source.table(site, where.shape[1])
            if edit.source.bos and not site.on_source:
                where[:, 0] = False
        elif edit.source == "zero":
            value = torch.zeros((), device=where.device)
        else:
            assert other is not None
            value, changes = other.value(site), where & other.differs(site)
        found.append(Write(site, heads, where, value, changes))
    return found


def apply_writes(pending: Sequence[Write], site: Site, activation: Tensor) -> Tensor:
    for write in pending:
        if write.site == site:
            activation = write.applied(activation)
    return activation
