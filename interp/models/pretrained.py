"""Pretrained models by Hugging Face name or folder."""

import copy
import os
import re
from functools import partial
from typing import Any

import torch

from interp.devices import Device, checked_device
from interp.errors import InputError, shown
from interp.models.checkpoints import first_line, read_checkpoint
from interp.models.codec import CODEC, pretrained_codec
from interp.models.describe import describe
from interp.models.feed import Feed
from interp.models.hooks import call
from interp.models.lens import CACHE_UPDATE, Model, caching_layers, major_version, with_cache_found
from interp.models.tokens import lengths


def load_pretrained(name: str | os.PathLike[str], *, device: Device = "cpu") -> Model:
    """A TransformerLens model in float32 whose weights, and so whose activations, are the original's.

    Nothing is folded or centred: folding the value bias would change what zero ablation means. Only safetensors
    are read and no code from the model's repository runs. A model that TransformerLens does not reproduce is refused.
    """
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        raise InputError(f"expected the Hugging Face name of a model, or its folder, not {shown(name)}")
    name, target = os.fspath(name), checked_device(device)
    original, tokenizer = read_checkpoint(name)
    # Two rows that differ in their last token alone.
    tokens = torch.tensor([[3, 4, 5, 6, 7, 8], [3, 4, 5, 6, 7, 9]]) % original.config.get_text_config().vocab_size
    source = tokens[[0, 0]].flip(1) if original.config.is_encoder_decoder else None
    with torch.no_grad():
        expected = (original(tokens) if source is None else original(source, decoder_input_ids=tokens)).logits
    try:
        model = _wrap(name, original, copy.deepcopy(tokenizer))  # TransformerLens invents a BOS for its copy
        config = describe(model)
        found = call(model, config, Feed(tokens, tokens, lengths(tokens), source))
    except (ValueError, RuntimeError, AttributeError, TypeError, AssertionError, LookupError) as error:
        raise InputError(f"TransformerLens cannot run {name!r}: {first_line(error)}") from error
    tolerance = 1e-3 * expected.abs().max()
    if found.shape != expected.shape or not (found - expected).abs().max() <= tolerance:
        raise InputError(f"TransformerLens does not reproduce the output of {name!r}, so it cannot be analysed")
    if config.causal and not (found[0, :-1] - found[1, :-1]).abs().max() <= tolerance:
        raise InputError(f"{name!r} sees later tokens, though its config does not say so, so it cannot be analysed")
    for layer in caching_layers(model):
        vars(layer)[CACHE_UPDATE] = partial(with_cache_found, getattr(layer, CACHE_UPDATE))
    setattr(model, CODEC, pretrained_codec(tokenizer, original.config, config.architecture))
    return model if target.type == "cpu" else model.to(target)


def _wrap(name: str, original: Any, tokenizer: Any) -> Model:
    from transformer_lens.model_bridge import TransformerBridge

    if original.config.model_type == "t5" and major_version() == 3:
        return _hooked_t5(original)
    # For a multimodal model, boot_transformers loads an image processor, and runs `pip install torchvision` for it.
    if tokenizer is None or re.search(r'"(text|vision|audio)_config"', original.config.to_json_string(use_diff=False)):
        from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module

        kind = type(original).__name__
        return build_bridge_from_module(original, architecture=kind, hf_config=original.config, tokenizer=tokenizer)
    return TransformerBridge.boot_transformers(name, hf_model=original, tokenizer=tokenizer, device="cpu")


def _hooked_t5(original: Any) -> Model:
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
        device="cpu",
    )
    model, state = HookedEncoderDecoder(cfg), {"unembed.W_U": original.lm_head.weight.T}
    for stack in ("encoder", "decoder") if t5.is_gated_act else ():  # the converter knows only ungated MLPs
        for layer, block in enumerate(getattr(original, stack).block):
            mlp = block.layer[-1].DenseReluDense
            mlp.wi, state[f"{stack}.{layer}.mlp.W_gate"] = mlp.wi_1, mlp.wi_0.weight.T
    # Not strict, since T5 has no biases; the caller's comparison of outputs catches any weight that went astray.
    model.load_state_dict(convert_t5_weights(original, cfg) | state, strict=False)
    return model.eval()
