"""A differentiable pass under writes, for training an edit. The engine runs only what lies after the first write."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from interp.backends.engine import forward
from interp.backends.engine.layout import Grid
from interp.backends.engine.suffixes import Suffixes
from interp.backends.engine.weights import Weights
from interp.backends.hooked_run import check_layout
from interp.edits.writes import Activations, Write, apply_writes
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.hooks import attached, scored_logits
from interp.models.model import Model
from interp.models.sites import Site, keys_of, output_stack, sites
from interp.models.tokens import PAD

Resume = Callable[[Write, Tensor | None], Tensor]
"""From a write, and the columns that are wanted, to the logits."""


def kept_sites(config: Config, edited: Collection[Site]) -> set[Site]:
    """What the engine needs of the unedited pass, to resume it at any of these sites."""
    entries = [_entry(config, site) for site in edited]
    kept = {site for site, _ in entries}
    lowest = min(layer for _, layer in entries)
    if config.pads_freely:
        keys = {keys_of(config, site) for site in sites(config, "z") if site.layer >= lowest}
        kept |= keys | {site.at("v") for site in keys}
    return kept | ({_encoded(config)} if config.has_encoder else set())


def _entry(config: Config, site: Site) -> tuple[Site, int]:
    """The residual stream to start from, and the first layer to run."""
    if site.kind == "resid_post":
        return site, site.layer + 1
    return Site("resid_pre", site.layer, "enc" if site.stack == "enc" else output_stack(config)), site.layer


def _encoded(config: Config) -> Site:
    return Site("resid_post", config.n_encoder_layers - 1, "enc")


@dataclass(frozen=True, eq=False, kw_only=True)
class _Written(Suffixes):
    write: Write

    def at(self, site: Site, value: Tensor) -> Tensor:
        if self.watches(site):
            self.write.apply(value, out := value.clone(), self.row, self.position)
            return out
        return value

    def watches(self, site: Site) -> bool:
        return site == self.write.site


@torch.enable_grad()
def on_engine(w: Weights, feed: Feed, kept: Activations, write: Write, columns: Tensor | None) -> Tensor:
    config = w.config
    entry, first = _entry(w.config, write.site)
    layout: Grid | _Written
    if config.pads_freely:
        layout = _Written(Suffixes.of(config, feed, write.where).mask, kept, write=write)
        x = layout.taken(kept[entry])
        x = layout.at(entry, x) if first > entry.layer else x
        x = forward.decode(w, x, layout, None, first, tokens=feed.tokens)
        return forward.unembed(w, layout.scored(x, feed), feed, columns)

    def grid(tokens: Tensor | None) -> Grid:
        padding = None if tokens is None or not (tokens == PAD).any() else tokens == PAD
        return Grid(padding, lambda site, value: apply_writes([write], site, value), [write.site])

    x = apply_writes([write] if first > entry.layer else [], entry, kept[entry])
    memory = None
    if entry.stack == "enc":
        memory = forward.encode(w, x, grid(feed.source), first)
        x = forward.decoder_input(w, feed.tokens, memory)
        first = 0
    elif config.has_encoder:
        memory = forward.encode(w, kept[_encoded(config)], grid(feed.source), config.n_encoder_layers)
    x = forward.decode(w, x, grid(None if config.causal else feed.tokens), memory, first, tokens=feed.tokens)
    return forward.unembed(w, x.take_along_dim(feed.scored[:, :, None], 1), feed, columns)


@torch.enable_grad()
def on_hooks(model: Model, feed: Feed, write: Write, columns: Tensor | None) -> Tensor:
    def visit(site: Site, value: Tensor) -> Tensor:
        check_layout(feed, site, value)
        return apply_writes([write], site, value.detach())

    with attached(model, [write.site], visit):
        logits = scored_logits(model, feed, narrow=not model.has_user_hooks(), gradients=True)
    logits = logits if logits.dtype == torch.float64 else logits.float()
    return logits if columns is None else forward.only_columns(logits, columns)
