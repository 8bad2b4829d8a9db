"""Edits through TransformerLens's hooks: any model, one whole forward pass an edit. The engine's reference."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from interp.config import Config
from interp.data import Feed, at_positions
from interp.edits import Other, Outcome, Write, apply_writes
from interp.engine.forward import only_columns
from interp.errors import InputError
from interp.lens import Model
from interp.lens.hooks import attached, call
from interp.sites import Component, Site, sites


class HookedRun:
    def __init__(
        self,
        model: Model,
        config: Config,
        feed: Feed,
        standing: Sequence[Write],
        record: Collection[Site],
        columns: Tensor | None,
    ) -> None:
        self._model, self._config, self._feed, self._standing, self._columns = model, config, feed, standing, columns
        self.outcome = self._run(standing, record)

    def replay(
        self, edits: Sequence[Sequence[Write]], other: Other | None, frozen: bool, record: Collection[Site]
    ) -> Iterator[tuple[int, Outcome]]:
        held = self._held_heads if frozen else []
        for index, pending in enumerate(edits):
            yield index, self._run([*held, *self._standing, *pending], record)

    @cached_property
    def _held_heads(self) -> list[Write]:
        outputs = self._run(self._standing, sites(self._config, "z")).activations
        masks = {site: self._feed.mask(site.on_source) for site in outputs}
        return [Write(site, None, masks[site], value, masks[site]) for site, value in outputs.items()]

    def _run(self, pending: Sequence[Write], record: Collection[Site]) -> Outcome:
        activations: dict[Site, Tensor] = {}
        watched, fired = {*record, *(write.site for write in pending)}, set()

        def visit(site: Site, value: Tensor) -> Tensor:
            if value.shape[:2] != self._feed.side(site.on_source).shape:
                raise InputError(f"this model's {Component(site)} is not laid out by row and position")
            fired.add(site)
            value = apply_writes(pending, site, value)
            if site in record:
                activations[site] = value.detach().clone()
            return value

        with attached(self._model, watched, visit):
            logits = call(self._model, self._config, self._feed)
        if silent := watched - fired:
            raise InputError(f"this model never calls its hook for {min(str(Component(site)) for site in silent)}")
        logits = (
            logits[:, None] if self._config.architecture == "classifier" else at_positions(logits, self._feed.scored)
        )
        logits = logits if logits.dtype == torch.float64 else logits.float()
        return Outcome(logits if self._columns is None else only_columns(logits, self._columns), activations)


def check_editable(model: Model, config: Config, feed: Feed, edited: Collection[Site]) -> None:
    """Some hooks fire and yet drop what they are given. Spoil one site of each kind and see that the output moves."""
    feed = replace(feed, tokens=feed.tokens[:1], source=None if feed.source is None else feed.source[:1])
    untouched = call(model, config, feed)
    for site in {(site.kind, site.stack): site for site in edited}.values():
        with attached(model, [site], lambda _, value: torch.full_like(value, torch.nan)):
            if torch.equal(call(model, config, feed), untouched):
                raise InputError(f"this model ignores edits to {Component(site)}, so they cannot be measured")
