"""What a model is: its shape and its device."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from interp.errors import InputError
from interp.models.config import PLAIN, Architecture, Config, ExtendedConfig, Extras
from interp.models.families import FAMILIES, Family, of_family, of_hooked_transformer, positive
from interp.models.lens import Model, inner, is_bridge, is_hugging_face, is_native
from interp.models.model_state import ModelState
from interp.models.rotary import rotary_scale
from interp.models.settings import settings_of


def describe(model: Model) -> Config:
    if isinstance(model, ModelState):
        return model.config
    if not hasattr(model, "hook_dict") or not hasattr(model, "cfg"):
        raise InputError(
            f"expected a TransformerLens model or a Hugging Face one, not a {type(model).__name__}; "
            "use run.model, or interp.load_pretrained(name)"
        )
    cfg = model.cfg
    if isinstance(cfg, Config):
        return cfg
    if is_bridge(model):
        require_language_model(type(model.original_model).__name__)
    encoder_layers, decoder_layers = _depth(model, "encoder"), _depth(model, "decoder")
    architecture: Architecture = "encoder-decoder" if encoder_layers else "masked" if _is_masked(model) else "decoder"
    # TransformerLens takes any attention_dir but "causal" to be bidirectional, and so must we.
    causal = bool(encoder_layers) or (architecture == "decoder" and cfg.attention_dir == "causal")
    causal = causal and not _sees_ahead(model)
    scale = float(cfg.attn_scale) if cfg.attn_scale > 0 and not math.isclose(cfg.attn_scale**2, cfg.d_head) else None
    norms: dict[str, Any] = {name.upper(): name for name in ("LN", "LNPre", "RMS", "RMSPre")}
    # TransformerLens 4 takes a T5's MLPs to be four times as wide as the stream, which only the first T5s' are.
    t5_width = model.original_model.config.d_ff if is_t5(model) and is_bridge(model) else None
    config = Config(
        d_vocab=cfg.d_vocab,
        n_ctx=cfg.n_ctx,
        d_model=cfg.d_model,
        n_layers=decoder_layers or cfg.n_layers,
        n_heads=cfg.n_heads,
        d_head=cfg.d_head,
        d_mlp=0 if cfg.attn_only else t5_width or cfg.d_mlp or 4 * cfg.d_model,
        d_vocab_out=cfg.d_vocab_out if cfg.d_vocab_out > 0 else None,
        act_fn=cfg.act_fn or "relu",
        normalization_type="RMS" if is_t5(model) else norms.get(str(cfg.normalization_type).upper()),
        eps=cfg.eps,
        positional_embedding_type=cfg.positional_embedding_type,
        attention_dir="causal" if causal else "bidirectional",
        attn_scale=scale if (cfg.use_attn_scale and not is_t5(model)) or is_native(model) else 1.0,
        n_key_value_heads=cfg.n_key_value_heads,
        gated_mlp=cfg.gated_mlp,
        parallel_attn_mlp=cfg.parallel_attn_mlp and not is_native(model),
        rotary_adjacent_pairs=cfg.rotary_adjacent_pairs or is_native(model),
        architecture=architecture,
        n_encoder_layers=encoder_layers,
    )
    return _extended(model, config)


def require_language_model(kind: str) -> None:
    """By the name of a Hugging Face class. Run as a language model, a classifier would answer another question."""
    if re.search(r"For(\w*Classification|QuestionAnswering\w*|MultipleChoice|NextSentencePrediction)$", kind):
        raise InputError(
            f"this model is a {kind}, and only pretrained models that predict tokens can be analysed; use the "
            "language model that it was trained from"
        )


def is_ours(model: Model) -> bool:
    """Whether a `Config` says all that there is to say of it."""
    return isinstance(model, ModelState) or isinstance(model.cfg, Config)


def is_t5(model: Model) -> bool:
    """Whatever its config says, T5 has RMS norms and unscaled attention."""
    return model.cfg.positional_embedding_type == "relative_positional_bias"


def family_of(model: Model) -> Family | None:
    return FAMILIES.get(model.original_model.config.model_type) if is_hugging_face(model) else None


def _extended(model: Model, config: Config) -> Config:
    """With what the model's family adds. Of an unknown family, only a cap on the logits is noted."""
    if family := family_of(model):
        fields = settings_of(model)
        extras = of_family(family, fields, config.n_layers, config.d_model)
        extras = replace(extras, rotary_scale=rotary_scale(model))
        if "query_pre_attn_scalar" in fields or not family.scales_scores:
            config = replace(config, attn_scale=fields.get("query_pre_attn_scalar", 1) ** 0.5)
    elif is_bridge(model):
        extras = Extras(logit_cap=positive(getattr(model.cfg, "output_logits_soft_cap", None)))
    else:
        extras = of_hooked_transformer(vars(model.cfg))
    return config if extras == PLAIN else ExtendedConfig(**vars(config), added=extras)


def sample_weight(model: Model) -> torch.Tensor:
    """One of the model's tensors, for its device and type."""
    return next(_tensors(model))


def all_of(model: Model) -> object:
    """Everything that decides a loaded model's output, as plain values and tensors."""
    if isinstance(model, ModelState):
        return model.config, sorted(model.tensors.items())
    root = inner(model)
    settings = root.config.to_dict() if is_hugging_face(model) else vars(model.cfg)
    kinds = [(name, type(module).__qualname__) for name, module in root.named_modules()]
    return describe(model), settings, kinds, list(root.named_parameters()), list(root.named_buffers())


def _tensors(model: Model) -> Iterator[torch.Tensor]:
    if isinstance(model, ModelState):
        return (model.tensors[name] for name in sorted(model.tensors))
    return inner(model).parameters()


def _depth(model: Model, stack: str) -> int:
    layers = [re.match(rf"{stack}(?:_blocks)?\.(\d+)\.", name) for name in model.hook_dict if name.startswith(stack)]
    return max((int(match[1]) + 1 for match in layers if match), default=0)


def _sees_ahead(model: Model) -> bool:
    """A bridge calls itself causal even where its Hugging Face model has the mask turned off."""
    settings = getattr(model.original_model, "config", None) if is_bridge(model) else None
    bidirectional = getattr(settings, "use_bidirectional_attention", None) in (True, "all")
    return bidirectional or getattr(settings, "is_causal", True) is False


def _is_masked(model: Model) -> bool:
    name = type(inner(model)).__name__
    return name == "HookedEncoder" or name.endswith("ForMaskedLM")
