"""A conversation in a model's chat template, up to where the assistant's answer begins."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from jinja2 import TemplateError

from interp.errors import InputError, option, shown

Message: TypeAlias = Mapping[str, Any]
"""A turn, with its `role` and its `content` as text."""
Conversation: TypeAlias = tuple[Message, ...]

_QUESTION = "\ue000"
_ANSWER = "\ue001"
_OTHER = "\ue002"
"""Stand-ins, from Unicode's private use area, that show where a template puts each turn."""
TODAY = date(2024, 7, 26)
"""For templates that write the date, whose results would else change overnight. It is Llama 3's own default."""
_OUR_OPTIONS = ("messages", "conversation", "add_generation_prompt", "tokenize", "chat_template")


class TurnPlace(NamedTuple):
    """Where a turn's words start and stop in a prompt's text."""

    role: str
    start: int
    stop: int
    given: bool = True
    """False for a system prompt that the template supplies."""


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Any
    system: str | None = None
    """The system prompt that the examples share, if it is not the template's own."""
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The template's own, such as `enable_thinking`."""

    def __post_init__(self) -> None:
        for name in self.options:
            if name in _OUR_OPTIONS or not re.search(rf"\b{re.escape(str(name))}\b", self._template):
                raise InputError(f"this model's chat template has no option {shown(name)}; leave it out")

    def around(self, text: str) -> str:
        """A user's lone turn, up to the first word of the answer."""
        return self.asking(self._opening(text)) + self.lead

    def asking(self, turns: Conversation) -> str:
        """What the model reads before it replies."""
        for turn in turns:
            if turn["role"] == "user" and (marker := self._marker_in(turn["content"])):
                raise InputError(
                    f"the prompt holds {shown(marker)}, so it is in the chat template already, and would be put in it "
                    f"twice; leave out {option('chat')}, or give only the user's words"
                )
        text = self._rendered(turns)
        for at, turn in enumerate(turns):
            if turn["content"].strip() not in text and self._place(turns, at, text) is None:
                raise InputError(f"this model's chat template leaves out the {turn['role']} turn, so remove it")
        return text

    def replying(self, turns: Conversation, reply: Message) -> tuple[str, str]:
        """The finished conversation, cut before the words of its last turn, with any reasoning, and after them."""
        asked = self.asking(turns)
        whole = self._rendered((*turns, reply), finished=True).removesuffix(self._exchange[2])
        if whole.startswith(asked):
            start = len(asked) + len(self.lead) * whole.startswith(self.lead, len(asked))
            return whole[:start], whole[start:]
        # Some templates open a thought only when they ask for a reply, and some then move the system prompt too.
        before = self._rendered((*turns, {**reply, "content": _ANSWER}), finished=True).partition(_ANSWER)[0]
        keeps_turns = shared_start(before, asked) >= self.places(turns)[-1].stop
        if keeps_turns and whole.startswith(before) and whole != before:
            return before, whole.removeprefix(before)
        return asked + self.lead, reply["content"].strip(" ")

    def places(self, turns: Conversation) -> list[TurnPlace]:
        """Of each turn that has words, in `asking(turns)`."""
        text = self._rendered(turns)
        found = [self._default_system(turns, text), *(self._place(turns, at, text) for at in range(len(turns)))]
        return [place for place in found if place and text[place.start : place.stop].strip()]

    def places_in(self, text: str) -> list[TurnPlace] | None:
        """Of a text that is in the template already. The turns that its markers suggest must give that text again."""
        markers = self.markers | {self.head: "user", self._asked.partition(_QUESTION)[2]: "assistant"}
        pattern = "|".join(re.escape(marker) for marker in sorted(filter(None, markers), key=len, reverse=True))
        before, *parts = re.split(f"({pattern})", text)
        turns = tuple(said(markers[marker], words) for marker, words in zip(parts[::2], parts[1::2], strict=True))
        if len(turns) < 2 or turns[-1]["role"] != "assistant":
            return None
        try:
            asked = before + self._rendered(turns[:-1])
        except InputError:
            return None
        if not text.startswith(asked):
            return None
        shift = len(before)
        places = [each._replace(start=each.start + shift, stop=each.stop + shift) for each in self.places(turns[:-1])]
        start = len(asked) + len(self.lead) * text.startswith(self.lead, len(asked))
        reply = text[start:].removesuffix(self._exchange[2])
        return [*places, TurnPlace("assistant", start, start + len(reply))] if reply.strip() else places

    @property
    def written_date(self) -> date | None:
        """The date that the template is told, if it asks."""
        return TODAY if "strftime_now" in self._template else None

    @cached_property
    def head(self) -> str:
        """What stands before the user's words."""
        head, found, _ = self._asked.partition(_QUESTION)
        if not found:
            raise InputError("this model's chat template leaves out the user's turn; write the turns in the prompts")
        return head

    @property
    def lead(self) -> str:
        return self._lead or ""

    @cached_property
    def markers(self) -> dict[str, str]:
        """What the template writes before the words of a system prompt or a later turn, and whose they are."""
        markers: dict[str, str] = {}
        with suppress(InputError):  # not every template takes a system prompt
            text = self._rendered((said("system", _OTHER), said("user", _QUESTION)))
            markers |= dict(zip(re.split(f"[{_QUESTION}-{_OTHER}]", text)[:-1], ("system", "user"), strict=False))
        with suppress(InputError):
            text = self._rendered((said("user", _QUESTION), said("assistant", _ANSWER), said("user", _OTHER)))
            markers |= dict(zip(re.split(f"[{_QUESTION}-{_OTHER}]", text)[1:], ("assistant", "user"), strict=False))
        return {marker: role for marker, role in markers.items() if _is_marker(marker)}

    def warnings(self) -> Iterator[str]:
        if self._lead is None:
            yield (
                f"The chat template ends a prompt with {shown(self._asked.partition(_QUESTION)[2][-40:])}"
                ", but writes something else before a finished answer, so the model may expect to reason first. If so, "
                "write the turns in the prompts yourself."
            )

    def _opening(self, text: str) -> Conversation:
        return (said("user", text),) if self.system is None else (said("system", self.system), said("user", text))

    def _place(self, turns: Conversation, at: int, text: str) -> TurnPlace | None:
        """What changes when a stand-in takes the turn's place, however the template trims or rewrites its words."""
        marked = (*turns[:at], {**turns[at], "content": _OTHER}, *turns[at + 1 :])
        before, found, after = self._rendered(marked).partition(_OTHER)
        if not found:
            return None
        start = shared_start(text, before)
        stop = len(text) - shared_start(text[start:][::-1], after[::-1])
        return TurnPlace(turns[at]["role"], start, stop)

    def _default_system(self, turns: Conversation, text: str) -> TurnPlace | None:
        if any(turn["role"] == "system" for turn in turns):
            return None
        with suppress(InputError):
            before, found, after = self._rendered((said("system", _OTHER), *turns)).partition(_OTHER)
            if found and text.startswith(before) and text.endswith(after):
                return TurnPlace("system", len(before), len(text) - len(after), given=False)
        return None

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
        closing = self._asked.partition(_QUESTION)[2].rstrip()
        return closing.lstrip(" ") if _is_marker(closing) else None

    @cached_property
    def _lead(self) -> str | None:
        """What the template writes between its generation prompt and an answer: a space, or an empty thought."""
        asked = self._asked.removeprefix(self.head)
        before, found, _ = self._exchange
        before = before[before.find(_QUESTION) :]
        if not found:
            return ""
        return before.removeprefix(asked) if before.startswith(asked) else None

    @cached_property
    def _asked(self) -> str:
        return self._rendered(self._opening(_QUESTION))

    @cached_property
    def _exchange(self) -> tuple[str, str, str]:
        """A question with its answer, cut before and after the answer's words."""
        turns = (*self._opening(_QUESTION), said("assistant", _ANSWER))
        return self._rendered(turns, finished=True).partition(_ANSWER)

    @cached_property
    def _template(self) -> str:
        return str(self.tokenizer.get_chat_template(tools=self.options.get("tools")))

    def _rendered(self, turns: Conversation, finished: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(turns),
                chat_template=dated(self._template),
                tokenize=False,
                add_generation_prompt=not finished,
                **self.options,
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise InputError(
                f"the chat template fails ({error}); change the turns, or write them in the prompts yourself"
            ) from error


def dated(template: str) -> str:
    """The template, with a macro in place of the clock that Transformers gives it. A function cannot be passed in."""
    if "strftime_now" not in template:
        return template
    fields = {f"%{letter}": TODAY.strftime(f"%{letter}") for letter in "aAbBdDeFHIjmMpSTwyYzZ"}
    fields |= {"%-d": str(TODAY.day), "%-m": str(TODAY.month)}
    filters = "".join(f" | replace({code!r}, {text!r})" for code, text in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}" + template


def shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    """How many tokens or characters they begin with alike."""
    unlike = (at for at, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(unlike, min(len(first), len(second)))


def _is_marker(text: str) -> bool:
    """White space or punctuation alone could stand in anyone's words."""
    return any(character.isalpha() for character in text)
