"""Built-in data sets for pretrained language models."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator

from interp.data.batch import Batch
from interp.data.promptfile import Row
from interp.data.prompts import encode_rows
from interp.data.spans import as_spans
from interp.errors import InputError, require_choice, whole_number
from interp.models.describe import describe
from interp.models.model import AnyModel, Model
from interp.models.opening import open_model
from interp.models.text import TokenizerCodec
from interp.models.tokens import unpadded
from interp.textfiles import MAX_ROWS

_NAMES = (
    "Adam Alice Amy Anna Ben Brian Carl Chris Claire Daniel David Emily Emma Eric Frank George Grace Hannah Harry "
    "Helen Henry Jack James Jane Jason John Julia Kate Kevin Laura Lisa Lucy Mark Martin Mary Michael Nancy Paul "
    "Peter Rachel Robert Ruth Sam Sarah Simon Susan Thomas Tom"
)
_OPENERS = ("When", "After", "While", "Once")
_MOVES = ("went to", "drove to", "walked to", "got to", "arrived at", "stopped at", "were at")
_PLACES = ("market", "library", "station", "park", "office", "beach", "museum", "school", "garden", "airport")
_VERBS = ("gave", "handed", "passed", "offered")
_THINGS = ("book", "key", "drink", "ticket", "pen", "ball", "letter", "coin", "map", "ring")
_REPEATED = 16
_EVENTS = (
    "war reign feud voyage siege trial dispute alliance famine expedition dynasty rebellion marriage project drought "
    "campaign conflict treaty plague truce"
)
_TOPICS = {
    "ioi": "Indirect object identification: of two people, name the one who was not mentioned again.",
    "induction": "Induction: continue a sequence of random tokens as it went the first time.",
    "greater-than": "Greater-than: finish a range of years with a year later than its start.",
}


def load_dataset(name: str, model: AnyModel, *, examples: int = 32, seed: int = 0, bos: bool = True) -> Batch:
    """Generate one of the built-in data sets for a decoder-only language model.

    Args:
        name: `"ioi"`, `"induction"` or `"greater-than"`.
        model: The model whose tokenizer is used.
        examples: How many.
        seed: Fixes which.
        bos: Whether each prompt begins with the model's BOS token.

    Returns:
        A `Batch` with corrupt prompts and wrong answers.
    """
    require_choice("data set", name, DATASETS)
    codec = (model := open_model(model)).codec
    if not isinstance(codec, TokenizerCodec) or codec.architecture != "decoder":
        raise InputError(f"the data set {name} needs a decoder-only model with a tokenizer; give a prompt file")
    check_examples(examples)
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    return replace(DATASETS[name](model, replace(codec, bos=bos), int(examples), rng), topic=_TOPICS[name])


def check_examples(examples: int) -> None:
    if whole_number("examples", examples, 1) > MAX_ROWS:
        raise InputError(f"examples must be 1 to {MAX_ROWS:,}, not {examples}")


def _ioi(model: Model, codec: TokenizerCodec, count: int, rng: Generator) -> Batch:
    """Two people are named, one of them again, and the answer is the other. The corrupt prompt repeats the other.

    Every slot is one GPT-2 token, so that a position means the same in all prompts.
    """
    sizes = {name: len(codec.encode_answer("to", f" {name}")) for name in _NAMES.split()}
    size = int(np.bincount(list(sizes.values())).argmax())
    names = [name for name in sizes if sizes[name] == size]
    rows = []
    starts = []
    for index in range(count):
        pair = rng.choice(names, 2, replace=False).tolist()
        receiver, giver = pair if index % 2 else pair[::-1]
        opener, move, place, verb, thing = (rng.choice(words) for words in (_OPENERS, _MOVES, _PLACES, _VERBS, _THINGS))
        sentence = f"{opener} {pair[0]} and {pair[1]} {move} the {place}, {{}} {verb} a {thing} to"
        rows.append(Row(f"ioi, row {index + 1}", sentence.format(giver), receiver, sentence.format(receiver), giver))
        first = {pair[0]: len(f"{opener} "), pair[1]: len(f"{opener} {pair[0]} and ")}
        places = (first[receiver], receiver), (first[giver], giver), (sentence.index("{}"), giver)
        starts.append([(start, start + len(name)) for start, name in places])
    ids = [token for name in names for token in codec.encode_answer("to", f" {name}")]
    batch = _with_spans(encode_rows(rows, model, bos=codec.bos, trusted=True), rows, ("IO", "S1", "S2"), starts)
    order = ["ABB" if own[0] < own[1] else "BAB" for own in starts]
    return replace(batch.with_columns(order=order), classes={"names": ids})


def _induction(model: Model, codec: TokenizerCodec, count: int, rng: Generator) -> Batch:
    """Random tokens, and the same again but for the last, which is the answer. The corrupt prompt repeats nothing."""
    config = describe(model)
    ordinary = np.setdiff1d(np.arange(min(config.d_vocab, len(codec.tokenizer))), codec.tokenizer.all_special_ids)
    length = min(_REPEATED, config.n_ctx // 2, len(ordinary) // 2)
    first, other = torch.tensor(
        np.array([rng.choice(ordinary, 2 * length, replace=False) for _ in range(count)])
    ).chunk(2, 1)
    start = torch.tensor(codec.framed([]), dtype=torch.long).repeat(count, 1)
    clean, corrupt = (torch.cat([start, opening, first[:, :-1]], 1) for opening in (first, other))
    answer = start.shape[1] + length - 1
    spans = {name: as_spans(name, place, clean) for name, place in {"earlier": answer - 1, "copied": answer}.items()}
    batch = Batch(clean, first[:, -1:], other[:, -1:], corrupt, codec=codec)
    return replace(batch, extras=batch.described.alone(spans=spans))


def _greater_than(model: Model, codec: TokenizerCodec, count: int, rng: Generator) -> Batch:
    """A span of years, whose end must be later than its start. The corrupt prompt starts in the century's year 01."""
    digits = [codec.encode_answer("", f"{year:02}") for year in range(100)]

    def in_two_tokens(century: int, year: int) -> bool:
        return codec.encode_answer("year", f" {century}{year:02}")[1:] == digits[year]

    centuries = [century for century in range(11, 18) if in_two_tokens(century, 1)]
    starts = [(century, year) for century in centuries for year in range(2, 99) if in_two_tokens(century, year)]
    if not starts or any(len(tokens) != 1 for tokens in digits):
        raise InputError("greater-than needs a tokenizer that, like GPT-2's, writes a year as two tokens of two digits")
    rows = []
    for index in range(count):
        century, year = starts[rng.integers(len(starts))]
        sentence = f"The {rng.choice(_EVENTS.split())} lasted from the year {century}{{:02}} to the year {century}"
        place = f"greater-than, row {index + 1}"
        rows.append(Row(place, sentence.format(year), f"{year + 1:02}", sentence.format(1), f"{year:02}"))
    scale = tuple(token for (token,) in digits)
    answers, wrong = (torch.tensor([[scale[int(row.answer) - less]] for row in rows]) for less in (0, 1))
    batch = replace(
        encode_rows(rows, model, bos=codec.bos, trusted=True), answers=answers, wrong=wrong
    )  # however a year is cut
    starts_at = [row.clean.index("year ") + len("year ") for row in rows]
    batch = _with_spans(batch, rows, ("XX1", "YY"), [[(at, at + 2), (at + 2, at + 4)] for at in starts_at])
    return replace(batch, scale=scale, metric="prob_diff", classes={"years": scale})


def _with_spans(batch: Batch, rows: list[Row], names: tuple[str, ...], places: list[list[tuple[int, int]]]) -> Batch:
    """From where each name starts and stops in the text of each row."""
    codec = batch.codec
    assert isinstance(codec, TokenizerCodec)
    found = [
        [span or (0, 0) for span in codec.covering(unpadded(tokens), row.clean, own)]
        for tokens, row, own in zip(batch.prompts, rows, places, strict=True)
    ]
    return replace(
        batch, extras=batch.described.alone(spans=dict(zip(names, torch.tensor(found).unbind(1), strict=True)))
    )


DATASETS: dict[str, Callable[[Model, TokenizerCodec, int, Generator], Batch]] = {
    "ioi": _ioi,
    "induction": _induction,
    "greater-than": _greater_than,
}
