"""The one place where a prompt and its answers become ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from interp.data.layout import Rendered
from interp.data.promptfile import Row
from interp.data.spacing import joined_text
from interp.models.chat import shared_start
from interp.models.text import Codec, TokenizerCodec


@dataclass(frozen=True, slots=True)
class Reading:
    """One example's ids."""

    clean: list[int]
    answer: list[int]
    """Empty if it has none."""
    wrong: list[int] | None = None
    corrupt: list[int] | None = None
    inside_token: bool = False
    """Whether the tokenizer would write the prompt's end and an answer's start as one token."""
    rendered: Rendered | None = None
    other_answers: Sequence[list[int]] = ()
    """They are right too."""


def read_example(
    codec: Codec, clean: str, answer: str, wrong: str | None = None, corrupt: str | None = None
) -> Reading:
    if isinstance(codec, TokenizerCodec) and codec.architecture == "decoder" and answer:
        return _continuation(codec, clean, answer, wrong, corrupt)
    if isinstance(codec, TokenizerCodec) and codec.architecture == "masked" and not codec.literal:
        mask = codec.tokenizer.mask_token
        if mask and clean.count(mask) == 1:
            return _blank(codec, mask, clean, answer, wrong, corrupt)
    return Reading(
        codec.encode(clean),
        codec.encode_answer(clean, answer) if answer else [],
        None if wrong is None else codec.encode_answer(clean, wrong),
        None if corrupt is None else codec.encode(corrupt),
    )


def read_conversation(codec: TokenizerCodec, row: Row) -> Reading:
    """With no answer, the prompt ends with the generation prompt, so the model may reason before it replies."""
    chat = codec.chat
    assert chat is not None and row.turns is not None
    asked = chat.asking(row.turns)
    if row.reply is not None:
        prompt, answer = chat.replying(row.turns, row.reply)
    else:
        prompt, answer = asked + chat.lead * bool(row.answer), _as_turn(codec, row.answer)
    corrupt = None
    if row.corrupt_turns is not None:  # it ends as the clean prompt does
        alike = shared_start(asked, prompt)
        corrupt = chat.asking(row.corrupt_turns).removesuffix(asked[alike:]) + prompt[alike:]
    if answer:
        reading = _continuation(codec, prompt, answer, row.wrong and _as_turn(codec, row.wrong), corrupt)
    else:
        reading = Reading(codec.plain(prompt), [], corrupt=None if corrupt is None else codec.plain(corrupt))
    return replace(reading, rendered=Rendered(row.turns, prompt))


def _as_turn(codec: TokenizerCodec, answer: str) -> str:
    """The template says what stands before the assistant's words."""
    return answer if codec.literal else answer.strip(" ") or answer


def _continuation(codec: TokenizerCodec, clean: str, answer: str, wrong: str | None, corrupt: str | None) -> Reading:
    """The joined text is tokenised whole and then cut. Both answers follow the same ids of the prompt."""
    moves_space = bool(codec.chat) or not codec.literal
    text = _joined(codec, clean, answer)
    cut, prompt_ids = _cut(codec, text, clean, moves_space)
    answer_ids, inside_token = codec.after(prompt_ids, text, cut)

    wrong_ids = None
    if wrong is not None:
        wrong_ids, wrong_inside_token = codec.after(prompt_ids, _joined(codec, clean, wrong), cut)
        inside_token = inside_token or wrong_inside_token

    corrupt_ids = None
    if corrupt is not None:
        rest = text[cut:]
        if moves_space and rest.startswith(" "):
            corrupt = corrupt.removesuffix(" ")
        corrupt_ids = codec.framed(codec.before(corrupt + rest, len(corrupt)) or codec.plain(corrupt))
    return Reading(codec.framed(prompt_ids), answer_ids, wrong_ids, corrupt_ids, inside_token)


def _joined(codec: TokenizerCodec, prompt: str, answer: str) -> str:
    return prompt + answer if codec.literal or codec.chat else joined_text(prompt, answer)


def _cut(codec: TokenizerCodec, text: str, prompt: str, moves_space: bool) -> tuple[int, list[int]]:
    """Where in the joined text the answer starts, and the ids before that.

    The last trailing space goes to the answer, unless the tokenizer keeps a run of spaces in one piece.
    """
    end = len(prompt)
    end_of_words = len(prompt.rstrip(" "))
    places = [end - 1, end, end_of_words] if moves_space and end_of_words < end else [end]
    for place in places:
        ids = codec.before(text, place)
        if ids is not None:
            return place, ids
    return places[0], codec.plain(prompt[: places[0]])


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
        filling(answer) if answer else [],
        None if wrong is None else filling(wrong),
        None if corrupt is None else prompt(corrupt),
    )
