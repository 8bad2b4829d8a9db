"""Warnings for prompts whose tokens may not be those that the user meant."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from interp.data.id_answers import id_warnings
from interp.data.prompt_scorer import Example, PromptScorer, evenly_spaced, first_few
from interp.data.promptfile import Row
from interp.data.reading import read_example
from interp.data.spacing import joined_text, open_boundary
from interp.data.templates import check_filled
from interp.errors import InputError, option, shown
from interp.models.describe import describe
from interp.models.model import Model
from interp.models.text import TokenizerCodec

_INVISIBLE = r"[\x00-\x08\x0b-\x1f\xa0\u200b\u202f\ufeff]"
_UNSEEN = re.compile(rf"^ |\S  +\Z|{_INVISIBLE}")
_UNSEEN_IN_ANSWER = re.compile(_INVISIBLE)
_ESCAPE = re.compile(r"(?<=\w)\\u[0-9a-f]{4}|\\u[0-9a-f]{4}(?=\w)")
_MUCH_LIKELIER = 3.0
"""In nats: twenty times."""


@dataclass(frozen=True)
class _Respaced:
    """A row, and its answer's log-probability with each spacing."""

    row: Row
    as_read: float
    otherwise: float


def prompt_warnings(examples: Sequence[Example], codec: TokenizerCodec, model: Model) -> Iterator[str]:
    answered = [(row, reading) for row, reading in examples if row.answer]
    if codec.chat and answered:
        yield from codec.chat.warnings()
    yield from _unknown_tokens(examples, codec)
    yield from _cut_tokens(examples)
    if not codec.literal:
        yield from _unseen_characters(examples)
        yield from _escapes(examples)
        yield from _separate_accents(examples)
        yield from _whole_numbers_with_a_point(examples)
        yield from _fields_left(examples)
    if not answered or model.has_user_hooks():  # hooks would be called with inputs that their owner never sent
        return
    scorer = PromptScorer(model, describe(model), codec)
    yield from id_warnings(answered, scorer)
    if not codec.literal and not codec.chat and scorer.config.pads_freely:
        yield from _other_spacing(answered, scorer)


def _unseen_characters(examples: Sequence[Example]) -> Iterator[str]:
    """They are the user's text and are kept, but they change the tokens, and nobody sees them in a spreadsheet."""
    affected = [row for row, _ in examples if _UNSEEN.search(row.clean) or _UNSEEN.search(row.corrupt or "")]
    if affected:
        yield (
            f"{len(affected):,} of {len(examples):,} prompts begin with a space, end with several, or hold a no-break "
            f"space or an invisible character, and are tokenised as typed. The first is {affected[0].place}."
        )
    affected = [row for row, _ in examples if _UNSEEN_IN_ANSWER.search(row.answer + (row.wrong or ""))]
    if affected:
        yield (
            f"In {len(affected):,} of {len(examples):,} rows an answer holds a no-break space or an invisible "
            f"character, which is scored with it. The first is {affected[0].place}."
        )


def _escapes(examples: Sequence[Example]) -> Iterator[str]:
    """A file that was written as JSON twice over has them in place of its accented letters."""
    found = [(row, match) for row, _ in examples if (match := _ESCAPE.search(f"{row.answer} {row.clean}"))]
    if found:
        row, match = found[0]
        yield (
            f"{len(found):,} of {len(examples):,} rows hold an escape such as {match[0]}, which is read as a backslash "
            f"and letters. If it stands for one character, write that character. The first is {row.place}."
        )


def _separate_accents(examples: Sequence[Example]) -> Iterator[str]:
    """Text from macOS may have them. It looks the same, and most tokenizers cut it otherwise."""
    affected = [row for row, _ in examples if _has_separate_accent(f"{row.clean} {row.corrupt or ''} {row.answer}")]
    if affected:
        yield (
            f"{len(affected):,} of {len(examples):,} rows hold an accent as a character of its own, and are tokenised "
            f"as typed. If that is not meant, normalise the text to NFC. The first is {affected[0].place}."
        )


def _has_separate_accent(text: str) -> bool:
    return len(unicodedata.normalize("NFC", text)) < len(text)


def _whole_numbers_with_a_point(examples: Sequence[Example]) -> Iterator[str]:
    """pandas writes a column of whole numbers so if it has once had an empty cell."""
    rows = [row for row, _ in examples]
    columns = {column: [str((row.others or {}).get(column)) for row in rows] for column in rows[0].fields}
    columns["answer"] = [row.answer for row in rows]
    for column, cells in columns.items():
        is_read_so = column == "answer" or cells[0] in rows[0].clean
        if is_read_so and all(re.fullmatch(r" ?-?\d+\.0", cell) for cell in cells):
            yield (
                f"Every `{column}` is a whole number with a decimal point, such as {cells[0].strip()}, and the model "
                "reads the point too. If it should not, save the column as integers."
            )


def _fields_left(examples: Sequence[Example]) -> Iterator[str]:
    """Of prompts that were plain text. Conversations are never filled, and a template's own braces are meant."""
    if any(row.turns for row, _ in examples):
        return
    places = [row.place for row, _ in examples]
    if examples[0][0].fields:
        cells = [[str((row.others or {}).get(column, row.clean)) for column in row.fields] for row, _ in examples]
        yield from check_filled("clean", ["\n".join(own) for own in cells], places)
        return
    for role in ("clean", "corrupt"):
        yield from check_filled(role, [getattr(row, role) or "" for row, _ in examples], places)


def _unknown_tokens(examples: Sequence[Example], codec: TokenizerCodec) -> Iterator[str]:
    unknown = codec.tokenizer.unk_token_id
    name = codec.tokenizer.unk_token
    if unknown is None or unknown == codec.special("bos"):  # as in GPT-2, which can write any text
        return
    for column in ("answer", "wrong", "clean", "corrupt"):
        affected = [
            row
            for row, reading in examples
            if (getattr(reading, column) or []).count(unknown) > (getattr(row, column) or "").count(name)
        ]
        if affected:
            first = affected[0]
            yield (
                f"In {len(affected):,} of {len(examples):,} rows, `{column}` holds text that the tokenizer cannot "
                f"write, so {name} stands in for it. Reword them, or use a model that knows these characters. The "
                f"first is {first.place}: {shown(getattr(first, column)[:60])}."
            )


def _cut_tokens(examples: Sequence[Example]) -> Iterator[str]:
    affected = [row for row, reading in examples if reading.inside_token]
    if affected:
        yield (
            f"In {len(affected):,} of {len(examples):,} rows the prompt ends inside a token of the joined text, so the "
            "answer is scored in pieces that the model seldom meets. Move the prompt's last characters to the answer. "
            f"The first is {affected[0].place}, which ends in {shown(affected[0].clean[-20:])}."
        )


def _other_spacing(examples: Sequence[Example], scorer: PromptScorer) -> Iterator[str]:
    """Where we chose whether a space stands before the answer, the model may find the other choice far likelier."""
    asked = _with_open_boundaries(examples)
    by_spacing: defaultdict[bool, list[_Respaced]] = defaultdict(list)
    for row, reading in asked:
        spaced = joined_text(row.clean, row.answer)[len(row.clean)] == " "
        other_gap = "" if spaced else " "
        try:
            other = read_example(replace(scorer.codec, literal=True), row.clean, other_gap + row.answer.rstrip(" "))
        except InputError:  # the tokenizer cannot write it, so it is no rival
            continue
        logprobs = scorer.answer_logprobs([reading, other])
        if logprobs and logprobs[1] - logprobs[0] > _MUCH_LIKELIER:
            by_spacing[spaced].append(_Respaced(row, as_read=logprobs[0], otherwise=logprobs[1]))
    for spaced, found in by_spacing.items():
        yield _spacing_warning(spaced, found, len(asked))


def _with_open_boundaries(examples: Sequence[Example]) -> list[Example]:
    """Each kind of boundary takes its turn, the rarest first, so that one odd row among many is seen."""
    by_kind: defaultdict[object, list[Example]] = defaultdict(list)
    for row, reading in examples:
        if kind := open_boundary(row.clean, row.answer):
            by_kind[kind, row.answer[0].islower()].append((row, reading))
    samples = [evenly_spaced(group) for group in sorted(by_kind.values(), key=len)]
    in_turn = [example for turn in zip_longest(*samples) for example in turn if example]
    return first_few(in_turn)


def _spacing_warning(spaced: bool, found: list[_Respaced], tried: int) -> str:
    first = found[0]
    prompt_end = first.row.clean[-20:]
    answer_start = first.row.answer[:20]
    tight = shown(prompt_end + answer_start)
    loose = shown(f"{prompt_end} {answer_start}")
    literal = option("literal")
    if spaced:
        readings = f"with a space before the answer, as {loose}, but the model finds {tight}"
        remedy = (
            f"If no space was meant, give {literal} and type the spaces that you want; else begin the answer with one."
        )
    else:
        readings = f"with no space before the answer, as {tight}, but the model finds {loose}"
        remedy = f"If a space was meant, begin the answer with one; else give {literal}."
    return (
        f"{first.row.place} is read {readings} far likelier (log-probability {first.otherwise:.2f} against "
        f"{first.as_read:.2f}). Rows like it: {len(found)} of {tried} tried. {remedy}"
    )
