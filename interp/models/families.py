"""The Hugging Face families that the engine runs, and how each differs from a plain transformer.

A family's usual weights are found through TransformerLens. Listed here is what its code does that no field of
TransformerLens's config says.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from interp.models.config import Extras


@dataclass(frozen=True)
class Family:
    norms: Mapping[str, str | None] = field(default_factory=dict)
    """From our name for a block's norm to its path in Hugging Face's block, or to None if the block lacks it.

    Ours are `ln1` and `ln2` before attention and the MLP, `ln1_post` and `ln2_post` after them, and `attn.q_norm` and
    `attn.k_norm`.
    """
    wide_qk_norm: bool = False
    """Whether one norm spans all heads' queries, and one their keys."""
    gain_offset: float = 0.0
    """What a norm adds to its stored gain."""
    scales_embedding: bool = False
    """By the root of `d_model`."""
    scales_scores: bool = True
    caps_scores: bool = False
    caps_logits: bool = False
    windowed: Literal["every layer", "layer_types", "attention_layers"] | None = None
    """Which layers have the window: all, or those that this field of the config marks."""


_QK_NORMS = {"attn.q_norm": "self_attn.q_norm", "attn.k_norm": "self_attn.k_norm"}
_POST_NORMS = {"ln1_post": "post_attention_layernorm", "ln2_post": "post_feedforward_layernorm"}
_GEMMA = Family(gain_offset=1.0, scales_embedding=True)
_GEMMA_3 = replace(_GEMMA, norms=_POST_NORMS | _QK_NORMS, windowed="layer_types")

FAMILIES: dict[str, Family] = {
    **dict.fromkeys(
        ("ernie4_5", "glm", "gpt2", "gpt_bigcode", "gpt_neox", "llama", "olmo", "seed_oss", "stablelm"), Family()
    ),
    **dict.fromkeys(("mistral", "phi3", "starcoder2"), Family(windowed="every layer")),
    "gemma": _GEMMA,
    "gemma2": replace(_GEMMA, norms=_POST_NORMS, windowed="layer_types", caps_scores=True, caps_logits=True),
    "gemma3": _GEMMA_3,
    "gemma3_text": replace(_GEMMA_3, caps_logits=True),
    "gpt_neo": Family(scales_scores=False, windowed="attention_layers"),
    "olmo2": Family({"ln1": None, "ln2": None, **_POST_NORMS, **_QK_NORMS}, wide_qk_norm=True),
    "phi": Family({"ln2": "input_layernorm"}),
    "qwen2": Family(windowed="layer_types"),
    "qwen3": Family(_QK_NORMS, windowed="layer_types"),
}
"""By `model_type`."""


def of_family(family: Family, fields: Mapping[str, Any], layers: int, d_model: int) -> Extras:
    """From the fields of a Hugging Face config."""
    size = fields.get("window_size" if family.windowed == "attention_layers" else "sliding_window")
    kinds = ["local"] * layers if family.windowed == "every layer" else fields.get(family.windowed or "", ())
    norm_spans: Literal["head", "all"] = "all" if family.wide_qk_norm else "head"
    return Extras(
        windows=_windows(size, kinds),
        qk_norm=norm_spans if "attn.q_norm" in family.norms else None,
        pre_norms=family.norms.get("ln1", "") is not None,
        post_norms="ln1_post" in family.norms,
        embed_scale=d_model**0.5 if family.scales_embedding else 1.0,
        score_cap=fields.get("attn_logit_softcapping") if family.caps_scores else None,
        logit_cap=fields.get("final_logit_softcapping") if family.caps_logits else None,
    )


def of_hooked_transformer(fields: Mapping[str, Any]) -> Extras:
    """Its converters have already folded Gemma's scale into the embedding, and its offset into the gains."""
    return Extras(
        windows=_windows(fields.get("window_size"), fields["attn_types"]) if fields.get("use_local_attn") else (),
        qk_norm="head" if fields.get("use_qk_norm") else None,
        post_norms=bool(fields.get("use_normalization_before_and_after")),
        score_cap=positive(fields.get("attn_scores_soft_cap")),
        logit_cap=positive(fields.get("output_logits_soft_cap")),
    )


def positive(cap: float | None) -> float | None:
    """TransformerLens writes -1 for no cap."""
    return cap if cap and cap > 0 else None


def _windows(size: int | None, kinds: Any) -> tuple[int | None, ...]:
    windows = tuple(size if kind in ("local", "sliding_attention") else None for kind in kinds)
    return windows if any(windows) else ()
