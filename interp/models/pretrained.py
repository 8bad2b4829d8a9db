"""Pretrained models by Hugging Face name or folder."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import torch

from interp.arithmetic import exact
from interp.devices import Device, checked_device
from interp.errors import InputError, require_choice, shown
from interp.flags import Flag
from interp.models.checkpoints import read_checkpoint
from interp.models.codec import CODEC, pretrained_codec
from interp.models.describe import describe
from interp.models.downloads import first_line
from interp.models.feed import Feed
from interp.models.hooks import call
from interp.models.lens import CACHE_UPDATE, Model, caching_layers, major_version, with_cache_found
from interp.models.precision import HALF, compute_in_float32
from interp.models.to_tokens import tokenise_as_analyses_do
from interp.models.tokens import lengths

Storage = Literal["float32", "bfloat16", "float16"]
_NAME = "headwise_name"
_WARNINGS = "headwise_warnings"


@exact
def load_pretrained(
    name: str | os.PathLike[str],
    *,
    device: Device = "cpu",
    dtype: Annotated[
        Storage | torch.dtype, Flag("how weights are stored; arithmetic is in float32", choices=get_args(Storage))
    ] = "float32",
    revision: str | None = None,
) -> Model:
    """Load a Hugging Face model, with its weights as published.

    Nothing is folded or centred, since folding the value bias would change what zero ablation means. Only safetensors
    are read, and no code from the model's repository runs.

    Args:
        name: Its name on the hub, or its folder.
        device: `"cpu"` or a CUDA device.
        dtype: How the weights are stored. Arithmetic is always in float32, so a checkpoint's own precision halves the
            memory and changes no result.
        revision: A branch, tag or commit on the hub, such as `"step1000"`.

    Returns:
        A TransformerLens model. One whose output TransformerLens does not reproduce is refused.
    """
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        ready = "; a model that is loaded already goes straight into any analysis" * isinstance(name, torch.nn.Module)
        raise InputError(f"expected the Hugging Face name of a model, or its folder, not {shown(name)}{ready}")
    require_choice("dtype", storage := str(dtype).removeprefix("torch."), get_args(Storage))
    if not (revision is None or (isinstance(revision, str) and revision.strip())):
        raise InputError(f'a revision is a name, such as "step1000", not {shown(revision)}')
    name, target = os.fspath(name), checked_device(device)
    with _no_loading_bar():
        original, tokenizer, warnings = read_checkpoint(name, getattr(torch, storage), revision, target)
    model = wrapped(name, original, tokenizer)
    setattr(model, _WARNINGS, warnings)
    tokenise_as_analyses_do(model)
    return model if target.type == "cpu" else model.to(target)


@contextmanager
def _no_loading_bar() -> Iterator[None]:
    """In a notebook, the bar of Transformers is a widget, which is saved broken. A download keeps its own bar."""
    from transformers.utils.logging import set_tqdm_hook

    before = set_tqdm_hook(lambda make, given, named: make(*given, **named | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(before)


def name_of(model: Model) -> str | None:
    """Of a folder, only its last part. TransformerLens calls a model that has no name "custom"."""
    name = str(vars(model).get(_NAME) or getattr(getattr(model, "cfg", None), "model_name", None) or "custom")
    return None if name == "custom" else Path(name).name if Path(name).is_absolute() else name


def loading_warnings(model: Model) -> list[str]:
    """What any result on this model must say."""
    return list(vars(model).get(_WARNINGS, ()))


def wrapped(name: str, original: Any, tokenizer: Any) -> Model:
    """A Hugging Face model, which this changes, as a TransformerLens one that is checked to give the same output."""
    widen_arithmetic(original)
    # Two rows that differ in their last token alone.
    tokens = torch.tensor([[3, 4, 5, 6, 7, 8], [3, 4, 5, 6, 7, 9]], device=original.device)
    tokens = tokens % original.config.get_text_config().vocab_size
    source = tokens[[0, 0]].flip(1) if original.config.is_encoder_decoder else None
    with torch.no_grad():
        expected = (original(tokens) if source is None else original(source, decoder_input_ids=tokens)).logits
    try:
        model = _in_lens(name, original, copy.deepcopy(tokenizer))  # TransformerLens invents a BOS for its copy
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
    setattr(model, _NAME, name)
    setattr(model, CODEC, pretrained_codec(tokenizer, original.config, config.architecture))
    return model


def widen_arithmetic(original: Any) -> None:
    """A Hugging Face model with weights in half precision computes in float32 from now on."""
    if any(weight.dtype in HALF for weight in original.parameters()):
        _unround_embedding_scale(original)
        compute_in_float32(original)


def _unround_embedding_scale(original: Any) -> None:
    """Gemma works its scale out on loading, in the precision of its weights."""
    for module in original.modules():
        if "scalar_embed_scale" in vars(module):
            module.embed_scale = torch.tensor(module.scalar_embed_scale, device=original.device)


def _in_lens(name: str, original: Any, tokenizer: Any) -> Model:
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
        hf_config=original.config,
        tokenizer=tokenizer,
        dtype=arithmetic if major_version() == 3 else None,  # version 4 would cast the weights to it
        model_name=name,
    )
    bridge.cfg.dtype = arithmetic
    return bridge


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
        device=str(original.device),
    )
    model, state = HookedEncoderDecoder(cfg), {"unembed.W_U": original.lm_head.weight.T}
    for stack in ("encoder", "decoder") if t5.is_gated_act else ():  # the converter knows only ungated MLPs
        for layer, block in enumerate(getattr(original, stack).block):
            mlp = block.layer[-1].DenseReluDense
            mlp.wi, state[f"{stack}.{layer}.mlp.W_gate"] = mlp.wi_1, mlp.wi_0.weight.T
    # Not strict, since T5 has no biases; the caller's comparison of outputs catches any weight that went astray.
    model.load_state_dict(convert_t5_weights(original, cfg) | state, strict=False)
    return model.eval()
