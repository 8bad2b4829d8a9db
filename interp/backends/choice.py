"""Which backend runs a model: the engine where it has earned trust, and hooks elsewhere."""

from typing import get_args
from weakref import WeakKeyDictionary

import torch

from interp.backends.backend import Backend, Choice
from interp.backends.engine.nonlinearities import ACTIVATIONS
from interp.backends.engine.position_schemes import SCHEMES
from interp.backends.on_engine import Engine
from interp.backends.on_hooks import Hooks
from interp.data.batch import Batch
from interp.errors import InputError, is_out_of_memory, option, require_choice
from interp.models.hooks import scored_logits
from interp.models.model import AnyModel, Model
from interp.models.opening import open_model
from interp.models.tensor_cores import two_terms
from interp.models.tokens import lengths

_HEADROOM = 256
"""Tokens. The engine takes a model with LongRoPE only if the examples fall this far short of its switch."""
_AGREED: WeakKeyDictionary[torch.nn.Module, tuple[object, int]] = WeakKeyDictionary()
"""For each model that has passed the self-check: what it was like then, and the example's length."""


def choose_backend(model: AnyModel, batch: Batch, choice: Choice = "auto") -> Backend:
    """A backend for these examples. The engine needs a config that it understands, field by field.

    As a second defence, it must also give the model's own output on the longest example.
    """
    require_choice("executor", choice, get_args(Choice))
    if not isinstance(batch, Batch):
        raise InputError(
            f"expected examples as a Batch, not a {type(batch).__name__}; "
            "use read_prompts, Batch.from_tokens or a task's data()"
        )
    model = open_model(model)
    batch.check_fits(model.config)
    if choice == "hooks":
        return Hooks.of(model)
    if not model.has_hooks:
        return Engine.of(model, batch)
    engine_or_reason = _beyond_engine(model, batch) or _checked_engine(model, batch)
    if isinstance(engine_or_reason, Engine):
        return engine_or_reason
    if choice == "engine":
        raise InputError(f"the engine cannot run this model: {engine_or_reason}; use {option('executor', 'hooks')}")
    return Hooks.of(model, engine_or_reason)


def _beyond_engine(model: Model, batch: Batch) -> str | None:
    config = model.config
    if field_in_the_way := model.obstacle("engine"):
        return field_in_the_way
    if model.has_user_hooks():
        return "the model has hooks attached"
    if model.computes_in_half:
        remedy = "load_pretrained(dtype=) stores weights so, and computes in float32"
        return f"the model computes in {model.dtype}; {remedy}"
    answer = max(side.shape[1] for side in (batch.answers, batch.wrong, *batch.other_answers) if side is not None)
    if (limit := model.rotary_switch) and batch.prompts.shape[1] + answer + _HEADROOM > limit:
        return f"its config has rope_type='longrope', which changes its frequencies after {limit} tokens"
    if config.positional_embedding_type not in (SCHEMES if model.is_defined_by_config else ("standard", "rotary")):
        return f"the engine does not cover {config.positional_embedding_type} positions"
    if config.d_mlp and config.act_fn not in ACTIVATIONS:
        return f"the engine does not cover the {config.act_fn} activation"
    return None


def _checked_engine(model: Model, batch: Batch) -> Engine | str:
    """The engine if it gives the model's own output, or else why not."""
    try:
        engine = Engine.of(model, batch)
        return _disagreement(engine, batch) or engine
    except InputError:
        raise
    except (KeyError, RuntimeError) as error:
        if is_out_of_memory(error):
            return "there is too little memory for the engine"
        return "the engine does not cover this architecture"  # a weight is missing or has another shape


def _disagreement(engine: Engine, batch: Batch) -> str | None:
    """Two passes over the longest example, unless they have agreed on one as long and the model has not changed."""
    model = engine.model
    sizes = lengths(batch.inputs) + lengths(batch.answers)
    now = model.snapshot()
    then, length_checked = _AGREED.get(model.module, (None, 0))
    if now is not None and now == then and length_checked >= sizes.max():
        return None
    feed = engine.feed(batch[int(sizes.argmax())])
    with torch.no_grad(), two_terms(False):  # the tolerance is that of float32
        ours = engine.run(feed).outcome.logits
        theirs = scored_logits(model, feed, narrow=True)
    gap = float((ours - theirs).abs().max())
    if not gap <= 2e-5 * max(float(theirs.abs().max()), 0.5):
        return f"the engine's logits differ from the model's own by {gap:.2g}"
    _AGREED[model.module] = now, int(sizes.max())
    return None
