"""A prompt as the user's turn of a conversation, up to where the assistant's answer begins."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from interp.errors import InputError, option, shown

_QUESTION = "\ue000"
_ANSWER = "\ue001"
"""Stand-ins, from Unicode's private use area, that show where a template puts each turn."""
TODAY = date(2024, 7, 26)
"""For templates that write the date, whose results would else change overnight. It is Llama 3's own default."""


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Any

    def around(self, text: str) -> str:
        if marker := self._marker_in(text):
            raise InputError(
                f"the prompt holds {shown(marker)}, so it is in the chat template already, and would be put in it "
                f"twice; leave out {option('chat')}, or give only the user's words"
            )
        return self._rendered(text) + (self._lead or "")

    @property
    def written_date(self) -> date | None:
        """The date that the template is told, if it asks."""
        return TODAY if "strftime_now" in self.tokenizer.get_chat_template() else None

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

    def warnings(self) -> Iterator[str]:
        if self._lead is None:
            yield (
                f"The chat template ends a prompt with {shown(self._rendered(_QUESTION).partition(_QUESTION)[2][-40:])}"
                ", but writes something else before a finished answer, so the model may expect to reason first. If so, "
                "write the turns in the prompts yourself."
            )

    def _marker_in(self, text: str) -> str | None:
        """What shows that a text is a conversation. A control token in mid-sentence is only being talked about."""
        for opening in self._openings:
            if text.lstrip().startswith(opening):
                return opening
        return self._closing if self._closing and self._closing in text else None

    @cached_property
    def _openings(self) -> list[str]:
        """What a conversation may begin with, whatever its system prompt."""
        controls = [token for token in self.tokenizer.get_added_vocab() if token in self.head]
        return [marker.strip() for marker in (*controls, self.head) if _is_marker(marker)]

    @cached_property
    def _closing(self) -> str | None:
        """What ends the user's turn and begins the assistant's."""
        closing = self._rendered(_QUESTION).partition(_QUESTION)[2].rstrip()
        return closing.lstrip(" ") if _is_marker(closing) else None

    @cached_property
    def _lead(self) -> str | None:
        """What the template writes between its generation prompt and an answer: a space, or an empty thought."""
        asked = self._rendered(_QUESTION).removeprefix(self.head)
        before, found, _ = self._rendered(_QUESTION, _ANSWER).partition(_ANSWER)
        before = before[before.find(_QUESTION) :]
        if not found:
            return ""
        return before.removeprefix(asked) if before.startswith(asked) else None

    def _rendered(self, *turns: str) -> str:
        messages = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), turns, strict=False)]
        try:
            template = dated(self.tokenizer.get_chat_template())
            return self.tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=len(turns) == 1
            )
        except (TemplateError, ValueError) as error:
            raise InputError(f"the chat template fails ({error}); write the turns in the prompts yourself") from error


def dated(template: str) -> str:
    """The template, with a macro in place of the clock that Transformers gives it. A function cannot be passed in."""
    if "strftime_now" not in template:
        return template
    fields = {f"%{letter}": TODAY.strftime(f"%{letter}") for letter in "aAbBdDeFHIjmMpSTwyYzZ"}
    fields |= {"%-d": str(TODAY.day), "%-m": str(TODAY.month)}
    filters = "".join(f" | replace({code!r}, {text!r})" for code, text in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}" + template


def _is_marker(text: str) -> bool:
    """White space or punctuation alone could stand in anyone's words."""
    return any(character.isalpha() for character in text)
