"""Makes a pretrained model's own `to_tokens` and `generate` read text with the codec that analyses use.

Left alone, TransformerLens puts a BOS before every text, even where the model has none or the text has one already.
"""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp.errors import require_choice
from interp.models.chat import dated
from interp.models.codec import CODEC, LENS_TOKENIZER, loaded_codec
from interp.models.lens import LensModule, is_bridge
from interp.models.text import PROBE, TokenizerCodec

Texts = str | list[str]


def tokenise_as_analyses_do(model: LensModule) -> None:
    """Every other method that takes text goes through one of those that are replaced here."""
    codec = getattr(model, CODEC)
    if not is_bridge(model) or not isinstance(codec, TokenizerCodec):
        return
    tokenizer = model.tokenizer
    setattr(model, LENS_TOKENIZER, tokenizer)
    methods: dict[str, Callable[..., Any]] = {
        "to_tokens": _to_tokens,
        "_to_tokens_and_mask": _to_tokens_and_mask,
        "hf_generate": _hf_generate,
    }
    for name, method in methods.items():
        if hasattr(type(model), name):  # only version 4 has the second
            setattr(model, name, update_wrapper(partial(method, model), getattr(model, name)))
    tokenizer.get_chat_template = partial(_dated_template, tokenizer.get_chat_template)
    if codec.architecture == "decoder":
        has_bos = codec.special("bos") is not None
        model.cfg.default_prepend_bos = has_bos
        model.cfg.tokenizer_prepends_bos = has_bos
        if tokenizer.encode(PROBE) != codec.encode(PROBE):
            tokenizer.add_eos_token = False
            tokenizer.add_bos_token = has_bos


def _dated_template(get_template: Callable[..., str], *arguments: Any, **keywords: Any) -> str:
    """So that a conversation which the user templates has the date of one that is analysed."""
    return dated(get_template(*arguments, **keywords))


def _to_tokens(model: LensModule, *arguments: Any, **keywords: Any) -> Tensor:
    return _to_tokens_and_mask(model, *arguments, **keywords)[0]


def _to_tokens_and_mask(
    model: LensModule,
    input: Texts,
    prepend_bos: bool | None = None,
    padding_side: str | None = None,
    move_to_device: bool = True,
    truncate: bool = True,
) -> tuple[Tensor, Tensor]:
    """The parameters are TransformerLens's."""
    side = padding_side or model.tokenizer.padding_side
    require_choice("padding_side", side, ("left", "right"))
    codec = loaded_codec(model, prepend_bos)
    texts = [input] if isinstance(input, str) else input
    rows = []
    for text in texts:
        ids = codec.plain(text) if prepend_bos is False else codec.encode(text)
        if not ids and prepend_bos is None:  # generation from nothing starts at the BOS, as in Transformers
            ids = [model.tokenizer.bos_token_id]
        rows.append(torch.tensor(ids[: model.cfg.n_ctx] if truncate else ids, dtype=torch.long))
    tokens = pad_sequence(rows, batch_first=True, padding_value=model.tokenizer.pad_token_id, padding_side=side)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side)
    device = model.cfg.device if move_to_device else "cpu"
    return tokens.to(device), mask.to(device)


def _hf_generate(model: LensModule, input: Texts | Tensor = "", *arguments: Any, **keywords: Any) -> Any:
    """TransformerLens's own calls the tokenizer directly."""
    generate = partial(type(model).hf_generate, model)
    if isinstance(input, Tensor):
        return generate(input, *arguments, **keywords)
    side = "right" if model.original_model.config.is_encoder_decoder else "left"
    tokens, mask = _to_tokens_and_mask(model, input, padding_side=side, truncate=False)
    output = generate(tokens, *arguments, **keywords | {"attention_mask": mask})
    if keywords.get("return_type") == "tokens":
        return output
    texts = model.tokenizer.batch_decode(getattr(output, "sequences", output), skip_special_tokens=True)
    return texts[0] if isinstance(input, str) else texts
