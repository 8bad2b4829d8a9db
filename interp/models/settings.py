"""A model's config as one flat mapping, whichever library it belongs to."""

from collections.abc import Mapping
from typing import Any

_NESTED = ("rope_parameters", "attn_config")
"""Fields that hold fields of their own."""
_BY_LAYER = ("full_attention", "sliding_attention")
_FIXED_ROPE = ("default", "linear", "llama3", "proportional", "yarn")
PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")
"""Gemma 4 embeds these tokens as padding."""


def flat_settings(config: Any) -> dict[str, Any]:
    """The fields that are set."""
    top = config.to_dict() if hasattr(config, "to_diff_dict") else vars(config)
    if top.get("model_type") in ("gemma3", "gemma4"):  # the rest is about images and sound, which are never given
        kept = {name: top.get(name) for name in ("model_type", "quantization_config")}
        if top["model_type"] == "gemma4":
            kept |= {name: top.get(name) for name in PLACEHOLDERS}
        top = top["text_config"] | kept
    fields = {name: value for name, value in top.items() if name not in _NESTED and value is not None}
    for name in _NESTED:
        if isinstance(top.get(name), Mapping):
            fields = _merged(top[name]) | fields
    return {name: value for name, value in fields.items() if value is not None}


def _merged(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Rotary settings may differ by kind of layer. Frequencies and scale are read for each; nothing else may differ."""
    if not (kinds := [nested[kind] for kind in _BY_LAYER if nested.get(kind)]):
        return dict(nested)
    odd = [kind["rope_type"] for kind in kinds if kind["rope_type"] not in _FIXED_ROPE]
    merged = {name: value for kind in kinds for name, value in kind.items()}
    return merged | ({"rope_type": f"{odd[0]} in some layers"} if odd else {})
