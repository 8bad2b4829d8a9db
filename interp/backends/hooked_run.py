"""Edits through TransformerLens's hooks: any model, every layer run again for each edit."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from interp.backends.engine.forward import only_columns
from interp.backends.engine.kernels import rerouted_products
from interp.backends.engine.replay import CHUNK_FLOATS
from interp.backends.replayable import RunOutput
from interp.edits.writes import Write, apply_writes
from interp.errors import InputError
from interp.models.feed import Feed
from interp.models.hooks import attached, call, probing, scored_logits
from interp.models.model import Model
from interp.models.sites import Component, Site, neuron_count, sites

_LOGITS = 64_000_000
"""The most in one pass, should a model unembed every position."""


class HookedRun:
    def __init__(
        self,
        model: Model,
        feed: Feed,
        persistent: Sequence[Write],
        record: Collection[Site],
        columns: Tensor | None,
        memory_budget: float,
    ) -> None:
        self._model = model
        self._config = config = model.config
        self._feed = feed
        self._persistent = persistent
        self._columns = columns
        self._alone = not model.has_user_hooks()  # the user's hooks must see the shapes that they expect
        widest = 2 * max(config.d_mlp, 3 * config.d_model)  # a model's own MLP keeps more copies than the engine's
        tokens = memory_budget * min(CHUNK_FLOATS // widest, _LOGITS // config.outputs)
        longest = max(feed.tokens.shape[1], feed.side(True).shape[1])
        tokens = min(tokens, memory_budget * CHUNK_FLOATS / (config.n_heads * longest))
        self._at_once = max(1, int(tokens / (len(feed.tokens) * longest))) if self._alone else 1
        (self.outcome,) = self._run([persistent], record)

    def replay(
        self, edits: Sequence[Sequence[Write]], frozen: bool, record: Collection[Site]
    ) -> Iterator[tuple[int, RunOutput]]:
        before = [*(self._held_heads if frozen else []), *self._persistent]
        needed = list(range(len(edits))) if record or frozen else self._reaching(edits)
        yield from ((number, self.outcome) for number in sorted({*range(len(edits))} - {*needed}))
        for start in range(0, len(needed), self._at_once):
            group = needed[start : start + self._at_once]
            yield from zip(group, self._run([[*before, *edits[number]] for number in group], record), strict=True)

    def _reaching(self, edits: Sequence[Sequence[Write]]) -> list[int]:
        """An edit of positions that these rows do not have needs no pass. A GPU is asked once for them all."""
        writes = [(number, write) for number, pending in enumerate(edits) for write in pending]
        if not writes:
            return []
        reached = torch.stack([write.where.any() for _, write in writes]).tolist()
        return sorted({number for (number, _), reaches in zip(writes, reached, strict=True) if reaches})

    @cached_property
    def _held_heads(self) -> list[Write]:
        outputs = self._run([self._persistent], sites(self._config, "z"))[0].activations
        masks = {site: self._feed.mask(site.on_source) for site in outputs}
        return [Write.of_values(site, None, value, masks[site], masks[site]) for site, value in outputs.items()]

    def _run(self, edits: Sequence[Sequence[Write]], record: Collection[Site]) -> list[RunOutput]:
        """One forward pass, over a copy of the rows for each edit."""
        feed = self._feed.repeated(len(edits))
        recorded: dict[Site, Sequence[Tensor]] = {}
        written = {write.site for pending in edits for write in pending}
        fired = set()

        def visit(site: Site, value: Tensor) -> Tensor:
            check_layout(feed, site, value)
            fired.add(site)
            if site in written:
                copies = zip(edits, value.chunk(len(edits)), strict=True)
                value = torch.cat([apply_writes(pending, site, copy) for pending, copy in copies])
            if site in record:
                recorded[site] = value.detach().clone().chunk(len(edits))
            return value

        with attached(self._model, {*record, *written}, visit), rerouted_products(self._config.d_model):
            logits = scored_logits(self._model, feed, narrow=self._alone)
        if silent := {*record, *written} - fired:
            raise InputError(f"this model never calls its hook for {min(str(Component(site)) for site in silent)}")
        logits = (logits if logits.dtype == torch.float64 else logits.float()).unflatten(0, (len(edits), -1))
        logits = logits if self._columns is None else only_columns(logits, self._columns)
        return [RunOutput(own, {site: copies[n] for site, copies in recorded.items()}) for n, own in enumerate(logits)]


def check_layout(feed: Feed, site: Site, value: Tensor) -> None:
    if value.shape[:2] != feed.side(site.on_source).shape:
        raise InputError(f"this model's {Component(site)} is not laid out by row and position")


def check_neurons(model: Model, feed: Feed, named: Collection[Site]) -> None:
    """That each of these sites, if it is of neurons, is one layer of as many as the config says."""

    def check(site: Site, value: Tensor) -> Tensor:
        remedy = f"{Component(site.at('mlp_out'))} is the MLP as a whole"
        expected = neuron_count(model.config, site)
        if value.shape[-1] != expected:
            raise InputError(
                f"this model's {Component(site)} are {value.shape[-1]}, where TransformerLens's config says "
                f"{expected}, so they cannot be named; {remedy}"
            )
        return value

    if layers := [site for site in named if site.kind == "neurons"]:
        with attached(model, layers, check):
            call(model, feed[:1])


@probing()
def check_editable(model: Model, feed: Feed, edited: Collection[Site]) -> None:
    """Some hooks fire and yet drop what they are given. Put NaN in one site of each kind, to see."""
    if model.is_defined_by_config:  # ours drop nothing, though uniform attention has no use for its queries
        return
    feed = feed[:1]
    check_neurons(model, feed, edited)
    untouched = call(model, feed)
    for site in {(site.kind, site.stack): site for site in edited}.values():
        with attached(model, [site], lambda _, value: torch.full_like(value, torch.nan)):
            if torch.equal(call(model, feed), untouched):
                raise InputError(f"this model ignores edits to {Component(site)}, so they cannot be measured")
