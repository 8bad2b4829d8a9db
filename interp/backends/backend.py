"""What every way of running a model offers. `Engine` and `Hooks` are the two, and give one answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.gradients import Gradients, Held, Moved, Value
from interp.backends.replayable import Replayable, RunOutput
from interp.backends.resuming import Resume
from interp.data.batch import Batch
from interp.devices import keep_freed_memory
from interp.edits.writes import Activations, Write
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.model import Model
from interp.models.sites import Site

Choice = Literal["auto", "engine", "hooks"]
NextLogits = Callable[[Feed, Sequence[Write], Tensor | None], Tensor]
"""Gives the next logits, from the rows so far, their writes, and the last call's rows that they continue."""
Patterns = Callable[[Site, Sequence[int], slice], Float[Tensor, "row query chosen key"]]
"""Gives the attention patterns of some heads of a layer, which is named by its `z`, at some queries."""

CACHE_FLOATS = 48_000_000
"""Examples are taken in chunks whose activations are about this large, so memory does not grow with their number."""
_MOST_TOKENS = 16_384


@dataclass(frozen=True, eq=False)
class Backend(ABC):
    model: Model
    device: torch.device
    memory_budget: float = field(default=1.0, kw_only=True)
    """Scales every chunk of work."""
    reason: str | None = field(default=None, kw_only=True)
    """Why hooks run where the engine was wanted."""
    name: ClassVar[str]

    def __post_init__(self) -> None:
        keep_freed_memory()

    @property
    def config(self) -> Config:
        return self.model.config

    def feed(self, batch: Batch) -> Feed:
        return batch.feed(self.config, self.device)

    @abstractmethod
    def run(
        self,
        feed: Feed,
        *,
        persistent: Sequence[Write] = (),
        record: Collection[Site] = (),
        columns: Tensor | None = None,
        will_edit: Collection[Site] = (),
    ) -> Replayable:
        """One forward pass with the `persistent` writes made, ready to be replayed with edits at `will_edit`."""

    def activations(self, feed: Feed, record: Collection[Site]) -> Activations:
        """A forward pass for these alone, with no logits."""
        return self.run(feed, record=record, columns=feed.scored[:, :0]).outcome.activations

    def expect_patterns(self, batch: Batch) -> None:  # noqa: B027
        """Say that `patterns` may be asked of these few examples, so that the runs made before then can serve it."""

    def patterns(self, feed: Feed, layers: Collection[Site]) -> Patterns:
        """For heads of these layers. They are NaN if the model's activations are not finite."""
        found = self.activations(feed, [site for layer in layers for site in (layer, layer.at("pattern"))])

        def of_heads(site: Site, heads: Sequence[int], queries: slice) -> Tensor:
            # TransformerLens turns a pattern's NaN into zero, but not that of the heads' output.
            chosen = torch.stack([found[site.at("pattern")][:, queries, head] for head in heads], 2)
            return torch.where(found[site].isfinite().all(), chosen, torch.nan)

        return of_heads

    def run_beside(
        self, feed: Feed, other: Feed, read: Collection[Site], **options: Any
    ) -> tuple[Replayable, RunOutput]:
        """`run`, and the outcome of as many other rows with `read` recorded."""
        outcome = self.run(other, record=read, columns=options.get("columns")).outcome
        return self.run(feed, **options), outcome

    @abstractmethod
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
        """Of `value`, one number, with respect to the activations at these sites. None flows back through `held`.

        With `moved`, the gradient is taken in a run that has those activations in place of its own.
        `after` is a replayable run on the same rows, and the tokens that matter. The engine then skips those before.
        """

    @abstractmethod
    def resumable(self, feed: Feed, at: Collection[Site]) -> Resume:
        """For many differentiable passes, each with a write at one of these sites."""

    @abstractmethod
    def check_readable(self, batch: Batch, read: Collection[Site]) -> None:
        """That what is recorded at these sites is what their names say."""

    def decoder(self) -> NextLogits:
        return lambda feed, writes, _: self.run(feed, persistent=writes).outcome.logits[:, 0]

    def decoding_chunks(self, batch: Batch, *, patterns: bool, beam: int) -> Iterator[Tensor]:
        """As `chunks`, for generating answers as long as the batch's, with `beam` hypotheses for each row."""
        return replace(self, memory_budget=self.memory_budget / beam).chunks(batch, patterns=patterns)

    def holding(self, sites: Collection[Site]) -> "Backend":
        """For making chunks in which these activations are all kept. Only experts can be many times a layer's own."""
        experts = sum(site.kind == "expert" for site in sites)
        share = 1 / (1 + experts / (4 * self.config.n_layers))
        return replace(self, memory_budget=self.memory_budget * share)

    def chunks(self, batch: Batch, *, patterns: bool = False) -> Iterator[Tensor]:
        """The batch's row numbers, in groups that fit the memory budget."""
        config = self.config
        layers = config.n_layers * (2 if config.has_encoder else 1) + config.n_encoder_layers
        width = max(batch.inputs.shape[1], batch.prompts.shape[1] + batch.answers.shape[1])
        per_token = 4 * config.d_model * layers + 2 * max(config.d_mlp, 3 * config.d_model)
        per_token += self._logits_per_token(batch)
        per_token += config.n_heads * width * self._patterns_held(layers, patterns)
        return batch.chunks(config, int(self.memory_budget * min(CACHE_FLOATS / per_token, _MOST_TOKENS)))

    def _logits_per_token(self, batch: Batch) -> int:
        return self.config.outputs

    def _patterns_held(self, layers: int, wanted: bool) -> int:
        """How many layers' attention patterns are in memory at once."""
        return layers
