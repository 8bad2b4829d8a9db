"""The one place where a prompt and its answers become ids."""

from dataclasses import dataclass

from interp.data.spacing import joined_text
from interp.models.text import Codec, TokenizerCodec


@dataclass(frozen=True, slots=True)
class Reading:
    """One example's ids."""

    clean: list[int]
    answer: list[int]
    wrong: list[int] | None = None
    corrupt: list[int] | None = None
    inside_token: bool = False
    """Whether the tokenizer would write the prompt's end and an answer's start as one token."""


def read_example(
    codec: Codec, clean: str, answer: str, wrong: str | None = None, corrupt: str | None = None
) -> Reading:
    if isinstance(codec, TokenizerCodec) and codec.architecture == "decoder":
        return _continuation(codec, clean, answer, wrong, corrupt)
    if isinstance(codec, TokenizerCodec) and codec.architecture == "masked" and not codec.literal:
        mask = codec.tokenizer.mask_token
        if mask and clean.count(mask) == 1:
            return _blank(codec, mask, clean, answer, wrong, corrupt)
    return Reading(
        codec.encode(clean),
        codec.encode_answer(clean, answer),
        None if wrong is None else codec.encode_answer(clean, wrong),
        None if corrupt is None else codec.encode(corrupt),
    )


def _continuation(codec: TokenizerCodec, clean: str, answer: str, wrong: str | None, corrupt: str | None) -> Reading:
    """The joined text is tokenised whole and then cut. Both answers follow the same ids of the prompt."""

    if codec.chat:
        clean, corrupt = codec.chat.around(clean), corrupt and codec.chat.around(corrupt)
    moves_space = bool(codec.chat) or not codec.literal

    def whole(text: str) -> str:
        if codec.chat and not codec.literal:  # the template says what stands before the assistant's words
            return clean + (text.strip(" ") or text)
        return clean + text if codec.literal else joined_text(clean, text)

    text, end, last_word = whole(answer), len(clean), len(clean.rstrip(" "))
    # The last trailing space goes to the answer, unless the tokenizer keeps a run of spaces in one piece.
    places = [end] if not moves_space or end == last_word else [end - 1, end, last_word]
    place, prompt = next(
        ((place, ids) for place in places if (ids := codec.before(text, place)) is not None), (places[0], None)
    )
    prompt = codec.plain(clean[:place]) if prompt is None else prompt
    right, inside = codec.after(prompt, text, place)
    other, other_inside = (None, False) if wrong is None else codec.after(prompt, whole(wrong), place)
    twin = None
    if corrupt is not None:
        rest = text[place:]
        corrupt = corrupt.removesuffix(" ") if rest.startswith(" ") and moves_space else corrupt
        twin = codec.framed(codec.before(corrupt + rest, len(corrupt)) or codec.plain(corrupt))
    return Reading(codec.framed(prompt), right, other, twin, inside or other_inside)


def _blank(
    codec: TokenizerCodec, mask: str, clean: str, answer: str, wrong: str | None, corrupt: str | None
) -> Reading:
    """An answer is tokenised where the mask stands. A space before the mask is the answer's, as in RoBERTa."""
    before = clean.partition(mask)[0]
    head = before.removesuffix(" ")

    def filling(text: str) -> list[int]:
        return codec.after(codec.plain(head), joined_text(before, text, add_space=False), len(head))[0]

    def prompt(text: str) -> list[int]:
        return codec.encode(text.replace(f" {mask}", mask))

    return Reading(
        prompt(clean),
        filling(answer),
        None if wrong is None else filling(wrong),
        None if corrupt is None else prompt(corrupt),
    )
