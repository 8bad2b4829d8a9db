"""A TransformerLens model from a `Config` and weights."""

from dataclasses import asdict
from typing import Any

import torch

from interp.backends.engine.nonlinearities import ACTIVATIONS
from interp.backends.engine.position_schemes import SCHEMES
from interp.errors import InputError, require_choice
from interp.models.codec import CODEC
from interp.models.config import Config
from interp.models.lens import LensModule, major_version
from interp.models.state import write_state
from interp.models.text import Codec
from interp.models.weight_names import State

_OUR_FIELDS = ("architecture", "n_encoder_layers", "cross_attention", "summary", "window_size", "pooling")


def check_buildable(config: Config) -> None:
    """Refuse a config that would not mean the same model in the engine and under both versions of TransformerLens."""
    c = config
    decoder = config.architecture == "decoder"
    require_choice("architecture", c.architecture, ("decoder", "encoder-decoder", "classifier"))
    require_choice("activation", c.act_fn, ("relu", "gelu", "gelu_new", "silu") if decoder else ACTIVATIONS)
    require_choice("attention_dir", c.attention_dir, ("causal", "bidirectional"))
    require_choice("positional_embedding_type", c.positional_embedding_type, SCHEMES[:2] if decoder else SCHEMES)
    for name in ("d_vocab", "n_ctx", "d_model", "n_layers", "n_heads", "d_head"):
        if getattr(c, name) < 1:
            raise InputError(f"{name} must be at least 1, not {getattr(c, name)}")
    if c.has_encoder != (c.n_encoder_layers > 0):
        raise InputError("an encoder-decoder needs n_encoder_layers, and no other architecture takes it")
    if not c.has_encoder and (c.summary or c.cross_attention != "dot"):
        raise InputError("only an encoder-decoder takes summary or cross_attention")
    if c.positional_embedding_type == "rotary" and (c.d_head % 2 or (decoder and not c.rotary_adjacent_pairs)):
        raise InputError("rotary positions need an even d_head and, in a decoder, rotary_adjacent_pairs=True")
    if decoder and (c.parallel_attn_mlp or c.window_size or c.attn_scale):
        raise InputError("a decoder cannot be built with parallel_attn_mlp, window_size or attn_scale")


def build(config: Config, state: State, codec: Codec | None = None) -> LensModule:
    """A model on the CPU with these weights. The global random generator is left alone."""
    from interp.backends.architectures import Classifier, EncoderDecoder  # imports TransformerLens, which takes seconds

    check_buildable(config)
    with torch.random.fork_rng(devices=[]):
        model = {"decoder": _decoder, "encoder-decoder": EncoderDecoder, "classifier": Classifier}[config.architecture](
            config
        )
    write_state(model, config, state)
    if codec is not None:
        setattr(model, CODEC, codec)
    return model.eval()


def _decoder(config: Config) -> LensModule:
    import transformer_lens as lens

    fields: dict[str, Any] = {name: value for name, value in asdict(config).items() if name not in _OUR_FIELDS}
    fields |= {"attn_only": not config.d_mlp, "d_mlp": config.d_mlp or None, "d_vocab_out": config.outputs}
    fields |= {"attn_scale": -1.0, "device": "cpu"}
    if major_version() == 3:
        return lens.HookedTransformer(lens.HookedTransformerConfig(**fields))
    return lens.TransformerBridge.boot_native(lens.TransformerBridgeConfig(**fields))
