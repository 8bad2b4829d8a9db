"""A prompt as the user's turn of a conversation, up to where the assistant's answer begins."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from interp.errors import InputError, shown

_QUESTION, _ANSWER = "\ue000", "\ue001"
"""Stand-ins, from Unicode's private use area, that show where a template puts each turn."""


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Any

    def around(self, text: str) -> str:
        return self._rendered(text) + (self._lead or "")

    @cached_property
    def head(self) -> str:
        """What stands before the user's words."""
        head, found, _ = self._rendered(_QUESTION).partition(_QUESTION)
        if not found:
            raise InputError("this model's chat template leaves out the user's turn; write the turns in the prompts")
        return head

    def shift(self, text: str) -> int | None:
        """How much further on the text's words stand in `around(text)`, or None if the template rewrites them."""
        whole = self.around(text)
        for kept, trimmed in ((text, 0), (text.strip(), len(text) - len(text.lstrip()))):
            if whole.startswith(self.head + kept):
                return len(self.head) - trimmed
        return None

    def doubts(self) -> Iterator[str]:
        if self._lead is None:
            yield (
                f"The chat template ends a prompt with {shown(self._rendered(_QUESTION).partition(_QUESTION)[2][-40:])}"
                ", but writes something else before a finished answer, so the model may expect to reason first. If so, "
                "write the turns in the prompts yourself."
            )

    @cached_property
    def _lead(self) -> str | None:
        """What the template writes between its generation prompt and an answer: a space, or an empty thought."""
        asked = self._rendered(_QUESTION).removeprefix(self.head)
        before, found, _ = self._rendered(_QUESTION, _ANSWER).partition(_ANSWER)
        before = before[before.find(_QUESTION) :]
        return "" if not found else before.removeprefix(asked) if before.startswith(asked) else None

    def _rendered(self, *turns: str) -> str:
        messages = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), turns, strict=False)]
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=len(turns) == 1)
        except (TemplateError, ValueError) as error:
            raise InputError(f"the chat template fails ({error}); write the turns in the prompts yourself") from error
