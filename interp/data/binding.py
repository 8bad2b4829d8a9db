"""Examples checked against the model that will read them."""

from dataclasses import replace

import torch

from interp.data.batch import Batch
from interp.data.ids import rows_named
from interp.data.padding import Filler, without_padding
from interp.errors import InputError, shown
from interp.models.model import AnyModel, Model
from interp.models.opening import open_model
from interp.models.text import Codec, IdCodec, TokenizerCodec
from interp.models.tokens import PAD, lengths


def for_model(batch: Batch, model: AnyModel) -> Batch:
    """The examples as this model should read them. Every analysis passes its examples through here first.

    A batch of bare ids gets the model's codec and loses the model's padding. Any other batch is returned as it is.
    """
    if not isinstance(batch, Batch):
        raise InputError(
            f"expected examples as a Batch, not a {type(batch).__name__}; "
            "use read_prompts, Batch.from_tokens or a task's data()"
        )
    model = open_model(model)
    given = batch
    codec = model.codec
    if batch.unmasked and len(batch):
        batch = _unpadded(batch, model, codec)
    if type(batch.codec) is not IdCodec:
        _check_vocabulary(batch, codec)
    elif codec != batch.codec and codec != IdCodec():
        batch = replace(batch, codec=codec)
        _check_answers(batch, model)
    if batch is not given and batch.extras is not None:
        unpadded = {} if torch.equal(batch.inputs, given.inputs) else {"inputs": batch.inputs}
        batch = replace(batch, extras=batch.extras.alone(codec=batch.codec, **unpadded))
    batch.check_fits(model.config)
    return batch


def _unpadded(batch: Batch, model: Model, codec: Codec) -> Batch:
    if isinstance(codec, TokenizerCodec):
        for filler in (fillers := _fillers(model, codec)):
            batch = without_padding(batch, filler, codec.special("bos"))
        if all(filler.token for filler in fillers):  # torch's pad_sequence fills with 0, which in GPT-2 is "!"
            _check_unnamed_padding(batch, 0)
        batch.check_pairs()
    elif isinstance(codec, IdCodec):
        _check_unnamed_padding(batch, model.padding_token)
    return replace(batch, unmasked=())


def _fillers(model: Model, codec: TokenizerCodec) -> list[Filler]:
    """The tokenizer's padding, that of TransformerLens's copy, and a decoder's end token, which people pad with."""
    tokenizers = [codec.tokenizer, model.lens_tokenizer]
    named = {getattr(tokenizer, "pad_token_id", None) for tokenizer in tokenizers}
    end = codec.special("end")
    text = {end, codec.special("bos"), *(getattr(tokenizer, "bos_token_id", None) for tokenizer in tokenizers)}
    tokens = named | ({end} if codec.architecture == "decoder" else set())
    return [
        Filler(token, f"token {token} ({codec.label(token)})", token in text, token in named)
        for token in sorted(token for token in tokens if token is not None)
    ]


def _check_unnamed_padding(batch: Batch, token: int | None) -> None:
    """For a token that no tokenizer names as padding, so that only a run of it at either end of a row counts."""
    for name in batch.unmasked if token is not None else ():
        if (tokens := getattr(batch, name)) is not None and tokens.shape[1] > 1:
            ends = tokens[:, -2:] if name == "prompts" and batch.source is not None else tokens[:, [0, 1, -2, -1]]
            if (rows := (ends == token).unflatten(1, (-1, 2)).all(2).any(1)).any():
                raise InputError(
                    f"{rows_named(rows)} of {name}: a run of token {token} looks like padding, not to be scored; "
                    "give Batch.from_tokens mask=, with 1 for each real token, or rows without the padding"
                )


def _check_answers(batch: Batch, model: Model) -> None:
    """`to_tokens` and many tokenizers put a BOS before whatever they are given, an answer included."""
    codec = batch.codec
    if not isinstance(codec, TokenizerCodec) or codec.architecture != "decoder" or not len(batch):
        return
    starts = {codec.special("bos"), getattr(model.lens_tokenizer, "bos_token_id", None)} - {None}
    for name, tokens in (("answers", batch.answers), ("wrong", batch.wrong)):
        for bos in starts:
            if tokens is not None and ((tokens[:, 0] == bos) & (lengths(tokens) > 1)).all():
                raise InputError(
                    f"every row of {name} begins with the BOS token {codec.label(int(tokens[0, 0]))}, which would be "
                    "scored; tokenise answers with prepend_bos=False, or add_special_tokens=False"
                )


def _check_vocabulary(batch: Batch, codec: Codec) -> None:
    """Ids from one model's tokenizer fit another model well enough to give numbers."""
    theirs = batch.codec
    if not (isinstance(theirs, TokenizerCodec) and isinstance(codec, TokenizerCodec)):
        return
    if theirs.tokenizer is codec.tokenizer:
        return
    parts = (batch.prompts, batch.answers, batch.wrong, batch.corrupt, batch.source, *batch.other_answers)
    used = torch.cat([tokens.unique() for tokens in parts if tokens is not None]).unique()
    ids = used[used != PAD].tolist()
    pieces = (each.tokenizer.convert_ids_to_tokens(ids) for each in (theirs, codec))
    for token, meant, read in zip(ids, *pieces, strict=True):
        if meant != read:
            raise InputError(
                f"these examples were tokenised for another model: token {token} is {shown(theirs.label(token))} in "
                f"them, but {shown(codec.label(token))} in this model; read them again with this model"
            )
