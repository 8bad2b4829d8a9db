"""Wraps a Hugging Face model in TransformerLens, and checks that it still gives the same output."""

import copy
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from interp.errors import InputError
from interp.models.adapters.hooked_module import NAME
from interp.models.adapters.kinds import adapter_for
from interp.models.adapters.kv_cache import CACHE_UPDATE, caching_layers, with_cache_found
from interp.models.adapters.linear_attention import use_own_linear_attention
from interp.models.codec import CODEC, pretrained_codec
from interp.models.downloads import first_line
from interp.models.expert_hooks import experts_in
from interp.models.feed import Feed
from interp.models.hooks import call
from interp.models.lens import LensModule, major_version
from interp.models.precision import HALF, compute_in_float32
from interp.models.spread import is_spread, stop_moving_activations
from interp.models.stray_fields import config_without_strays
from interp.models.tokens import lengths

_FROM_VERSION_4 = ("lfm2_moe",)
"""Model types that TransformerLens 3.9 cannot run, and 4.5 can."""


def wrapped(name: str, original: Any, tokenizer: Any) -> LensModule:
    """A Hugging Face model, which this changes, as a TransformerLens one that is checked to give the same output."""
    widen_arithmetic(original)
    # Two rows that differ in their last token alone.
    tokens = torch.tensor([[3, 4, 5, 6, 7, 8], [3, 4, 5, 6, 7, 9]], device=original.device)
    tokens = tokens % original.config.get_text_config().vocab_size
    source = tokens[[0, 0]].flip(1) if original.config.is_encoder_decoder else None
    with torch.no_grad():
        expected = (original(tokens) if source is None else original(source, decoder_input_ids=tokens)).logits
    try:
        model = _in_lens(name, original, _copied(tokenizer))
        use_own_linear_attention(model)
        opened = adapter_for(model)
        config = opened.config
        found = call(opened, Feed(tokens, tokens, lengths(tokens), source))
    except (ValueError, RuntimeError, AttributeError, TypeError, AssertionError, LookupError, ImportError) as error:
        raise InputError(f"TransformerLens cannot run {name!r}: {first_line(error)}{_remedy(original)}") from error
    tolerance = 1e-3 * expected.abs().max()
    if found.shape != expected.shape or not (found - expected).abs().max() <= tolerance:
        raise InputError(f"TransformerLens does not reproduce the output of {name!r}, so it cannot be analysed")
    if config.causal and not (found[0, :-1] - found[1, :-1]).abs().max() <= tolerance:
        raise InputError(f"{name!r} sees later tokens, though its config does not say so, so it cannot be analysed")
    for layer in caching_layers(model):
        vars(layer)[CACHE_UPDATE] = partial(with_cache_found, getattr(layer, CACHE_UPDATE))
    setattr(model, NAME, name)
    setattr(model, CODEC, pretrained_codec(tokenizer, original.config, config.architecture))
    return model


def _remedy(original: Any) -> str:
    if major_version() == 3 and original.config.model_type in _FROM_VERSION_4:
        return ". TransformerLens 4.5 can: pip install 'transformer-lens>=4.5,<5'"
    return ""


def widen_arithmetic(original: Any) -> None:
    """A Hugging Face model with weights in half precision computes in float32 from now on.

    One that is spread over several devices keeps its activations on the first.
    """
    spread = is_spread(original)
    in_half = any(weight.dtype in HALF for weight in original.parameters())
    if spread:
        stop_moving_activations(original)
    if in_half:
        _unround_embedding_scale(original)
    if spread or in_half:
        if experts_in(original) is not None:  # a grouped product would widen all of a layer's experts at once
            original.set_experts_implementation("eager")
        compute_in_float32(original)


def _copied(tokenizer: Any) -> Any:
    """TransformerLens invents a BOS for its copy. Its vocabulary and merges never change, and are slow to copy."""
    tables = [getattr(tokenizer, name, None) for name in ("_vocab", "_merges")]
    copied = copy.deepcopy(tokenizer, {id(table): table for table in tables})
    if copied is not None and copied.bos_token is not None:
        # TransformerLens would otherwise get this by loading the tokenizer again, from the hub's main branch.
        with suppress(ValueError):  # as it does too, for a BOS that has a colon in it
            copied.add_bos_token = True
        copied.init_kwargs["add_bos_token"] = True
    return copied


def _unround_embedding_scale(original: Any) -> None:
    """Gemma works its scale out on loading, in the precision of its weights."""
    for module in original.modules():
        if "scalar_embed_scale" in vars(module):
            module.embed_scale = torch.tensor(module.scalar_embed_scale, device=original.device)


def _in_lens(name: str, original: Any, tokenizer: Any) -> LensModule:
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module

    if original.config.model_type == "t5" and major_version() == 3:
        model = _hooked_t5(original)
        if original.dtype in HALF:
            compute_in_float32(torch.nn.Module.to(model, original.dtype))
        return model
    arithmetic = torch.float32 if original.dtype in HALF else original.dtype
    # Not boot_transformers, which asks the hub again and, for a multimodal model, runs `pip install torchvision`.
    bridge = build_bridge_from_module(
        original,
        architecture=type(original).__name__,
        hf_config=config_without_strays(original),
        tokenizer=tokenizer,
        dtype=arithmetic if major_version() == 3 else None,  # version 4 would cast the weights to it
        model_name=name,
    )
    bridge.cfg.dtype = arithmetic
    return bridge


def _hooked_t5(original: Any) -> LensModule:
    """Version 3's bridge cannot run T5, and its own T5 loader knows only some names."""
    from transformer_lens import HookedEncoderDecoder, HookedTransformerConfig
    from transformer_lens.pretrained.weight_conversions import convert_t5_weights

    t5 = original.config
    cfg = HookedTransformerConfig(
        d_model=t5.d_model,
        d_head=t5.d_kv,
        n_heads=t5.num_heads,
        d_mlp=t5.d_ff,
        d_vocab=t5.vocab_size,
        n_layers=t5.num_layers,
        n_ctx=getattr(t5, "n_positions", 512),
        eps=t5.layer_norm_epsilon,
        act_fn=t5.dense_act_fn,
        gated_mlp=t5.is_gated_act,
        normalization_type="RMS",
        positional_embedding_type="relative_positional_bias",
        relative_attention_max_distance=t5.relative_attention_max_distance,
        relative_attention_num_buckets=t5.relative_attention_num_buckets,
        attention_dir="bidirectional",
        use_attn_scale=False,
        tie_word_embeddings=getattr(t5, "scale_decoder_outputs", t5.tie_word_embeddings),
        device=str(original.device),
    )
    model = HookedEncoderDecoder(cfg)
    state = {"unembed.W_U": original.lm_head.weight.T}
    for stack in ("encoder", "decoder") if t5.is_gated_act else ():  # the converter knows only ungated MLPs
        for layer, block in enumerate(getattr(original, stack).block):
            mlp = block.layer[-1].DenseReluDense
            mlp.wi, state[f"{stack}.{layer}.mlp.W_gate"] = mlp.wi_1, mlp.wi_0.weight.T
    # Not strict, since T5 has no biases; the caller's comparison of outputs catches any weight that went astray.
    model.load_state_dict(convert_t5_weights(original, cfg) | state, strict=False)
    return model.eval()
