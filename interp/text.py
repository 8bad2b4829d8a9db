"""Text to tokens and back, for a pretrained model, a task, or a model that knows only token ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from interp.config import Architecture
from interp.errors import InputError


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


@dataclass(frozen=True)
class IdCodec:
    """For a model with no tokenizer: text is token ids between spaces."""

    def encode(self, text: str) -> list[int]:
        words = text.replace(",", " ").split()
        if not all(word.isdecimal() for word in words):
            raise InputError(f"this model has no tokenizer, so text must be token ids such as '4 0 17', not {text!r}")
        return [int(word) for word in words]

    def encode_answer(self, prompt: str, answer: str) -> list[int]:
        return self.encode(answer)

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(map(str, tokens))

    show = decode

    def label(self, token: int) -> str:
        return str(token)

    def special(self, role: str) -> int | None:
        return None


@dataclass(frozen=True)
class TokenizerCodec:
    """A Hugging Face tokenizer, with exactly one BOS before a decoder's prompt."""

    tokenizer: Any
    architecture: Architecture = "decoder"
    start: int | None = None
    bos: bool = True
    literal: bool = False

    def encode(self, text: str) -> list[int]:
        if self.architecture != "decoder":
            return list(self.tokenizer.encode(text, verbose=False))
        tokens, bos = self._plain(text), self.special("bos")
        return tokens if bos is None or tokens[:1] == [bos] else [bos, *tokens]

    def encode_answer(self, prompt: str, answer: str) -> list[int]:
        if self.architecture != "decoder":
            return self._plain(answer if self.literal else answer.strip(" "))
        # Some tokenizers put a space before whatever they are given, so cut the answer out of the whole text.
        before, whole = self._plain(prompt), self._plain(prompt + answer)
        return whole[len(before) :] if whole[: len(before)] == before else self._plain(answer)

    def join(self, prompt: str, answer: str) -> tuple[str, str]:
        """Where the answer is the prompt's next word, put the one space between them on the answer's side."""
        head, word = prompt.rstrip(" "), answer.strip(" ")
        ends_word = head[-1:].isalpha() or head.endswith(tuple(",.:;!?"))
        if self.architecture == "decoder" and not self.literal and ends_word and word[:1].isalpha():
            return head, " " + word
        return prompt, answer

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def show(self, tokens: Sequence[int]) -> str:
        return self.decode(tokens[1:] if tokens and tokens[0] == self.special("bos") else tokens)

    def label(self, token: int) -> str:
        text, piece = self.decode([token]), self.tokenizer.convert_ids_to_tokens(token) or f"<{token}>"
        if not text or "\ufffd" in text:  # a lone word boundary, or some of a character's bytes
            return " " if piece == "\u2581" else str(piece)
        return " " + text if piece.startswith("\u2581") and not text.startswith(" ") else text

    def special(self, role: str) -> int | None:
        if role == "bos":
            return self.tokenizer.bos_token_id if self.bos and self.architecture == "decoder" else None
        return {"start": self.start, "end": self.tokenizer.eos_token_id, "mask": self.tokenizer.mask_token_id}[role]

    def _plain(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def with_options(codec: Codec, *, bos: bool, literal: bool) -> Codec:
    """Tasks lay out their own tokens, so the options touch only a tokenizer."""
    return replace(codec, bos=bos, literal=literal) if isinstance(codec, TokenizerCodec) else codec
