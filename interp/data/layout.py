"""Where the turns and the characters of one prompt stand among its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from interp.models.chat import ChatTemplate, Conversation, TurnPlace
from interp.models.text import Codec, Range, TokenizerCodec


@dataclass(frozen=True)
class Rendered:
    """A prompt's turns, and the text that a chat template made of them."""

    turns: Conversation
    text: str


@dataclass(frozen=True)
class Turn:
    """One speaker's words, without the template's markers around them."""

    role: str
    text: str
    characters: Range
    tokens: Range | None
    """None if the words cannot be matched with the prompt's tokens."""
    given: bool
    """False for a system prompt that the template supplies."""


@dataclass(frozen=True, eq=False)
class Layout:
    tokens: list[int]
    codec: Codec
    text: str
    """The prompt as the tokenizer read it, with any chat template."""
    places: Sequence[TurnPlace]

    @classmethod
    def of(cls, tokens: list[int], codec: Codec, prompt: Rendered | str | None) -> "Layout":
        """A prompt that is no conversation is one turn. If it came as ids, its text is theirs."""
        if not isinstance(codec, TokenizerCodec):
            prompt = " ".join(map(codec.label, tokens))
        elif isinstance(prompt, Rendered):
            assert codec.chat is not None
            return cls(tokens, codec, prompt.text, codec.chat.places(prompt.turns))
        elif prompt is None:
            prompt = codec.decode(tokens)
        return cls(tokens, codec, prompt, [TurnPlace("prompt", 0, len(prompt))])

    @cached_property
    def turns(self) -> list[Turn]:
        ranges = [(place.start, place.stop) for place in self.places]
        return [
            Turn(place.role, self.text[place.start : place.stop], characters, tokens, place.given)
            for place, characters, tokens in zip(self.places, ranges, self.covering(ranges), strict=True)
        ]

    def spoken(self, template: ChatTemplate) -> list[Turn] | None:
        """The turns of a conversation, also of one that the user put in the template. None for any other prompt."""
        if all(place.role != "prompt" for place in self.places):
            return self.turns
        text = self.codec.decode(self.tokens)
        places = template.places_in(text)
        return None if places is None else Layout(self.tokens, self.codec, text, places).turns

    def covering(self, ranges: Sequence[Range]) -> list[Range | None]:
        """For each range of `text`, the tokens that hold any of its characters."""
        if isinstance(self.codec, TokenizerCodec):
            return self.codec.covering(self.tokens, self.text, ranges)
        starts = [0, *accumulate(len(self.codec.label(token)) + 1 for token in self.tokens)]
        found = [
            [at for at in range(len(self.tokens)) if starts[at] < stop and starts[at + 1] - 1 > start]
            for start, stop in ranges
        ]
        return [(inside[0], inside[-1] + 1) if inside else None for inside in found]
