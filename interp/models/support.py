"""Whether the engine, attribution or weight analysis may take a model, decided from its config field by field."""

from interp.errors import shown
from interp.models.config import Config
from interp.models.describe import describe, family_of, is_ours
from interp.models.fields import (
    BRIDGE_SWITCHES,
    KNOWN,
    LAYER_TYPES,
    LENS_ARCHITECTURES,
    MODEL_TYPES,
    OF_FAMILIES,
    SWITCHES,
    Use,
)
from interp.models.lens import Model, is_bridge, is_hugging_face, is_native
from interp.models.rotary import rotary_scale
from interp.models.settings import settings_of


def obstacle(model: Model, use: Use) -> str | None:
    """The field that rules out this use, in words. For the engine, see also `rotary_switch`."""
    if is_ours(model):
        return None
    fields = settings_of(model)
    if is_hugging_face(model) and fields["model_type"] not in MODEL_TYPES[use]:
        return _has("model_type", fields["model_type"])
    if describe(model).architecture == "masked":
        return "it is a masked language model"
    if use in LENS_ARCHITECTURES.get(fields.get("original_architecture", ""), ()):
        return _has("original_architecture", fields["original_architecture"])
    switches = SWITCHES | BRIDGE_SWITCHES if is_bridge(model) else SWITCHES
    for name, value in fields.items():
        if name in switches and use in switches[name].stops and value not in switches[name].plain:
            return _has(name, value)
    if use == "engine" and is_bridge(model):
        for name, member in OF_FAMILIES.items():
            if fields.get(name) and fields.get("use_local_attn", True) and not getattr(family_of(model), member, None):
                return _has(name, fields[name])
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


def rotary_switch(model: Model) -> int | None:
    """The length past which LongRoPE takes other frequencies, which the engine does not."""
    fields = {} if is_ours(model) else settings_of(model)
    return fields["original_max_position_embeddings"] if fields.get("rope_type") == "longrope" else None


def score_divisor(model: Model, config: Config, layer: int) -> float:
    """What the product of a query and a key at the same position is divided by."""
    fields = {} if is_ours(model) else settings_of(model)
    divisor = config.attn_scale or config.d_head**0.5
    if "attention_multiplier" in fields:
        divisor = 1 / fields["attention_multiplier"]
    if fields.get("scale_attn_by_inverse_layer_idx") and not is_native(model):
        divisor *= layer + 1
    return divisor / rotary_scale(model) ** 2


def _has(name: str, value: object) -> str:
    return f"its config has {name}={shown(value)}"
