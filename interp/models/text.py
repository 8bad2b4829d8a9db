"""Text to tokens and back, for a pretrained model, a task, or a model that knows only token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from interp.errors import InputError, option, shown
from interp.models.chat import ChatTemplate, shared_start
from interp.models.config import Architecture

PROBE = "a"
"""Any text, to see what a tokenizer puts around it."""
_ANCHORS = ("", "\n", "0", "=", "q", "z")

_LONGEST_RUN = 12

Range = tuple[int, int]
"""A start and a stop."""


class Codec(Protocol):
    def encode(self, text: str) -> list[int]:
        """A prompt's tokens; for an encoder-decoder, the source's."""

    def encode_answer(self, prompt: str, answer: str) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str:
        """An answer as a person would write it."""

    def show(self, tokens: Sequence[int]) -> str:
        """An input as a person would write it."""

    def label(self, token: int) -> str:
        """One token's text."""

    def special(self, role: str) -> int | None:
        """The token, if any, that is put before prompts (`bos`), `start`s a decoder, is the `end`, or a `mask`."""


def labels_of(codec: Codec, tokens: Sequence[int]) -> list[str]:
    """Tokens that spell a character only together are each labelled with it, as in `\u6771 1/2` and `\u6771 2/2`."""
    labels = [codec.label(token) for token in tokens]
    start = 0
    while isinstance(codec, TokenizerCodec) and start < len(tokens):
        if "\ufffd" not in codec.alone(tokens[start]):
            start += 1
            continue
        ends = range(start + 2, min(start + _LONGEST_RUN, len(tokens)) + 1)
        count = next((end for end in ends if "\ufffd" not in codec.decode(tokens[start:end])), start + 1) - start
        if count > 1:
            text = codec.decode(tokens[start : start + count])
            labels[start : start + count] = [f"{text}\u2009{part + 1}/{count}" for part in range(count)]
        start += count
    return labels


def _as_bytes(piece: str) -> str:
    """Byte-level BPE writes each byte as a printable character, and SentencePiece as `<0xE6>`, which is kept."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    values = {character: value for value, character in bytes_to_unicode().items()}
    if not set(piece) <= values.keys():
        return piece
    return bytes(values[character] for character in piece).decode(errors="backslashreplace")


@dataclass(frozen=True)
class IdCodec:
    """For a model with no tokenizer: text is token ids between spaces, or the names that the user gave them."""

    names: tuple[str, ...] = ()
    names_outputs: bool = True
    """False where the outputs are not tokens, as a classifier's are not."""

    def encode(self, text: str) -> list[int]:
        return self._by_name(text) if self.names else self._ids(text)

    def encode_answer(self, prompt: str, answer: str) -> list[int]:
        return self.encode(answer) if self.names_outputs else self._ids(answer)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.show(tokens) if self.names_outputs else " ".join(map(str, tokens))

    def show(self, tokens: Sequence[int]) -> str:
        return ("" if self._is_by_character else " ").join(map(self.label, tokens))

    def label(self, token: int) -> str:
        return self.names[token] if 0 <= token < len(self.names) else str(token)

    def _ids(self, text: str) -> list[int]:
        words = text.replace(",", " ").split()
        if not all(word.isdecimal() for word in words):
            raise InputError(
                f"this model has no tokenizer, so text must be token ids such as '4 0 17', not {text!r}. A Hugging "
                "Face model can be given one, with model.tokenizer = tokenizer, and any model's tokens can be named, "
                "with model.token_names = [...]"
            )
        return [int(word) for word in words]

    def _by_name(self, text: str) -> list[int]:
        words = list(text) if self._is_by_character else text.split()
        for word in words:
            if word not in self._tokens:
                raise InputError(f"{shown(word)} is not in token_names; write names with spaces between them")
        return [self._tokens[word] for word in words]

    @cached_property
    def _tokens(self) -> dict[str, int]:
        return {name: token for token, name in enumerate(self.names)}

    @property
    def _is_by_character(self) -> bool:
        """If the space is a token, it cannot stand between tokens."""
        return " " in self._tokens

    def special(self, role: str) -> int | None:
        return None


@dataclass(frozen=True)
class TokenizerCodec:
    """A Hugging Face tokenizer, with its own special tokens around a prompt, each of them once."""

    tokenizer: Any
    architecture: Architecture = "decoder"
    start: int | None = None
    bos: bool = True
    literal: bool = False
    opening: tuple[int, ...] | None = None
    """What a decoder's prompts begin with, where the model and not its tokenizer decides."""
    chat: ChatTemplate | None = None
    """If there is one, a prompt is the user's turn, and the template alone puts special tokens around it."""

    def encode(self, text: str) -> list[int]:
        return self.framed(self.plain(self.chat.around(text) if self.chat else text))

    def encode_answer(self, prompt: str, answer: str) -> list[int]:
        if self.architecture == "decoder":
            return self.after(self.plain(prompt), prompt + answer, len(prompt))[0]
        answer = answer if self.literal else answer.strip(" ")
        if self.architecture != "encoder-decoder":
            return self.plain(answer)
        tokens = self._target(answer, special=False)
        prefix = self.target_prefix
        return tokens[len(prefix) :] if tokens[: len(prefix)] == prefix else tokens

    def plain(self, text: str) -> list[int]:
        """With no special token added."""
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def framed(self, tokens: list[int]) -> list[int]:
        """With the special tokens that go around a prompt, but for those that the user typed."""
        first, last = self._frame
        first = [] if tokens[: len(first)] == first else first
        return [*first, *tokens, *([] if tokens[-len(last) :] == last else last)]

    def before(self, text: str, place: int) -> list[int] | None:
        """Those of the text's tokens that spell `text[:place]`, or None if no token ends there."""
        whole = self.plain(text)
        alone = self.plain(text[:place])
        if whole[: len(alone)] == alone:
            return alone
        # White space can be cut otherwise when a word follows it: GPT-2 has one token for two newlines only at the end.
        wanted = self.decode(alone)
        shared = next((n for n, pair in enumerate(zip(whole, alone, strict=False)) if pair[0] != pair[1]), len(whole))
        for end in range(shared + 1, len(whole)):
            if (found := self.decode(whole[:end])) == wanted:
                return whole[:end]
            if len(found) > len(wanted):
                break
        return None

    def after(self, prompt: list[int], text: str, place: int) -> tuple[list[int], bool]:
        """The tokens that go on from `prompt`, which spells `text[:place]`, to spell the whole text.

        Also whether they differ from the tokenizer's own, as they must if one of its tokens lies across the place.
        """
        whole = self.plain(text)
        rest = text[place:]
        if whole[: len(prompt)] == prompt and (len(whole) > len(prompt) or not rest.strip()):
            return whole[len(prompt) :], False
        # Many tokenizers begin a new word at the start of what they are given, so put something else there.
        for anchor in _ANCHORS:
            lead = self.plain(anchor)
            tokens = self.plain(anchor + rest)
            tokens = tokens[len(lead) :]
            if self.decode(prompt + tokens) in (self.decode(whole), self.decode(prompt) + rest):
                return tokens, True
        raise InputError(
            f"the tokenizer has no tokens that continue {shown(text[:place][-30:])} with {shown(rest[:30])}; "
            "end the prompt where a word ends"
        )

    def covering(self, prompt: list[int], text: str, ranges: Sequence[Range]) -> list[Range | None]:
        """For each range of the text's characters, where the tokens that cover it stand in the text's own `prompt`."""
        if getattr(self.tokenizer, "is_fast", False):
            encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            tokens = list(encoded["input_ids"])
            offsets = list(enumerate(encoded["offset_mapping"]))
            covers = [
                [at for at, (begins, ends) in offsets if begins < stop and ends > start] for start, stop in ranges
            ]
        else:
            tokens = self.plain(text)
            covers = [self._between(text, *characters) for characters in ranges]
        return [_found_in(prompt, tokens, inside) for inside in covers]

    def _between(self, text: str, start: int, stop: int) -> list[int]:
        lead = self.before(text, len(text[:start].removesuffix(" ")))
        through = self.before(text, stop)
        return [] if lead is None or through is None else list(range(len(lead), len(through)))

    @cached_property
    def target_prefix(self) -> list[int]:
        """What an encoder-decoder must write before any text, such as BART's `<s>` or a language's token."""
        if self.architecture != "encoder-decoder":
            return []
        prefix = around(self._target(PROBE, special=True), self._target(PROBE, special=False))[0]
        if self.tokenizer.unk_token_id in prefix:
            raise InputError("this model's tokenizer names no target language; use Batch.from_tokens")
        return prefix

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def alone(self, token: int) -> str:
        """Its text by itself. It is remembered, since a report labels a long prompt several times."""
        if token not in self._texts_alone:
            self._texts_alone[token] = self.decode([token])
        return self._texts_alone[token]

    @cached_property
    def _texts_alone(self) -> dict[int, str]:
        return {}

    def show(self, tokens: Sequence[int]) -> str:
        if self.chat:
            return self._transcript(self.chat, tokens)
        return self.decode(tokens[1:] if tokens and tokens[0] == self.special("bos") else tokens)

    def _transcript(self, chat: ChatTemplate, tokens: Sequence[int]) -> str:
        """Without the template's opening, or every example would be listed by the same system prompt."""
        head, tails = self._template_tokens
        tokens = tokens[: len(tokens) - max(shared_start(tokens[::-1], tail[::-1]) for tail in tails)]
        opening = shared_start(tokens, head)
        words = text = self.decode(tokens[opening:] if opening >= len(head) - 1 else tokens)
        for marker in sorted(chat.markers, key=len, reverse=True):
            text = text.replace(marker, f"\n{chat.markers[marker]}: ")
        has_later_turns = text != words and opening >= len(head) - 1
        return f"user: {text.strip()}" if has_later_turns else text.strip()

    def label(self, token: int) -> str:
        text = self.alone(token)
        piece = self.tokenizer.convert_ids_to_tokens(token) or f"<{token}>"
        if not text or "\ufffd" in text:  # a lone word boundary, or some of a character's bytes
            if piece == "\u2581":
                return " "
            return _as_bytes(str(piece)) if text else str(piece)
        return " " + text if piece.startswith("\u2581") and not text.startswith(" ") else text

    def special(self, role: str) -> int | None:
        if role == "bos" and self.chat:
            return next((token for token in self._template_tokens[0][:1] if token == self.tokenizer.bos_token_id), None)
        if role == "bos":
            return next(iter(self._frame[0]), None) if self.architecture == "decoder" else None
        return {"start": self.start, "end": self.tokenizer.eos_token_id, "mask": self.tokenizer.mask_token_id}[role]

    @cached_property
    def _template_tokens(self) -> tuple[list[int], list[list[int]]]:
        """What a chat template puts before the user's turn; and after it, with an answer to follow or without."""
        assert self.chat is not None
        tails = []
        for cut in (" ", self.chat.lead):
            one, other = (self.plain(self.chat.around(text).removesuffix(cut)) for text in (PROBE, "0"))
            tails.append(one[len(one) - shared_start(one[::-1], other[::-1]) :])
        return self.plain(self.chat.head), tails

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        if self.chat:
            return [], []
        first, last = around(list(self.tokenizer.encode(PROBE)), self.plain(PROBE))
        if self.architecture != "decoder":
            return first, last
        # A BOS that is the end token too stood between texts in training, though the tokenizer may not add it.
        if not first and (bos := self.tokenizer.bos_token_id) is not None and bos == self.tokenizer.eos_token_id:
            first = [bos]
        if not self.bos:
            return [], []
        return (first if self.opening is None else list(self.opening)), []

    def _target(self, text: str, *, special: bool) -> list[int]:
        return list(self.tokenizer(text_target=text, add_special_tokens=special, verbose=False)["input_ids"])


def around(marked: list[int], plain: list[int]) -> tuple[list[int], list[int]]:
    """What stands before and after a text's plain tokens, once special ones are added."""
    for start in range(len(marked) - len(plain), -1, -1):
        if marked[start : start + len(plain)] == plain:
            return marked[:start], marked[start + len(plain) :]
    return [], []


def _found_in(prompt: list[int], tokens: list[int], inside: list[int]) -> Range | None:
    """Where some of a text's plain tokens stand in its prompt, past the special tokens in front."""
    for shift in range(len(prompt)) if inside else ():
        if prompt[shift : shift + inside[-1] + 1] == tokens[: inside[-1] + 1]:
            return shift + inside[0], shift + inside[-1] + 1
    return None


def with_options(
    codec: Codec,
    *,
    bos: bool,
    literal: bool,
    chat: bool = False,
    system: str | None = None,
    chat_options: Mapping[str, Any] | None = None,
) -> Codec:
    """Tasks lay out their own tokens, so the options touch only a tokenizer."""
    if not chat:
        return replace(codec, bos=bos, literal=literal) if isinstance(codec, TokenizerCodec) else codec
    if not isinstance(codec, TokenizerCodec) or codec.architecture != "decoder" or not codec.tokenizer.chat_template:
        raise InputError(
            f"a conversation, or {option('chat')}, needs a decoder whose tokenizer has a chat template, and this model "
            "is none; use its instruct version, or write the turns in the prompts"
        )
    if not isinstance(chat_options, Mapping | None):
        raise InputError(f'chat_options must be a dict, as in {{"enable_thinking": False}}, not {shown(chat_options)}')
    if not bos:
        raise InputError(f"a chat template decides on the BOS itself; leave out {option('bos', False)}")
    return replace(codec, literal=literal, chat=ChatTemplate(codec.tokenizer, system, dict(chat_options or {})))


def chat_settings(codec: Codec) -> dict[str, Any]:
    """For a summary: what a chat template was told, such as the date."""
    if not isinstance(codec, TokenizerCodec) or not codec.chat:
        return {}
    written_date = codec.chat.written_date
    settings = {
        "chat_date": written_date and written_date.isoformat(),
        "system": codec.chat.system,
        "chat_options": dict(codec.chat.options) or None,
    }
    return {name: value for name, value in settings.items() if value is not None}
