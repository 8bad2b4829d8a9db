"""One forward and one backward pass, for the gradient at some sites."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from interp.backends.engine import forward
from interp.backends.engine.suffixes import Suffixes
from interp.backends.engine.weights import Weights
from interp.backends.hooked_run import check_layout
from interp.errors import InputError
from interp.models.feed import Feed
from interp.models.hooks import attached, scored_logits
from interp.models.model import Model
from interp.models.sites import Component, Site

Gradients = dict[Site, tuple[Tensor, Tensor]]
"""Each site's activation and gradient, both `[row, position, ...]`. Both are zero at a token that was skipped."""
Held = Mapping[Site, Sequence[int] | None]
"""Heads whose activations count as constants; None for a site's all."""
Moved = Mapping[Site, tuple[Tensor, Tensor]]
"""Activations `[row, position, ...]`, and a mask of where they replace the model's own. Gradients pass through them."""
Value = Callable[[Tensor, Callable[[Site], Tensor]], Tensor]
"""Of the logits, and of a function that gives a watched activation as it was before it was held."""


@dataclass(frozen=True, eq=False)
class _Tape:
    at: Collection[Site]
    held: Held
    moved: Moved
    before: dict[Site, Tensor] = field(default_factory=dict)
    after: dict[Site, Tensor] = field(default_factory=dict)

    @property
    def watched(self) -> set[Site]:
        return {*self.at, *self.held, *self.moved}

    def visit(self, site: Site, x: Tensor) -> Tensor:
        if site in self.moved:
            values, replaced = self.moved[site]
            x = x + torch.where(replaced, values.to(x.dtype) - x.detach(), 0)
        self.before[site] = x
        if (heads := self.held.get(site)) is not None:
            chosen = torch.isin(torch.arange(x.shape[-2]), torch.tensor(heads)).to(x.device)
            x = torch.where(chosen[:, None], x.detach(), x)
        elif site in self.held:
            x = x.detach()
        self.after[site] = x.clone().requires_grad_()  # a copy, so that a hook hands it on
        return self.after[site]

    def gradients(self, logits: Tensor, value: Value, as_rows: Callable[[Tensor], Tensor] = lambda x: x) -> Gradients:
        if silent := self.watched - self.after.keys():
            raise InputError(f"this model never calls its hook for {min(str(Component(site)) for site in silent)}")
        seen = [self.after[site] for site in self.at]
        total = value(logits, lambda site: as_rows(self.before[site]))
        found = torch.autograd.grad(total, seen, materialize_grads=True)
        return {site: (as_rows(x.detach()), as_rows(g)) for site, x, g in zip(self.at, seen, found, strict=True)}


@dataclass(frozen=True, eq=False, kw_only=True)
class _Taped(Suffixes):
    tape: _Tape

    def at(self, site: Site, value: Tensor) -> Tensor:
        return self.tape.visit(site, value) if self.watches(site) else value

    def watches(self, site: Site) -> bool:
        return site in self.tape.at or site in self.tape.held or site in self.tape.moved


@torch.enable_grad()
def on_engine(
    w: Weights,
    feed: Feed,
    at: Collection[Site],
    columns: Tensor | None,
    value: Value,
    held: Held,
    moved: Moved,
    only: Suffixes | None,
) -> Gradients:
    """With `only`, just those tokens are computed, from the first layer that is watched."""
    if only is None:
        tape = _Tape(at, held, moved)
        return tape.gradients(
            forward.unembed(w, forward.hidden(w, feed, tape.visit, tape.watched), feed, columns), value
        )
    tape = _Tape(at, held, {site: (only.taken(x), only.taken(mask)) for site, (x, mask) in moved.items()})
    layout = _Taped(only.mask, only.keys, tape=tape)
    first = min(site.layer for site in tape.watched)
    x = forward.decode(w, layout.taken(only.keys[Site("resid_pre", first)]), layout, None, first, tokens=feed.tokens)
    return tape.gradients(forward.unembed(w, layout.scored(x, feed), feed, columns), value, layout.as_rows)


@torch.enable_grad()
def on_hooks(
    model: Model,
    feed: Feed,
    at: Collection[Site],
    columns: Tensor | None,
    value: Value,
    held: Held,
    moved: Moved,
) -> Gradients:
    """No parameter's `grad` is touched."""
    tape = _Tape(at, held, moved)

    def visit(site: Site, activation: Tensor) -> Tensor:
        check_layout(feed, site, activation)
        return tape.visit(site, activation)

    with attached(model, tape.watched, visit):
        logits = scored_logits(model, feed, narrow=not model.has_user_hooks(), gradients=True)
    logits = logits if logits.dtype == torch.float64 else logits.float()
    return tape.gradients(logits if columns is None else forward.only_columns(logits, columns), value)
