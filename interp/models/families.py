"""The Hugging Face families that the engine runs, and how each differs from a plain transformer.

A family's usual weights are found through TransformerLens. Listed here is what its code does that no field of
TransformerLens's config says.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from interp.models.config import Extras, Routing
from interp.models.settings import PLACEHOLDERS


@dataclass(frozen=True)
class Mixture:
    router: str = "mlp.gate"
    """Its path in Hugging Face's block."""
    active: str = "num_experts_per_tok"
    """The field that says how many experts each token is sent to."""
    always_renormalised: bool = True
    """If not, `norm_topk_prob` says."""
    clamps: bool = False


@dataclass(frozen=True)
class Family:
    norms: Mapping[str, str | None] = field(default_factory=dict)
    """From our name for a block's norm to its path in Hugging Face's block, or to None if the block lacks it.

    Ours are `ln1` and `ln2` before attention and the MLP, `ln1_post` and `ln2_post` after them, and `attn.q_norm` and
    `attn.k_norm`. Experts beside a dense MLP have `ln2_experts` and `ln2_experts_post`, and it `ln2_shared_post`.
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
    mixture: Mixture | None = None
    sinks: bool = False
    value_norm: bool = False
    scales_stream: bool = False
    own_projections: bool = False
    """Whether attention differs by layer in its widths and in the projections that it has, which TransformerLens does
    not follow. Its weights and its `q`, `k` and `v` are then found among Hugging Face's modules."""
    per_layer_embeddings: bool = False
    placeholders: tuple[str, ...] = ()
    """The fields that name tokens which are embedded as padding."""


_QK_NORMS = {"attn.q_norm": "self_attn.q_norm", "attn.k_norm": "self_attn.k_norm"}
_POST_NORMS = {"ln1_post": "post_attention_layernorm", "ln2_post": "post_feedforward_layernorm"}
_GEMMA = Family(gain_offset=1.0, scales_embedding=True)
_GEMMA_3 = replace(_GEMMA, norms=_POST_NORMS | _QK_NORMS, windowed="layer_types")
_BESIDE_EXPERTS = {
    "ln2_experts": "pre_feedforward_layernorm_2",
    "ln2_experts_post": "post_feedforward_layernorm_2",
    "ln2_shared_post": "post_feedforward_layernorm_1",
}
_GEMMA_4 = Family(
    _POST_NORMS | _QK_NORMS | _BESIDE_EXPERTS,
    scales_embedding=True,
    scales_scores=False,
    caps_logits=True,
    windowed="layer_types",
    mixture=Mixture("router", "top_k_experts"),
    value_norm=True,
    scales_stream=True,
    own_projections=True,
    per_layer_embeddings=True,
)
_OLMO_2 = Family({"ln1": None, "ln2": None, **_POST_NORMS, **_QK_NORMS}, wide_qk_norm=True)

FAMILIES: dict[str, Family] = {
    **dict.fromkeys(
        ("ernie4_5", "glm", "gpt2", "gpt_bigcode", "gpt_neox", "llama", "olmo", "seed_oss", "stablelm"), Family()
    ),
    **dict.fromkeys(("mistral", "phi3", "starcoder2"), Family(windowed="every layer")),
    "gemma": _GEMMA,
    "gemma2": replace(_GEMMA, norms=_POST_NORMS, windowed="layer_types", caps_scores=True, caps_logits=True),
    "gemma3": _GEMMA_3,
    "gemma3_text": replace(_GEMMA_3, caps_logits=True),
    "gemma4": replace(_GEMMA_4, placeholders=PLACEHOLDERS),
    "gemma4_text": _GEMMA_4,
    "gpt_neo": Family(scales_scores=False, windowed="attention_layers"),
    "gpt_oss": Family(windowed="layer_types", mixture=Mixture("mlp.router", clamps=True), sinks=True),
    "mixtral": Family(windowed="every layer", mixture=Mixture()),
    "olmo2": _OLMO_2,
    "olmo3": replace(_OLMO_2, windowed="layer_types"),
    "olmoe": Family(_QK_NORMS, wide_qk_norm=True, mixture=Mixture(always_renormalised=False)),
    "phi": Family({"ln2": "input_layernorm"}),
    "qwen2": Family(windowed="layer_types"),
    "qwen3": Family(_QK_NORMS, windowed="layer_types"),
    "qwen3_moe": Family(_QK_NORMS, windowed="every layer", mixture=Mixture(always_renormalised=False)),
}
"""By `model_type`."""


def of_family(family: Family, fields: Mapping[str, Any], layers: int, d_model: int) -> Extras:
    """From the fields of a Hugging Face config."""
    size = fields.get("window_size" if family.windowed == "attention_layers" else "sliding_window")
    kinds = ["local"] * layers if family.windowed == "every layer" else fields.get(family.windowed or "", ())
    norm_spans: Literal["head", "all"] = "all" if family.wide_qk_norm else "head"
    return Extras(
        windows=_windows(size, kinds),
        keys_from=_keys_from(fields.get("num_kv_shared_layers", 0), kinds) if family.own_projections else (),
        qk_norm=norm_spans if "attn.q_norm" in family.norms else None,
        value_norm=family.value_norm,
        sinks=family.sinks,
        pre_norms=family.norms.get("ln1", "") is not None,
        post_norms="ln1_post" in family.norms,
        embed_scale=d_model**0.5 if family.scales_embedding else 1.0,
        embedded_as=tuple((fields[name], fields["pad_token_id"]) for name in family.placeholders if name in fields),
        ple_width=fields.get("hidden_size_per_layer_input", 0) if family.per_layer_embeddings else 0,
        scales_stream=family.scales_stream,
        routing=_routing(family.mixture, fields),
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


def _routing(mixture: Mixture | None, fields: Mapping[str, Any]) -> Routing | None:
    if mixture is None or mixture.active not in fields:
        return None
    clamped = (fields.get("swiglu_alpha", 1.702), fields["swiglu_limit"]) if mixture.clamps else None
    return Routing(fields[mixture.active], mixture.always_renormalised or bool(fields.get("norm_topk_prob")), clamped)


def _keys_from(sharing: int, kinds: Sequence[str]) -> tuple[int | None, ...]:
    """Each of the last `sharing` layers uses the keys and values of the last earlier layer of its kind."""
    if not sharing:
        return ()
    own = len(kinds) - sharing
    last_of_kind = {kind: number for number, kind in enumerate(kinds[:own])}
    return tuple(None if number < own else last_of_kind[kind] for number, kind in enumerate(kinds))


def _windows(size: int | None, kinds: Any) -> tuple[int | None, ...]:
    windows = tuple(size if kind in ("local", "sliding_attention") else None for kind in kinds)
    return windows if any(windows) else ()
