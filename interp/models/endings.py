"""The tokens with which a model ends what it writes."""

from typing import Any

from jinja2 import TemplateError

from interp.models.chat import dated
from interp.models.model import Model
from interp.models.text import Codec, TokenizerCodec

_REPLY = "\ue001"
"""From Unicode's private use area, so that no template holds it."""


def end_tokens(model: Model, codec: Codec) -> list[int]:
    """The tokenizer's own, those of the model's generation settings, and the one that closes a turn of a chat."""
    found = {codec.special("end"), *model.stop_tokens}
    if isinstance(codec, TokenizerCodec) and codec.architecture == "decoder":
        found.add(_end_of_turn(codec.tokenizer))
    return sorted(token for token in found if token is not None)


def _end_of_turn(tokenizer: Any) -> int | None:
    """The control token that the chat template writes straight after a reply, such as Gemma's `<end_of_turn>`."""
    if not getattr(tokenizer, "chat_template", None):
        return None
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _REPLY}]
    try:
        text = tokenizer.apply_chat_template(turns, chat_template=dated(tokenizer.get_chat_template()), tokenize=False)
    except (TemplateError, ValueError):  # plain text can be continued whatever is wrong with the template
        return None
    after = text.partition(_REPLY)[2].lstrip()
    controls = tokenizer.get_added_vocab()
    closing = [piece for piece in controls if piece.strip() and after.startswith(piece)]
    return controls[max(closing, key=len)] if closing else None
