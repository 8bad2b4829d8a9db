"""Warnings for prompts whose tokens may not be those that the user meant."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, zip_longest

import torch
from jaxtyping import Float
from torch import Tensor

from interp.data.batch import Batch
from interp.data.ids import padded
from interp.data.promptfile import Row
from interp.data.reading import Reading, read_example
from interp.data.spacing import joined_text, open_boundary
from interp.data.templates import check_filled
from interp.errors import InputError, option, shown
from interp.models.config import Config
from interp.models.describe import describe, sample_weight
from interp.models.hooks import has_user_hooks, scored_logits
from interp.models.lens import Model
from interp.models.text import TokenizerCodec
from interp.models.tokens import PAD

_INVISIBLE = r"[\x00-\x08\x0b-\x1f\xa0\u200b\u202f\ufeff]"
_UNSEEN = re.compile(rf"^ |\S  +\Z|{_INVISIBLE}")
_UNSEEN_IN_ANSWER = re.compile(_INVISIBLE)
_IDS = re.compile(r"\s*(tensor\()?\[*\d{1,7}([, ]+\d{1,7})*\]*\)?\s*")
_ASKED_ROWS, _ASKED_TOKENS = 16, 1024
"""The most that the model is asked about, so that reading a file takes a moment whatever its size."""
_MUCH_LIKELIER = 3.0
"""In nats: twenty times."""
_ID_COLUMN = re.compile(r"(?<![a-z])(ids?|idx|idxs|tokens?|toks?)(?![a-z])", re.IGNORECASE)
_SMALL_NUMBER = 255
"""Answers up to this are counts or labels. As ids they would be single characters."""
_NO_NUMBER = 0.01
"""A model expects no number where it gives all of them together less than this probability."""
_LIKELIEST = 200
"""How many tokens are searched for numbers."""

Example = tuple[Row, Reading]


def prompt_warnings(examples: Sequence[Example], codec: TokenizerCodec, model: Model) -> Iterator[str]:
    yield from codec.chat.doubts() if codec.chat else ()
    yield from _unknown_tokens(examples, codec)
    yield from _cut_tokens(examples)
    if not codec.literal:
        yield from _unseen_characters(examples)
        yield from _fields_left(examples)
    if has_user_hooks(model):  # they would be called with inputs that their owner never sent
        return
    config = describe(model)
    yield from _answers_as_ids(examples, codec, model, config)
    if not codec.literal and not codec.chat and config.pads_freely:
        yield from _other_spacing(examples, codec, model, config)


def _unseen_characters(examples: Sequence[Example]) -> Iterator[str]:
    """They are the user's text and are kept, but they change the tokens, and nobody sees them in a spreadsheet."""
    if odd := [row for row, _ in examples if _UNSEEN.search(row.clean) or _UNSEEN.search(row.corrupt or "")]:
        yield (
            f"{len(odd):,} of {len(examples):,} prompts begin with a space, end with several, or hold a no-break "
            f"space or an invisible character, and are tokenised as typed. The first is {odd[0].place}."
        )
    if odd := [row for row, _ in examples if _UNSEEN_IN_ANSWER.search(row.answer + (row.wrong or ""))]:
        yield (
            f"In {len(odd):,} of {len(examples):,} rows an answer holds a no-break space or an invisible character, "
            f"which is scored with it. The first is {odd[0].place}."
        )


def _fields_left(examples: Sequence[Example]) -> Iterator[str]:
    places = [row.place for row, _ in examples]
    for role in ("clean", "corrupt"):
        yield from check_filled(role, [getattr(row, role) or "" for row, _ in examples], places)


def _unknown_tokens(examples: Sequence[Example], codec: TokenizerCodec) -> Iterator[str]:
    unknown, name = codec.tokenizer.unk_token_id, codec.tokenizer.unk_token
    if unknown is None or unknown == codec.special("bos"):  # as in GPT-2, which can write any text
        return
    for column in ("answer", "wrong", "clean", "corrupt"):
        odd = [
            row
            for row, reading in examples
            if (getattr(reading, column) or []).count(unknown) > (getattr(row, column) or "").count(name)
        ]
        if odd:
            yield (
                f"In {len(odd):,} of {len(examples):,} rows, `{column}` holds text that the tokenizer cannot write, so "
                f"{name} stands in for it. Reword them, or use a model that knows these characters. The first is "
                f"{odd[0].place}: {shown(getattr(odd[0], column)[:60])}."
            )


def _cut_tokens(examples: Sequence[Example]) -> Iterator[str]:
    if odd := [row for row, reading in examples if reading.inside_token]:
        yield (
            f"In {len(odd):,} of {len(examples):,} rows the prompt ends inside a token of the joined text, so the "
            "answer is scored in pieces that the model seldom meets. Move the prompt's last characters to the answer. "
            f"The first is {odd[0].place}, which ends in {shown(odd[0].clean[-20:])}."
        )


def _answers_as_ids(examples: Sequence[Example], codec: TokenizerCodec, model: Model, config: Config) -> Iterator[str]:
    """Numbers are good answers too, so the model is asked which it expects."""
    if not all(_IDS.fullmatch(row.answer) for row, _ in examples):
        return
    largest = max(max(_numbers(row.answer)) for row, _ in examples)
    asked = _few(examples)
    row = asked[0][0]
    scored = f"{row.place} is scored on the characters {shown(row.answer)}"
    if largest < config.outputs and _expects_ids(asked, codec, model, config):
        yield (
            f"Every answer looks like token ids, but is read as text: {scored}, not on the token "
            f"{shown(codec.decode(_numbers(row.answer)))}. If ids were meant, write their text, or use "
            "Batch.from_tokens."
        )
    elif largest > _SMALL_NUMBER and (sign := _sign_of_other_ids(asked, codec, model, config)):
        yield (
            f"Every answer is a number, and {sign}. They may be another model's token ids: {scored}. If so, write "
            "their text, as the tokenizer that made them decodes it."
        )


def _expects_ids(asked: Sequence[Example], codec: TokenizerCodec, model: Model, config: Config) -> bool:
    pairs = [(reading, replace(reading, answer=_numbers(row.answer))) for row, reading in asked]
    scores = [found for pair in pairs if (found := _logprobs(pair, codec, model, config))]
    # In arithmetic any one token beats a long number that the model cannot work out, so there the ids must be likely.
    floor = -math.log(config.outputs) / 2 if all(re.search(r"\d", row.clean) for row, _ in asked) else -math.inf
    if sum(as_ids - max(as_text, floor) for as_text, as_ids in scores) <= 0:
        return False
    # One token beats several by chance too. Ids that are no likelier than a guess are not this model's.
    guesses = sum(len(ids.answer) for _, ids in pairs) / len(pairs) * -math.log(config.outputs)
    return sum(as_ids for _, as_ids in scores) / len(scores) > guesses


def _sign_of_other_ids(asked: Sequence[Example], codec: TokenizerCodec, model: Model, config: Config) -> str | None:
    """Ids of another vocabulary mean nothing to this model, as ids or as text."""
    for name in asked[0][0].others or ():
        if _ID_COLUMN.search(name) and all(str((row.others or {}).get(name)) == row.answer for row, _ in asked):
            return f"their column is called {shown(name)}"
    chances = [_chance_of_a_number(reading, codec, model, config) for _, reading in asked]
    known = [chance for chance in chances if chance is not None]
    if known and statistics.median(known) < _NO_NUMBER:
        return "the model expects no number after these prompts"
    return None


def _chance_of_a_number(reading: Reading, codec: TokenizerCodec, model: Model, config: Config) -> float | None:
    """Some tokenizers begin a number with a lone space, so the answer's own first token counts too."""
    logprobs = _predictions([replace(reading, answer=reading.answer[:1])], codec, model, config)
    if logprobs is None:
        return None
    chances, tokens = logprobs[0, 0].exp().topk(min(_LIKELIEST, config.outputs))
    numeric = [token == reading.answer[0] or codec.decode([token]).strip().isdigit() for token in tokens.tolist()]
    return float(chances[torch.tensor(numeric)].sum() / chances.sum())


def _other_spacing(examples: Sequence[Example], codec: TokenizerCodec, model: Model, config: Config) -> Iterator[str]:
    kinds: defaultdict[object, list[Example]] = defaultdict(list)
    for row, reading in examples:
        if kind := open_boundary(row.clean, row.answer):
            kinds[kind, row.answer[0].islower()].append((row, reading))
    # Each kind of boundary takes its turn, the rarest first, so that one odd row among many is seen.
    turns = zip_longest(*(_spread(group) for group in sorted(kinds.values(), key=len)))
    asked = _few([example for example in chain(*turns) if example], spread=False)
    found: defaultdict[bool, list[tuple[Row, float, float]]] = defaultdict(list)
    for row, reading in asked:
        spaced = joined_text(row.clean, row.answer)[len(row.clean)] == " "
        try:
            other = read_example(replace(codec, literal=True), row.clean, " " * (not spaced) + row.answer.rstrip(" "))
        except InputError:  # the tokenizer cannot write it, so it is no rival
            continue
        if (scores := _logprobs((reading, other), codec, model, config)) and scores[1] - scores[0] > _MUCH_LIKELIER:
            found[spaced].append((row, scores[0], scores[1]))
    literal = option("literal")
    for spaced, ((row, ours, theirs), *others) in found.items():
        tight, loose = (shown(row.clean[-20:] + gap + row.answer[:20]) for gap in ("", " "))
        remedy = (
            f"If no space was meant, give {literal} and type the spaces that you want; else begin the answer with one."
            if spaced
            else f"If a space was meant, begin the answer with one; else give {literal}."
        )
        yield (
            f"{row.place} is read {'with a' if spaced else 'with no'} space before the answer, as "
            f"{loose if spaced else tight}, but the model finds {tight if spaced else loose} far likelier "
            f"(log-probability {theirs:.2f} against {ours:.2f}). Rows like it: {1 + len(others)} of {len(asked)} "
            f"tried. {remedy}"
        )


def _numbers(text: str) -> list[int]:
    return [int(word) for word in re.findall(r"\d+", text)]


def _spread(examples: Sequence[Example]) -> Sequence[Example]:
    return examples[:: -(-len(examples) // _ASKED_ROWS)]


def _few(examples: Sequence[Example], *, spread: bool = True) -> list[Example]:
    chosen, tokens = list[Example](), 0
    for row, reading in _spread(examples) if spread else examples[:_ASKED_ROWS]:
        if tokens < _ASKED_TOKENS:
            chosen.append((row, reading))
            tokens += len(reading.clean) + len(reading.answer)
    return chosen


def _logprobs(readings: Sequence[Reading], codec: TokenizerCodec, model: Model, config: Config) -> list[float]:
    """Of each reading's answer. Nothing, if the model cannot be asked about one of them."""
    logprobs = _predictions(readings, codec, model, config)
    if logprobs is None:
        return []
    answers = padded([reading.answer for reading in readings])
    picked = logprobs.gather(2, answers.clamp(min=0)[:, :, None])[:, :, 0]
    return torch.where(answers == PAD, 0, picked).sum(1).tolist()


def _predictions(
    readings: Sequence[Reading], codec: TokenizerCodec, model: Model, config: Config
) -> Float[Tensor, "reading answer token"] | None:
    """The log-probabilities at each token of the answers, from one pass."""
    prompts = padded([reading.clean for reading in readings])
    answers = padded([reading.answer for reading in readings])
    batch = replace(Batch.unanswered(prompts, codec, config), answers=answers)
    try:
        batch.check_fits(config)
        feed = batch.feed(config, sample_weight(model).device)
    except InputError:
        return None
    return scored_logits(model, config, feed, narrow=True).float().log_softmax(2).cpu()
