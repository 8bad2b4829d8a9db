"""Two ways to run a model, one answer: the engine where it has earned trust, and hooks elsewhere."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import torch
from torch import Tensor

from interp.backends.engine.activations import ACTIVATIONS
from interp.backends.engine.decoding import CachedDecoder
from interp.backends.engine.kernels import bfloat16_linear, prepared_linear
from interp.backends.engine.positions import SCHEMES
from interp.backends.engine.replay import EngineRun
from interp.backends.engine.weights import Weights
from interp.backends.gradients import Gradients, gradients
from interp.backends.hooks import HookedRun, check_editable
from interp.backends.protocol import Run
from interp.data.batch import Batch
from interp.devices import keep_freed_memory, memory_budget
from interp.edits.writes import Activations, Write
from interp.errors import InputError, is_out_of_memory, option, require_choice
from interp.models.config import Config
from interp.models.describe import describe, is_ours, sample_weight
from interp.models.feed import Feed
from interp.models.hooks import has_user_hooks, scored_logits
from interp.models.lens import Model
from interp.models.model_state import ModelState
from interp.models.sites import Site
from interp.models.state import read_state
from interp.models.support import obstacle, window
from interp.models.tokens import lengths

Choice = Literal["auto", "engine", "hooks"]

CACHE_FLOATS = 48_000_000
"""Examples are taken in chunks whose activations are about this large, so memory does not grow with their number."""
_HEADROOM = 256
"""Tokens. The engine has no attention window, so it takes such a model only if the examples fall this far short."""


@dataclass(frozen=True, eq=False)
class Backend:
    config: Config
    device: torch.device
    model: Model = None
    weights: Weights | None = None
    """The engine runs if there are any."""
    reason: str | None = None
    """Why hooks run where the engine was wanted."""
    memory_budget: float = 1.0
    """Scales every chunk of work."""
    reach: int | None = None
    """The model's attention window, past which the engine would be wrong."""
    _editable: set[Site] = field(default_factory=set)

    def __post_init__(self) -> None:
        keep_freed_memory()

    @property
    def name(self) -> str:
        return "engine" if self.weights else "hooks"

    def in_bfloat16(self) -> "Backend":
        """With matrix products in bfloat16: quicker on hardware that has it, and right to two digits or so."""
        if not self.weights:
            raise InputError(f"screening needs the engine, but hooks are running: {self.reason or 'they were chosen'}")
        return replace(self, weights=Weights(self.config, self.weights.tensors, bfloat16_linear))

    def feed(self, batch: Batch) -> Feed:
        return self._within_reach(batch.feed(self.config, self.device))

    def _within_reach(self, feed: Feed) -> Feed:
        if self.weights and self.reach and feed.tokens.shape[1] > self.reach:
            raise InputError(
                f"{feed.tokens.shape[1]} tokens are more than the model's attention window of {self.reach}, which "
                f"the engine does not cover; use {option('executor', 'hooks')}, or shorter examples"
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
    ) -> Run:
        """One forward pass with the `persistent` writes made, ready to be replayed with edits at `will_edit`."""
        if self.weights:
            return EngineRun(self.weights, feed, persistent, record, columns, bool(will_edit), self.memory_budget)
        self._check_editable(feed, {*will_edit, *(write.site for write in persistent)})
        return HookedRun(self.model, self.config, feed, persistent, record, columns, self.memory_budget)

    def activations(self, feed: Feed, record: Collection[Site]) -> Activations:
        """A forward pass for these alone, with no logits."""
        return self.run(feed, record=record, columns=feed.scored[:, :0]).outcome.activations

    def gradients(
        self, feed: Feed, at: Collection[Site], columns: Tensor | None, value: Callable[[Tensor], Tensor]
    ) -> Gradients:
        """Of `value(logits)`, one number, with respect to the activations at these sites."""
        if not self.weights:
            self._check_editable(feed, at)
        return gradients(self.weights or self.model, self.config, feed, at, columns, value)

    def _check_editable(self, feed: Feed, edited: Collection[Site]) -> None:
        if unchecked := {*edited} - self._editable:
            check_editable(self.model, self.config, feed, unchecked)
            self._editable.update(unchecked)

    def decoder(self) -> Callable[[Feed, Sequence[Write], Tensor | None], Tensor]:
        """Gives the next logits, from the rows so far, their writes, and the last call's rows that they continue."""
        if self.weights and self.config.generates:
            cached = CachedDecoder(self.weights)
            return lambda feed, writes, parents: cached(self._within_reach(feed), writes, parents)
        return lambda feed, writes, _: self.run(feed, persistent=writes).outcome.logits[:, 0]

    def chunks(self, batch: Batch, *, patterns: bool = False) -> Iterator[Tensor]:
        """The batch's row numbers, in groups that fit the memory budget."""
        c = self.config
        layers = c.n_layers * (2 if c.has_encoder else 1) + c.n_encoder_layers
        per_token = 4 * c.d_model * layers + 2 * max(c.d_mlp, 3 * c.d_model)
        scored = batch.answers.shape[1] / float(lengths(batch.prompts).float().mean() + batch.answers.shape[1] - 1)
        per_token += int(c.outputs * (2 * scored if self.weights else 1))
        width = max(batch.inputs.shape[1], batch.prompts.shape[1] + batch.answers.shape[1])
        per_token += c.n_heads * width * (layers if patterns or not self.weights else 1)
        return batch.chunks(c, int(self.memory_budget * min(CACHE_FLOATS // per_token, 16_384)))


def choose_backend(model: Model, batch: Batch, choice: Choice = "auto") -> Backend:
    """A backend for these examples. The engine needs a config that it understands, field by field.

    As a second defence, it must also give the model's own output on the longest example.
    """
    require_choice("executor", choice, get_args(Choice))
    if not isinstance(batch, Batch):
        raise InputError(
            f"expected examples as a Batch, not a {type(batch).__name__}; "
            "use read_prompts, Batch.from_tokens or a task's data()"
        )
    config, device = describe(model), sample_weight(model).device
    batch.check_fits(config)
    hooks = Backend(config, device, model, memory_budget=memory_budget(device))
    if choice == "hooks":
        return hooks
    if isinstance(model, ModelState):
        return _on_engine(hooks)
    if not (reason := _beyond_engine(model, config, batch)):
        try:
            engine = _on_engine(hooks)
            reason = _disagreement(engine, batch)
        except InputError:
            raise
        except (KeyError, RuntimeError) as error:  # a weight is missing or has another shape
            reason = "the engine does not cover this architecture"
            reason = "there is too little memory for the engine" if is_out_of_memory(error) else reason
        if not reason:
            return engine
    if choice == "engine":
        raise InputError(f"the engine cannot run this model: {reason}; use {option('executor', 'hooks')}")
    return replace(hooks, reason=reason)


def _on_engine(hooks: Backend) -> Backend:
    weights, limit = Weights.from_state(hooks.config, read_state(hooks.model), prepared_linear), window(hooks.model)
    return replace(hooks, weights=weights, reach=limit[1] if limit else None)


def _beyond_engine(model: Model, config: Config, batch: Batch) -> str | None:
    if field_in_the_way := obstacle(model, "engine"):
        return field_in_the_way
    if has_user_hooks(model):
        return "the model has hooks attached"
    if (dtype := sample_weight(model).dtype) not in (torch.float32, torch.float64):
        return f"the model's weights are {dtype}"
    answer = max(side.shape[1] for side in (batch.answers, batch.wrong) if side is not None)
    if (limit := window(model)) and batch.prompts.shape[1] + answer + _HEADROOM > limit[1]:
        return f"its config has {limit[0]}={limit[1]}"
    if config.positional_embedding_type not in (SCHEMES if is_ours(model) else ("standard", "rotary")):
        return f"the engine does not cover {config.positional_embedding_type} positions"
    if config.d_mlp and config.act_fn not in ACTIVATIONS:
        return f"the engine does not cover the {config.act_fn} activation"
    return None


def _disagreement(engine: Backend, batch: Batch) -> str | None:
    feed = engine.feed(batch[int((lengths(batch.inputs) + lengths(batch.answers)).argmax())])
    ours, theirs = engine.run(feed).outcome.logits, scored_logits(engine.model, engine.config, feed, narrow=True)
    gap = float((ours - theirs).abs().max())
    if gap <= 2e-5 * max(float(theirs.abs().max()), 0.5):
        return None
    return f"the engine's logits differ from the model's own by {gap:.2g}"
