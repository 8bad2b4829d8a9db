"""Texts and conversations that are given by themselves, with no table, as a `Batch`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from interp.data.batch import Batch
from interp.data.binding import for_model
from interp.data.messages import is_conversation
from interp.data.promptfile import Row, conversation_row
from interp.data.prompts import encode_rows
from interp.errors import InputError, shown
from interp.models.chat import Message
from interp.models.model import AnyModel
from interp.textfiles import MAX_ROWS, too_many_rows

Prompts: TypeAlias = Batch | str | Sequence[str] | Sequence[Message] | Sequence[Sequence[Message]]
"""Examples, a text, a conversation, or a list of either."""


def as_batch(
    given: Prompts,
    model: AnyModel,
    *,
    chat: bool = False,
    system: str | None = None,
    chat_options: Mapping[str, Any] | None = None,
    bos: bool = True,
) -> Batch:
    """Ready for the model. A conversation's final assistant turn is its answer, and other rows have none.

    With `chat`, `system` or `chat_options`, or beside a conversation, a text is the user's turn.
    """
    if isinstance(given, Batch):
        if chat or system is not None or chat_options:
            raise InputError("these examples are tokenised already; give read_prompts the options of the chat template")
        return for_model(given, model)
    rows = [_row(item, f"prompt {number}") for number, item in enumerate(_items(given), 1)]
    batch = encode_rows(rows, model, bos=bos, chat=chat, system=system, chat_options=chat_options, trusted=True)
    if hasattr(batch.codec, "questions"):  # a task lays out its own examples
        batch = batch.codec.questions(batch.inputs.numpy())
    return for_model(batch, model)


def _items(given: Any) -> list[Any]:
    if isinstance(given, str) or is_conversation(given):
        return [given]
    is_list = isinstance(given, Iterable) and not isinstance(given, bytes | Mapping) and not hasattr(given, "columns")
    items = list(given) if is_list else []
    if not items:
        raise _not_prompts(given)
    if len(items) > MAX_ROWS:
        raise too_many_rows("the list", MAX_ROWS)
    return items


def _row(item: object, place: str) -> Row:
    if isinstance(item, str):
        if not item:
            raise InputError(f"{place} is empty")
        return Row(place, item, "")
    if not is_conversation(item):
        raise _not_prompts(item)
    return conversation_row(place, item)


def _not_prompts(given: object) -> InputError:
    return InputError(
        f"expected examples as a Batch, a text, or a list of texts or conversations, not {shown(given)}; "
        "for a table or a file, use read_prompts, and for token ids Batch.from_tokens"
    )
