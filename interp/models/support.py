"""Whether the engine, attribution or weight analysis may take a model, decided from its config field by field."""

from collections.abc import Mapping
from typing import Any

from interp.errors import shown
from interp.models.config import Config
from interp.models.describe import describe, is_native, is_ours
from interp.models.fields import KNOWN, LAYER_TYPES, LENS_ARCHITECTURES, MODEL_TYPES, NESTED, SWITCHES, WINDOWS, Use
from interp.models.lens import Model, is_bridge
from interp.models.rotary import score_factor


def obstacle(model: Model, use: Use) -> str | None:
    """The field that rules out this use, in words. For the engine, see also `window`."""
    if is_ours(model):
        return None
    fields = _fields(model)
    if _is_hugging_face(model) and fields["model_type"] not in MODEL_TYPES[use]:
        return _has("model_type", fields["model_type"])
    if describe(model).architecture == "masked":
        return "it is a masked language model"
    if use in LENS_ARCHITECTURES.get(fields.get("original_architecture", ""), ()):
        return _has("original_architecture", fields["original_architecture"])
    for name, value in fields.items():
        if name in SWITCHES and use in SWITCHES[name].stops and value not in SWITCHES[name].plain:
            return _has(name, value)
    if fields.get("word_embed_proj_dim", model.cfg.d_model) != model.cfg.d_model:
        return _has("word_embed_proj_dim", fields["word_embed_proj_dim"])
    if fields.get("final_rms") and str(fields.get("normalization_type")).startswith("LN"):
        return _has("final_rms", True)
    if odd := set(fields.get("layer_types", ())) - LAYER_TYPES:
        return _has("layer_types", sorted(odd))
    if unknown := sorted(fields.keys() - KNOWN):
        return (
            f"its config has {', '.join(unknown)}, which Headwise does not know "
            "(a field that plays no part in the model can be deleted from its config)"
        )
    return None


def window(model: Model) -> tuple[str, int] | None:
    """The field that keeps some layer from seeing the whole context, and how many tokens that layer sees."""
    if is_ours(model):
        return None
    fields = _fields(model)
    sizes = [(name, fields[name]) for name in WINDOWS if 0 < fields.get(name, 0) < model.cfg.n_ctx]
    return sizes[0] if sizes and fields.get("use_local_attn", True) else None


def score_divisor(model: Model, config: Config, layer: int) -> float:
    """What the product of a query and a key at the same position is divided by."""
    fields = {} if is_ours(model) else _fields(model)
    divisor = config.attn_scale or config.d_head**0.5
    if fields.get("model_type") == "gpt_neo":
        divisor = 1.0
    if "attention_multiplier" in fields:
        divisor = 1 / fields["attention_multiplier"]
    if fields.get("scale_attn_by_inverse_layer_idx") and not is_native(model):
        divisor *= layer + 1
    return divisor / score_factor(model)


def _is_hugging_face(model: Model) -> bool:
    return is_bridge(model) and not is_native(model) and hasattr(model.original_model, "config")


def _fields(model: Model) -> dict[str, Any]:
    """Those that are set. A bridge's own config is only a summary of its Hugging Face model's."""
    settings = model.original_model.config if _is_hugging_face(model) else model.cfg
    top = settings.to_dict() if hasattr(settings, "to_diff_dict") else vars(settings)
    fields = {name: value for name, value in top.items() if name not in NESTED}
    for name in NESTED:
        if isinstance(top.get(name), Mapping):
            fields = {**top[name], **{key: value for key, value in fields.items() if value is not None}}
    unnamed = {"model_type": None} if _is_hugging_face(model) else {}
    return unnamed | {name: value for name, value in fields.items() if value is not None}


def _has(name: str, value: object) -> str:
    return f"its config has {name}={shown(value)}"
