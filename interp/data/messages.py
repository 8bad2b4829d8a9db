"""Conversations as chat data sets save them, to the turns that a chat template takes."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from interp.errors import InputError, shown
from interp.models.chat import Conversation, Message

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **{role: role for role in ("system", "developer", "tool")},
}
_FIELDS = (("role", "content"), ("from", "value"))
"""What a turn's speaker and words are called: as in Hugging Face's templates, and as in ShareGPT."""
_BETWEEN_TURNS = re.compile(r"""(?P<quoted>'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+")|\}\s+\{""")
_EXAMPLE = '[{"role": "user", "content": "Hello"}]'


def is_conversation(value: object) -> bool:
    """Whether this was meant as a list of turns, well formed or not."""
    if not isinstance(value, list | tuple | np.ndarray) or not len(value) or not isinstance(value[0], Mapping):
        return False
    return any(name in value[0] for names in _FIELDS for name in names)


def begins_as_turns(text: str) -> bool:
    return re.match(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""", text) is not None


def holds_conversation(cell: object) -> bool:
    """Text does so only if all of it reads as one, since other JSON may be a prompt."""
    if not isinstance(cell, str):
        return is_conversation(cell)
    try:
        return bool(re.match(r"\s*\[\s*\{", cell) and read_turns(cell))
    except InputError:
        return False


def read_turns(cell: Any) -> Conversation:
    """From a list of turns, or from its text in a CSV file."""
    if isinstance(cell, str) and cell.strip():
        cell = _parsed(cell)
    if not isinstance(cell, list | tuple | np.ndarray) or not len(cell):
        raise InputError(f"a conversation is a list of turns, as in {_EXAMPLE}, not {shown(cell)}")
    return tuple(_turn(turn, number) for number, turn in enumerate(cell, 1))


def split_reply(turns: Conversation) -> tuple[Conversation, Message | None]:
    """The prompt's turns, and the final assistant turn if there is one. An empty one only marks where it will go."""
    reply = None
    if turns[-1]["role"] == "assistant":
        reply = turns[-1] if _says_something(turns[-1]) else None
        turns = turns[:-1]
    for number, turn in enumerate(turns, 1):
        if turn["role"] in ("user", "assistant") and not _says_something(turn):
            raise InputError(f"turn {number} of the conversation is empty")
    if not any(turn["role"] == "user" for turn in turns):
        raise InputError("the conversation has no turn of the user's")
    if turns[-1]["role"] == "assistant":
        raise InputError("the conversation ends with two turns of the assistant's; join them into one answer")
    return turns, reply


def transcript(turns: Conversation) -> str:
    """For tables. A lone turn is its words."""
    if len(turns) == 1:
        return str(turns[0]["content"])
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)


def _says_something(turn: Message) -> bool:
    return bool(turn["content"].strip() or turn.get("tool_calls"))


def _parsed(text: str) -> object:
    """pandas writes a list as Python would, and an array with no commas."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is nested too deeply")
    try:
        return ast.literal_eval(_BETWEEN_TURNS.sub(lambda found: found["quoted"] or "}, {", text.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"the conversation {shown(text[:40])} is not JSON ({cause}); write a list of turns, as in {_EXAMPLE}"
        ) from None


def _turn(turn: object, number: int) -> Message:
    """Its other fields, such as `tool_calls`, are the template's to read. Parquet fills absent ones with None."""
    what = f"turn {number} of the conversation"
    if not isinstance(turn, Mapping):
        raise InputError(f"{what} must have a role and content, as in {_EXAMPLE[1:-1]}, but is {shown(turn)}")
    fields = {str(name): value for name, value in turn.items() if value is not None}
    speaker, words = next((names for names in _FIELDS if names[0] in fields), _FIELDS[0])
    if speaker not in fields or not (words in fields or words in turn or "tool_calls" in fields):
        lacking = words if speaker in fields else speaker
        raise InputError(f"{what} has no `{lacking}`; it has {', '.join(fields) or 'nothing'}")
    given = fields.pop(speaker)
    role = _ROLES.get(str(given).strip().lower())
    if role is None:
        raise InputError(f"{what} has the role {shown(given)}; choose from system, user, assistant and tool")
    content = _content(fields.pop(words, ""), what)
    return {"role": role, "content": content} | {name: value for name, value in fields.items() if name != "content"}


def _content(content: object, what: str) -> str:
    """Text, or a list of parts of text, which templates join with nothing between them."""
    if isinstance(content, str | int) and not isinstance(content, bool):
        return str(content)
    if not isinstance(content, list | tuple | np.ndarray):
        raise InputError(f"the content of {what} must be text, not {shown(content)}")
    texts = []
    for part in content:
        text = part.get("text") if isinstance(part, Mapping) else part
        if not isinstance(text, str):
            kind = part.get("type", part) if isinstance(part, Mapping) else part
            raise InputError(f"{what} holds {shown(kind)}, but only text can be read")
        texts.append(text)
    return "".join(texts)
