"""A task's config as our own `Config`, where the task gives TransformerLens's.

TransformerLens is not imported here, since that takes seconds: its config is known by the name of its class.
"""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch

from interp.backends.build import check_buildable
from interp.errors import InputError, require_choice, shown
from interp.models.config import Config


class LensConfig(Protocol):
    """A `HookedTransformerConfig`, or its successor in TransformerLens 4, a `TransformerBridgeConfig`."""

    d_model: int

    def to_dict(self) -> dict[str, Any]: ...


_CLASS_NAMES = ("HookedTransformerConfig", "TransformerBridgeConfig")
_COPIED = (
    "d_vocab",
    "n_ctx",
    "d_model",
    "n_layers",
    "n_heads",
    "d_head",
    "n_key_value_heads",
    "normalization_type",
    "eps",
    "positional_embedding_type",
    "rotary_adjacent_pairs",
    "attention_dir",
)
"""Fields that `Config` has too, with the same meaning and the same defaults."""
_TRANSLATED = ("attn_only", "d_mlp", "act_fn", "gated_mlp", "d_vocab_out")
_WITHOUT_EFFECT = ("n_params", "default_prepend_bos")
"""On TransformerLens's own model too: the first is a count, and the second needs a tokenizer, which no task has."""

_SET_BY_RECIPE = "initial weights come from the recipe's init_std and embed_std, and the task's initialise"
_SET_ON_MODEL = "switch these hooks on in run.model, after training"
_REMEDIES = {
    "seed": "give the seed to train",
    "device": "give the device to train",
    "init_mode": _SET_BY_RECIPE,
    "init_weights": _SET_BY_RECIPE,
    "initializer_range": _SET_BY_RECIPE,
    "tie_word_embeddings": "the recipe has tied",
    "use_attn_result": _SET_ON_MODEL,
    "use_attn_in": _SET_ON_MODEL,
    "use_hook_mlp_in": _SET_ON_MODEL,
    "use_split_qkv_input": _SET_ON_MODEL,
}


def read_config(config_method: Callable[[], Config | LensConfig]) -> Config:
    """Call a task's `config`. A field of TransformerLens's that we cannot honour must be at its default."""
    with _global_generators_restored():  # version 3 reseeds them all when it makes a config with a seed
        given = config_method()
    if isinstance(given, Config):
        return given
    lens_class = _lens_class(given)
    fields = dict(vars(given))
    config = _translated(fields)
    _refuse_other_fields(fields, lens_class, config)
    return config


def _lens_class(given: object) -> type:
    """TransformerLens's own class, and not a subclass, which may have other defaults."""
    for parent in type(given).__mro__:
        if parent.__name__ in _CLASS_NAMES and parent.__module__.startswith("transformer_lens."):
            return parent
    raise InputError(f"the task's config must give a headwise.Config, {' or '.join(_CLASS_NAMES)}, not {shown(given)}")


def _translated(fields: dict[str, Any]) -> Config:
    require_choice("normalization_type", fields["normalization_type"], ("LN", "LNPre", "RMS", "RMSPre", None))
    ours = {name: fields[name] for name in _COPIED}
    if not fields["attn_only"]:
        if not fields["d_mlp"]:
            raise InputError(f"d_mlp must be at least 1, not {fields['d_mlp']}; for no MLPs, set attn_only=True")
        require_choice("act_fn", fields["act_fn"], ("relu", "gelu", "gelu_new", "silu"))
        ours |= {name: fields[name] for name in ("d_mlp", "act_fn", "gated_mlp")}
    if fields["d_vocab_out"] not in (-1, fields["d_vocab"]):
        ours["d_vocab_out"] = fields["d_vocab_out"]
    config = Config(**ours)
    check_buildable(config)
    return config


def _refuse_other_fields(fields: dict[str, Any], lens_class: type, config: Config) -> None:
    """Defaults are read from a plain config of this shape, so fields that a later version adds are refused too."""
    defaults = vars(lens_class(**{name: fields[name] for name in _COPIED}))
    refused = []
    for name, value in fields.items():
        if name in (*_COPIED, *_TRANSLATED, *_WITHOUT_EFFECT):
            continue
        if name in defaults and value == defaults[name]:
            continue
        if _holds_anyway(name, value, config):
            continue
        remedy = f" ({_REMEDIES[name]})" if name in _REMEDIES else ""
        refused.append(f"{name}={value!r}{remedy}")
    if refused:
        raise InputError(f"Headwise cannot honour these fields of the task's config; leave out {', '.join(refused)}")


def _holds_anyway(name: str, value: Any, config: Config) -> bool:
    """Whether a value that is not the default only spells out what our model does."""
    if name == "attn_scale":
        return math.isclose(value, math.sqrt(config.d_head))
    if name == "rotary_dim":
        return bool(value == config.d_head)
    if name == "final_rms":
        return config.normalization_type in ("RMS", "RMSPre")
    return name == "device" and str(value) == "cpu"


@contextmanager
def _global_generators_restored() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
