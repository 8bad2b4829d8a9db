"""Two ways to run a model, one answer: the engine where it has earned trust, and hooks elsewhere."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, get_args
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from interp.backends import resuming
from interp.backends.engine.activations import ACTIVATIONS
from interp.backends.engine.decoding import CachedDecoder
from interp.backends.engine.positions import SCHEMES
from interp.backends.engine.replay import EngineRun
from interp.backends.engine.suffixes import Suffixes
from interp.backends.engine.weights import Weights
from interp.backends.gradients import Gradients, Held, Moved, Value, on_engine, on_hooks
from interp.backends.hooks import HookedRun, check_editable
from interp.backends.protocol import Outcome, Run
from interp.data.batch import Batch
from interp.devices import keep_freed_memory, memory_budget
from interp.edits.writes import Activations, Write
from interp.errors import InputError, is_out_of_memory, option, require_choice
from interp.models.config import Config
from interp.models.describe import describe, is_ours, sample_weight
from interp.models.feed import Feed
from interp.models.fingerprint import fingerprint
from interp.models.hooks import has_user_hooks, scored_logits
from interp.models.lens import Model, inner
from interp.models.model_state import ModelState
from interp.models.precision import HALF, computes_in_float32
from interp.models.settings import settings_of
from interp.models.sites import Site
from interp.models.state import read_state
from interp.models.support import obstacle, rotary_switch
from interp.models.tokens import lengths

Choice = Literal["auto", "engine", "hooks"]

CACHE_FLOATS = 48_000_000
"""Examples are taken in chunks whose activations are about this large, so memory does not grow with their number."""
_HEADROOM = 256
"""Tokens. The engine takes a model with LongRoPE only if the examples fall this far short of its switch."""
_AGREED: WeakKeyDictionary[Model, tuple[object, int]] = WeakKeyDictionary()
"""For each model that has passed the self-check: what it was like then, and the example's length."""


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
    """The length past which the model rotates in another way, and the engine would be wrong."""
    _editable: set[Site] = field(default_factory=set)

    def __post_init__(self) -> None:
        keep_freed_memory()

    @property
    def name(self) -> str:
        return "engine" if self.weights else "hooks"

    def feed(self, batch: Batch) -> Feed:
        return self._within_reach(batch.feed(self.config, self.device))

    def _within_reach(self, feed: Feed) -> Feed:
        if self.weights and self.reach and feed.tokens.shape[1] > self.reach:
            raise InputError(
                f"{feed.tokens.shape[1]} tokens are more than the {self.reach} after which LongRoPE changes its "
                f"frequencies, which the engine does not cover; use {option('executor', 'hooks')}, or shorter examples"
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

    def run_beside(self, feed: Feed, other: Feed, read: Collection[Site], **options: Any) -> tuple[Run, Outcome]:
        """`run`, and the outcome of as many other rows with `read` recorded. Shared prefixes are run once."""
        columns, persistent = options.get("columns"), options.get("persistent")
        if not self.weights or persistent or not self.config.pads_freely or feed.tokens.shape != other.tokens.shape:
            outcome = self.run(other, record=read, columns=columns).outcome
            return self.run(feed, **options), outcome
        replayable, record = bool(options.get("will_edit")), options.get("record", ())
        run = EngineRun(self.weights, feed, (), record, columns, replayable, self.memory_budget, (other, read))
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
        after: tuple[Run, Tensor] | None = None,
    ) -> Gradients:
        """Of `value`, one number, with respect to the activations at these sites. None flows back through `held`.

        With `moved`, the gradient is taken in a run that has those activations in place of its own.
        `after` is a replayable run on the same rows, and the tokens that matter. The engine then skips those before.
        """
        if not self.weights:
            self._check_editable(feed, at)
            return on_hooks(self.model, self.config, feed, at, columns, value, held or {}, moved or {})
        skipping = None
        if after and self.config.pads_freely:
            skipping = Suffixes(Suffixes.of(self.config, feed, after[1]).mask, after[0].outcome.activations)
        return on_engine(self.weights, feed, at, columns, value, held or {}, moved or {}, skipping)

    def resumable(self, feed: Feed, at: Collection[Site]) -> resuming.Resume:
        """For many differentiable passes, each with a write at one of these sites."""
        if self.weights:
            kept = self.activations(feed, resuming.kept_sites(self.config, at))
            return partial(resuming.on_engine, self.weights, feed, kept)
        self._check_editable(feed, at)
        return partial(resuming.on_hooks, self.model, self.config, feed)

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
    """The engine reads the model's tensors as they now are, so it can never answer from stale weights."""
    weights = Weights.from_state(hooks.config, read_state(hooks.model))
    return replace(hooks, weights=weights, reach=rotary_switch(hooks.model))


def _beyond_engine(model: Model, config: Config, batch: Batch) -> str | None:
    if field_in_the_way := obstacle(model, "engine"):
        return field_in_the_way
    if has_user_hooks(model):
        return "the model has hooks attached"
    if (dtype := sample_weight(model).dtype) in HALF and not computes_in_float32(inner(model)):
        return f"the model computes in {dtype}; load_pretrained(dtype=) stores weights so, and computes in float32"
    answer = max(side.shape[1] for side in (batch.answers, batch.wrong) if side is not None)
    if (limit := rotary_switch(model)) and batch.prompts.shape[1] + answer + _HEADROOM > limit:
        return f"its config has rope_type='longrope', which changes its frequencies after {limit} tokens"
    if config.positional_embedding_type not in (SCHEMES if is_ours(model) else ("standard", "rotary")):
        return f"the engine does not cover {config.positional_embedding_type} positions"
    if config.d_mlp and config.act_fn not in ACTIVATIONS:
        return f"the engine does not cover the {config.act_fn} activation"
    return None


def _disagreement(engine: Backend, batch: Batch) -> str | None:
    """Two passes over the longest example, unless they have agreed on one as long and the model has not changed."""
    sizes, model = lengths(batch.inputs) + lengths(batch.answers), engine.model
    modules = fingerprint(inner(model))
    now = modules, engine.config, None if is_ours(model) else repr(settings_of(model))
    if modules and model in _AGREED and _AGREED[model][0] == now and _AGREED[model][1] >= sizes.max():
        return None
    feed = engine.feed(batch[int(sizes.argmax())])
    with torch.no_grad():
        ours, theirs = engine.run(feed).outcome.logits, scored_logits(model, engine.config, feed, narrow=True)
    gap = float((ours - theirs).abs().max())
    if not gap <= 2e-5 * max(float(theirs.abs().max()), 0.5):
        return f"the engine's logits differ from the model's own by {gap:.2g}"
    _AGREED[model] = now, int(sizes.max())
    return None
