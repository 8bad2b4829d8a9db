"""The engine as a backend: our own arithmetic on the model's tensors, redoing only what an edit can change."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from interp.backends import gradients, resuming
from interp.backends.backend import CACHE_FLOATS, Backend, NextLogits, Patterns
from interp.backends.engine.attention import head_patterns
from interp.backends.engine.decoding import CachedDecoder
from interp.backends.engine.opening import Opening, openings_of
from interp.backends.engine.remembered import Remembered
from interp.backends.engine.replay import EngineRun
from interp.backends.engine.suffixes import Suffixes
from interp.backends.engine.weights import Weights
from interp.backends.gradients import Gradients, Held, Moved, Value
from interp.backends.replayable import Replayable, RunOutput
from interp.data.batch import Batch
from interp.devices import memory_budget
from interp.edits.writes import Write
from interp.errors import InputError, option
from interp.models.adapters.model_state import ModelState
from interp.models.feed import Feed
from interp.models.model import Model
from interp.models.sites import Site, keys_of
from interp.models.text import IdCodec
from interp.models.tokens import lengths


@dataclass(frozen=True, eq=False)
class Engine(Backend):
    weights: Weights
    longest_input: int | None = None
    """The length past which the model rotates in another way, and the engine would be wrong."""
    _openings: Sequence[Opening] = ()
    _remembered: Remembered = field(default_factory=Remembered)
    name: ClassVar[str] = "engine"

    @classmethod
    def of(cls, model: Model, batch: Batch | None = None) -> "Engine":
        """It reads the model's tensors as they now are, and serves one call, so it never answers from stale weights.

        What all the prompts of `batch` begin with is run only once.
        """
        weights = Weights.from_state(model.config, model.tensors())
        openings = () if batch is None else openings_of(weights, batch, model.device)
        budget = memory_budget(model.device)
        return cls(model, model.device, weights, model.rotary_switch, openings, memory_budget=budget)

    @classmethod
    def of_weights(cls, weights: Weights, device: torch.device) -> "Engine":
        """For weights that are being trained, and belong to no model yet."""
        return cls(ModelState(weights.config, weights.to_state(), IdCodec()), device, weights)

    @property
    def opening_tokens(self) -> list[list[int]]:
        return [opening.tokens.tolist() for opening in self._openings]

    def with_openings(self, tokens: list[list[int]]) -> "Engine":
        """If it has these already, it keeps what it has computed of them."""
        if tokens == self.opening_tokens:
            return self
        return replace(self, _openings=[Opening(self.weights, torch.tensor(own, device=self.device)) for own in tokens])

    def feed(self, batch: Batch) -> Feed:
        return self._checked(super().feed(batch))

    def _checked(self, feed: Feed) -> Feed:
        if self.longest_input and feed.tokens.shape[1] > self.longest_input:
            raise InputError(
                f"{feed.tokens.shape[1]} tokens are more than the {self.longest_input} after which LongRoPE changes "
                f"its frequencies, which the engine does not cover; use {option('executor', 'hooks')}, or shorter "
                "examples"
            )
        return feed

    def run(
        self,
        feed: Feed,
        *,
        persistent: Sequence[Write] = (),
        record: Collection[Site] = (),
        columns: Tensor | None = None,
        will_edit: Collection[Site] = (),
    ) -> Replayable:
        return self._run(feed, persistent, record, columns, bool(will_edit))

    def _run(
        self,
        feed: Feed,
        persistent: Sequence[Write],
        record: Collection[Site],
        columns: Tensor | None,
        replayable: bool,
        beside: tuple[Feed, Collection[Site]] | None = None,
    ) -> EngineRun:
        options = (persistent, record, columns, replayable, self.memory_budget, beside)
        return EngineRun(self.weights, feed, *options, self._openings, self._remembered)

    def expect_patterns(self, batch: Batch) -> None:
        self._remembered.want(batch.feed(self.config))

    def patterns(self, feed: Feed, layers: Collection[Site]) -> Patterns:
        """Only queries and keys are kept, and a head's pattern is made when it is asked for."""
        wanted = [site for layer in layers for site in (layer.at("q"), keys_of(self.config, layer))]
        found = self._remembered.recalled(feed, wanted) or self.activations(feed, wanted)

        def of_heads(site: Site, heads: Sequence[int], queries: slice) -> Tensor:
            padding = None if self.config.causal and not site.keys_on_source else ~feed.mask(site.keys_on_source)
            q, k = found[site.at("q")][:, queries], found[keys_of(self.config, site)]
            return head_patterns(self.weights, site, q, k, heads, queries.start, padding)

        return of_heads

    def run_beside(
        self, feed: Feed, other: Feed, read: Collection[Site], **options: Any
    ) -> tuple[Replayable, RunOutput]:
        """Shared prefixes are run once."""
        apart = not self.config.pads_freely or feed.tokens.shape != other.tokens.shape or len(self._openings) > 1
        if apart or options.get("persistent"):
            return super().run_beside(feed, other, read, **options)
        record = options.get("record", ())
        columns = options.get("columns")
        replayable = bool(options.get("will_edit"))
        run = self._run(feed, (), record, columns, replayable, (other, read))
        return run, run.beside

    def gradients(
        self,
        feed: Feed,
        at: Collection[Site],
        columns: Tensor | None,
        value: Value,
        *,
        held: Held | None = None,
        moved: Moved | None = None,
        after: tuple[Replayable, Tensor] | None = None,
    ) -> Gradients:
        skipping = None
        if after and self.config.pads_freely:
            run, changed = after
            skipping = Suffixes(Suffixes.of(self.config, feed, changed).mask, run.outcome.activations)
        return gradients.on_engine(self.weights, feed, at, columns, value, held or {}, moved or {}, skipping)

    def resumable(self, feed: Feed, at: Collection[Site]) -> resuming.Resume:
        kept = self.activations(feed, resuming.kept_sites(self.config, at))
        return partial(resuming.on_engine, self.weights, feed, kept)

    def check_readable(self, batch: Batch, read: Collection[Site]) -> None:
        """The engine computes each activation itself, so there is nothing to check."""

    def decoder(self) -> NextLogits:
        if not self.config.generates:
            return super().decoder()
        cached = CachedDecoder(self.weights, self._openings)
        return lambda feed, writes, parents: cached(self._checked(feed), writes, parents)

    def decoding_chunks(self, batch: Batch, *, patterns: bool, beam: int) -> Iterator[Tensor]:
        """A step reads every weight once, however few its rows. So a large model's cache may be half as large as it."""
        config = self.config
        width = max(batch.inputs.shape[1], batch.prompts.shape[1])
        cached = 2 * config.n_layers * config.kv_heads * config.d_head
        passing = 3 * max(config.d_mlp, 3 * config.d_model)
        if patterns or config.extras.score_cap or config.extras.sinks:
            passing += 4 * config.n_heads * width
        per_token = (1 + beam) * cached + passing
        weights = 12 * config.n_layers * config.d_model**2
        floats = max(self.memory_budget * 2 * CACHE_FLOATS, min(self.memory_budget, 1) * weights / 2)
        return batch.chunks(config, int(floats // per_token))

    def _logits_per_token(self, batch: Batch) -> int:
        """Only the scored positions are unembedded."""
        answer = batch.answers.shape[1]
        share_scored = answer / float(lengths(batch.prompts).float().mean() + answer - 1)
        return int(self.config.outputs * (2 * share_scored))

    def _patterns_held(self, layers: int, wanted: bool) -> int:
        return layers if wanted else 1
