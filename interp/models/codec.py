"""The codec of a model that Headwise has built or loaded."""

from dataclasses import replace
from typing import Any

from interp.models.config import Architecture
from interp.models.lens import LensModule
from interp.models.text import Codec, IdCodec, TokenizerCodec

CODEC = "headwise_codec"
"""The attribute under which the models that Headwise builds or loads keep their codec."""
LENS_TOKENIZER = "headwise_lens_tokenizer"
"""The attribute under which a model from `load_pretrained` keeps the `tokenizer` that it was loaded with."""
_STUDIED_WITH_BOS = ("gpt2", "gpt_neox")
"""Their tokenizers add nothing, but TransformerLens puts the BOS first, and published results rest on that."""


def loaded_codec(model: LensModule, prepend_bos: bool | None = None) -> TokenizerCodec:
    """Of a model from `load_pretrained`. It follows a new `model.tokenizer`, and `model.cfg.default_prepend_bos`."""
    codec: TokenizerCodec = getattr(model, CODEC)
    has_bos = codec.special("bos") is not None
    if model.tokenizer is not vars(model)[LENS_TOKENIZER]:
        opening = (model.tokenizer.bos_token_id,) if has_bos else ()
        codec = replace(codec, tokenizer=model.tokenizer, opening=opening)
    if prepend_bos is None:
        prepend_bos = model.cfg.default_prepend_bos
    if codec.architecture != "decoder" or prepend_bos == has_bos:
        return codec
    return replace(codec, opening=(model.tokenizer.bos_token_id,) if prepend_bos else ())


def pretrained_codec(tokenizer: Any, settings: Any, architecture: Architecture) -> Codec:
    """From a Hugging Face model's own tokenizer, or None, and its config."""
    if not tokenizer:
        return IdCodec()
    codec = TokenizerCodec(tokenizer, architecture, getattr(settings, "decoder_start_token_id", None))
    model_type = getattr(settings, "model_type", "")
    # Every Gemma was trained with a BOS, but Gemma 4's tokenizer leaves it to the chat template.
    needs_bos = model_type in _STUDIED_WITH_BOS or "gemma" in model_type
    if needs_bos and tokenizer.bos_token_id is not None:
        return replace(codec, opening=(tokenizer.bos_token_id,))
    return codec
