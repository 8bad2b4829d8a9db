"""Which codec turns text into a model's tokens."""

from typing import Any

from interp.config import Architecture
from interp.lens import Model, is_bridge
from interp.lens.describe import describe
from interp.text import Codec, IdCodec, TokenizerCodec

CODEC = "headwise_codec"
"""The attribute under which the models that Headwise builds or loads keep their codec."""


def codec_of(model: Model) -> Codec:
    if hasattr(model, CODEC):
        return getattr(model, CODEC)
    architecture = describe(model).architecture
    if getattr(model, "tokenizer", None) is None:
        return IdCodec()
    settings = getattr(model.original_model, "config", None) if is_bridge(model) else model.cfg
    return TokenizerCodec(model.tokenizer, architecture, getattr(settings, "decoder_start_token_id", None))


def pretrained_codec(tokenizer: Any, settings: Any, architecture: Architecture) -> Codec:
    """From a Hugging Face model's own tokenizer, or None, and its config."""
    start = getattr(settings, "decoder_start_token_id", None)
    return TokenizerCodec(tokenizer, architecture, start) if tokenizer else IdCodec()
